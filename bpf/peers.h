/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Adds up how long each upstream server, or peer, takes to accept a connection and to begin an answer. */
#pragma once

#include "common.h"

/* User space empties the table for each reporting interval. Its size trades peers against per-CPU memory. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_HASH);
	__uint(max_entries, 256);
	__type(key, struct peer_key);
	__type(value, struct peer_waits);
} cl_peers SEC(".maps");

static __always_inline void read_peer(struct peer_key *peer, struct sock *sk)
{
	struct sock_common *common = &sk->__sk_common;

	*peer = (struct peer_key){ .family = common->skc_family };
	if (peer->family == AF_INET) {
		peer->address[0] = common->skc_daddr;
	} else if (peer->family == AF_INET6 && bpf_core_field_exists(common->skc_v6_daddr)) {
		bpf_core_read(peer->address, sizeof(peer->address), &common->skc_v6_daddr);
	} else {
		return;
	}
	peer->port = common->skc_dport;
}

/* Adds one wait for a peer. `blocker` is BLOCKER_CONNECTING, or else the wait was for an answer. */
__noinline int add_peer_wait(struct peer_key *peer, u32 blocker, u64 ns)
{
	struct peer_waits *waits, empty = {};

	if (!peer)
		return 0;
	waits = bpf_map_lookup_elem(&cl_peers, peer);
	if (!waits) {
		bpf_map_update_elem(&cl_peers, peer, &empty, BPF_NOEXIST);
		waits = bpf_map_lookup_elem(&cl_peers, peer);
	}
	if (!waits) {
		tally(TALLY_PEER_TABLE_FULL, 1);
	} else if (blocker == BLOCKER_CONNECTING) {
		waits->connections++;
		waits->connecting_ns += ns;
	} else {
		waits->answers++;
		waits->first_byte_ns += ns;
	}
	return 0;
}
