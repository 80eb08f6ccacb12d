/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Keeps the state of each probed thread, and updates it at context switches.
 *
 * A site is a probed instruction. A span is a thread's time between two hits of sites, and its cost is read
 * from meters: CPU time and perf counters. A key is the value that identifies a request in flight.
 */
#pragma once

#include "meters.h"
#include "routes.h"
#include "slice.h"
#include "waits.h"

/*
 * User space increments the epoch as measuring starts and stops, so it is odd while the probes measure. A
 * thread's state from an earlier epoch is stale.
 */
u32 probe_epoch;
/* The process whose requests are sent to user space one by one, during a cache experiment. */
u32 experiment_pid;
/* Set while an experiment evicts the cache, so that user space learns whether `experiment_pid` ran meanwhile. */
u32 evicting;

/* What a request last sent to an upstream server. */
struct question {
	struct peer_key peer;
	u64 socket;
	u64 sent_ns; /* 0 once the answer has begun to arrive */
};

/* How an account comes to its end. The last two are not requests, and have no admission. */
enum account_kind {
	ACCOUNT_REQUEST, /* Its end is seen. */
	ACCOUNT_ENCRYPTED, /* It is over once its connection moves on, as `tls.h` explains. */
	ACCOUNT_STREAM, /* It is a stream of HTTP/2, and ends with its async task. */
	ACCOUNT_ERRAND, /* It is work for the request `owner`, such as a subrequest or an upstream's answer. */
	ACCOUNT_MULTIPLEXED, /* It marks a connection whose exchanges are not requests. */
};

/* The account of one request in flight. */
struct request {
	u64 arrival_ns; /* when the request reached its socket, or 0 if that is not known */
	u64 start_ns;
	u64 last_ns; /* when the request's last span ended */
	u64 waiting_ns; /* time for which the request was ready but did not run */
	u64 age_weighted_cpu; /* the sum over spans of CPU time times the request's age, in units of 1024 ns */
	u32 route;
	u16 status;
	u16 admission; /* the `enum admission` that was in force when the request started */
	u32 candidate; /* the hash of the route's name if that has no number, or else 0 */
	/* All but the last of the rest are kept only where requests are followed at socket calls. */
	u8 kind; /* enum account_kind */
	bool awaits_space; /* whether the request's last write filled its socket */
	bool has_library; /* whether a TLS library's calls show the request's text and status */
	bool lacks_route; /* whether the route is still to be read */
	u32 tid; /* the thread on which the request began */
	u32 pad;
	u64 identity; /* tells the request from the others on its NGINX connection */
	/*
	 * What is still to be written of a response that is read on the wire, or a `BODY_` value. For ACCOUNT_ENCRYPTED, what
	 * is still to be read of the first record.
	 */
	s64 bytes_left;
	struct bytes plaintext; /* where the request's text will be, once it has been decrypted */
	struct owner owner; /* an errand's request, or else the request before this one that has the same first line */
	u64 responded_ns; /* when the request last wrote to its client, or 0 */
	u64 blocked_ns[BLOCKERS];
	struct question question;
	struct cost cost;
};

/* When the data that a thread last read from a TCP socket had reached that socket. */
struct arrival {
	u64 ns; /* 0 if there has been no read since the thread last polled or changed task */
	u64 socket;
	u64 span; /* the span of the read */
};

/*
 * Shared work, such as a TLS handshake, belongs to no request. The span that it interrupts is put on hold,
 * and the thread is then either inside the shared work or after it.
 */
enum holding { HOLDING_NOTHING, HOLDING_INSIDE, HOLDING_AFTER };

struct thread {
	struct meters meters;
	struct cost span_cost; /* the cost of the span that has just ended */
	struct cost held_cost; /* the cost so far of the span that is on hold */
	u32 held_span;
	u32 held_sampled_span;
	u32 holding; /* enum holding */
	u32 accepted_route; /* one more than the route of a request that awaits its async task, or 0 */
	u64 arguments[4]; /* the arguments of the site that is being handled */
	struct waits waits;
	struct arrival arrival;
	struct slice slice;
	struct batch batch;
	u64 current_key; /* the key of the running span's request, or 0 if that is not known in advance */
	u64 suspended_key; /* the key of the request that was last suspended */
	u64 closing_key; /* the key of `request` while that has ended but is still being charged, or 0 */
	u64 closing_ns; /* when `request` ended */
	struct request request; /* the request that has just ended; also scratch space for a new one */
	u64 poll_sp; /* the stack pointer at the event loop's poll */
	u32 deeper_polls; /* consecutive polls that came from deeper in the stack than `poll_sp` */
	u32 deferred_probe_ns; /* probe cost left for the next site to charge, such as a single step */
	u32 epoch;
	u32 pid;
	u32 tid;
	u32 span; /* the serial number of the running span */
	u32 sampled_span; /* the last span in which a stack was sampled; the sampler writes it */
	struct route_scratch scratch;
	struct slow_record slow; /* scratch space, since the record is large for the BPF stack */
};

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct thread);
} cl_threads SEC(".maps");

/*
 * The processes that run the proxy, by id in the profiler's PID namespace. It is as large as `cl_targets`, so
 * that adding a target can't fail.
 */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16384);
	__type(key, u32);
	__type(value, struct proxy_process);
} cl_proxies SEC(".maps");

/*
 * A flag for each remainder of a proxy's process id. Our hooks run for every thread of the host, and this turns nearly
 * all the others away with one load. The size is a round figure: with 64 workers, about 1 in 64 others pass.
 */
#define PROXY_FILTER_SLOTS 4096
u8 proxy_filter[PROXY_FILTER_SLOTS];

/*
 * By perf's samples, a hook's run that looks up a worker's state costs about this many times as much as one
 * that `proxy_filter` turns away.
 */
#define COST_OF_A_WORKERS_RUN 2

/* In a PID namespace user space does not know the kernel's ids, so every thread passes. */
static __always_inline bool may_be_proxy(struct task_struct *task)
{
	return pid_namespace || proxy_filter[(u32)task->tgid % PROXY_FILTER_SLOTS];
}

/* The state of a thread that has been probed, or NULL. */
static __always_inline struct thread *probed_thread(struct task_struct *task)
{
	return may_be_proxy(task) ? bpf_task_storage_get(&cl_threads, task, NULL, 0) : NULL;
}

/* Starts a thread's first span of an epoch, and forgets all that it was doing in an earlier one. */
static __always_inline void begin_epoch(struct thread *t, struct task_struct *task, u32 epoch)
{
	/*
	 * Between bursts of probing the sched_switch program is detached too, so the thread may still seem
	 * off-CPU.
	 */
	t->meters.switches += t->meters.switches & 1;
	t->meters.failed_at_switch = t->meters.failed_at_last = 0;
	waits_reset(&t->waits, task, meters_advance(&t->meters, &t->span_cost));
	__builtin_memset(&t->slice, 0, sizeof(t->slice));
	t->current_key = t->suspended_key = t->closing_key = t->arrival.ns = 0;
	t->holding = t->deferred_probe_ns = t->batch.count = 0;
	t->pid = process_id(task);
	t->tid = thread_id(task);
	t->span++;
	t->epoch = epoch;
}

/*
 * Ends the running span, leaves its cost in `t->span_cost`, and returns the time. `is_poll` says whether the
 * span ends at the event loop's poll.
 */
static __always_inline u64 end_span(struct thread *t, struct task_struct *task, bool is_poll)
{
	u64 time_ns = meters_advance(&t->meters, &t->span_cost);

	t->span_cost.probe_ns = t->deferred_probe_ns;
	t->deferred_probe_ns = 0;
	waits_advance(&t->waits, task, time_ns, t->span_cost.unknown & 1 ? 0 : t->span_cost.value[0], is_poll);
	return time_ns;
}

/* Pauses the meters of a probed thread that leaves its CPU, and resumes those of one that arrives. */
static __always_inline int switch_meters(struct task_struct *from, struct task_struct *to)
{
	struct thread *leaving = probed_thread(from);
	struct thread *arriving = probed_thread(to);
	u64 time_ns;

	if (!leaving) {
		/*
		 * The barrier stops clang from merging the two tests into pointer arithmetic, which Linux 6.1
		 * refuses.
		 */
		barrier_var(arriving);
		if (!arriving) {
			tally_cost(TALLY_OTHER_SWITCHES, 1);
			return 0;
		}
	}
	tally_cost(TALLY_TARGET_SWITCHES, 1);
	time_ns = bpf_ktime_get_ns();
	if (leaving)
		meters_switch(&leaving->meters, time_ns, false);
	if (!arriving)
		return 0;
	meters_switch(&arriving->meters, time_ns, true);
	if (READ_ONCE(evicting) && arriving->pid == READ_ONCE(experiment_pid)) {
		struct request_record record = { .kind = RECORD_SWITCHED_IN, .end_ns = time_ns };

		record.cpu = bpf_get_smp_processor_id();
		emit_or_tally(&record, sizeof(record), false);
	}
	return 0;
}

SEC("tp_btf/sched_switch")
int cl_switch(u64 *ctx)
{
	return switch_meters((struct task_struct *)ctx[1], (struct task_struct *)ctx[2]);
}
