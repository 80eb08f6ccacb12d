/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines what user space tells BPF of the target: its sites, which are the probed instructions, its processes, and the
 * rules that divide its requests into routes.
 */
#pragma once

#include "limits.h"

/* What reaching a probe site means. A site may have several, which apply in this order. */
enum action {
	ACTION_END = 1, /* The request ends. */
	ACTION_START = 2, /* The request starts. */
	ACTION_RESUME = 4, /* The thread starts to work on the request again. */
	ACTION_SUSPEND = 8, /* The thread stops working on the request for now. */
	ACTION_POLL = 16, /* The event loop has polled for ready requests. */
	/* With START or RESUME: the work since the last site was this request's. */
	ACTION_BACKDATE = 32,
	/* With END: the request is also charged for the thread's work up to the next switch of request. */
	ACTION_LINGER = 64,
	/* With START or END: the site is also reached when there is nothing to start or end. */
	ACTION_TENTATIVE = 128,
	/*
	 * The actions from here on are never combined with others. Work between ENTER_SHARED and LEAVE_SHARED,
	 * such as a TLS handshake, is charged to no request, and the span around that work continues.
	 */
	ACTION_ENTER_SHARED = 256,
	ACTION_LEAVE_SHARED = 512,
	/* ACCEPT reads the route of a new request, which starts at SPAWN, in the next async task. */
	ACTION_ACCEPT = 1024,
	ACTION_SPAWN = 2048,
	/* The running request sends a response. The site's key is the address of the response's header. */
	ACTION_RESPOND = 4096,
	/* A TLS library is called to fill the buffer in its second argument, or to send what that holds. */
	ACTION_DECRYPT = 8192,
	ACTION_ENCRYPT = 16384,
};

/*
 * Where a site finds its request's key, the value that identifies a request while it is in flight. CURRENT is
 * the key of the thread's running request, and SUSPENDED is the key that the thread last suspended.
 */
enum key_source { KEY_CURRENT, KEY_THREAD, KEY_ARG0, KEY_ARG0_FIELD, KEY_ARG1, KEY_SUSPENDED };

/*
 * Where a site finds its request's route. FIXED is a constant, COUNTED_STRING is a length and a pointer in
 * NGINX's request, REQUEST_LINE is raw HTTP/1 text, URI_SLICES is a Rust URI, and ARGUMENTS is a pointer and
 * a length that are passed to the site.
 */
enum route_source {
	ROUTE_FIXED, ROUTE_COUNTED_STRING, ROUTE_REQUEST_LINE, ROUTE_URI_SLICES, ROUTE_ARGUMENTS
};

/* Where a site that ends a request finds the HTTP status. RESPONDED is the one that ACTION_RESPOND noted. */
enum status_source { STATUS_NONE, STATUS_ARG0_FIELD, STATUS_ARG1, STATUS_RESPONDED };
/* The status of a request that ended before the proxy had given it one. */
#define NO_RESPONSE 1

/* Where a USDT mark keeps an argument. */
enum operand_kind { OPERAND_CONSTANT, OPERAND_REGISTER, OPERAND_MEMORY };

struct operand {
	u32 kind;
	u16 register_offset; /* the register's byte offset in `struct registers` */
	u16 unused_bits; /* the high bits to clear, for an argument narrower than 64 bits */
	s64 value; /* the constant, or the displacement */
};

/*
 * What to do at one probed instruction. Each offset is from the address in the site's first argument, and is
 * 0 where the field's place is not known.
 */
struct site {
	u32 actions; /* a mask of `enum action` */
	u32 key_source;
	u32 key_offset;
	u32 route_source;
	u32 route_offset; /* the path's offset, or the route's number for ROUTE_FIXED */
	u32 host_offset;
	u32 method_offset;
	u32 protocol_offset;
	u32 status_source;
	u32 status_offset;
	u32 cost_ns; /* the calibrated cost of one hit */
	u32 step_ns; /* the cost of single-stepping the instruction, paid after the BPF program returns */
	u32 has_operands; /* whether `operands` locates the arguments, as for a USDT mark */
	u32 is_on_every_request; /* whether every request should reach the site, or another with this flag */
	u32 event_loop_offset; /* of the function that runs the event loop, from the start of the executable's code */
	u32 event_loop_bytes;
	u32 pad;
	u32 raw_path_offset; /* the offset of the path as the client sent it, which no rewrite changes */
	struct operand operands[MARK_ARGUMENTS];
};

/* What tells whose work a socket call is. */
enum follower {
	FOLLOW_NOTHING, /* The process is not being followed at its socket calls. */
	FOLLOW_NGINX, /* NGINX's own structures tell. */
	FOLLOW_TASKS, /* The running async task tells. Uprobes on named functions show where it pauses. */
	FOLLOW_POLLS, /* The running async task tells. A uprobe shows each time that a task is run. */
	FOLLOW_CONNECTIONS, /* Only the socket tells. */
};

/* What is known of a process that runs the proxy. */
struct proxy_process {
	u32 follower;
	u32 nginx_site; /* the index of a site that has the offsets of this build of NGINX */
	/* The offset from a thread's pointer to the id of its running async task, or 0 if it runs none. */
	s32 task_id_offset;
};

/*
 * How much the socket calls of a proxy other than NGINX show of its requests. PLAIN is HTTP/1 that can be
 * read there. OPAQUE is encrypted, so uprobes must say where a request starts and ends. HIDDEN requests, such
 * as HTTP/2's, make no socket calls of their own.
 */
enum traffic { TRAFFIC_PLAIN, TRAFFIC_OPAQUE, TRAFFIC_HIDDEN };

/* One of the user's --route rules. Each pattern ends with a 0, and an empty one matches anything. */
struct route_rule {
	u32 route;
	u32 pad;
	u64 method; /* the method's first eight letters, or 0 for any method */
	u8 host[PATTERN_BYTES];
	u8 path[PATTERN_BYTES];
};
