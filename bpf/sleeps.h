/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Tells, at a context switch, why the thread that leaves its CPU does so. */
#pragma once

#include "common.h"

/* The system calls that wait in epoll, on x86-64. */
enum { NR_EPOLL_WAIT = 232, NR_EPOLL_PWAIT = 281, NR_EPOLL_PWAIT2 = 441 };

/* Takes the arguments of the sched_switch tracepoint. */
static __always_inline bool goes_to_sleep(u64 *ctx)
{
	bool is_preempted = ctx[0];
	u32 state = ctx[3];

	return !is_preempted && state & (TASK_INTERRUPTIBLE | TASK_UNINTERRUPTIBLE);
}

static __always_inline bool is_in_epoll(struct task_struct *task)
{
	u64 call = ((struct pt_regs *)bpf_task_pt_regs(task))->orig_ax;

	return call == NR_EPOLL_WAIT || call == NR_EPOLL_PWAIT || call == NR_EPOLL_PWAIT2;
}
