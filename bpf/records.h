/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines the data that crosses between BPF and user space, with fixed-width fields and explicit padding.
 *
 * A site is a probed instruction in the target. A span is a thread's time between two hits of sites, and is
 * charged to one request or to none. A meter is a quantity that is charged: meter 0 is CPU time, and the
 * others are perf counters. A route is a class of requests, by default the first segment of their path.
 */
#pragma once

#include "kernel.h"

/* Unless a source is given, each limit below trades capacity against map memory and verifier work. */
#define MAX_METERS 16 /* CPU time, then the perf counters; each needs a bit in a u32 mask */
#define MAX_SAMPLERS 8 /* perf events that are sampled at once */
#define ROUTE_BYTES 48 /* the longest name of a route */
#define BUCKETS 1280 /* per histogram: 64 exact values, then 32 for each power of two up to 2^44 */
#define MAX_FRAMES 512 /* kernel, native and Lua frames in one sample */
#define MAX_RANGES 256 /* code ranges per process; the binary search needs a power of two */
#define MAX_RULES 65536 /* distinct unwind rules, over all binaries */
#define SURVEY_PASSES 12 /* timed reads of each cache line; each needs a bit in `survey.cached` */
#define SURVEY_LINES 1024 /* cache lines in one `struct survey` */
#define MAX_SHARDS 16 /* copies of what requests write; a host with more L3 domains gives each copy to several */
#define MAX_CPUS 4096 /* entries in the table of each CPU's L3 domain */
#define MAX_ROUTES 1025 /* 1024 named routes, and the catch-all route `(other)` */
#define SLOWEST_KEPT 3 /* slowest requests that are tracked for each route */
#define MAX_ROUTE_RULES 32 /* --route rules given by the user */
#define PATTERN_BYTES 64 /* a --route rule's host or path pattern, with its final 0 */
#define STATUS_CLASSES 7 /* no response, 1xx to 5xx, and anything higher */
#define MARK_ARGUMENTS 3 /* the most that a USDT mark needs: `begin` has an id, a path and a length */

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
	 * The last five actions are never combined with others. Work between ENTER_SHARED and LEAVE_SHARED,
	 * such as a TLS handshake, is charged to no request, and the span around that work continues.
	 */
	ACTION_ENTER_SHARED = 256,
	ACTION_LEAVE_SHARED = 512,
	/* ACCEPT reads the route of a new request, which starts at SPAWN, in the next async task. */
	ACTION_ACCEPT = 1024,
	ACTION_SPAWN = 2048,
	/* The running request sends a response. The site's key is the address of the response's header. */
	ACTION_RESPOND = 4096,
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
	u32 is_mark; /* whether the site is a USDT mark, whose arguments `operands` locates */
	u32 raw_path_offset; /* the offset of the path as the client sent it, which no rewrite changes */
	struct operand operands[MARK_ARGUMENTS];
};

/* What is known of a process that runs the proxy. */
struct proxy_process {
	/* While its requests are followed at socket calls, the index of a site that has its offsets, or else 0. */
	u32 socket_site;
	/* The offset from a thread's pointer to the id of its running async task, or 0 if it runs none. */
	s32 task_id_offset;
};

/*
 * How much the socket calls of a proxy with async tasks show of its requests. PLAIN is HTTP/1 that can be read there.
 * OPAQUE is encrypted, so uprobes must say where a request starts and ends. HIDDEN requests, such as HTTP/2's, make
 * no socket calls of their own.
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

struct request_key {
	u64 id;
	u32 pid;
	u32 pad;
};

/*
 * A route's name, padded with zeros. A route that --by-status has divided has no text of its own: its first
 * byte is 0, its second is the class of status, and the four from index 4 are the undivided route's number.
 */
struct route_name {
	u8 text[ROUTE_BYTES];
} __attribute__((aligned(8)));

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
	u64 first_byte_ns; /* from the last write of each question to the arrival of its answer */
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

/* The first field of every record in a ring buffer, after the 64-bit time at which the record was sent. */
enum record_kind {
	RECORD_SAMPLE,
	RECORD_SPAN,
	RECORD_FORK,
	RECORD_EXEC,
	RECORD_EXIT,
	RECORD_REQUEST,
	RECORD_SWITCHED_IN, /* A thread of the process under a cache-eviction experiment was switched in. */
	RECORD_WOKE,
	RECORD_SLOW,
	RECORD_TOUCH,
	RECORD_WAKE_UP, /* A variable that user space waits on has changed. The record has no other field. */
	RECORD_LUA_CHUNK,
	RECORD_BLOCKED, /* A `struct sample_record` of a worker as it blocks in the midst of a turn. */
	RECORD_LINGERING, /* A `struct sample_record` of a worker whose turn is growing long. */
	RECORD_LONG_TURN,
};

/* What a sample knows of a memory access. A field that the kernel left unset is 0. */
struct memory_fields {
	u64 address;
	u64 data_source;
	u32 weight; /* the load's latency */
	u32 ibs_bytes; /* the bytes of `ibs` that are filled in */
	u8 ibs[56]; /* AMD IBS's raw record: the capabilities, then the registers up to the linear address */
};

/* How to find a frame's caller. The CFA (canonical frame address) is the stack pointer before the call. */
enum rule_kind {
	RULE_MISSING,
	RULE_UNSUPPORTED,
	RULE_OUTERMOST,
	RULE_OFFSET, /* The CFA is the `base` register plus `cfa`. */
	RULE_LOADED, /* The CFA is `addend` plus the word at `base` + `cfa` + `scale` * `index`. */
	RULE_PLT, /* The code is an x86-64 PLT entry. */
	RULE_SIGNAL, /* The code is the signal trampoline. */
	RULE_LUA_VM, /* The code is LuaJIT's interpreter. */
};

/* Where a function keeps a value of its caller's. */
enum place_kind {
	PLACE_UNCHANGED, /* The value is still in its own register. */
	PLACE_AT_CFA, /* The value is in memory, at `operand` from the CFA. */
	PLACE_AT_BP, /* The value is in memory, at `operand` from the frame pointer. */
	PLACE_IN_REGISTER, /* The value is in the register `operand`. */
};

struct place {
	u32 kind;
	s32 operand;
};

/* A register is given by its position, in words, in `struct registers`. */
struct rule {
	u8 kind;
	u8 base;
	u8 index;
	u8 scale; /* 0 if there is no index register */
	s32 cfa;
	s32 addend;
	struct place bp;
	struct place bx; /* The dynamic linker's resolver finds its frame by rbx, across its calls. */
	struct place return_address;
};

/* A row of an unwind table. Rows are in order of address, and each holds until the next. */
struct row {
	u32 address;
	u32 rule; /* an index into the map of `struct rule` */
};

/* One executable mapping of a process, and the unwind rows that cover it. */
struct code_range {
	u64 start;
	u64 end;
	u64 bias; /* the runtime address of a row whose address is 0 */
	u32 first_row;
	u32 rows;
};

/* Offsets from LuaJIT's global state. `dispatch` is 0 where the process has no LuaJIT. */
struct lua_layout {
	u32 dispatch;
	u32 vmstate;
	u32 cur_l;
	u32 jit_base;
	u32 traces; /* the pointer to the table of traces, or 0 in a build with no compiler */
	u32 pad;
};

/*
 * A process's code ranges, in order of address. A code space never changes once it is in use, and processes
 * with the same code share one.
 */
struct code_space {
	u32 count;
	u32 pad;
	struct lua_layout lua;
	struct code_range ranges[MAX_RANGES];
};

struct process {
	u64 code_pages; /* the process's executable pages (`mm->exec_vm`) at its last sample */
	u64 lua_global; /* the address of the LuaJIT global state that was last seen */
	u32 space; /* the key of the process's `struct code_space`, or 0 if it has none yet */
	u32 pad;
};

/* How a stack walk ended. OUTCOME_RUNNING is the result of a step after which the walk continues. */
enum outcome {
	OUTCOME_RUNNING,
	OUTCOME_COMPLETE,
	OUTCOME_UNKNOWN_CODE,
	OUTCOME_NO_RULE,
	OUTCOME_UNSUPPORTED,
	OUTCOME_UNREADABLE,
	OUTCOME_TOO_DEEP,
	OUTCOME_LUA_UNREADABLE,
};

/*
 * The kind of a user frame, kept in the top byte of the frame's word. The Lua frames of a call into the
 * LuaJIT VM come before that call's own TAG_LUA_VM frame.
 */
enum tag {
	TAG_NATIVE,
	TAG_LUA_VM,
	TAG_LUA_TRACE, /* an address in JIT-compiled code */
	/*
	 * Where a Lua function is defined. From the top: 32 bits of its chunk's id, a bit that is set for the
	 * body of a whole file, and 23 bits of its first line.
	 */
	TAG_LUA_FUNCTION,
	TAG_LUA_BYTECODE, /* the address of the preceding function's bytecode, for the one that a trace began in */
	TAG_LUA_BUILTIN, /* the number of a built-in function */
	TAG_LUA_CALL, /* the bytecode address that the preceding frame returns to */
	TAG_LUA_PC, /* the bytecode address after the instruction that the next function is running */
};

struct sample_head {
	u32 kind;
	u32 event;
	u64 time_ns;
	u32 pid;
	u32 tid;
	u32 cpu;
	u32 span; /* the span that was sampled, or 0 if no `struct span_record` will follow */
	u64 period; /* for RECORD_BLOCKED, the time for which the turn has been blocked so far */
	u64 request; /* a value that is the same only for samples of one request or async task, or 0 */
	u64 code_pages; /* `mm->exec_vm`, which changes when the process maps or unmaps code */
	u8 comm[16];
	u32 kernel_frames;
	u32 user_frames;
	u32 outcome;
	s32 route; /* the route of a request that was found on the stack, or -1 */
	/* The user address that a precise event reports, or 0 if the registers agree with it. */
	u64 precise_ip;
	u64 leaf_inode; /* the inode of the library that holds the innermost user frame, or 0 */
	u64 lua_global; /* LuaJIT's global state, or 0 unless the stack passes through the VM */
	s32 lua_vmstate;
	u32 turn; /* the serial number of the worker's turn, for RECORD_BLOCKED and RECORD_LINGERING */
	u64 is_in_trap; /* whether the thread was in the kernel for a uprobe's breakpoint */
	struct memory_fields memory;
};

/* Only the frames in use are sent: the kernel's, then the user's, each leaf first. */
struct sample_record {
	struct sample_head head;
	u64 frames[MAX_FRAMES];
};

/*
 * Names the route of a span that was sampled. The sample itself can't, because NGINX shows which request it
 * was working on only when the span ends.
 */
struct span_record {
	u32 kind;
	u32 tid;
	u32 span;
	s32 route; /* -1 if the span belongs to no request */
};

/* Names a chunk, which is Lua's unit of loaded source. It comes before the first sample that has its id. */
struct lua_chunk_record {
	u32 kind;
	u32 id; /* a hash of the name */
	u64 name[63]; /* the name's text, cut if it is longer, and padded with zeros */
};

/* Reports that a thread which was sampled as it left its CPU is running again. */
struct woke_record {
	u32 kind;
	u32 tid;
	u64 time_ns;
};

/* What one thread has shown of its async tasks' ids, which `proxies/tokio.h` explains. */
struct task_ids {
	s64 offset; /* as in `struct proxy_process` */
	u64 own; /* the id of the task that runs the thread's event loop, or 0 if that is not known */
	u64 lowest; /* the lowest id of a task that has made a move, such as a socket call, or 0 if none has */
};

/* A worker's running turn, which `turns.h` explains. User space makes the entry of a worker that runs no tasks. */
struct turn {
	u64 runtime_at_start; /* the thread's total CPU time */
	u64 delay_at_start; /* the thread's total time on a run queue */
	u64 asleep_at_first_block; /* the reading of `time_asleep` when the turn first blocked, or 0 */
	u64 sampled_blocked_ns; /* the time blocked before the first call that went unsampled, or all ones */
	u64 stacks_paid_until; /* the CPU time that the thread must reach to have paid for its blocking samples */
	u64 mark_at_start; /* the value of `progress_mark` */
	u64 sampled_until_ns; /* the turn's running time at its last sample, or 0 */
	struct task_ids tasks;
	u32 number; /* 0 until the first turn has begun */
	u32 pad;
};

/* Reports a worker's turn that was long enough to hold a stall. */
struct turn_record {
	u32 kind;
	u32 pid;
	u32 tid;
	u32 turn;
	u64 start_ns;
	u64 running_ns;
	u64 blocked_ns;
	u64 sampled_blocked_ns; /* the first part of `blocked_ns`, in which every blocking call was sampled */
};

/* Reports a fork, an exec or an exit. */
struct process_record {
	u32 kind;
	u32 pid;
	u32 parent;
	u32 pad;
	u64 cpu_ns; /* the process's total CPU time, for RECORD_EXIT only */
};

/* One finished request, sent only during a cache experiment. RECORD_SWITCHED_IN uses only `cpu` and `end_ns`. */
struct request_record {
	u32 kind;
	u32 route;
	u32 cpu;
	u32 probe_ns;
	u64 start_ns;
	u64 end_ns;
	u64 cpu_ns;
	u64 waiting_ns;
	/*
	 * The sum over spans of CPU nanoseconds times the request's age, with the age in units of 1024 ns.
	 * Dividing by `cpu_ns` gives the mean age at which the request ran.
	 */
	u64 age_weighted_cpu;
	u32 tid;
	s32 fills; /* cache lines fetched from beyond L3, or -1 if they were not counted */
};

/* A request that is among the slowest of its route. */
struct slow_record {
	u32 kind;
	u32 route;
	u32 pid;
	u32 tid;
	u32 status; /* the HTTP status, NO_RESPONSE, or 0 where it is not known */
	u32 probe_ns;
	u32 unknown; /* a bit for each meter whose value is incomplete */
	u32 pad;
	u64 start_ns;
	u64 wall_ns;
	u64 waiting_ns;
	u64 values[MAX_METERS];
};

/* Reports that a hardware watchpoint has fired. */
struct touch_record {
	u32 kind;
	u32 tid;
	u64 address;
	u64 running_ns; /* the thread's CPU time since the watchpoint was set */
	u64 handler_ns; /* the CPU time that the BPF handler then added */
	u64 sample_ns; /* the timestamp of the sample that holds this access's stack, or 0 */
};

/* A survey times reads of some of a process's cache lines, once each per pass, to see which are cached. */
struct survey {
	u64 reads; /* the reads made so far, over all passes */
	u64 addresses[SURVEY_LINES];
	u16 cached[SURVEY_LINES]; /* a bit for each pass that found the line in cache */
};

/* Totals for the survey's timer ticks that have landed in the target. */
struct survey_ticks {
	u64 count;
	u64 in_rep_instructions; /* ticks that landed in `rep movs` or `rep stos` */
	u64 handler_ns;
};

/* Counts of the cache lines that hold code, by the number of timer ticks that have landed in each. */
struct code_lines {
	u32 at_least_once;
	u32 at_least_twice;
	u32 at_least_thrice;
};
