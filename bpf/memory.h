/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Copies the data address, data source, latency and AMD IBS registers out of a perf sample. `src/decode`
 * interprets them.
 */
#pragma once

#include "common.h"

#define IBS_DATA3 36 /* the byte offset of the IBS_OP_DATA3 register in an IBS raw record */
#define IBS_LOAD_MISSED_L1 0x81 /* the bits IbsLdOp (0) and IbsDcMiss (7) of that register */

/*
 * Fills in `out`. Returns false for an IBS sample of anything but a load that missed L1. Nearly all IBS
 * samples are of other operations, and dropping them here saves walking their stacks.
 */
static __always_inline bool read_memory_fields(struct bpf_perf_event_data *ctx, struct memory_fields *out)
{
	struct perf_sample_data *data = BPF_CORE_READ((struct bpf_perf_event_data_kern *)ctx, data);
	/* Before Linux 6.3 a field whose flag is clear holds whatever was on the stack. */
	u64 flags = bpf_core_field_exists(data->sample_flags) ? BPF_CORE_READ(data, sample_flags) : 0;
	struct perf_raw_record *raw = flags & PERF_SAMPLE_RAW ? BPF_CORE_READ(data, raw) : NULL;
	u64 size;

	out->address = flags & PERF_SAMPLE_ADDR ? BPF_CORE_READ(data, addr) : 0;
	out->data_source = flags & PERF_SAMPLE_DATA_SRC ? BPF_CORE_READ(data, data_src.val) : 0;
	/* The low half is the load's latency, and drivers leave some of the rest unwritten. */
	out->weight = flags & PERF_SAMPLE_WEIGHT_TYPE ? BPF_CORE_READ(data, weight.full) : 0;
	out->ibs_bytes = 0;
	if (!raw)
		return true;
	/* Only IBS events are opened with a raw record. */
	size = BPF_CORE_READ(raw, frag.size);
	barrier_var(size);
	if (size > sizeof(out->ibs))
		size = sizeof(out->ibs);
	if (size <= IBS_DATA3 || bpf_probe_read_kernel(out->ibs, size, BPF_CORE_READ(raw, frag.data)))
		return false;
	out->ibs_bytes = size;
	return (out->ibs[IBS_DATA3] & IBS_LOAD_MISSED_L1) == IBS_LOAD_MISSED_L1;
}
