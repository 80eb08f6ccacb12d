//! Defines the totals of any number of windows, each of which is about a second of a recording. Totals merge
//! by addition, so ClickHouse can add them up across hosts too. The `cost` module computes them.
//!
//! The probes are the uprobes that time requests. They may be attached only for short periods, called bursts.
//! A route is a class of requests, usually named by the first segment of the path.

use super::{Histogram, Loss, RouteWindow, StallFormula, Unfinished};
use std::collections::BTreeMap;

/// Totals by the host's CPU utilisation, in steps of 5% from 0 to 19. The key is `None` for windows in which
/// the utilisation was not read.
pub type TotalsByLoad = BTreeMap<Option<u8>, Totals>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    /// The routes' totals, by name.
    pub routes: BTreeMap<String, RouteTotals>,
    pub quantities: Quantities,
    pub gauges: BTreeMap<Gauge, TimeAverage>,
    pub losses: BTreeMap<Loss, u64>,
    /// The samples lost, by the event's name.
    pub dropped_samples: BTreeMap<String, u64>,
    /// For each counted event, the one perf event whose counts are included, since counts from different
    /// sources (such as PMU cycles and the TSC) can't be added. The value is `None` if the event was
    /// unavailable.
    pub counter_sources: BTreeMap<String, Option<String>>,
    pub stall_formula: Option<StallFormula>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteTotals {
    /// The number of requests and their times. The field `times.counters` is unused, since event ids differ
    /// between recordings.
    pub times: RouteWindow,
    /// The requests that were still in flight when their burst ended.
    pub outlasted: Unfinished,
    /// The totals of each counted event, by the event's name.
    pub counters: BTreeMap<String, CounterTotals>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CounterTotals {
    /// The count per request, of the requests for which the counter ran throughout.
    pub counts: Histogram,
    /// The part of the sum of `counts` that the probes caused.
    pub from_probes: f64,
}

/// An amount that belongs to a window as a whole. All but `ProbeHits` are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quantity {
    Duration,
    /// The time in which new requests were accepted for measurement, multiplied by the share of the workers
    /// that were probed.
    Probed,
    /// The time spent waiting for the first traffic.
    Idle,
    /// The time that the measured requests stand for: the probed time, with its share of the idle time.
    Measured,
    /// The target's CPU time by the scheduler's count, including the overhead that cachelens added.
    TargetCpu,
    /// The part of `TargetCpu` that fell in the probed time.
    ProbedTargetCpu,
    /// The time that a hypervisor took from the target's running threads.
    Stolen,
    /// The workers' time on a CPU, while they were probed.
    Running,
    /// The workers' time waiting for a CPU, while they were probed.
    Runnable,
    ProbeHits,
    /// The CPU time of all the probe hits.
    Probes,
    /// The time in the sampling program, without the interrupts that ran it.
    Sampling,
    /// The time of the interrupts that drive sampling.
    Interrupts,
    /// The time of the BPF programs that run on the whole host's context switches and socket calls.
    Switches,
    /// The CPU time that attaching and detaching the probes took from the target.
    Attaching,
    /// The CPU time of our own process.
    OwnCpu,
}

/// The sum of each quantity over some windows. A quantity that no window had is absent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quantities(pub BTreeMap<Quantity, f64>);

/// A reading of the whole host, which is averaged over time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gauge {
    Utilisation,
    Watts,
    Megahertz,
}

/// A time-weighted mean, kept as its numerator and denominator so that two can be merged by addition.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeAverage {
    /// The sum of each reading times the nanoseconds for which it held.
    pub integral: f64,
    /// The total time that the readings cover.
    pub ns: f64,
}
