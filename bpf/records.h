/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Everything that crosses between BPF and user space. Fixed-width fields, explicit padding. */
#pragma once

#include "kernel.h"

#define MAX_METERS 16 /* CPU time, then the perf counters */
#define MAX_SAMPLERS 8
#define ROUTE_BYTES 48
#define BUCKETS 1280
#define MAX_FRAMES 512
#define MAX_RANGES 256
#define MAX_RULES 65536
#define SURVEY_PASSES 12
#define SURVEY_LINES 1024
#define MAX_CPUS 4096
#define MAX_ROUTES 1025
#define SLOWEST_KEPT 3
#define MAX_ROUTE_RULES 32
#define PATTERN_BYTES 64
#define MARK_ARGUMENTS 3

enum tally {
	TALLY_PROBE_HITS,
	TALLY_PROBE_NS,
	TALLY_SAMPLING_NS,
	TALLY_INTERRUPTS, /* of any task but the idle one */
	TALLY_OTHER_SWITCHES,
	TALLY_TARGET_SWITCHES,
	TALLY_RING_FULL,
	TALLY_REQUEST_TABLE_FULL,
	TALLY_PROCESS_TABLE_FULL,
	TALLY_WORKER_TABLE_FULL,
	TALLY_NO_START,
	TALLY_NO_END,
	TALLY_ROUTE_UNREADABLE,
	TALLY_ROUTE_TABLE_FULL,
	TALLY_RULE_UNDECIDED,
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
	/* These four stand alone. The work between the first two is no request's, and the span around it goes on. */
	ACTION_ENTER_SHARED = 256,
	ACTION_LEAVE_SHARED = 512,
	/* The thread has accepted a request, which starts in the next task that it spawns. */
	ACTION_ACCEPT = 1024,
	ACTION_SPAWN = 2048,
};

enum key_source { KEY_CURRENT, KEY_THREAD, KEY_ARG0, KEY_ARG0_FIELD, KEY_ARG1, KEY_SUSPENDED };

enum route_source { ROUTE_FIXED, ROUTE_COUNTED_STRING, ROUTE_REQUEST_LINE, ROUTE_URI_SLICES, ROUTE_ARGUMENTS };

enum status_source { STATUS_NONE, STATUS_ARG0_FIELD, STATUS_ARG1 };

/* Where a USDT mark keeps an argument. */
enum operand_kind { OPERAND_CONSTANT, OPERAND_REGISTER, OPERAND_MEMORY };

struct operand {
	u32 kind;
	u16 register_offset; /* in struct registers */
	u16 unused_bits;
	s64 value; /* the constant, or the displacement */
};

/* What to do at one probed instruction. Offsets are from its first argument, and 0 where the field is not known. */
struct site {
	u32 actions;
	u32 key_source;
	u32 key_offset;
	u32 route_source;
	u32 route_offset; /* the route itself for ROUTE_FIXED */
	u32 host_offset;
	u32 method_offset;
	u32 protocol_offset;
	u32 status_source;
	u32 status_offset;
	u32 cost_ns;
	u32 step_ns; /* single-stepping, which follows the program */
	u32 is_mark; /* its arguments are in `operands`, and not where a call puts them */
	u32 pad;
	struct operand operands[MARK_ARGUMENTS];
};

/* One of the user's --route rules. Each text ends with a 0, and an empty one matches anything. */
struct route_rule {
	u32 route;
	u32 pad;
	u64 method;
	u8 host[PATTERN_BYTES];
	u8 path[PATTERN_BYTES];
};

struct request_key {
	u64 id;
	u32 pid;
	u32 pad;
};

/*
 * A route's name, padded with zeros. A route that --by-status has divided has no text of its own: its first byte is 0,
 * its second is the class of status, and the four from index 4 are the number of the undivided route.
 */
struct route_name {
	u8 text[ROUTE_BYTES];
} __attribute__((aligned(8)));

struct histogram {
	u64 sum;
	u32 buckets[BUCKETS];
};

/* A route has one histogram for each of these, and then one for each meter. Three use only their sums. */
enum column { COLUMN_WALL, COLUMN_PROBE_NS, COLUMN_WAITING_NS, COLUMN_UNTIMED, COLUMN_METERS };

/* Which new requests are measured: none, those of a burst's early or late part, or all because there are no bursts. */
enum admission { ADMIT_NONE, ADMIT_EARLY, ADMIT_LATE, ADMIT_ALWAYS };

struct worker_key {
	u32 tid;
	u32 domain;
};

/* Totals, for the requests that ended on one thread in one L3 domain. */
struct worker {
	u64 pid;
	u64 requests;
	u64 cpu_ns; /* without the probes' share */
	u64 running_ns; /* the thread's own, in requests or not */
	u64 runnable_ns; /* the thread's own, waiting for a CPU */
};

enum record_kind {
	RECORD_SAMPLE,
	RECORD_SPAN,
	RECORD_FORK,
	RECORD_EXEC,
	RECORD_EXIT,
	RECORD_REQUEST,
	RECORD_RAN,
	RECORD_WOKE,
	RECORD_SLOW,
	RECORD_TOUCH,
	RECORD_DRAINED, /* only a kind: the last request of one admission has ended */
};

/* What a sample knows of a memory access. A field that the kernel left unset is 0. */
struct memory_fields {
	u64 address;
	u64 data_source;
	u32 weight;
	u32 ibs_bytes;
	u8 ibs[56]; /* the capabilities, then the registers up to the linear address */
};

/* How to find a frame's caller. The CFA is the stack pointer before the call. */
enum rule_kind {
	RULE_MISSING,
	RULE_UNSUPPORTED,
	RULE_OUTERMOST,
	RULE_SP, /* the CFA is at `cfa` from this register */
	RULE_BP,
	RULE_SP_DEREF, /* the CFA is `addend` plus the word at `cfa` from this register */
	RULE_BP_DEREF,
	RULE_PLT,
	RULE_SIGNAL,
	RULE_LUA_VM,
};

struct rule {
	u32 kind;
	s32 cfa;
	s32 addend;
	s32 saved_bp; /* from the CFA, or 0 where the register is unchanged */
	s32 saved_ra; /* from the CFA, or 0 where it is still in the link register */
	u32 pad;
};

/* A row of an unwind table. Rows are in order of address, and each holds until the next. */
struct row {
	u32 address;
	u32 rule;
};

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
};

/* A process's ranges of code. It never changes once it is in use, and processes with the same code share it. */
struct code_space {
	u32 count;
	u32 pad;
	struct lua_layout lua;
	struct code_range ranges[MAX_RANGES];
};

struct process {
	u64 code_pages; /* as of its last sample */
	u64 lua_global; /* the last one seen */
	u32 space;
	u32 pad;
};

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

/* The top byte of a user frame's word. The Lua frames of a call into the VM come before that call's own frame. */
enum tag {
	TAG_NATIVE,
	TAG_LUA_VM,
	TAG_LUA_TRACE, /* an address in compiled code */
	TAG_LUA_FUNCTION, /* the address of its bytecode */
	TAG_LUA_BUILTIN, /* its number */
	TAG_LUA_CALL, /* the bytecode after the call of the frame before */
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
	u32 outcome;
	s32 route; /* found on the stack, or -1 */
	u64 precise_ip; /* where the hardware names another user instruction than the registers do */
	u64 leaf_inode; /* of the library that the user stack ends in, or 0 */
	u64 lua_global; /* 0 unless the stack passes through the VM */
	s32 lua_vmstate;
	u32 pad;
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

/* A thread that was sampled as it left its CPU is back. */
struct woke_record {
	u32 kind;
	u32 tid;
	u64 time_ns;
};

struct process_record {
	u32 kind;
	u32 pid;
	u32 parent;
	u32 pad;
	u64 cpu_ns; /* at exit */
};

/* Sent only during an experiment. RECORD_RAN uses `cpu` and `end_ns` alone. */
struct request_record {
	u32 kind;
	u32 route;
	u32 cpu;
	u32 probe_ns;
	u64 start_ns;
	u64 end_ns;
	u64 cpu_ns;
	u64 waiting_ns;
	u64 moment; /* each span's nanoseconds, times the request's age in units of 1024 ns */
	u32 tid;
	s32 fills; /* lines fetched from beyond L3, or -1 */
};

struct slow_record {
	u32 kind;
	u32 route;
	u32 pid;
	u32 tid;
	u32 status; /* 0 where it is not known */
	u32 probe_ns;
	u32 unknown; /* a bit for each meter whose value is incomplete */
	u32 pad;
	u64 start_ns;
	u64 wall_ns;
	u64 waiting_ns;
	u64 values[MAX_METERS];
};

/* A watchpoint has fired. */
struct touch_record {
	u32 kind;
	u32 tid;
	u64 address;
	u64 running_ns; /* the thread's CPU time since the watchpoint was set */
	u64 handler_ns; /* what our own program then added to that */
	u64 sample_ns; /* the time of the sample that has its stack, or 0 */
};

/* Some lines of one process, each of which is read once in every pass. */
struct survey {
	u64 reads; /* so far */
	u64 addresses[SURVEY_LINES];
	u16 cached[SURVEY_LINES]; /* a bit for each pass that found the line in cache */
};

/* The survey's ticks that have landed in the target. */
struct survey_ticks {
	u64 count;
	u64 in_strings; /* in a repeated string instruction */
	u64 handler_ns;
};

/* Lines of code, by the number of timer ticks that have landed in each. */
struct code_lines {
	u32 at_least_once;
	u32 at_least_twice;
	u32 at_least_thrice;
};
