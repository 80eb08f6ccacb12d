//! Writes the sentences that open a report: how a request's cost depends on cache, what the most CPU time
//! goes on, and whatever is plainly wrong.
//!
//! The working set comes from the watch (hardware watchpoints on sampled cache lines) if one ran, and
//! otherwise from timing requests after their cache was taken away.

use super::cpu::{clear_leader, describe_culprit, work_name};
use super::data::{describe_contention, describe_remedy};
use super::latency::diagnosis;
use super::waits::{describe_slow_peer, describe_stalls};
use crate::analysis::{Basis, Bottleneck, Finding, GenerationCost, Group, Report, Sensitivity, answers};
use crate::analysis::{SlowPeer, Work, WorstStalls};
use crate::model::units::{bytes, nanoseconds, percent, ratio};
use crate::model::{Estimate, Method};
use crate::render::words::{shorten, times, whole_percent};

/// The least share of a route's requests whose failure is a finding, though the full report lists every
/// failure. It is a round figure, which keeps stray errors out of the findings.
const NOTABLE_FAILURES: f64 = 0.01;

/// The group's findings, most important first. There is at least one.
pub fn findings(group: &Group, report: &Report) -> Vec<String> {
    let name = shorten(super::name(group, &report.groups));
    let stall = stall(group, report);
    let sentences = [
        describe_unreliable(&name, group, report),
        group.sensitivity.as_ref().map(|sensitivity| describe_cache(&name, sensitivity)),
        group.sensitivity.as_ref().and_then(describe_remedy),
        group.sensitivity.as_ref().and_then(describe_contention),
        stall.filter(|stall| stall.culprit.is_some()).map(describe_stalls),
        Some(describe_cpu(&name, group)),
        stall.filter(|stall| stall.culprit.is_none()).map(describe_stalls),
        describe_failures(group),
        report.cost_recordings(group).find_map(|found| SlowPeer::among(&found.peers)).map(describe_slow_peer),
        describe_waiting(group, report),
    ];
    sentences.into_iter().flatten().collect()
}

/// Says why the figures by route can't be trusted, if any of the group's recordings failed its own check.
fn describe_unreliable(name: &str, group: &Group, report: &Report) -> Option<String> {
    let why = group.recordings.iter().find_map(|&index| report.recordings[index].discrepancies.first())?;
    Some(format!("The figures by route for {name} are unreliable: {why}."))
}

/// The group's longest stall, in which one request held its worker while others waited. A cache experiment
/// stalls requests itself, so its recordings are left out.
pub fn stall<'r>(group: &Group, report: &'r Report) -> Option<&'r WorstStalls> {
    let undisturbed = report.cost_recordings(group).filter(|recording| !recording.is_experiment);
    undisturbed.filter_map(|recording| recording.worst_stalls.as_ref()).max_by_key(|stall| stall.longest_ns)
}

/// States the largest part of the CPU time, and the function that leads it.
fn describe_cpu(name: &str, group: &Group) -> String {
    let breakdown = &group.breakdown;
    let led_by = |culprits| {
        let leader = clear_leader(culprits);
        leader.map_or(String::new(), |culprit| format!(", most of all in {}", describe_culprit(culprit)))
    };
    let Some(largest) = breakdown.parts.first() else {
        return format!("{name} has no requests and no samples of CPU time.");
    };
    let each = group
        .mean_cpu_ns()
        .map_or(String::new(), |ns| format!(" The mean request takes {}.", nanoseconds(ns)));
    let share = whole_percent(largest.share);
    match &largest.work {
        Work::Rest if group.routes.is_empty() => match breakdown.culprits.first() {
            Some(first) => format!(
                "{name} spends {} of its CPU time in {}. It has stacks only: no request was measured.",
                whole_percent(first.share),
                describe_culprit(first)
            ),
            None => format!("{name} has stacks only: no request was measured."),
        },
        Work::Rest => format!(
            "{name} spends {share} of its CPU time on work that belongs to no request{}.{each}",
            led_by(&largest.culprits)
        ),
        Work::Route(route) => {
            let cost = group.routes.iter().find(|cost| cost.route == *route);
            let each = cost
                .map_or(String::new(), |cost| format!(", at {} a request", nanoseconds(cost.net_cpu_ns())));
            format!(
                "{name} spends {share} of its CPU time on {}{each}{}.",
                shorten(route),
                led_by(&largest.culprits)
            )
        }
        work => format!("{name} spends {share} of its CPU time on {}.{each}", work_name(work)),
    }
}

/// States the failure that the most requests met.
fn describe_failures(group: &Group) -> Option<String> {
    let all =
        group.routes.iter().flat_map(|cost| super::gaps::failures(cost).map(move |failure| (cost, failure)));
    let notable = all.filter(|(_, (share, _))| *share >= NOTABLE_FAILURES);
    let (cost, (share, outcome)) = notable.max_by(|(a, (a_share, _)), (b, (b_share, _))| {
        (a.request_rate * a_share).total_cmp(&(b.request_rate * b_share))
    })?;
    Some(format!("Of the requests for {}, {} got {outcome}.", shorten(&cost.route), whole_percent(share)))
}

/// Says why the slowest route is slow, unless that is its own computing, which the CPU time already shows.
fn describe_waiting(group: &Group, report: &Report) -> Option<String> {
    let slowest = group.routes.iter().max_by(|a, b| a.wall_ns.mean.total_cmp(&b.wall_ns.mean))?;
    let is_shown = report.cost_recordings(group).all(|recording| !recording.is_experiment)
        && slowest.bottleneck != Some(Bottleneck::Computing);
    diagnosis(slowest, group.breakdown.culprits_of(&slowest.route)).filter(|_| is_shown)
}

fn describe_cache(name: &str, sensitivity: &Sensitivity) -> String {
    match (sensitivity.working_set_bytes, &sensitivity.watch, sensitivity.cold_ratio) {
        (Some(working_set), Some(_), _) => format!("{name} {}.", clause_from_watch(sensitivity, working_set)),
        (Some(working_set), None, Some(cold)) => format!(
            "{name} {}. No watchpoints sized it, so its working set may be far larger.",
            clause_from_timing(sensitivity, working_set, cold)
        ),
        _ => format!(
            "The cache sensitivity of {name} is inconclusive: {}.",
            sensitivity.reason.map(|doubt| doubt.to_string()).unwrap_or_default()
        ),
    }
}

/// The projection for the server generation with the most threads, taken to be the one that a fleet moves to.
fn densest_generation(generations: &[GenerationCost]) -> Option<&GenerationCost> {
    answers(generations).max_by_key(|cost| (cost.threads, !cost.is_what_if))
}

fn already_missing_clause(sensitivity: &Sensitivity) -> String {
    let share = percent(sensitivity.missing_share.unwrap_or_default());
    format!("is already missing cache for at least {share} of its time")
}

fn clause_from_watch(sensitivity: &Sensitivity, working_set: Estimate) -> String {
    let is_rough = sensitivity.has_rough_size();
    let size = if is_rough {
        format!("between {} and {}", bytes(working_set.low), bytes(working_set.high))
    } else {
        format!("about {}", bytes(working_set.value))
    };
    let finding = match sensitivity.finding {
        Some(Finding::Insensitive) => ", hardly depends on cache".into(),
        Some(Finding::AlreadyMissing) => format!(", {}", already_missing_clause(sensitivity)),
        Some(Finding::Sensitive) | None => String::new(),
    };
    let forecast = densest_generation(&sensitivity.generations).and_then(|host| {
        let (ratio, base) = match &host.over_predecessor {
            Some(over) => (over.cost_ratio, over.title.as_str()),
            None => (host.cost_ratio?, "this host"),
        };
        let is_range = is_rough && ratio.high - ratio.low >= 0.01;
        let cost =
            if is_range { format!("from {:.2}× to {:.2}×", ratio.low, ratio.high) } else { times(ratio) };
        Some(format!(", and on {} is projected to cost {cost} what it does on {base}", host.title))
    });
    let shared = sensitivity.shared_bytes.and_then(|shared| ratio(shared.value, working_set.value));
    let shared =
        shared.map_or(String::new(), |share| format!(", {} of it shared", whole_percent(share.min(1.0))));
    format!("reuses {size} in each thread{shared}{finding}{}", forecast.unwrap_or_default())
}

fn clause_from_timing(sensitivity: &Sensitivity, working_set: Estimate, cold_ratio: Estimate) -> String {
    let condition =
        if sensitivity.method == Method::Evict { "with empty caches" } else { "with the least L3" };
    let cold_cost = format!("{condition} a request costs {:.2} times as much", cold_ratio.value);
    match sensitivity.finding {
        Some(Finding::Sensitive) => format!(
            "depends on cache: {cold_cost}, and it reuses about {}{}",
            bytes(working_set.value),
            route_forecast(sensitivity).unwrap_or_default()
        ),
        Some(Finding::Insensitive) if !sensitivity.is_flat_when_cold() => {
            format!("hardly depends on cache: it reuses at most {}", bytes(working_set.high))
        }
        Some(Finding::Insensitive) => format!("hardly depends on cache: {cold_cost}"),
        Some(Finding::AlreadyMissing) => already_missing_clause(sensitivity),
        None if sensitivity.method == Method::Resctrl && sensitivity.is_flat_when_cold() => {
            format!("needs no L3, or has already lost it: {cold_cost}. `--method evict` tells which")
        }
        None => format!("was too noisy for a finding: {cold_cost}. Run the experiment for longer"),
    }
}

/// States the projected cost of the route that uses the most CPU, on the generation with the most threads.
fn route_forecast(sensitivity: &Sensitivity) -> Option<String> {
    let route = sensitivity.routes.first()?;
    let host = densest_generation(&route.generations).filter(|cost| cost.basis == Basis::Projected)?;
    let ratio = host.cost_ratio?;
    Some(format!(
        ". On {}, {} is projected to cost {:.2} to {:.2} times as much",
        host.title,
        shorten(&route.route),
        ratio.low,
        ratio.high
    ))
}
