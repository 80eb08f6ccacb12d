/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds how much of the target's memory is back in cache after an eviction, by timing reads of a few of its lines. */
#pragma once

#include "common.h"

#define UNREADABLE_NS 1000000
#define HALF_PAGE 2048

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct survey);
} cl_survey SEC(".maps");

/* The byte that is read is thrown away. */
__noinline int time_line(u64 address)
{
	u64 before, between;
	u8 byte;

	/* Loads the page's translation, from too far away for a prefetcher to bring the line too. */
	if (bpf_probe_read_user(&byte, 1, (void *)(address ^ HALF_PAGE)))
		return UNREADABLE_NS;
	before = bpf_ktime_get_ns();
	bpf_probe_read_user(&byte, 1, (void *)address);
	between = bpf_ktime_get_ns();
	bpf_probe_read_user(&byte, 1, (void *)address);
	return (between - before) - (bpf_ktime_get_ns() - between);
}

__noinline int survey_batch(u32 index)
{
	u32 zero = 0;
	struct survey *survey = bpf_map_lookup_elem(&cl_survey, &zero);
	struct survey_batch *batch;

	if (!survey || index >= SURVEY_BATCHES)
		return 0;
	batch = &survey->batches[index];
	batch->time_ns = bpf_ktime_get_ns();
	for (u32 i = 0; i < SURVEY_LINES && batch->addresses[i]; i++)
		batch->wait_ns[i] = time_line(batch->addresses[i]);
	return 0;
}

/* Called as each request ends, on the target's own thread. */
__noinline int survey_request_ended(void)
{
	u32 zero = 0, cpu = bpf_get_smp_processor_id() % MAX_CPUS;
	struct survey *survey = bpf_map_lookup_elem(&cl_survey, &zero);
	u64 seen, due = 1;

	if (!survey || !(survey->cpus[cpu / 8] >> cpu % 8 & 1))
		return 0;
	seen = __sync_fetch_and_add(&survey->requests, 1) + 1;
	for (u32 i = 0; i < SURVEY_BATCHES; i++, due *= 3)
		if (seen == due)
			return survey_batch(i);
	return 0;
}
