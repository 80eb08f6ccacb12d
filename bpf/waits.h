/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Tells the time for which a request could have run from the time for which it was blocked.
 *
 * Nothing marks the moment at which a request becomes ready. If its thread was asleep, that is when the thread woke.
 * If not, it is somewhere between the event loop's last two polls, so the middle is used.
 */
#pragma once

#include "common.h"

/* A gap shorter than this is no sleep, but only the disagreement of the clocks. */
#define SHORTEST_SLEEP_NS 5000

struct waits {
	u64 span_start_ns;
	u64 span_end_ns;
	u64 span_delay_ns; /* on a run queue */
	u64 run_delay; /* the scheduler's total, at the end of the span */
	u64 woke_ns;
	u64 poll_ns; /* 0 until the event loop has polled */
	u64 ready_ns; /* of the requests that the loop is now serving */
	u64 running_ns; /* these two since the thread's last request */
	u64 runnable_ns;
};

static __always_inline u64 run_delay(struct task_struct *task)
{
	return bpf_core_field_exists(task->sched_info.run_delay) ? task->sched_info.run_delay : 0;
}

static __always_inline void waits_reset(struct waits *w, struct task_struct *task, u64 time_ns)
{
	__builtin_memset(w, 0, sizeof(*w));
	w->span_start_ns = w->span_end_ns = time_ns;
	w->run_delay = run_delay(task);
}

static __always_inline void waits_advance(struct waits *w, struct task_struct *task, u64 time_ns, u64 cpu_ns, bool polls)
{
	u64 delay = run_delay(task);

	w->span_start_ns = w->span_end_ns;
	w->span_end_ns = time_ns;
	w->span_delay_ns = delay - w->run_delay;
	w->run_delay = delay;
	w->running_ns += cpu_ns;
	w->runnable_ns += w->span_delay_ns;
	if (time_ns - w->span_start_ns > cpu_ns + w->span_delay_ns + SHORTEST_SLEEP_NS)
		w->ready_ns = w->woke_ns = time_ns - cpu_ns - w->span_delay_ns;
	if (!polls)
		return;
	if (w->woke_ns <= w->poll_ns)
		w->ready_ns = w->poll_ns ? (w->poll_ns + time_ns) / 2 : time_ns;
	w->poll_ns = time_ns;
}

/* How long the request that owns the last span was ready and did not run. It had last run at `last_ns`. */
static __always_inline u64 waited_ns(struct waits *w, u64 last_ns)
{
	u64 ready_ns = w->ready_ns > last_ns ? w->ready_ns : last_ns;

	return w->span_delay_ns + (w->poll_ns && w->span_start_ns > ready_ns ? w->span_start_ns - ready_ns : 0);
}
