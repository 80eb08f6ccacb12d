/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Finds where HTTP/1 messages start and end, in the bytes that a proxy reads and writes. The rules for a body's
 * length are those of RFC 9112, section 6.3.
 */
#pragma once

#include "socket_calls.h"

/* The longest head of a response that is read, which is twice NGINX's default limit for an upstream's. */
#define HEAD_BYTES 8192
/*
 * A head is searched in steps that each end at a line's end, or after this many 8-byte words. The value is a
 * judgement: most lines take one step, and the verifier has only a short loop to check.
 */
#define WORDS_IN_STEP 16
/* Enough for HEAD_BYTES in 128 lines, a round figure. The end of a head that needs more is not found. */
#define MAX_STEPS 192
/* The characters read of a Content-Length, spaces included. A round figure: 15 digits reach nearly 1 PB. */
#define MAX_DIGITS 16
/* A method and its space must fit in this many bytes. A round figure, twice what "OPTIONS " takes. */
#define LONGEST_METHOD 16
/* The most pieces of one write that are read. Varnish makes two of each field. */
#define MAX_PIECES 256

/* What is left of a response is a number of bytes, or else one of these. */
enum { BODY_CHUNKED = -1, BODY_UNTIL_CLOSE = -2 };

#define EACH_BYTE(value) ((value) * 0x0101010101010101ULL)

/* Whether `word` starts with the text, which has under eight bytes. */
#define STARTS_WITH(word, text) (((word) & ((1ULL << 8 * (sizeof(text) - 1)) - 1)) == WORD(text))

/* The search of one message's head. Positions are kept in map memory, where the verifier does not track them. */
struct message_head {
	u8 text[2 * HEAD_BYTES]; /* The verifier can't tell that only half is used. */
	u32 length;
	u32 at;
	s64 body; /* the length of the body, or a `BODY_` value */
	u64 unread; /* the bytes of the call that lie in pieces not yet reached */
	struct bytes piece; /* the piece that was last reached */
};

/* The programs on socket calls never nest on a CPU, so they share a buffer. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct message_head);
} cl_heads SEC(".maps");

enum opening { OPENING_OTHER, OPENING_REQUEST, OPENING_HEAD_REQUEST, OPENING_TLS_RECORD };

/* A TLS record has a header of five bytes: its type, a version that is 3.1 or 3.3, and the length of its payload. */
enum { RECORD_CHANGE_CIPHER = 20, RECORD_HANDSHAKE = 22, RECORD_DATA = 23 };
#define RECORD_HEADER_BYTES 5

static __always_inline bool is_tls_record(u64 header)
{
	return (header & 0xfdfffc) == 0x010314;
}

static __always_inline u32 record_length(u64 header)
{
	return __builtin_bswap16(header >> 24);
}

/*
 * Returns the `enum opening` of some bytes from a client. A request is a method, a space and a target. Go's server may
 * have read the first letter by itself, while it watched for the client to leave.
 */
__noinline int opening_of(u64 address, u64 length)
{
	union {
		u8 text[LONGEST_METHOD + 8];
		u64 word;
	} start;

	if (!length || bpf_probe_read_user(&start, sizeof(start), (void *)address))
		return OPENING_OTHER;
	if (is_tls_record(start.word))
		return OPENING_TLS_RECORD;
	if (STARTS_WITH(start.word, "HEAD ") || STARTS_WITH(start.word, "EAD "))
		return OPENING_HEAD_REQUEST;
	if (start.word == WORD("CONNECT ") || start.word == WORD("OPTIONS "))
		return OPENING_REQUEST;
#pragma unroll
	for (u32 i = 0; i < LONGEST_METHOD; i++) {
		u8 *next = &start.text[i + 1];

		if (start.text[i] == ' ' && i >= 2 && i + 1 < length)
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

static __always_inline u64 word_of(struct message_head *head, u32 at)
{
	at %= HEAD_BYTES;
	barrier_var(at);
	return *(u64 *)&head->text[at % HEAD_BYTES];
}

/* Reads the number that follows the name of the Content-Length field. */
__noinline int read_content_length(struct message_head *head)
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
__noinline int step_through_head(struct message_head *head)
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

/* The status of a response that starts with these two words, or 0 if none does. */
static __always_inline u32 status_in(u64 first, u64 second)
{
	if (!STARTS_WITH(first, "HTTP/1."))
		return 0;
	return (second >> 8 & 15) * 100 + (second >> 16 & 15) * 10 + (second >> 24 & 15);
}

/* An interim response is followed by another, unless it switches protocols. */
static __always_inline bool is_final(u32 status)
{
	return status >= 200 || status == 101;
}

/* Moves on to the piece that is listed at `address`, and copies it until `text` has `wanted` bytes. */
__noinline int take_piece(struct message_head *head, u64 address, u64 wanted)
{
	u64 at, length;

	if (!head || (address && bpf_probe_read_user(&head->piece, sizeof(head->piece), (void *)address)))
		return false;
	head->piece.length = head->piece.length < head->unread ? head->piece.length : head->unread;
	head->unread -= head->piece.length;
	at = head->length;
	length = wanted <= at ? 0 : head->piece.length < wanted - at ? head->piece.length : wanted - at;
	barrier_var(at);
	barrier_var(length);
	if (at > HEAD_BYTES || length > HEAD_BYTES ||
	    bpf_probe_read_user(&head->text[at], length, (void *)head->piece.address))
		return false;
	head->length += length;
	return true;
}

static __always_inline struct message_head *scratch_head(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&cl_heads, &zero);
}

/*
 * Copies up to `wanted` of the `total` bytes that a call has moved, and leaves its last piece in `piece`. `vector` lists
 * the pieces, or is 0 if `first` is the only one.
 */
__noinline int gather(struct message_head *head, struct bytes *first, u64 vector, u64 total, u64 wanted)
{
	if (!head || !first)
		return false;
	head->length = 0;
	head->unread = total;
	head->piece = *first;
	if (!take_piece(head, 0, wanted))
		return false;
	for (u32 i = 1; vector && i < MAX_PIECES && READ_ONCE(head->unread); i++)
		if (!take_piece(head, vector + i * sizeof(struct bytes), wanted))
			return false;
	return true;
}

/* Leaves the head's length in `at`, and its body's in `body`. Returns false if the text has no whole head. */
__noinline int measure_head(struct message_head *head)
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
