/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows a thread from move to move, in any server but NGINX. A move is a socket call, a sleep or a uprobe's
 * hit, and a span is the time between two moves. An account holds a request's costs, and a question is what
 * it sends upstream.
 *
 * Each move has a context, which is the key of its request: the async task that makes the move, or else the client's
 * socket. Requests start and end by the bytes that pass, or at uprobes.
 */
#pragma once

#include "batches.h"
#include "proxies/pingora_tasks.h"
#include "tls.h"
#include "upstreams.h"

static __always_inline bool follows_connections(struct thread *t)
{
	return t->slice.follower == FOLLOW_CONNECTIONS;
}

static __always_inline void note_client_data(struct thread *t, struct request *account)
{
	struct next_move *move = &t->slice.move;

	/* A connection that is reset may pass no hook as it closes, and its socket's address is soon used again. */
	if (account && move->is_first && follows_connections(t)) {
		finish_account(t, account, move->context);
		account = NULL;
	}
	if (account ? account->kind == ACCOUNT_ENCRYPTED : move->record.length)
		read_encrypted(t, account);
	else if (read_on_wire(t, account) && follows_connections(t))
		expect_question(t, move->context, &move->bytes);
}

/* Notes what the move sent to or received from the client or the upstream. `account` may be NULL. */
__noinline int note_dealings(struct thread *t, struct request *account)
{
	struct next_move *move;
	bool has_data, has_ended;

	if (!t)
		return 0;
	move = &t->slice.move;
	has_data = move->result > 0;
	if (move->kind == MOVE_READ && !move->is_upstream) {
		if (has_data && reads_wire(t))
			note_client_data(t, account);
		return 0;
	}
	if (!account) {
		if (move->kind == MOVE_WRITE && !move->is_upstream && has_data && reads_wire(t) &&
		    READ_ONCE(admitting) == ADMIT_ALWAYS)
			read_response_head(t, NULL);
		return 0;
	}
	if (move->kind == MOVE_WRITE)
		account->awaits_space = move->fills_socket;
	if (move->is_upstream) {
		if (move->kind == MOVE_WRITE)
			ask_upstream(t, &account->question);
		else if (move->kind == MOVE_CLOSE || reads_answer(move, &account->question))
			end_question(t, &account->question);
		return 0;
	}
	has_ended = move->kind == MOVE_CLOSE || move->kind == MOVE_END;
	if (move->kind == MOVE_WRITE && has_data && account->kind == ACCOUNT_ENCRYPTED) {
		write_encrypted(t, account);
	} else if (move->kind == MOVE_WRITE && has_data && account->kind == ACCOUNT_REQUEST) {
		account->responded_ns = t->waits.span_end_ns;
		has_ended = reads_wire(t) && write_on_wire(t, account);
	}
	if (has_ended)
		finish_account(t, account, move->context);
	return 0;
}

/* Notes the wait of a request that is running again, by the first move that is made for it. */
__noinline int note_wait_before_move(struct thread *t, struct request *request)
{
	struct next_move *move;
	u32 blocker = BLOCKER_TASK;

	if (!t || !request || request->kind >= ACCOUNT_ERRAND)
		return 0;
	move = &t->slice.move;
	/* What follows an encrypted response is probably the connection's rest between two requests. */
	if (request->kind == ACCOUNT_ENCRYPTED && request->responded_ns && move->kind != MOVE_WRITE && !move->is_upstream)
		return 0;
	if (move->kind == MOVE_TIMER)
		blocker = BLOCKER_TIMER;
	else if (move->kind == MOVE_READ || (request->awaits_space && move->kind != MOVE_POLL))
		blocker = move->is_upstream ? BLOCKER_UPSTREAM : BLOCKER_CLIENT;
	else if (request->question.sent_ns)
		blocker = BLOCKER_UPSTREAM;
	else if (request->awaits_space)
		blocker = BLOCKER_CLIENT;
	else if (move->kind == MOVE_WRITE && move->is_upstream && move->is_first)
		blocker = BLOCKER_CONNECTING;
	else
		/* Nothing shows when another task woke this one, but no task is ready while its thread sleeps. */
		move->due_ns = t->waits.woke_ns ?: request->last_ns;
	divide_wait(t, request, blocker);
	return 0;
}

/* A poll does not show since when an upstream's answer had been waiting, but the read that follows it does. */
static __always_inline void correct_wait_for_answer(struct slice *slice, struct request *request)
{
	u64 ready_ns = slice->polled_ns - slice->move.arrival_ns;

	if (slice->move.arrival_ns && slice->move.arrival_ns < slice->polled_ns && request->question.sent_ns &&
	    reads_answer(&slice->move, &request->question) && ready_ns <= request->blocked_ns[BLOCKER_UPSTREAM]) {
		request->blocked_ns[BLOCKER_UPSTREAM] -= ready_ns;
		request->waiting_ns += ready_ns;
	}
}

/* Reads the route of the encrypted request with this key, if it is due. */
static __always_inline void look_for_decrypted_route(struct thread *t, u64 key)
{
	if (read_decrypted_route(t, key) && follows_connections(t)) {
		struct request *request = find_request(t, key);

		if (request)
			expect_question(t, key, &request->plaintext);
	}
}

/* Charges the span that has just ended. `next` is the account of the move's context, if it has one. */
__noinline int charge_before_move(struct thread *t, struct request *next)
{
	struct request *last, *charged;
	struct next_move *move;
	struct slice *slice;
	bool is_claimed, is_same;

	if (!t)
		return 0;
	slice = &t->slice;
	move = &slice->move;
	is_same = move->context == slice->context;
	last = t->closing_key ? &t->request : is_same ? next : find_request(t, slice->context);
	/* Another thread has taken up the request that this one last served. */
	if (last && last->last_ns > t->waits.span_start_ns)
		last = NULL;
	is_same = is_same && last && !t->closing_key;
	is_claimed = next && !is_same && ends_work(move->kind) && slice->is_unclaimed;
	slice->began_ns = is_claimed ? t->waits.span_start_ns + slept_ns(t) : t->waits.span_end_ns;
	if (next && !is_same)
		note_wait_before_move(t, next);
	if (t->batch.count && move->kind != MOVE_READ)
		return charge_batch(t);
	if (last && !is_claimed)
		last->blocked_ns[BLOCKER_CALL] += slept_ns(t);
	charged = is_claimed ? next : last;
	if (charged && charged->kind < ACCOUNT_ERRAND)
		return charge_span(t, charged);
	return charge_owner(t, charged ? &charged->owner : &slice->owner);
}

/* Decides whom the span that starts now is for. */
static __always_inline void begin_slice(struct thread *t)
{
	struct slice *slice = &t->slice;
	struct next_move *move = &slice->move;
	bool has_data = move->kind == MOVE_READ && move->result > 0;
	struct request *account;

	if (move->kind != MOVE_READ)
		t->batch.count = slice->plaintext = 0;
	if ((move->kind == MOVE_WRITE && !move->is_upstream) || move->kind == MOVE_POLL)
		slice->status = slice->has_read_request = 0;
	if (follows_connections(t)) {
		if (has_data)
			join_batch(&t->batch, move->context, move->is_upstream);
		slice->is_unclaimed = !t->batch.count;
	} else {
		/* A task that has read from its upstream goes to the back of the queue, and does most of its work later. */
		slice->is_unclaimed = leaves_span_unclaimed(move->kind) || move->is_upstream;
	}
	slice->context = t->current_key = move->context;
	slice->owner.key = 0;
	/* Without polls, a task's span may run on into the work of others once the task has gone elsewhere. */
	if (slice->follower == FOLLOW_TASKS && move->kind != MOVE_POLL)
		return;
	account = find_request(t, move->context);
	slice->owner = owner_of(account, move->context);
	if (move->kind != MOVE_POLL)
		return;
	slice->polled_ns = t->waits.span_end_ns;
	slice->task_site = move->site;
	if (account && (account->kind == ACCOUNT_STREAM || account->kind == ACCOUNT_ERRAND))
		slice->polled_task = move->task;
}

/* Charges the span that has just ended, and follows the thread to the context of `slice.move`. */
__noinline int follow_exchange(struct thread *t)
{
	struct next_move *move;
	struct request *next;
	struct slice *slice;
	bool is_same;

	if (!t)
		return 0;
	slice = &t->slice;
	move = &slice->move;
	is_same = move->context == slice->context;
	if (slice->follower != FOLLOW_TASKS && !READ_ONCE(has_parser) && READ_ONCE(traffic_seen) & 1 << TRAFFIC_OPAQUE) {
		look_for_decrypted_route(t, slice->context);
		if (!is_same)
			look_for_decrypted_route(t, move->context);
	}
	if (!is_same)
		slice->arrival_ns = 0;
	if (move->arrival_ns && !move->is_upstream)
		slice->arrival_ns = move->arrival_ns;

	next = find_request(t, move->context);
	if (move->kind == MOVE_START) {
		/* The work since the task's read was this request's: decrypting it. */
		if (slice->follower == FOLLOW_POLLS)
			begin_parsed(t, next);
		else if (!next)
			begin_from_text(t, ACCOUNT_REQUEST, is_same ? t->waits.span_start_ns : t->waits.span_end_ns, 0);
		next = find_request(t, move->context);
	}
	charge_before_move(t, next);
	commit(t);
	if (move->kind == MOVE_RELEASE || slice->polled_task) {
		end_finished_task(t);
		next = find_request(t, move->context);
	}
	if (next && move->kind == MOVE_POLL && next->kind == ACCOUNT_STREAM && next->lacks_route)
		read_stream_route(t, next);
	if (next && slice->follower == FOLLOW_POLLS)
		correct_wait_for_answer(slice, next);
	note_dealings(t, next);
	begin_slice(t);
	return 0;
}
