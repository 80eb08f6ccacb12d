/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Unwinds a user stack with the tables that `src/target/unwind` builds from .eh_frame. */
#pragma once

#include "proxies/luajit.h"

/* Bounds the time of one walk, and leaves room in a sample's MAX_FRAMES for kernel and Lua frames. */
#define MAX_NATIVE_FRAMES 384
/* Each CPU caches 2^12 searches, in 64 KiB. `src/capture/programs.rs` sizes the map with the same number. */
#define RULE_CACHE_BITS 12
/* A frame that seems larger than this is taken for a misread stack, and ends the walk. */
#define MAX_FRAME_BYTES (1 << 20)

#define REGISTER(name) (__builtin_offsetof(struct registers, name) / 8)
#define REGISTER_COUNT (sizeof(struct registers) / 8)

#if defined(__TARGET_ARCH_x86)
/* The offsets of the saved registers in the kernel's signal frame, from the trampoline's stack pointer. */
enum { SIGNAL_BP = 120, SIGNAL_BX = 128, SIGNAL_SP = 160, SIGNAL_PC = 168, SIGNAL_LR = 0 };
#define REGISTER_BX REGISTER(bx)
#define CODE_POINTER_MASK (~0ULL)
#else
enum { SIGNAL_BP = 544, SIGNAL_BX = 0, SIGNAL_LR = 552, SIGNAL_SP = 560, SIGNAL_PC = 568 };
#define REGISTER_BX REGISTER_COUNT /* No register of arm64 has the part of rbx. */
/* Pointer authentication keeps a signature in the bits of a return address above the low 48. */
#define CODE_POINTER_MASK ((1ULL << 48) - 1)
#endif

/* The rows of every binary's unwind table, each of which gives the rule for a range of addresses. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct row);
} cl_rows SEC(".maps");

/* The distinct unwind rules, which rows refer to by index. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_RULES);
	__type(key, u32);
	__type(value, struct rule);
} cl_rules SEC(".maps");

/*
 * The code spaces. Each lists the executable mappings of one or more processes. There is room for one for
 * each entry of `cl_targets`, and only those in use take memory.
 */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 16384);
	__type(key, u32);
	__type(value, struct code_space);
} cl_spaces SEC(".maps");

/* A cached result of `search_rule`. Return addresses repeat, and a search costs twenty cache misses. */
struct memo {
	u64 pc;
	u32 space;
	u32 rule;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct memo);
} cl_rule_cache SEC(".maps");

#define NOT_CODE (-1) /* in place of a rule's index: the address is in no known mapping */

/*
 * Takes one step of a binary search of the rows from `low` to `high`, keeping at `low` the last one that
 * starts at or before `address`. Returns false when the search is over.
 */
__noinline int narrow_rows(struct walk *w, u32 address)
{
	struct row *row;
	u32 middle;

	if (!w || w->high - w->low < 2)
		return false;
	middle = (w->low + w->high) / 2;
	row = bpf_map_lookup_elem(&cl_rows, &middle);
	if (row && row->address <= address)
		w->low = middle;
	else
		w->high = middle;
	return true;
}

/* Returns the index of the rule for `pc`, 0 if no row covers it, or NOT_CODE. */
__noinline int search_rule(struct walk *w, u64 pc)
{
	/* Linux 6.1 refuses a map key that comes from a global function's argument, hence the copy. */
	u32 key = w ? w->space : 0;
	struct code_space *space = bpf_map_lookup_elem(&cl_spaces, &key);
	struct code_range *range;
	struct row *row;

	if (!w)
		return NOT_CODE;
	barrier_var(space);
	if (!space)
		return NOT_CODE;
	w->low = 0;
	for (u32 step = MAX_RANGES / 2; step; step /= 2) {
		u64 next = (READ_ONCE(w->low) + step) % MAX_RANGES;

		if (next < space->count && space->ranges[next].start <= pc)
			w->low = next;
	}
	range = &space->ranges[READ_ONCE(w->low) % MAX_RANGES];
	if (pc < range->start || pc >= range->end)
		return NOT_CODE;
	w->low = range->first_row;
	w->high = range->first_row + range->rows;
	/* The verifier needs a bound, and 24 steps search 2^24 rows. */
	for (u32 i = 0; i < 24 && narrow_rows(w, pc - range->bias); i++)
		;
	key = w->low;
	row = bpf_map_lookup_elem(&cl_rows, &key);
	return row && range->rows && row->address <= pc - range->bias ? row->rule : 0;
}

/*
 * Calls `search_rule` through this CPU's direct-mapped cache, which is indexed by a Fibonacci hash of `pc`.
 */
static __always_inline s32 find_rule(struct walk *w, u64 pc)
{
	u32 slot = bpf_get_smp_processor_id() << RULE_CACHE_BITS | pc * 0x9e3779b97f4a7c15 >> (64 - RULE_CACHE_BITS);
	struct memo *memo = bpf_map_lookup_elem(&cl_rule_cache, &slot);

	if (!memo || w->skips_cache)
		return search_rule(w, pc);
	if (memo->pc != pc || memo->space != w->space) {
		memo->rule = search_rule(w, pc);
		memo->pc = pc;
		memo->space = w->space;
	}
	return memo->rule;
}

static __always_inline int leave_signal_frame(struct walk *w)
{
	w->bp.address = w->sp + SIGNAL_BP;
	w->bx.address = w->sp + SIGNAL_BX;
	w->lr = word_at(w->sp + SIGNAL_LR);
	w->pc_is_exact = true;
	return read_word(&w->pc, w->sp + SIGNAL_PC) && read_word(&w->sp, w->sp + SIGNAL_SP) ?
		OUTCOME_RUNNING : OUTCOME_UNREADABLE;
}

/*
 * Whether the register's value in the current frame is known. Every register is known in the innermost frame,
 * which is where hand-written assembly keeps its frame's address in unusual ones.
 */
static __always_inline bool knows_register(struct walk *w, u32 number)
{
	return w->depth == 1 || number == REGISTER(sp) || number == REGISTER(bp) || number == REGISTER_BX;
}

static __always_inline u64 register_value(struct walk *w, u64 number)
{
	if (number == REGISTER(sp))
		return w->sp;
	if (number == REGISTER(bp))
		return restore(&w->bp);
	if (number == REGISTER_BX)
		return restore(&w->bx);
	barrier_var(number);
	return number < REGISTER_COUNT ? ((u64 *)&w->user)[number] : 0;
}

/* Returns the address of a value that is saved in memory, or `otherwise` for one that is in a register. */
static __always_inline u64 saved_address(struct walk *w, struct place *place, u64 cfa, u64 otherwise)
{
	if (place->kind == PLACE_AT_CFA)
		return cfa + place->operand;
	return place->kind == PLACE_AT_BP ? restore(&w->bp) + place->operand : otherwise;
}

/* Moves the walk to the caller's frame by applying `w->rule`. `cfa` is DWARF's canonical frame address. */
__noinline int leave_frame(struct walk *w)
{
	struct rule *rule;
	u64 cfa, return_slot;

	if (!w)
		return OUTCOME_UNSUPPORTED;
	rule = &w->rule;
	switch (rule->kind) {
	case RULE_OUTERMOST:
		return OUTCOME_COMPLETE;
	case RULE_SIGNAL:
		return leave_signal_frame(w);
	case RULE_OFFSET:
	case RULE_LOADED:
	case RULE_LUA_VM:
		if (!knows_register(w, rule->base) || (rule->scale && !knows_register(w, rule->index)))
			return OUTCOME_UNSUPPORTED;
		cfa = register_value(w, rule->base) + rule->cfa;
		if (rule->scale)
			cfa += rule->scale * register_value(w, rule->index);
		if (rule->kind == RULE_LOADED)
			cfa = word_at(cfa) + rule->addend;
		break;
	case RULE_PLT:
		/* A PLT entry is 16 bytes long, and has pushed one more word from its offset 11 on. */
		cfa = w->sp + ((w->pc & 15) >= 11 ? 16 : 8);
		break;
	default:
		return OUTCOME_UNSUPPORTED;
	}
	if (cfa - w->sp > MAX_FRAME_BYTES)
		return OUTCOME_UNREADABLE;
	return_slot = saved_address(w, &rule->return_address, cfa, 0);
	if (rule->return_address.kind == PLACE_IN_REGISTER) {
		if (!knows_register(w, rule->return_address.operand))
			return OUTCOME_UNSUPPORTED;
		w->lr = register_value(w, rule->return_address.operand);
	} else if (return_slot ? !read_word(&w->lr, return_slot) : !w->pc_is_exact) {
		return OUTCOME_UNREADABLE;
	}
	/* The frame pointer changes last, because the other places may be relative to it. */
	w->bx.address = saved_address(w, &rule->bx, cfa, w->bx.address);
	w->bp.address = saved_address(w, &rule->bp, cfa, w->bp.address);
	w->pc = w->lr & CODE_POINTER_MASK;
	w->sp = cfa;
	w->pc_is_exact = false;
	return OUTCOME_RUNNING;
}

/* Sets a rule for a frame that has the return address and the saved frame pointer as its top two words. */
static __always_inline void use_standard_frame_rule(struct walk *w, u8 base, s32 cfa)
{
	w->rule = (struct rule){ .kind = RULE_OFFSET, .base = base, .cfa = cfa,
				 .bp = { PLACE_AT_CFA, -16 }, .return_address = { PLACE_AT_CFA, -8 } };
}

/* Appends one native frame to the sample, after any Lua frames that it holds, and moves to its caller. */
__noinline int unwind_step(struct walk *w)
{
	int lua_outcome = OUTCOME_UNKNOWN_CODE, outcome;
	struct rule *rule;
	s32 index;
	u64 pc;

	if (!w)
		return OUTCOME_UNSUPPORTED;
	/* A return address belongs to the instruction after the call, which may be another function's. */
	pc = w->pc - !w->pc_is_exact;
	index = find_rule(w, pc);
	rule = bpf_map_lookup_elem(&cl_rules, &index);
	if (w->lua.layout.dispatch && (!rule || rule->kind == RULE_LUA_VM))
		lua_outcome = lua_unwind(w, !rule);
	if (!push_frame(w, lua_outcome == OUTCOME_UNKNOWN_CODE ? TAG_NATIVE : TAG_LUA_VM, pc))
		return OUTCOME_TOO_DEEP;
	w->outer_sp[w->depth++ % OUTER_FRAMES] = w->sp;

	if (lua_outcome != OUTCOME_UNKNOWN_CODE) {
		if (lua_outcome != OUTCOME_COMPLETE)
			w->sample.head.outcome = lua_outcome;
		use_standard_frame_rule(w, REGISTER(sp), CFRAME_BYTES);
		return leave_frame(w);
	}
	if (rule && rule->kind != RULE_MISSING) {
		w->rule = *rule;
		return leave_frame(w);
	}
	/* Go and most JIT compilers have no tables, and keep a frame pointer. */
	use_standard_frame_rule(w, REGISTER(bp), 16);
	outcome = w->space ? leave_frame(w) : OUTCOME_UNREADABLE;
	return outcome == OUTCOME_RUNNING ? outcome : rule ? OUTCOME_NO_RULE : OUTCOME_UNKNOWN_CODE;
}

/* Appends the user stack's frames to the sample, and sets the sample's outcome. */
__noinline int unwind(struct walk *w)
{
	int outcome = OUTCOME_TOO_DEEP;

	if (!w)
		return 0;
	w->bp.address = w->bx.address = w->depth = 0;
	w->sample.head.lua_global = w->lua.chunk_string = w->lua.vm_entries = w->lua.wants_bytecode = 0;
	w->sample.head.outcome = OUTCOME_COMPLETE;
	w->pc_is_exact = true;
	for (u32 i = 0; i < MAX_NATIVE_FRAMES; i++) {
		int step = unwind_step(w);

		if (step != OUTCOME_RUNNING) {
			outcome = step;
			break;
		}
	}
	if (outcome != OUTCOME_COMPLETE)
		w->sample.head.outcome = outcome;
	return 0;
}
