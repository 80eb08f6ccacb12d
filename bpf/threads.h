/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What is kept for each probed thread, and the scheduler's part in keeping it. */
#pragma once

#include "meters.h"
#include "routes.h"
#include "waits.h"

/* Odd while the probes count. A change makes every thread's earlier state stale. */
u32 probe_epoch;
/* The process whose requests are sent one by one, during an experiment. */
u32 watched_pid;
u32 evicting;

struct request {
	u64 start_ns;
	u64 last_ns; /* the end of its last span */
	u64 waiting_ns;
	u64 moment;
	u32 route;
	u16 status;
	u16 admission;
	struct cost cost;
};

enum holding { HOLDING_NOTHING, HOLDING_INSIDE, HOLDING_AFTER };

struct thread {
	struct meters meters;
	struct cost span_cost;
	struct cost held; /* of the span around shared work */
	u32 held_span;
	u32 held_sampled_span;
	u32 holding; /* enum holding */
	u32 accepted; /* one more than the route of a request that awaits its task, or 0 */
	u64 arguments[4];
	struct waits waits;
	u64 current; /* the key that the running span belongs to, where that is known in advance */
	u64 suspended; /* the key of the last suspend */
	u64 closing_key; /* of `request`, once it has ended and until its slice does */
	u64 closing_ns;
	struct request request;
	u64 poll_sp;
	u32 deeper_polls;
	u32 step_ns; /* of the last site */
	u32 epoch;
	u32 pid;
	u32 tid;
	u32 span;
	u32 sampled_span; /* written by the sampler */
	struct route_scratch scratch;
};

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct thread);
} cl_threads SEC(".maps");

SEC("tp_btf/sched_switch")
int cl_switch(u64 *ctx)
{
	struct thread *leaving = bpf_task_storage_get(&cl_threads, (struct task_struct *)ctx[1], NULL, 0);
	struct thread *arriving = bpf_task_storage_get(&cl_threads, (struct task_struct *)ctx[2], NULL, 0);
	u64 time_ns;

	if (!leaving) {
		/* Keeps clang from merging the two tests into arithmetic on pointers, which Linux 6.1 refuses. */
		barrier_var(arriving);
		if (!arriving) {
			tally(TALLY_OTHER_SWITCHES, 1);
			return 0;
		}
	}
	tally(TALLY_TARGET_SWITCHES, 1);
	time_ns = bpf_ktime_get_ns();
	if (leaving)
		meters_switch(&leaving->meters, time_ns, false);
	if (!arriving)
		return 0;
	meters_switch(&arriving->meters, time_ns, true);
	if (READ_ONCE(evicting) && arriving->pid == READ_ONCE(watched_pid)) {
		struct request_record record = { .kind = RECORD_RAN, .end_ns = time_ns };

		record.cpu = bpf_get_smp_processor_id();
		/* Never wake a reader from inside the scheduler. */
		if (bpf_ringbuf_output(&cl_ring, &record, sizeof(record), BPF_RB_NO_WAKEUP))
			tally(TALLY_RING_FULL, 1);
	}
	return 0;
}
