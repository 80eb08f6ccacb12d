/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows an NGINX worker from move to move, so that an HTTP/1 request causes no trap. A move is a socket
 * call, a sleep or a uprobe's hit, and a span is the time between two moves.
 *
 * Uprobes add only the moves that make no socket call, which are timers, new and closed connections, and the streams
 * of HTTP/2. Each move names a client's connection, whose request is then read from the worker's memory.
 */
#pragma once

#include "nginx_accounts.h"

/* Makes the next move's connection the one that the worker is serving, as of `time_ns`. */
__noinline int turn_to_connection(struct thread *t, u64 time_ns)
{
	struct request *stored;

	if (!t)
		return 0;
	commit(t);
	if (t->slice.has_account)
		store_account(t, t->slice.context);
	stored = find_request(t, t->slice.move.context);
	if (stored)
		t->request = *stored;
	t->slice.has_account = t->slice.is_stored = stored != NULL;
	t->slice.context = t->slice.move.context;
	t->slice.began_ns = time_ns;
	t->slice.was_idle = false;
	/* Every stream of an HTTP/2 connection arrived with the connection's last read. */
	if (t->slice.move.kind != MOVE_START)
		t->slice.arrival_ns = 0;
	return 0;
}

/*
 * Whether the move that was just looked at is QUIC's or the stream module's. For the latter, the log context
 * is the session itself.
 */
static __always_inline bool is_other_protocol(struct slice *slice)
{
	return slice->move.is_datagram || (u32)slice->seen.connection == SESSION_SIGNATURE;
}

/* Charges the span that has just ended, and follows the worker to the connection of `slice.move`. */
__noinline int follow_nginx(struct thread *t, struct site *site)
{
	struct next_move *move;
	struct slice *slice;
	bool is_claimed;

	if (!t || !site)
		return 0;
	slice = &t->slice;
	move = &slice->move;
	/* A write for no request, as of HTTP/2 frames or of a log line, is part of the work that is under way. */
	if (move->kind == MOVE_WRITE && move->context != slice->context && !look_at(t, site, move->context) &&
	    !is_other_protocol(slice)) {
		move->context = slice->context;
		move->socket = 0;
	}
	is_claimed = move->context != slice->context && ends_work(move->kind) && slice->is_unclaimed;
	if (is_claimed) {
		reconcile(t, site);
		turn_to_connection(t, t->waits.span_start_ns + slept_ns(t));
	}
	if (move->kind == MOVE_CLOSE && move->context == slice->context) {
		note_last_request(t, site);
		note_resumption(t);
		note_exchange(t, site);
	}
	reconcile(t, site);
	if (is_claimed)
		note_resumption(t);
	else if (is_measuring(t) || t->closing_key)
		t->request.blocked_ns[BLOCKER_CALL] += slept_ns(t);
	charge_span(t, is_measuring(t) || t->closing_key ? &t->request : NULL);
	commit(t);
	release_admission(slice);

	slice->began_ns = t->waits.span_end_ns;
	if (move->context != slice->context) {
		turn_to_connection(t, t->waits.span_end_ns);
		if (move->kind == MOVE_CLOSE)
			note_last_request(t, site);
		reconcile(t, site);
		commit(t);
		note_resumption(t);
	}
	note_exchange(t, site);
	if (slice->was_idle && ((move->kind == MOVE_READ && move->result > 0) || move->kind == MOVE_START))
		reserve_admission(slice);
	if (move->arrival_ns)
		slice->arrival_ns = move->arrival_ns;
	if (move->kind == MOVE_CLOSE)
		slice->context = 0;
	slice->last_move = move->kind;
	slice->is_unclaimed = leaves_span_unclaimed(move->kind);
	slice->socket = move->socket;
	slice->connection = move->connection;
	return 0;
}

/*
 * The connection of a socket that the worker is reading or writing, or 0 if it is none of NGINX's. With
 * `listen ... deferred`, a connection is served before epoll hears of it.
 */
static __always_inline u64 connection_in_call(struct thread *t, struct task_struct *task, struct sock *sk)
{
	u64 connection = connection_of(sk), accepted = t->slice.accepted;
	struct pt_regs *call;

	if (connection || !accepted)
		return connection;
	call = (struct pt_regs *)bpf_task_pt_regs(task);
	return (u32)word_at(accepted + CONNECTION_FD) == (u32)call->di ? accepted : 0;
}

/* Adds its connection to the move of a socket call. Returns false if the call is no move. */
static __always_inline bool describe_nginx_call(struct thread *t, struct task_struct *task, struct sock *sk)
{
	struct slice *slice = &t->slice;
	struct next_move *move = &slice->move;
	bool is_same_socket = slice->socket == (u64)sk;

	move->connection = is_same_socket ? slice->connection : connection_in_call(t, task, sk);
	/* A TLS library reads until the socket is empty, and only the first read changes anything. */
	if (!move->connection ||
	    (is_same_socket && move->kind == MOVE_READ && slice->last_move == MOVE_READ && slice->arrival_ns))
		return false;
	move->is_datagram = sk->sk_type == SOCK_DGRAM && sk->__sk_common.skc_family != AF_UNIX && !sk->__sk_common.skc_dport;
	move->context = is_same_socket ? slice->context : context_of(move->connection);
	return true;
}

/* Fills in the move of a uprobe's hit. The site's one action says which move it is. */
static __always_inline void describe_nginx_hit(struct thread *t, struct site *site, struct registers *regs)
{
	struct next_move *move = &t->slice.move;

	switch (site->actions) {
	case ACTION_ACCEPT:
		move->kind = MOVE_ACCEPT;
		t->slice.accepted = ARG0(regs);
		break;
	case ACTION_SUSPEND:
		move->kind = MOVE_CLOSE;
		move->context = context_of(ARG0(regs));
		break;
	case ACTION_RESUME:
		move->kind = MOVE_TIMER;
		move->context = word_at(word_at(ARG1(regs) - EVENT_LOG_BEFORE_TIMER) + LOG_DATA);
		move->due_ns = word_at(ARG1(regs)) * 1000000; /* A node's first field is its key, in milliseconds. */
		break;
	default:
		move->kind = site->actions == ACTION_START ? MOVE_START : MOVE_END;
		move->context = context_of(word_at(ARG0(regs) + __builtin_offsetof(struct request_head, connection)));
	}
}
