/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Starts and ends plain HTTP/1 requests by the bytes that a server reads from its clients and writes to them.
 * A move is the socket call or uprobe hit that is being handled, and an account holds a request's costs.
 */
#pragma once

#include "exchange_accounts.h"
#include "http1.h"

/* The `enum traffic` that the attached uprobes suffice for, where tasks are followed by named functions. */
u32 expected_traffic;

static __always_inline bool reads_wire(struct thread *t)
{
	return t->slice.follower != FOLLOW_TASKS || READ_ONCE(expected_traffic) == TRAFFIC_PLAIN;
}

/* Opens the account of the request whose text is the move's bytes, and returns whether the request is measured. */
__noinline int begin_from_text(struct thread *t, u32 kind, u64 start_ns, s64 bytes_left)
{
	int route;

	commit(t);
	if (!t || READ_ONCE(admitting) == ADMIT_NONE)
		return false;
	route = route_of_request_line(&t->scratch, t->slice.move.bytes.address, t->slice.move.bytes.length);
	if (route == ROUTE_INCOMPLETE) {
		/* A parser is called again with all the text so far, but a later read has only the rest. */
		if (t->slice.move.kind == MOVE_START)
			return false;
		route = tally_unreadable(&t->scratch);
	}
	if (count_if_untimed(route) || !admit_request(t, route, start_ns))
		return false;
	t->request.kind = kind;
	t->request.bytes_left = bytes_left;
	store_account(t, t->slice.move.context);
	return true;
}

/*
 * Begins a request if a read from the client has brought one, and returns whether it did. `request` is the connection's
 * last, if that is still open.
 */
static __always_inline bool read_on_wire(struct thread *t, struct request *request)
{
	struct next_move *move = &t->slice.move;
	u32 opening;

	/* Only a chunked response can have ended unseen, as it does with trailers. Otherwise this is more of the request. */
	if (request && (request->kind != ACCOUNT_REQUEST || request->bytes_left != BODY_CHUNKED))
		return false;
	opening = opening_of(move->bytes.address, move->bytes.length);
	if (!opens_request(opening)) {
		if (!request && (opening == OPENING_TLS_RECORD || move->is_first))
			note_traffic(TRAFFIC_OPAQUE);
		return false;
	}
	note_traffic(TRAFFIC_PLAIN);
	t->slice.has_read_request = true;
	finish_account(t, request, move->context);
	return begin_from_text(t, ACCOUNT_REQUEST, t->waits.span_end_ns,
			       opening == OPENING_HEAD_REQUEST ? 0 : BODY_UNTIL_CLOSE);
}

/* Copies up to `wanted` of the bytes of a write. Returns NULL if they can't be read. */
static __always_inline struct message_head *written_bytes(struct next_move *move, u64 wanted)
{
	struct message_head *head = scratch_head();

	return head && gather(head, &move->bytes, move->vector, move->result, wanted) ? head : NULL;
}

/*
 * Takes the status and the length of the response from a write that starts one. `request` is NULL for a connection
 * with no account.
 */
__noinline int read_response_head(struct thread *t, struct request *request)
{
	struct message_head *head = t ? written_bytes(&t->slice.move, request ? HEAD_BYTES : LINE_BYTES) : NULL;
	u32 status = head && head->length >= sizeof("HTTP/1.1 200") ? status_in(word_of(head, 0), word_of(head, 8)) : 0;

	if (!head || !is_final(status))
		return 0;
	if (!request) {
		tally(TALLY_NO_START, 1);
		return 0;
	}
	request->status = status;
	if (!measure_head(head)) {
		/* The head is too long or comes in several writes, so the next request has to show where this one ended. */
		request->bytes_left = BODY_CHUNKED;
		return note_traffic(TRAFFIC_OPAQUE);
	}
	/* Until now the count is 0 only for a HEAD request, whose response has no body either. */
	if (!request->bytes_left || status == 204 || status == 304)
		head->body = 0;
	else if (status == 101)
		head->body = BODY_UNTIL_CLOSE;
	request->bytes_left = head->body < 0 ? head->body : head->at + head->body;
	return 0;
}

/* Returns whether a write to the client is the last of the request's response. */
static __always_inline bool write_on_wire(struct thread *t, struct request *request)
{
	struct next_move *move = &t->slice.move;
	struct message_head *head;

	if (!request->status)
		read_response_head(t, request);
	if (!request->status || request->bytes_left == BODY_UNTIL_CLOSE)
		return false;
	if (request->bytes_left == BODY_CHUNKED) {
		head = written_bytes(move, 0);
		return head && !head->unread && ends_with_last_chunk(&head->piece);
	}
	request->bytes_left -= move->result;
	return request->bytes_left <= 0;
}
