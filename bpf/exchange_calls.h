/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Describes a socket call for `exchanges.h`, from what only the kernel's socket can tell. The result is a
 * move: a step at which a thread may turn to another request. Its context is that request's key.
 */
#pragma once

#include "exchanges.h"

/*
 * Whether the move starts a question (a request) to an upstream server, as the first write after an answer
 * does.
 */
static __always_inline bool starts_question(struct next_move *move, struct sock *sk, struct tcp_sock *tcp)
{
	struct connection *connection;

	if (move->kind != MOVE_WRITE || move->result <= 0)
		return false;
	/* Only TCP counts the bytes received, so any other socket's write is taken for a new question. */
	connection = tcp ? connection_state(sk) : NULL;
	if (!tcp || !connection)
		return true;
	if (connection->request_turn == tcp->bytes_received + 1)
		return false;
	connection->request_turn = tcp->bytes_received + 1;
	return true;
}

/* Looks for the start of an encrypted request in a read from a client. */
static __always_inline void look_for_record(struct next_move *move, struct sock *sk, struct tcp_sock *tcp)
{
	struct connection *connection;

	if (!is_tls_record(word_at(move->bytes.address)))
		return;
	note_traffic(TRAFFIC_OPAQUE);
	connection = READ_ONCE(has_parser) ? NULL : connection_state(sk);
	if (connection)
		find_request_record(move, connection, tcp->bytes_sent);
}

/* Adds its side and its bytes to the move of a socket call, and its context unless that is a task. */
static __always_inline void describe_exchange_call(struct thread *t, struct task_struct *thread, struct sock *sk)
{
	struct next_move *move = &t->slice.move;
	struct tcp_sock *tcp = bpf_skc_to_tcp_sock(sk);

	move->is_upstream = !is_accepted(sk);
	move->is_first = tcp && (move->kind == MOVE_READ ? tcp->bytes_received : tcp->bytes_sent) == move->result;
	move->fills_socket = sk->sk_socket->flags & SOCK_NOSPACE;
	move->bytes.length = move->record.length = 0;
	if (move->result < 0 && move->result != -EAGAIN && move->result != -EINTR)
		move->kind = MOVE_CLOSE; /* A connection that has been reset passes no hook when it is closed. */
	if (follows_connections(t))
		move->context = move->socket;
	else if (move->is_upstream || !move->context)
		return;
	if (!tcp && t->slice.follower == FOLLOW_TASKS)
		note_traffic(TRAFFIC_HIDDEN); /* A Unix socket's close passes no hook. */
	if (move->result > 0 && reads_wire(t)) {
		move->bytes = first_bytes_of_call(thread, move->result);
		move->vector = move->bytes.length < move->result ? vector_of_call(thread) : 0;
	}
	if (move->is_upstream)
		describe_upstream_call(t, starts_question(move, sk, tcp));
	else if (tcp && move->kind == MOVE_READ && move->bytes.length && t->slice.follower != FOLLOW_TASKS)
		look_for_record(move, sk, tcp);
}
