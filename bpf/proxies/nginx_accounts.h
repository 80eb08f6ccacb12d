/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Keeps the account (the costs so far) of the request on the connection that an NGINX worker is serving.
 *
 * Nothing announces that a request has begun or ended. Instead the connection's log context is looked at
 * after each of the worker's moves (socket calls, sleeps and uprobe hits), and the account is opened or
 * closed to match. While the worker stays with one connection the account is the thread's `request`, so a
 * request that is served in one go never reaches the table of requests.
 */
#pragma once

#include "../moves.h"
#include "nginx_layout.h"

/*
 * Reads a log context into `slice.seen`, and returns the identity of the request that is being processed
 * there, or 0. Successive requests often have one address, so the identity is where the path is in the buffer.
 */
static __always_inline u64 look_at(struct thread *t, struct site *site, u64 context)
{
	/* The kernel checks a read into a map's memory at some length, and one into the stack hardly at all. */
	struct log_context seen;
	struct request_head head;

	bpf_probe_read_user(&seen, sizeof(seen), (void *)context);
	t->slice.seen = seen;
	if (!seen.request || !read_request_head(&head, seen.request) || head.connection != seen.connection ||
	    !head.write_handler)
		return 0;
	return word_at(seen.request + site->raw_path_offset + 8);
}

static __always_inline u16 status_of(struct site *site, u64 request)
{
	return word_at(request + site->status_offset);
}

/* Whether the thread holds a measured request's account, and not the marker that `expect_next_request` leaves. */
static __always_inline bool is_measuring(struct thread *t)
{
	return t->slice.has_account && t->request.admission != ADMIT_NONE;
}

/*
 * Admits the request that a read may have brought, and counts it as in flight. The request shows only at the
 * next move, and one that first computes for long would otherwise be left out of the burst (the short period
 * of probing) in which it arrived.
 */
static __always_inline void reserve_admission(struct slice *slice)
{
	if (slice->reserved != ADMIT_NONE)
		return;
	slice->reserved = READ_ONCE(admitting);
	add_to_in_flight(slice->reserved);
}

static __always_inline void release_admission(struct slice *slice)
{
	remove_from_in_flight(slice->reserved);
	slice->reserved = ADMIT_NONE;
}

/* Opens the account of the request at this address, unless it is not to be measured. */
__noinline int begin_request(struct thread *t, struct site *site, u64 request, u64 identity)
{
	int route;

	if (!t || !site)
		return 0;
	reserve_admission(&t->slice);
	if (t->slice.reserved == ADMIT_NONE)
		return 0;
	route = route_of_fields(&t->scratch, site, request);
	if (count_if_untimed(route)) {
		release_admission(&t->slice);
		return 0;
	}
	open_account(t, route, t->slice.reserved, t->slice.arrival_ns, t->slice.began_ns);
	t->slice.reserved = ADMIT_NONE;
	t->request.identity = identity;
	t->slice.has_account = true;
	return 0;
}

/* Ends the request. It can still be charged until it is committed. */
static __always_inline void finish_request(struct thread *t)
{
	struct slice *slice = &t->slice;

	if (is_measuring(t)) {
		t->request.status = t->request.status ?: NO_RESPONSE;
		t->closing_key = slice->context;
		t->closing_ns = t->request.responded_ns ?: t->waits.span_end_ns;
	}
	if (slice->is_stored)
		delete_account(t, slice->context);
	slice->has_account = slice->is_stored = false;
}

/*
 * Leaves a marker on a connection whose next request has already been read. That request will begin with no
 * read of its own, and would be taken for one that was under way before measuring began.
 */
static __always_inline void expect_next_request(struct thread *t)
{
	t->request.admission = ADMIT_NONE;
	t->request.identity = 0;
	t->slice.has_account = true;
}

/* Closes and opens accounts until they match the connection. */
__noinline int reconcile(struct thread *t, struct site *site)
{
	bool had_account;
	u64 identity;

	if (!t || !site || !t->slice.context)
		return 0;
	identity = look_at(t, site, t->slice.context);
	had_account = t->slice.has_account;
	if (!had_account || !identity || identity != t->request.identity) {
		finish_request(t);
		if (identity && (had_account || t->slice.was_idle)) {
			commit(t);
			begin_request(t, site, t->slice.seen.request, identity);
		} else if (had_account && t->slice.seen.request) {
			commit(t);
			expect_next_request(t);
		}
	}
	t->slice.was_idle = !identity;
	return 0;
}

/*
 * Reads what is left of the last request on a connection that is being closed. A request that was dropped at
 * once, as `return 444` does, has made no move of its own, and shows only here.
 */
__noinline int note_last_request(struct thread *t, struct site *site)
{
	struct request_head head;
	u16 status;

	if (!t || !site || look_at(t, site, t->slice.context) ||
	    !read_request_head(&head, t->slice.seen.last_request) || head.connection != t->slice.seen.connection)
		return 0;
	status = status_of(site, t->slice.seen.last_request);
	if (!t->slice.has_account && t->slice.was_idle && status && !status_class(status))
		begin_request(t, site, t->slice.seen.last_request, 0);
	if (is_measuring(t) && !t->request.status)
		t->request.status = status;
	return 0;
}

static __always_inline bool is_on_upstream_socket(struct slice *slice)
{
	return slice->move.socket && slice->move.connection != slice->seen.connection;
}

/* What the request must have been waiting for, given the move with which the worker takes it up again. */
static __always_inline u32 blocker_before_move(struct thread *t)
{
	struct next_move *move = &t->slice.move;

	if (is_on_upstream_socket(&t->slice))
		return move->kind == MOVE_WRITE && move->socket != t->request.question.socket ?
			BLOCKER_CONNECTING : BLOCKER_UPSTREAM;
	if (t->request.question.sent_ns && move->result <= 0)
		return BLOCKER_UPSTREAM;
	return move->kind == MOVE_TIMER ? BLOCKER_TIMER : BLOCKER_CLIENT;
}

/* Notes the wait of the request that the worker is taking up again. */
__noinline int note_resumption(struct thread *t)
{
	if (t && is_measuring(t))
		divide_wait(t, &t->request, blocker_before_move(t));
	return 0;
}

/* Notes what a move says of the request's dealings with its client and its upstream. */
__noinline int note_exchange(struct thread *t, struct site *site)
{
	struct question *question;
	struct next_move *move;
	u16 status;

	if (!t || !site || !is_measuring(t))
		return 0;
	question = &t->request.question;
	move = &t->slice.move;
	if (move->kind == MOVE_WRITE && is_on_upstream_socket(&t->slice)) {
		ask_upstream(t, question);
	} else if ((move->kind == MOVE_WRITE && move->socket) || move->kind == MOVE_END) {
		status = status_of(site, t->slice.seen.request);
		if (status) {
			t->request.status = status;
			t->request.responded_ns = t->waits.span_end_ns;
		}
	} else if (move->kind == MOVE_TIMER || move->kind == MOVE_CLOSE || reads_answer(move, question)) {
		end_question(t, question);
	}
	return 0;
}
