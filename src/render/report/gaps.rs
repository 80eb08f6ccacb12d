//! Writes the part of a report that lists what a recording lost or did not measure, and cachelens's own
//! overhead.
//!
//! To keep within its overhead budget, cachelens attaches the request probes only for short bursts. A request
//! has outlasted its burst if it was still in flight when the probes were detached.

use super::cache::describe_disturbance;
use crate::analysis::{CpuAccount, EventStatus, Outlasted, RecordingReport, Report, RouteCost};
use crate::cost::Failures;
use crate::model::Event;
use crate::model::units::{count, figure, nanoseconds, percent};
use crate::render::document::Block;
use crate::render::printable;
use crate::render::words::{elide, file_name};
use std::collections::{BTreeMap, BTreeSet};

pub fn block(report: &RecordingReport) -> Block {
    let labels: String = report.labels.iter().map(|(key, value)| format!(", {key}={value}")).collect();
    let file = file_name(&report.file);
    let duration = nanoseconds(report.duration_ns);
    Block::of_notes(&format!("Lost or not measured in {file} ({duration}{labels})"), &sentences(report))
}

/// The share of a route's requests that failed in each way, with the outcome in words.
pub fn failures(cost: &RouteCost) -> impl Iterator<Item = (f64, &'static str)> {
    let Failures { errors_4xx, errors_5xx, unanswered } = cost.failures;
    let outcomes =
        [(errors_5xx, "a 5xx status"), (errors_4xx, "a 4xx status"), (Some(unanswered), "no answer")];
    outcomes.into_iter().filter_map(|(share, outcome)| Some((share.filter(|&share| share > 0.0)?, outcome)))
}

/// The name of each event that could not be measured, with the reason.
fn unavailable_events(report: &RecordingReport) -> impl Iterator<Item = (&str, String)> {
    let unavailable = report.events.iter().filter(|event| event.status == EventStatus::Unavailable);
    unavailable.map(|event| (event.name.as_str(), event.reason.clone().unwrap_or_default()))
}

/// Says in one sentence for each reason which events it made unavailable.
pub fn describe_unavailable<'e>(events: impl Iterator<Item = (&'e str, String)>) -> Vec<String> {
    let mut by_reason = BTreeMap::<String, BTreeSet<&str>>::new();
    for (name, reason) in events {
        by_reason.entry(reason).or_default().insert(name);
    }
    let describe = |(reason, names): (String, BTreeSet<&str>)| {
        let verb = if names.len() == 1 { "is" } else { "are" };
        format!("{} {verb} unavailable: {reason}", Vec::from_iter(names).join(", "))
    };
    by_reason.into_iter().map(describe).collect()
}

/// Says in one line what could not be measured, with the commonest reason if that fits.
fn summarise_unavailable(report: &Report) -> Option<String> {
    /// The line's width, which leaves room for an indent in a terminal of 100 columns.
    const MAX_WIDTH: usize = 98;
    let events: Vec<_> = report.recordings.iter().flat_map(unavailable_events).collect();
    let mut names = Vec::from_iter(BTreeSet::from_iter(events.iter().map(|(name, _)| *name)));
    names.sort_by_key(|name| ![Event::CYCLES, Event::L3_MISSES, Event::MEM_LATENCY].contains(name));
    // A reason may be followed by an example, after "as", and by its fix, after a semicolon.
    let reasons = events.iter().filter_map(|(_, reason)| reason.split(';').next()?.split(", as ").next());
    let commonest =
        reasons.clone().max_by_key(|reason| reasons.clone().filter(|other| other == reason).count())?;
    let since = if reasons.clone().all(|reason| reason == commonest) { "since" } else { "mostly since" };
    let line = |shown: usize, why: &str| {
        let more =
            if shown < names.len() { format!(" and {} more", names.len() - shown) } else { String::new() };
        format!("Not measured: {}{more}{why}.", names[..shown].join(", "))
    };
    let why = format!(", {since} {commonest}");
    let mut lines =
        [&why, ""].into_iter().flat_map(|why| (1..=names.len()).rev().map(move |shown| line(shown, why)));
    lines.find(|line| line.chars().count() <= MAX_WIDTH)
}

/// States how much of a recording's requests and stacks it has, and what it cost.
fn summarise_coverage(report: &RecordingReport) -> Option<String> {
    let dropped = report.events.iter().fold(0, |all: u64, event| all.saturating_add(event.lost));
    let facts = [
        report.proxy.as_ref().map(|_| format!("{} of requests were timed", percent(report.measured_share))),
        report.stacks.complete.map(|share| format!("{} of stacks are complete", percent(share))),
        (dropped > 0).then(|| format!("{dropped} samples were dropped")),
        report.cpu.overhead.map(|share| format!("cachelens added {} of CPU time", percent(share))),
    ];
    facts.into_iter().flatten().reduce(|all, next| format!("{all}; {next}")).map(|line| line + ".")
}

/// The few things that a reader of the findings must know. Beyond `max_warnings`, warnings are only counted.
pub fn cautions(report: &Report, max_warnings: usize) -> Vec<String> {
    /// A warning of this width fits two lines of a terminal.
    const MAX_WARNING_WIDTH: usize = 180;
    let recordings = report.recordings.iter();
    let experiments = report.groups.iter().filter_map(|group| group.sensitivity.as_ref());
    let mut warnings: Vec<String> = recordings
        .clone()
        .filter_map(|found| {
            Some(format!("The end of {} is missing: {}.", file_name(&found.file), found.damage.as_ref()?))
        })
        .collect();
    warnings
        .extend(recordings.clone().flat_map(|found| &found.notes).map(|note| format!("Note that {note}.")));
    warnings.extend(recordings.clone().flat_map(describe_outlasted));
    warnings
        .extend(experiments.clone().filter_map(describe_disturbance).filter(|_| report.groups.len() == 1));
    warnings.extend(experiments.flat_map(|found| found.caveats.iter().cloned()));
    let losses = recordings.clone().flat_map(|found| &found.losses).filter(|lost| !lost.is_routine);
    warnings.extend(losses.map(|lost| format!("There were {} {}.", lost.count, lost.meaning)));
    let mut seen = BTreeSet::new();
    warnings.retain(|warning| seen.insert(warning.clone()));
    if max_warnings < usize::MAX {
        let hidden = warnings.drain(max_warnings.min(warnings.len())..).count();
        warnings.iter_mut().for_each(|warning| *warning = elide(&printable(warning), MAX_WARNING_WIDTH));
        warnings.extend((hidden > 0).then(|| format!("The full report has {hidden} more of these.")));
    }
    let coverage = if let [only] = &report.recordings[..] { summarise_coverage(only) } else { None };
    summarise_unavailable(report).into_iter().chain(coverage).chain(warnings).collect()
}

fn describe_outlasted(report: &RecordingReport) -> impl Iterator<Item = String> {
    let (probing, fix) =
        if report.cpu.budget.is_some() { ("their burst", "; raise --budget") } else { ("the recording", "") };
    report.outlasted.iter().map(move |Outlasted { route, requests, wall_ns, .. }| {
        let wall = nanoseconds(*wall_ns);
        format!("{requests} requests for {route} outlasted {probing}, at {wall} on average, so its times are low{fix}.")
    })
}

fn describe_overhead(cpu: &CpuAccount) -> Option<String> {
    let Some(share) = cpu.overhead else {
        return Some(format!("cachelens itself used {} of CPU.", nanoseconds(cpu.own_ns?)));
    };
    let limit = cpu.budget.map_or("with no budget".into(), |budget| {
        let left_out = if budget.covers_sampling { "" } else { " that leaves out sampling" };
        format!("against a budget of {}%{left_out}", figure(100.0 * budget.share))
    });
    let parts = [
        cpu.probe_ns,
        cpu.switches_ns?,
        cpu.attaching_ns?,
        cpu.interrupts_ns? + cpu.sampling_ns?,
        cpu.own_ns?,
        cpu.startup_ns? as f64,
    ];
    let [hits, switches, attaching, sampling, own, startup] = parts.map(nanoseconds);
    Some(format!(
        "cachelens cost {:.2}% of the target's CPU time, {limit}: hits {hits}, context switches {switches}, attaching {attaching}, sampling {sampling}, its own process {own}. Starting took {startup} more.",
        100.0 * share
    ))
}

fn sentences(report: &RecordingReport) -> Vec<String> {
    let mut lines: Vec<String> =
        report.damage.iter().map(|why| format!("The end of the file is missing: {why}.")).collect();
    lines.extend(
        report.discrepancies.iter().map(|why| format!("The figures by route are unreliable: {why}.")),
    );
    lines.extend(describe_unavailable(unavailable_events(report)).into_iter().map(|line| line + "."));
    for event in &report.events {
        let name = &event.name;
        if let Some(source) = event.source.as_ref().filter(|source| *source != name) {
            lines.push(format!("{name} comes from {source}."));
        }
        if event.lost > 0 {
            lines.push(format!(
                "{} of {} {name} samples were dropped.",
                event.lost,
                event.lost.saturating_add(event.samples)
            ));
        }
        lines.extend(event.caveats.iter().map(|caveat| format!("{name}: {caveat}.")));
    }
    lines.extend(report.stacks.complete.map(|share| format!("{} of stacks are complete.", percent(share))));
    lines.extend(
        report.stacks.cut.iter().map(|cut| format!("{} stacks are cut: {}.", cut.count, cut.meaning)),
    );
    let cpu = &report.cpu;
    if let Some((target_ns, unattributed)) =
        cpu.target_ns.filter(|&target_ns| target_ns > 0.0).zip(cpu.unattributed_ns)
    {
        lines.push(format!(
            "Requests were probed {} of the time. Of the target's {} of CPU, {} belongs to no request, and the probes' {} hits cost {}.",
            percent(report.measured_share),
            nanoseconds(target_ns),
            percent(unattributed / target_ns),
            count(cpu.probe_hits as f64),
            percent(cpu.probe_ns / target_ns),
        ));
    }
    lines.extend(cpu.handshake_share.filter(|&share| share > 0.0).map(|share| {
        format!(
            "{} of the CPU time is connection work in TLS handshakes, which no request is charged for.",
            percent(share)
        )
    }));
    lines.extend(describe_overhead(cpu));
    for cost in &report.routes {
        let outcomes =
            failures(cost).map(|(share, outcome)| format!("{}% got {outcome}", figure(100.0 * share)));
        let listed = outcomes.reduce(|all, next| format!("{all}, {next}"));
        lines.extend(listed.map(|listed| format!("Of the requests for {}, {listed}.", cost.route)));
    }
    lines.extend(describe_outlasted(report));
    lines.extend(report.losses.iter().map(|lost| format!("There were {} {}.", lost.count, lost.meaning)));
    lines.extend(report.notes.iter().map(|note| format!("Note that {note}.")));
    lines
}
