/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Divides a span (a thread's time between two probe hits) among a batch: the requests that a server has read
 * for in a row.
 *
 * Some servers read every ready socket first, and only then do the work of all those requests, with no call in between.
 * Each request gets a share by its route's weight, which is the mean of that route's past shares. As the mix of routes
 * varies from batch to batch, the weights move towards the true costs. This is expectation-maximisation, a step at a time.
 */
#pragma once

#include "accounts.h"

/* A weight follows about this many of its last shares. Fewer would learn faster, and be noisier. */
#define SHARES_REMEMBERED 16
/* Every route has at least this weight, so that a new one has a share to learn from. */
#define LEAST_WEIGHT_NS 1000
#define ROUTE_BITS 11 /* enough for MAX_ROUTES */
#define SHARE_BITS 16 /* the precision of a share */

/* Each route has two weights: for the work that follows a request, and for that which follows an upstream's answer. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u64);
} cl_weights SEC(".maps");

/* Adds the request of a read that brought data. */
static __always_inline void join_batch(struct batch *batch, u64 key, bool is_answer)
{
	u32 count = batch->count;

	if (!count)
		batch->reads_answer = 0;
	if (count >= MAX_BATCH || (count && batch->keys[(count - 1) % MAX_BATCH] == key))
		return;
	barrier_var(count);
	batch->keys[count % MAX_BATCH] = key;
	batch->reads_answer |= (u64)is_answer << count % MAX_BATCH;
	batch->count++;
}

/*
 * Adds one member's weight to the batch's, or with `charges` gives the member its share. A request that is not measured
 * takes a share too, as one of the catch-all route, and nobody is charged for that.
 */
__noinline int visit_member(struct thread *t, u32 position, bool charges)
{
	struct request *account = t ? find_request(t, t->batch.keys[position % MAX_BATCH]) : NULL;
	u32 route = account ? account->route : ROUTE_OTHER, index;
	struct batch *batch;
	u64 *past, weight, share;

	if (!t)
		return 0;
	batch = &t->batch;
	index = 2 * route + (batch->reads_answer >> position % MAX_BATCH & 1);
	past = bpf_map_lookup_elem(&cl_weights, &index);
	if (!past)
		return 0;
	weight = *past + LEAST_WEIGHT_NS;
	if (!charges) {
		batch->weight += weight;
		if (account && (weight << ROUTE_BITS | route) > batch->heaviest)
			batch->heaviest = weight << ROUTE_BITS | route;
		batch->weights[position % MAX_BATCH] = weight;
		return 0;
	}
	share = (batch->weights[position % MAX_BATCH] << SHARE_BITS) / batch->weight;
	for (u32 i = 0; i < MAX_METERS && i < meter_count; i++)
		batch->part.value[i] = t->span_cost.value[i] * share >> SHARE_BITS;
	batch->part.probe_ns = t->span_cost.probe_ns * share >> SHARE_BITS;
	batch->part.unknown = t->span_cost.unknown;
	if (!(batch->part.unknown & 1))
		*past += batch->part.value[0] / SHARES_REMEMBERED - *past / SHARES_REMEMBERED;
	if (account && account->kind == ACCOUNT_ERRAND) {
		add_late_cost(route, &batch->part);
	} else if (account) {
		add_cost(&account->cost, &batch->part);
		account->waiting_ns += t->waits.span_end_ns - t->waits.span_start_ns - batch->part.value[0];
		account->last_ns = t->waits.span_end_ns;
	}
	return 0;
}

/* Divides the span that has just ended, and begins the next. A sample in it goes to the route with the largest share. */
__noinline int charge_batch(struct thread *t)
{
	if (!t)
		return 0;
	t->batch.weight = t->batch.heaviest = 0;
	for (u32 i = 0; i < MAX_BATCH && i < READ_ONCE(t->batch.count); i++)
		visit_member(t, i, false);
	for (u32 i = 0; i < MAX_BATCH && i < READ_ONCE(t->batch.count); i++)
		visit_member(t, i, true);
	begin_span(t, t->batch.heaviest ? t->batch.heaviest % (1 << ROUTE_BITS) : -1);
	return 0;
}
