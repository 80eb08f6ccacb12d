//! What could make a ratio mean less than it seems to.

use super::design::Basis;
use super::mix::own_mix;
use super::recorded::{Run, Runs};
use super::{Metric, Side};
use crate::analysis::Departure;
use crate::analysis::host::departures;
use crate::model::units::{count, percent};
use crate::model::{Event, EventUse, Gauge};
use crate::profiles::Profiles;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// Two loads differ if the ratio of their utilisations, or of their request rates, is beyond this.
const DIFFERENT_LOAD: f64 = 1.15;
/// Two mixes of routes differ if this share of the requests would have to change route to make them equal.
const DIFFERENT_MIX: f64 = 0.05;

/// A setting in which some hosts differ from their generation's profile.
#[derive(Debug, Serialize, JsonSchema)]
pub struct HostDeparture {
    pub hosts: BTreeSet<String>,
    #[serde(flatten)]
    pub departure: Departure,
}

pub fn departing(sides: [&Side; 2], profiles: &Profiles) -> Vec<HostDeparture> {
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
pub fn sources<'r>(runs: &Runs<'r>) -> BTreeMap<&'r str, BTreeSet<&'r str>> {
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    let events = runs.sides.iter().flatten().flat_map(|run| &run.recording.meta.events);
    for event in events.filter(|event| event.usage == EventUse::Counted && event.unavailable.is_none()) {
        all.entry(event.name.as_str()).or_default().extend(event.source.as_deref());
    }
    all
}

pub fn mixes_tsc_and_pmu(runs: &Runs) -> bool {
    sources(runs)
        .get(Event::CYCLES)
        .is_some_and(|sources| sources.len() > 1 && sources.contains(Event::TSC_SOURCE))
}

fn of_design(runs: &Runs, metrics: &[Metric]) -> Vec<String> {
    let overall = metrics.iter().filter(|metric| metric.key.route.is_none() && metric.key.band.is_none());
    let has = |basis: Basis, outside| {
        overall.clone().any(|metric| metric.basis == basis && metric.key.outside == outside)
    };
    let hosts =
        runs.sides.each_ref().map(|side| side.iter().map(|run| &run.origin.host).collect::<BTreeSet<_>>());
    let start = |side: &[Run], pair: &Option<String>| {
        side.iter().find(|run| run.origin.pair == *pair).map(|run| run.recording.meta.started_unix_ns)
    };
    let leads = runs.sides[0].iter().filter_map(|run| {
        let gap = start(&runs.sides[1], &run.origin.pair)? as f64 - run.recording.meta.started_unix_ns as f64;
        (gap.abs() > run.whole.duration_ns() / 2.0).then_some(gap > 0.0)
    });
    let workers = |run: &Run| {
        run.recording
            .windows
            .iter()
            .flat_map(|window| &window.workers)
            .map(|worker| worker.pid)
            .filter(|&pid| pid != 0)
            .min()
    };
    let one_process = |side: &Vec<Run>| {
        side.len() > 1
            && side.iter().all(|run| {
                workers(run).is_some()
                    && run.origin.host == side[0].origin.host
                    && workers(run) == workers(&side[0])
            })
    };
    let lines = [
        (
            runs.sides.iter().any(one_process),
            "A side's runs are all of one process, so the intervals leave out what a restart changes. Restart it for each run.",
        ),
        (
            has(Basis::WithinRun, false) || has(Basis::Single, false),
            "With one run a side, an interval shows only how that run varied within itself. It can't show how a restart, memory layout or the time of day moves the result. Record each side at least three times, in turns.",
        ),
        (
            has(Basis::Single, true),
            "Outside figures without repeats have no interval, so nothing here tells a difference from noise.",
        ),
        (
            has(Basis::Runs, false),
            "The sides did not take turns, so any drift between their times reads as a difference. Run them in the order A B B A.",
        ),
        (
            has(Basis::PairedRuns, false) && leads.collect::<BTreeSet<_>>().len() == 1,
            "The same side ran first in every pair, so a steady drift reads as a difference. Run them in the order A B B A.",
        ),
        (
            hosts.iter().all(|side| side.len() == 1) && hosts[0] != hosts[1],
            "With one host a side, this compares those two hosts. It can't show how other hosts of their kinds differ.",
        ),
    ];
    lines.into_iter().filter(|line| line.0).map(|line| line.1.into()).collect()
}

fn of_load(runs: &Runs, metrics: &[Metric]) -> Vec<String> {
    let differ = |ratio: f64| ratio.ln().abs() > DIFFERENT_LOAD.ln();
    let [used, rates] = [
        runs.pooled.each_ref().map(|side| side.gauge(Gauge::Utilisation)),
        runs.pooled.each_ref().map(|side| side.per_second(side.begun())),
    ];
    let mut lines = Vec::new();
    if let ([Some(base), Some(new)], [Some(base_rate), Some(new_rate)]) = (used, rates) {
        if differ(new / base) && (new - base).abs() > 0.03 || differ(new_rate / base_rate) {
            lines.push(format!(
                "The sides ran at different loads: {} busy at {} requests a second, against {} at {}. Trust costs per request, and latency within a band.",
                percent(base), count(base_rate), percent(new), count(new_rate)
            ));
        }
        lines.extend(runs.bands.is_empty().then(|| {
            "The sides share no band of utilisation, so their latencies are not comparable.".into()
        }));
    }
    let outside = metrics.iter().find(|metric| {
        metric.key.outside && metric.key.name == Gauge::Utilisation.name() && differ(metric.ratio.value)
    });
    lines.extend(outside.map(|metric| format!("The candidate ran at {:.2} times the baseline's utilisation. Trust requests_per_cpu, not throughput.", metric.ratio.value)));
    lines
}

fn of_traffic(runs: &Runs) -> Vec<String> {
    let mixes = runs.pooled.each_ref().map(own_mix);
    let mut lines = Vec::new();
    for (name, mix) in
        ["baseline", "candidate"].iter().zip(&mixes).filter(|_| mixes.iter().all(|mix| !mix.is_empty()))
    {
        let alone: Vec<_> = mix.iter().filter(|(route, _)| !runs.mix.contains_key(*route)).collect();
        let names: Vec<_> = alone.iter().take(5).map(|route| route.0.as_str()).collect();
        let share = percent(alone.iter().map(|route| route.1).sum());
        lines.extend((!alone.is_empty()).then(|| {
            format!(
                "{share} of the {name}'s requests are left out, on routes that the other side lacks: {}.",
                names.join(", ")
            )
        }));
    }
    let moved: f64 =
        runs.mix.iter().map(|(route, share)| (share - mixes[1].get(route).unwrap_or(&0.0)).abs() / 2.0).sum();
    lines.extend((moved > DIFFERENT_MIX).then(|| {
        format!(
            "The mix of routes differs by {}. The overall figures are at the baseline's mix.",
            percent(moved)
        )
    }));
    lines
}

pub fn all(sides: [&Side; 2], runs: &Runs, metrics: &[Metric]) -> Vec<String> {
    let mut lines = [of_design(runs, metrics), of_load(runs, metrics), of_traffic(runs)].concat();
    for (name, sources) in sources(runs).into_iter().filter(|counter| counter.1.len() > 1) {
        lines.push(match name == Event::CYCLES && mixes_tsc_and_pmu(runs) {
            true => "Some cycles are from the TSC and some from the PMU, so they are not compared.".into(),
            false => {
                format!("{name} comes from different events: {}.", Vec::from_iter(sources).join(" and "))
            }
        });
    }
    for (side, runs) in sides.iter().zip(&runs.sides) {
        if runs.is_empty() && side.recordings.iter().any(|recording| recording.meta.experiment.is_some()) {
            lines.push(format!("Costs are not compared, because an experiment disturbed all of {}. Use `cachelens record` for them.", side.name));
        }
    }
    let budgets: BTreeSet<_> =
        runs.sides.iter().flatten().map(|run| run.recording.meta.budget.is_some()).collect();
    lines.extend((budgets.len() > 1).then(|| "Only some runs had a budget. The probes slowed the others more, which shows in latency and throughput.".into()));
    lines
}
