/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows NGINX's requests from the kernel's side, so that an HTTP/1 request causes no trap.
 *
 * A worker's moves cut its time into spans: its reads and writes of sockets, and its rests. Uprobes add only the
 * moves that make no such call, which are timers, new and closed connections, and the streams of HTTP/2. Each
 * move names a client's connection, whose request is then read from the worker's memory.
 *
 * Work follows a read, so the span after a read belongs to that connection. Work also leads up to a write, so
 * a write claims the span before it, unless that span began with a read.
 */
#pragma once

#include "../arrivals.h"
#include "../sleeps.h"
#include "nginx_accounts.h"

/* A longer run of one of these programs was interrupted, and the rest of its time is not its cost. */
#define LONGEST_RUN_NS 20000

/* Makes the next move's connection the one that the worker is serving, as of `time_ns`. */
__noinline int turn_to_connection(struct thread *t, u64 time_ns)
{
	struct request *stored;

	if (!t)
		return 0;
	commit(t);
	if (t->slice.has_account)
		store_account(t, t->slice.context);
	stored = find_request(t, t->slice.move.context);
	if (stored)
		t->request = *stored;
	t->slice.has_account = t->slice.is_stored = stored != NULL;
	t->slice.context = t->slice.move.context;
	t->slice.began_ns = time_ns;
	t->slice.was_idle = false;
	/* Every stream of an HTTP/2 connection arrived with the connection's last read. */
	if (t->slice.move.kind != MOVE_STREAM_START)
		t->slice.arrival_ns = 0;
	return 0;
}

/* Whether the move ends a piece of work, so that the span before it may be that work. */
static __always_inline bool ends_work(u32 move)
{
	return move == MOVE_WRITE || move == MOVE_STREAM_END || move == MOVE_CLOSE || move == MOVE_ACCEPT;
}

/* Whether the span after the move is only the tail of some work, or the event loop. */
static __always_inline bool leaves_span_unclaimed(u32 move)
{
	return move == MOVE_WRITE || move == MOVE_STREAM_END || move == MOVE_REST;
}

/* The time of the last span for which the worker was asleep. */
static __always_inline u64 slept_ns(struct thread *t)
{
	return t->waits.woke_ns > t->waits.span_start_ns ? t->waits.woke_ns - t->waits.span_start_ns : 0;
}

/* Charges the span that has just ended, and follows the worker to the connection of `slice.move`. */
__noinline int follow_move(struct thread *t, struct site *site)
{
	struct next_move *move;
	struct slice *slice;
	bool is_claimed;

	if (!t || !site)
		return 0;
	slice = &t->slice;
	move = &slice->move;
	/* A write for no request, as of HTTP/2 frames or of a log line, is part of the work that is under way. */
	if (move->kind == MOVE_WRITE && move->context != slice->context && !look_at(t, site, move->context)) {
		move->context = slice->context;
		move->socket = 0;
	}
	is_claimed = move->context != slice->context && ends_work(move->kind) &&
		     leaves_span_unclaimed(slice->last_move);
	if (is_claimed) {
		reconcile(t, site);
		turn_to_connection(t, t->waits.span_start_ns + slept_ns(t));
	}
	if (move->kind == MOVE_CLOSE && move->context == slice->context) {
		note_last_request(t, site);
		note_resumption(t);
		note_exchange(t, site);
	}
	reconcile(t, site);
	if (is_claimed)
		note_resumption(t);
	else if (is_measuring(t) || t->closing_key)
		t->request.blocked_ns[BLOCKER_CALL] += slept_ns(t);
	charge_span(t, is_measuring(t) || t->closing_key ? &t->request : NULL);
	commit(t);
	release_admission(slice);

	slice->began_ns = t->waits.span_end_ns;
	if (move->context != slice->context) {
		turn_to_connection(t, t->waits.span_end_ns);
		if (move->kind == MOVE_CLOSE)
			note_last_request(t, site);
		reconcile(t, site);
		commit(t);
		note_resumption(t);
	}
	note_exchange(t, site);
	if (slice->was_idle && ((move->kind == MOVE_READ && move->has_data) || move->kind == MOVE_STREAM_START))
		reserve_admission(slice);
	if (move->arrival_ns)
		slice->arrival_ns = move->arrival_ns;
	if (move->kind == MOVE_CLOSE)
		slice->context = 0;
	slice->last_move = move->kind;
	slice->socket = move->socket;
	slice->connection = move->connection;
	return 0;
}

/* Returns the state of a worker whose requests are being followed, or NULL for any other thread. */
static __always_inline struct thread *followed_thread(struct task_struct *task)
{
	u32 epoch = READ_ONCE(probe_epoch), pid;
	struct proxy_process *proxy;
	struct thread *t;

	if (!(epoch & 1))
		return NULL;
	t = bpf_task_storage_get(&cl_threads, task, NULL, 0);
	if (t && t->epoch == epoch)
		return t->slice.site ? t : NULL;
	/* A worker's other threads belong to a pool, which runs no event loop. */
	if (task->pid != task->tgid)
		return NULL;
	pid = process_id(task);
	proxy = bpf_map_lookup_elem(&cl_proxies, &pid);
	if (!proxy || !proxy->socket_site)
		return NULL;
	t = bpf_task_storage_get(&cl_threads, task, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (t) {
		begin_epoch(t, task, epoch);
		t->slice.site = proxy->socket_site;
	}
	return t;
}

/* Follows the move in `slice.move`, whose span has been ended, and times the work of doing so. */
static __always_inline void follow_and_time(struct thread *t)
{
	u32 index = t->slice.site;
	u64 run_ns;

	follow_move(t, bpf_map_lookup_elem(&cl_sites, &index));
	run_ns = bpf_ktime_get_ns() - t->waits.span_end_ns;
	charge_run(t, READ_ONCE(hook_entry_ns) + (run_ns < LONGEST_RUN_NS ? run_ns : LONGEST_RUN_NS));
	tally_cost(TALLY_PROBE_HITS, 1);
}

/*
 * The connection of a socket that the worker is reading or writing, or 0 if it is none of NGINX's. With
 * `listen ... deferred`, a connection is served before epoll hears of it.
 */
static __always_inline u64 connection_in_call(struct thread *t, struct task_struct *task, struct sock *sk)
{
	u64 connection = connection_of(sk), accepted = t->slice.accepted;
	struct pt_regs *call;

	if (connection || !accepted)
		return connection;
	call = (struct pt_regs *)bpf_task_pt_regs(task);
	return (u32)word_at(accepted + CONNECTION_FD) == (u32)call->di ? accepted : 0;
}

static __always_inline int follow_socket_call(struct sock *sk, int result, u32 kind)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *t = followed_thread(task);
	struct next_move *move;
	bool is_same_socket;

	if (!t) {
		tally_cost(TALLY_OTHER_SOCKET_CALLS, 1);
		return 0;
	}
	move = &t->slice.move;
	is_same_socket = t->slice.socket == (u64)sk;
	move->arrival_ns = kind == MOVE_READ && t->arrival.socket == (u64)sk ? t->arrival.ns : 0;
	t->arrival.ns = 0;
	move->connection = is_same_socket ? t->slice.connection : connection_in_call(t, task, sk);
	/* A TLS library reads until the socket is empty, and only the first read changes anything. */
	if (!move->connection ||
	    (is_same_socket && kind == MOVE_READ && t->slice.last_move == MOVE_READ && t->slice.arrival_ns)) {
		charge_run(t, READ_ONCE(hook_entry_ns));
		return 0;
	}
	end_span(t, task, false);
	move->kind = kind;
	move->has_data = result > 0;
	move->due_ns = 0;
	move->socket = (u64)sk;
	move->context = is_same_socket ? t->slice.context : context_of(move->connection);
	read_peer(&move->peer, sk);
	follow_and_time(t);
	return 0;
}

/* Follows a worker that goes to sleep in its event loop. The scheduler is no place to allocate a thread's state. */
static __always_inline void follow_rest(struct task_struct *task)
{
	struct thread *t = bpf_task_storage_get(&cl_threads, task, NULL, 0);

	if (!t || t->epoch != READ_ONCE(probe_epoch) || !t->slice.site)
		return;
	end_span(t, task, false);
	t->slice.move = (struct next_move){ .kind = MOVE_REST };
	follow_and_time(t);
}

/* Handles a hit of one of the uprobes, whose one action says which move it is. */
static __always_inline int follow_site(struct registers *regs)
{
	u32 index = bpf_get_attach_cookie(regs);
	struct site *site = bpf_map_lookup_elem(&cl_sites, &index);
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *t = followed_thread(task);
	struct next_move *move;

	if (!site)
		return 0;
	tally_cost(TALLY_PROBE_HITS, 1);
	tally_cost(TALLY_PROBE_NS, site->cost_ns + site->step_ns);
	if (!t)
		return 0;
	t->deferred_probe_ns += site->cost_ns;
	end_span(t, task, false);
	t->deferred_probe_ns = site->step_ns;
	move = &t->slice.move;
	switch (site->actions) {
	case ACTION_ACCEPT:
		*move = (struct next_move){ .kind = MOVE_ACCEPT };
		t->slice.accepted = ARG0(regs);
		break;
	case ACTION_SUSPEND:
		*move = (struct next_move){ .kind = MOVE_CLOSE, .context = context_of(ARG0(regs)) };
		break;
	case ACTION_RESUME:
		*move = (struct next_move){ .kind = MOVE_TIMER };
		move->context = word_at(word_at(ARG1(regs) - EVENT_LOG_BEFORE_TIMER) + LOG_DATA);
		move->due_ns = word_at(ARG1(regs)) * 1000000; /* A node's first field is its key, in milliseconds. */
		break;
	default:
		*move = (struct next_move){ .kind = site->actions == ACTION_START ? MOVE_STREAM_START : MOVE_STREAM_END };
		move->context = context_of(word_at(ARG0(regs) + __builtin_offsetof(struct request_head, connection)));
	}
	return follow_move(t, site);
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

/* This takes the place of `cl_switch`. */
SEC("tp_btf/sched_switch")
int cl_switch_move(u64 *ctx)
{
	struct task_struct *leaving = (struct task_struct *)ctx[1];

	if (goes_to_sleep(ctx) && is_in_epoll(leaving))
		follow_rest(leaving);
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
