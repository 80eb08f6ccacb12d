/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Walks LuaJIT's own stack (GC64, x86-64). Each function's chunk (its unit of source) and line are read here,
 * because a VM may be closed, and its memory reused, before `src/proxies/luajit` names the frames.
 * The layouts are those of LuaJIT 2.1's lj_obj.h and lj_frame.h.
 */
#pragma once

#include "../walk.h"

/* The most Lua frames in one call into the VM, which bounds a sample's time and the verifier's work. */
#define MAX_LUA_FRAMES 128
#define LUA_POINTER_MASK ((1ULL << 47) - 1) /* A GC64 value keeps its type above a 47-bit pointer. */
#define VMSTATE_INTERPRETER (-1)

/* A C frame is the native frame of a call into the VM. Two of its slots and its size follow, in bytes. */
#define CFRAME_RESULTS 8 /* the offset of the number of results that the caller wants */
#define CFRAME_STATE 16 /* the offset of the lua_State pointer */
#define CFRAME_BYTES 80
/*
 * Compiled code and the VM's helpers keep a little data below the C frame. A C frame that is further than
 * this from the stack pointer is taken to belong to another call or another thread.
 */
#define MAX_BYTES_BELOW_CFRAME 4096
/* The same for generated code, which may be a regex that Lua called. PCRE gives one 32 KiB of the stack. */
#define MAX_BYTES_BELOW_REGEX_CFRAME 65536

/* The offsets of fields in lua_State and GCfunc, in words. HEAD is the word that holds the object's type. */
enum {
	STATE_HEAD = 1, STATE_GLOBAL = 2, STATE_BASE = 4,
	STATE_STACK_END = 6, STATE_STACK = 7, STATE_CFRAME = 10
};
enum { FUNCTION_HEAD = 1, FUNCTION_BYTECODE = 4 };
#define TYPE_OF(head) ((head) >> 8 & 0xff)
#define TYPE_THREAD 6
#define TYPE_FUNCTION 8

/* The offsets of fields in GCtrace, in bytes: its machine code's size and address, and its use of the stack. */
enum { TRACE_CODE_BYTES = 84, TRACE_CODE = 88, TRACE_STACK_BYTES = 102 };
/* The VM moves the stack pointer this far below the C frame before it enters a trace. */
#define TRACE_FRAME_BYTES 16
/* A trace (JIT-compiled Lua) uses the stack in multiples of 16 bytes, and few use more than 256. */
#define TRACE_STACK_ALIGNMENT 16
#define SEARCHED_TRACE_STACK_BYTES 256

/* In GCproto, the pointer to the chunk's name is this far before the bytecode. The lines follow it. */
#define CHUNK_BEFORE_BYTECODE 40
#define STRING_HEADER_BYTES 24
#define LINE_BITS 23
#define LAST_LINE ((1 << LINE_BITS) - 1)

/*
 * The ids of the chunks that user space has been told of. Two that share a slot are told of again, so the
 * size, a round figure, only trades memory against repeated records.
 */
#define TOLD_CHUNK_SLOTS 4096
static u32 told_chunks[TOLD_CHUNK_SLOTS];

/*
 * A frame's link is the word below its base, whose low bits give the kind of frame. In a call from Lua, the
 * link is the caller's bytecode address, whose low two bits are clear.
 */
#define LINK_FROM_C 1
/* A continuation is a metamethod, or a call between two traces. The caller's address is below the frame. */
#define LINK_CONTINUATION 2
#define LINK_VARARG 3

/* Points the walk at the stack of the lua_State at `state`. Returns false if no lua_State is there. */
static __always_inline bool lua_enter(struct walk *w, u64 state)
{
	if (bpf_probe_read_user(w->words, sizeof(w->words), (void *)state) ||
	    TYPE_OF(w->words[STATE_HEAD]) != TYPE_THREAD)
		return false;
	w->lua.state = state;
	w->lua.global = w->words[STATE_GLOBAL];
	w->lua.base = w->words[STATE_BASE];
	w->lua.stack = w->words[STATE_STACK];
	w->lua.stack_end = w->words[STATE_STACK_END];
	return true;
}

static __always_inline bool lua_on_stack(struct walk *w, u64 base)
{
	return base >= w->lua.stack + 16 && base <= w->lua.stack_end && !(base & 7);
}

/*
 * Enters the lua_State that `global` is running, and moves `sp` to that state's C frame. Returns false unless
 * the C frame is within `reach` bytes above this thread's stack pointer.
 */
__noinline int lua_enter_running(struct walk *w, u64 global, u64 reach)
{
	u64 state, cframe;

	if (!w || !global)
		return false;
	state = word_at(global + w->lua.layout.cur_l);
	if (!lua_enter(w, state) || w->lua.global != global)
		return false;
	cframe = word_at(state + STATE_CFRAME * 8) & ~3ULL;
	if (cframe - w->sp > reach)
		return false;
	w->sp = cframe;
	return true;
}

/*
 * Enters the running lua_State by searching for its C frame above a trace's frame. This serves until a sample has
 * shown the global state, for a trace that has called C code, which may have replaced DISPATCH.
 */
__noinline int lua_enter_above_trace(struct walk *w)
{
	if (!w)
		return false;
	for (u32 used = 0; used <= SEARCHED_TRACE_STACK_BYTES; used += TRACE_STACK_ALIGNMENT) {
		if (lua_enter(w, word_at(w->sp + used + TRACE_FRAME_BYTES + CFRAME_STATE)) &&
		    lua_enter_running(w, w->lua.global, MAX_BYTES_BELOW_CFRAME))
			return true;
	}
	return false;
}

/* Reads the chunk's name in the GCstr at `string` into `lua.chunk`, and sends it if it is new. */
__noinline int lua_read_chunk(struct walk *w, u64 string)
{
	struct lua_chunk_record *chunk;
	u32 *told;
	u8 prefix;

	if (!w || string == w->lua.chunk_string)
		return 0;
	w->lua.chunk_string = string;
	chunk = &w->lua.chunk;
	__builtin_memset(chunk->name, 0, sizeof(chunk->name));
	/* A path starts with `@` and a label with `=`. Any other name is source text, which may hold secrets. */
	prefix = word_at(string + STRING_HEADER_BYTES);
	if (prefix == '@' || prefix == '=')
		bpf_probe_read_user_str(chunk->name, sizeof(chunk->name), (void *)string + STRING_HEADER_BYTES);
	chunk->kind = RECORD_LUA_CHUNK;
	/* An empty slot holds 0, so no id may be 0. */
	chunk->id = hash_words(chunk->name, sizeof(chunk->name) / 8) ?: 1;
	told = &told_chunks[READ_ONCE(chunk->id) % TOLD_CHUNK_SLOTS];
	if (*told != chunk->id && emit(chunk, sizeof(*chunk), false))
		*told = chunk->id;
	return 0;
}

/* Appends the Lua function whose bytecode starts at `bytecode`. Returns false if it can't be read. */
static __always_inline bool lua_push_function(struct walk *w, u64 bytecode)
{
	struct { u64 chunk_string; u32 first_line, line_count; } prototype;
	u64 is_main, line;

	if (bpf_probe_read_user(&prototype, sizeof(prototype), (void *)bytecode - CHUNK_BEFORE_BYTECODE))
		return false;
	lua_read_chunk(w, prototype.chunk_string);
	/* A file's body starts at line 0. So does every function of stripped bytecode, but with no lines. */
	is_main = !prototype.first_line && prototype.line_count;
	line = prototype.first_line < LAST_LINE ? prototype.first_line : LAST_LINE;
	push_frame(w, TAG_LUA_FUNCTION, ((u64)w->lua.chunk.id << 1 | is_main) << LINE_BITS | line);
	if (w->lua.wants_bytecode)
		push_frame(w, TAG_LUA_BYTECODE, bytecode);
	w->lua.wants_bytecode = false;
	return true;
}

/* Appends one Lua frame to the sample. Returns OUTCOME_RUNNING until it reaches the frame that C called. */
__noinline int lua_step(struct walk *w)
{
	u64 link, function_id, size, head;

	if (!w || w->lua.base <= w->lua.floor)
		return OUTCOME_COMPLETE;
	if (!lua_on_stack(w, w->lua.base) || bpf_probe_read_user(w->words, 16, (void *)w->lua.base - 16))
		return OUTCOME_LUA_UNREADABLE;
	link = w->words[1];
	/* A variadic function has two frames, and one is skipped. A continuation may have a dummy frame. */
	if ((link & 7) != LINK_VARARG) {
		if (bpf_probe_read_user(w->words, 40, (void *)(w->words[0] & LUA_POINTER_MASK)))
			return OUTCOME_LUA_UNREADABLE;
		head = w->words[FUNCTION_HEAD];
		function_id = head >> 16 & 0xff;
		/*
		 * An id of 0 is a Lua function, and 1 is a C function, which has its own native frame. Higher
		 * ids are built-in functions.
		 */
		if (TYPE_OF(head) == TYPE_FUNCTION && function_id != 1) {
			if (function_id)
				push_frame(w, TAG_LUA_BUILTIN, function_id);
			else if (!lua_push_function(w, w->words[FUNCTION_BYTECODE]))
				return OUTCOME_LUA_UNREADABLE;
			if (!(link & 3))
				push_frame(w, TAG_LUA_CALL, link);
			else if ((link & 7) == LINK_CONTINUATION)
				push_frame(w, TAG_LUA_CALL, word_at(w->lua.base - 24));
		} else if (TYPE_OF(head) == TYPE_FUNCTION && !(link & 3)) {
			push_frame(w, TAG_LUA_PC, link);
		}
	}
	size = link & ~7ULL;
	if (!(link & 3)) {
		/* The call instruction's A operand is the callee's slot. */
		if (bpf_probe_read_user(w->words, 4, (void *)link - 4))
			return OUTCOME_LUA_UNREADABLE;
		size = 16 + 8 * (w->words[0] >> 8 & 0xff);
	}
	if (!size)
		return OUTCOME_LUA_UNREADABLE;
	w->lua.base -= size;
	return (link & 3) == LINK_FROM_C ? OUTCOME_COMPLETE : OUTCOME_RUNNING;
}

/*
 * Returns the place that the trace with this number had reached. That is `pc`, unless the trace had called
 * other generated code, such as a regex. Then it is the return address, just below the trace's own frame.
 */
__noinline u64 lua_place_in_trace(struct walk *w, s32 number, u64 pc)
{
	u64 trace, code, code_bytes, returns_to;

	if (!w || number <= 0 || !w->lua.layout.traces)
		return pc;
	trace = word_at(word_at(w->lua.global + w->lua.layout.traces) + 8 * (u64)number);
	code = word_at(trace + TRACE_CODE);
	code_bytes = (u32)word_at(trace + TRACE_CODE_BYTES);
	if (pc - code < code_bytes)
		return pc;
	returns_to = word_at(w->sp - TRACE_FRAME_BYTES - (u16)word_at(trace + TRACE_STACK_BYTES) - 8);
	return returns_to - code < code_bytes ? returns_to - 1 : pc;
}

/*
 * Finds the base of the innermost Lua frame. The lua_State's own `base` is up to date only while C code runs.
 * Compiled code keeps the base in `jit_base`, and the interpreter keeps it in a register.
 */
static __always_inline void lua_find_base(struct walk *w, bool compiled)
{
	s32 vmstate = word_at(w->lua.global + w->lua.layout.vmstate);
	u64 jit_base = word_at(w->lua.global + w->lua.layout.jit_base);

	w->sample.head.lua_global = w->lua.global;
	w->sample.head.lua_vmstate = vmstate;
	if ((compiled || vmstate >= 0) && lua_on_stack(w, jit_base)) {
		w->lua.base = jit_base;
		w->lua.wants_bytecode = compiled;
		if (compiled)
			push_frame(w, TAG_LUA_TRACE, lua_place_in_trace(w, vmstate, w->pc - !w->pc_is_exact));
	} else if (vmstate == VMSTATE_INTERPRETER) {
		/* While it calls a helper, the interpreter keeps the base in the frame pointer. */
		if (!w->depth && lua_on_stack(w, w->lua.base_register))
			w->lua.base = w->lua.base_register;
		else if (lua_on_stack(w, restore(&w->bp)))
			w->lua.base = w->bp.value;
		/* It keeps its program counter in rbx, which helpers preserve. */
		push_frame(w, TAG_LUA_PC, restore(&w->bx));
	}
}

/*
 * Appends the Lua frames of one call into the VM, and moves `sp` to that call's C frame. `pc` is in the
 * interpreter or, if `compiled`, in unknown code that may be JIT-compiled Lua. Returns OUTCOME_UNKNOWN_CODE
 * if the code is not Lua's after all.
 */
__noinline int lua_unwind(struct walk *w, bool compiled)
{
	u64 reach = compiled ? MAX_BYTES_BELOW_REGEX_CFRAME : MAX_BYTES_BELOW_CFRAME;
	u64 last_global, state;
	s32 results;

	if (!w)
		return OUTCOME_UNKNOWN_CODE;
	last_global = w->lua.global;
	state = word_at(w->sp + CFRAME_STATE);
	if (!w->lua.vm_entries &&
	    (lua_enter_running(w, last_global, reach) ||
	     lua_enter_running(w, w->lua.dispatch_register - w->lua.layout.dispatch, reach) ||
	     (compiled && !last_global && lua_enter_above_trace(w)) ||
	     (!compiled && lua_enter(w, state) && lua_enter_running(w, w->lua.global, reach)))) {
		lua_find_base(w, compiled);
	} else if (compiled) {
		return OUTCOME_UNKNOWN_CODE;
	} else if (!w->lua.vm_entries || state != w->lua.state) {
		/* The few instructions that build or leave the C frame have no lua_State to find. */
		if (!lua_enter(w, state))
			return OUTCOME_COMPLETE;
		if (!w->lua.vm_entries)
			lua_find_base(w, false);
	}
	w->lua.vm_entries++;
	/* A protected C call may have no Lua frame, so it saves the stack's height as a negative count. */
	results = word_at(w->sp + CFRAME_RESULTS);
	w->lua.floor = w->lua.stack + (results < 0 ? 8 - (s64)results : 16);
	for (u32 i = 0; i < MAX_LUA_FRAMES; i++) {
		int outcome = lua_step(w);

		if (outcome != OUTCOME_RUNNING)
			return outcome;
	}
	return OUTCOME_TOO_DEEP;
}
