/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Ends the encrypted requests that have been answered and whose connections have since been quiet, as `tls.h` explains. */
#pragma once

#include "accounts.h"

/* User space sets this before each run. Requests that last wrote before this time are ended. */
u64 quiet_since_ns;

/* Committing a request takes a thread's state, and this stands in for it. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct thread);
} cl_sweeper SEC(".maps");

static long end_if_quiet(void *table, struct request_key *key, struct request *request, void *unused)
{
	u32 zero = 0;
	struct thread *t = bpf_map_lookup_elem(&cl_sweeper, &zero);

	if (!t || request->kind != ACCOUNT_ENCRYPTED || !request->responded_ns || request->responded_ns > quiet_since_ns)
		return 0;
	t->request = *request;
	t->pid = key->pid;
	t->tid = request->tid;
	t->closing_ns = request->responded_ns;
	t->closing_key = key->id;
	if (delete_account(t, t->closing_key))
		commit(t);
	return 0;
}

/* The program is never attached. User space runs it. */
SEC("raw_tp")
int cl_sweep(void *ctx)
{
	bpf_for_each_map_elem(&cl_requests, end_if_quiet, NULL, 0);
	return 0;
}
