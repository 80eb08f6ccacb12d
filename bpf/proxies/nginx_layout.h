/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Reads NGINX's structures from the target's memory. The offsets here are of leading fields, which no configure
 * flag moves. Those that differ between builds are in `struct site`.
 */
#pragma once

#include "../common.h"

#define REQUEST_SIGNATURE 0x50545448 /* "HTTP", the first field of ngx_http_request_t */
#define SESSION_SIGNATURE 0x4d525453 /* "STRM", the first field of the stream module's ngx_stream_session_t */

enum {
	CONNECTION_FD = 24,
	CONNECTION_LOG = 80,
	LOG_DATA = 40,
	EVENT_LOG_BEFORE_TIMER = 8, /* An event's `log` is the field before its node in the tree of timers. */
};

/*
 * NGINX's ngx_http_log_ctx_t. Each client connection, and each HTTP/2 stream, has one. Every timer and upstream
 * connection of a request leads to it, so its address is the key of the request's account.
 */
struct log_context {
	u64 connection;
	u64 request; /* 0 between requests */
	u64 last_request; /* left behind when the request is freed */
};

/* The first fields of ngx_http_request_t. */
struct request_head {
	u32 signature;
	u64 connection;
	u64 contexts_and_settings[4];
	u64 read_handler;
	u64 write_handler; /* 0 until the whole header has arrived, and the request is being processed */
};

static __always_inline bool read_request_head(struct request_head *head, u64 request)
{
	return !bpf_probe_read_user(head, sizeof(*head), (void *)request) && head->signature == REQUEST_SIGNATURE;
}

/* The address of the log context that a connection's events lead to. */
static __always_inline u64 context_of(u64 connection)
{
	return word_at(word_at(connection + CONNECTION_LOG) + LOG_DATA);
}

/* The connection that NGINX registered a socket with in epoll, or 0. NGINX keeps a flag in the lowest bit. */
static __always_inline u64 connection_of(struct sock *sk)
{
	void *link = sk->sk_socket->file->f_ep->first;
	struct epitem *item = link - bpf_core_field_offset(struct epitem, fllink);

	return link ? BPF_CORE_READ(item, event.data) & ~1ULL : 0;
}
