//! Writes the part of a report that lists what a recording lost or did not measure, and cachelens's own
//! overhead.
//!
//! To keep within its overhead budget, cachelens attaches the request probes only for short bursts. A request
//! has outlasted its burst if it was still in flight when the probes were detached.

use crate::analysis::{CpuAccount, EventStatus, RecordingReport};
use crate::cost::Failures;
use crate::model::units::{count, figure, nanoseconds, percent};
use crate::render::document::Block;
use crate::render::words::file_name;

pub fn block(report: &RecordingReport) -> Block {
    let labels: String = report.labels.iter().map(|(key, value)| format!(", {key}={value}")).collect();
    let file = file_name(&report.file);
    let duration = nanoseconds(report.duration_ns);
    Block::of_notes(&format!("Lost or not measured in {file} ({duration}{labels})"), &sentences(report))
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
        let Failures { errors_4xx, errors_5xx, unanswered } = cost.failures;
        let outcomes =
            [(errors_5xx, "a 5xx status"), (errors_4xx, "a 4xx status"), (Some(unanswered), "no answer")];
        let describe = |(share, outcome): (Option<f64>, _)| {
            share
                .filter(|&share| share > 0.0)
                .map(|share| format!("{}% got {outcome}", figure(100.0 * share)))
        };
        let listed = outcomes.into_iter().filter_map(describe).reduce(|all, next| format!("{all}, {next}"));
        lines.extend(listed.map(|listed| format!("Of the requests for {}, {listed}.", cost.route)));
    }
    lines.extend(report.outlasted.iter().map(|outlasted| {
        let (route, wall) = (&outlasted.route, nanoseconds(outlasted.wall_ns));
        let (probing, fix) =
            if cpu.budget.is_some() { ("their burst", "; raise --budget") } else { ("the recording", "") };
        format!(
            "{} requests for {route} outlasted {probing}, at {wall} on average, so its times are low{fix}.",
            outlasted.requests
        )
    }));
    lines.extend(report.losses.iter().map(|lost| format!("{} {}.", lost.count, lost.meaning)));
    lines.extend(report.notes.iter().map(|note| format!("{note}.")));
    lines
}
