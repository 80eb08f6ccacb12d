//! Reduces the recorded requests to a few hundred classes, each with its CPU time and its time blocked.
//!
//! Time that a request spent waiting for its worker is left out, since that belongs to the recorded load.

use crate::cost::metrics::P99;
use crate::model::units::ratio;
use crate::model::{Histogram, Recording, RouteTotals, Totals};
use std::collections::BTreeMap;

/// Each doubling of time is divided into this many classes, each about 4% wide and keeping its requests' mean
/// exactly. The number is a judgement: fewer would blur the percentiles, and more would slow the model.
const CLASSES_IN_A_DOUBLING: f64 = 16.0;
/// Times below this are all in one class. It is a round figure, far below a proxy's time for a request, and
/// it keeps a time of zero out of the logarithm.
const SHORTEST_NS: f64 = 1e3;

/// Requests that take about the same times.
#[derive(Clone, Copy, Default)]
pub struct Class {
    /// The class's share of all requests.
    pub share: f64,
    /// The CPU time, without the probes' share.
    pub cpu_ns: f64,
    pub blocked_ns: f64,
}

/// Pairs the requests of two histograms by rank, since no histogram says which request is which. Returns each
/// pair of values with its number of requests.
fn by_rank(first: &Histogram, second: &Histogram) -> Vec<(f64, f64, u64)> {
    let (mut pairs, mut others) = (Vec::new(), second.buckets());
    let (mut other, mut others_left) = (0.0, 0);
    for (value, mut left) in first.buckets() {
        while left > 0 {
            if others_left == 0 {
                let Some(next) = others.next() else { return pairs };
                (other, others_left) = next;
            }
            let count = left.min(others_left);
            pairs.push((value, other, count));
            (left, others_left) = (left - count, others_left - count);
        }
    }
    pairs
}

/// The classes of one route, with shares that add up to `share`.
fn of_route(route: &RouteTotals, share: f64) -> Option<impl Iterator<Item = Class>> {
    let times = &route.times;
    let net_share = ratio(route.net_cpu_ns()?, times.cpu_ns.mean()?)?;
    let off_cpu_ns = times.wall_ns.sum().saturating_sub(times.cpu_ns.sum());
    let blocked_share =
        ratio(off_cpu_ns.saturating_sub(times.waiting_ns.unwrap_or(0)) as f64, off_cpu_ns as f64)
            .unwrap_or(0.0);
    let share_each = share / times.cpu_ns.count() as f64;
    Some(by_rank(&times.cpu_ns, &times.wall_ns).into_iter().map(move |(cpu_ns, wall_ns, count)| Class {
        share: share_each * count as f64,
        cpu_ns: net_share * cpu_ns,
        blocked_ns: blocked_share * (wall_ns - cpu_ns).max(0.0),
    }))
}

/// The totals of the requests that no cache experiment disturbed. Ordinary recordings are used alone if there
/// are any. Otherwise the experiments give their undisturbed windows, each about a second long.
pub fn undisturbed(recordings: &[&Recording]) -> Totals {
    let ordinary: Vec<_> =
        recordings.iter().copied().filter(|found| found.meta.experiment.is_none()).collect();
    if !ordinary.is_empty() {
        return Totals::of_all(&ordinary);
    }
    let quiet_part = |recording: &&Recording| {
        // An older file does not say which of its windows were disturbed, so all may have been.
        let is_marked = recording.windows.iter().any(|window| window.is_disturbed)
            || recording.rounds.is_empty() && recording.observations.is_empty();
        let quiet = recording.windows.iter().filter(|window| is_marked && !window.is_disturbed);
        Totals::of_windows(&recording.meta, &recording.routes, quiet)
    };
    Totals::pool(&Vec::from_iter(recordings.iter().map(quiet_part)))
}

/// The classes of all routes, with shares that add up to 1. Returns `None` if too few requests were timed for
/// a p99.
pub fn classes(totals: &Totals) -> Option<Vec<Class>> {
    let timed = totals.routes.values().map(|route| route.times.cpu_ns.count() as f64).sum();
    P99.is_known_from(timed).then_some(())?;
    let mut sums = BTreeMap::<_, Class>::new();
    for class in totals.routes.values().filter_map(|route| of_route(route, route.requests_begun())).flatten()
    {
        let key = [class.cpu_ns, class.blocked_ns]
            .map(|ns| (CLASSES_IN_A_DOUBLING * ns.max(SHORTEST_NS).log2()) as u32);
        let sum = sums.entry(key).or_default();
        sum.share += class.share;
        sum.cpu_ns += class.share * class.cpu_ns;
        sum.blocked_ns += class.share * class.blocked_ns;
    }
    let all: f64 = sums.values().map(|sum| sum.share).sum();
    let mean = |sum: Class| {
        Some(Class {
            share: sum.share / all,
            cpu_ns: ratio(sum.cpu_ns, sum.share)?,
            blocked_ns: sum.blocked_ns / sum.share,
        })
    };
    let classes: Vec<Class> = sums.into_values().filter_map(mean).collect();
    classes.iter().any(|class| class.cpu_ns > 0.0).then_some(classes)
}
