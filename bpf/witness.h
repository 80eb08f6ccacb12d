/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Counts the requests that clients send, by their sockets alone, as a check on however requests are followed. A turn is
 * what a client sends between two of the server's writes.
 */
#pragma once

#include "commit.h"
#include "http1.h"

/* A shorter TLS record holds an alert, or HTTP/2's flow control. */
#define SHORTEST_COUNTED_RECORD 50

/* What is known of a connection. The kernel frees it with the socket. */
struct connection {
	/*
	 * Each of these is one more than the bytes that had been sent when a turn was last counted, or last began a request.
	 * On an upstream's connection the second counts the bytes that had been received when the last question began.
	 */
	u64 counted_turn;
	u64 request_turn;
	u64 phase; /* the `enum tls_phase` of `tls.h` */
};

struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct connection);
} cl_connections SEC(".maps");

static __always_inline struct connection *connection_state(struct sock *sk)
{
	return bpf_sk_storage_get(&cl_connections, sk, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
}

/* Looks at the bytes that the current call has read from a TCP socket. Only x86-64's system calls are known. */
static __always_inline void witness_read(struct sock *sk, struct tcp_sock *tcp)
{
#if defined(__TARGET_ARCH_x86)
	struct connection *connection;
	u64 address, header;
	u32 opening;

	if (!is_accepted(sk) || READ_ONCE(admitting) == ADMIT_NONE)
		return;
	address = first_bytes_of_call(bpf_get_current_task_btf(), 0).address;
	opening = opening_of(address, LINE_BYTES);
	if (opens_request(opening))
		tally_cost(TALLY_REQUEST_LINES, 1);
	connection = opening == OPENING_TLS_RECORD ? connection_state(sk) : NULL;
	if (!connection || connection->counted_turn == tcp->bytes_sent + 1)
		return;
	connection->counted_turn = tcp->bytes_sent + 1;
	header = word_at(address);
	if ((u8)header == RECORD_DATA && record_length(header) >= SHORTEST_COUNTED_RECORD)
		tally_cost(TALLY_ENCRYPTED_TURNS, 1);
#endif
}
