/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Finds the request that an NGINX stack is serving, with no probe, by looking for a pointer to an
 * ngx_http_request_t among the registers that the stack's frames have saved. The result is the request's
 * route, the number of its class of requests.
 */
#pragma once

#include "../walk.h"
#include "nginx_layout.h"

#define SAVED_REGISTERS 6 /* the callee-saved registers of the x86-64 System V ABI */
#define STARTUP_FRAMES 4 /* the outermost frames of any build: the C library's, main's and the process cycle's */
/* In every build, the 64 bytes from here in ngx_connection_t hold its serial number and its count of requests. */
#define CONNECTION_COUNTERS 176
#define NOT_A_REQUEST (-2) /* in place of a route; -1 is a request that has no path, such as a Lua timer's */

/*
 * The index in `cl_sites` of the probe at which a request starts, which has the offsets of the request's
 * fields. It is 0 if the target's stacks do not show their request.
 */
u32 stack_route_site;

/* Whether a value could point into the heap: it is aligned to 8 bytes, in user space, and over 1 MiB from the stack. */
static __always_inline bool may_be_on_heap(struct walk *w, u64 address)
{
	return !(address & 7) && address >= 1 << 16 && !(address >> 47) && address - w->sp + (1 << 20) >= 2 << 20;
}

/* Whether a live session of the stream module is at this address. Its connection's `data` points back to it. */
static __always_inline bool is_session(struct walk *w, u64 address)
{
	u64 head[2];

	return may_be_on_heap(w, address) && !bpf_probe_read_user(head, sizeof(head), (void *)address) &&
	       (u32)head[0] == SESSION_SIGNATURE && word_at(head[1]) == address;
}

/*
 * Returns the route of `request`, and names the request in the sample, if it is a live one. A live request's
 * connection has a `data` that points to the request itself, or to another request such as its subrequest.
 *
 * A session of the stream module gives STREAM_ROUTE, and so does either of its connections, whose first field is
 * `data`. The module's relay loop keeps only the connections in registers.
 */
__noinline int route_of_request(struct walk *w, u64 request)
{
	u32 index = READ_ONCE(stack_route_site);
	u64 head[2], counters[8], connection_data;
	struct site *site;

	if (!w || !may_be_on_heap(w, request) || bpf_probe_read_user(head, sizeof(head), (void *)request))
		return NOT_A_REQUEST;
	if ((u32)head[0] != REQUEST_SIGNATURE)
		return is_session(w, (u32)head[0] == SESSION_SIGNATURE ? request : head[0]) ? STREAM_ROUTE : NOT_A_REQUEST;
	connection_data = word_at(head[1]);
	if (connection_data != request && (u32)word_at(connection_data) != REQUEST_SIGNATURE)
		return NOT_A_REQUEST;
	bpf_probe_read_user(counters, sizeof(counters), (void *)head[1] + CONNECTION_COUNTERS);
	w->sample.head.request = head[1] << 32 | hash_words(counters, 8) | 1;
	site = bpf_map_lookup_elem(&cl_sites, &index);
	return site && word_at(request + site->route_offset) ? route_of_fields(&w->route, site, request) : -1;
}

/* Tries each register that the function called from the frame at `sp` pushed below its return address. */
__noinline int route_of_frame(struct walk *w, u64 sp)
{
	if (!w || bpf_probe_read_user(w->words, SAVED_REGISTERS * 8, (void *)sp - 8 - SAVED_REGISTERS * 8))
		return NOT_A_REQUEST;
	for (int i = SAVED_REGISTERS - 1; i >= 0; i--) {
		int route = route_of_request(w, w->words[i]);

		if (route != NOT_A_REQUEST)
			return route;
	}
	return NOT_A_REQUEST;
}

/*
 * Returns how many of the outermost frames serve no request: those down to the event loop's. They saved their registers
 * at start-up, and a request may since have been put where one of those points.
 */
__noinline int frames_around_requests(struct walk *w)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u64 code = BPF_CORE_READ(task, mm, start_code);
	u32 index = READ_ONCE(stack_route_site);
	struct site *site = bpf_map_lookup_elem(&cl_sites, &index);

	for (u32 i = STARTUP_FRAMES + 1; w && site && i <= OUTER_FRAMES && i < READ_ONCE(w->depth); i++) {
		u64 pc = word_at(w->outer_sp[(READ_ONCE(w->depth) - i) % OUTER_FRAMES] - 8);

		if (pc - code - site->event_loop_offset < site->event_loop_bytes)
			return i;
	}
	return STARTUP_FRAMES;
}

/* Searches from the outermost frame in, because inner frames hold leftovers from other requests. */
__noinline int route_on_stack(struct walk *w)
{
	u32 skipped = frames_around_requests(w);

	for (u32 i = STARTUP_FRAMES + 1; w && i <= OUTER_FRAMES && i < READ_ONCE(w->depth); i++) {
		u64 sp = w->outer_sp[(READ_ONCE(w->depth) - i) % OUTER_FRAMES];
		int route = i > skipped ? route_of_frame(w, sp) : NOT_A_REQUEST;

		if (route != NOT_A_REQUEST)
			return route;
	}
	return -1;
}
