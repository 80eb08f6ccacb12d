//! Summarises the last few seconds of a recording that is still going, for `cachelens top`.
//!
//! A recording grows by one window of counts each second. Requests may be probed only in bursts (short
//! periods with the probes live), so a window can have no timed request.

use super::breakdown::Breakdown;
use super::costs::{self, RouteCost};
use super::latency::{self, Outlasted, Slow};
use super::memory::{self, L3Report};
use super::reliability::{Discrepancy, discrepancies};
use super::stall::{Stalls, WorstStalls};
use super::workers::{self, Domain, Worker};
use crate::model::units::ratio;
use crate::model::{Meta, Quantity, Recording, Totals};
use crate::profiles::Profiles;

/// The number of windows that the view usually covers. More would steady the figures, and show a change
/// later.
const SHOWN_WINDOWS: usize = 10;
/// The view reaches back to the last burst that timed every route, but no further than this many windows,
/// beyond which the figures would be too stale to call live.
const MAX_WINDOWS: usize = 60;

pub struct Live {
    pub meta: Meta,
    pub duration_ns: f64,
    /// The share of the time for which requests were probed.
    pub measured_share: f64,
    pub routes: Vec<RouteCost>,
    /// The requests that were still in flight when their burst ended.
    pub outlasted: Vec<Outlasted>,
    pub breakdown: Breakdown,
    /// The first way in which the accounting of requests disagrees with an independent measurement.
    pub discrepancy: Option<Discrepancy>,
    pub slowest: Vec<Slow>,
    pub stalls: Option<WorstStalls>,
    pub workers: Vec<Worker>,
    /// The program's work in each L3 domain: a set of CPUs that share an L3 cache.
    pub domains: Vec<Domain>,
    pub l3: Vec<L3Report>,
    /// The mean number of CPUs that the profiled program kept busy.
    pub target_cpus: Option<f64>,
    /// What cachelens cost, as a share of the CPU time that the program would have used without it.
    pub overhead: Option<f64>,
}

impl Live {
    /// Drops the windows and samples that are too old to show.
    pub fn trim(recording: &mut Recording) {
        let windows = &recording.windows;
        let last_burst = windows
            .iter()
            .rposition(|window| {
                window.probed_ns > 0 && window.routes.values().all(|route| route.requests > 0)
            })
            .unwrap_or(usize::MAX);
        let first = windows
            .len()
            .saturating_sub(SHOWN_WINDOWS)
            .min(last_burst)
            .max(windows.len().saturating_sub(MAX_WINDOWS));
        recording.windows.drain(..first);
        let start_ns = recording.windows.first().map_or(0, |window| window.start_ns);
        recording.samples.retain(|sample| sample.time_ns >= start_ns);
    }

    pub fn of(recording: &Recording, profiles: &Profiles) -> Live {
        let (workers, domains) = workers::of(recording);
        let totals = Totals::of(recording);
        Live {
            meta: recording.meta.clone(),
            duration_ns: totals.duration_ns(),
            measured_share: totals.measured_share(),
            routes: costs::by_route(&[recording], &totals),
            outlasted: latency::outlasted(&totals),
            breakdown: Breakdown::of(&[recording], &totals, profiles),
            discrepancy: discrepancies(recording, &totals, profiles).into_iter().flatten().next(),
            slowest: latency::slowest(recording),
            stalls: Stalls::of(recording, &totals).worst,
            workers,
            domains,
            l3: memory::l3_domains(recording),
            target_cpus: totals
                .quantities
                .get(Quantity::TargetCpu)
                .and_then(|ns| ratio(ns, totals.duration_ns())),
            overhead: totals.quantities.overhead_share(),
        }
    }
}
