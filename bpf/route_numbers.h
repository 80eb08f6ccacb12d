/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Gives each route, or class of requests, a small number, which selects its histograms.
 *
 * Most numbers go to the first names that are seen. A later name is a candidate: its requests count under ROUTE_OTHER
 * until it has recurred often or cost much. User space takes numbers back from cheap routes when dear ones are waiting.
 */
#pragma once

#include "patterns.h"

#define ROUTE_OTHER 0 /* the catch-all route, for a path that is unreadable or finds the table full */

/* The last quarter of the numbers are kept for candidates, so that a scanner's paths can't take them all. */
#define RESERVED_FRACTION 4
/*
 * A candidate needs this many requests, or the cost of this many of the usual ones. The count is a judgement: a busy
 * route reaches it at once, and a scan seldom does.
 */
#define REQUESTS_TO_EARN_A_NUMBER 8

const volatile u32 route_cap = 1; /* the most routes that can be numbered */
u32 routes_used; /* the numbers that have ever been given out */
u32 by_status; /* whether --by-status divides each route by class of HTTP status */

/* The candidates, by hash. User space makes their costs fade, along with the two totals over them. */
struct candidate candidates[CANDIDATE_SLOTS];
u64 unnumbered_requests;
u64 unnumbered_cpu_ns;
/* What a candidate must have cost to get a number that was taken back. */
u64 bar_ns;

/* The number of each route, by its name. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct route_name);
	__type(value, u32);
} cl_routes SEC(".maps");

/* The numbers that user space has taken back. */
struct {
	__uint(type, BPF_MAP_TYPE_QUEUE);
	__uint(max_entries, MAX_ROUTES);
	__type(value, u32);
} cl_free_routes SEC(".maps");

static __always_inline u32 reserved_numbers(void)
{
	return (route_cap - 1) / RESERVED_FRACTION;
}

/* Gives a name the next number that is free, and returns it, or ROUTE_OTHER if there is none. */
static __always_inline u32 assign_number(struct route_name *name, bool may_reuse)
{
	u32 number = READ_ONCE(routes_used) < route_cap ? __sync_fetch_and_add(&routes_used, 1) : route_cap, *known;

	if (number < route_cap || (may_reuse && !bpf_map_pop_elem(&cl_free_routes, &number)))
		bpf_map_update_elem(&cl_routes, name, &number, BPF_NOEXIST);
	/* Another CPU may have added the same name first. */
	known = bpf_map_lookup_elem(&cl_routes, name);
	return known ? *known : ROUTE_OTHER;
}

/* Returns the number of the route that `s->name` names. If it gets none, its hash is left in `s->unnumbered`. */
static __always_inline u32 number_of_route(struct route_scratch *s)
{
	/* Linux 6.1 refuses a map key that comes from a global function's argument, hence the copy. */
	struct route_name name = s->name;
	u32 *known = bpf_map_lookup_elem(&cl_routes, &name), number = ROUTE_OTHER;

	if (known)
		return *known;
	if (READ_ONCE(routes_used) < route_cap - reserved_numbers())
		number = assign_number(&name, false);
	if (number == ROUTE_OTHER)
		s->unnumbered = hash_words((u64 *)&name, sizeof(name) / 8) | 1 << 31;
	return number;
}

/* The cost of enough of the usual requests to earn a number. */
static __always_inline u64 earning_cost_ns(void)
{
	return REQUESTS_TO_EARN_A_NUMBER * unnumbered_cpu_ns / (unnumbered_requests ?: 1);
}

/* Recurring earns one of the first half of the reserved numbers. The rest are for names that cost a route's share. */
static __always_inline bool has_room_for_recurring(void)
{
	return READ_ONCE(routes_used) < route_cap - reserved_numbers() / 2;
}

/*
 * Makes a candidate of the name that was just refused a number, and returns its hash. It displaces only a name that
 * has not recurred. If that one was dear, as an interrupt can make any request look, the new name must itself recur.
 */
__noinline int enter_candidate(struct route_scratch *s)
{
	struct candidate *slot;
	bool recurs;
	u32 hash;

	if (!s || !s->unnumbered)
		return 0;
	hash = s->unnumbered;
	s->unnumbered = 0;
	slot = &candidates[hash % CANDIDATE_SLOTS];
	if (slot->hash == hash)
		return hash;
	recurs = slot->rival_hash == hash && has_room_for_recurring();
	slot->rival_hash = hash;
	if (slot->requests <= 1 && (recurs || slot->cpu_ns <= earning_cost_ns())) {
		slot->hash = slot->rival_hash = slot->cpu_ns = 0;
		slot->requests = recurs;
		slot->name = s->name;
		slot->hash = hash;
	}
	return hash;
}

static __always_inline bool has_earned_number(struct candidate *slot)
{
	if (slot->requests >= REQUESTS_TO_EARN_A_NUMBER && has_room_for_recurring())
		return true;
	return slot->requests > 1 && slot->cpu_ns >= earning_cost_ns() && slot->cpu_ns * route_cap >= unnumbered_cpu_ns &&
	       slot->cpu_ns >= bar_ns;
}

/*
 * Adds a request that has ended to the candidate with this hash, and returns the route that it counts under. If another
 * name has the slot, the cost is taken from that one, as in Misra and Gries's search for frequent items.
 */
__noinline int route_of_candidate(u32 hash, u64 cpu_ns)
{
	struct candidate *slot = &candidates[hash % CANDIDATE_SLOTS];
	u32 route = ROUTE_OTHER;

	unnumbered_requests++;
	unnumbered_cpu_ns += cpu_ns;
	if (slot->hash == hash) {
		struct route_name name = slot->name;
		u32 *known = bpf_map_lookup_elem(&cl_routes, &name);

		slot->requests++;
		slot->cpu_ns += cpu_ns;
		route = known ? *known : has_earned_number(slot) ? assign_number(&name, true) : ROUTE_OTHER;
		if (route != ROUTE_OTHER)
			slot->requests = slot->cpu_ns = 0;
	} else if (slot->cpu_ns > cpu_ns) {
		slot->cpu_ns -= cpu_ns;
	} else {
		slot->requests = slot->cpu_ns = 0;
	}
	if (route == ROUTE_OTHER)
		tally(TALLY_ROUTE_TABLE_FULL, 1);
	return route;
}

/* Returns the division of `route` for this class of status (2xx, 5xx), or `route` if there is no status. */
__noinline int route_with_status(u32 route, u32 status)
{
	struct route_name name = { .parent = route, .status_class = status / 100 };
	u32 *known;

	if (route == ROUTE_OTHER || status < 100 || status > 599)
		return route;
	known = bpf_map_lookup_elem(&cl_routes, &name);
	route = known ? *known : assign_number(&name, true);
	if (route == ROUTE_OTHER)
		tally(TALLY_ROUTE_TABLE_FULL, 1);
	return route;
}
