/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Commits a request that has ended: adds it to the histograms of its route (its class of requests) and to its
 * worker thread's totals. The request is also sent to user space if it is among the slowest, or if a cache
 * experiment is studying its process.
 */
#pragma once

#include "histograms.h"

u32 admitting; /* the `enum admission` that new requests get */
/*
 * The numbers of unfinished requests from the early and the late part of the current burst, which is a short
 * period of probing under an overhead budget. Each shard has a cache line, in which the index is an
 * `enum admission`. A request may end in another shard than it began in, so only the sum over shards has a meaning.
 */
#define COUNTS_IN_LINE (CACHE_LINE_BYTES / sizeof(u32))
u32 in_flight[MAX_SHARDS * COUNTS_IN_LINE] __attribute__((aligned(CACHE_LINE_BYTES)));
/* The index in `cost.value` of the counter of cache lines fetched from beyond L3, or 0 if there is none. */
u32 fill_meter;
/*
 * The longest wall times, by route and then by shard, each in a cache line of its own. User space clears them for
 * each reporting interval.
 */
#define TIMES_IN_LINE (CACHE_LINE_BYTES / sizeof(u64))
u64 slowest[MAX_ROUTES * MAX_SHARDS * TIMES_IN_LINE] __attribute__((aligned(CACHE_LINE_BYTES)));
/* The L3 cache domain of each CPU. */
u32 cpu_domains[MAX_CPUS];

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct worker_key);
	__type(value, struct worker);
} cl_workers SEC(".maps");

static __always_inline bool is_in_burst(u32 admission)
{
	return admission == ADMIT_EARLY || admission == ADMIT_LATE;
}

static __always_inline u32 *in_flight_count(u32 shard, u32 admission)
{
	u64 index = shard * COUNTS_IN_LINE + admission;

	/* Linux 6.1 loses the bounds of a sum that clang has turned into a bitwise or. */
	barrier_var(index);
	return &in_flight[index % (MAX_SHARDS * COUNTS_IN_LINE)];
}

static __always_inline void add_to_in_flight(u32 admission)
{
	if (is_in_burst(admission))
		__sync_fetch_and_add(in_flight_count(this_shard(), admission), 1);
}

/* Decrements `in_flight`, and wakes user space when the last request of a closed part of a burst ends. */
__noinline int remove_from_in_flight(u32 admission)
{
	u32 left = 0;

	if (!is_in_burst(admission))
		return 0;
	__sync_fetch_and_add(in_flight_count(this_shard(), admission), -1);
	if (READ_ONCE(admitting) == admission)
		return 0;
	for (u32 shard = 0; shard < MAX_SHARDS && shard < shard_count; shard++)
		left += READ_ONCE(*in_flight_count(shard, admission));
	if (!left)
		wake_user_space();
	return 0;
}

/* The CPU time without the probes' cost, or 0 if it is incomplete. */
static __always_inline u64 net_cpu_ns(struct cost *cost)
{
	return !(cost->unknown & 1) && cost->value[0] > cost->probe_ns ? cost->value[0] - cost->probe_ns : 0;
}

/* Adds the request to its worker's totals. Only one thread writes an entry, so it needs no atomics. */
__noinline int add_to_worker(struct thread *t)
{
	struct worker_key key = { .domain = cpu_domains[bpf_get_smp_processor_id() % MAX_CPUS] };
	struct worker *worker, empty = {};

	if (!t)
		return 0;
	key.tid = t->tid;
	worker = bpf_map_lookup_elem(&cl_workers, &key);
	if (!worker) {
		empty.pid = t->pid;
		bpf_map_update_elem(&cl_workers, &key, &empty, BPF_NOEXIST);
		worker = bpf_map_lookup_elem(&cl_workers, &key);
	}
	if (!worker) {
		tally(TALLY_WORKER_TABLE_FULL, 1);
		return 0;
	}
	worker->requests++;
	worker->cpu_ns += net_cpu_ns(&t->request.cost);
	worker->running_ns += t->waits.running_ns;
	worker->runnable_ns += t->waits.runnable_ns;
	t->waits.running_ns = t->waits.runnable_ns = 0;
	return 0;
}

/*
 * Sends a request that is among its route's slowest. The request must be 3% slower than the one that it
 * displaces, which bounds the number of records.
 */
__noinline int send_if_slow(struct thread *t, u64 wall_ns)
{
	struct slow_record *record;
	u64 *kept, *fastest, route, line;

	if (!t)
		return 0;
	route = t->request.route;
	line = route * MAX_SHARDS + this_shard();
	barrier_var(line);
	if (line >= MAX_ROUTES * MAX_SHARDS)
		return 0;
	fastest = kept = &slowest[line * TIMES_IN_LINE];
	for (u32 i = 1; i < SLOWEST_KEPT; i++)
		if (kept[i] < *fastest)
			fastest = &kept[i];
	if (wall_ns <= *fastest + *fastest / 32)
		return 0;
	*fastest = wall_ns;
	record = &t->slow;
	record->kind = RECORD_SLOW;
	record->route = route;
	record->pid = t->pid;
	record->tid = t->tid;
	record->status = t->request.status;
	record->probe_ns = t->request.cost.probe_ns;
	record->unknown = t->request.cost.unknown;
	record->start_ns = t->request.start_ns;
	record->wall_ns = wall_ns;
	record->waiting_ns = t->request.waiting_ns;
	__builtin_memcpy(record->values, t->request.cost.value, sizeof(record->values));
	emit_or_tally(record, sizeof(*record), false);
	return 0;
}

/* Sends a request to the cache experiment, unless its CPU time (bit 0 of `unknown`) is incomplete. */
__noinline int send_request(struct thread *t)
{
	struct request_record record = { .kind = RECORD_REQUEST, .fills = -1 };
	u32 meter = READ_ONCE(fill_meter) % MAX_METERS;

	if (!t || t->request.cost.unknown & 1)
		return 0;
	record.route = t->request.route;
	record.cpu = bpf_get_smp_processor_id();
	record.tid = t->tid;
	record.probe_ns = t->request.cost.probe_ns;
	record.start_ns = t->request.start_ns;
	record.end_ns = t->closing_ns;
	record.cpu_ns = t->request.cost.value[0];
	record.waiting_ns = t->request.waiting_ns;
	record.age_weighted_cpu = t->request.age_weighted_cpu;
	if (meter && !(t->request.cost.unknown >> meter & 1))
		record.fills = t->request.cost.value[meter];
	emit_or_tally(&record, sizeof(record), false);
	return 0;
}

/* Commits the request that ended on this thread, if there is one that is not yet committed. */
__noinline int commit(struct thread *t)
{
	u64 wall_ns, off_cpu_ns;

	if (!t || !t->closing_key)
		return 0;
	t->closing_key = 0;
	wall_ns = t->closing_ns - t->request.start_ns;
	/* Work just before the start and after the end is charged too, so CPU time can exceed wall time. */
	off_cpu_ns = wall_ns > t->request.cost.value[0] ? wall_ns - t->request.cost.value[0] : 0;
	if (t->request.waiting_ns > off_cpu_ns)
		t->request.waiting_ns = off_cpu_ns;
	if (t->request.candidate)
		t->request.route = route_of_candidate(t->request.candidate, net_cpu_ns(&t->request.cost));
	if (READ_ONCE(by_status))
		t->request.route = route_with_status(t->request.route, t->request.status);
	histograms_add(&t->request, wall_ns);
	add_to_worker(t);
	send_if_slow(t, wall_ns);
	remove_from_in_flight(t->request.admission);
	if (READ_ONCE(experiment_pid) == t->pid)
		send_request(t);
	return 0;
}
