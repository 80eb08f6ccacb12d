/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Opens and charges the accounts of requests in flight.
 *
 * A thread's running time is cut into spans, and each span is charged to exactly one request or to none. A
 * request is found by a key that the proxy keeps for the request's whole life (a connection, a task), so its
 * account follows it from thread to thread. Under an overhead budget, requests are measured only for short
 * periods, called bursts.
 */
#pragma once

#include "commit.h"

/* A flag for each route whose requests would outlast this burst, and so are counted but not measured. */
u32 untimed_routes[MAX_ROUTES];

/* The requests in flight. User space sets the size. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct request_key);
	__type(value, struct request);
} cl_requests SEC(".maps");

static __always_inline void add_cost(struct cost *to, struct cost *more)
{
	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++)
		to->value[i] += more->value[i];
	to->unknown |= more->unknown;
	to->probe_ns += more->probe_ns;
}

static __always_inline struct request *find_request(struct thread *t, u64 id)
{
	struct request_key key = { .id = id, .pid = t->pid };

	return id ? bpf_map_lookup_elem(&cl_requests, &key) : NULL;
}

/*
 * Charges the span that just ended to `request`, if there is one, and begins the next span. If a stack was
 * sampled in the span, tells user space the span's route.
 */
__noinline int charge_span(struct thread *t, struct request *request)
{
	struct span_record record = { .kind = RECORD_SPAN, .route = -1 };

	if (!t)
		return 0;
	if (request) {
		u64 middle_ns = t->waits.span_end_ns - t->span_cost.value[0] / 2;

		add_cost(&request->cost, &t->span_cost);
		if (middle_ns > request->start_ns)
			request->age_weighted_cpu += t->span_cost.value[0] * ((middle_ns - request->start_ns) >> 10);
		request->waiting_ns += waited_ns(&t->waits, request->last_ns);
		request->last_ns = t->waits.span_end_ns;
		record.route = request->route;
	}
	record.tid = t->tid;
	record.span = t->span;
	t->span = record.span + 1 ?: 1;
	barrier();
	if (READ_ONCE(t->sampled_span) == record.span)
		emit_or_tally(&record, sizeof(record), false);
	return 0;
}

/* Counts a request and returns true, if this burst does not measure the request's route. */
__noinline int count_if_untimed(u32 route)
{
	u32 row = row_of(route);
	struct route_sums *sums;
	u64 index = route;

	barrier_var(index);
	if (index >= MAX_ROUTES || !untimed_routes[index])
		return false;
	sums = bpf_map_lookup_elem(&cl_sums, &row);
	if (sums)
		sum_add(&sums->untimed, 1);
	return true;
}

/* Makes `t->request` the account of a new request, which the caller has counted as in flight. */
static __always_inline void open_account(struct thread *t, u32 route, u32 admission, u64 arrival_ns, u64 start_ns)
{
	__builtin_memset(&t->request, 0, sizeof(t->request));
	t->request.arrival_ns = arrival_ns < start_ns ? arrival_ns : start_ns;
	t->request.start_ns = t->request.last_ns = start_ns;
	t->request.route = route;
	t->request.admission = admission;
}

/*
 * Copies `t->request` into the table. It is inlined because Linux 6.1 refuses a map value that comes from a
 * global function's argument.
 */
static __always_inline void store_account(struct thread *t, u64 id)
{
	struct request_key key = { .id = id, .pid = t->pid };

	if (bpf_map_update_elem(&cl_requests, &key, &t->request, BPF_ANY)) {
		tally(TALLY_REQUEST_TABLE_FULL, 1);
		remove_from_in_flight(t->request.admission);
	}
}

static __always_inline void delete_account(struct thread *t, u64 id)
{
	struct request_key key = { .id = id, .pid = t->pid };

	bpf_map_delete_elem(&cl_requests, &key);
}
