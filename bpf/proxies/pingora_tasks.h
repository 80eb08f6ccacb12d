/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows the tokio tasks that Pingora spawns for a request: an HTTP/2 stream's, which is a request of its
 * own, and a subrequest's, which works for its parent. User space finds the sites (the probed instructions)
 * by tokio's vtables, so they need no symbols.
 */
#pragma once

#include "../exchange_accounts.h"

/* A task's first field is its state: some flags, and above them a count of references. */
#define TASK_IS_COMPLETE 2
#define ONE_REFERENCE 64
#define MOST_REFERENCES 65536 /* A greater count is taken for an allocator's pointer. */
#define TASK_HEADER_BYTES 48 /* The future comes after the state, the table, the scheduler and the id. */
#define SEARCHED_WORDS 256 /* A stream's future begins with its session, which is about a quarter of this. */
#define LONGEST_PATH 65535 /* as the http crate limits it */
#define LONGEST_AUTHORITY 261 /* a host name of 255 bytes, and a port */

/* Opens the account of a stream's task, which the running task is spawning. Its route is read when it first runs. */
__noinline int spawn_stream(struct thread *t, u64 parent, u64 child)
{
	if (!t)
		return 0;
	mark_multiplexed(t, parent);
	if (admit_without_route(t, ACCOUNT_STREAM, bpf_ktime_get_ns()))
		store_account(t, child);
	return 0;
}

__noinline int spawn_subrequest(struct thread *t, u64 parent, u64 child)
{
	struct owner owner;

	if (!t)
		return 0;
	owner = owner_of(find_request(t, parent), parent);
	if (owner.key)
		open_errand(t, child, &owner);
	return 0;
}

/* The first byte of the slice whose pointer and length are at `address`, or 0 if they make no slice of up to `longest`. */
__noinline int first_byte_of_slice(u64 address, u64 longest)
{
	struct bytes slice;
	u8 first = 0;

	if (!bpf_probe_read_user(&slice, sizeof(slice), (void *)address) && slice.length - 1 < longest)
		bpf_probe_read_user(&first, 1, (void *)slice.address);
	return first;
}

/*
 * Finds where a stream's task holds its URI's path and authority, and notes that in the site. The compiler chooses the
 * layout, but a future that has not run starts with what it was given, and the URI's two slices lie side by side.
 */
__noinline int find_uri(struct site *site, u64 task)
{
	/*
	 * The bytes from the path's slice to the authority's. The http crate's `Authority` takes 32 bytes and
	 * its `PathAndQuery` 40, which gives the first two. The rest are guesses at other orders of fields.
	 */
	const s32 distances[] = { -32, 40, -40, 32, 48 };

	for (u32 i = 0; site && i < SEARCHED_WORDS; i++) {
		u32 offset = TASK_HEADER_BYTES + 8 * i;

		if (first_byte_of_slice(task + offset, LONGEST_PATH) != '/')
			continue;
		site->host_offset = site->route_offset = offset;
#pragma unroll
		for (u32 j = 0; j < sizeof(distances) / sizeof(*distances); j++) {
			if (first_byte_of_slice(task + offset + distances[j], LONGEST_AUTHORITY) > '/') {
				site->host_offset = offset + distances[j];
				return 0;
			}
		}
		return 0;
	}
	return 0;
}

/* Reads the route of a stream whose task is about to run for the first time. */
__noinline int read_stream_route(struct thread *t, struct request *request)
{
	u32 index = t ? t->slice.move.site : 0;
	struct site *site = bpf_map_lookup_elem(&cl_sites, &index);

	if (!t || !request || !site)
		return 0;
	if (!site->route_offset)
		find_uri(site, t->slice.move.task);
	give_route(t, request, t->slice.move.context, route_of_slices(&t->scratch, site, t->slice.move.task));
	return 0;
}

/* Whether the task that the thread has just run is still unfinished. One that has finished may have been freed already. */
static __always_inline bool polled_task_lives(struct slice *slice)
{
	u32 index = slice->task_site;
	struct site *site = bpf_map_lookup_elem(&cl_sites, &index);
	u64 state = word_at(slice->polled_task);

	return site && !(state & TASK_IS_COMPLETE) && state / ONE_REFERENCE - 1 < MOST_REFERENCES &&
	       word_at(slice->polled_task + site->key_offset) == slice->context;
}

/* Ends the account of the task that the thread has just run, if that has finished, or of a cancelled one that it is freeing. */
__noinline int end_finished_task(struct thread *t)
{
	struct slice *slice;
	u64 key = 0;

	if (!t)
		return 0;
	slice = &t->slice;
	if (slice->move.kind == MOVE_RELEASE)
		key = slice->move.task;
	else if (slice->polled_task && !polled_task_lives(slice))
		key = slice->context;
	if (key == slice->context || slice->move.context != slice->context)
		slice->polled_task = 0;
	finish_account(t, find_request(t, key), key);
	return commit(t);
}
