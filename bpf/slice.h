/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines the state with which `sockets.h` follows one worker. A slice is a stretch of the worker's time for one
 * context: the log context of an NGINX connection, or the id of an async task. Each address is in the target, unless it
 * is a socket's.
 */
#pragma once

#include "proxies/nginx_layout.h"
#include "socket_calls.h"

/* What a worker can be seen to do. */
enum move {
	MOVE_REST, /* It goes to sleep in its event loop. */
	MOVE_READ,
	MOVE_WRITE,
	MOVE_TIMER, /* It is about to run a timer, or to look at one. */
	MOVE_YIELD, /* Its async task lets the others run first. */
	MOVE_ACCEPT, /* It has accepted a connection. */
	MOVE_CLOSE, /* It is closing a connection. */
	MOVE_START, /* It is about to process a request that no socket call shows, such as one of HTTP/2. */
	MOVE_END, /* It is about to free such a request. */
};

/* The move that is being handled. */
struct next_move {
	u32 kind;
	s32 result; /* the bytes that a read or a write moved, or a negative error */
	u64 context; /* the context that the move is for, or 0 */
	u64 socket; /* 0 unless the move is a socket call */
	u64 arrival_ns; /* when the data that is read had arrived, or 0 */
	u64 due_ns; /* when the timer that is run was due, or 0 */
	struct peer_key peer;
	/* The next is for NGINX alone. */
	u64 connection; /* the socket's ngx_connection_t, which is a client's or an upstream's */
	/* The rest are for async tasks alone. */
	struct bytes bytes; /* the first of the bytes that were moved, or of the request that starts */
	bool is_upstream;
	bool is_first; /* whether no bytes had gone this way on the connection before */
	bool fills_socket; /* whether the socket can take no more for now */
};

struct slice {
	u64 context; /* the context that the worker is serving, or 0 */
	u64 began_ns;
	u64 arrival_ns; /* when the data that was last read for this slice had arrived, or 0 */
	u32 site; /* the index of a site that has this build's offsets, or 0 if the thread is not followed */
	u32 is_unclaimed; /* whether the running span goes to the next move's context, should that move end some work */
	struct task_ids tasks;
	/* All but the last are for NGINX alone. */
	u32 last_move;
	u64 socket; /* the socket of the last move, or 0 */
	u64 connection; /* the ngx_connection_t of that socket */
	u64 accepted; /* the connection that was last accepted, which may not be known to epoll yet */
	u32 was_idle; /* whether the connection had no request at the last look, so that any now is a new one */
	u32 has_account; /* whether the thread's `request` is the account of the connection's request */
	u32 is_stored; /* whether the table of requests has an older copy of that account */
	u32 reserved; /* the `enum admission` of the request that the last read may have brought */
	struct log_context seen; /* the log context at the last look */
	struct next_move move;
};
