/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Walks LuaJIT's own stack (GC64, x86-64). It sends addresses alone, and `src/proxies/luajit` names them. */
#pragma once

#include "../walk.h"

#define MAX_LUA_FRAMES 128
#define LUA_POINTER ((1ULL << 47) - 1)
#define VMSTATE_INTERPRETER (-1)

/* The native frame of a call into the VM. Compiled code and the VM's helpers keep a little more below it. */
#define CFRAME_RESULTS 8
#define CFRAME_STATE 16
#define CFRAME_BYTES 80
#define CFRAME_MOST_BELOW 4096

/* lua_State and GCfunc, in words. */
enum { STATE_HEAD = 1, STATE_GLOBAL = 2, STATE_BASE = 4, STATE_STACK_END = 6, STATE_STACK = 7, STATE_CFRAME = 10 };
enum { FUNCTION_HEAD = 1, FUNCTION_BYTECODE = 4 };
#define TYPE_OF(head) ((head) >> 8 & 0xff)
#define TYPE_THREAD 6
#define TYPE_FUNCTION 8

/* The low bits of a frame's link. A call from Lua has the caller's bytecode address, whose low two are clear. */
#define LINK_FROM_C 1
#define LINK_CONTINUATION 2 /* a metamethod, or a call between two traces; the caller's address is below the frame */
#define LINK_VARARG 3

/* Loads a state's stack, if that is what `state` is. */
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

/* The native frame of the state that `global` is running, if this thread is just below it. */
__noinline int lua_running(struct walk *w, u64 global)
{
	u64 state, cframe;

	if (!w || !global)
		return false;
	state = word_at(global + w->lua.layout.cur_l);
	if (!lua_enter(w, state) || w->lua.global != global)
		return false;
	cframe = word_at(state + STATE_CFRAME * 8) & ~3ULL;
	if (cframe - w->sp > CFRAME_MOST_BELOW)
		return false;
	w->sp = cframe;
	return true;
}

/* Sends one Lua frame. Returns OUTCOME_RUNNING until it reaches the one that C called. */
__noinline int lua_step(struct walk *w)
{
	u64 link, kind, size, head;

	if (!w || w->lua.base <= w->lua.floor)
		return OUTCOME_COMPLETE;
	if (!lua_on_stack(w, w->lua.base) || bpf_probe_read_user(w->words, 16, (void *)w->lua.base - 16))
		return OUTCOME_LUA_UNREADABLE;
	link = w->words[1];
	/* A function with variable arguments has two frames. A metamethod's continuation may have a dummy. */
	if ((link & 7) != LINK_VARARG) {
		if (bpf_probe_read_user(w->words, 40, (void *)(w->words[0] & LUA_POINTER)))
			return OUTCOME_LUA_UNREADABLE;
		head = w->words[FUNCTION_HEAD];
		kind = head >> 16 & 0xff;
		/* Kind 1 is a C function, which has a native frame of its own. */
		if (TYPE_OF(head) == TYPE_FUNCTION && kind != 1) {
			push_frame(w, kind ? TAG_LUA_BUILTIN : TAG_LUA_FUNCTION, kind ?: w->words[FUNCTION_BYTECODE]);
			if (!(link & 3))
				push_frame(w, TAG_LUA_CALL, link);
			else if ((link & 7) == LINK_CONTINUATION)
				push_frame(w, TAG_LUA_CALL, word_at(w->lua.base - 24));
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

/* The state keeps its base up to date only while C runs. */
static __always_inline void lua_find_base(struct walk *w, bool compiled)
{
	s32 vmstate = word_at(w->lua.global + w->lua.layout.vmstate);
	u64 jit_base = word_at(w->lua.global + w->lua.layout.jit_base);

	w->sample.head.lua_global = w->lua.global;
	w->sample.head.lua_vmstate = vmstate;
	if ((compiled || vmstate >= 0) && lua_on_stack(w, jit_base)) {
		w->lua.base = jit_base;
		if (compiled)
			push_frame(w, TAG_LUA_TRACE, w->pc - !w->exact);
	} else if (vmstate == VMSTATE_INTERPRETER) {
		/* Around a call of a helper, the interpreter parks it in the frame pointer. */
		if (!w->depth && lua_on_stack(w, w->lua.base_register))
			w->lua.base = w->lua.base_register;
		else if (lua_on_stack(w, frame_pointer(w)))
			w->lua.base = w->bp;
	}
}

/*
 * At the interpreter or at code that may be compiled Lua: sends the Lua frames of this call into the VM, and
 * moves `sp` to its native frame. Returns OUTCOME_UNKNOWN_CODE if the code is not Lua's after all.
 */
__noinline int lua_unwind(struct walk *w, bool compiled)
{
	u64 known, state;
	s32 results;

	if (!w)
		return OUTCOME_UNKNOWN_CODE;
	known = w->lua.global;
	state = word_at(w->sp + CFRAME_STATE);
	if (!w->lua.calls && (lua_running(w, known) || lua_running(w, w->lua.dispatch_register - w->lua.layout.dispatch) ||
			      (!compiled && lua_enter(w, state) && lua_running(w, w->lua.global)))) {
		lua_find_base(w, compiled);
	} else if (compiled) {
		return OUTCOME_UNKNOWN_CODE;
	} else if (!w->lua.calls || state != w->lua.state) {
		/* In the few instructions that build or leave the native frame, there is no state to find. */
		if (!lua_enter(w, state))
			return OUTCOME_COMPLETE;
		if (!w->lua.calls)
			lua_find_base(w, false);
	}
	w->lua.calls++;
	/* A protected C call notes how high the stack was, since it may have no Lua frame. */
	results = word_at(w->sp + CFRAME_RESULTS);
	w->lua.floor = w->lua.stack + (results < 0 ? 8 - (s64)results : 16);
	for (u32 i = 0; i < MAX_LUA_FRAMES; i++) {
		int outcome = lua_step(w);

		if (outcome != OUTCOME_RUNNING)
			return outcome;
	}
	return OUTCOME_TOO_DEEP;
}
