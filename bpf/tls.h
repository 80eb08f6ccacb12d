/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Starts and ends HTTP/1 requests on an encrypted connection, with no help from the server's own code.
 *
 * A request starts with the first record of data that a client sends after the server's last write. Nothing shows which
 * write ends the response, so the account stays open until the next request or the close, or until `sweep.h` ends it.
 *
 * The request's text is read at a later move (a socket call, a sleep or a uprobe's hit), once the server has
 * decrypted it. It is then in the buffer that SSL_read was given, if that function is probed. Otherwise it
 * may be where the record was, since most libraries decrypt in place. Where the server's parser has been
 * found, a request starts there instead, with its text at hand.
 */
#pragma once

#include "wire.h"
#include "witness.h"

/* A record's payload is its text and at least 16 bytes more, and "GET / HTTP/1.0" with its line ends has 18. */
#define SHORTEST_REQUEST_RECORD 34
/* A write of this much or less is an alert or "100 Continue", with the 29 bytes that TLS 1.2 adds. */
#define LONGEST_INTERIM_WRITE 54
/* TLS 1.2's last message of a handshake is no longer than this with any cipher, and a client's first is longer. */
#define LONGEST_FINISHED_RECORD 96
/* With AES-GCM, a TLS 1.2 payload starts with a nonce of this length. */
#define EXPLICIT_NONCE_BYTES 8
#define MAX_RECORDS_IN_READ 6 /* enough for a client's last flight of the handshake, and its first request */

enum tls_phase { PHASE_DATA, PHASE_HANDSHAKE, PHASE_CIPHER_CHANGED };

/* Whether a request counts even if its text can't be read, although the server has not yet shown that it speaks HTTP. */
u32 counts_unread;
/* Whether the server's parser is probed. */
u32 has_parser;

static __always_inline bool counts_if_unread(void)
{
	return READ_ONCE(counts_unread) || READ_ONCE(traffic_seen) & 1 << TRAFFIC_PLAIN;
}

/* Follows the handshake through the records that start in a read, and notes in the move one that may be a request. */
__noinline int find_request_record(struct next_move *move, struct connection *connection, u64 bytes_sent)
{
	u64 at = 0;

	for (u32 i = 0; move && connection && i < MAX_RECORDS_IN_READ; i++) {
		u64 header = word_at(move->bytes.address + at), phase = READ_ONCE(connection->phase);
		u32 length = record_length(header);

		if (at + RECORD_HEADER_BYTES > move->bytes.length || !is_tls_record(header))
			break;
		at += RECORD_HEADER_BYTES;
		if ((u8)header == RECORD_CHANGE_CIPHER) {
			connection->phase = PHASE_CIPHER_CHANGED;
		} else if ((u8)header == RECORD_HANDSHAKE) {
			connection->phase =
				phase == PHASE_CIPHER_CHANGED && length <= LONGEST_FINISHED_RECORD ? PHASE_DATA : PHASE_HANDSHAKE;
		} else if (phase != PHASE_DATA) {
			connection->phase = PHASE_DATA; /* TLS 1.3 ends its handshake in a record that looks like data. */
		} else if ((u8)header == RECORD_DATA && length >= SHORTEST_REQUEST_RECORD &&
			   connection->request_turn != bytes_sent + 1) {
			move->follows_answer = bytes_sent + 1 - connection->request_turn > LONGEST_INTERIM_WRITE;
			connection->request_turn = bytes_sent + 1;
			move->record = (struct bytes){ .address = move->bytes.address + at, .length = length };
			break;
		}
		at += length;
	}
	return 0;
}

/*
 * Notes a read from a client. `request` is the connection's open account, or NULL. Returns whether a request
 * began.
 */
__noinline int read_encrypted(struct thread *t, struct request *request)
{
	struct next_move *move;

	if (!t)
		return false;
	move = &t->slice.move;
	/* A thread can read the next request before the one that wrote the response has returned from its call. */
	if (request && move->record.length && move->follows_answer && !request->has_library && !request->responded_ns)
		request->responded_ns = t->waits.span_end_ns;
	if (request && (!move->record.length || !request->responded_ns)) {
		request->bytes_left -= move->result;
		return false;
	}
	finish_account(t, request, move->context);
	if (!admit_without_route(t, ACCOUNT_ENCRYPTED, t->waits.span_end_ns))
		return false;
	t->request.has_library = t->slice.plaintext;
	t->request.plaintext.address = t->slice.plaintext ?: move->record.address;
	t->request.plaintext.length = move->record.length;
	t->request.bytes_left = move->record.address + move->record.length - (move->bytes.address + move->result);
	store_account(t, move->context);
	return true;
}

/* Begins the request that the parser is looking at, unless a read or an earlier look has shown that already. */
static __always_inline void begin_parsed(struct thread *t, struct request *account)
{
	struct next_move *move = &t->slice.move;

	if (t->slice.has_read_request || (account && (account->kind != ACCOUNT_ENCRYPTED || !account->responded_ns)))
		return;
	finish_account(t, account, move->context);
	begin_from_text(t, ACCOUNT_ENCRYPTED, t->waits.span_start_ns, 0);
}

/* Whether some text starts HTTP/2's preface, or a frame that holds all the headers of a client's stream. */
static __always_inline bool is_http2(u64 address)
{
	const u64 headers_mask = 0xff04ff0000ff, headers_frame = 0x000401000000;
	u64 word = word_at(address);

	return word == WORD("PRI * HT") || ((word & headers_mask) == headers_frame && word_at(address + 8) & 1);
}

/* Reads the route of the request with this key, if its first record has been read and so decrypted. Returns whether it did. */
__noinline int read_decrypted_route(struct thread *t, u64 key)
{
	struct request *request = t ? find_request(t, key) : NULL;
	struct bytes text;
	int route;

	if (!t || !request || request->kind != ACCOUNT_ENCRYPTED || !request->lacks_route || request->bytes_left > 0)
		return 0;
	text = request->plaintext;
	if (!opens_request(opening_of(text.address, text.length))) {
		if (is_http2(text.address) || (!request->has_library && is_http2(text.address + EXPLICIT_NONCE_BYTES)))
			return mark_multiplexed(t, key);
		text.address += EXPLICIT_NONCE_BYTES;
		if (request->has_library || !opens_request(opening_of(text.address, text.length)))
			text.length = 0;
	}
	/* A runtime may put the reader aside before it has decrypted the record, so there is time until the response. */
	if (!text.length && !request->has_library && !request->responded_ns)
		return 0;
	if (!text.length && (request->has_library || !counts_if_unread())) {
		drop_account(t, request, key);
		return 0;
	}
	if (text.length)
		note_traffic(TRAFFIC_PLAIN);
	route = route_of_request_line(&t->scratch, text.address, text.length);
	request->plaintext = text;
	give_route(t, request, key, route == ROUTE_INCOMPLETE ? tally_unreadable(&t->scratch) : route);
	return true;
}

/*
 * Notes a write to a client. A burst of probing does not wait for a request that has been answered, since its
 * end may never show.
 */
static __always_inline void write_encrypted(struct thread *t, struct request *request)
{
	request->status = request->status ?: t->slice.status;
	if (request->has_library && !request->status)
		return;
	if (!request->responded_ns && (request->status || t->slice.move.result > LONGEST_INTERIM_WRITE)) {
		remove_from_in_flight(request->admission);
		request->admission = ADMIT_ALWAYS;
	} else if (t->slice.move.result <= LONGEST_INTERIM_WRITE) {
		return;
	}
	request->responded_ns = t->waits.span_end_ns;
}

/* Notes a call of a TLS library. It is no move, since the socket call that it leads to is one. */
static __always_inline void note_library_call(struct thread *t, struct site *site, u64 buffer)
{
	u32 status;

	if (site->actions & ACTION_DECRYPT) {
		t->slice.plaintext = buffer;
		return;
	}
	status = status_in(word_at(buffer), word_at(buffer + 8));
	if (is_final(status))
		t->slice.status = status;
}
