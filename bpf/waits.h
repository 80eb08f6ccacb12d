/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Separates the time for which a request was ready but did not run from the time for which it was blocked. A
 * span is a thread's time between two probe hits.
 *
 * Nothing marks the moment at which a request becomes ready. If its thread was asleep, that moment is when
 * the thread woke. Otherwise it lies between the event loop's last two polls, and the midpoint is used.
 */
#pragma once

#include "common.h"

/*
 * Time that is neither on a CPU nor on a run queue counts as sleep only above this length. A shorter gap is
 * put down to disagreement between the scheduler's clock and the probes'.
 */
#define SHORTEST_SLEEP_NS 5000

/* The timing of one thread's last span and of its event loop. */
struct waits {
	u64 span_start_ns;
	u64 span_end_ns;
	u64 span_delay_ns; /* the span's time on a run queue */
	u64 run_delay; /* the scheduler's total of run-queue time, at the end of the span */
	u64 woke_ns; /* when the thread last woke from sleep */
	u64 poll_ns; /* when the event loop last polled, or 0 if it has not */
	u64 ready_ns; /* when the requests that the loop is now serving became ready */
	u64 running_ns; /* CPU time since the thread last finished a request */
	u64 runnable_ns; /* run-queue time since the thread last finished a request */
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

/* Ends a span that used `cpu_ns`. `is_poll` says whether the span ends at the event loop's poll. */
static __always_inline void waits_advance(struct waits *w, struct task_struct *task, u64 time_ns, u64 cpu_ns,
					  bool is_poll)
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
	if (!is_poll)
		return;
	if (w->woke_ns <= w->poll_ns)
		w->ready_ns = w->poll_ns ? (w->poll_ns + time_ns) / 2 : time_ns;
	w->poll_ns = time_ns;
}

/* How long the last span's request was ready and did not run. The request had last run at `last_ns`. */
static __always_inline u64 waited_ns(struct waits *w, u64 last_ns)
{
	u64 ready_ns = w->ready_ns > last_ns ? w->ready_ns : last_ns;

	return w->span_delay_ns +
	       (w->poll_ns && w->span_start_ns > ready_ns ? w->span_start_ns - ready_ns : 0);
}
