//! Says which of the kernel's tracepoints our programs can hook. A hook costs a small part of what a uprobe
//! does, since it needs no trap, but it runs for every process on the host. A follower is the BPF code that
//! tells which request a socket call serves. NGINX has its own, and all other programs use the other
//! followers.

use crate::proxies::{Means, has_own_follower};
use crate::target::{Binaries, Selection};
use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::Typedef;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hooks {
    /// The hook on TCP reads, which tells how long data lay in its socket's queue, and counts what clients send.
    pub arrivals: bool,
    /// The hooks on ticks, sleeps and reads, which find stalls by timing turns: stretches in which a worker
    /// makes no progress for its clients. They know only x86-64's registers and system calls.
    pub turns: bool,
    /// Which followers can use the hooks on socket calls, which came with Linux 6.3.
    pub means: Means,
}

impl Hooks {
    pub fn of_this_kernel() -> Hooks {
        let Ok(types) = Btf::from_vmlinux() else { return Hooks::default() };
        let has_tracepoint = |name| types.type_by_name::<Typedef>(&format!("btf_trace_{name}")).is_some();
        let arrivals = has_tracepoint("tcp_rcv_space_adjust");
        let turns = arrivals && cfg!(target_arch = "x86_64");
        let sockets = turns && has_tracepoint("sock_recv_length");
        Hooks {
            arrivals,
            turns,
            means: Means { own_follower: sockets, other_followers: sockets, prefers_uprobes: false },
        }
    }

    pub fn has_sockets(&self) -> bool {
        self.means.own_follower || self.means.other_followers
    }

    /// Leaves out the followers that none of the selected processes needs, since verifying them is a large part of
    /// starting. A selection that may come to hold any program keeps all.
    pub fn narrowed_to(mut self, selection: &Selection) -> Hooks {
        let is_settled =
            matches!(selection, Selection::Pids(_) | Selection::Name(_) | Selection::Containers(_));
        let (mut binaries, pids) =
            (Binaries::default(), is_settled.then(|| selection.processes().ok()).flatten());
        let executables = pids.into_iter().flatten().filter_map(|pid| binaries.executable(pid));
        let needs_own: Vec<bool> = executables.map(|executable| has_own_follower(&executable)).collect();
        if !needs_own.is_empty() {
            self.means.own_follower &= needs_own.contains(&true);
            self.means.other_followers &= needs_own.contains(&false);
        }
        self
    }
}
