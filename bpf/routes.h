/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Reads from the target's memory what decides a request's route, which is its class of requests. A site is a probed
 * instruction.
 */
#pragma once

#include "route_names.h"

#define ROUTE_INCOMPLETE (-1) /* too little of the request has arrived to tell its route */
#define MAX_SITES 4096 /* sites over all builds of the target; a generous bound, since each is small */
#define MAX_PATH_BYTES (1 << 20) /* a greater length is taken for a misread field, not a real path */

/* The sites, indexed by the uprobe's attach cookie. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_SITES);
	__type(key, u32);
	__type(value, struct site);
} cl_sites SEC(".maps");

static __always_inline bool read_text(u8 *to, u64 address, u64 length, u64 max_length)
{
	barrier_var(length);
	if (length > max_length)
		length = max_length;
	return !bpf_probe_read_user(to, length, (void *)address);
}

static __always_inline bool read_line(struct route_scratch *s, u64 address, u64 length, bool is_raw_http)
{
	s->length = length < LINE_BYTES ? length : LINE_BYTES;
	s->is_raw_http = is_raw_http;
	s->method = s->host[0] = s->path_at = s->unnumbered = 0;
	return length && length < MAX_PATH_BYTES && read_text(s->line, address, length, LINE_BYTES);
}

__noinline int read_host(struct route_scratch *s, u64 address, u64 length)
{
	if (s && length < LINE_BYTES && read_text(s->host, address, length, LINE_BYTES - 1))
		s->host[length % LINE_BYTES] = 0;
	return 0;
}

/* Keeps the method's first eight letters. A usual method gets its first letter back, if that was read by itself. */
__noinline int set_method(struct route_scratch *s, u64 letters, u64 length)
{
	const u64 usual[] = { WORD("GET"), WORD("HEAD"), WORD("POST"), WORD("PUT"), WORD("PATCH"), WORD("DELETE") };
	u64 method = length >= 8 ? letters : letters & ((1ULL << 8 * length) - 1);

	if (!s)
		return 0;
	s->method = method;
#pragma unroll
	for (u32 i = 0; i < sizeof(usual) / sizeof(*usual); i++)
		if (method == usual[i] >> 8)
			s->method = usual[i];
	return 0;
}

/* Moves `path_at` to the next `wanted` byte. The function is global so that it is verified only once. */
__noinline int seek_byte(struct route_scratch *s, u32 length, u8 wanted)
{
	if (!s)
		return false;
	for (u32 i = 0; i < LINE_BYTES; i++) {
		u32 at = READ_ONCE(s->path_at);

		if (at >= length)
			break;
		if (s->line[at % LINE_BYTES] == wanted)
			return true;
		s->path_at = at + 1;
	}
	return false;
}

static __always_inline s32 tally_unreadable(struct route_scratch *s)
{
	if (s)
		s->unnumbered = 0;
	tally(TALLY_ROUTE_UNREADABLE, 1);
	return ROUTE_OTHER;
}

/*
 * Whether the path in `line`, as a client sent it, has an escape, a dot segment or an empty segment that could
 * change its route. By default only the first segment's escapes can.
 */
__noinline int needs_decoding(struct route_scratch *s)
{
	u32 segment_matters = true;

	for (u32 i = 1; s && i < LINE_BYTES && i < READ_ONCE(s->length); i++) {
		u8 before = s->line[i - 1], c = s->line[i];

		if (c == '?')
			break;
		if ((before == '/' && c == '.') ||
		    (segment_matters && (c == '%' || (before == '/' && c == '/'))))
			return true;
		if (c == '/')
			segment_matters = needs_whole_line();
	}
	return false;
}

/*
 * Reads the original path of a request whose strings are each a length and a pointer. The decoded path
 * changes as the request is rewritten or redirected, so where it has moved, the client's own text is read if
 * that will do.
 */
static __always_inline bool read_first_path(struct route_scratch *s, struct site *site, u64 request)
{
	u64 decoded[2], raw[2];

	if (bpf_probe_read_user(decoded, sizeof(decoded), (void *)request + site->route_offset))
		return false;
	if (site->raw_path_offset &&
	    !bpf_probe_read_user(raw, sizeof(raw), (void *)request + site->raw_path_offset) &&
	    raw[1] != decoded[1] && read_line(s, raw[1], raw[0], false) && s->line[0] == '/' && !needs_decoding(s))
		return true;
	return read_line(s, decoded[1], decoded[0], false) && s->line[0] == '/';
}

/* Reads the route from fields that are each a length and a pointer, as in NGINX's request. */
__noinline int route_of_fields(struct route_scratch *s, struct site *site, u64 request)
{
	u64 string[2], letters;

	if (!s || !site || !read_first_path(s, site, request))
		return tally_unreadable(s);
	if (needs_whole_line()) {
		if (site->host_offset &&
		    !bpf_probe_read_user(string, sizeof(string), (void *)request + site->host_offset))
			read_host(s, string[1], string[0]);
		if (site->method_offset &&
		    !bpf_probe_read_user(string, sizeof(string), (void *)request + site->method_offset) &&
		    !bpf_probe_read_user(&letters, sizeof(letters), (void *)string[1]))
			set_method(s, letters, string[0]);
	}
	return route_of_path(s);
}

/*
 * Whether an NGINX request shares its connection with others, judged by the major version in its protocol
 * string, such as "HTTP/2.0". The string's pointer follows its 8-byte length.
 */
static __always_inline bool is_multiplexed(struct site *site, u64 request)
{
	u64 text = 0;
	u8 major = 0;

	if (site->protocol_offset &&
	    !bpf_probe_read_user(&text, sizeof(text), (void *)request + site->protocol_offset + 8))
		bpf_probe_read_user(&major, 1, (void *)text + 5);
	return major == '2' || major == '3';
}

/*
 * Reads the route from a Rust URI's path and authority, each a pointer and a length. The compiler chooses
 * their order, so the one that starts with a slash is taken for the path.
 */
__noinline int route_of_slices(struct route_scratch *s, struct site *site, u64 header)
{
	u64 first[2], second[2];

	if (!s || !site || bpf_probe_read_user(first, sizeof(first), (void *)header + site->route_offset) ||
	    bpf_probe_read_user(second, sizeof(second), (void *)header + site->host_offset))
		return tally_unreadable(s);
	if (read_line(s, first[0], first[1], false) && s->line[0] == '/')
		read_host(s, second[0], second[1]);
	else if (read_line(s, second[0], second[1], false) && s->line[0] == '/')
		read_host(s, first[0], first[1]);
	else
		return tally_unreadable(s);
	return route_of_path(s);
}

/* Reads the route from a USDT mark's text, which is either a path or the route's own name. */
__noinline int route_of_text(struct route_scratch *s, u64 address, u64 length)
{
	if (!s || !read_line(s, address, length, false) || !s->line[0])
		return tally_unreadable(s);
	if (s->line[0] == '/')
		return route_of_path(s);
	__builtin_memset(&s->name, 0, sizeof(s->name));
	read_text(s->name.text, address, length, ROUTE_BYTES);
	return number_of_route(s);
}

/* Returns where the Host field's value starts in one piece of an HTTP/1 header, or 0, or -1 if the header ends first. */
__noinline int find_host(struct route_scratch *s, u64 address, u64 length)
{
	const u64 wanted = 0x0a686f73743a, lower_case = 0x2020202000; /* "\nhost:" */
	u64 last_bytes = 0;

	if (!s || !read_text(s->host, address, length, LINE_BYTES))
		return -1;
	for (u32 i = 0; i < LINE_BYTES && i < length; i++) {
		last_bytes = last_bytes << 8 | s->host[i];
		if (((last_bytes & 0xffffffffffff) | lower_case) == wanted)
			return i + 1;
		if ((last_bytes & 0xffff) == 0x0a0d || (last_bytes & 0xffff) == 0x0a0a)
			return -1;
	}
	return 0;
}

/* Finds the Host field in an HTTP/1 header, a piece at a time, and reads its value into `host`. */
__noinline int read_host_field(struct route_scratch *s, u64 address, u64 length)
{
	/* The pieces overlap, so that none splits the field's name. */
	for (u64 piece = 0; s && piece < HEADER_BYTES && piece < length; piece += LINE_BYTES - 8) {
		s64 at = find_host(s, address + piece, length - piece);
		u8 first = 0;

		s->host[0] = 0;
		if (at < 0)
			break;
		if (!at)
			continue;
		at += piece;
		bpf_probe_read_user(&first, 1, (void *)address + at);
		at += first == ' ';
		return at < length ?
			read_host(s, address + at, length - at < LINE_BYTES ? length - at : LINE_BYTES - 1) :
			0;
	}
	return 0;
}

/* Reads the route from the bytes of an HTTP/1 request, which may have arrived only in part. */
__noinline int route_of_request_line(struct route_scratch *s, u64 address, u64 total_length)
{
	u32 length, path_at;
	bool found;

	if (!s || !read_line(s, address, total_length, true))
		return total_length ? tally_unreadable(s) : ROUTE_INCOMPLETE;
	length = READ_ONCE(s->length);
	found = seek_byte(s, length, ' ');
	set_method(s, *(u64 *)s->line, s->path_at++);
	if (found && s->path_at < length && s->line[s->path_at % LINE_BYTES] != '/') {
		if ((s->line[s->path_at % LINE_BYTES] | 0x20) != 'h')
			return ROUTE_OTHER; /* `OPTIONS *` and CONNECT have no path. */
		/* In the absolute form, `http://host/path`, the path starts at the third slash. */
		seek_byte(s, length, '/');
		s->path_at += 2;
		found = seek_byte(s, length, '/');
	}
	if (found && !needs_whole_line()) {
		begin_name(s);
		if (append_segments(s))
			return number_of_route(s);
	}
	/* Only a line that has ended, or that fills the buffer, is whole. */
	path_at = s->path_at;
	s->path_at = 0;
	if (length < LINE_BYTES && !seek_byte(s, length, '\n'))
		return ROUTE_INCOMPLETE;
	s->path_at = path_at;
	if (!found)
		return ROUTE_OTHER;
	if (needs_host())
		read_host_field(s, address, total_length);
	return route_of_path(s);
}
