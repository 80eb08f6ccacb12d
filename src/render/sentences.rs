//! Results in plain words.

use crate::analysis::{CpuAccount, EventStatus, Group, RecordingReport};
use crate::model::Estimate;
use crate::model::units::{bytes, count, figure, nanoseconds, percent};

pub fn times(ratio: Estimate) -> String {
    format!("{:.2}× ({:.2} to {:.2})", ratio.value, ratio.low, ratio.high)
}

pub fn size(estimate: Estimate) -> String {
    format!("{} ({} to {})", bytes(estimate.value), bytes(estimate.low), bytes(estimate.high))
}

/// What a report opens with.
pub fn finding(group: &Group) -> String {
    let title = &group.title;
    let requests: f64 = group.routes.iter().map(|route| route.request_rate).sum();
    let cpu_ns: f64 = group.routes.iter().map(|route| route.net_cpu_ns() * route.request_rate).sum();
    if group.routes.is_empty() && group.functions.is_empty() {
        return format!("{title} has no requests and no stacks.");
    } else if requests == 0.0 {
        let cache = group.sensitivity.as_ref().filter(|found| found.watch.is_some());
        let cache = cache.map_or(".".into(), super::finding::sentences);
        return format!("{title} has stacks only: no request was measured{cache}");
    }
    let cost = format!("{title} spends {} of CPU on the average request", nanoseconds(cpu_ns / requests));
    let Some(sensitivity) = &group.sensitivity else {
        let slowest = group.routes.iter().max_by(|a, b| a.wall_ns.mean.total_cmp(&b.wall_ns.mean));
        let why = slowest.and_then(super::latency::diagnosis).map_or(String::new(), |why| format!(" {why}"));
        return format!(
            "{cost}.{why} Run `cachelens sensitivity` to learn how much of its CPU time depends on cache."
        );
    };
    cost + &super::finding::sentences(sensitivity)
}

fn overhead(cpu: &CpuAccount) -> Option<String> {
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
    lines.extend(cpu.handshake_share.filter(|&share| share > 0.0).map(|share| {
        format!(
            "{} of the CPU time is connection work in TLS handshakes, which no request is charged for.",
            percent(share)
        )
    }));
    lines.extend(overhead(cpu));
    lines.extend(report.outlasted.iter().map(|late| {
        let (route, wall) = (&late.route, nanoseconds(late.wall_ns));
        format!("{} requests for {route} outlasted their burst, at {wall} on average, so its times are low; raise --budget.", late.requests)
    }));
    lines.extend(report.losses.iter().map(|lost| format!("{} {}.", lost.count, lost.meaning)));
    lines.extend(report.notes.iter().map(|note| format!("{note}.")));
    lines
}
