/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Says what a uprobe's hit means while Pingora is followed at its socket calls. Most hits are moves: steps, like a read or
 * a write, at which a thread may turn from one request to another. A move's context is the id of the task that makes it.
 *
 * A build with symbols has its sleeps and yields probed, after which a task runs again with no socket call. Plain HTTP/1
 * then causes no trap, and under TLS uprobes add each request's start, status and end. Any other build has each poll of
 * a task probed.
 */
#pragma once

#include "../exchanges.h"
#include "../sites.h"
#include "tokio.h"

/* Fills in the move of a hit of the site with this index. Returns false if the hit is no move. */
static __always_inline bool describe_task_hit(struct thread *t, struct task_struct *thread, struct site *site, u32 index)
{
	struct next_move *move = &t->slice.move;
	bool names_task = site->key_source == KEY_ARG0_FIELD;

	if (names_task && site->actions & ACTION_RESUME) {
		/* The task has not yet taken over the thread's id. */
		t->slice.tasks.own = t->slice.tasks.own ?: read_task_id(&t->slice.tasks, thread);
		move->kind = MOVE_POLL;
		move->context = key_at(t, site);
		move->task = t->arguments[0];
		move->site = index;
		return true;
	}
	if (names_task) {
		move->kind = MOVE_RELEASE;
		move->context = t->slice.context;
		move->task = key_at(t, site);
		return true;
	}
	move->context = calling_task_id(&t->slice.tasks, thread);
	if (site->actions & (ACTION_ACCEPT | ACTION_SPAWN)) {
		/* The task's request must have its route before a subrequest inherits that. */
		read_decrypted_route(t, move->context);
		if (site->actions & ACTION_SPAWN)
			spawn_subrequest(t, move->context, t->arguments[0]);
		else if (site->has_operands)
			spawn_stream(t, move->context, t->arguments[0]);
		else
			note_traffic(TRAFFIC_HIDDEN); /* The sockets can't show these streams, so they need other probes. */
		return false;
	}
	if (site->actions & ACTION_RESPOND) {
		note_status(t, site, move->context);
		return false;
	}
	move->bytes = request_text(t->arguments);
	move->kind = site->actions & ACTION_START ? MOVE_START :
		     site->actions & ACTION_END ? MOVE_END :
		     site->actions & ACTION_RESUME ? MOVE_TIMER : MOVE_YIELD;
	return true;
}
