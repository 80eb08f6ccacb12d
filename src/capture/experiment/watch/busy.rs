//! Finds the threads that do the target's work, since only those are worth a watchpoint.

use crate::model::{Pid, Tid};
use crate::target::process;
use std::collections::{BTreeMap, BTreeSet};

/// A thread is busy if it ran for at least this share of the time that the busiest did. The share is meant to
/// keep unevenly loaded workers, and to leave out housekeeping threads.
const MIN_SHARE_OF_BUSIEST: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Thread {
    pub pid: Pid,
    pub tid: Tid,
}

/// Each thread's CPU time when the threads were last listed, in the clock ticks of `/proc`.
#[derive(Default)]
pub struct BusyThreads(BTreeMap<Tid, u64>);

impl BusyThreads {
    /// The threads that were busy since the last call, busiest first. If any of a process's threads are in
    /// `serving`, and so known to serve requests, its other threads are left out.
    pub fn since_last_call(&mut self, pids: &[Pid], serving: &BTreeSet<Tid>) -> Vec<Thread> {
        let (before, mut ran) = (std::mem::take(&mut self.0), Vec::new());
        for &pid in pids {
            let tids = process::threads(pid);
            let any_serves = tids.iter().any(|tid| serving.contains(tid));
            for (tid, stat) in tids.into_iter().filter_map(|tid| Some((tid, process::thread_stat(pid, tid)?)))
            {
                self.0.insert(tid, stat.cpu_ticks);
                let ticks = before.get(&tid).map_or(0, |earlier| stat.cpu_ticks.saturating_sub(*earlier));
                if ticks > 0 && (serving.contains(&tid) || !any_serves) {
                    ran.push((ticks, Thread { pid, tid }));
                }
            }
        }
        ran.sort_by_key(|&(ticks, _)| std::cmp::Reverse(ticks));
        let min_ticks = ran.first().map_or(0.0, |&(ticks, _)| MIN_SHARE_OF_BUSIEST * ticks as f64);
        ran.into_iter().filter(|&(ticks, _)| ticks as f64 >= min_ticks).map(|(_, thread)| thread).collect()
    }
}
