/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Times each turn of a worker, for the whole of a recording, so that no stall is missed.
 *
 * A turn is a stretch in which a worker makes no progress for its clients. It ends when the worker goes to sleep
 * with nothing to do, or is seen to have moved on, by having written or by running another async
 * task. A turn is sampled where it blocks, and as it grows long. Only long turns are reported,
 * and user space tells from their samples whether one request held the worker.
 *
 * A running worker is looked at from the kernel's own timer tick, so this adds no interrupt. Its running time
 * is the scheduler's count, which may lag by one tick.
 */
#pragma once

#include "sampling.h"
#include "sleeps.h"

/* A stall of 20 ms must be reported, although a tick places its start and its end only to within 4 ms at 250 Hz. */
#define LONG_TURN_NS 12000000
/* A running turn is first sampled at this age, and again a tick later, both of which fit in 20 ms at 250 Hz. */
#define FIRST_SAMPLE_NS 7000000
/* Later samples come further and further apart, up to this interval, so that a long stall costs little. */
#define LONGEST_INTERVAL_NS 100000000
/*
 * A thread earns a sample of a blocking call with this much CPU time, so that such samples cost no more than
 * those at 99 Hz do. It can save up for SAVED_BLOCK_SAMPLES.
 */
#define CPU_FOR_A_BLOCK_SAMPLE_NS 10000000ULL
/* Chosen by judgement. Fewer would miss more of a series of blocking calls, and more would make it dearer. */
#define SAVED_BLOCK_SAMPLES 16
#define ALL_SAMPLED (~0ULL) /* the value of `sampled_blocked_ns` until a blocking call goes unsampled */

/* Returns the thread's turn, or NULL if it is no worker, and tallies the run of the program that asks. */
static __always_inline struct turn *turn_of(struct task_struct *task)
{
	struct turn *turn = may_be_proxy(task) ? bpf_task_storage_get(&cl_turns, task, NULL, 0) : NULL;

	tally_cost(TALLY_STALL_WATCH_RUNS, turn ? COST_OF_A_WORKERS_RUN : 1);
	return turn;
}

/* A clock that advances only while the thread is neither on a CPU nor on a run queue. */
static __always_inline u64 time_asleep(struct task_struct *task)
{
	return bpf_ktime_get_ns() - task->se.sum_exec_runtime - run_delay(task);
}

static __always_inline u64 blocked_so_far(struct turn *turn, struct task_struct *task)
{
	s64 blocked_ns = turn->asleep_at_first_block ? time_asleep(task) - turn->asleep_at_first_block : 0;

	return blocked_ns > 0 ? blocked_ns : 0;
}

/*
 * A value that changes when the worker moves on, made of what the kernel keeps anyway. NGINX's writes are counted, but
 * a runtime's sends are not. Those show in the page that the thread's TCP data is copied to.
 */
static __always_inline u64 progress_mark(struct turn *turn, struct task_struct *task)
{
	if (turn->tasks.offset)
		return (u64)BPF_CORE_READ(task, task_frag.page) + task->task_frag.offset +
		       (running_task_id(&turn->tasks, task) << 32);
	return bpf_core_field_exists(task->ioac.syscw) ? task->ioac.syscw : 0;
}

static __always_inline void report_turn(struct turn *turn, struct task_struct *task, u64 running_ns, u64 blocked_ns)
{
	u64 delay_ns = run_delay(task) - turn->delay_at_start;
	struct turn_record record = {
		.kind = RECORD_LONG_TURN,
		.pid = process_id(task),
		.tid = thread_id(task),
		.turn = turn->number,
		.start_ns = bpf_ktime_get_ns() - running_ns - blocked_ns - delay_ns,
		.running_ns = running_ns,
		.blocked_ns = blocked_ns,
		.sampled_blocked_ns = turn->sampled_blocked_ns < blocked_ns ? turn->sampled_blocked_ns : blocked_ns,
	};

	emit_or_tally(&record, sizeof(record), false);
	/* A worker that is blocked for most of its time would not earn its next sample by running. */
	turn->stacks_paid_until -= blocked_ns < turn->stacks_paid_until ? blocked_ns : turn->stacks_paid_until;
}

/* Ends the thread's turn, reports it if it was long, and begins the next. */
static __always_inline void next_turn(struct turn *turn, struct task_struct *task)
{
	u64 runtime = task->se.sum_exec_runtime;
	u64 running_ns = runtime - turn->runtime_at_start, blocked_ns = blocked_so_far(turn, task);

	if (turn->number && running_ns + blocked_ns >= LONG_TURN_NS)
		report_turn(turn, task, running_ns, blocked_ns);
	turn->runtime_at_start = runtime;
	turn->delay_at_start = run_delay(task);
	turn->mark_at_start = progress_mark(turn, task);
	turn->asleep_at_first_block = turn->sampled_until_ns = 0;
	turn->sampled_blocked_ns = ALL_SAMPLED;
	turn->number = turn->number + 1 ?: 1;
}

static __always_inline void next_turn_if_moved_on(struct turn *turn, struct task_struct *task)
{
	if (!turn->number || progress_mark(turn, task) != turn->mark_at_start)
		next_turn(turn, task);
}

/* The route of the request that the probes know the thread to be serving in this async task, or -1. */
static __always_inline s32 probed_route(struct task_struct *task, u64 task_id)
{
	struct thread *t = bpf_task_storage_get(&cl_threads, task, NULL, 0);
	struct request *request;

	if (!t || t->epoch != READ_ONCE(probe_epoch))
		return -1;
	request = find_request(t, t->slice.follower ? task_id : t->current_key);
	return request && request->kind != ACCOUNT_MULTIPLEXED ? request->route : -1;
}

/* Sends a sample of the current thread's turn. `period` means what `struct sample_head` says for this `kind`. */
static __always_inline void sample_turn(void *ctx, struct turn *turn, struct task_struct *task, u32 kind, u64 period)
{
	u32 scratch = SCRATCH_FOR_TURNS, pid = process_id(task);
	struct process *process = bpf_map_lookup_elem(&cl_targets, &pid);
	struct walk *w = bpf_map_lookup_elem(&cl_scratch, &scratch);
	u64 size;

	if (!process || !w)
		return;
	w->skips_cache = true;
	w->sample.head.kind = kind;
	w->sample.head.period = period;
	w->sample.head.turn = turn->number;
	/* A tick's kernel stack is the timer's own, which would hide what the worker was doing. */
	size = fill_sample(kind == RECORD_BLOCKED ? ctx : NULL, w, task, process, ~0ULL);
	if (turn->tasks.offset) {
		u64 task_id = running_task_id(&turn->tasks, task);
		s32 route = probed_route(task, task_id);

		w->sample.head.request = task_id;
		w->sample.head.route = route >= 0 ? route : route_of_task(&w->route, task, task_id);
	}
	emit_or_tally(&w->sample, size, false);
	tally(TALLY_SAMPLING_NS, bpf_ktime_get_ns() - w->sample.head.time_ns);
}

/* Returns whether the thread can afford a sample of a blocking call, and if so charges it for one. */
static __always_inline bool pay_for_sample(struct turn *turn, u64 runtime)
{
	if (turn->stacks_paid_until < runtime)
		turn->stacks_paid_until = runtime;
	if (turn->stacks_paid_until >= runtime + SAVED_BLOCK_SAMPLES * CPU_FOR_A_BLOCK_SAMPLE_NS)
		return false;
	turn->stacks_paid_until += CPU_FOR_A_BLOCK_SAMPLE_NS;
	return true;
}

/* Samples a worker whose turn is growing long. Any timer's expiry gets here, and the tick is one of them. */
SEC("tp_btf/hrtimer_expire_entry")
int cl_tick(u64 *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct turn *turn = turn_of(task);
	u64 age_ns, unsampled_ns, interval_ns;

	if (!turn)
		return 0;
	next_turn_if_moved_on(turn, task);
	age_ns = task->se.sum_exec_runtime - turn->runtime_at_start;
	unsampled_ns = age_ns - turn->sampled_until_ns;
	interval_ns = turn->sampled_until_ns ? turn->sampled_until_ns / 4 : FIRST_SAMPLE_NS;
	if (unsampled_ns < interval_ns && unsampled_ns < LONGEST_INTERVAL_NS)
		return 0;
	turn->sampled_until_ns = age_ns;
	sample_turn(ctx, turn, task, RECORD_LINGERING, unsampled_ns);
	return 0;
}

/*
 * Samples a worker that blocks in the midst of a turn. Its stack can't be read once it is asleep, so the sample
 * is taken before it is known whether the sleep will be long.
 */
SEC("tp_btf/sched_switch")
int cl_sleep(u64 *ctx)
{
	struct task_struct *task = (struct task_struct *)ctx[1];
	struct turn *turn = turn_of(task);
	u64 blocked_ns;

	if (!turn || !goes_to_sleep(ctx))
		return 0;
	if (is_resting(&turn->tasks, task)) {
		next_turn(turn, task);
		return 0;
	}
	next_turn_if_moved_on(turn, task);
	blocked_ns = blocked_so_far(turn, task);
	if (!turn->asleep_at_first_block)
		turn->asleep_at_first_block = time_asleep(task);
	if (turn->sampled_blocked_ns != ALL_SAMPLED)
		return 0;
	if (pay_for_sample(turn, task->se.sum_exec_runtime))
		sample_turn(ctx, turn, task, RECORD_BLOCKED, blocked_ns);
	else
		turn->sampled_blocked_ns = blocked_ns;
	return 0;
}

/*
 * Notes where an async task's read from a client goes, so that a sample can find its request there. This is also how
 * a runtime's threads are found: they read sockets that it polls.
 */
SEC("tp_btf/tcp_rcv_space_adjust")
int cl_task_read(u64 *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct sock *sk = (struct sock *)ctx[0];
	struct proxy_process *proxy;
	struct turn *turn = turn_of(task);
	u32 pid;

	if (!turn) {
		if (!may_be_proxy(task) || !sk->sk_socket->file->f_ep)
			return 0;
		pid = process_id(task);
		proxy = bpf_map_lookup_elem(&cl_proxies, &pid);
		if (!proxy || !proxy->task_id_offset)
			return 0;
		turn = bpf_task_storage_get(&cl_turns, task, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
		if (!turn)
			return 0;
		turn->tasks.offset = proxy->task_id_offset;
		calling_task_id(&turn->tasks, task);
	}
	if (is_accepted(sk))
		note_client_read(task, calling_task_id(&turn->tasks, task), bpf_skc_to_tcp_sock(sk));
	return 0;
}
