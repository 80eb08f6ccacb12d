//! Results in plain words.

use crate::analysis::{EventStatus, Finding, Group, RecordingReport, Sensitivity};
use crate::model::Estimate;
use crate::model::units::{bytes, count, nanoseconds, percent};

pub fn times(ratio: Estimate) -> String {
    format!("{:.2}× ({:.2} to {:.2})", ratio.value, ratio.low, ratio.high)
}

pub fn size(estimate: Estimate) -> String {
    format!("{} ({} to {})", bytes(estimate.value), bytes(estimate.low), bytes(estimate.high))
}

/// What a report opens with.
pub fn finding(group: &Group) -> String {
    let title = &group.title;
    let requests: f64 = group.routes.iter().map(|route| route.requests as f64).sum();
    let cpu_ns: f64 = group.routes.iter().map(|route| route.net_cpu_ns() * route.requests as f64).sum();
    if requests == 0.0 {
        return format!("{title} has stacks only: no request was measured.");
    }
    let cost = format!("{title} spends {} of CPU on the average request", nanoseconds(cpu_ns / requests));
    let Some(sensitivity) = &group.sensitivity else {
        return format!("{cost}. Run `cachelens sensitivity` to learn how much of that depends on cache.");
    };
    let Some((cold, working_set)) = sensitivity.cold_ratio.zip(sensitivity.working_set_bytes) else {
        return format!(
            "{cost}. Its cache sensitivity is inconclusive: {}.",
            sensitivity.reason.as_deref().unwrap_or("no curve fits")
        );
    };
    let cold = format!("with empty caches a request costs {:.2} times as much", cold.value);
    match sensitivity.finding {
        Some(Finding::Sensitive) => {
            format!("{cost}, and depends on cache: {cold}, and it reuses about {}.", bytes(working_set.value))
        }
        Some(Finding::Insensitive) => format!("{cost}, and hardly depends on cache: {cold}."),
        None => format!("{cost}. The experiment was too noisy for a finding: {cold}. Run it for longer."),
    }
}

pub fn experiment(sensitivity: &Sensitivity) -> Vec<String> {
    let rounds = &sensitivity.rounds;
    let refused = [
        (rounds.not_evicted, "failed to evict"),
        (rounds.target_ran, "let the target run"),
        (rounds.records_lost, "lost records"),
        (rounds.too_few_requests, "had too few requests"),
    ];
    let refused: String =
        refused.iter().filter(|(n, _)| *n > 0).map(|(n, why)| format!(", {n} {why}")).collect();
    let mut lines = Vec::new();
    if let Some((cold, working_set)) = sensitivity.cold_ratio.zip(sensitivity.working_set_bytes) {
        lines.push(format!(
            "Cold ratio {}. Working set {}. Intervals are 95%.",
            times(cold),
            size(working_set)
        ));
    }
    let paused = nanoseconds(rounds.paused_ns);
    lines.push(format!(
        "Evictions: {} used{refused}. They paused the target for {paused} in all.",
        rounds.used
    ));
    lines.extend(sensitivity.caveats.iter().cloned());
    lines
}

/// What was lost or not measured.
pub fn gaps(report: &RecordingReport) -> Vec<String> {
    let mut lines: Vec<String> =
        report.damage.iter().map(|why| format!("The end of the file is missing: {why}.")).collect();
    for event in &report.events {
        let name = &event.name;
        if event.status == EventStatus::Unavailable {
            lines.push(format!("{name} is unavailable: {}.", event.reason.as_deref().unwrap_or_default()));
        }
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
    if let Some((all, unattributed)) = cpu.target_ns.filter(|&all| all > 0.0).zip(cpu.unattributed_ns) {
        lines.push(format!(
            "Requests were probed {} of the time. Of the target's {} of CPU, {} belongs to no request, and the probes' {} hits cost {}.",
            percent(report.measured_share),
            nanoseconds(all),
            percent(unattributed / all),
            count(cpu.probe_hits as f64),
            percent(cpu.probe_ns / all),
        ));
    }
    lines.extend(cpu.own_ns.map(|own| format!("cachelens itself used {} of CPU.", nanoseconds(own))));
    lines.extend(report.losses.iter().map(|lost| format!("{} {}.", lost.count, lost.meaning)));
    lines.extend(report.notes.iter().map(|note| format!("{note}.")));
    lines
}
