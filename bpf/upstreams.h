/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Finds which request a server is asking its upstream for, where nothing but the sockets can tell.
 *
 * A proxy usually passes on the method and the target as they came, so a question (a request to the upstream)
 * is matched by those. Requests that agree in them may change places, and they are of one route unless routes
 * are divided by host. A question that matches none goes to the request that its thread last began.
 */
#pragma once

#include "wire.h"

/* Requests whose lines collide here fall back on their thread. This many is several times those that wait at once. */
#define UNASKED_SLOTS 4096
#define MATCHED_BYTES 64 /* the most of a request's line that is compared */

/* The last request with each hash of its line that has not yet asked. Its account's `owner` is the one before it. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, UNASKED_SLOTS);
	__type(key, u32);
	__type(value, struct owner);
} cl_unasked SEC(".maps");

/* Hashes the method and the target in `head` by FNV-1a. */
__noinline int hash_of_line(struct message_head *head)
{
	u32 hash = 0x811c9dc5;

	for (u32 i = 0; head && i < MATCHED_BYTES && i < READ_ONCE(head->length); i++) {
		if (STARTS_WITH(word_of(head, i), " HTTP/"))
			break;
		hash = (hash ^ head->text[i]) * 0x01000193;
	}
	return hash % UNASKED_SLOTS;
}

static __always_inline struct owner *unasked_with_line(struct bytes *first, u64 vector, u64 total)
{
	struct message_head *head = scratch_head();
	u32 slot;

	if (!head || !gather(head, first, vector, total, LINE_BYTES))
		return NULL;
	slot = hash_of_line(head);
	return bpf_map_lookup_elem(&cl_unasked, &slot);
}

/* Notes that the request with this key and this text may soon ask an upstream server. */
__noinline int expect_question(struct thread *t, u64 key, struct bytes *text)
{
	struct request *request = t ? find_request(t, key) : NULL;
	struct owner *latest;

	if (!t || !text || !request || request->kind >= ACCOUNT_ERRAND)
		return 0;
	t->slice.last_request = owner_of(request, key);
	latest = unasked_with_line(text, 0, text->length);
	if (latest) {
		request->owner = *latest;
		*latest = t->slice.last_request;
	}
	return 0;
}

/* Takes the request that the move's question is for. The result's key is 0 if none is found. */
static __always_inline struct owner take_asker(struct thread *t)
{
	struct next_move *move = &t->slice.move;
	struct owner *latest = unasked_with_line(&move->bytes, move->vector, move->result), asker = {};
	struct request *request = latest ? open_account_of(t, latest) : NULL;

	if (latest && request) {
		asker = *latest;
		*latest = request->owner;
		return asker;
	}
	request = open_account_of(t, &t->slice.last_request);
	if (request && !request->question.socket)
		asker = t->slice.last_request;
	t->slice.last_request.key = 0;
	return asker;
}

/*
 * Sets the context of a call on an upstream's socket, which says whom to charge. That is the request that the
 * last question was for or, if that has ended, the socket's own account, which passes its cost on to the
 * request's route.
 */
__noinline int describe_upstream_call(struct thread *t, bool is_new_turn)
{
	struct next_move *move;
	struct request *errand;

	if (!t)
		return 0;
	move = &t->slice.move;
	if (is_new_turn) {
		struct owner asker = take_asker(t);

		if (asker.key)
			open_errand(t, move->socket, &asker);
		else
			delete_account(t, move->socket);
	}
	errand = find_request(t, move->socket);
	move->context = 0;
	if (!errand || errand->kind != ACCOUNT_ERRAND)
		return 0;
	move->context = open_account_of(t, &errand->owner) ? errand->owner.key : move->socket;
	if (move->kind == MOVE_CLOSE)
		delete_account(t, move->socket);
	return 0;
}
