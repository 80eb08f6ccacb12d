//! Estimates the exposed cost of a miss: the CPU time that it adds, after prefetching and overlap.
//!
//! Throughout, `host_miss_rate` is the lines that the program misses on the recorded host in each nanosecond,
//! and the *footprint* is the distinct bytes that a thread touches in a given CPU time.

use super::footprint::{Footprint, step_at, step_length_ns};
use super::miss_curve::MissCurve;
use super::missing_code::MissingCode;
use crate::analysis::cache::curve::CostCurve;
use crate::analysis::cache::recovery::Progress;
use crate::analysis::statistics::ratio;
use crate::model::{LINE_BYTES, MissTimes};
use schemars::JsonSchema;
use serde::Serialize;

/// The largest share of a thread's time that more cache could save, since a hit in L3 still takes about a
/// tenth as long as a miss.
pub const MAX_MISS_TIME_SHARE: f64 = 0.9;
/// The largest share of the time that the likeliest estimate gives to misses, when only the host's latency is
/// known. The value is a judgement: beyond it, some misses probably overlap.
pub const LIKELY_MAX_MISS_TIME_SHARE: f64 = 2.0 / 3.0;
/// A miss that also waits for a page walk can cost this many times a plain one, if the walk misses once too.
const PAGE_WALK_FACTOR: f64 = 2.0;
/// Stall counts are used only if this host's misses could take at least this share of the time. With fewer
/// misses, the waits for L2 and L3 would dominate the count.
const MIN_SHARE_FOR_STALLS: f64 = 0.1;
/// The first request after an eviction begins, on average, half a request after the one that was interrupted
/// resumes.
const INTERRUPTED_REQUESTS: f64 = 0.5;
/// The extra time is read once this share of the evicted lines are back. A larger share would cover more
/// lines, but drift in the baseline would outweigh their time.
const REFILLED_SHARE: f64 = 0.7;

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
    /// This host's memory latency alone. The value assumes that every miss is waited for, and the low end
    /// that every miss is prefetched.
    Latency,
}

/// An upper bound on the cost of a miss, from the host's latency, the time available and the CPU profile.
pub fn most_ns(times: MissTimes, code: Option<MissingCode>, host_miss_rate: f64) -> f64 {
    let slowest_ns = PAGE_WALK_FACTOR * f64::from(times.dependent_ns);
    let by_profile_ns = code.map_or(f64::INFINITY, |code| code.most_ns(host_miss_rate, slowest_ns));
    slowest_ns.min(MAX_MISS_TIME_SHARE / host_miss_rate).min(by_profile_ns).max(times.streamed_ns.into())
}

/// The lines that a thread misses in the first `ns` after an eviction, beyond those that it misses anyway.
fn refetched_lines(footprint: &Footprint, host_miss_rate: f64, ns: f64) -> f64 {
    let steps = 0..step_at(ns).min(footprint.steps());
    let is_below_host_rate = |&step: &usize| footprint.slope(step) / (LINE_BYTES as f64) < host_miss_rate;
    let until_ns =
        steps.clone().find(is_below_host_rate).map_or(ns, |step| (0..step).map(step_length_ns).sum());
    (footprint.bytes_at(until_ns) / LINE_BYTES as f64 - host_miss_rate * until_ns).max(0.0)
}

/// The cost of a miss from evictions: the extra time after one, over the extra misses that the footprint
/// gives for the same requests.
///
/// The first request fetches code and the kernel's data, which any host keeps in cache. So that request is
/// left out if the later ones refetch at least half as many lines.
pub fn from_recovery(
    progress: &[Progress],
    footprint: &Footprint,
    host_miss_rate: f64,
    request_ns: f64,
) -> Option<f64> {
    let ns = |at: &Progress| (at.requests + INTERRUPTED_REQUESTS) * request_ns;
    // The second half of the requests after an eviction is the baseline, even if the cache is not yet full.
    let baseline_ns = ns(progress.last()?) / 2.0;
    let baseline_rate = (footprint.bytes_at(2.0 * baseline_ns) - footprint.bytes_at(baseline_ns))
        / baseline_ns
        / LINE_BYTES as f64;
    let rate = host_miss_rate.max(baseline_rate);
    let lines = |at: &Progress| refetched_lines(footprint, rate, ns(at));
    let all_lines = refetched_lines(footprint, rate, baseline_ns);
    let first = &progress[0];
    let end = progress.iter().find(|at| lines(at) >= REFILLED_SHARE * all_lines)?;
    let later_lines = lines(end) - lines(first);
    if later_lines >= lines(first) / 2.0 {
        ratio((end.excess_ns - first.excess_ns).max(0.0), later_lines)
    } else {
        ratio(end.excess_ns, lines(end))
    }
}

/// The cost of a miss by least squares over the allocations that resctrl made. It is `None` if the curve
/// expects no misses at any of them.
pub fn from_steps(steps: &CostCurve, curve: &MissCurve) -> Option<f64> {
    let host_miss_rate = curve.at(steps.knots.last()?.bytes);
    let points = || steps.knots.iter().map(|knot| (curve.at(knot.bytes) - host_miss_rate, knot.ratio - 1.0));
    ratio(points().map(|(rate, extra)| rate * extra).sum(), points().map(|(rate, _)| rate * rate).sum())
}

/// The cost of a miss from PMU counts: the time stalled on memory over this host's misses. Returns `None` if
/// the host has too few misses, as when the working set fits its cache.
pub fn from_stalls(stalled_share: f64, host_miss_rate: f64, times: MissTimes) -> Option<f64> {
    (host_miss_rate * f64::from(times.dependent_ns) >= MIN_SHARE_FOR_STALLS)
        .then(|| stalled_share / host_miss_rate)
}
