/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Tells, from inside a system call on a socket, which side the socket is on and where the call's bytes are. */
#pragma once

#include "common.h"

/* The system calls that move a socket's bytes through the caller's memory, on x86-64. */
enum { NR_READ = 0, NR_WRITE = 1, NR_READV = 19, NR_WRITEV = 20 };
enum { NR_SENDTO = 44, NR_RECVFROM = 45, NR_SENDMSG = 46, NR_RECVMSG = 47 };
#define MESSAGE_VECTOR 16 /* the offset of `msg_iov` in `struct msghdr` */

/* A piece of the target's memory, which is laid out as `struct iovec` is. */
struct bytes {
	u64 address;
	u64 length;
};

/* The list of `struct bytes` that the current call has moved, or 0 if the call takes no list. */
static __always_inline u64 vector_of_call(struct task_struct *task)
{
	struct pt_regs *call = (struct pt_regs *)bpf_task_pt_regs(task);
	u64 number = call->orig_ax;

	if (number == NR_SENDMSG || number == NR_RECVMSG)
		return word_at(call->si + MESSAGE_VECTOR);
	return number == NR_READV || number == NR_WRITEV ? call->si : 0;
}

/* The first of the `total` bytes that the current call has moved. There are none in a call such as sendfile. */
static __always_inline struct bytes first_bytes_of_call(struct task_struct *task, u64 total)
{
	struct pt_regs *call = (struct pt_regs *)bpf_task_pt_regs(task);
	u64 number = call->orig_ax;
	struct bytes first;

	if (number == NR_READ || number == NR_WRITE || number == NR_SENDTO || number == NR_RECVFROM)
		return (struct bytes){ .address = call->si, .length = total };
	/* A failed read leaves zeros. */
	bpf_probe_read_user(&first, sizeof(first), (void *)vector_of_call(task));
	first.length = first.length < total ? first.length : total;
	return first;
}

/* Whether a client opened the connection. Its socket inherits the listener's backlog, or else the listener's name. */
static __always_inline bool is_accepted(struct sock *sk)
{
	if (sk->__sk_common.skc_family != AF_UNIX)
		return sk->sk_max_ack_backlog;
	return bpf_core_type_exists(struct unix_sock) && BPF_CORE_READ((struct unix_sock *)sk, addr);
}
