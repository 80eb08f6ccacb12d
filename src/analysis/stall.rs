//! Finds requests that held their worker for long enough to delay the others that it serves.

use super::blame::{Blame, Culprit, Culprits};
use super::statistics::ratio;
use crate::model::{Recording, Sample, SlowRequest, Totals};

/// A request stalls its worker if it runs for this long, which a client can notice.
const MIN_STALL_NS: u64 = 10_000_000;
/// It must also run this many times as long as the mean request. Otherwise such requests are simply the
/// program's work. The value is a judgement.
const MIN_TIMES_THE_MEAN: f64 = 10.0;

#[derive(Debug)]
pub struct Stall {
    pub route: String,
    /// The CPU time of the route's longest request.
    pub longest_ns: u64,
    /// The stalling requests that were kept. A recording keeps only a few slow requests of each second.
    pub requests: usize,
    /// The function with the most samples during those requests. Without one, the stall may have been a pause of
    /// a virtual machine, which counts as CPU time too.
    pub culprit: Option<Culprit>,
}

impl Stall {
    /// The stalls of the route that has the longest one. `totals` must be those of `recording`.
    pub fn worst(recording: &Recording, totals: &Totals) -> Option<Stall> {
        let times = totals.routes.values().map(|route| &route.times.cpu_ns);
        let mean_ns =
            ratio(times.clone().map(|ns| ns.sum() as f64).sum(), times.map(|ns| ns.count() as f64).sum())?;
        let stall_ns = |request: &SlowRequest| {
            let ns = request.cpu_ns?.saturating_sub(request.probe_ns);
            (ns >= MIN_STALL_NS && ns as f64 >= MIN_TIMES_THE_MEAN * mean_ns).then_some(ns)
        };
        let slow = recording.windows.iter().flat_map(|window| &window.slowest);
        let longest = slow.clone().max_by_key(|request| stall_ns(request))?;
        let longest_ns = stall_ns(longest)?;
        let stalls: Vec<_> =
            slow.filter(|request| request.route == longest.route && stall_ns(request).is_some()).collect();

        let is_during_a_stall = |sample: &&Sample| {
            let covers = |stall: &&SlowRequest| {
                stall.pid == sample.pid
                    && sample.time_ns.checked_sub(stall.start_ns).is_some_and(|ns| ns < stall.wall_ns)
            };
            sample.route == Some(longest.route) && stalls.iter().any(covers)
        };
        let samples = recording.cpu_samples().filter(is_during_a_stall);
        // However long a machine is paused, its timer fires only once, as it resumes.
        let was_running = samples.clone().map(Sample::count).sum::<u64>() > stalls.len() as u64;
        let mut culprits = Culprits::default();
        for sample in samples.filter(|_| was_running) {
            culprits.add(Blame::of(recording, sample).as_ref(), sample.period as f64, sample.count());
        }
        Some(Stall {
            route: recording.routes[longest.route].clone(),
            longest_ns,
            requests: stalls.len(),
            culprit: culprits.ranked().into_iter().next(),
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
        Stall::worst(&recording, &Totals::of(&recording)).unwrap().culprit.map(|culprit| culprit.name)
    }

    #[test]
    fn a_paused_machine_gets_no_function_blamed() {
        assert_eq!([culprit(1), culprit(4)], [None, Some("rebuild".into())]);
    }
}
