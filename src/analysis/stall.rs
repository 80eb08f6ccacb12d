//! Lists the stalls, in which one request held its worker for long enough to delay the others that it serves.

use super::blame::{Blame, Culprit, Culprits};
use super::statistics::ratio;
use crate::model::{Pid, Recording, Sample, SlowRequest, Stall, StalledStack, Tid, Totals};
use schemars::JsonSchema;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeSet;

/// A timed request stalls its worker if it runs for this long, which a client can notice.
const MIN_STALL_NS: u64 = 10_000_000;
/// A stall stands out if it lasts this many times as long as the mean request runs. Otherwise such requests
/// are simply the program's work. The value is a judgement.
const MIN_TIMES_THE_MEAN: f64 = 10.0;
/// The most stalls that are listed, which are the longest. Each carries a whole stack.
const MAX_LISTED: usize = 200;
/// The kernel function in which a thread leaves its CPU. The frames inside it are those of our own hook.
const SCHEDULER: &str = "__schedule";

/// One stall of one worker.
#[derive(Debug, Serialize, JsonSchema)]
pub struct StallReport {
    /// A moment early in the stall, since the recording began.
    pub seen_ns: u64,
    pub pid: Pid,
    pub tid: Tid,
    /// The request's route. It is null for work that has none, such as a timer's, and where it is not known.
    pub route: Option<String>,
    /// The time for which the worker was held, which is `running_ns` and `blocked_ns` together.
    pub held_ns: u64,
    pub running_ns: u64,
    /// The time for which the worker was asleep in a call.
    pub blocked_ns: u64,
    /// The stack in which the most time went, root first. It is empty if the worker was not sampled.
    pub stack: Vec<String>,
    /// The requests that reached the worker meanwhile, projected from the mean rate of a worker.
    pub requests_delayed: Option<f64>,
    /// How long those requests waited for the stall to end, on average, if they came at an even rate.
    pub mean_delay_ns: f64,
    #[serde(skip)]
    pub culprit: Option<Culprit>,
}

/// The stalls of the route that has the longest one.
#[derive(Debug)]
pub struct WorstStalls {
    pub route: Option<String>,
    pub longest_ns: u64,
    pub count: usize,
    /// The function with the most time in those stalls. Without one, the worker was not sampled in them.
    pub culprit: Option<Culprit>,
    /// Whether most of the time was spent asleep in a call.
    pub is_blocked: bool,
}

#[derive(Debug, Default)]
pub struct Stalls {
    /// The longest stalls, longest first.
    pub listed: Vec<StallReport>,
    pub count: usize,
    pub worst: Option<WorstStalls>,
}

impl Stalls {
    /// `totals` must be those of `recording`.
    pub fn of(recording: &Recording, totals: &Totals) -> Stalls {
        let times = totals.routes.values().map(|route| &route.times.cpu_ns);
        let mean_ns =
            ratio(times.clone().map(|ns| ns.sum() as f64).sum(), times.map(|ns| ns.count() as f64).sum());
        let stands_out = |ns: u64| ns as f64 >= MIN_TIMES_THE_MEAN * mean_ns.unwrap_or(0.0);

        let mut stalls: Vec<Stall> =
            recording.windows.iter().flat_map(|window| window.stalls.clone()).collect();
        if !recording.meta.watches_stalls {
            let slow = recording.windows.iter().flat_map(|window| &window.slowest);
            let is_listed = |request: &&SlowRequest| {
                let is_during = |stall: &Stall| {
                    stall.seen_ns.checked_sub(request.start_ns).is_some_and(|ns| ns < request.wall_ns)
                };
                stalls.iter().any(|stall| stall.pid == request.pid && is_during(stall))
            };
            let unlisted: Vec<_> = slow.filter(|request| !is_listed(request)).collect();
            stalls.extend(
                unlisted.into_iter().filter_map(|request| of_timed_request(recording, request, stands_out)),
            );
        }
        stalls.sort_by_key(|stall| Reverse(stall.held_ns()));
        let rate = rate_of_a_worker(recording, totals);
        Stalls {
            listed: stalls
                .iter()
                .take(MAX_LISTED)
                .map(|stall| StallReport::new(recording, stall, rate))
                .collect(),
            count: stalls.len(),
            worst: WorstStalls::of(recording, &stalls).filter(|worst| stands_out(worst.longest_ns)),
        }
    }
}

/// Treats a timed request with a long CPU time as a stall. This is the fallback for a recording that did not
/// look for every stall.
fn of_timed_request(
    recording: &Recording,
    request: &SlowRequest,
    stands_out: impl Fn(u64) -> bool,
) -> Option<Stall> {
    let running_ns =
        request.cpu_ns?.checked_sub(request.probe_ns).filter(|&ns| ns >= MIN_STALL_NS && stands_out(ns))?;
    let is_of_request = |sample: &&Sample| {
        (sample.pid, sample.route) == (request.pid, Some(request.route))
            && sample.time_ns.checked_sub(request.start_ns).is_some_and(|ns| ns < request.wall_ns)
    };
    let part = |sample: &Sample| StalledStack { stack: sample.stack, lua: sample.lua, ns: sample.period };
    let stacks: Vec<_> = recording.cpu_samples().filter(is_of_request).map(part).collect();
    Some(Stall {
        seen_ns: request.start_ns,
        pid: request.pid,
        tid: request.tid,
        route: Some(request.route),
        running_ns,
        blocked_ns: 0,
        // A virtual machine's pause counts as CPU time too, and yields one timer sample however long it is.
        // So a lone sample gets no blame.
        stacks: if stacks.len() > 1 { stacks } else { Vec::new() },
    })
}

/// The requests that one worker serves in a second, if all that were seen to serve share the load evenly.
fn rate_of_a_worker(recording: &Recording, totals: &Totals) -> Option<f64> {
    let probed = recording.windows.iter().flat_map(|window| &window.workers).map(|worker| worker.tid);
    let sampled = recording.cpu_samples().filter(|sample| sample.route.is_some()).map(|sample| sample.tid);
    let workers: BTreeSet<Tid> = probed.chain(sampled).collect();
    ratio(totals.per_second(totals.requests_begun())?, workers.len() as f64)
}

/// The function that is charged with the most time in some stalls.
fn culprit<'s>(recording: &Recording, stalls: impl IntoIterator<Item = &'s Stall>) -> Option<Culprit> {
    let mut culprits = Culprits::default();
    for &StalledStack { stack, lua, ns } in stalls.into_iter().flat_map(|stall| &stall.stacks) {
        culprits.add(
            Blame::of(recording, &Sample { stack, lua, ..Sample::default() }).as_ref(),
            ns as f64,
            1,
        );
    }
    culprits.heaviest()
}

impl StallReport {
    fn new(recording: &Recording, stall: &Stall, rate: Option<f64>) -> StallReport {
        let heaviest = stall.stacks.iter().max_by_key(|part| part.ns);
        let frames = heaviest.iter().flat_map(|part| &recording.stacks[part.stack].frames);
        let labels = frames.map(|&frame| recording.frames[frame].label());
        StallReport {
            seen_ns: stall.seen_ns,
            pid: stall.pid,
            tid: stall.tid,
            route: stall.route.map(|route| recording.routes[route].clone()),
            held_ns: stall.held_ns(),
            running_ns: stall.running_ns,
            blocked_ns: stall.blocked_ns,
            stack: labels.take_while(|label| !label.starts_with(SCHEDULER)).collect(),
            requests_delayed: rate.map(|rate| rate * stall.held_ns() as f64 / 1e9),
            mean_delay_ns: stall.held_ns() as f64 / 2.0,
            culprit: culprit(recording, [stall]),
        }
    }
}

impl WorstStalls {
    /// `stalls` must be in order, longest first.
    fn of(recording: &Recording, stalls: &[Stall]) -> Option<WorstStalls> {
        let longest = stalls.first()?;
        let alike = stalls.iter().filter(|stall| stall.route == longest.route);
        let total = |part: fn(&Stall) -> u64| alike.clone().map(|stall| part(stall) as f64).sum::<f64>();
        Some(WorstStalls {
            route: longest.route.map(|route| recording.routes[route].clone()),
            longest_ns: longest.held_ns(),
            count: alike.clone().count(),
            culprit: culprit(recording, alike.clone()),
            is_blocked: total(|stall| stall.blocked_ns) > total(|stall| stall.running_ns),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Histogram, RouteId, RouteWindow, Window};

    /// The function blamed for ten requests of 40 ms among many quick ones, given the samples in each.
    fn culprit(samples_in_each: usize) -> Option<String> {
        const STALL_NS: u64 = 40_000_000;
        let mut recording = crate::testing::sampled(&[("app`rebuild", 10 * samples_in_each)]);
        for (sample, index) in recording.samples.iter_mut().zip(0..) {
            (sample.route, sample.time_ns) = (Some(RouteId(0)), index % 10 * STALL_NS);
        }
        let stall = |index| SlowRequest {
            start_ns: index * STALL_NS,
            route: RouteId(0),
            pid: Default::default(),
            tid: Default::default(),
            status: None,
            wall_ns: STALL_NS,
            cpu_ns: Some(STALL_NS),
            probe_ns: 0,
            waiting_ns: None,
            counters: Default::default(),
        };
        let times = Histogram::from_iter([100_000; 1000]);
        let route =
            RouteWindow { requests: 1000, cpu_ns: times.clone(), wall_ns: times, ..RouteWindow::default() };
        recording.routes = vec!["/a".into()];
        recording.windows = vec![Window {
            routes: [(RouteId(0), route)].into(),
            slowest: (0..10).map(stall).collect(),
            ..Window::default()
        }];
        Stalls::of(&recording, &Totals::of(&recording)).worst.unwrap().culprit.map(|culprit| culprit.name)
    }

    #[test]
    fn a_paused_machine_gets_no_function_blamed() {
        assert_eq!([culprit(1), culprit(4)], [None, Some("rebuild".into())]);
    }
}
