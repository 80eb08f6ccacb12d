//! Finds the threads that are worth watching: those that do the target's work.

use crate::model::{Pid, Tid};
use crate::target::process;
use std::collections::{BTreeMap, BTreeSet};

/// A thread is busy if it ran for at least this share of the time that the busiest did.
const BUSY: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Thread {
    pub pid: Pid,
    pub tid: Tid,
}

/// Each thread's CPU time at the last look, in the scheduler's ticks.
#[derive(Default)]
pub struct BusyThreads(BTreeMap<Tid, u64>);

impl BusyThreads {
    /// The busiest come first. In a process where some are known to serve requests, the others are left out.
    pub fn since_last_look(&mut self, pids: &[Pid], serving: &BTreeSet<Tid>) -> Vec<Thread> {
        let (before, mut ran) = (std::mem::take(&mut self.0), Vec::new());
        for &pid in pids {
            let tids = process::threads(pid);
            let any_serves = tids.iter().any(|tid| serving.contains(tid));
            for (tid, stat) in tids.into_iter().filter_map(|tid| Some((tid, process::thread_stat(pid, tid)?)))
            {
                self.0.insert(tid, stat.cpu_ticks);
                let ticks = before.get(&tid).map_or(0, |then| stat.cpu_ticks.saturating_sub(*then));
                if ticks > 0 && (serving.contains(&tid) || !any_serves) {
                    ran.push((ticks, Thread { pid, tid }));
                }
            }
        }
        ran.sort_by_key(|&(ticks, _)| std::cmp::Reverse(ticks));
        let least = ran.first().map_or(0.0, |&(ticks, _)| BUSY * ticks as f64);
        ran.into_iter().filter(|&(ticks, _)| ticks as f64 >= least).map(|(_, thread)| thread).collect()
    }
}
