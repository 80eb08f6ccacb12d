/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Opens and charges the accounts of requests in flight.
 *
 * A thread's running time is cut into spans, and each span is charged to exactly one request or to none. A
 * request is found by a key that the proxy keeps for the request's whole life (a connection, a task), so its
 * account follows it from thread to thread. Under an overhead budget, requests are measured only for short
 * periods, called bursts, and a request's admission says in which part of one it began.
 *
 * Some accounts are no request: an errand is work for another request, its owner, and a marker only labels a key.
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

/* Begins the next span. If a stack was sampled in the last, tells user space that span's route, which may be -1. */
static __always_inline void begin_span(struct thread *t, s32 route)
{
	struct span_record record = { .kind = RECORD_SPAN, .tid = t->tid, .span = t->span, .route = route };

	t->span = record.span + 1 ?: 1;
	barrier();
	if (READ_ONCE(t->sampled_span) == record.span)
		emit_or_tally(&record, sizeof(record), false);
}

/* Charges the span that just ended to `request`, if there is one, and begins the next span. */
__noinline int charge_span(struct thread *t, struct request *request)
{
	if (!t)
		return 0;
	if (request) {
		u64 middle_ns = t->waits.span_end_ns - t->span_cost.value[0] / 2;

		add_cost(&request->cost, &t->span_cost);
		/* The age is in units of 1024 ns, so that the product does not overflow. */
		if (middle_ns > request->start_ns)
			request->age_weighted_cpu += t->span_cost.value[0] * ((middle_ns - request->start_ns) >> 10);
		request->waiting_ns += waited_ns(&t->waits, request->last_ns);
		request->last_ns = t->waits.span_end_ns;
	}
	begin_span(t, request ? request->route : -1);
	return 0;
}

/* The request that the account with this key works for. The result's key is 0 if there is none. */
static __always_inline struct owner owner_of(struct request *account, u64 key)
{
	if (!account)
		return (struct owner){};
	if (account->kind >= ACCOUNT_ERRAND)
		return account->owner;
	return (struct owner){ .key = key, .start_ns = account->start_ns, .route = account->route };
}

/* The owner's account, or NULL if that request has ended. */
static __always_inline struct request *open_account_of(struct thread *t, struct owner *owner)
{
	struct request *request = find_request(t, owner->key);

	return request && request->start_ns == owner->start_ns ? request : NULL;
}

/* Charges the span that just ended to a request that is running elsewhere, or that has ended, and begins the next span. */
__noinline int charge_owner(struct thread *t, struct owner *owner)
{
	struct request *request;

	if (!t || !owner)
		return 0;
	request = open_account_of(t, owner);
	if (request)
		add_cost(&request->cost, &t->span_cost);
	else if (owner->key)
		add_late_cost(owner->route, &t->span_cost);
	begin_span(t, owner->key ? owner->route : -1);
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

/*
 * Gives a request the route that the thread has just read. A name that the table of routes had no room for becomes a
 * candidate, which may later take the place of a cheaper route.
 */
static __always_inline void set_route(struct thread *t, struct request *request, u32 route)
{
	request->route = route;
	request->candidate = route == ROUTE_OTHER ? enter_candidate(&t->scratch) : 0;
}

/* Makes `t->request` the account of a new request, which the caller has counted as in flight. */
static __always_inline void open_account(struct thread *t, u32 route, u32 admission, u64 arrival_ns, u64 start_ns)
{
	__builtin_memset(&t->request, 0, sizeof(t->request));
	t->request.arrival_ns = arrival_ns < start_ns ? arrival_ns : start_ns;
	t->request.start_ns = t->request.last_ns = start_ns;
	t->request.admission = admission;
	set_route(t, &t->request, route);
}

/* Makes `t->request` an account that is no request. */
static __always_inline void open_marker(struct thread *t, u32 kind)
{
	commit(t);
	__builtin_memset(&t->request, 0, sizeof(t->request));
	t->request.kind = kind;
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

/* Returns false if the account was not there, as when another thread has just ended it. */
static __always_inline bool delete_account(struct thread *t, u64 id)
{
	struct request_key key = { .id = id, .pid = t->pid };

	return !bpf_map_delete_elem(&cl_requests, &key);
}
