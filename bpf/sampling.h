/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Sends a stack for each perf event that overflows in a target. */
#pragma once

#include "memory.h"
#include "processes.h"
#include "requests.h"

#define MAX_KERNEL_FRAMES 64

/* Perf-event programs never nest on a CPU, so one buffer for each is enough. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct sample_record);
} cl_scratch SEC(".maps");

static __always_inline u32 claim_span(struct task_struct *task)
{
	struct thread *t = bpf_task_storage_get(&cl_threads, task, NULL, 0);

	if (!t || t->epoch != READ_ONCE(probe_epoch))
		return 0;
	return t->sampled_span = READ_ONCE(t->span);
}

SEC("perf_event")
int cl_sample(struct bpf_perf_event_data *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u32 zero = 0, pid = process_id(task), event = bpf_get_attach_cookie(ctx);
	struct process *process = bpf_map_lookup_elem(&cl_targets, &pid);
	struct sample_record *s = bpf_map_lookup_elem(&cl_scratch, &zero);
	u64 kernel = 0, user = 0;
	bool remapped;
	long size;

	tally(TALLY_OVERFLOWS + event, 1);
	if (!process || !s || !read_memory_fields(ctx, &s->head.memory))
		return 0;
	s->head.kind = RECORD_SAMPLE;
	s->head.event = event;
	s->head.time_ns = bpf_ktime_get_ns();
	s->head.pid = pid;
	s->head.tid = thread_id(task);
	s->head.cpu = bpf_get_smp_processor_id();
	s->head.span = claim_span(task);
	s->head.period = ctx->sample_period;
	s->head.code_pages = BPF_CORE_READ(task, mm, exec_vm);
	bpf_get_current_comm(s->head.comm, sizeof(s->head.comm));

	size = bpf_get_stack(ctx, s->frames, MAX_KERNEL_FRAMES * 8, 0);
	if (size > 0 && size <= MAX_KERNEL_FRAMES * 8)
		kernel = (u64)size / 8 % (2 * MAX_KERNEL_FRAMES);
	size = bpf_get_stack(ctx, s->frames + kernel, 127 * 8, BPF_F_USER_STACK);
	if (size > 0)
		user = (u64)size / 8 % 128;
	s->head.kernel_frames = kernel;
	s->head.user_frames = user;

	/* New code must be looked up while the process is still there. */
	remapped = process->code_pages != s->head.code_pages;
	process->code_pages = s->head.code_pages;
	if (!emit(s, __builtin_offsetof(struct sample_record, frames) + (kernel + user) * 8, remapped))
		tally(TALLY_SAMPLES_DROPPED + s->head.event, 1);
	return 0;
}
