/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Defines the tables by which BPF walks a process's stacks. */
#pragma once

#include "limits.h"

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
