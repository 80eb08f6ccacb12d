/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The survey estimates which of a target's cache lines are in use, so that few hardware watchpoints are
 * wasted on cold memory.
 *
 * A timer tick that lands in the target times reads of a few of the target's lines, on the same CPU. A quick
 * read came from a cache. The same tick counts the cache line of the instruction that it interrupted, because
 * a watchpoint sees no instruction fetch, and may report its registers, which show the lines that cost most time.
 */
#pragma once

#include "common.h"

#define HALF_PAGE 2048 /* half of the smallest page, 4 KiB */
#define LINE_SHIFT 6 /* log2 of a cache line's 64 bytes */
/* The lines timed in one tick. More would finish a survey sooner, but stall the target longer each time. */
#define READS_PER_TICK 48

/* A read that is slower than a certain hit by less than this many nanoseconds came from a cache. */
u32 cache_hit_ns;
/* The one process whose code is counted. Other processes may have the same code at other addresses. */
u32 code_pid;
/* One tick in this many is reported, or none if it is 0. */
u32 tick_stride;
/* The counts of cache lines that hold code: user code at index 0, and kernel code at index 1. */
struct code_lines code_lines[2];
struct survey_ticks survey_ticks;

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct survey);
} cl_surveys SEC(".maps");

/* The index in `cl_surveys` of each process that has a survey under way. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u32);
} cl_surveyed SEC(".maps");

/* The number of ticks that have landed in each cache line of code, by the line's address >> LINE_SHIFT. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, u64);
	__type(value, u32);
} cl_code SEC(".maps");

/*
 * Loads one byte and throws it away. bpf_probe_read_user_str uses a plain load. bpf_probe_read_user uses `rep
 * movsb`, whose microcode hides half of a miss's latency on Zen 3 while any watchpoint is set.
 */
static __always_inline bool load_byte(u64 address)
{
	char byte;

	return bpf_probe_read_user_str(&byte, 1, (void *)address) > 0;
}

static __always_inline s64 time_a_read(u64 address)
{
	u64 before = bpf_ktime_get_ns();

	load_byte(address);
	return bpf_ktime_get_ns() - before;
}

__noinline int is_cached(u64 address)
{
	s64 first, second, third;

	/* Warm the TLB by reading the same page, too far from the line for a prefetcher to fetch it. */
	if (!load_byte(address ^ HALF_PAGE))
		return false;
	bpf_ktime_get_ns();
	first = time_a_read(address);
	/*
	 * Two more reads give the time of a hit. With only one, a delay to it would make a miss look like a
	 * hit.
	 */
	second = time_a_read(address);
	third = time_a_read(address);
	return first - (second < third ? second : third) < (s64)READ_ONCE(cache_hit_ns);
}

__noinline int survey_next_line(u32 slot)
{
	struct survey *survey = bpf_map_lookup_elem(&cl_surveys, &slot);
	u64 read_number, line;

	if (!survey || READ_ONCE(survey->reads) >= SURVEY_PASSES * SURVEY_LINES)
		return 0;
	read_number = __sync_fetch_and_add(&survey->reads, 1);
	line = read_number % SURVEY_LINES;
	if (read_number < SURVEY_PASSES * SURVEY_LINES && is_cached(survey->addresses[line]))
		survey->cached[line] |= 1 << read_number / SURVEY_LINES;
	return 0;
}

static __always_inline void count_code_line(u64 ip)
{
	struct code_lines *lines = ip >> 63 ? &code_lines[1] : &code_lines[0];
	u64 line = ip >> LINE_SHIFT;
	u32 one = 1, *ticks = bpf_map_lookup_elem(&cl_code, &line), before;

	if (!ticks) {
		if (!bpf_map_update_elem(&cl_code, &line, &one, BPF_NOEXIST))
			__sync_fetch_and_add(&lines->at_least_once, 1);
		return;
	}
	before = __sync_fetch_and_add(ticks, 1);
	if (before == 1)
		__sync_fetch_and_add(&lines->at_least_twice, 1);
	else if (before == 2)
		__sync_fetch_and_add(&lines->at_least_thrice, 1);
}

/* Whether the tick landed in `rep movs` or `rep stos`, or just after one. */
__noinline int is_in_string_instruction(u64 ip)
{
#if defined(__TARGET_ARCH_x86)
	/* The longest form is REP, REX.W, opcode. */
	enum { REP = 0xf3, REX_W = 0x48, MOVS = 0xa4, STOS = 0xaa, MAX_BYTES = 3 };
	u8 code[2 * MAX_BYTES];
	void *from = (void *)(ip - MAX_BYTES);

	if (ip >> 63 ? bpf_probe_read_kernel(code, sizeof(code), from) :
		       bpf_probe_read_user(code, sizeof(code), from))
		return false;
#pragma unroll
	for (u32 at = 0; at <= MAX_BYTES; at++) {
		/* The lowest bit of the opcode is the operand's size. */
		u8 opcode = (code[at + 1] == REX_W ? code[at + 2] : code[at + 1]) & ~1;

		if (code[at] == REP && (opcode == MOVS || opcode == STOS))
			return true;
	}
#endif
	return false;
}

static __noinline int report_tick(u64 ip)
{
#if defined(__TARGET_ARCH_x86)
	struct task_struct *task = bpf_get_current_task_btf();
	struct tick_record record = { .kind = RECORD_TICK, .tid = thread_id(task), .ip = ip };

	if (!bpf_probe_read_kernel(record.registers, sizeof(record.registers), (void *)bpf_task_pt_regs(task)) &&
	    !bpf_probe_read_user(record.code, sizeof(record.code), (void *)(ip - sizeof(record.code))))
		emit_or_tally(&record, sizeof(record), false);
#endif
	return 0;
}

SEC("perf_event")
int cl_survey(struct bpf_perf_event_data *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u32 pid = process_id(task), *slot = bpf_map_lookup_elem(&cl_surveyed, &pid);
	u32 stride = READ_ONCE(tick_stride);
	u64 start_ns, handler_ns;

	if (task->pid)
		tally(TALLY_INTERRUPTS, 1);
	if (!slot)
		return 0;
	start_ns = bpf_ktime_get_ns();
	if (pid == READ_ONCE(code_pid))
		count_code_line(ctx->regs.ip);
	if (stride && !(ctx->regs.ip >> 63) && bpf_get_prandom_u32() % stride == 0)
		report_tick(ctx->regs.ip);
	for (u32 i = 0; i < READS_PER_TICK; i++)
		survey_next_line(*slot);
	handler_ns = bpf_ktime_get_ns() - start_ns;
	tally(TALLY_SAMPLING_NS, handler_ns);
	__sync_fetch_and_add(&survey_ticks.count, 1);
	__sync_fetch_and_add(&survey_ticks.in_rep_instructions, is_in_string_instruction(ctx->regs.ip));
	__sync_fetch_and_add(&survey_ticks.handler_ns, handler_ns);
	return 0;
}
