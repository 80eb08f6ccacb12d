//! Projects latency against load, from the recorded requests' times and from what a request is to cost.
//!
//! *Utilisation* is the share of the time for which each worker is busy with requests. A request's latency is
//! its wait for its worker, its CPU time and its time blocked. A *cost ratio* stretches the first two.

mod queue;
mod requests;
#[cfg(test)]
mod tests;

use super::statistics::{Weighted, bisect, interpolate};
use crate::model::{Estimate, Recording};
use queue::Waits;
use requests::Class;
use schemars::JsonSchema;
use serde::Serialize;
use std::ops::Range;

pub const LOW_UTILISATION: f64 = 0.3;
pub const MIDDLE_UTILISATION: f64 = 0.6;
pub const HIGH_UTILISATION: f64 = 0.85;
/// The levels of utilisation that are projected.
pub const LEVELS: [f64; 11] =
    [0.1, 0.2, LOW_UTILISATION, 0.4, 0.5, MIDDLE_UTILISATION, 0.7, 0.8, HIGH_UTILISATION, 0.9, 0.95];
/// The factors on the modelled wait at the low and high ends of an interval. The real wait is shorter where
/// workers steal each other's requests or serve several for one wake-up, and longer where requests come in
/// bursts. The range is a judgement, which `cargo xtask validate load` tests.
const WAIT_BIAS: Range<f64> = 0.5..2.0;
const UNCHANGED: Estimate = Estimate { value: 1.0, low: 1.0, high: 1.0 };

/// What requests are projected to cost and to take, at one utilisation.
#[derive(Debug, Serialize, JsonSchema)]
pub struct LoadPoint {
    /// The share of the time for which each worker is busy with requests.
    pub utilisation: f64,
    /// A request's CPU time over that as recorded, with the wait for busy memory and any `clock` and `ipc`.
    pub cost_ratio: Estimate,
    /// The median latency as a client sees it, less the network's part.
    pub p50_ns: Estimate,
    pub p99_ns: Estimate,
    /// The rate that the whole host serves. It is null for the recorded host, whose workers may be fewer.
    pub requests_per_second: Option<Estimate>,
    /// The share of the memory's bandwidth that the misses use. It is null where the profile does not give that.
    pub bandwidth_share: Option<f64>,
    /// The figures over those of the generation that this one replaces, at the same utilisation.
    pub over_predecessor: Option<RelativeLoad>,
}

/// One generation's figures over another's. The intervals leave out the errors that the two have in common.
#[derive(Debug, Serialize, JsonSchema)]
pub struct RelativeLoad {
    pub p50: Estimate,
    pub p99: Estimate,
    pub requests_per_second: Estimate,
    /// It is null unless both profiles give the CPU's power.
    pub requests_per_watt: Option<Estimate>,
}

/// The most that a host serves within a limit on latency.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Capacity {
    pub p99_limit_ns: f64,
    /// The rate at which p99 reaches the limit, or else that at 95% utilisation. It is 0 if p99 is over the limit
    /// even at 10%.
    pub requests_per_second: Estimate,
    /// That rate over the CPU's rated power (TDP).
    pub requests_per_watt: Option<Estimate>,
}

/// The recorded requests, and how long they would wait for a worker at each of `LEVELS`.
pub struct Traffic {
    classes: Vec<Class>,
    waits: Vec<Waits>,
}

impl Traffic {
    /// Returns `None` if too few requests were timed while no experiment disturbed them.
    pub fn of(recordings: &[&Recording]) -> Option<Traffic> {
        requests::classes(&requests::undisturbed(recordings)).map(Traffic::of_classes)
    }

    fn of_classes(classes: Vec<Class>) -> Traffic {
        let services: Vec<_> =
            classes.iter().map(|class| Weighted { value: class.cpu_ns, weight: class.share }).collect();
        Traffic {
            waits: LEVELS.iter().map(|&utilisation| Waits::of(&services, utilisation)).collect(),
            classes,
        }
    }

    /// The latency that this share of the requests are within. `level` is an index in `LEVELS`.
    fn quantile_ns(&self, level: usize, share: f64, cost_ratio: f64, wait_bias: f64) -> f64 {
        let (waits, wait_ratio) = (&self.waits[level], cost_ratio * wait_bias);
        let unloaded_ns = |class: &Class| cost_ratio * class.cpu_ns + class.blocked_ns;
        let longest_ns =
            self.classes.iter().map(unloaded_ns).fold(0.0, f64::max) + wait_ratio * waits.longest_ns();
        bisect(1.0..longest_ns, |ns| {
            let within =
                |class: &Class| class.share * waits.share_within((ns - unloaded_ns(class)) / wait_ratio);
            self.classes.iter().map(within).sum::<f64>() >= share
        })
    }

    fn latency_ns(&self, level: usize, share: f64, cost_ratio: Estimate) -> Estimate {
        let at = |cost_ratio, wait_bias| self.quantile_ns(level, share, cost_ratio, wait_bias);
        Estimate::new(
            at(cost_ratio.value, 1.0),
            at(cost_ratio.low, WAIT_BIAS.start),
            at(cost_ratio.high, WAIT_BIAS.end),
        )
    }

    /// The figures at one of `LEVELS`, for a host with this many workers if that is known.
    pub fn point(&self, level: usize, cost_ratio: Estimate, workers: Option<u32>) -> LoadPoint {
        let cpu_ns: f64 = self.classes.iter().map(|class| class.share * class.cpu_ns).sum();
        let rate = |workers: u32| cost_ratio.dividing(1e9 * LEVELS[level] * f64::from(workers) / cpu_ns);
        LoadPoint {
            utilisation: LEVELS[level],
            cost_ratio,
            p50_ns: self.latency_ns(level, 0.5, cost_ratio),
            p99_ns: self.latency_ns(level, 0.99, cost_ratio),
            requests_per_second: workers.map(rate),
            bandwidth_share: None,
            over_predecessor: None,
        }
    }

    /// The figures at each level on the recorded host, with requests that cost what they did.
    pub fn as_recorded(&self) -> Vec<LoadPoint> {
        (0..LEVELS.len()).map(|level| self.point(level, UNCHANGED, None)).collect()
    }

    /// The recorded host's p99 at high utilisation.
    pub fn p99_when_busy_ns(&self) -> f64 {
        let level = LEVELS.partition_point(|&utilisation| utilisation < HIGH_UTILISATION);
        self.quantile_ns(level, 0.99, 1.0, 1.0)
    }

    /// The factor by which a quantile of latency changes when the cost ratio goes from `base_cost` to
    /// `over_base` times that.
    pub fn relative_latency(
        &self,
        level: usize,
        share: f64,
        base_cost: f64,
        over_base: Estimate,
    ) -> Estimate {
        let base_ns = self.quantile_ns(level, share, base_cost, 1.0);
        over_base.map(|ratio| self.quantile_ns(level, share, ratio * base_cost, 1.0) / base_ns)
    }
}

impl Capacity {
    /// Reads the capacity off a host's points, which must have their rates.
    pub fn of(points: &[LoadPoint], p99_limit_ns: f64, watts: Option<f64>) -> Option<Capacity> {
        type End = fn(Estimate) -> f64;
        let within = |latency: End, rate: End| {
            let curve =
                points.iter().map(|point| Some((latency(point.p99_ns), rate(point.requests_per_second?))));
            let curve: Vec<_> = curve.collect::<Option<_>>()?;
            let is_reached = curve.first()?.0 <= p99_limit_ns;
            let highest = curve.last()?.1;
            Some(if is_reached { interpolate(curve, p99_limit_ns).unwrap_or(highest) } else { 0.0 })
        };
        let [value, low, high]: [End; 3] = [|found| found.value, |found| found.low, |found| found.high];
        let requests_per_second =
            Estimate::new(within(value, value)?, within(high, low)?, within(low, high)?);
        let requests_per_watt = watts.map(|watts| requests_per_second.map(|rate| rate / watts));
        Some(Capacity { p99_limit_ns, requests_per_second, requests_per_watt })
    }
}
