/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines the state of one walk up a stack.
 *
 * The state lives in a map, and each step of the walk is a global function. So the verifier checks a step
 * once and tracks no value from one step to the next, however deep the stack may be.
 */
#pragma once

#include "routes.h"

/* How many outermost frames are searched for an NGINX request. Each one adds reads to a sample's cost. */
#define OUTER_FRAMES 16
#define TAG_SHIFT 56 /* A frame's top byte is its `enum tag`. */

/* The walk's place in LuaJIT's own stack. Each address is in the target. */
struct lua_walk {
	struct lua_layout layout;
	u64 global; /* the global_State */
	u64 state; /* the lua_State, or coroutine, that is being walked */
	u64 stack;
	u64 stack_end;
	u64 base; /* the base of the current Lua frame */
	u64 floor; /* Frames at or below this address belong to an outer call into the VM. */
	u64 dispatch_register; /* the sampled r14, where the VM keeps its DISPATCH pointer */
	u64 base_register; /* the sampled rdx, where the interpreter keeps its frame's base */
	u64 chunk_string; /* the string that `chunk` was read from, or 0 if none was in this walk */
	struct lua_chunk_record chunk;
	u32 vm_entries; /* the calls from native code into the VM that the walk has passed */
	u32 wants_bytecode; /* whether a trace was running, and no Lua function has been found since */
};

/* A callee-saved register's value in the frame that is being walked. */
struct saved_register {
	u64 value;
	u64 address; /* where the value is saved, or 0; it is read only when a rule needs it */
};

struct walk {
	struct sample_record sample;
	struct registers user; /* the user registers, which are too large for the BPF stack on arm64 */
	u64 pc;
	u64 sp;
	struct saved_register bp;
	struct saved_register bx;
	u64 lr; /* the return address, which on arm64 starts in the link register */
	/* The stack pointers of the last frames walked, in a ring indexed by depth. */
	u64 outer_sp[OUTER_FRAMES];
	u64 words[8]; /* scratch space for reads of the target's memory */
	struct rule rule;
	u32 skips_cache; /* set for a walk that a sampling interrupt could land in */
	struct lua_walk lua;
	struct route_scratch route;
	u32 space; /* the key of the process's `struct code_space` */
	u32 frame_count; /* the entries of `sample.frames` that are filled in */
	u32 depth; /* the native frames walked so far */
	u32 pc_is_exact; /* whether `pc` is where the code was interrupted, and not a return address */
	u32 low; /* `low` and `high` are the bounds of a binary search. */
	u32 high;
};

static __always_inline bool push_frame(struct walk *w, u64 tag, u64 value)
{
	u64 frame_count = READ_ONCE(w->frame_count);

	barrier_var(frame_count);
	if (frame_count >= MAX_FRAMES)
		return false;
	w->sample.frames[frame_count] = tag << TAG_SHIFT | (value & ((1ULL << TAG_SHIFT) - 1));
	w->frame_count = frame_count + 1;
	return true;
}

static __always_inline u64 restore(struct saved_register *saved)
{
	if (saved->address)
		read_word(&saved->value, saved->address);
	saved->address = 0;
	return saved->value;
}
