/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds the request that an NGINX stack is serving, with no probe. */
#pragma once

#include "../walk.h"

#define REQUEST_SIGNATURE 0x50545448 /* "HTTP" */
#define SAVED_REGISTERS 6

/* The site at which a request starts, or 0 if the target's stacks do not show their request. */
u32 stack_route_site;

/* The route of `request`, or -1 unless it is live: what its connection's `data` points to, or the parent of that. */
__noinline int route_of_request(struct walk *w, u64 request)
{
	u32 index = READ_ONCE(stack_route_site);
	struct site *site;
	u64 head[2], active;

	if (!w || request & 15 || request < 1 << 16 || request >> 47 || request - w->sp + (1 << 20) < 2 << 20)
		return -1;
	if (bpf_probe_read_user(head, sizeof(head), (void *)request) || (u32)head[0] != REQUEST_SIGNATURE)
		return -1;
	active = word_at(head[1]);
	if (active != request && (u32)word_at(active) != REQUEST_SIGNATURE)
		return -1;
	site = bpf_map_lookup_elem(&cl_sites, &index);
	return site && word_at(request + site->route_offset) ? route_of_fields(&w->route, site, request) : -1;
}

/* Looks at the registers that the frame below `sp` saved for its caller. */
__noinline int route_of_frame(struct walk *w, u64 sp)
{
	if (!w || bpf_probe_read_user(w->words, SAVED_REGISTERS * 8, (void *)sp - 8 - SAVED_REGISTERS * 8))
		return -1;
	for (int i = SAVED_REGISTERS - 1; i >= 0; i--) {
		int route = route_of_request(w, w->words[i]);

		if (route >= 0)
			return route;
	}
	return -1;
}

/* Searches from the outermost frame in, because inner frames hold leftovers from other requests. */
__noinline int route_on_stack(struct walk *w)
{
	/* The outermost are the C library's, main's and the process cycle's. */
	for (u32 i = 5; w && i <= OUTER_FRAMES && i < READ_ONCE(w->depth); i++) {
		int route = route_of_frame(w, w->outer_sp[(READ_ONCE(w->depth) - i) % OUTER_FRAMES]);

		if (route >= 0)
			return route;
	}
	return -1;
}
