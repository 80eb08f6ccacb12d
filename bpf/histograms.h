/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Adds each finished request's costs to the histograms of its route (its class of requests), in a map that
 * user space has mapped. A route has a column, or histogram, for wall time and for each meter (CPU time or a
 * perf counter). The buckets must match those of `src/model/histogram.rs`.
 */
#pragma once

#include "meters.h"
#include "routes.h"

/*
 * The number of copies of the histograms. Neighbouring CPUs share a copy, or shard, which bounds both the
 * memory and the contention.
 */
const volatile u32 shard_count = 1;
/* The map is double-buffered. The probes write this half, 0 or 1, while user space empties the other. */
u32 live_half;

/* The histograms, indexed by half, shard, route and column. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct histogram);
} cl_histograms SEC(".maps");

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

static __always_inline void sum_add(u32 index, u64 value)
{
	struct histogram *histogram = bpf_map_lookup_elem(&cl_histograms, &index);

	if (histogram && value)
		__sync_fetch_and_add(&histogram->sum, value);
}

/* The index of a route's first histogram, in the live half and in this CPU's shard. */
static __always_inline u32 first_column(u32 route)
{
	u32 shard = bpf_get_smp_processor_id() * shard_count / cpu_count;
	u32 row = (READ_ONCE(live_half) * shard_count + shard) * route_cap + route;

	return row * (COLUMN_METERS + meter_count);
}

/* NGINX logs 499 where the client left, and 444 where it closed the connection itself. It sends neither. */
static __always_inline u32 status_class(u32 status)
{
	return status == 499 || status == 444 ? 0 : status / 100;
}

static __always_inline void histograms_add(u32 route, u32 status, u64 wall_ns, u64 waiting_ns,
					   struct cost *cost)
{
	u32 first = first_column(route);

	histogram_add(first + COLUMN_WALL, wall_ns);
	if (status)
		histogram_add(first + COLUMN_STATUS, status_class(status));
	sum_add(first + COLUMN_PROBE_NS, cost->probe_ns);
	sum_add(first + COLUMN_WAITING_NS, waiting_ns);
	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++)
		if (!(READ_ONCE(cost->unknown) >> i & 1))
			histogram_add(first + COLUMN_METERS + i, cost->value[i]);
}
