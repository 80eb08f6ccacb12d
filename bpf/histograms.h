/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Adds each finished request's costs to the histograms of its route (its class of requests), in a map that
 * user space has mapped. A route has a column, or histogram, for wall time and for each meter (CPU time or a
 * perf counter). The buckets must match those of `src/model/histogram.rs`.
 */
#pragma once

#include "threads.h"

/* The maps are double-buffered. The probes write this half, 0 or 1, while user space empties the other. */
u32 live_half;

/* The histograms, indexed by half, shard, route and column. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct histogram);
} cl_histograms SEC(".maps");

/* The sums, indexed by half, shard and route. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct route_sums);
} cl_sums SEC(".maps");

/* The buckets are log-linear: exact below 64, and then 32 to each power of two. */
static __always_inline u64 bucket_of(u64 value)
{
	u64 rest = value, exponent = 0;

	if (value < 64)
		return value;
#pragma unroll
	for (u32 bits = 32; bits; bits /= 2) {
		u64 step = rest >> bits ? bits : 0;

		rest >>= step;
		exponent += step;
	}
	return 64 + (exponent - 6) * 32 + (value >> (exponent - 5) & 31);
}

/* Counts a value in one histogram. The function is global so that the verifier checks it only once. */
__noinline int histogram_add(u32 index, u64 value)
{
	struct histogram *histogram = bpf_map_lookup_elem(&cl_histograms, &index);
	u64 bucket = bucket_of(value);

	if (!histogram)
		return 0;
	barrier_var(bucket);
	if (bucket >= BUCKETS)
		bucket = BUCKETS - 1;
	__sync_fetch_and_add(&histogram->buckets[bucket], 1);
	__sync_fetch_and_add(&histogram->sum, value);
	return 0;
}

static __always_inline void sum_add(u64 *sum, u64 value)
{
	if (value)
		__sync_fetch_and_add(sum, value);
}

/* The index of a route's row, in the live half and in this CPU's shard. */
static __always_inline u32 row_of(u32 route)
{
	return (READ_ONCE(live_half) * shard_count + this_shard()) * route_cap + route;
}

/* NGINX logs 499 where the client left, and 444 where it closed the connection itself. It sends neither. */
static __always_inline u32 status_class(u32 status)
{
	return status == 499 || status == 444 ? 0 : status / 100;
}

static __always_inline void histograms_add(struct request *request, u64 wall_ns)
{
	u32 row = row_of(request->route), first = row * (COLUMN_METERS + meter_count);
	struct route_sums *sums = bpf_map_lookup_elem(&cl_sums, &row);
	u64 class = status_class(request->status);

	if (!sums)
		return;
	histogram_add(first + COLUMN_WALL, wall_ns);
	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++)
		if (!(READ_ONCE(request->cost.unknown) >> i & 1))
			histogram_add(first + COLUMN_METERS + i, request->cost.value[i]);
	if (request->arrival_ns) {
		histogram_add(first + COLUMN_CLIENT, request->start_ns - request->arrival_ns + wall_ns);
		sum_add(&sums->queue_ns, request->start_ns - request->arrival_ns);
	}
	barrier_var(class);
	if (class >= STATUS_CLASSES)
		class = STATUS_CLASSES - 1;
	sum_add(&sums->statuses[class], request->status != 0);
	sum_add(&sums->probe_ns, request->cost.probe_ns);
	sum_add(&sums->waiting_ns, request->waiting_ns);
	for (u32 i = 0; i < BLOCKERS; i++)
		sum_add(&sums->blocked_ns[i], request->blocked_ns[i]);
}

/* Adds cost that comes after its request has ended. It shows in the route's means, and not in its percentiles. */
__noinline int add_late_cost(u32 route, struct cost *cost)
{
	u32 row = row_of(route), first = row * (COLUMN_METERS + meter_count) + COLUMN_METERS;
	struct route_sums *sums = bpf_map_lookup_elem(&cl_sums, &row);

	if (!sums || !cost)
		return 0;
	sum_add(&sums->probe_ns, cost->probe_ns);
	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++) {
		u32 index = first + i;
		struct histogram *histogram = bpf_map_lookup_elem(&cl_histograms, &index);

		if (histogram && !(READ_ONCE(cost->unknown) >> i & 1))
			sum_add(&histogram->sum, cost->value[i]);
	}
	return 0;
}
