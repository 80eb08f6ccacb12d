/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines the state with which `nginx_sockets.h` follows one NGINX worker. A slice is a stretch of the worker's
 * time for one client connection. Each address is in the target, unless it is a socket's.
 */
#pragma once

#include "../common.h"

/* What a worker can be seen to do. */
enum move {
	MOVE_REST, /* It goes to sleep in its event loop. */
	MOVE_READ,
	MOVE_WRITE,
	MOVE_TIMER, /* It is about to run a timer. */
	MOVE_ACCEPT, /* It has accepted a connection. */
	MOVE_CLOSE, /* It is about to close a client's connection. */
	MOVE_STREAM_START, /* It is about to process an HTTP/2 or HTTP/3 request. */
	MOVE_STREAM_END, /* It is about to free an HTTP/2 request. */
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

/* The move that is being handled. */
struct next_move {
	u32 kind;
	u32 has_data; /* whether a read or a write moved any bytes */
	u64 context; /* the address of the log context that the move is for, or 0 */
	u64 socket; /* 0 unless the move is a read or a write */
	u64 connection; /* the socket's ngx_connection_t, which is a client's or an upstream's */
	u64 arrival_ns; /* when the data that is read had arrived, or 0 */
	u64 due_ns; /* when the timer that is run was due, or 0 */
	struct peer_key peer;
};

struct slice {
	u64 context; /* the address of the log context that the worker is serving, or 0 */
	u64 began_ns;
	u64 arrival_ns; /* when the data that was last read for this slice had arrived, or 0 */
	u64 socket; /* the socket of the last move, or 0 */
	u64 connection; /* the ngx_connection_t of that socket */
	u64 accepted; /* the connection that was last accepted, which may not be known to epoll yet */
	u32 site; /* the index of a site that has this build's offsets, or 0 if the thread is not followed */
	u32 last_move;
	u32 was_idle; /* whether the connection had no request at the last look, so that any now is a new one */
	u32 has_account; /* whether the thread's `request` is the account of the connection's request */
	u32 is_stored; /* whether the table of requests has an older copy of that account */
	u32 reserved; /* the `enum admission` of the request that the last read may have brought */
	struct log_context seen; /* the log context at the last look */
	struct next_move move;
};
