/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Holds what is the same for every proxy that is followed at its socket calls: which moves claim a span, and
 * what a move says of a request's waits. A move is a socket call, a sleep or a uprobe's hit. A span is the
 * time between two moves, and a move claims it by having it charged to the move's own request.
 */
#pragma once

#include "accounts.h"
#include "peers.h"

/* Whether the move ends a piece of work, so that the span before it may be that work. */
static __always_inline bool ends_work(u32 move)
{
	return move == MOVE_WRITE || move == MOVE_END || move == MOVE_CLOSE || move == MOVE_ACCEPT || move == MOVE_YIELD;
}

/* Whether the span after the move is only the tail of some work, or the event loop. */
static __always_inline bool leaves_span_unclaimed(u32 move)
{
	return move == MOVE_WRITE || move == MOVE_END || move == MOVE_REST || move == MOVE_YIELD;
}

/* The time of the last span for which the worker was asleep. */
static __always_inline u64 slept_ns(struct thread *t)
{
	return t->waits.woke_ns > t->waits.span_start_ns ? t->waits.woke_ns - t->waits.span_start_ns : 0;
}

/*
 * Divides the time from the request's last span until the worker took it up again into time blocked and time
 * ready to run.
 */
static __always_inline void divide_wait(struct thread *t, struct request *request, u32 blocker)
{
	u64 began_ns = t->slice.began_ns, ready_ns = t->slice.move.arrival_ns ?: t->slice.move.due_ns ?: began_ns;
	u64 blocked_ns;

	if (began_ns <= request->last_ns)
		return;
	ready_ns = ready_ns > request->last_ns ? ready_ns : request->last_ns;
	ready_ns = ready_ns < began_ns ? ready_ns : began_ns;
	blocked_ns = ready_ns - request->last_ns;
	request->blocked_ns[blocker] += blocked_ns;
	request->waiting_ns += began_ns - ready_ns;
	request->last_ns = began_ns;
	if (blocker == BLOCKER_CONNECTING)
		add_peer_wait(&t->slice.move.peer, blocker, blocked_ns);
}

/* Notes that the move is a write to an upstream server. */
static __always_inline void ask_upstream(struct thread *t, struct question *question)
{
	question->peer = t->slice.move.peer;
	question->socket = t->slice.move.socket;
	question->sent_ns = t->waits.span_end_ns;
}

/* Whether the move reads the answer that the request is waiting for. */
static __always_inline bool reads_answer(struct next_move *move, struct question *question)
{
	return move->kind == MOVE_READ && move->result > 0 && move->socket == question->socket;
}

/* Ends any wait for an answer. Giving up ends it too, so that a peer that never answers reads as slow. */
static __always_inline void end_question(struct thread *t, struct question *question)
{
	u64 time_ns = t->slice.move.arrival_ns ?: t->waits.span_end_ns;

	if (question->sent_ns)
		add_peer_wait(&question->peer, BLOCKER_UPSTREAM, time_ns > question->sent_ns ? time_ns - question->sent_ns : 0);
	question->sent_ns = 0;
}
