/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reads a request's route from the target, and gives each distinct one a small number. */
#pragma once

#include "common.h"

#define ROUTE_OTHER 0
#define ROUTE_INCOMPLETE (-1)
#define LINE_BYTES 128

const volatile u32 route_cap = 1;
u32 routes_used;

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct route_name);
	__type(value, u32);
} cl_routes SEC(".maps");

struct route_scratch {
	u8 line[LINE_BYTES];
	struct route_name name;
	u32 at; /* kept in memory, where the verifier does not track its every value */
};

static __always_inline u32 intern_route(struct route_name *found)
{
	/* Linux 6.1 takes no map key from a global function's argument. */
	struct route_name copy = *found, *name = &copy;
	u32 *known = bpf_map_lookup_elem(&cl_routes, name), id;

	if (known)
		return *known;
	if (READ_ONCE(routes_used) < route_cap) {
		id = __sync_fetch_and_add(&routes_used, 1);
		if (id < route_cap)
			bpf_map_update_elem(&cl_routes, name, &id, BPF_NOEXIST);
		/* Another CPU may have added the same name first. */
		known = bpf_map_lookup_elem(&cl_routes, name);
		if (known)
			return *known;
	}
	tally(TALLY_ROUTE_TABLE_FULL, 1);
	return ROUTE_OTHER;
}

static __always_inline bool read_line(struct route_scratch *s, u64 address, u64 *length)
{
	u64 wanted = *length;

	barrier_var(wanted);
	if (wanted > LINE_BYTES)
		wanted = LINE_BYTES;
	*length = wanted;
	return !bpf_probe_read_user(s->line, wanted, (void *)address);
}

/* Moves `at` to the next `wanted` byte. A global function, so that it is verified once. */
__noinline int seek(struct route_scratch *s, u32 length, u8 wanted)
{
	if (!s)
		return false;
	for (u32 i = 0; i < LINE_BYTES; i++) {
		u32 at = READ_ONCE(s->at);

		if (at >= length)
			break;
		if (s->line[at % LINE_BYTES] == wanted)
			return true;
		s->at = at + 1;
	}
	return false;
}

/* Copies the path's first segment from `at`. Returns whether its end was seen. */
__noinline int copy_segment(struct route_scratch *s, u32 length, bool raw)
{
	if (!s)
		return false;
	__builtin_memset(&s->name, 0, sizeof(s->name));
	for (u32 i = 0; i < ROUTE_BYTES; i++) {
		u32 at = READ_ONCE(s->at) + i;
		u8 c = s->line[at % LINE_BYTES];

		if (at >= length)
			return false;
		if ((c == '/' && i) || c == '?' || c == '#' || c == ';' || (raw && c <= ' '))
			return true;
		s->name.text[i] = c;
	}
	return true;
}

/* From a length and a pointer, as in NGINX's `r->uri`. */
static __always_inline s32 route_of_counted_string(struct route_scratch *s, u64 address)
{
	u64 string[2];

	if (bpf_probe_read_user(string, sizeof(string), (void *)address) || !string[0] ||
	    !read_line(s, string[1], &string[0]) || s->line[0] != '/') {
		tally(TALLY_ROUTE_UNREADABLE, 1);
		return ROUTE_OTHER;
	}
	s->at = 0;
	copy_segment(s, string[0], false);
	return intern_route(&s->name);
}

/* From the bytes of an HTTP/1 request, which may have arrived only in part. */
static __always_inline s32 route_of_request_line(struct route_scratch *s, u64 address, u64 length)
{
	bool found;

	if (!read_line(s, address, &length)) {
		tally(TALLY_ROUTE_UNREADABLE, 1);
		return ROUTE_OTHER;
	}
	s->at = 0;
	found = seek(s, length, ' ');
	s->at++;
	if (found && s->at < length && s->line[s->at % LINE_BYTES] != '/') {
		if ((s->line[s->at % LINE_BYTES] | 0x20) != 'h')
			return ROUTE_OTHER; /* `OPTIONS *`, CONNECT */
		/* The absolute form: the path starts at the third slash. */
		seek(s, length, '/');
		s->at += 2;
		found = seek(s, length, '/');
	}
	if (found && copy_segment(s, length, true))
		return intern_route(&s->name);
	return length < LINE_BYTES && s->line[(length - 1) % LINE_BYTES] != '\n' ? ROUTE_INCOMPLETE : ROUTE_OTHER;
}
