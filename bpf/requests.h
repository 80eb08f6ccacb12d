/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Charges each request for its own work.
 *
 * The probe sites cut a thread's running time into spans. Each span goes to exactly one request or to none.
 * A request is found by a key that the proxy keeps for its whole life (a connection, a task), so its account
 * follows it from thread to thread.
 */
#pragma once

#include "histograms.h"
#include "survey.h"

#define MAX_SITES 4096
#define MAX_DEEPER_POLLS 1000

/* Odd while the probes count. A change makes every thread's earlier state stale. */
u32 probe_epoch;
/* The process whose requests are sent one by one, during an experiment. */
u32 watched_pid;
u32 evicting;
u32 surveying;
/* The meter that counts lines fetched from beyond L3, or 0. */
u32 fill_meter;

struct request {
	u64 start_ns;
	u64 moment;
	u32 route;
	u32 pad;
	struct cost cost;
};

struct thread {
	struct meters meters;
	struct cost span_cost;
	u64 span_middle_ns;
	u64 current; /* the key that the running span belongs to, where that is known in advance */
	u64 closing_key; /* of `request`, once it has ended and until its slice does */
	u64 closing_ns;
	struct request request;
	u64 poll_sp;
	u32 deeper_polls;
	u32 step_ns; /* of the last site */
	u32 epoch;
	u32 pid;
	u32 tid;
	u32 span;
	u32 sampled_span; /* written by the sampler */
	struct route_scratch scratch;
};

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct thread);
} cl_threads SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct request_key);
	__type(value, struct request);
} cl_requests SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_SITES);
	__type(key, u32);
	__type(value, struct site);
} cl_sites SEC(".maps");

static __always_inline struct request *open_request(struct thread *t, u64 id)
{
	struct request_key key = { .id = id, .pid = t->pid };

	return id ? bpf_map_lookup_elem(&cl_requests, &key) : NULL;
}

/* Gives the span that just ended to the request with this key, if there is one. */
__noinline int charge(struct thread *t, u64 id)
{
	struct span_record record = { .kind = RECORD_SPAN, .route = -1 };
	struct request *request;

	if (!t)
		return 0;
	request = id && id == t->closing_key ? &t->request : open_request(t, id);
	if (request) {
		for (u32 i = 0; i < MAX_METERS && i < meter_count; i++)
			request->cost.value[i] += t->span_cost.value[i];
		if (t->span_middle_ns > request->start_ns)
			request->moment += t->span_cost.value[0] * ((t->span_middle_ns - request->start_ns) >> 10);
		request->cost.unknown |= t->span_cost.unknown;
		request->cost.probe_ns += t->span_cost.probe_ns;
		record.route = request->route;
	}
	record.tid = t->tid;
	record.span = t->span;
	t->span = record.span + 1 ?: 1;
	barrier();
	if (READ_ONCE(t->sampled_span) == record.span)
		emit_or_tally(&record, sizeof(record), false);
	return 0;
}

__noinline int send_request(struct thread *t)
{
	struct request_record record = { .kind = RECORD_REQUEST, .fills = -1 };
	u32 meter = READ_ONCE(fill_meter) % MAX_METERS;

	if (!t || t->request.cost.unknown & 1)
		return 0;
	record.route = t->request.route;
	record.cpu = bpf_get_smp_processor_id();
	record.tid = t->tid;
	record.probe_ns = t->request.cost.probe_ns;
	record.start_ns = t->request.start_ns;
	record.end_ns = t->closing_ns;
	record.cpu_ns = t->request.cost.value[0];
	record.moment = t->request.moment;
	if (meter && !(t->request.cost.unknown >> meter & 1))
		record.fills = t->request.cost.value[meter];
	emit_or_tally(&record, sizeof(record), false);
	if (READ_ONCE(surveying) && !READ_ONCE(evicting))
		survey_request_ended();
	return 0;
}

/* Counts the request that ended on this thread, if one is waiting. */
__noinline int commit(struct thread *t)
{
	if (!t || !t->closing_key)
		return 0;
	t->closing_key = 0;
	histograms_add(t->request.route, t->closing_ns - t->request.start_ns, &t->request.cost);
	if (READ_ONCE(watched_pid) == t->pid)
		send_request(t);
	return 0;
}

static __always_inline void end_request(struct thread *t, u32 actions, u64 id, u64 time_ns)
{
	struct request_key key = { .id = id, .pid = t->pid };
	struct request *request = open_request(t, id);

	if (request) {
		commit(t);
		t->request = *request;
		t->closing_key = id;
		t->closing_ns = time_ns;
		bpf_map_delete_elem(&cl_requests, &key);
	} else if (!(actions & ACTION_TENTATIVE)) {
		tally(TALLY_NO_START, 1);
	}
}

static __always_inline s32 route_at(struct thread *t, struct site *site, struct registers *regs)
{
	switch (site->route_source) {
	case ROUTE_COUNTED_STRING:
		return route_of_counted_string(&t->scratch, ARG0(regs) + site->route_offset);
	case ROUTE_REQUEST_LINE:
		/* Rust has no fixed ABI. Where it passes a pointer for the result first, the slice comes one later. */
		if (ARG2(regs) >> 24)
			return route_of_request_line(&t->scratch, ARG2(regs), ARG3(regs));
		return route_of_request_line(&t->scratch, ARG1(regs), ARG2(regs));
	default:
		return site->route_offset;
	}
}

static __always_inline void start_request(struct thread *t, struct site *site, struct registers *regs, u64 id,
					  u64 time_ns)
{
	struct request_key key = { .id = id, .pid = t->pid };
	s32 route;

	commit(t);
	if (!id)
		return; /* the probes went live in the middle of this slice */
	if (open_request(t, id)) {
		if (site->actions & ACTION_TENTATIVE)
			return;
		tally(TALLY_NO_END, 1);
	}
	route = route_at(t, site, regs);
	if (route == ROUTE_INCOMPLETE)
		return;
	__builtin_memset(&t->request, 0, sizeof(t->request));
	t->request.start_ns = time_ns;
	t->request.route = route;
	if (bpf_map_update_elem(&cl_requests, &key, &t->request, BPF_ANY))
		tally(TALLY_REQUEST_TABLE_FULL, 1);
}

static __always_inline u64 key_at(struct thread *t, struct site *site, struct registers *regs)
{
	u64 id = 0;

	switch (site->key_source) {
	case KEY_THREAD:
		return t->tid;
	case KEY_ARG0:
		return ARG0(regs);
	case KEY_ARG0_FIELD:
		bpf_probe_read_user(&id, sizeof(id), (void *)ARG0(regs) + site->key_offset);
		return id;
	default:
		return t->current;
	}
}

/* Request code may call the function that marks a poll. The event loop's call is the shallowest one. */
static __always_inline bool from_event_loop(struct thread *t, u64 sp)
{
	if (sp < t->poll_sp && ++t->deeper_polls < MAX_DEEPER_POLLS)
		return false;
	t->poll_sp = sp;
	t->deeper_polls = 0;
	return true;
}

static __always_inline int reach_site(struct registers *regs)
{
	u32 index = bpf_get_attach_cookie(regs), epoch = READ_ONCE(probe_epoch), actions;
	struct site *site = bpf_map_lookup_elem(&cl_sites, &index);
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *t;
	u64 time_ns, id;

	if (!site)
		return 0;
	tally(TALLY_PROBE_HITS, 1);
	tally(TALLY_PROBE_NS, site->cost_ns + site->step_ns);
	if (!(epoch & 1))
		return 0;
	t = bpf_task_storage_get(&cl_threads, task, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (!t) {
		tally(TALLY_PROCESS_TABLE_FULL, 1);
		return 0;
	}
	actions = site->actions;
	if (actions & ACTION_POLL && !from_event_loop(t, regs->sp))
		return 0;

	time_ns = meters_advance(&t->meters, &t->span_cost);
	t->span_cost.probe_ns = site->cost_ns + t->step_ns;
	t->step_ns = site->step_ns;
	t->span_middle_ns = time_ns - t->span_cost.value[0] / 2;
	if (t->epoch != epoch) {
		/* Nothing is known of the time before a thread's first site. */
		__builtin_memset(&t->span_cost, 0, sizeof(t->span_cost));
		t->current = t->closing_key = 0;
		t->pid = process_id(task);
		t->tid = thread_id(task);
		t->span++;
		t->epoch = epoch;
	}

	id = key_at(t, site, regs);
	if (actions & ACTION_END) {
		end_request(t, actions, id, time_ns);
		charge(t, id);
		if (!(actions & ACTION_LINGER))
			commit(t);
	} else if (!(actions & ACTION_BACKDATE)) {
		charge(t, actions & ACTION_SUSPEND ? id : t->current);
	}
	if (actions & ACTION_START)
		start_request(t, site, regs, id, time_ns);
	if (actions & ACTION_BACKDATE)
		charge(t, id);
	if (actions & (ACTION_RESUME | ACTION_SUSPEND | ACTION_POLL))
		commit(t);
	t->current = actions & (ACTION_SUSPEND | ACTION_POLL) ? 0 : id;
	return 0;
}

/* The same program twice, because the kernel fixes the way of attaching at load. Only one is loaded. */
SEC("uprobe.multi")
int cl_site_multi(struct registers *regs)
{
	return reach_site(regs);
}

SEC("uprobe")
int cl_site(struct registers *regs)
{
	return reach_site(regs);
}

SEC("tp_btf/sched_switch")
int cl_switch(u64 *ctx)
{
	struct thread *leaving = bpf_task_storage_get(&cl_threads, (struct task_struct *)ctx[1], NULL, 0);
	struct thread *arriving = bpf_task_storage_get(&cl_threads, (struct task_struct *)ctx[2], NULL, 0);
	u64 time_ns;

	if (!leaving) {
		/* Keeps clang from merging the two tests into arithmetic on pointers, which Linux 6.1 refuses. */
		barrier_var(arriving);
		if (!arriving)
			return 0;
	}
	time_ns = bpf_ktime_get_ns();
	if (leaving)
		meters_switch(&leaving->meters, time_ns, false);
	if (!arriving)
		return 0;
	meters_switch(&arriving->meters, time_ns, true);
	if (READ_ONCE(evicting) && arriving->pid == READ_ONCE(watched_pid)) {
		struct request_record record = { .kind = RECORD_RAN, .end_ns = time_ns };

		record.cpu = bpf_get_smp_processor_id();
		/* Never wake a reader from inside the scheduler. */
		if (bpf_ringbuf_output(&cl_ring, &record, sizeof(record), BPF_RB_NO_WAKEUP))
			tally(TALLY_RING_FULL, 1);
	}
	return 0;
}
