//! Checks a comparison for flaws that could make a ratio mislead: in the experiment's design, in the load, in
//! the traffic, or in how the counters were read. The two sides are the baseline and the candidate.

use super::baseline;
use super::caution::Caution;
use super::design::Basis;
use super::mix::own_mix;
use super::pair::{Pair, Role};
use super::recorded::{Run, Runs};
use super::{Metric, Observations, Side};
use crate::analysis::Departure;
use crate::analysis::host::departures;
use crate::model::{Event, EventUse, Gauge, Pid};
use crate::profiles::Profiles;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// A warning is given if the sides' utilisations, or their request rates, differ by more than this ratio. The
/// value is a judgement: a lower one would warn of ordinary variation between runs.
const MAX_LOAD_RATIO: f64 = 1.15;
/// A warning is given if more than this share of the requests would have to change route to give both sides
/// the same mix of routes (the total variation distance). The value is a judgement.
const MAX_MIX_SHIFT: f64 = 0.05;
/// Nearly idle hosts can differ by any ratio, so utilisations must also be this far apart to earn a warning.
const MIN_UTILISATION_GAP: f64 = 0.03;
/// The most routes that one warning lists, so that it stays a sentence.
const MAX_ROUTES_NAMED: usize = 5;

/// A setting in which some hosts differ from their generation's profile.
#[derive(Debug, Serialize, JsonSchema)]
pub struct HostDeparture {
    pub hosts: BTreeSet<String>,
    #[serde(flatten)]
    pub departure: Departure,
}

pub fn host_departures(sides: Pair<&Side>, profiles: &Profiles) -> Vec<HostDeparture> {
    let mut all: Vec<HostDeparture> = Vec::new();
    for host in sides.iter().flat_map(|side| side.hosts()) {
        for departure in departures(&host, profiles) {
            match all.iter_mut().find(|known| known.departure == departure) {
                Some(known) => _ = known.hosts.insert(host.name.clone()),
                None => all.push(HostDeparture { hosts: [host.name.clone()].into(), departure }),
            }
        }
    }
    all
}

/// For each counter, the events that were opened for it in any run.
pub fn counter_sources<'r>(runs: &Runs<'r>) -> BTreeMap<&'r str, BTreeSet<&'r str>> {
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    let events = runs.sides.iter().flatten().flat_map(|run| &run.recording.meta.events);
    for event in events.filter(|event| event.usage == EventUse::Counted && event.unavailable.is_none()) {
        all.entry(event.name.as_str()).or_default().extend(event.source.as_deref());
    }
    all
}

/// Whether some runs counted cycles with the TSC, and others with the PMU.
pub fn mixes_tsc_and_pmu(runs: &Runs) -> bool {
    counter_sources(runs)
        .get(Event::CYCLES)
        .is_some_and(|sources| sources.len() > 1 && sources.contains(Event::TSC_SOURCE))
}

/// Whether a side has several runs, and all are of one process on one host.
fn was_never_restarted(side: &[Run]) -> bool {
    let lowest_worker_pid = |run: &Run| {
        let workers = run.recording.windows.iter().flat_map(|window| &window.workers);
        workers.map(|worker| worker.pid).filter(|&pid| pid != Pid(0)).min()
    };
    let [first, _, ..] = side else { return false };
    lowest_worker_pid(first).is_some()
        && side.iter().all(|run| {
            run.origin.host == first.origin.host && lowest_worker_pid(run) == lowest_worker_pid(first)
        })
}

/// Whether the same side ran first in each pair of runs that did not overlap.
fn has_fixed_order(runs: &Runs) -> bool {
    let baseline_ran_first = |run: &Run| {
        let partner = runs.sides.candidate.iter().find(|other| other.origin.pair == run.origin.pair)?;
        let gap_ns =
            partner.recording.meta.started_unix_ns as f64 - run.recording.meta.started_unix_ns as f64;
        (gap_ns.abs() > run.whole.duration_ns() / 2.0).then_some(gap_ns > 0.0)
    };
    runs.sides.baseline.iter().filter_map(baseline_ran_first).collect::<BTreeSet<_>>().len() == 1
}

fn design_cautions(runs: &Runs, metrics: &[Metric]) -> Vec<Caution> {
    let overall = || metrics.iter().filter(|metric| metric.key.route.is_none() && metric.key.band.is_none());
    let has_recorded_basis = |basis| overall().any(|metric| metric.basis == basis && !metric.key.outside);
    let hosts = runs.sides.map(|side| side.iter().map(|run| &run.origin.host).collect::<BTreeSet<_>>());
    let checks = [
        (Caution::NeverRestarted, runs.sides.iter().any(|side| was_never_restarted(side))),
        (Caution::OneRunEach, has_recorded_basis(Basis::WithinRun) || has_recorded_basis(Basis::Single)),
        (
            Caution::OutsideWithoutRepeats,
            overall().any(|metric| metric.basis == Basis::Single && metric.key.outside),
        ),
        (Caution::NotInTurns, has_recorded_basis(Basis::Runs)),
        (Caution::SameSideAlwaysFirst, has_recorded_basis(Basis::PairedRuns) && has_fixed_order(runs)),
        (Caution::OneHostEach, hosts.iter().all(|side| side.len() == 1) && hosts.baseline != hosts.candidate),
    ];
    checks.into_iter().filter_map(|(caution, applies)| applies.then_some(caution)).collect()
}

/// Warns if the sides ran at different loads, or have no latency in the same band of CPU utilisation.
fn load_cautions(runs: &Runs, metrics: &[Metric]) -> Vec<Caution> {
    let differs = |ratio: f64| ratio.ln().abs() > MAX_LOAD_RATIO.ln();
    let utilisation = runs.pooled.map(|side| side.gauge(Gauge::Utilisation)).both();
    let rates = runs.pooled.map(|side| side.per_second(side.requests_begun())).both();
    let mut cautions = Vec::new();
    if let Some((utilisation, rates)) = utilisation.zip(rates) {
        let Pair { baseline, candidate } = utilisation;
        let utilisation_differs =
            differs(candidate / baseline) && (candidate - baseline).abs() > MIN_UTILISATION_GAP;
        if utilisation_differs || differs(rates.candidate / rates.baseline) {
            cautions.push(Caution::DifferentLoads { utilisation, requests_per_second: rates });
        }
        if metrics.iter().all(|metric| metric.key.outside || metric.key.band.is_none()) {
            cautions.push(Caution::NoSharedBand);
        }
    }
    let outside =
        metrics.iter().filter(|metric| metric.key.outside && metric.key.name == Gauge::Utilisation.name());
    if let Some(utilisation_ratio) = outside.map(|metric| metric.ratio.value).find(|&ratio| differs(ratio)) {
        cautions.push(Caution::DifferentOutsideLoads { utilisation_ratio });
    }
    cautions
}

/// Warns if the sides served different routes, or the same routes in different proportions.
fn traffic_cautions(runs: &Runs) -> Vec<Caution> {
    let mixes = runs.pooled.map(own_mix);
    let mut cautions = Vec::new();
    for side in Role::BOTH {
        let unshared = || mixes[side].iter().filter(|(route, _)| !runs.mix.contains_key(*route));
        let routes: Vec<String> = unshared().take(MAX_ROUTES_NAMED).map(|(route, _)| route.clone()).collect();
        if !routes.is_empty() && mixes.iter().all(|mix| !mix.is_empty()) {
            cautions.push(Caution::UnsharedRoutes {
                side,
                share: unshared().map(|(_, share)| share).sum(),
                routes,
            });
        }
    }
    let gap = |(route, share): (&String, &f64)| (share - mixes.candidate.get(route).unwrap_or(&0.0)).abs();
    let moved_share = runs.mix.iter().map(gap).sum::<f64>() / 2.0;
    if moved_share > MAX_MIX_SHIFT {
        cautions.push(Caution::DifferentMix { moved_share });
    }
    cautions
}

/// All the warnings that apply to a comparison.
pub fn cautions(
    sides: Pair<&Side>,
    runs: &Runs,
    observations: &Observations,
    metrics: &[Metric],
) -> Vec<Caution> {
    let mut cautions =
        [design_cautions(runs, metrics), load_cautions(runs, metrics), traffic_cautions(runs)].concat();
    let outside_counts = observations
        .iter()
        .filter(|(key, _)| key.outside)
        .map(|(_, series)| Pair::from_fn(|role| series.runs[role].len() + series.missing[role]));
    let mut run_counts = outside_counts.chain([runs.sides.map(Vec::len)]);
    cautions.extend(
        run_counts.find(|counts| (1..counts.baseline).contains(&counts.candidate)).map(Caution::FewerRuns),
    );
    if baseline::is_in_doubt(sides) {
        cautions.push(Caution::BaselineInDoubt { likely: sides.candidate.name.clone() });
    }
    for (counter, sources) in counter_sources(runs).into_iter().filter(|(_, sources)| sources.len() > 1) {
        cautions.push(if counter == Event::CYCLES && mixes_tsc_and_pmu(runs) {
            Caution::TscAndPmuCycles
        } else {
            Caution::DifferentSources {
                counter: counter.into(),
                sources: sources.into_iter().map(Into::into).collect(),
            }
        });
    }
    for (side, undisturbed) in sides.iter().zip(runs.sides.iter()) {
        if undisturbed.is_empty()
            && side.recordings.iter().any(|recording| recording.meta.experiment.is_some())
        {
            cautions.push(Caution::AllDisturbed { side: side.name.clone() });
        }
    }
    let budgeted = || runs.sides.iter().flatten().map(|run| run.recording.meta.budget.is_some());
    if budgeted().any(|has_budget| has_budget) && !budgeted().all(|has_budget| has_budget) {
        cautions.push(Caution::OnlySomeBudgeted);
    }
    let has_queue_times: BTreeSet<bool> =
        runs.sides.iter().flatten().filter_map(Run::has_queue_times).collect();
    cautions.extend((has_queue_times.len() > 1).then_some(Caution::OnlySomeQueueTimes));
    cautions.extend(runs.mix_accounting().then_some(Caution::DifferentAccounting));
    cautions
}
