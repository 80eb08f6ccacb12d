//! Lays out every figure of a report: the groups side by side, and then a section for each.

use super::{cache, cpu, gaps, latency, load, samples};
use crate::analysis::{Group, Report, RouteCost};
use crate::model::Event;
use crate::model::units::{count, nanoseconds, percent, serde_name};
use crate::render::document::{Block, Part, Section, Table};
use crate::render::host;
use crate::render::words::{self, or_absent};
use std::collections::BTreeSet;

/// The most functions that are blamed. A flamegraph shows the rest.
const MAX_FUNCTIONS: usize = 15;

pub fn sections(report: &Report, title: fn(&Group) -> String) -> Vec<Section> {
    let of_block = |title, block| Section::new(title, vec![Part::Block(block)]);
    let groups = &report.groups;
    let mut sections =
        Vec::from_iter((groups.len() > 1).then(|| of_block("All groups", side_by_side(groups))));
    sections.extend(groups.iter().map(|group| Section::new(&title(group), parts(group, report))));
    sections.extend(cache::published(&report.published).map(|block| of_block("Other measurements", block)));
    sections
}

fn parts(group: &Group, report: &Report) -> Vec<Part> {
    let recordings = || group.recordings.iter().map(|&index| &report.recordings[index]);
    let breakdown = &group.breakdown;
    let blame =
        || cpu::culprits_block("Code to blame", &breakdown.culprits, breakdown.samples, MAX_FUNCTIONS);
    let mut parts =
        Vec::from_iter(cpu::parts_block(group, "Where the CPU time goes", usize::MAX).map(Part::Block));
    parts.extend((breakdown.samples > 0).then(blame).map(Part::Block));
    parts.extend(request_cost_block(group, report).map(Part::Block));
    parts.extend(group.sensitivity.iter().flat_map(cache::blocks).map(Part::Block));
    parts.extend(latency::blocks(group, report).into_iter().map(Part::Block));
    parts.extend(load::recorded_host_block(group).map(Part::Block));
    parts.extend(report.cost_recordings(group).filter_map(latency::heatmap).map(Part::Heatmap));
    parts.extend(samples::blocks(group, report).into_iter().map(Part::Block));
    parts.extend(recordings().flat_map(host::of_recording).map(Part::Block));
    parts.extend(recordings().map(gaps::block).map(Part::Block));
    parts
}

fn side_by_side(groups: &[Group]) -> Block {
    let mut table = Table::new(&[""], &Vec::from_iter(groups.iter().map(|group| super::name(group, groups))));
    let mut add_row = |name: String, cell: &dyn Fn(&Group) -> Option<String>| {
        if groups.iter().any(|group| cell(group).is_some()) {
            table.push_named(&name, groups.iter().map(cell));
        }
    };
    for name in
        groups.iter().flat_map(|group| &group.routes).map(|route| &route.route).collect::<BTreeSet<_>>()
    {
        let cpu = |group: &Group| {
            Some(nanoseconds(group.routes.iter().find(|cost| cost.route == *name)?.net_cpu_ns()))
        };
        add_row(format!("CPU for {name}"), &cpu);
    }
    add_row("Cold ratio".into(), &|group| group.sensitivity.as_ref()?.cold_ratio.map(words::times));
    add_row("Working set".into(), &|group| group.sensitivity.as_ref()?.working_set_bytes.map(words::size));
    Block::of_table("Side by side", table)
}

fn request_cost_block(group: &Group, report: &Report) -> Option<Block> {
    /// Less steal than this changes no figure by more than its noise.
    const MIN_STOLEN_SHARE: f64 = 0.01;
    let first = group.routes.first()?;
    let mut counters: Vec<&str> =
        [Event::CYCLES].into_iter().chain(first.counters.keys().map(String::as_str)).collect();
    counters.retain(|name| group.routes.iter().any(|route| route.net(name).is_some()));
    let mut head =
        ["requests", "per s", "CPU", "interrupts", "probes", "CPU p50", "CPU p99"].map(String::from).to_vec();
    head.extend(counters.iter().map(|&name| match first.cycles {
        Some(cycles) if name == Event::CYCLES => {
            format!("cycles ({})", serde_name(cycles.source).to_uppercase())
        }
        _ => name.into(),
    }));
    let mut table = Table::new(&["route"], &head);
    for route in &group.routes {
        let RouteCost { cpu_ns, probe_ns, interrupt_ns, .. } = *route;
        // The CPU time's p99 needs as many requests as the latency's.
        let p99 = cpu::p99_ns(route).map(|_| cpu_ns.p99);
        let times = [Some(route.net_cpu_ns()), interrupt_ns, Some(probe_ns), Some(cpu_ns.p50), p99];
        let times = times.map(|ns| or_absent(ns, nanoseconds));
        let counts = counters.iter().map(|name| or_absent(route.net(name), count));
        let leading_cells = [route.route.clone(), route.requests.to_string(), count(route.request_rate)];
        table.push(leading_cells.into_iter().chain(times).chain(counts));
    }
    let stolen_share =
        first.stolen_ns.map(|ns| ns / first.net_cpu_ns()).filter(|&share| share >= MIN_STOLEN_SHARE);
    let stolen = stolen_share.map(|share| format!("A hypervisor took {} of that CPU time.", percent(share)));
    let mut notes = vec![
        "CPU and counters are means without the probes' share. The percentiles include it.",
        "Interrupts are the part of CPU that samples found in interrupts and softirqs.",
    ];
    notes.extend(stolen.as_deref());
    if report.cost_recordings(group).any(|recording| recording.is_experiment) {
        notes.push(
            "These costs include the experiment's disturbance. `cachelens record` gives them without it.",
        );
    }
    Some(Block::new("Cost of a request", table, &notes))
}
