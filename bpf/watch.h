/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Handles the hardware watchpoints with which a cache experiment finds the memory that a target uses. It
 * reports the first access to each watched word, and samples the stack at the first access to each watched
 * cache line.
 */
#pragma once

#include "sampling.h"
#include "survey.h"

/* The index of the event that the stacks are recorded under. */
const volatile u32 experiment_event;

/* The cache line for which each thread's stack was last sampled, by the kernel's id for the thread. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u64);
} cl_touched SEC(".maps");

/*
 * The next three are not inlined, which keeps their locals out of the 512 bytes of BPF stack that taking a
 * sample needs.
 */

/* A per-thread event runs only while its thread is on a CPU, so its running time is CPU time. */
static __noinline u64 event_running_ns(struct bpf_perf_event_data *ctx)
{
	struct bpf_perf_event_value value = {};

	bpf_perf_prog_read_value(ctx, &value, sizeof(value));
	return value.running;
}

/* Notes the line that a thread has touched, and returns whether its last touch was of another. */
static __noinline bool touches_new_line(u32 kernel_tid, u64 line)
{
	u64 *last_line = bpf_map_lookup_elem(&cl_touched, &kernel_tid);

	if (last_line && *last_line == line)
		return false;
	bpf_map_update_elem(&cl_touched, &kernel_tid, &line, BPF_ANY);
	return true;
}

static __noinline int send_touch(u64 address, u64 running_ns, u64 sample_ns, u64 start_ns)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct touch_record record = { .kind = RECORD_TOUCH, .tid = thread_id(task), .address = address,
				       .running_ns = running_ns, .sample_ns = sample_ns };
	struct registers *user = (void *)bpf_task_pt_regs(task);

	bpf_probe_read_kernel(&record.stack_pointer, sizeof(record.stack_pointer), &user->sp);
	record.handler_ns = bpf_ktime_get_ns() - start_ns;
	emit_or_tally(&record, sizeof(record), false);
	return 0;
}

SEC("perf_event")
int cl_touch(struct bpf_perf_event_data *ctx)
{
	u64 start_ns = bpf_ktime_get_ns(), running_ns = event_running_ns(ctx), sample_ns = 0;
	struct task_struct *task = bpf_get_current_task_btf();

	if (touches_new_line(task->pid, ctx->addr >> LINE_SHIFT))
		sample_ns = send_sample(ctx, experiment_event, false);
	send_touch(ctx->addr, running_ns, sample_ns, start_ns);
	/* Since Linux 6.10, only a non-zero result counts towards the limit that disables the watchpoint. */
	return 1;
}
