/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Names the route of a request whose path, host and method have been read. A route is a class of requests: the first
 * --route rule that matches, or else the first segments of the path. Either may be divided by method and by host.
 */
#pragma once

#include "route_numbers.h"

u32 route_depth; /* the segments of the path that name a route */
u32 by_method; /* whether a route's name starts with the method */
u32 by_host; /* whether a route's name has the host before its path */
u32 rules_need_host; /* whether any --route rule has a host pattern */

static __always_inline bool needs_host(void)
{
	return READ_ONCE(by_host) || READ_ONCE(rules_need_host);
}

/* Whether a route depends on more of a request than the first segment of its path. */
static __always_inline bool needs_whole_line(void)
{
	return READ_ONCE(route_rule_count) || READ_ONCE(route_depth) != 1 || READ_ONCE(by_host) || READ_ONCE(by_method);
}

static __always_inline void append_to_name(struct route_scratch *s, u8 c)
{
	u64 at = READ_ONCE(s->name_length);

	barrier_var(at);
	if (at < ROUTE_BYTES) {
		s->name.text[at] = c;
		s->name_length = at + 1;
	}
}

/* Starts `name` afresh, with the method and the host if routes are divided by them. */
__noinline int begin_name(struct route_scratch *s)
{
	if (!s)
		return 0;
	__builtin_memset(&s->name, 0, sizeof(s->name));
	s->name_length = 0;
	if (READ_ONCE(by_method) && s->method) {
		for (u32 i = 0; i < 8 && (u8)(s->method >> 8 * i); i++)
			append_to_name(s, s->method >> 8 * i);
		append_to_name(s, ' ');
	}
	for (u32 i = 0; i < ROUTE_BYTES && READ_ONCE(by_host) && text_byte(s, i, true); i++)
		append_to_name(s, text_byte(s, i, true));
	if ((READ_ONCE(by_method) && !s->method) || (READ_ONCE(by_host) && !s->host[0]))
		tally(TALLY_RULE_UNDECIDED, 1);
	return 0;
}

/* Adds the first segments of the path, from `path_at`, to `name`. Returns false if the text ran out first. */
__noinline int append_segments(struct route_scratch *s)
{
	if (!s)
		return false;
	s->segments = 0;
	for (u32 i = 0; i < ROUTE_BYTES; i++) {
		u32 at = READ_ONCE(s->path_at) + i;
		u8 c = text_byte(s, at, false);

		if (!c)
			return at < s->length;
		if (c == '/' && ++READ_ONCE(s->segments) > READ_ONCE(route_depth))
			return true;
		append_to_name(s, c);
	}
	return true;
}

/* Returns the route of the path in `line`, which holds either the whole path or as much as fits. */
__noinline int route_of_path(struct route_scratch *s)
{
	int route;

	if (!s)
		return ROUTE_OTHER;
	route = READ_ONCE(route_rule_count) ? route_by_rules(s) : -1;
	if (route >= 0 && !READ_ONCE(by_method) && !READ_ONCE(by_host))
		return route;
	begin_name(s);
	if (route >= 0)
		s->name.parent = route;
	else
		append_segments(s);
	return number_of_route(s);
}
