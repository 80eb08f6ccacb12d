/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The state of one walk up a stack.
 *
 * It lives in a map, and each step is a global function. So the verifier checks a step once and tracks no value
 * from one to the next, however deep the stack may be.
 */
#pragma once

#include "routes.h"

#define OUTER_FRAMES 16
#define TAG_SHIFT 56

struct lua_walk {
	struct lua_layout layout;
	u64 global;
	u64 state;
	u64 stack;
	u64 stack_end;
	u64 base;
	u64 floor; /* frames at or below it belong to an outer call into the VM */
	u64 dispatch_register;
	u64 base_register;
	u32 calls; /* into the VM, so far */
	u32 pad;
};

struct walk {
	struct sample_record sample;
	struct registers user; /* too large for the BPF stack on arm64 */
	u64 pc;
	u64 sp;
	u64 bp;
	u64 bp_at; /* where `bp` is saved, until it is needed */
	u64 lr;
	u64 outer_sp[OUTER_FRAMES]; /* a ring, by depth */
	u64 words[8];
	struct rule rule;
	struct lua_walk lua;
	struct route_scratch route;
	u32 space;
	u32 used; /* of `sample.frames` */
	u32 depth;
	u32 exact; /* `pc` is where the code was interrupted, not a return address */
	u32 low;
	u32 high;
};

static __always_inline bool read_word(u64 *out, u64 address)
{
	return !bpf_probe_read_user(out, sizeof(*out), (void *)address);
}

static __always_inline u64 word_at(u64 address)
{
	u64 word;

	/* A failed read leaves 0. */
	read_word(&word, address);
	return word;
}

static __always_inline bool push_frame(struct walk *w, u64 tag, u64 value)
{
	u64 used = READ_ONCE(w->used);

	barrier_var(used);
	if (used >= MAX_FRAMES)
		return false;
	w->sample.frames[used] = tag << TAG_SHIFT | (value & ((1ULL << TAG_SHIFT) - 1));
	w->used = used + 1;
	return true;
}

static __always_inline u64 frame_pointer(struct walk *w)
{
	if (w->bp_at)
		read_word(&w->bp, w->bp_at);
	w->bp_at = 0;
	return w->bp;
}
