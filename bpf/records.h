/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Everything that crosses between BPF and user space. Fixed-width fields, explicit padding. */
#pragma once

#include "kernel.h"

#define MAX_METERS 16 /* CPU time, then the perf counters */
#define MAX_SAMPLERS 8
#define ROUTE_BYTES 48
#define BUCKETS 1280
#define MAX_FRAMES 384

enum tally {
	TALLY_PROBE_HITS,
	TALLY_PROBE_NS,
	TALLY_RING_FULL,
	TALLY_REQUEST_TABLE_FULL,
	TALLY_PROCESS_TABLE_FULL,
	TALLY_NO_START,
	TALLY_NO_END,
	TALLY_ROUTE_UNREADABLE,
	TALLY_ROUTE_TABLE_FULL,
	TALLY_COUNTER_DISCARDED,
	/* One of each for every sampled event. */
	TALLY_SAMPLES_DROPPED,
	TALLY_OVERFLOWS = TALLY_SAMPLES_DROPPED + MAX_SAMPLERS, /* in any process */
	TALLY_COUNT = TALLY_OVERFLOWS + MAX_SAMPLERS,
};

/* What reaching a probe site means. A site may have several, which apply in this order. */
enum action {
	ACTION_END = 1,
	ACTION_START = 2,
	ACTION_RESUME = 4,
	ACTION_SUSPEND = 8,
	ACTION_POLL = 16,
	/* With START or RESUME: the work since the last site was this request's. */
	ACTION_BACKDATE = 32,
	/* With END: the request also pays for the rest of its slice. */
	ACTION_LINGER = 64,
	/* With START or END: the site is also reached when there is nothing to start or end. */
	ACTION_TENTATIVE = 128,
};

enum key_source { KEY_CURRENT, KEY_THREAD, KEY_ARG0, KEY_ARG0_FIELD };

enum route_source { ROUTE_FIXED, ROUTE_COUNTED_STRING, ROUTE_REQUEST_LINE };

struct site {
	u32 actions;
	u32 key_source;
	u32 key_offset;
	u32 route_source;
	u32 route_offset; /* the route itself for ROUTE_FIXED */
	u32 cost_ns;
	u32 step_ns; /* single-stepping, which follows the program */
};

struct request_key {
	u64 id;
	u32 pid;
	u32 pad;
};

struct route_name {
	u8 text[ROUTE_BYTES];
};

struct histogram {
	u64 sum;
	u32 buckets[BUCKETS];
};

/* A route has one histogram for each of these, and then one for each meter. */
enum column { COLUMN_WALL, COLUMN_PROBE_NS, COLUMN_METERS };

enum record_kind {
	RECORD_SAMPLE,
	RECORD_SPAN,
	RECORD_FORK,
	RECORD_EXEC,
	RECORD_EXIT,
	RECORD_REQUEST,
	RECORD_RAN,
};

/* A field that the kernel left unset is 0. */
struct memory_fields {
	u64 address;
	u64 data_source;
	u32 weight;
	u32 ibs_bytes;
	u8 ibs[56]; /* the capabilities, then the registers up to the linear address */
};

struct sample_head {
	u32 kind;
	u32 event;
	u64 time_ns;
	u32 pid;
	u32 tid;
	u32 cpu;
	u32 span; /* 0 when no span record will follow */
	u64 period;
	u64 code_pages; /* changes when the process maps or unmaps code */
	u8 comm[16];
	u32 kernel_frames;
	u32 user_frames;
	struct memory_fields memory;
};

/* Only the frames in use are sent: the kernel's, then the user's, each leaf first. */
struct sample_record {
	struct sample_head head;
	u64 frames[MAX_FRAMES];
};

/* Names the route of a span that was sampled. NGINX says whose work it did only afterwards. */
struct span_record {
	u32 kind;
	u32 tid;
	u32 span;
	s32 route; /* -1 for none */
};

struct process_record {
	u32 kind;
	u32 pid;
	u32 parent;
	u32 pad;
	u64 cpu_ns; /* at exit */
};

/* Sent only during a recovery round. RECORD_RAN uses `cpu` and `end_ns` alone. */
struct request_record {
	u32 kind;
	u32 route;
	u32 cpu;
	u32 probe_ns;
	u64 start_ns;
	u64 end_ns;
	u64 cpu_ns;
};
