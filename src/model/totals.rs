//! What some windows add up to. Totals merge by addition, so a fleet's server can add them up too.
//! The `cost` module makes them from windows, and turns them into figures.

use super::{Histogram, Loss, RouteWindow, StallFormula, Unfinished};
use std::collections::BTreeMap;

/// Totals by `Window::load_level`, which is `None` where the host's utilisation was not read.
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
    /// For each counted event, the one source whose counts the routes hold. It is None if the event was unavailable.
    pub counter_sources: BTreeMap<String, Option<String>>,
    pub stall_formula: Option<StallFormula>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteTotals {
    /// The requests' number and times. Their counters are in `counters`, where names take the place of indices.
    pub times: RouteWindow,
    /// The requests that were still in flight when their burst ended.
    pub outlasted: Unfinished,
    pub counters: BTreeMap<String, CounterTotals>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CounterTotals {
    /// The count in each request that the counter ran for throughout.
    pub counts: Histogram,
    /// The part of their sum that our probes caused.
    pub from_probes: f64,
}

/// An amount that belongs to a window as a whole. All but `ProbeHits` are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quantity {
    Duration,
    /// The time for which requests were admitted, times the share of the workers that were probed.
    Probed,
    /// The wait for the first traffic.
    Idle,
    /// The time that the measured requests stand for: the probed time, with its share of the idle time.
    Measured,
    /// The target's CPU time by the scheduler's count, with all that we added to it.
    TargetCpu,
    /// The part of `TargetCpu` that fell in the probed time.
    ProbedTargetCpu,
    /// The workers' time on a CPU, while they were probed.
    Running,
    /// Their time spent waiting for a CPU, while they were probed.
    Runnable,
    ProbeHits,
    /// What the probe hits cost.
    Probes,
    /// The time in the sampling program, without the interrupts that ran it.
    Sampling,
    Interrupts,
    /// The time in our program on every context switch of the host.
    Switches,
    /// What attaching and detaching took from the target.
    Attaching,
    /// The CPU time of our own process.
    OwnCpu,
}

/// A quantity that no window had is absent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quantities(pub BTreeMap<Quantity, f64>);

/// A reading of the whole host, which is averaged over time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gauge {
    Utilisation,
    Watts,
    Megahertz,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeAverage {
    /// The sum of each reading times the nanoseconds for which it held.
    pub integral: f64,
    pub ns: f64,
}
