//! Attaches the hooks that watch for stalls, and takes them out while the overhead budget can't pay for them.
//!
//! A stall is one request's holding its worker while others wait. The hooks time each turn: a stretch in
//! which a worker makes no progress for its clients. They run at every context switch of the host, so their
//! cost follows the whole host's work and not the target's. A window is about a second of a recording. Rates
//! are CPU time for each unit of time, and the income is the rate that the budget allows.

use super::programs::{Programs, types};
use super::records::Plain;
use crate::host::clock::now_ns;
use crate::model::Pid;
use anyhow::Result;
use libbpf_rs::{Link, MapCore, MapFlags};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// The share of the budget that the hooks may take. The rest keeps sampling and bursts of probing alive.
const BUDGET_SHARE: f64 = 0.5;
/// The hooks may always cost this rate, 0.2% of a CPU, which is judged too little to matter. A nearly idle
/// target's income is less than cachelens's own process costs, so detaching the hooks would not bring the
/// overhead within the budget.
const FLOOR_RATE: f64 = 0.002;
/// The hooks come out after this many windows in a row over their limit, so that a brief spell does not end them.
const WINDOWS_OVER_LIMIT: u32 = 3;
/// The hook on reads comes out after one window at this many times its limit, which is the whole budget. On a
/// busy proxy that cost persists, and a short recording could never make up for more such windows.
const READS_OUT_AT_ONCE: f64 = 1.0 / BUDGET_SHARE;
/// Detached hooks are tried again after this many windows, since their cost can't be known meanwhile. About a
/// minute is a round figure: each failed try exceeds the limit, and each rest misses stalls.
const WINDOWS_OF_REST: u32 = 60;

/// Decides in which windows the hooks are in.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Pace {
    Watching { windows_over_limit: u32 },
    Resting { windows: u32, cost_rate: f64 },
}

impl Pace {
    const FRESH: Pace = Pace::Watching { windows_over_limit: 0 };

    /// The pace after a window in which the hooks cost `cost_rate`, and the budget earned `income`. They come out
    /// at once if they cost over `out_at_once` times their limit.
    fn next(self, cost_rate: f64, income: f64, out_at_once: f64) -> Pace {
        let limit = (BUDGET_SHARE * income).max(FLOOR_RATE);
        match self {
            Pace::Watching { .. } if cost_rate <= limit => Pace::FRESH,
            Pace::Watching { windows_over_limit }
                if windows_over_limit + 1 < WINDOWS_OVER_LIMIT && cost_rate <= out_at_once * limit =>
            {
                Pace::Watching { windows_over_limit: windows_over_limit + 1 }
            }
            Pace::Watching { .. } => Pace::Resting { windows: 0, cost_rate },
            Pace::Resting { windows, cost_rate } if cost_rate <= limit || windows + 1 >= WINDOWS_OF_REST => {
                Pace::FRESH
            }
            Pace::Resting { windows, cost_rate } => Pace::Resting { windows: windows + 1, cost_rate },
        }
    }
}

/// Some hooks that go in and come out together.
pub struct PacedHooks {
    attach: fn(&Programs) -> Result<Vec<Link>>,
    links: Vec<Link>,
    pace: Pace,
    /// The multiple of their limit at which the hooks come out after one window.
    out_at_once: f64,
    /// When the hooks last went in.
    pub since_ns: u64,
    /// How many times larger the budget would have had to be, if the hooks have ever come out.
    pub shortfall: Option<f64>,
}

impl PacedHooks {
    fn start(
        programs: &Programs,
        attach: fn(&Programs) -> Result<Vec<Link>>,
        out_at_once: f64,
    ) -> Result<PacedHooks> {
        Ok(PacedHooks {
            attach,
            links: attach(programs)?,
            pace: Pace::FRESH,
            out_at_once,
            since_ns: now_ns(),
            shortfall: None,
        })
    }

    fn keep_within_budget(&mut self, programs: &Programs, cost_rate: f64, income: f64) {
        self.pace = self.pace.next(cost_rate, income, self.out_at_once);
        match (self.pace, self.links.is_empty()) {
            (Pace::Resting { cost_rate, .. }, false) => {
                self.links.clear();
                self.shortfall = self.shortfall.or(Some(cost_rate / (BUDGET_SHARE * income)));
            }
            (Pace::Watching { .. }, true) => {
                self.links = (self.attach)(programs).unwrap_or_default();
                self.since_ns = now_ns();
            }
            _ => {}
        }
    }
}

pub struct StallWatch {
    /// The hooks that find stalls. What BPF knows of a turn that began before they went in is incomplete.
    pub turns: PacedHooks,
    /// The hook that finds the threads of an async runtime, and the routes of its tasks.
    pub reads: Option<PacedHooks>,
}

impl StallWatch {
    pub fn start(programs: &Programs, has_tasks: bool) -> Result<StallWatch> {
        let reads = has_tasks
            .then(|| PacedHooks::start(programs, Programs::hook_task_reads, READS_OUT_AT_ONCE))
            .transpose()?;
        Ok(StallWatch { turns: PacedHooks::start(programs, Programs::hook_turns, f64::INFINITY)?, reads })
    }

    /// Starts watching a process that has one worker, which is its main thread. The threads of an async runtime
    /// are found by BPF instead.
    pub fn add_process(&self, programs: &Programs, pid: Pid) {
        // SAFETY: the call takes no pointer, and a result of 0 or more is a new descriptor that nothing else owns.
        let process = unsafe {
            let fd = libc::syscall(libc::SYS_pidfd_open, pid.0, 0) as i32;
            (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))
        };
        if let Some(process) = process.filter(|_| self.reads.is_none()) {
            // The update fails only for a process that has exited.
            let (key, turn) = (process.as_raw_fd().to_ne_bytes(), types::turn::default());
            let _ = programs.skeleton.maps.cl_turns.update(&key, turn.as_bytes(), MapFlags::ANY);
        }
    }

    /// Takes hooks out or puts them back, after a window in which they cost `cost_rate` in all. The hook on reads
    /// comes out first, since a stall with no route is still of use.
    pub fn keep_within_budget(&mut self, programs: &Programs, cost_rate: f64, income: f64) {
        let had_reads = self.reads.as_ref().is_some_and(|reads| !reads.links.is_empty());
        self.reads.iter_mut().for_each(|reads| reads.keep_within_budget(programs, cost_rate, income));
        self.turns.keep_within_budget(programs, if had_reads { 0.0 } else { cost_rate }, income);
    }

    /// How many times larger the budget would have had to be, if the hook on reads has ever come out.
    pub fn shortfall_for_reads(&self) -> Option<f64> {
        self.reads.as_ref()?.shortfall
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of windows for which the hooks are in, of 120 at this cost and income.
    fn windows_watched(cost_rate: f64, income: f64, out_at_once: f64) -> usize {
        let next = |pace: &Pace| Some(pace.next(cost_rate, income, out_at_once));
        let paces = std::iter::successors(Some(Pace::FRESH), next).take(120);
        paces.filter(|pace| matches!(pace, Pace::Watching { .. })).count()
    }

    #[test]
    fn the_hooks_rest_only_where_they_would_break_the_budget() {
        let cases = [(0.004, 0.01), (0.001, 0.0), (0.008, 0.01), (0.05, 0.01)];
        let watched =
            |out_at_once| cases.map(|(cost_rate, income)| windows_watched(cost_rate, income, out_at_once));
        assert_eq!([f64::INFINITY, READS_OUT_AT_ONCE].map(watched), [[120, 120, 6, 6], [120, 120, 6, 2]]);
        assert_eq!(Pace::Resting { windows: 0, cost_rate: 0.05 }.next(0.0, 0.2, f64::INFINITY), Pace::FRESH);
    }
}
