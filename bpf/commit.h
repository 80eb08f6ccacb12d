/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Counts a request that has ended: by route, by worker, among the slowest, and for an experiment. */
#pragma once

#include "histograms.h"
#include "threads.h"

u32 admitting; /* enum admission */
u32 in_flight[ADMIT_ALWAYS];
/* The meter that counts lines fetched from beyond L3, or 0. */
u32 fill_meter;
/* The longest times of each route in this window. User space empties it. */
u64 slowest[MAX_ROUTES * SLOWEST_KEPT];
u32 cpu_domains[MAX_CPUS];

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct worker_key);
	__type(value, struct worker);
} cl_workers SEC(".maps");

/* Counts a request out of flight, and wakes user space when a burst has nothing more to wait for. */
static __always_inline void release(u32 admission)
{
	u32 kind = RECORD_DRAINED;

	if (admission >= ADMIT_ALWAYS)
		return;
	if (__sync_fetch_and_add(admission == ADMIT_EARLY ? &in_flight[ADMIT_EARLY] : &in_flight[ADMIT_LATE], -1) == 1 &&
	    READ_ONCE(admitting) != admission)
		emit(&kind, sizeof(kind), true);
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
	if (!(t->request.cost.unknown & 1) && t->request.cost.value[0] > t->request.cost.probe_ns)
		worker->cpu_ns += t->request.cost.value[0] - t->request.cost.probe_ns;
	worker->running_ns += t->waits.running_ns;
	worker->runnable_ns += t->waits.runnable_ns;
	t->waits.running_ns = t->waits.runnable_ns = 0;
	return 0;
}

/* Sends a request that is among its route's slowest. It must be 3% slower than the one that it displaces, which bounds the records. */
__noinline int send_if_slow(struct thread *t, u64 wall_ns)
{
	struct slow_record *record;
	u64 *kept, *least, route;

	if (!t)
		return 0;
	route = t->request.route;
	barrier_var(route);
	if (route >= MAX_ROUTES)
		return 0;
	least = kept = &slowest[route * SLOWEST_KEPT];
	for (u32 i = 1; i < SLOWEST_KEPT; i++)
		if (kept[i] < *least)
			least = &kept[i];
	if (wall_ns <= *least + *least / 32)
		return 0;
	*least = wall_ns;
	record = bpf_ringbuf_reserve(&cl_ring, sizeof(*record), 0);
	if (!record) {
		tally(TALLY_RING_FULL, 1);
		return 0;
	}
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
	bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	return 0;
}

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
	record.moment = t->request.moment;
	if (meter && !(t->request.cost.unknown >> meter & 1))
		record.fills = t->request.cost.value[meter];
	emit_or_tally(&record, sizeof(record), false);
	return 0;
}

/* Counts the request that ended on this thread, if one is waiting. */
__noinline int commit(struct thread *t)
{
	u64 wall_ns, off_cpu_ns;

	if (!t || !t->closing_key)
		return 0;
	t->closing_key = 0;
	wall_ns = t->closing_ns - t->request.start_ns;
	/* The first and last spans reach outside the request's own start and end. */
	off_cpu_ns = wall_ns > t->request.cost.value[0] ? wall_ns - t->request.cost.value[0] : 0;
	if (t->request.waiting_ns > off_cpu_ns)
		t->request.waiting_ns = off_cpu_ns;
	if (READ_ONCE(by_status))
		t->request.route = route_with_status(&t->scratch, t->request.route, t->request.status);
	histograms_add(t->request.route, wall_ns, t->request.waiting_ns, &t->request.cost);
	add_to_worker(t);
	send_if_slow(t, wall_ns);
	release(t->request.admission);
	if (READ_ONCE(watched_pid) == t->pid)
		send_request(t);
	return 0;
}
