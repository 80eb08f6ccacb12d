/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Matches a request's method, host and path against the user's --route rules, which give names to classes of
 * requests (routes).
 */
#pragma once

#include "common.h"

/* These three limits trade the longest text that can be matched against a probe's time and verifier work. */
#define LINE_BYTES 128 /* the most that is read of a path, a request line or a host */
#define HEADER_BYTES 1024 /* how far into an HTTP/1 header the Host field is looked for */
#define MATCH_STEPS 256 /* the most steps in matching one pattern, backtracking included */
#define NO_STAR 0xffff /* the value of `star_pattern_at` until the pattern has had a `*` */

u32 route_rule_count;
struct route_rule route_rules[MAX_ROUTE_RULES];

/*
 * What has been read of one request, and the state of the matcher. Positions are kept in map memory, where
 * the verifier does not track their every value.
 */
struct route_scratch {
	u8 line[LINE_BYTES]; /* the path, or the start of an HTTP/1 request */
	u8 host[LINE_BYTES]; /* empty where it is not known */
	u64 method; /* the method's first eight letters, or 0 where it is not known */
	struct route_name name;
	u32 name_length; /* the bytes of `name.text` that are filled in */
	u32 segments; /* the segments of the path that `name` has reached */
	u32 unnumbered; /* the hash of `name` if that was last refused a number, or else 0 */
	u32 path_at; /* where the path starts in `line` */
	u32 length; /* the bytes of `line` that are filled in */
	u32 is_raw_http; /* whether `line` is raw HTTP/1 text, in which a space ends the path */
	u32 text_at; /* the matcher's position in the path or the host */
	u32 pattern_at;
	u32 star_text_at; /* where the text that the last `*` covers ends, for backtracking */
	u32 star_pattern_at; /* the position in the pattern after the last `*` */
};

enum match { MATCH_NO, MATCH_YES, MATCH_UNFINISHED };

/*
 * Returns one byte of the path, or of the host in lower case. Returns 0 where either ends, which is before
 * any query or port.
 */
static __always_inline u8 text_byte(struct route_scratch *s, u32 at, bool in_host)
{
	u8 c = in_host ? s->host[at % LINE_BYTES] : s->line[at % LINE_BYTES];

	if (in_host)
		return c <= ' ' || c == ':' ? 0 : c | (c >= 'A' && c <= 'Z' ? 0x20 : 0);
	return at >= s->length || c == '?' || c == '#' || c == ';' || (s->is_raw_http && c <= ' ') ? 0 : c;
}

/*
 * Takes one step of a glob match against rule `index`. A `*` stands for any text within one path segment. A
 * path matches a pattern that covers its first segments.
 */
__noinline int match_step(struct route_scratch *s, u32 index, bool in_host)
{
	struct route_rule *rule = &route_rules[index % MAX_ROUTE_RULES];
	u8 *pattern = in_host ? rule->host : rule->path, wanted, c;
	u32 at;

	if (!s || READ_ONCE(s->text_at) >= LINE_BYTES)
		return MATCH_NO;
	at = READ_ONCE(s->pattern_at);
	wanted = pattern[at % PATTERN_BYTES];
	c = text_byte(s, READ_ONCE(s->text_at), in_host);
	if (wanted == '*') {
		s->pattern_at = s->star_pattern_at = at + 1;
		s->star_text_at = s->text_at;
	} else if (!wanted && (!c || c == '/' || pattern[(at - 1) % PATTERN_BYTES] == '/')) {
		return MATCH_YES;
	} else if (wanted == c) {
		s->pattern_at++;
		s->text_at++;
	} else {
		c = text_byte(s, READ_ONCE(s->star_text_at), in_host);
		if (s->star_pattern_at == NO_STAR || !c || c == '/')
			return MATCH_NO;
		s->text_at = ++s->star_text_at;
		s->pattern_at = s->star_pattern_at;
	}
	return MATCH_UNFINISHED;
}

__noinline int matches(struct route_scratch *s, u32 index, bool in_host)
{
	if (!s)
		return false;
	s->text_at = in_host ? 0 : s->path_at;
	s->pattern_at = 0;
	s->star_pattern_at = NO_STAR;
	for (u32 i = 0; i < MATCH_STEPS; i++) {
		int result = match_step(s, index, in_host);

		if (result != MATCH_UNFINISHED)
			return result == MATCH_YES;
	}
	return false;
}

/* The rule's route, or -1 if it does not apply. */
static __always_inline int try_rule(struct route_scratch *s, u32 index)
{
	struct route_rule *rule = &route_rules[index % MAX_ROUTE_RULES];

	if (!s || (rule->method && s->method && rule->method != s->method) ||
	    (rule->path[0] && !matches(s, index, false)) ||
	    (rule->host[0] && s->host[0] && !matches(s, index, true)))
		return -1;
	if ((rule->method && !s->method) || (rule->host[0] && !s->host[0])) {
		tally(TALLY_RULE_UNDECIDED, 1);
		return -1;
	}
	return rule->route;
}

/*
 * Returns the route of the first rule that applies, or -1. The function is inlined because Linux 6.1 allows
 * only eight nested BPF calls.
 */
static __always_inline int route_by_rules(struct route_scratch *s)
{
	for (u32 i = 0; s && i < MAX_ROUTE_RULES && i < READ_ONCE(route_rule_count); i++) {
		int route = try_rule(s, i);

		if (route >= 0)
			return route;
	}
	return -1;
}
