/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Keeps the set of target processes as they fork, exec and exit. */
#pragma once

#include "common.h"

/*
 * The target processes, by id in the profiler's PID namespace. A process beyond the limit is tallied as lost.
 * The limit is a round figure, meant to exceed a busy host's processes. Every entry is allocated in advance.
 */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16384);
	__type(key, u32);
	__type(value, struct process);
} cl_targets SEC(".maps");

SEC("tp_btf/sched_process_fork")
int cl_fork(u64 *ctx)
{
	struct task_struct *parent = (void *)ctx[0], *child = (void *)ctx[1];
	struct process_record record = { .kind = RECORD_FORK };
	struct process *parent_state, child_state;

	if (child->tgid == parent->tgid)
		return 0;
	record.parent = process_id(parent);
	parent_state = bpf_map_lookup_elem(&cl_targets, &record.parent);
	if (!parent_state)
		return 0;
	record.pid = process_id(child);
	/*
	 * The parent may exit before user space has opened its files. With no code pages on record, the child's
	 * first sample wakes user space to read the child's own mappings.
	 */
	child_state = *parent_state;
	child_state.code_pages = 0;
	if (bpf_map_update_elem(&cl_targets, &record.pid, &child_state, BPF_ANY))
		tally(TALLY_PROCESS_TABLE_FULL, 1);
	else
		emit_or_tally(&record, sizeof(record), true);
	return 0;
}

SEC("tp_btf/sched_process_exec")
int cl_exec(u64 *ctx)
{
	struct process_record record = { .kind = RECORD_EXEC, .pid = process_id((void *)ctx[0]) };
	struct process *process = bpf_map_lookup_elem(&cl_targets, &record.pid);

	if (!process)
		return 0;
	__builtin_memset(process, 0, sizeof(*process));
	emit_or_tally(&record, sizeof(record), true);
	return 0;
}

SEC("tp_btf/sched_process_exit")
int cl_exit(u64 *ctx)
{
	struct task_struct *task = (void *)ctx[0];
	struct process_record record = { .kind = RECORD_EXIT };

	/* A process lasts as long as its last thread, which need not be its main one. */
	if (task->signal->live.counter)
		return 0;
	record.pid = process_id(task);
	if (bpf_map_delete_elem(&cl_targets, &record.pid))
		return 0;
	record.cpu_ns = task->signal->sum_sched_runtime + task->se.sum_exec_runtime;
	emit_or_tally(&record, sizeof(record), true);
	return 0;
}
