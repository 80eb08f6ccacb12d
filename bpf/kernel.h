/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Declares the few kernel types and constants that the programs use, in place of a generated vmlinux.h. CO-RE
 * relocates each field by name, so only the names and widths matter.
 */
#pragma once

typedef unsigned char __u8, u8;
typedef unsigned short __u16, __be16, u16;
typedef unsigned int __u32, __be32, __wsum, u32;
typedef unsigned long long __u64, u64;
typedef signed char s8;
typedef short s16;
typedef int __s32, s32;
typedef long long __s64, s64;
typedef _Bool bool;
enum { false, true };

/* These values are ABI, from the kernel's include/uapi/linux/bpf.h. */
enum {
	BPF_MAP_TYPE_HASH = 1,
	BPF_MAP_TYPE_ARRAY = 2,
	BPF_MAP_TYPE_PERF_EVENT_ARRAY = 4,
	BPF_MAP_TYPE_PERCPU_HASH = 5,
	BPF_MAP_TYPE_PERCPU_ARRAY = 6,
	BPF_MAP_TYPE_ARRAY_OF_MAPS = 12,
	BPF_MAP_TYPE_QUEUE = 22,
	BPF_MAP_TYPE_SK_STORAGE = 24,
	BPF_MAP_TYPE_RINGBUF = 27,
	BPF_MAP_TYPE_TASK_STORAGE = 29,
};
#define BPF_ANY 0
#define BPF_NOEXIST 1
#define BPF_F_NO_PREALLOC 1
#define BPF_F_MMAPABLE (1 << 10)
#define BPF_F_USER_STACK (1 << 8)
#define BPF_LOCAL_STORAGE_GET_F_CREATE 1
#define BPF_RB_NO_WAKEUP 1
#define BPF_RB_FORCE_WAKEUP 2
#define BPF_RB_AVAIL_DATA 0
#define BPF_RB_RING_SIZE 1

/* These values are ABI, from the kernel's include/uapi/linux/perf_event.h. */
#define PERF_SAMPLE_ADDR (1 << 3)
#define PERF_SAMPLE_RAW (1 << 10)
#define PERF_SAMPLE_WEIGHT_TYPE (1 << 14 | 1 << 24)
#define PERF_SAMPLE_DATA_SRC (1 << 15)

/* These values are ABI, from the kernel's socket.h, tcp_states.h, errno-base.h and sched.h. */
enum { TCP_FIN_WAIT1 = 4, TCP_LAST_ACK = 9 };
enum { EINTR = 4, EAGAIN = 11 };
enum { MSG_PEEK = 2 };
enum { SOCK_DGRAM = 2 };
enum { AF_UNIX = 1, AF_INET = 2, AF_INET6 = 10 };
enum { TASK_INTERRUPTIBLE = 1, TASK_UNINTERRUPTIBLE = 2 };

/* The bit of a socket's flags that is set while its send buffer is full, from the kernel's include/linux/net.h. */
#define SOCK_NOSPACE (1 << 2)

struct bpf_dynptr {
	u64 opaque[2];
};

struct bpf_perf_event_value {
	u64 counter, enabled, running;
};

/* The user-visible head of `struct pt_regs`, which is ABI. */
#if defined(__TARGET_ARCH_x86)
struct registers {
	u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, orig_ax, ip, cs, flags, sp, ss;
};
#define ARG0(r) ((r)->di)
#define ARG1(r) ((r)->si)
#define ARG2(r) ((r)->dx)
#define ARG3(r) ((r)->cx)
#elif defined(__TARGET_ARCH_arm64)
struct registers {
	u64 x[29], bp, lr, sp, ip, pstate;
};
#define ARG0(r) ((r)->x[0])
#define ARG1(r) ((r)->x[1])
#define ARG2(r) ((r)->x[2])
#define ARG3(r) ((r)->x[3])
#else
#error "cachelens supports x86-64 and arm64"
#endif

struct bpf_perf_event_data {
	struct registers regs;
	u64 sample_period;
	u64 addr;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct {
	int counter;
} atomic_t;

struct ns_common {
	unsigned int inum;
};

struct pid_namespace {
	struct ns_common ns;
};

struct upid {
	int nr;
	struct pid_namespace *ns;
};

struct pid {
	unsigned int level;
	struct upid numbers[1];
};

struct mm_struct {
	unsigned long exec_vm;
	unsigned long start_code;
	unsigned long end_code;
};

struct inode {
	unsigned long i_ino;
};

struct hlist_node {
	struct hlist_node *next;
};

struct hlist_head {
	struct hlist_node *first;
};

struct file {
	struct inode *f_inode;
	struct hlist_head *f_ep;
};

struct epoll_event {
	u64 data;
};

/* One file's registration with one epoll instance. */
struct epitem {
	struct hlist_node fllink;
	struct epoll_event event;
};

struct socket {
	unsigned long flags;
	struct file *file;
};

struct in6_addr {
	union {
		__be32 u6_addr32[4];
	} in6_u;
};

struct sock_common {
	__be32 skc_daddr;
	__be16 skc_dport;
	unsigned short skc_family;
	struct in6_addr skc_v6_daddr;
};

struct sock {
	struct sock_common __sk_common;
	struct socket *sk_socket;
	u32 sk_max_ack_backlog;
	u16 sk_type;
};

struct unix_sock {
	struct unix_address *addr;
};

struct inet_connection_sock {
	struct {
		u32 lrcvtime;
	} icsk_ack;
};

struct tcp_sock {
	struct inet_connection_sock inet_conn;
	u64 tcp_mstamp;
	u64 bytes_sent;
	u64 bytes_received;
};

struct vm_area_struct {
	struct file *vm_file;
};

struct signal_struct {
	atomic_t live;
	unsigned long long sum_sched_runtime;
};

struct sched_entity {
	u64 sum_exec_runtime;
};

struct uprobe_task {
	unsigned long vaddr;
	unsigned long xol_vaddr;
};

struct sched_info {
	u64 run_delay;
};

struct thread_struct {
	unsigned long fsbase;
};

struct pt_regs {
	unsigned long di;
	unsigned long si;
	unsigned long orig_ax;
};

struct task_io_accounting {
	u64 syscw;
};

struct page_frag {
	struct page *page;
	u32 offset;
};

struct task_struct {
	struct page_frag task_frag;
	struct task_io_accounting ioac;
	struct thread_struct thread;
	struct sched_info sched_info;
	struct uprobe_task *utask;
	int pid;
	int tgid;
	struct sched_entity se;
	struct mm_struct *mm;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct signal_struct *signal;
};

struct perf_raw_frag {
	void *data;
	u32 size;
};

struct perf_raw_record {
	struct perf_raw_frag frag;
};

union perf_sample_weight {
	u64 full;
};

union perf_mem_data_src {
	u64 val;
};

struct perf_sample_data {
	u64 sample_flags;
	u64 addr;
	union perf_sample_weight weight;
	union perf_mem_data_src data_src;
	struct perf_raw_record *raw;
};

/* What a perf-event program's context really points to. */
struct bpf_perf_event_data_kern {
	struct perf_sample_data *data;
};

#pragma clang attribute pop
