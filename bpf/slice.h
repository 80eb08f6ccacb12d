/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines the state with which `sockets.h` follows one worker. A slice is a stretch of the worker's time for
 * one context: the log context of an NGINX connection, the id of an async task, or a client's socket. A span
 * is the time between two of the worker's moves, which `enum move` lists. Each address is in the target,
 * unless it is a socket's.
 */
#pragma once

#include "meters.h"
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
	MOVE_POLL, /* It is about to run an async task. */
	MOVE_RELEASE, /* It is about to free an async task. */
};

/* A request that other work is done for. It may end first, and then its key may pass to another. */
struct owner {
	u64 key; /* 0 if there is no such request */
	u64 start_ns;
	u32 route;
	u32 pad;
};

/* The most requests that share a span. HAProxy takes up to 200 events from one poll, and usually far fewer. */
#define MAX_BATCH 64

/* The requests that a thread has read for in a row, which `batches.h` explains. */
struct batch {
	u64 keys[MAX_BATCH];
	u64 weights[MAX_BATCH];
	u64 reads_answer; /* a bit for each key whose read was from an upstream server */
	u64 weight; /* the sum of the requests' weights */
	u64 heaviest; /* the greatest of them, with its route in the low bits */
	u32 count;
	u32 pad;
	struct cost part; /* scratch space for one request's share */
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
	/* The next two are for NGINX alone. */
	u64 connection; /* the socket's ngx_connection_t, which is a client's or an upstream's */
	u64 is_datagram; /* whether the socket is one on which UDP is listened for */
	/* The rest are for `exchanges.h` alone. */
	u64 task; /* the address of the task that is polled, or the id of the one that is released */
	u64 site; /* the index of the site at which the task is polled */
	struct bytes bytes; /* the first of the bytes that were moved, or of the request that starts */
	u64 vector; /* the list of pieces that `bytes` is the first of, or 0 */
	struct bytes record; /* the payload of a TLS record that may start a request; the length is 0 if there is none */
	bool follows_answer; /* whether the server has written enough for a response since the record before that one */
	bool is_upstream;
	bool is_first; /* whether no bytes had gone this way on the connection before */
	bool fills_socket; /* whether the socket can take no more for now */
};

struct slice {
	u64 context; /* the context that the worker is serving, or 0 */
	u64 began_ns;
	u64 arrival_ns; /* when the data that was last read for this slice had arrived, or 0 */
	u32 follower; /* enum follower */
	u32 is_unclaimed; /* whether the running span goes to the next move's context, should that move end some work */
	struct task_ids tasks;
	/* The next eight are for `exchanges.h` alone. */
	struct owner owner; /* whose the running span is, should that request have moved on when the span ends */
	struct owner last_request; /* the request that the thread last began */
	u64 polled_task; /* the address of the running task, if its account ends when it does */
	u64 polled_ns; /* when the running task was polled */
	u64 plaintext; /* the buffer that a TLS library was last asked to fill, or 0 */
	u32 status; /* the status of the response that a TLS library was last asked to send, or 0 */
	u64 has_read_request; /* whether the running task has read a plain request since it last wrote */
	u32 task_site; /* the index of the site at which the running task was polled */
	/* All but the last of the rest are for NGINX alone. */
	u32 site; /* the index of a site that has this build's offsets */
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
