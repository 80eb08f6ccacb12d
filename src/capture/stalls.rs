//! Finds the stalls in the workers' long turns, from the samples that fell in those turns.
//!
//! A turn is a stretch in which BPF saw a worker make no progress for its clients. It can still be long because the
//! worker served many quick requests, so only a run of samples in one and the same request makes a stall.

use super::programs::types::turn_record;
use crate::model::{LuaMode, Pid, RouteId, StackId, Stall, StalledStack, Tid};
use std::collections::{HashMap, HashSet};

/// The shortest stall. It must equal `LONG_TURN_NS` in `bpf/turns.h`, which gives the reason for the value.
const MIN_STALL_NS: u64 = 12_000_000;
/// The most samples that are kept of one turn, which bounds the memory for a worker that hangs. They
/// cover over a minute of running, and the rest of a longer turn is divided as those were.
const MAX_GLIMPSES: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub enum Activity {
    Running {
        period_ns: u64,
    },
    /// The worker is about to block, having already been blocked for this long in the turn.
    Blocking {
        after_ns: u64,
    },
}

/// One sample of a worker.
#[derive(Clone, Copy, Debug)]
pub struct Glimpse {
    /// The sample's time, since the recording began.
    pub time_ns: u64,
    /// A value that is the same only for samples of one request, or 0 outside any request.
    pub request: u64,
    pub route: Option<RouteId>,
    pub stack: StackId,
    pub lua: Option<LuaMode>,
    pub activity: Activity,
}

#[derive(Default)]
struct Turn {
    number: u32,
    glimpses: Vec<Glimpse>,
}

#[derive(Default)]
pub struct StallFinder {
    /// Each worker's latest turn that has a sample.
    turns: HashMap<(Pid, Tid), Turn>,
    /// The processes that have been seen in a request. A proxy's other processes, such as a cache's cleaner,
    /// keep no client waiting.
    serving: HashSet<Pid>,
}

impl StallFinder {
    pub fn note_serving(&mut self, pid: Pid) {
        self.serving.insert(pid);
    }

    pub fn add(&mut self, pid: Pid, tid: Tid, turn_number: u32, glimpse: Glimpse) {
        self.serving.extend((glimpse.request != 0).then_some(pid));
        let turn = self.turns.entry((pid, tid)).or_default();
        if std::mem::replace(&mut turn.number, turn_number) != turn_number {
            turn.glimpses.clear();
        }
        turn.glimpses.extend((turn.glimpses.len() < MAX_GLIMPSES).then_some(glimpse));
    }

    pub fn forget(&mut self, pid: Pid) {
        self.turns.retain(|&(owner, _), _| owner != pid);
        self.serving.remove(&pid);
    }

    /// Returns the stalls in a turn that has ended. `started_ns` is the start of the recording.
    pub fn stalls_in(&mut self, ended: &turn_record, started_ns: u64) -> Vec<Stall> {
        let (pid, tid) = (Pid(ended.pid), Tid(ended.tid));
        let turn = self.turns.remove(&(pid, tid)).filter(|turn| turn.number == ended.turn);
        let mut glimpses = turn.unwrap_or_default().glimpses;
        fill_gaps(&mut glimpses);
        let weighed = weigh(&glimpses, ended);
        let runs = weighed.chunk_by(|(a, _), (b, _)| a.request == b.request);
        let unsampled = Stall {
            seen_ns: ended.start_ns.saturating_sub(started_ns),
            blocked_ns: ended.blocked_ns.saturating_sub(ended.sampled_blocked_ns),
            ..Stall::default()
        };
        let stalls = runs.map(stall_of).chain([unsampled]).map(|stall| Stall { pid, tid, ..stall });
        stalls.filter(|stall| stall.held_ns() >= MIN_STALL_NS && self.serving.contains(&pid)).collect()
    }
}

/// Gives a sample in which no request was found to the request on both sides of it, since a stack walk can fail.
fn fill_gaps(glimpses: &mut [Glimpse]) {
    for middle in 1..glimpses.len().saturating_sub(1) {
        if glimpses[middle].request == 0 && glimpses[middle - 1].request == glimpses[middle + 1].request {
            glimpses[middle].request = glimpses[middle - 1].request;
        }
    }
}

/// Pairs each sample with the part of the turn's time that it stands for.
fn weigh(glimpses: &[Glimpse], turn: &turn_record) -> Vec<(Glimpse, u64)> {
    let period = |glimpse: &Glimpse| match glimpse.activity {
        Activity::Running { period_ns } => period_ns as f64,
        Activity::Blocking { .. } => 0.0,
    };
    let sampled_ns: f64 = glimpses.iter().map(period).sum();
    let mut blocked_until_ns = turn.sampled_blocked_ns;
    let with_time = |glimpse: &Glimpse| match glimpse.activity {
        Activity::Running { .. } => {
            (*glimpse, (turn.running_ns as f64 * period(glimpse) / sampled_ns) as u64)
        }
        Activity::Blocking { after_ns } => {
            (*glimpse, std::mem::replace(&mut blocked_until_ns, after_ns).saturating_sub(after_ns))
        }
    };
    let mut weighed: Vec<_> = glimpses.iter().rev().map(with_time).collect();
    weighed.reverse();
    weighed
}

/// Adds up consecutive samples of one request.
fn stall_of(run: &[(Glimpse, u64)]) -> Stall {
    let first = run[0].0;
    // One sample may be of a quick request, or of a paused machine. Outside requests, two samples in a row
    // may well be of different work, such as two handshakes.
    let ran_for_long = first.request != 0 && run.len() > 1;
    let mut stall = Stall {
        seen_ns: first.time_ns,
        route: run.iter().find_map(|(glimpse, _)| glimpse.route),
        ..Stall::default()
    };
    for &(Glimpse { stack, lua, activity, .. }, ns) in run {
        match activity {
            Activity::Running { .. } if ran_for_long => stall.running_ns += ns,
            Activity::Running { .. } => continue,
            Activity::Blocking { .. } => stall.blocked_ns += ns,
        }
        match stall.stacks.iter_mut().find(|known| known.stack == stack) {
            Some(known) => known.ns += ns,
            None => stall.stacks.push(StalledStack { stack, lua, ns }),
        }
    }
    stall
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;
    const RUNNING: Activity = Activity::Running { period_ns: 10 * MS };

    /// The request, the milliseconds running and those blocked of each stall, given samples 10 ms apart.
    fn stalls(samples: &[(u64, Activity)], running_ms: u64, blocked_ms: u64) -> Vec<(u32, u64, u64)> {
        let mut finder = StallFinder::default();
        for (index, &(request, activity)) in (0..).zip(samples) {
            let (route, stack) = (Some(RouteId(request as u32)), StackId(0));
            finder.add(
                Pid(0),
                Tid(0),
                7,
                Glimpse { time_ns: index * 10 * MS, request, route, stack, lua: None, activity },
            );
        }
        let (running_ns, blocked_ns) = (running_ms * MS, blocked_ms * MS);
        let turn = turn_record {
            turn: 7,
            running_ns,
            blocked_ns,
            sampled_blocked_ns: blocked_ns,
            ..Default::default()
        };
        let summary = |stall: Stall| (stall.route.unwrap().0, stall.running_ns / MS, stall.blocked_ns / MS);
        finder.stalls_in(&turn, 0).into_iter().map(summary).collect()
    }

    #[test]
    fn a_long_turn_of_quick_requests_is_no_stall() {
        assert_eq!(
            stalls(&[(1, RUNNING), (2, RUNNING), (0, RUNNING), (0, RUNNING), (3, RUNNING)], 50, 0),
            []
        );
        assert_eq!(stalls(&[(1, RUNNING)], 19, 0), []);
    }

    #[test]
    fn a_request_gets_its_own_part_of_a_turn() {
        assert_eq!(stalls(&[(1, RUNNING), (2, RUNNING), (0, RUNNING), (2, RUNNING)], 40, 0), [(2, 30, 0)]);
    }

    #[test]
    fn each_sleep_goes_to_the_request_that_began_it() {
        let blocking = |after_ms| Activity::Blocking { after_ns: after_ms * MS };
        assert_eq!(
            stalls(&[(1, blocking(0)), (2, blocking(1)), (2, blocking(11)), (3, blocking(21))], 1, 23),
            [(2, 0, 20)]
        );
    }
}
