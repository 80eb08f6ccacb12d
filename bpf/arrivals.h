/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Finds when the data that a thread reads had reached its TCP socket. Until the read, a request lies in the
 * socket's queue: the client is waiting, and the proxy does not yet know.
 */
#pragma once

#include "witness.h"

/* The length of a jiffy, which is the kernel's timer tick. */
const volatile u32 jiffy_ns;
/* The calibrated cost of entering and leaving a program that does next to nothing. */
u32 hook_entry_ns;

/*
 * The socket has a fine timestamp of its last packet in either direction, and a coarse one of its last data.
 * The fine one is used unless it is clearly too late, as it is once a delayed acknowledgement has been sent.
 */
static __always_inline u64 last_data_ns(struct tcp_sock *tcp)
{
	u32 age_jiffies = (u32)bpf_jiffies64() - tcp->inet_conn.icsk_ack.lrcvtime;
	u64 fine_ns = tcp->tcp_mstamp * 1000, coarse_ns;

	if (age_jiffies < 2)
		return fine_ns;
	coarse_ns = bpf_ktime_get_ns() - (u64)age_jiffies * jiffy_ns;
	return fine_ns > coarse_ns + 2ULL * jiffy_ns ? coarse_ns : fine_ns;
}

/*
 * Charges a run of a hook's program to the thread's running span (its time between two probe hits), given the
 * part of the run that was timed.
 */
static __always_inline void charge_run(struct thread *t, u64 timed_ns)
{
	u64 run_ns = COST_OF_A_WORKERS_RUN * READ_ONCE(hook_entry_ns) + timed_ns;

	t->deferred_probe_ns += run_ns;
	tally_cost(TALLY_PROBE_NS, run_ns);
}

/* Notes the arrival of what a thread is reading. `t` is NULL for a thread that is not probed. */
static __always_inline int note_arrival(struct thread *t, struct sock *sk)
{
	struct tcp_sock *tcp;

	if (!t) {
		tally_cost(TALLY_OTHER_SOCKET_CALLS, 1);
		return 0;
	}
	charge_run(t, 0);
	/* A read gets here for each packet that it takes, and only the first time is the timestamp intact. */
	if (t->arrival.ns && t->arrival.socket == (u64)sk && t->arrival.span == t->span)
		return 0;
	tcp = bpf_skc_to_tcp_sock(sk);
	if (!tcp)
		return 0;
	t->arrival = (struct arrival){ .ns = last_data_ns(tcp), .socket = (u64)sk, .span = t->span };
	witness_read(sk, tcp);
	return 0;
}

/* The tracepoint is reached in every read of a TCP socket, just before that refreshes the fine timestamp. */
SEC("tp_btf/tcp_rcv_space_adjust")
int cl_arrival(u64 *ctx)
{
	struct thread *t = probed_thread(bpf_get_current_task_btf());

	return note_arrival(t && t->epoch == READ_ONCE(probe_epoch) ? t : NULL, (struct sock *)ctx[0]);
}
