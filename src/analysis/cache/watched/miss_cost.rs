//! The exposed cost of a miss: the CPU time that it adds, once prefetching and overlap have hidden what they can.

use super::footprint::{Footprint, step_at, step_length_ns};
use super::miss_curve::MissCurve;
use super::missing_code::MissingCode;
use crate::analysis::cache::curve::Line;
use crate::analysis::cache::recovery::Progress;
use crate::analysis::statistics::ratio;
use crate::model::{LINE_BYTES, MissTimes};
use schemars::JsonSchema;
use serde::Serialize;

/// Misses can't take all of a thread's time: a hit in L3 takes about a tenth as long as a miss.
pub const MOST_OF_TIME: f64 = 0.9;
/// If waiting for each miss in turn would take more of the time than this, some of them probably overlap.
pub const LIKELY_MOST_OF_TIME: f64 = 2.0 / 3.0;
/// A miss that also waits for a page walk can cost this many times one that does not.
const WITH_PAGE_WALK: f64 = 2.0;
/// Stall counts say little unless this host's misses could take at least this share of the time.
const TELLING_SHARE: f64 = 0.1;
/// The first request after an eviction begins, on average, half a request after the one that was interrupted resumes.
const INTERRUPTED_REQUESTS: f64 = 0.5;
/// The extra time is read once this share of the lost lines are back. Later, drift in the baseline outweighs it.
const REFILLED: f64 = 0.7;

/// Where the cost of a miss came from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MissCostSource {
    /// The extra time of the requests after evictions.
    Evictions,
    /// The extra time with fewer ways of L3.
    Resctrl,
    /// The PMU's count of cycles stalled on memory.
    Stalls,
    /// This host's latency alone. The value takes every miss as waited for, and the low end as prefetched.
    Latency,
}

/// The most that a miss can cost, in a program that has `host_rate` of them in each nanosecond.
pub fn most_ns(times: MissTimes, code: Option<MissingCode>, host_rate: f64) -> f64 {
    let slowest_ns = WITH_PAGE_WALK * f64::from(times.dependent_ns);
    let by_profile_ns = code.map_or(f64::INFINITY, |code| code.most_ns(host_rate, slowest_ns));
    slowest_ns.min(MOST_OF_TIME / host_rate).min(by_profile_ns).max(times.streamed_ns.into())
}

/// Lines that an eviction makes a thread miss in its first `ns`, beyond the `host_rate` that it misses anyway.
fn refetched_lines(footprint: &Footprint, host_rate: f64, ns: f64) -> f64 {
    let steps = 0..step_at(ns).min(footprint.steps());
    let falls = |&step: &usize| footprint.slope(step) / (LINE_BYTES as f64) < host_rate;
    let until_ns = steps.clone().find(falls).map_or(ns, |step| (0..step).map(step_length_ns).sum());
    (footprint.bytes_at(until_ns) / LINE_BYTES as f64 - host_rate * until_ns).max(0.0)
}

/// The extra time after an eviction, over the extra misses that the footprint gives for the same requests.
///
/// The first request fetches code and the kernel's data, which any generation keeps. So it is left out wherever the
/// requests after it refetch enough lines to go by.
pub fn from_recovery(
    progress: &[Progress],
    footprint: &Footprint,
    host_rate: f64,
    request_ns: f64,
) -> Option<f64> {
    let ns = |at: &Progress| (at.requests + INTERRUPTED_REQUESTS) * request_ns;
    // The second half of a round is its baseline, whether or not the cache is full again by then.
    let baseline_ns = ns(progress.last()?) / 2.0;
    let baseline_rate = (footprint.bytes_at(2.0 * baseline_ns) - footprint.bytes_at(baseline_ns))
        / baseline_ns
        / LINE_BYTES as f64;
    let rate = host_rate.max(baseline_rate);
    let lines = |at: &Progress| refetched_lines(footprint, rate, ns(at));
    let all_lines = refetched_lines(footprint, rate, baseline_ns);
    let first = &progress[0];
    let end = progress.iter().find(|at| lines(at) >= REFILLED * all_lines)?;
    let later_lines = lines(end) - lines(first);
    if later_lines >= lines(first) / 2.0 {
        ratio((end.excess_ns - first.excess_ns).max(0.0), later_lines)
    } else {
        ratio(end.excess_ns, lines(end))
    }
}

/// The cost of a miss by least squares over the allocations that resctrl made. It is `None` if the curve expects no
/// misses at any of them.
pub fn from_steps(steps: &Line, curve: &MissCurve) -> Option<f64> {
    let host_rate = curve.at(steps.knots.last()?.bytes);
    let points = || steps.knots.iter().map(|knot| (curve.at(knot.bytes) - host_rate, knot.ratio - 1.0));
    ratio(points().map(|(rate, extra)| rate * extra).sum(), points().map(|(rate, _)| rate * rate).sum())
}

/// The time stalled on memory over this host's own misses. None where it has too few, as a host with plenty does.
pub fn from_stalls(stalled_share: f64, host_rate: f64, times: MissTimes) -> Option<f64> {
    (host_rate * f64::from(times.dependent_ns) >= TELLING_SHARE).then(|| stalled_share / host_rate)
}
