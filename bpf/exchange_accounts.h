/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Opens and ends the accounts of the requests that `exchanges.h` follows. An account holds what a request has
 * cost so far. Any thread may take up such a request at any time, so its account stays in the table of
 * requests.
 */
#pragma once

#include "moves.h"

/* A bit for each `enum traffic` that has been seen. */
u32 traffic_seen;

/* Wakes user space at the first sight of each kind of traffic, since that may need more uprobes. */
__noinline int note_traffic(u32 traffic)
{
	u32 bit = 1 << (traffic & 31);

	if (!(READ_ONCE(traffic_seen) & bit)) {
		__sync_fetch_and_or(&traffic_seen, bit);
		wake_user_space();
	}
	return 0;
}

/* Admits a request and makes `t->request` its account, which the caller is to store. Returns false if it is not measured. */
static __always_inline bool admit_request(struct thread *t, u32 route, u64 start_ns)
{
	u32 admission = READ_ONCE(admitting);

	if (admission == ADMIT_NONE)
		return false;
	add_to_in_flight(admission);
	open_account(t, route, admission, t->slice.arrival_ns, start_ns);
	t->request.tid = t->tid;
	return true;
}

/* Admits a request whose route can be read only later. */
static __always_inline bool admit_without_route(struct thread *t, u32 kind, u64 start_ns)
{
	commit(t);
	t->scratch.unnumbered = 0;
	if (!admit_request(t, ROUTE_OTHER, start_ns))
		return false;
	t->request.kind = kind;
	t->request.lacks_route = true;
	return true;
}

/* Forgets an account that has turned out not to be measured. */
static __always_inline void drop_account(struct thread *t, struct request *request, u64 key)
{
	u32 admission = request->admission;

	if (delete_account(t, key))
		remove_from_in_flight(admission);
}

/* Gives the request with this key the route that has been read at last. */
static __always_inline void give_route(struct thread *t, struct request *request, u64 key, u32 route)
{
	request->lacks_route = false;
	set_route(t, request, route);
	if (count_if_untimed(route))
		drop_account(t, request, key);
}

/* Marks the connection with this key as multiplexed, as by HTTP/2, so that its reads start no requests. */
__noinline int mark_multiplexed(struct thread *t, u64 key)
{
	struct request *account = t ? find_request(t, key) : NULL;

	if (!t || !key || (account && account->kind == ACCOUNT_MULTIPLEXED))
		return 0;
	if (account)
		drop_account(t, account, key);
	open_marker(t, ACCOUNT_MULTIPLEXED);
	store_account(t, key);
	return note_traffic(TRAFFIC_HIDDEN);
}

/* Opens an account under `key` for work that is done for `owner`. */
static __always_inline void open_errand(struct thread *t, u64 key, struct owner *owner)
{
	open_marker(t, ACCOUNT_ERRAND);
	t->request.owner = *owner;
	t->request.route = owner->route;
	store_account(t, key);
}

/* Moves a request from the table to `t->request`, where it can still be charged until it is committed. */
__noinline int finish_account(struct thread *t, struct request *account, u64 key)
{
	bool has_responded;

	if (!t || !account)
		return 0;
	commit(t);
	end_question(t, &account->question);
	t->request = *account;
	if (!delete_account(t, key) || t->request.kind >= ACCOUNT_ERRAND)
		return 0;
	if (t->request.kind == ACCOUNT_ENCRYPTED && t->request.lacks_route && !t->request.responded_ns)
		return remove_from_in_flight(t->request.admission); /* Nothing shows that this was a request. */
	has_responded = t->request.responded_ns && (t->request.status || t->request.kind == ACCOUNT_ENCRYPTED);
	t->closing_key = key;
	t->closing_ns = has_responded ? t->request.responded_ns : t->waits.span_end_ns;
	if (!has_responded && !t->request.status && t->request.kind != ACCOUNT_STREAM)
		t->request.status = NO_RESPONSE;
	return 0;
}
