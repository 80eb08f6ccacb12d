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

SEC("perf_event")
int cl_touch(struct bpf_perf_event_data *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct touch_record record = { .kind = RECORD_TOUCH, .tid = thread_id(task), .address = ctx->addr };
	u64 start_ns = bpf_ktime_get_ns(), line = record.address >> LINE_SHIFT, *last_line;
	struct bpf_perf_event_value value = {};
	u32 kernel_tid = task->pid;

	/* A per-thread event runs only while its thread is on a CPU, so its running time is CPU time. */
	bpf_perf_prog_read_value(ctx, &value, sizeof(value));
	record.running_ns = value.running;
	last_line = bpf_map_lookup_elem(&cl_touched, &kernel_tid);
	if (!last_line || *last_line != line) {
		bpf_map_update_elem(&cl_touched, &kernel_tid, &line, BPF_ANY);
		record.sample_ns = send_sample(ctx, experiment_event, false);
	}
	record.handler_ns = bpf_ktime_get_ns() - start_ns;
	emit_or_tally(&record, sizeof(record), false);
	/* Since Linux 6.10, only a non-zero result counts towards the limit that disables the watchpoint. */
	return 1;
}
