/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows a Pingora thread from move to move. `sockets.h` explains moves.
 *
 * Each move belongs to the tokio task that makes it, and a task's id is the key of its request. Any thread may take
 * up a task at any time, so accounts stay in the table of requests.
 *
 * Plain HTTP/1 is read on the wire, and causes no trap. Under TLS, uprobes add each request's start, status and end.
 * Either way they add a task's sleeps and yields, after which it runs again with no socket call.
 */
#pragma once

#include "../moves.h"
#include "../sites.h"
#include "tokio.h"

/* The `enum traffic` that the attached uprobes suffice for. */
u32 expected_traffic;
/* A bit for each `enum traffic` that has been seen. */
u32 traffic_seen;

static __always_inline bool reads_wire(void)
{
	return READ_ONCE(expected_traffic) == TRAFFIC_PLAIN;
}

/* Wakes user space at the first sight of each kind of traffic, since that may need more uprobes. */
__noinline int note_traffic(u32 traffic)
{
	u32 bit = 1 << (traffic & 31);

	if (!(READ_ONCE(traffic_seen) & bit)) {
		__sync_fetch_and_or(&traffic_seen, bit);
		wake_user_space();
	}
	return 0;
}

/* Moves a request from the table to `t->request`, where it can still be charged until it is committed. */
static __always_inline void finish_task_request(struct thread *t, struct request *request)
{
	end_question(t, &request->question);
	t->request = *request;
	t->closing_key = t->slice.move.context;
	t->closing_ns = request->status && request->responded_ns ? request->responded_ns : t->waits.span_end_ns;
	t->request.status = t->request.status ?: NO_RESPONSE;
	delete_account(t, t->closing_key);
}

/* Opens the account of the request whose text is the move's bytes, unless it is not to be measured. */
__noinline int begin_task_request(struct thread *t, u64 start_ns, s64 bytes_left)
{
	u32 admission = READ_ONCE(admitting);
	int route;

	if (!t || admission == ADMIT_NONE)
		return 0;
	commit(t);
	route = route_of_request_line(&t->scratch, t->slice.move.bytes.address, t->slice.move.bytes.length);
	if (route == ROUTE_INCOMPLETE) {
		/* A parser is called again with all the text so far, but a later read has only the rest. */
		if (!reads_wire())
			return 0;
		route = tally_unreadable();
	}
	if (count_if_untimed(route))
		return 0;
	add_to_in_flight(admission);
	open_account(t, route, admission, t->slice.arrival_ns, start_ns);
	t->request.bytes_left = bytes_left;
	store_account(t, t->slice.move.context);
	return 0;
}

/* Begins a request if a read from the client has brought one. `request` is the task's last, if that is still open. */
static __always_inline void read_on_wire(struct thread *t, struct request *request)
{
	struct next_move *move = &t->slice.move;
	u32 opening;

	/* Only a chunked response can have ended unseen, as it does with trailers. Otherwise this is more of the request. */
	if (request && request->bytes_left != BODY_CHUNKED)
		return;
	opening = opening_of(move->bytes.address, move->bytes.length);
	if (!opens_request(opening)) {
		if (!request && (opening == OPENING_TLS_RECORD || move->is_first))
			note_traffic(TRAFFIC_OPAQUE);
		return;
	}
	note_traffic(TRAFFIC_PLAIN);
	if (request) {
		finish_task_request(t, request);
		commit(t);
	}
	begin_task_request(t, t->waits.span_end_ns, opening == OPENING_HEAD_REQUEST ? 0 : BODY_UNTIL_CLOSE);
}

/*
 * Takes the status and the length of the response from a write that starts one. `request` is NULL for a task with no
 * account.
 */
__noinline int read_response_head(struct thread *t, struct request *request)
{
	struct response_head *head = t ? read_head(&t->slice.move.bytes) : NULL;
	u32 status = head ? status_in(head) : 0;

	/* An interim response is followed by another, unless it switches protocols. */
	if (!head || (status < 200 && status != 101))
		return 0;
	if (!request) {
		tally(TALLY_NO_START, 1);
		return 0;
	}
	request->status = status;
	if (!measure_head(head)) {
		request->bytes_left = BODY_UNTIL_CLOSE;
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

	if (!request->status)
		read_response_head(t, request);
	if (!request->status || request->bytes_left == BODY_UNTIL_CLOSE)
		return false;
	if (request->bytes_left == BODY_CHUNKED)
		return move->bytes.length == move->result && ends_with_last_chunk(&move->bytes);
	request->bytes_left -= move->result;
	return request->bytes_left <= 0;
}

/* Notes what a move says of the dealings of a task, which has this account or none, with its client and upstream. */
__noinline int note_task_exchange(struct thread *t, struct request *request)
{
	struct next_move *move;
	bool has_data, has_ended;

	if (!t)
		return 0;
	move = &t->slice.move;
	has_data = move->result > 0;
	if (move->kind == MOVE_READ && !move->is_upstream) {
		if (has_data && reads_wire())
			read_on_wire(t, request);
		return 0;
	}
	if (!request) {
		if (move->kind == MOVE_WRITE && !move->is_upstream && has_data && reads_wire() &&
		    READ_ONCE(admitting) == ADMIT_ALWAYS)
			read_response_head(t, NULL);
		return 0;
	}
	if (move->kind == MOVE_WRITE)
		request->awaits_space = move->fills_socket;
	if (move->is_upstream) {
		if (move->kind == MOVE_WRITE)
			ask_upstream(t, &request->question);
		else if (move->kind == MOVE_CLOSE || reads_answer(move, &request->question))
			end_question(t, &request->question);
		return 0;
	}
	has_ended = move->kind == MOVE_CLOSE || move->kind == MOVE_END;
	if (move->kind == MOVE_WRITE && has_data) {
		request->responded_ns = t->waits.span_end_ns;
		has_ended = reads_wire() && write_on_wire(t, request);
	}
	if (has_ended)
		finish_task_request(t, request);
	return 0;
}

/* Notes the wait of a request whose task is running again, by the first move that the task makes. */
__noinline int note_task_resumption(struct thread *t, struct request *request)
{
	struct next_move *move;
	u32 blocker = BLOCKER_TASK;

	if (!t || !request)
		return 0;
	move = &t->slice.move;
	if (move->kind == MOVE_TIMER)
		blocker = BLOCKER_TIMER;
	else if (move->kind == MOVE_READ || request->awaits_space)
		blocker = move->is_upstream ? BLOCKER_UPSTREAM : BLOCKER_CLIENT;
	else if (request->question.sent_ns)
		blocker = BLOCKER_UPSTREAM;
	else if (move->kind == MOVE_WRITE && move->is_upstream && move->is_first)
		blocker = BLOCKER_CONNECTING;
	else
		/* Nothing shows when another task woke this one, but no task is ready while its thread sleeps. */
		move->due_ns = t->waits.woke_ns ?: request->last_ns;
	divide_wait(t, request, blocker);
	return 0;
}

/* Charges the span that has just ended, and follows the thread to the task of `slice.move`. */
__noinline int follow_task(struct thread *t)
{
	struct request *last, *next;
	struct next_move *move;
	struct slice *slice;
	bool is_same_task, is_claimed;

	if (!t)
		return 0;
	slice = &t->slice;
	move = &slice->move;
	is_same_task = move->context == slice->context;
	next = find_request(t, move->context);
	last = t->closing_key ? &t->request : is_same_task ? next : find_request(t, slice->context);
	/* Another thread has taken up the task that this one last ran. */
	if (last && last->last_ns > t->waits.span_start_ns)
		last = NULL;
	if (!is_same_task)
		slice->arrival_ns = 0;
	if (move->arrival_ns && !move->is_upstream)
		slice->arrival_ns = move->arrival_ns;

	if (move->kind == MOVE_START && !next) {
		/* The work since the task's read was this request's: decrypting it. */
		begin_task_request(t, is_same_task ? t->waits.span_start_ns : t->waits.span_end_ns, 0);
		next = find_request(t, move->context);
		last = is_same_task ? next : NULL;
	}
	is_claimed = next && next != last && ends_work(move->kind) && slice->is_unclaimed;
	slice->began_ns = is_claimed ? t->waits.span_start_ns + slept_ns(t) : t->waits.span_end_ns;
	if (next && next != last)
		note_task_resumption(t, next);
	if (last && !is_claimed)
		last->blocked_ns[BLOCKER_CALL] += slept_ns(t);
	charge_span(t, is_claimed ? next : last);
	commit(t);
	note_task_exchange(t, next);

	slice->context = t->current_key = move->context;
	/* A task that has read from its upstream goes to the back of the queue, and does most of its work later. */
	slice->is_unclaimed = leaves_span_unclaimed(move->kind) || move->is_upstream;
	return 0;
}

/* Adds its task and its bytes to the move of a socket call. */
static __always_inline void describe_task_call(struct thread *t, struct task_struct *thread, struct sock *sk)
{
	struct next_move *move = &t->slice.move;
	struct tcp_sock *tcp = bpf_skc_to_tcp_sock(sk);

	move->context = calling_task_id(&t->slice.tasks, thread);
	move->is_upstream = !is_accepted(sk);
	move->is_first = tcp && (move->kind == MOVE_READ ? tcp->bytes_received : tcp->bytes_sent) == move->result;
	move->fills_socket = sk->sk_socket->flags & SOCK_NOSPACE;
	move->bytes.length = 0;
	if (move->result < 0 && move->result != -EAGAIN && move->result != -EINTR)
		move->kind = MOVE_CLOSE; /* A connection that has been reset passes no hook when it is closed. */
	if (move->is_upstream || !move->context)
		return;
	if (!tcp)
		note_traffic(TRAFFIC_HIDDEN); /* Nor does a Unix socket. */
	if (move->result > 0 && reads_wire())
		move->bytes = first_bytes_of_call(thread, move->result);
}

/* Fills in the move of a uprobe's hit. Returns false if the hit is no move. */
static __always_inline bool describe_task_hit(struct thread *t, struct task_struct *thread, struct site *site,
					      struct registers *regs)
{
	struct next_move *move = &t->slice.move;

	move->context = calling_task_id(&t->slice.tasks, thread);
	read_arguments(t, site, regs);
	if (site->actions & ACTION_ACCEPT) {
		note_traffic(TRAFFIC_HIDDEN);
		return false;
	}
	if (site->actions & ACTION_RESPOND) {
		note_status(t, site, move->context);
		return false;
	}
	move->bytes = request_text(t->arguments);
	move->kind = site->actions & ACTION_START ? MOVE_START :
		     site->actions & ACTION_END ? MOVE_END :
		     site->actions & ACTION_RESUME ? MOVE_TIMER : MOVE_YIELD;
	return true;
}
