/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines the records that BPF sends through its ring buffers. A span is a thread's time between two probe
 * hits, and is charged to one request or to none. A route is a class of requests. A turn is a stretch in
 * which a worker makes no progress for its clients.
 */
#pragma once

#include "limits.h"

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
	RECORD_TICK,
};

/* What a sample knows of a memory access. A field that the kernel left unset is 0. */
struct memory_fields {
	u64 address;
	u64 data_source;
	u32 weight; /* the load's latency */
	u32 ibs_bytes; /* the bytes of `ibs` that are filled in */
	u8 ibs[56]; /* AMD IBS's raw record: the capabilities, then the registers up to the linear address */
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
	s32 route; /* -1 if the span belongs to no request, or SHARED_SPAN */
};
/* In place of a route, for work that several requests share, whichever of them a sample of it shows. */
#define SHARED_SPAN (-2)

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

/* A worker's running turn. User space makes the entry of a worker that runs no tasks. */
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
	u64 stack_pointer; /* the thread's, in user space */
};

/* A tick of the survey's timer in user code, from which the address that the code had just used can be worked out. */
struct tick_record {
	u32 kind;
	u32 tid;
	u64 ip;
	u64 registers[15]; /* the general registers, as they begin `struct pt_regs` */
	u8 code[32]; /* the bytes before `ip` */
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
