/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Per-route histograms. The buckets are those of `src/model/histogram.rs`. */
#pragma once

#include "meters.h"
#include "routes.h"

/* Neighbouring CPUs share a copy, which bounds both the memory and the contention. */
const volatile u32 shard_count = 1;
/* The half that the probes write. User space empties the other. */
u32 live_half;

/* Indexed by half, shard, route and column. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct histogram);
} cl_histograms SEC(".maps");

static __always_inline u64 bucket_of(u64 value)
{
	u64 rest = value, log = 0;

	if (value < 64)
		return value;
#pragma unroll
	for (u32 bits = 32; bits; bits /= 2) {
		u64 step = rest >> bits ? bits : 0;

		rest >>= step;
		log += step;
	}
	return 64 + (log - 6) * 32 + (value >> (log - 5) & 31);
}

/* A global function, so that it is verified once. */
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

static __always_inline u32 first_column(u32 route)
{
	u32 shard = bpf_get_smp_processor_id() * shard_count / cpu_count;
	u32 row = (READ_ONCE(live_half) * shard_count + shard) * route_cap + route;

	return row * (COLUMN_METERS + meter_count);
}

static __always_inline void histograms_add(u32 route, u64 wall_ns, u64 waiting_ns, struct cost *cost)
{
	u32 first = first_column(route);

	histogram_add(first + COLUMN_WALL, wall_ns);
	sum_add(first + COLUMN_PROBE_NS, cost->probe_ns);
	sum_add(first + COLUMN_WAITING_NS, waiting_ns);
	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++)
		if (!(READ_ONCE(cost->unknown) >> i & 1))
			histogram_add(first + COLUMN_METERS + i, cost->value[i]);
}
