/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows requests from the kernel's side, at the socket calls that a proxy makes anyway.
 *
 * A worker's moves cut its time into spans: its reads and writes of sockets, its rests, and the few steps that only a
 * uprobe can show. Work follows a read, so the span after a read belongs to the read's request. Work also leads up to
 * a write, so a write claims the span before it, unless that span began with a read.
 *
 * This file has the hooks. What a move means for a request is in `proxies/`.
 */
#pragma once

#include "arrivals.h"
#include "proxies/nginx_sockets.h"
#include "proxies/pingora_sockets.h"
#include "sleeps.h"

/* A longer run of one of these programs was interrupted, and the rest of its time is not its cost. */
#define LONGEST_RUN_NS 20000

/* Whether the proxy runs async tasks, on any of its threads. Otherwise a worker is the main thread of a process. */
u32 has_tasks;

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
		return t->slice.site ? t : NULL;
	if (task->pid != task->tgid && !READ_ONCE(has_tasks))
		return NULL;
	pid = process_id(task);
	proxy = bpf_map_lookup_elem(&cl_proxies, &pid);
	if (!proxy || !proxy->socket_site)
		return NULL;
	t = bpf_task_storage_get(&cl_threads, task, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (t) {
		begin_epoch(t, task, epoch);
		t->slice.site = proxy->socket_site;
		t->slice.tasks.offset = proxy->task_id_offset;
		t->slice.is_unclaimed = true;
	}
	return t;
}

/* Follows the move in `slice.move`, whose span has been ended. */
static __always_inline void follow_move(struct thread *t, bool is_task)
{
	u32 index = t->slice.site;

	if (is_task)
		follow_task(t);
	else
		follow_nginx(t, bpf_map_lookup_elem(&cl_sites, &index));
}

/* Charges the run of a hook's program, which began as the last span ended. */
static __always_inline void time_run(struct thread *t)
{
	u64 run_ns = bpf_ktime_get_ns() - t->waits.span_end_ns;

	charge_run(t, run_ns < LONGEST_RUN_NS ? run_ns : LONGEST_RUN_NS);
	tally_cost(TALLY_PROBE_HITS, 1);
}

static __always_inline int follow_socket_call(struct sock *sk, int result, u32 kind)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *t = followed_thread(task);
	struct next_move *move;
	bool is_task;

	if (!t) {
		tally_cost(TALLY_OTHER_SOCKET_CALLS, 1);
		return 0;
	}
	/* Only async tasks are followed as they close a socket. Saying so spares the verifier NGINX's code. */
	is_task = kind == MOVE_CLOSE || t->slice.tasks.offset;
	move = &t->slice.move;
	move->kind = kind;
	move->result = result;
	move->socket = (u64)sk;
	move->arrival_ns = kind == MOVE_READ && t->arrival.socket == (u64)sk ? t->arrival.ns : 0;
	move->due_ns = t->arrival.ns = 0;
	if (!is_task && !describe_nginx_call(t, task, sk)) {
		charge_run(t, 0);
		return 0;
	}
	end_span(t, task, false);
	if (is_task)
		describe_task_call(t, task, sk);
	read_peer(&move->peer, sk);
	follow_move(t, is_task);
	time_run(t);
	return 0;
}

/* Follows a worker that goes to sleep with nothing to do. The scheduler is no place to allocate a thread's state. */
static __always_inline void follow_if_resting(struct task_struct *task)
{
	struct thread *t = probed_thread(task);

	if (!t || t->epoch != READ_ONCE(probe_epoch) || !t->slice.site || !is_resting(&t->slice.tasks, task))
		return;
	end_span(t, task, false);
	t->slice.move = (struct next_move){ .kind = MOVE_REST };
	follow_move(t, t->slice.tasks.offset);
	time_run(t);
}

/* Handles a hit of one of the uprobes. */
static __always_inline int follow_site(struct registers *regs)
{
	u32 index = bpf_get_attach_cookie(regs);
	struct site *site = bpf_map_lookup_elem(&cl_sites, &index);
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *t = followed_thread(task);

	if (!site)
		return 0;
	tally_cost(TALLY_PROBE_HITS, 1);
	tally_cost(TALLY_PROBE_NS, site->cost_ns + site->step_ns);
	if (!t)
		return 0;
	t->slice.move = (struct next_move){};
	if (!t->slice.tasks.offset)
		describe_nginx_hit(t, site, regs);
	else if (!describe_task_hit(t, task, site, regs))
		return 0;
	t->deferred_probe_ns += site->cost_ns;
	end_span(t, task, false);
	t->deferred_probe_ns = site->step_ns;
	follow_move(t, t->slice.tasks.offset);
	return 0;
}

SEC("tp_btf/sock_recv_length")
int cl_read(u64 *ctx)
{
	return follow_socket_call((struct sock *)ctx[0], ctx[1], MOVE_READ);
}

SEC("tp_btf/sock_send_length")
int cl_write(u64 *ctx)
{
	return follow_socket_call((struct sock *)ctx[0], ctx[1], MOVE_WRITE);
}

/* A TCP socket enters these two states only in its owner's own call of close or shutdown. */
SEC("tp_btf/inet_sock_set_state")
int cl_close(u64 *ctx)
{
	int state = ctx[2];

	if (state != TCP_FIN_WAIT1 && state != TCP_LAST_ACK)
		return 0;
	return follow_socket_call((struct sock *)ctx[0], 0, MOVE_CLOSE);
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
