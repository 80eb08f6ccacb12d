/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows requests with uprobes.
 *
 * The probed instructions, or sites, cut a thread's running time into spans. A site's actions say which
 * request the spans around it belong to, and its key identifies that request.
 */
#pragma once

#include "accounts.h"

/*
 * After this many polls in a row from deeper in the stack, that depth is taken for the event loop's. A lower
 * limit would recover sooner from one unusually shallow call, but mistake request code more often.
 */
#define MAX_DEEPER_POLLS 1000

/* Charges the span that just ended to the request with this key, even if that has just ended. */
static __always_inline void charge_key(struct thread *t, u64 id)
{
	charge_span(t, id && id == t->closing_key ? &t->request : find_request(t, id));
}

/* Moves a request from the table to `t->request`, where it can still be charged until it is committed. */
static __always_inline void end_request(struct thread *t, struct site *site, u64 id, u64 time_ns)
{
	struct request *request = find_request(t, id);

	if (request) {
		commit(t);
		t->request = *request;
		if (site->status_source == STATUS_ARG1)
			t->request.status = t->arguments[1];
		else if (site->status_source == STATUS_RESPONDED ||
			 (site->status_source == STATUS_ARG0_FIELD &&
			  !bpf_probe_read_user(&t->request.status, sizeof(u16),
					       (void *)t->arguments[0] + site->status_offset)))
			t->request.status = t->request.status ?: NO_RESPONSE;
		t->closing_key = id;
		t->closing_ns = time_ns;
		delete_account(t, id);
	} else if (!(site->actions & ACTION_TENTATIVE) && READ_ONCE(admitting) == ADMIT_ALWAYS) {
		tally(TALLY_NO_START, 1);
	}
}

/*
 * The slice that is passed to an HTTP/1 parser. Rust has no fixed ABI, and if a pointer for the result is passed
 * first, the slice comes one argument later. A value of 2^24 or more is taken for its address, not its length.
 */
static __always_inline struct bytes request_text(u64 *arguments)
{
	if (arguments[2] >> 24)
		return (struct bytes){ .address = arguments[2], .length = arguments[3] };
	return (struct bytes){ .address = arguments[1], .length = arguments[2] };
}

static __always_inline s32 route_at(struct thread *t, struct site *site)
{
	u64 *arguments = t->arguments;

	switch (site->route_source) {
	case ROUTE_COUNTED_STRING:
		return route_of_fields(&t->scratch, site, arguments[0]);
	case ROUTE_URI_SLICES:
		return route_of_slices(&t->scratch, site, arguments[0]);
	case ROUTE_ARGUMENTS:
		return route_of_text(&t->scratch, arguments[1], arguments[2]);
	case ROUTE_REQUEST_LINE:
		return route_of_request_line(&t->scratch, request_text(arguments).address, request_text(arguments).length);
	default:
		return site->route_offset;
	}
}

static __always_inline void start_request(struct thread *t, struct site *site, u64 id, u64 time_ns)
{
	/* A marked or named function may start a request that no socket brought. */
	bool follows_a_read = !site->has_operands && (site->route_source != ROUTE_FIXED || site->actions & ACTION_SPAWN);
	u32 admission = READ_ONCE(admitting);
	struct request *stale;
	s32 route;

	commit(t);
	if (!id)
		return; /* The key is unknown, because the probes went live while this request was running. */
	stale = find_request(t, id);
	if (stale) {
		if (site->actions & ACTION_TENTATIVE)
			return;
		tally(TALLY_NO_END, 1);
		remove_from_in_flight(stale->admission);
		delete_account(t, id);
	}
	if (admission == ADMIT_NONE)
		return;
	route = site->actions & ACTION_SPAWN ? t->accepted_route - 1 : route_at(t, site);
	if (route == ROUTE_INCOMPLETE || count_if_untimed(route))
		return;
	add_to_in_flight(admission);
	open_account(t, route, admission, follows_a_read ? t->arrival.ns : 0, time_ns);
	store_account(t, id);
}

static __always_inline void read_arguments(struct thread *t, struct site *site, struct registers *regs)
{
	t->arguments[0] = ARG0(regs);
	t->arguments[1] = ARG1(regs);
	t->arguments[2] = ARG2(regs);
	t->arguments[3] = ARG3(regs);
	if (!site->has_operands)
		return;
	for (u32 i = 0; i < MARK_ARGUMENTS; i++) {
		struct operand *operand = &site->operands[i];
		u64 *value = &t->arguments[i];

		*value = operand->value;
		if (operand->kind != OPERAND_CONSTANT)
			bpf_probe_read_kernel(value, sizeof(*value), (void *)regs + operand->register_offset);
		if (operand->kind == OPERAND_MEMORY)
			bpf_probe_read_user(value, sizeof(*value), (void *)*value + operand->value);
		*value &= ~0ULL >> (operand->unused_bits & 63);
	}
}

static __always_inline u64 key_at(struct thread *t, struct site *site)
{
	u64 id = 0;

	switch (site->key_source) {
	case KEY_THREAD:
		return t->tid;
	case KEY_ARG0:
		return t->arguments[0];
	case KEY_ARG1:
		return t->arguments[1];
	case KEY_SUSPENDED:
		return t->suspended_key;
	case KEY_ARG0_FIELD:
		bpf_probe_read_user(&id, sizeof(id), (void *)t->arguments[0] + site->key_offset);
		return id;
	default:
		return t->current_key;
	}
}

/* Handles ACTION_ACCEPT, which notes a new request's route, and ACTION_SPAWN, which starts that request. */
static __always_inline int accept_or_spawn(struct thread *t, struct site *site)
{
	if (site->actions & ACTION_SPAWN && t->accepted_route)
		start_request(t, site, key_at(t, site), bpf_ktime_get_ns());
	t->accepted_route =
		site->actions & ACTION_ACCEPT && READ_ONCE(admitting) != ADMIT_NONE ?
			route_at(t, site) + 1 : 0;
	return 0;
}

/* Handles ACTION_RESPOND for request `id`. */
static __always_inline int note_status(struct thread *t, struct site *site, u64 id)
{
	struct request *request = find_request(t, id);

	if (request)
		bpf_probe_read_user(&request->status, sizeof(u16), (void *)key_at(t, site) + site->status_offset);
	return 0;
}

/*
 * Keeps shared work, which belongs to no request, out of the span that it interrupts. That span's request is
 * not known until the span ends, so its cost is put on hold. Returns true if the hit needs no more handling.
 */
__noinline int hold_around_shared_work(struct thread *t, u32 actions)
{
	u32 holding;

	if (!t)
		return true;
	holding = t->holding;
	if (holding == HOLDING_INSIDE) {
		if (actions & ACTION_LEAVE_SHARED) {
			begin_span(t, SHARED_SPAN);
			__builtin_memset(&t->span_cost, 0, sizeof(t->span_cost));
		}
		t->span = t->held_span;
		t->sampled_span = t->held_sampled_span;
	}
	if (holding != HOLDING_NOTHING)
		add_cost(&t->span_cost, &t->held_cost);
	t->holding = HOLDING_NOTHING;
	if (!(actions & (ACTION_ENTER_SHARED | ACTION_LEAVE_SHARED)))
		return false;
	t->held_cost = t->span_cost;
	t->holding = actions & ACTION_ENTER_SHARED ? HOLDING_INSIDE : HOLDING_AFTER;
	if (actions & ACTION_ENTER_SHARED) {
		t->held_span = t->span;
		/* The shared work gets a span number of its own, far from the thread's serial numbers. */
		t->span = ~t->span ?: 1;
		t->held_sampled_span = t->sampled_span;
	}
	return true;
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

/* Handles one hit of a site: reads the thread's CPU time and counters, and applies the site's actions. */
static __always_inline int reach_site(struct registers *regs)
{
	u32 index = bpf_get_attach_cookie(regs), epoch = READ_ONCE(probe_epoch), actions;
	struct site *site = bpf_map_lookup_elem(&cl_sites, &index);
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *t;
	u64 time_ns, id;

	if (!site)
		return 0;
	tally_cost(TALLY_PROBE_HITS, 1);
	tally_cost(TALLY_PROBE_NS, site->cost_ns + site->step_ns);
	if (!(epoch & 1))
		return 0;
	t = bpf_task_storage_get(&cl_threads, task, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (!t) {
		tally(TALLY_PROCESS_TABLE_FULL, 1);
		return 0;
	}
	actions = site->actions;
	if (site->is_on_every_request)
		tally_cost(TALLY_EVERY_REQUEST_HITS, 1);
	if (actions & ACTION_POLL && !from_event_loop(t, regs->sp))
		return 0;

	read_arguments(t, site, regs);
	/* These actions end no span, so the hit's cost is left for the next site to charge. */
	if (actions & (ACTION_ACCEPT | ACTION_SPAWN | ACTION_RESPOND))
		t->deferred_probe_ns += site->cost_ns + site->step_ns;
	if (actions & (ACTION_ACCEPT | ACTION_SPAWN))
		return t->epoch == epoch ? accept_or_spawn(t, site) : 0;
	t->accepted_route = 0;
	if (actions & ACTION_RESPOND)
		return t->epoch == epoch ? note_status(t, site, t->current_key) : 0;

	if (t->epoch == epoch)
		t->deferred_probe_ns += site->cost_ns;
	else
		begin_epoch(t, task, epoch);
	time_ns = end_span(t, task, actions & ACTION_POLL);
	t->deferred_probe_ns = site->step_ns;
	if (actions & (ACTION_POLL | ACTION_RESUME))
		t->arrival.ns = 0;

	if ((t->holding || actions & (ACTION_ENTER_SHARED | ACTION_LEAVE_SHARED)) &&
	    hold_around_shared_work(t, actions))
		return 0;
	/*
	 * On HTTP/2 or HTTP/3, the preceding work decoded frames for all of the connection's streams, so it
	 * is not backdated to this request.
	 */
	if (actions & ACTION_BACKDATE && is_multiplexed(site, t->arguments[0]))
		actions &= ~ACTION_BACKDATE;

	id = key_at(t, site);
	if (actions & ACTION_END) {
		end_request(t, site, id, time_ns);
		charge_key(t, id);
		if (!(actions & ACTION_LINGER))
			commit(t);
	} else if (!(actions & ACTION_BACKDATE)) {
		charge_key(t, actions & ACTION_SUSPEND ? id : t->current_key);
	}
	if (actions & ACTION_START)
		start_request(t, site, id, time_ns);
	if (actions & ACTION_BACKDATE)
		charge_key(t, id);
	if (actions & (ACTION_RESUME | ACTION_SUSPEND | ACTION_POLL))
		commit(t);
	if (actions & ACTION_SUSPEND)
		t->suspended_key = id;
	t->current_key = actions & (ACTION_SUSPEND | ACTION_POLL) ? 0 : id;
	return 0;
}

/* The program is defined twice because the kernel fixes the attach type at load. Only one is loaded. */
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
