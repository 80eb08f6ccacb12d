/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Finds the tokio task that a thread is running, and with no probe the request that the task is serving.
 *
 * One task serves an HTTP/1 connection, and reads it into a buffer that lasts as long as the connection does. So the
 * buffer of a task's last read holds the request's own text, unless the connection is encrypted.
 */
#pragma once

#include "../http1.h"
#include "../routes.h"
#include "../sleeps.h"

/* Tasks whose ids collide lose their routes. This many is several times the requests that a host has running. */
#define LAST_READS 16384

/* A task's last read from a client. Each has a cache line of its own. */
struct last_read {
	u64 task_id;
	u64 buffer; /* 0 if the read went on with a request, so that the buffer may hold a body */
	u64 bytes_sent; /* what the connection had sent by then */
	u64 process;
	u64 pad[4];
};

/* The last reads, indexed by task id. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE); /* The flag aligns the entries to cache lines. */
	__uint(max_entries, LAST_READS);
	__type(key, u32);
	__type(value, struct last_read);
} cl_last_reads SEC(".maps");

/* The id in tokio's thread-local context, or 0. Only x86-64 has this register, and the sampler loads elsewhere too. */
static __always_inline u64 read_task_id(struct task_ids *ids, struct task_struct *thread)
{
	return bpf_core_field_exists(thread->thread.fsbase) && ids->offset ?
		word_at(thread->thread.fsbase + ids->offset) : 0;
}

/*
 * The id of the task that the thread is running, or 0 if it is between tasks. The event loop of a work-stealing thread
 * is itself a task. Until a poll has shown its id, it is known by being older than those that use sockets.
 */
static __always_inline u64 running_task_id(struct task_ids *ids, struct task_struct *thread)
{
	u64 id = read_task_id(ids, thread);

	return (ids->own ? id == ids->own : id < ids->lowest) ? 0 : id;
}

/* The id of the task that is making a move, such as a socket call. */
static __always_inline u64 calling_task_id(struct task_ids *ids, struct task_struct *thread)
{
	u64 id = read_task_id(ids, thread);

	if (id && (id < ids->lowest || !ids->lowest))
		ids->lowest = id;
	return id;
}

/* Whether a worker that goes to sleep has nothing to do. One of a runtime's threads polls, and the rest wait. */
static __always_inline bool is_resting(struct task_ids *ids, struct task_struct *thread)
{
	if (!is_in_epoll(thread))
		return ids->offset && !running_task_id(ids, thread);
	if (!ids->own)
		ids->own = read_task_id(ids, thread);
	return true;
}

static __always_inline struct last_read *last_read_of(u64 task_id)
{
	u32 slot = task_id % LAST_READS;

	return task_id ? bpf_map_lookup_elem(&cl_last_reads, &slot) : NULL;
}

/* Notes the read of a client's socket that the thread is making. */
static __always_inline void note_client_read(struct task_struct *thread, u64 task_id, struct tcp_sock *tcp)
{
	struct last_read *last = last_read_of(task_id);
	bool is_new_request;

	if (!last || !tcp)
		return;
	is_new_request = last->task_id != task_id || last->bytes_sent != tcp->bytes_sent;
	last->buffer = is_new_request ? first_bytes_of_call(thread, 0).address : 0;
	last->task_id = task_id;
	last->bytes_sent = tcp->bytes_sent;
	last->process = thread->tgid;
}

/* The route of the request that a task last read, or -1. */
static __always_inline s32 route_of_task(struct route_scratch *s, struct task_struct *thread, u64 task_id)
{
	struct last_read *last = last_read_of(task_id);
	u64 buffer = last && last->task_id == task_id && last->process == thread->tgid ? last->buffer : 0;

	if (!buffer || !opens_request(opening_of(buffer, HEADER_BYTES)))
		return -1;
	return route_of_request_line(s, buffer, HEADER_BYTES);
}
