/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Turns the clock and the per-CPU perf counters into meters, which advance only while one thread runs. Meter
 * 0 is CPU time. A span is the thread's time between two probe hits.
 *
 * A uprobe program can be pre-empted, and then the sched_switch program runs in the middle of it. So the two
 * never write the same reading: the sched_switch program keeps `off_cpu`, the probes keep `last`, and a probe
 * that sees `switches` change while it reads starts again.
 */
#pragma once

#include "common.h"

const volatile u32 meter_count = 1;
const volatile u32 cpu_count = 1;
/* Some kernels refuse bpf_perf_event_read_value. The older helper gives no running time. */
const volatile bool reads_running_time = true;
/* A bit for each meter whose counter group takes turns on the PMU with other groups. */
const volatile u32 rotating_meters;

/* A bit for each meter that is counting now. User space sets it. */
u32 active_meters;
u32 rotation; /* a generation number, which changes whenever `active_meters` does */

/* Meter m of CPU c is at (m - 1) * cpu_count + c. */
struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u32);
} cl_counters SEC(".maps");

struct reading {
	u64 value;
	u64 stopped_ns; /* time for which the counter was enabled but not on the PMU */
};

/* What a span or a request used, by meter. */
struct cost {
	u64 value[MAX_METERS];
	u32 unknown; /* a bit for each meter whose value is incomplete */
	u32 probe_ns; /* the part of the CPU time that the probes took */
};

/* The meters of one thread. */
struct meters {
	struct reading off_cpu[MAX_METERS]; /* what accrued while other tasks ran */
	struct reading last[MAX_METERS]; /* the thread's own totals at the previous probe hit */
	struct reading now[MAX_METERS]; /* the thread's own totals at this probe hit */
	u32 switches; /* the count of switches in and out, which is odd while the thread is off its CPU */
	u32 switches_at_last; /* `switches` at the previous probe hit */
	u32 failed_at_switch; /* a bit for each meter that was unreadable at a switch in this span */
	u32 failed_at_last; /* a bit for each meter that was unreadable at the previous probe hit */
	u32 rotation; /* the global `rotation` at the previous probe hit */
};

static __always_inline bool read_meter(u32 meter, u64 time_ns, struct reading *out)
{
	u64 index = (meter - 1) * cpu_count + bpf_get_smp_processor_id();
	struct bpf_perf_event_value value;

	out->stopped_ns = 0;
	if (meter == 0) {
		out->value = time_ns;
		return true;
	}
	if (!reads_running_time) {
		out->value = bpf_perf_event_read(&cl_counters, index);
		return out->value < (u64)-4095; /* The top 4095 values are negative error codes. */
	}
	if (bpf_perf_event_read_value(&cl_counters, index, &value, sizeof(value)))
		return false;
	out->value = value.counter;
	out->stopped_ns = value.enabled - value.running;
	return true;
}

/*
 * Accounts for a context switch. Leaving subtracts this CPU's readings from `off_cpu`, and arriving adds the
 * next CPU's. A thread's total is a reading less `off_cpu`, and a span is the difference of two totals, in
 * which each reading is paired with another from the same CPU.
 */
static __always_inline void meters_switch(struct meters *m, u64 time_ns, bool arriving)
{
	u32 active = READ_ONCE(active_meters), failed = 0;
	u64 sign = arriving ? 1 : -1;

	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++) {
		struct reading reading = {};
		u32 ok = active >> i & 1 && read_meter(i, time_ns, &reading);

		failed |= (ok ^ 1) << i;
		m->off_cpu[i].value += sign * reading.value;
		m->off_cpu[i].stopped_ns += sign * reading.stopped_ns;
		/* Failures accumulate in memory, so that the verifier need not follow each combination. */
		m->failed_at_switch |= failed;
		failed = 0;
	}
	if ((m->switches & 1) != arriving) {
		/* The tracepoint did not report the switch before this one, so a reading has no partner. */
		m->failed_at_switch = ~0;
		m->switches++;
	}
	m->switches++;
}

/*
 * Reads every active meter into `now`, and marks the others as unknown in `span`. Returns false if the thread
 * was pre-empted meanwhile.
 */
static __always_inline bool meters_read(struct meters *m, u32 active, struct cost *span, u64 *time_ns)
{
	u32 switches = READ_ONCE(m->switches);

	barrier();
	*time_ns = bpf_ktime_get_ns();
	span->unknown = 0;
	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++) {
		struct reading reading = {};

		if (!(active >> i & 1) || !read_meter(i, *time_ns, &reading))
			READ_ONCE(span->unknown) |= 1 << i;
		m->now[i].value = reading.value - m->off_cpu[i].value;
		m->now[i].stopped_ns = reading.stopped_ns - m->off_cpu[i].stopped_ns;
	}
	barrier();
	if (switches != READ_ONCE(m->switches))
		return false;
	/* The thread is running but counted as off its CPU, so the tracepoint missed its arrival. */
	if (switches & 1 && switches != m->switches_at_last)
		span->unknown = ~0;
	m->switches_at_last = switches;
	return true;
}

/* Fills `span` with what the thread spent since the last call, and returns the time. */
static __noinline u64 meters_advance(struct meters *m, struct cost *span)
{
	u32 rotation_before = READ_ONCE(rotation), active = READ_ONCE(active_meters), failed_now;
	u64 time_ns;

	if (!meters_read(m, active, span, &time_ns) && !meters_read(m, active, span, &time_ns))
		span->unknown = ~0;
	failed_now = READ_ONCE(span->unknown);
	span->unknown |= m->failed_at_last | __sync_lock_test_and_set(&m->failed_at_switch, 0);
	m->failed_at_last = failed_now;

	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++) {
		if (m->now[i].stopped_ns != m->last[i].stopped_ns)
			READ_ONCE(span->unknown) |= 1 << i;
		span->value[i] = m->now[i].value - m->last[i].value;
		m->last[i] = m->now[i];
	}
	if (m->rotation != rotation_before || rotation_before != READ_ONCE(rotation))
		span->unknown |= rotating_meters; /* A rotation is planned, so it is not tallied as a loss. */
	else if (span->unknown & active)
		tally(TALLY_COUNTER_DISCARDED, 1);
	m->rotation = rotation_before;
	return time_ns;
}
