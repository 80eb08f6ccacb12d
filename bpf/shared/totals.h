/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines what BPF adds up for user space to collect, by route (a class of requests), by upstream server and by
 * worker. A span is a thread's time between two probe hits.
 */
#pragma once

#include "limits.h"

/* The indexes of the counters of overhead and of lost data. */
enum tally {
	TALLY_PROBE_HITS,
	TALLY_PROBE_NS, /* the calibrated cost of the probe hits */
	TALLY_SAMPLING_NS, /* time spent in the perf-event programs */
	TALLY_INTERRUPTS, /* the profiler's interrupts of any task but the idle one */
	TALLY_OTHER_SWITCHES, /* context switches that involve no probed thread */
	TALLY_TARGET_SWITCHES, /* context switches to or from a probed thread */
	TALLY_OTHER_SOCKET_CALLS, /* runs of a program on a socket call of a thread that is not probed */
	TALLY_STALL_WATCH_RUNS, /* the cost of the programs that watch for stalls, in runs for a thread that is no worker */
	TALLY_REQUEST_LINES, /* reads from clients that began with an HTTP/1 request */
	TALLY_ENCRYPTED_TURNS, /* times that a client sent enough under TLS to be a request, after an answer */
	TALLY_EVERY_REQUEST_HITS, /* hits of the sites that every request should reach */
	TALLY_RING_FULL,
	TALLY_PEER_TABLE_FULL,
	TALLY_REQUEST_TABLE_FULL,
	TALLY_PROCESS_TABLE_FULL,
	TALLY_WORKER_TABLE_FULL,
	TALLY_NO_START, /* requests that were seen to end but not to start */
	TALLY_NO_END, /* requests whose key was reused before they were seen to end */
	TALLY_ROUTE_UNREADABLE,
	TALLY_ROUTE_TABLE_FULL,
	TALLY_RULE_UNDECIDED, /* --route rules skipped because the method or the host was unreadable */
	TALLY_COUNTER_DISCARDED, /* spans in which a counter failed or did not run */
	/* Each of the next two is the first of MAX_SAMPLERS counters, one for each sampled event. */
	TALLY_SAMPLES_DROPPED,
	TALLY_OVERFLOWS = TALLY_SAMPLES_DROPPED + MAX_SAMPLERS, /* overflows in any process, target or not */
	TALLY_COUNT = TALLY_OVERFLOWS + MAX_SAMPLERS,
};

struct request_key {
	u64 id;
	u32 pid;
	u32 pad;
};

/* A route's name is its text, then the name of its parent if it has one, and then its class of status. */
struct route_name {
	u8 text[ROUTE_BYTES]; /* padded with zeros */
	u16 parent; /* the number of the route that this one divides, or 0 */
	u16 status_class; /* the first digit of the status, or 0 */
} __attribute__((aligned(8)));

/* A name that has no route's number, with what its requests have cost meanwhile. */
struct candidate {
	u32 hash; /* 0 if the slot is free */
	u32 requests;
	u64 cpu_ns;
	u64 rival_hash; /* of the last other name that wanted the slot */
	struct route_name name;
};

struct histogram {
	u64 sum;
	u32 buckets[BUCKETS];
};

/*
 * A route has one histogram for each column, and one for each meter from COLUMN_METERS on. CLIENT is the wall
 * time plus the time that the request lay in its socket's queue, and holds the requests for which that is known.
 */
enum column { COLUMN_WALL, COLUMN_CLIENT, COLUMN_METERS };

/* What a request that is not ready to run is waiting for. CALL is a call that blocks the worker itself. */
enum blocker {
	BLOCKER_CONNECTING, BLOCKER_UPSTREAM, BLOCKER_CLIENT, BLOCKER_TIMER, BLOCKER_CALL, BLOCKER_TASK, BLOCKERS
};

/* The totals of a route that need no histogram. */
struct route_sums {
	u64 probe_ns;
	u64 waiting_ns; /* time for which the requests were ready but did not run */
	u64 untimed; /* the requests that were counted but not measured */
	u64 queue_ns; /* time in the sockets' queues, of the requests in COLUMN_CLIENT */
	u64 statuses[STATUS_CLASSES]; /* the known statuses by first digit, and under 0 those with no response */
	u64 blocked_ns[BLOCKERS];
};

/* The far end of a connection to an upstream server. A Unix socket has only a family. */
struct peer_key {
	u32 address[4]; /* in network order; an IPv4 address takes the first word */
	u16 port; /* in network order */
	u16 family;
	u32 pad;
};

/* How long one upstream server kept requests waiting. */
struct peer_waits {
	u64 connections;
	u64 connecting_ns;
	u64 answers;
	u64 first_byte_ns; /* from the last write of each request to the arrival of its answer */
};

/*
 * Whether new requests are measured. Under an overhead budget the probes are attached only for short periods,
 * called bursts. Requests from a burst's early and late parts are counted apart, so that user space can tell
 * when the early ones have all ended. ADMIT_ALWAYS applies when there are no bursts.
 */
enum admission { ADMIT_NONE, ADMIT_EARLY, ADMIT_LATE, ADMIT_ALWAYS };

struct worker_key {
	u32 tid;
	u32 domain; /* the L3 domain, which is a set of CPUs that share an L3 cache */
};

/* Totals, for the requests that ended on one thread in one L3 domain. */
struct worker {
	u64 pid;
	u64 requests;
	u64 cpu_ns; /* the requests' CPU time, less the probes' cost */
	u64 running_ns; /* the thread's CPU time, in requests or not */
	u64 runnable_ns; /* the thread's time on a run queue */
};
