/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows requests from the kernel's side, at the socket calls that a proxy makes anyway.
 *
 * A worker's moves cut its time into spans: its reads and writes of sockets, its idle sleeps (rests), and the
 * few steps that only a uprobe can show. Work follows a read, so the span after a read belongs to the read's
 * request. Work also leads up to a write, so a write claims the span before it, unless that span began with a
 * read.
 *
 * This file has the hooks. What a move means for a request is in `proxies/` and `exchanges.h`.
 */
#pragma once

#include "arrivals.h"
#include "exchange_calls.h"
#include "proxies/nginx_sockets.h"
#include "proxies/pingora_sockets.h"
#include "sleeps.h"

/*
 * A longer run of one of these programs was interrupted, and the rest of its time is not its cost. The value
 * is a judgement, well above the 4 to 5 microseconds that hooks add to a request in docs/measurements.md.
 */
#define LONGEST_RUN_NS 20000

/* The kinds of target that the programs are loaded for. The verifier skips the code of the other. */
const volatile bool loads_nginx = true;
const volatile bool loads_exchanges = true;

static __always_inline bool is_nginx(struct thread *t)
{
	return loads_nginx && (!loads_exchanges || t->slice.follower == FOLLOW_NGINX);
}

/* Returns the state of a worker whose requests are being followed, or NULL for any other thread. */
static __always_inline struct thread *followed_thread(struct task_struct *task)
{
	u32 epoch = READ_ONCE(probe_epoch), pid;
	struct proxy_process *proxy;
	struct thread *t;

	if (!(epoch & 1) || !may_be_proxy(task))
		return NULL;
	t = bpf_task_storage_get(&cl_threads, task, NULL, 0);
	if (t && t->epoch == epoch)
		return t->slice.follower ? t : NULL;
	pid = process_id(task);
	proxy = bpf_map_lookup_elem(&cl_proxies, &pid);
	/* An NGINX worker is the main thread of its process. */
	if (!proxy || !proxy->follower || (proxy->follower == FOLLOW_NGINX && task->pid != task->tgid))
		return NULL;
	t = bpf_task_storage_get(&cl_threads, task, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (t) {
		begin_epoch(t, task, epoch);
		t->slice.follower = proxy->follower;
		t->slice.site = proxy->nginx_site;
		t->slice.tasks.offset = proxy->task_id_offset;
		t->slice.is_unclaimed = true;
	}
	return t;
}

/* Follows the move in `slice.move`, whose span has been ended. */
static __always_inline void follow_move(struct thread *t, bool in_nginx)
{
	u32 index = t->slice.site;

	if (in_nginx)
		follow_nginx(t, bpf_map_lookup_elem(&cl_sites, &index));
	else if (loads_exchanges)
		follow_exchange(t);
}

/* Charges the run of a hook's program, which began as the last span ended. */
static __always_inline void time_run(struct thread *t)
{
	u64 run_ns = bpf_ktime_get_ns() - t->waits.span_end_ns;

	charge_run(t, run_ns < LONGEST_RUN_NS ? run_ns : LONGEST_RUN_NS);
	tally_cost(TALLY_PROBE_HITS, 1);
}

static __always_inline int follow_socket_call(struct sock *sk, int result, u32 kind, bool is_peek)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *t = followed_thread(task);
	struct next_move *move;
	bool in_nginx;

	if (!t) {
		tally_cost(TALLY_OTHER_SOCKET_CALLS, 1);
		return 0;
	}
	/* NGINX is not followed as it closes a socket. Saying so spares the verifier its code. */
	in_nginx = kind != MOVE_CLOSE && is_nginx(t);
	move = &t->slice.move;
	move->kind = kind;
	move->result = result;
	move->socket = (u64)sk;
	move->arrival_ns = kind == MOVE_READ && t->arrival.socket == (u64)sk ? t->arrival.ns : 0;
	move->due_ns = t->arrival.ns = 0;
	if (in_nginx ? !describe_nginx_call(t, task, sk) : is_peek) {
		charge_run(t, 0);
		return 0;
	}
	end_span(t, task, false);
	if (!in_nginx && loads_exchanges) {
		move->context = calling_task_id(&t->slice.tasks, task);
		describe_exchange_call(t, task, sk);
	}
	read_peer(&move->peer, sk);
	follow_move(t, in_nginx);
	time_run(t);
	return 0;
}

/* Follows a worker that goes to sleep with nothing to do. The scheduler is no place to allocate a thread's state. */
static __always_inline void follow_if_resting(struct task_struct *task)
{
	struct thread *t = probed_thread(task);

	if (!t || t->epoch != READ_ONCE(probe_epoch) || !t->slice.follower ||
	    !(follows_connections(t) || is_resting(&t->slice.tasks, task)))
		return;
	end_span(t, task, false);
	t->slice.move = (struct next_move){ .kind = MOVE_REST };
	follow_move(t, is_nginx(t));
	time_run(t);
}

/* Handles a hit of one of the uprobes. */
static __always_inline int follow_site(struct registers *regs)
{
	u32 index = bpf_get_attach_cookie(regs);
	struct site *site = bpf_map_lookup_elem(&cl_sites, &index);
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *t = followed_thread(task);
	bool is_move = false;

	if (!site)
		return 0;
	tally_cost(TALLY_PROBE_HITS, 1);
	tally_cost(TALLY_PROBE_NS, site->cost_ns + site->step_ns);
	if (!t)
		return 0;
	t->slice.move = (struct next_move){};
	read_arguments(t, site, regs);
	if (is_nginx(t)) {
		describe_nginx_hit(t, site, regs);
		is_move = true;
	} else if (site->actions & (ACTION_DECRYPT | ACTION_ENCRYPT)) {
		note_library_call(t, site, t->arguments[1]);
	} else {
		is_move = loads_exchanges && describe_task_hit(t, task, site, index);
	}
	t->deferred_probe_ns += site->cost_ns + (is_move ? 0 : site->step_ns);
	if (!is_move)
		return 0;
	end_span(t, task, false);
	t->deferred_probe_ns = site->step_ns;
	follow_move(t, is_nginx(t));
	return 0;
}

SEC("tp_btf/sock_recv_length")
int cl_read(u64 *ctx)
{
	return follow_socket_call((struct sock *)ctx[0], ctx[1], MOVE_READ, ctx[2] & MSG_PEEK);
}

SEC("tp_btf/sock_send_length")
int cl_write(u64 *ctx)
{
	return follow_socket_call((struct sock *)ctx[0], ctx[1], MOVE_WRITE, false);
}

/* A TCP socket enters these two states only in its owner's own call of close or shutdown. */
SEC("tp_btf/inet_sock_set_state")
int cl_close(u64 *ctx)
{
	int state = ctx[2];

	if (state != TCP_FIN_WAIT1 && state != TCP_LAST_ACK)
		return 0;
	return follow_socket_call((struct sock *)ctx[0], 0, MOVE_CLOSE, false);
}

/* This takes the place of `cl_switch`. */
SEC("tp_btf/sched_switch")
int cl_switch_move(u64 *ctx)
{
	struct task_struct *leaving = (struct task_struct *)ctx[1];

	if (goes_to_sleep(ctx))
		follow_if_resting(leaving);
	return switch_meters(leaving, (struct task_struct *)ctx[2]);
}

/* This takes the place of `cl_arrival`, since a read may be the first that is seen of a worker. */
SEC("tp_btf/tcp_rcv_space_adjust")
int cl_arrival_move(u64 *ctx)
{
	return note_arrival(followed_thread(bpf_get_current_task_btf()), (struct sock *)ctx[0]);
}

/* The program is defined twice because the kernel fixes the attach type at load. Only one is loaded. */
SEC("uprobe.multi")
int cl_move_multi(struct registers *regs)
{
	return follow_site(regs);
}

SEC("uprobe")
int cl_move(struct registers *regs)
{
	return follow_site(regs);
}
