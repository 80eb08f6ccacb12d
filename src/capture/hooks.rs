//! Says which of the kernel's tracepoints our programs can hook. A hook costs a small part of
//! what a uprobe does, since it needs no trap, but it runs for every process on the host.

use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::Typedef;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hooks {
    /// The hook on TCP reads, which tells how long data lay in its socket's queue.
    pub arrivals: bool,
    /// The hooks on ticks, sleeps and reads, which find stalls. They know only x86-64's registers and system calls.
    pub turns: bool,
    /// The hooks on socket calls, at which requests can be followed. They came with Linux 6.3.
    pub sockets: bool,
}

impl Hooks {
    pub fn of_this_kernel() -> Hooks {
        let Ok(types) = Btf::from_vmlinux() else { return Hooks::default() };
        let has_tracepoint = |name| types.type_by_name::<Typedef>(&format!("btf_trace_{name}")).is_some();
        let arrivals = has_tracepoint("tcp_rcv_space_adjust");
        let turns = arrivals && cfg!(target_arch = "x86_64");
        Hooks { arrivals, turns, sockets: turns && has_tracepoint("sock_recv_length") }
    }
}
