/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Sends a stack sample to user space whenever a perf event overflows in a target process. A sample carries
 * the number of its span, the thread's time between two request probes, so that user space can later match it
 * to the route (the class of requests) that was being served.
 */
#pragma once

#include "memory.h"
#include "proxies/nginx.h"
#include "proxies/tokio.h"
#include "processes.h"
#include "sites.h"
#include "unwind.h"

/* Deeper kernel stacks are cut, which leaves most of a sample's MAX_FRAMES for user code. */
#define MAX_KERNEL_FRAMES 64
#define BREAKPOINT 0xcc /* x86's int3, which a uprobe writes over the probed instruction */

/* The index of the event that samples threads as they leave their CPU. */
const volatile u32 off_cpu_event = MAX_SAMPLERS;

/*
 * Perf-event programs never nest on a CPU, so they share a buffer. One may interrupt the stall detector in
 * `turns.h`, which therefore has its own.
 */
enum scratch { SCRATCH_FOR_EVENTS, SCRATCH_FOR_TURNS, SCRATCHES };

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, SCRATCHES);
	__type(key, u32);
	__type(value, struct walk);
} cl_scratch SEC(".maps");

/*
 * The threads that were sampled as they left their CPU and have not run since. The key is the kernel's thread
 * id, and the value is the id in the profiler's PID namespace.
 */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u32);
} cl_asleep SEC(".maps");

/*
 * The turn (the time since it last made progress) of each thread that runs an event loop, which `turns.h`
 * keeps. The threads of a pool have none, since they are meant to block.
 */
struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct turn);
} cl_turns SEC(".maps");

/* Whether a sample of an async task takes its route from the task's last read, which all the traffic must allow. */
u32 routes_from_reads;

/*
 * Marks the thread's running span as sampled and returns its number, or 0 if the thread is not being probed.
 */
static __always_inline u32 mark_span_sampled(struct task_struct *task)
{
	struct thread *t = bpf_task_storage_get(&cl_threads, task, NULL, 0);

	if (!t || t->epoch != READ_ONCE(probe_epoch))
		return 0;
	return t->sampled_span = READ_ONCE(t->span);
}

static __always_inline void start_walk(struct walk *w, struct registers *user, u64 pc, u64 lua_global)
{
	w->pc = pc;
	w->sp = user->sp;
	w->bp.value = user->bp;
	w->frame_count = w->sample.head.kernel_frames;
	w->lua.global = lua_global;
#if defined(__TARGET_ARCH_x86)
	w->bx.value = user->bx;
	w->lua.dispatch_register = user->r14;
	w->lua.base_register = user->dx;
#else
	w->lr = user->lr;
#endif
}

/*
 * Walks the user stack from the registers that were saved on entry to the kernel. The event's own registers
 * won't do, because a precise event changes them. `ip` is the address that the event reports.
 */
static __always_inline void walk_user_stack(struct walk *w, struct task_struct *task, struct process *process,
					    u64 ip)
{
	struct code_space *space;
	struct registers *user = &w->user;
	u64 offset_in_copy;

	bpf_probe_read_kernel(user, sizeof(*user), (void *)bpf_task_pt_regs(task));
	w->sample.head.precise_ip = ip != user->ip && !(ip >> 63) ? ip : 0;
	/*
	 * A uprobe single-steps some instructions out of line. An address in that copy, which is at most 16
	 * bytes long, is mapped back to the original.
	 */
	offset_in_copy = user->ip - BPF_CORE_READ(task, utask, xol_vaddr);
	if (offset_in_copy < 16)
		user->ip = BPF_CORE_READ(task, utask, vaddr) + offset_in_copy;

	w->space = process->space;
	space = bpf_map_lookup_elem(&cl_spaces, &w->space);
	w->lua.layout.dispatch = 0;
	if (space)
		w->lua.layout = space->lua;
	start_walk(w, user, user->ip, process->lua_global);
	unwind(w);
#if defined(__TARGET_ARCH_x86)
	/*
	 * Early in a uprobe's trap, the saved address is just past the breakpoint, although the probed
	 * instruction has not run. So a failed walk is tried again from the breakpoint itself.
	 */
	if (w->sample.head.outcome != OUTCOME_COMPLETE && ip >> 63 &&
	    (u8)word_at(user->ip - 1) == BREAKPOINT) {
		start_walk(w, user, user->ip - 1, process->lua_global);
		unwind(w);
	}
#endif
	if (w->sample.head.lua_global && w->sample.head.lua_global != process->lua_global)
		process->lua_global = w->sample.head.lua_global;
}

/* Whether a sample at `ip` landed in a uprobe's trap. The saved address is past the breakpoint, and later on it. */
static __always_inline bool is_in_trap(struct registers *user, u64 ip)
{
#if defined(__TARGET_ARCH_x86)
	u16 code = ip >> 63 && (s64)user->orig_ax < 0 ? word_at(user->ip - 1) : 0;

	/* Breakpoints also pad the space before a function, where they come several in a row. */
	return code >> 8 == BREAKPOINT || ((u8)code == BREAKPOINT && (u8)word_at(user->ip - 2) != BREAKPOINT);
#else
	return false;
#endif
}

static long read_inode(struct task_struct *task, struct vm_area_struct *mapping, u64 *inode)
{
	*inode = BPF_CORE_READ(mapping, vm_file, f_inode, i_ino);
	return 0;
}

/*
 * Returns the inode of the library at `ip`, or 0. User space needs it because one library can replace another
 * of the same size, at the same address, between two samples.
 */
static __always_inline u64 library_at(struct task_struct *task, u64 ip)
{
	u64 inode = 0;

	if (ip < BPF_CORE_READ(task, mm, start_code) || ip >= BPF_CORE_READ(task, mm, end_code))
		bpf_find_vma(task, ip, read_inode, &inode, 0);
	return inode;
}

/*
 * Fills in the stack of the current task's sample, and the request that it is serving. `ip` is the address that
 * the event reports. Without `ctx` there are no kernel frames. Returns the size of the record.
 */
static __always_inline u64 fill_sample(void *ctx, struct walk *w, struct task_struct *task,
				       struct process *process, u64 ip)
{
	struct sample_head *head = &w->sample.head;
	u64 frame_count;
	long size;

	head->time_ns = bpf_ktime_get_ns();
	head->pid = process_id(task);
	head->tid = thread_id(task);
	head->cpu = bpf_get_smp_processor_id();
	head->code_pages = BPF_CORE_READ(task, mm, exec_vm);
	bpf_get_current_comm(head->comm, sizeof(head->comm));

	size = ctx ? bpf_get_stack(ctx, w->sample.frames, MAX_KERNEL_FRAMES * 8, 0) : 0;
	head->kernel_frames = size > 0 ? (u64)size / 8 : 0;
	w->frame_count = head->kernel_frames;
	head->outcome = OUTCOME_COMPLETE;
	head->lua_global = head->precise_ip = head->leaf_inode = head->request = 0;
	head->route = -1;
	/* A kernel thread, or one that is exiting, has no user stack. */
	if (head->code_pages) {
		walk_user_stack(w, task, process, ip);
		if (READ_ONCE(stack_route_site) && head->outcome == OUTCOME_COMPLETE)
			head->route = route_on_stack(w);
	}
	frame_count = READ_ONCE(w->frame_count);
	barrier_var(frame_count);
	if (frame_count > MAX_FRAMES)
		frame_count = MAX_FRAMES;
	head->user_frames = frame_count - head->kernel_frames;
	return __builtin_offsetof(struct sample_record, frames) + frame_count * 8;
}

/* Samples the current task's stack. Returns the sample's timestamp, or 0 if no sample was taken. */
static __always_inline u64 send_sample(struct bpf_perf_event_data *ctx, u32 event, bool with_memory_fields)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u32 scratch = SCRATCH_FOR_EVENTS, pid = process_id(task), kernel_tid = task->pid;
	struct process *process = bpf_map_lookup_elem(&cl_targets, &pid);
	struct walk *w = bpf_map_lookup_elem(&cl_scratch, &scratch);
	struct sample_head *head;
	struct turn *turn;
	bool remapped;
	u64 size;

	tally(TALLY_OVERFLOWS + event, 1);
	if (kernel_tid)
		tally(TALLY_INTERRUPTS, 1);
	if (!process || !w)
		return 0;
	head = &w->sample.head;
	if (!with_memory_fields)
		__builtin_memset(&head->memory, 0, sizeof(head->memory));
	else if (!read_memory_fields(ctx, &head->memory))
		return 0;
	head->kind = RECORD_SAMPLE;
	head->event = event;
	head->span = mark_span_sampled(task);
	head->period = ctx->sample_period;
	size = fill_sample(ctx, w, task, process, ctx->regs.ip);
	if (head->code_pages)
		head->leaf_inode = library_at(task, w->user.ip);
	head->is_in_trap = head->code_pages && is_in_trap(&w->user, ctx->regs.ip);
	turn = READ_ONCE(routes_from_reads) ? bpf_task_storage_get(&cl_turns, task, NULL, 0) : NULL;
	if (turn)
		head->route = route_of_task(&w->route, task, running_task_id(&turn->tasks, task));

	/* A change of mappings wakes user space, which must read them while the process still exists. */
	remapped = process->code_pages != head->code_pages;
	if (remapped)
		process->code_pages = head->code_pages;
	if ((event == off_cpu_event && bpf_map_update_elem(&cl_asleep, &kernel_tid, &head->tid, BPF_ANY)) ||
	    !emit(&w->sample, size, remapped))
		tally(TALLY_SAMPLES_DROPPED + head->event, 1);
	tally(TALLY_SAMPLING_NS, bpf_ktime_get_ns() - head->time_ns);
	return head->time_ns;
}

SEC("perf_event")
int cl_sample(struct bpf_perf_event_data *ctx)
{
	send_sample(ctx, bpf_get_attach_cookie(ctx), true);
	return 0;
}

/* Reports when a thread that was sampled as it left its CPU runs again, which ends its off-CPU time. */
SEC("tp_btf/sched_switch")
int cl_woke(u64 *ctx)
{
	u32 kernel_tid = ((struct task_struct *)ctx[2])->pid,
	    *tid = bpf_map_lookup_elem(&cl_asleep, &kernel_tid);
	struct woke_record record = { .kind = RECORD_WOKE };

	if (!tid)
		return 0;
	record.tid = *tid;
	record.time_ns = bpf_ktime_get_ns();
	bpf_map_delete_elem(&cl_asleep, &kernel_tid);
	emit_or_tally(&record, sizeof(record), false);
	return 0;
}
