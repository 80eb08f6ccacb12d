/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Finds where HTTP/1 messages start and end, in the bytes that a proxy reads and writes. The rules for a body's
 * length are those of RFC 9112, section 6.3.
 */
#pragma once

#include "socket_calls.h"

/* The longest head of a response that is read, which is twice NGINX's default limit for an upstream's. */
#define HEAD_BYTES 8192
/* A head is searched in steps that each end at a line's end, or after this many words. */
#define WORDS_IN_STEP 16
#define MAX_STEPS 192
#define MAX_DIGITS 16
#define LONGEST_METHOD 16

/* What is left of a response is a number of bytes, or else one of these. */
enum { BODY_CHUNKED = -1, BODY_UNTIL_CLOSE = -2 };

/* The first eight bytes of a string, as a little-endian word. */
#define WORD(text) (*(u64 *)(text "\0\0\0\0\0\0\0\0"))
#define EACH_BYTE(value) ((value) * 0x0101010101010101ULL)

/* Whether `word` starts with the text, which has under eight bytes. */
#define STARTS_WITH(word, text) (((word) & ((1ULL << 8 * (sizeof(text) - 1)) - 1)) == WORD(text))

/* The search of one response's head. Positions are kept in map memory, where the verifier does not track them. */
struct response_head {
	u8 text[HEAD_BYTES + 16]; /* The spare bytes let two words be read from any position. */
	u32 length;
	u32 at;
	s64 body; /* the length of the body, or a `BODY_` value */
};

/* The programs on socket calls never nest on a CPU, so they share a buffer. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct response_head);
} cl_heads SEC(".maps");

enum opening { OPENING_OTHER, OPENING_REQUEST, OPENING_HEAD_REQUEST, OPENING_TLS_RECORD };

/* Returns the `enum opening` of some bytes from a client. A request is a method, a space and a target. */
__noinline int opening_of(u64 address, u64 length)
{
	union {
		u8 text[LONGEST_METHOD + 8];
		u64 word;
	} start;

	if (!length || bpf_probe_read_user(&start, sizeof(start), (void *)address))
		return OPENING_OTHER;
	/* A record starts with its type, from 20 to 23, and a version that is 3.1 or 3.3. */
	if ((start.word & 0xfdfffc) == 0x010314)
		return OPENING_TLS_RECORD;
	if (STARTS_WITH(start.word, "HEAD "))
		return OPENING_HEAD_REQUEST;
	if (start.word == WORD("CONNECT ") || start.word == WORD("OPTIONS "))
		return OPENING_REQUEST;
#pragma unroll
	for (u32 i = 0; i < LONGEST_METHOD; i++) {
		u8 *next = &start.text[i + 1];

		if (start.text[i] == ' ' && i >= 3 && i + 1 < length)
			return next[0] == '/' || (next[0] == 'h' && next[1] == 't') ? OPENING_REQUEST : OPENING_OTHER;
		if (start.text[i] < 'A' || start.text[i] > 'Z')
			break;
	}
	return OPENING_OTHER;
}

static __always_inline bool opens_request(u32 opening)
{
	return opening == OPENING_REQUEST || opening == OPENING_HEAD_REQUEST;
}

static __always_inline u64 word_of(struct response_head *head, u32 at)
{
	at %= HEAD_BYTES;
	barrier_var(at);
	return *(u64 *)&head->text[at % HEAD_BYTES];
}

/* Reads the number that follows the name of the Content-Length field. */
__noinline int read_content_length(struct response_head *head)
{
	if (!head)
		return 0;
	head->body = 0;
	for (u32 i = 0; i < MAX_DIGITS; i++) {
		u8 c = word_of(head, READ_ONCE(head->at) + sizeof("content-length") + i);

		if (c >= '0' && c <= '9')
			head->body = READ_ONCE(head->body) * 10 + (c - '0');
		else if (c != ' ')
			break;
	}
	return 0;
}

/* Moves on to the next line, and notes a field there that frames the body. Returns true at the end of the head. */
__noinline int step_through_head(struct response_head *head)
{
	u64 line_feeds = 0, name, rest;

	if (!head)
		return false;
	for (u32 i = 0; i < WORDS_IN_STEP && !line_feeds; i++) {
		u64 word = word_of(head, READ_ONCE(head->at)) ^ EACH_BYTE('\n');

		/* This sets the top bit of the first byte that is 0, and of none before it. */
		line_feeds = (word - EACH_BYTE(1)) & ~word & EACH_BYTE(0x80);
		head->at += 8;
	}
	if (!line_feeds)
		return false;
	/* The product's top byte is the number of bytes that follow the first line feed in its word. */
	head->at -= ((line_feeds & -line_feeds) >> 7) * 0x0706050403020100ULL >> 56;
	name = word_of(head, READ_ONCE(head->at));
	if (STARTS_WITH(name, "\r\n")) {
		head->at += 2;
		return true;
	}
	name |= EACH_BYTE(0x20);
	rest = word_of(head, READ_ONCE(head->at) + 8) | EACH_BYTE(0x20);
	if (name == WORD("transfer") && rest == WORD("-encodin"))
		head->body = BODY_CHUNKED;
	else if (name == WORD("content-") && STARTS_WITH(rest, "length:") && head->body != BODY_CHUNKED)
		read_content_length(head);
	return false;
}

/* The status of a response that starts with this text, or 0 if none does. */
static __always_inline u32 status_in(struct response_head *head)
{
	u8 *digits = &head->text[sizeof("HTTP/1.1")];

	if (head->length < sizeof("HTTP/1.1 200") || !STARTS_WITH(word_of(head, 0), "HTTP/1."))
		return 0;
	return (digits[0] & 15) * 100 + (digits[1] & 15) * 10 + (digits[2] & 15);
}

/* Copies the bytes that may start a response. Returns NULL if they can't be read. */
static __always_inline struct response_head *read_head(struct bytes *bytes)
{
	u32 zero = 0;
	struct response_head *head = bpf_map_lookup_elem(&cl_heads, &zero);
	u64 length = bytes->length;

	barrier_var(length);
	if (length > HEAD_BYTES)
		length = HEAD_BYTES;
	if (!head || bpf_probe_read_user(head->text, length, (void *)bytes->address))
		return NULL;
	head->length = length;
	return head;
}

/* Leaves the head's length in `at`, and its body's in `body`. Returns false if the text has no whole head. */
__noinline int measure_head(struct response_head *head)
{
	if (!head)
		return false;
	head->at = 0;
	head->body = BODY_UNTIL_CLOSE;
	for (u32 i = 0; i < MAX_STEPS && READ_ONCE(head->at) < head->length; i++)
		if (step_through_head(head))
			return READ_ONCE(head->at) <= head->length;
	return false;
}

/* Whether the bytes end with a chunked body's last chunk, which is empty. */
static __always_inline bool ends_with_last_chunk(struct bytes *bytes)
{
	const u64 last_chunk = WORD("\r\n0\r\n\r\n"), size = sizeof("0\r\n\r\n") - 1;
	u64 end = bytes->address + bytes->length, tail = 0;

	if (bytes->length == size)
		return !bpf_probe_read_user(&tail, size, (void *)bytes->address) && tail == last_chunk >> 16;
	return bytes->length >= size + 2 && !bpf_probe_read_user(&tail, size + 2, (void *)end - size - 2) &&
	       tail == last_chunk;
}
