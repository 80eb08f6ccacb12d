/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Holds what every program shares: the ring buffers to user space, the tallies (counters of lost data and of
 * the profiler's own overhead), and the translation of process ids into the profiler's PID namespace.
 */
#pragma once

#include "shared/code.h"
#include "shared/records.h"
#include "shared/settings.h"
#include "shared/totals.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

#define READ_ONCE(x) (*(volatile typeof(x) *)&(x))
/* The first eight bytes of a string, as a little-endian word. */
#define WORD(text) (*(u64 *)(text "\0\0\0\0\0\0\0\0"))
#define CACHE_LINE_BYTES 64
/*
 * The deepest nesting at which the profiler's PID namespace is found. The kernel allows 32 levels, but each
 * one is a loop iteration to verify, and containers rarely nest more than a few.
 */
#define MAX_PID_NAMESPACE_DEPTH 8

/* The inode of the profiler's PID namespace, or 0 for the initial one. */
const volatile u32 pid_namespace;

/*
 * The data that probes and samplers write has a copy, or shard, for each L3 domain, so that no cache line and
 * no lock passes between domains. This is the number of shards.
 */
const volatile u32 shard_count = 1;
/* The shard of each CPU. */
u32 cpu_shards[MAX_CPUS];

/* The ring buffer of each shard, which user space makes and sizes. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, MAX_SHARDS);
	__type(key, u32);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_RINGBUF);
		__uint(max_entries, 1 << 16);
	});
} cl_rings SEC(".maps");

/* The running totals, indexed by `enum tally`. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, TALLY_COUNT);
	__type(key, u32);
	__type(value, u64);
} cl_tallies SEC(".maps");

static __always_inline void tally(u32 which, u64 amount)
{
	u64 *total = bpf_map_lookup_elem(&cl_tallies, &which);

	/* The add is atomic because a sampling interrupt may land inside a probe on the same CPU. */
	if (total)
		__sync_fetch_and_add(total, amount);
}

/* Adds to a tally of the probes' cost, where a rare lost update matters less than the time of an atomic one. */
static __always_inline void tally_cost(u32 which, u64 amount)
{
	u64 *total = bpf_map_lookup_elem(&cl_tallies, &which);

	if (total)
		*total += amount;
}

static __always_inline u32 this_shard(void)
{
	return cpu_shards[bpf_get_smp_processor_id() % MAX_CPUS] % MAX_SHARDS;
}

/*
 * Sends a record, and returns false if the ring is full. The time goes before it, so that user space can put the
 * records of several rings in order. A wake-up costs the target more than the record does, so user space polls,
 * and is woken only for an urgent record or a ring that is half full.
 */
static __always_inline bool emit(void *record, u64 size, bool urgent)
{
	u32 shard = this_shard();
	void *ring = bpf_map_lookup_elem(&cl_rings, &shard);
	struct bpf_dynptr slot;
	u64 time_ns;

	if (!ring)
		return false;
	if (bpf_ringbuf_reserve_dynptr(ring, sizeof(time_ns) + size, 0, &slot)) {
		bpf_ringbuf_discard_dynptr(&slot, BPF_RB_NO_WAKEUP);
		return false;
	}
	time_ns = bpf_ktime_get_ns();
	bpf_dynptr_write(&slot, 0, &time_ns, sizeof(time_ns), 0);
	bpf_dynptr_write(&slot, sizeof(time_ns), record, size, 0);
	if (bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) > bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) / 2)
		urgent = true;
	bpf_ringbuf_submit_dynptr(&slot, urgent ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
	return true;
}

static __always_inline void emit_or_tally(void *record, u64 size, bool urgent)
{
	if (!emit(record, size, urgent))
		tally(TALLY_RING_FULL, 1);
}

static __always_inline void wake_user_space(void)
{
	u32 kind = RECORD_WAKE_UP;

	emit(&kind, sizeof(kind), true);
}

static __always_inline bool read_word(u64 *out, u64 address)
{
	return !bpf_probe_read_user(out, sizeof(*out), (void *)address);
}

static __always_inline u64 word_at(u64 address)
{
	u64 word;

	/* A failed read leaves 0. */
	read_word(&word, address);
	return word;
}

/* Hashes whole words by Fibonacci hashing: the multiplier is 2^64 over the golden ratio. */
static __always_inline u32 hash_words(const u64 *words, u32 count)
{
	u64 hash = 0;

	for (u32 i = 0; i < count; i++)
		hash = (hash ^ hash >> 32 ^ words[i]) * 0x9e3779b97f4a7c15ULL;
	return hash >> 32;
}

/* The number that the profiler's namespace gives `pid`, or 0 if it has none there. */
static __noinline u32 visible_id(struct pid *pid)
{
	u32 level = BPF_CORE_READ(pid, level);
	void *numbers = (void *)pid + bpf_core_field_offset(pid->numbers);

	for (u32 i = 0; i < MAX_PID_NAMESPACE_DEPTH && i <= level; i++) {
		struct upid *upid = numbers + i * bpf_core_type_size(struct upid);

		if (BPF_CORE_READ(upid, ns, ns.inum) == pid_namespace)
			return BPF_CORE_READ(upid, nr);
	}
	return 0;
}

static __always_inline u32 process_id(struct task_struct *task)
{
	return pid_namespace ? visible_id(task->group_leader->thread_pid) : task->tgid;
}

static __always_inline u32 thread_id(struct task_struct *task)
{
	return pid_namespace ? visible_id(task->thread_pid) : task->pid;
}
