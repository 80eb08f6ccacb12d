//! Lays out `cachelens report`. A group is the recordings of one proxy on one generation (model) of server.
//! The report gives each group's summary, then the groups side by side, and then a section of detail for
//! each.

mod cache;
mod curve;
mod finding;
mod gaps;
pub(super) mod latency;
mod samples;

use super::document::{Block, Document, Flamegraphs, Part, Section, Table};
use super::words::{self};
use super::{flamegraph, host};
use crate::analysis::{Group, Report, RouteCost};
use crate::cost::Distribution;
use crate::model::Event;
use crate::model::units::{count, nanoseconds, serde_name};
use anyhow::Result;
use curve::Axes;
use std::collections::BTreeSet;

/// Starts a document with each group's summary.
fn with_findings(report: &Report) -> Document {
    let mut document = Document::new("cachelens report");
    report.groups.iter().for_each(|group| document.add_finding(&finding::summarise(group)));
    if let [first, ..] = &report.unreadable[..] {
        let count = report.unreadable.len();
        document.add_finding(&format!(
            "Files that could not be read are left out: {count}, starting with {first}."
        ));
    }
    document
}

pub fn document(report: &Report) -> Document {
    let mut document = with_findings(report);
    document.parts.extend((report.groups.len() > 1).then(|| Part::Block(side_by_side(&report.groups))));
    let experiments: Vec<_> = report.groups.iter().filter_map(|group| group.sensitivity.as_ref()).collect();
    let axes = Axes::shared_by(&experiments);
    document.sections = report.groups.iter().map(|group| section(group, report, axes.as_ref())).collect();
    document.appendix.extend(cache::published(&report.published).map(Part::Block));
    document
}

/// Draws the report as HTML, with flamegraphs.
pub fn html(report: &Report) -> Result<String> {
    let mut document = document(report);
    for group in &report.groups {
        let profiles = group.profiles();
        let graphs =
            profiles.iter().map(|profile| flamegraph::embed(profile, &group.title, &Default::default()));
        let title = format!("Flamegraphs: {}", group.title);
        document.appendix.extend(Flamegraphs::part(&title, graphs.collect::<Result<_>>()?));
    }
    document.html()
}

/// The short result that `cachelens sensitivity` prints: what it found, and how it disturbed the program.
pub fn summary(report: &Report) -> Document {
    let mut document = with_findings(report);
    for sensitivity in report.groups.iter().filter_map(|group| group.sensitivity.as_ref()) {
        cache::describe_disturbance(sensitivity).iter().for_each(|sentence| document.add_finding(sentence));
    }
    document
}

fn section(group: &Group, report: &Report, axes: Option<&Axes>) -> Section {
    let recordings = || group.recordings.iter().map(|&index| &report.recordings[index]);
    let curve = axes.zip(group.sensitivity.as_ref()).and_then(|(axes, sensitivity)| axes.chart(sensitivity));
    let mut parts = Vec::from_iter(curve.map(Part::Chart));
    parts.extend(request_cost_block(group, report).map(Part::Block));
    parts.extend(group.sensitivity.iter().flat_map(cache::blocks).map(Part::Block));
    parts.extend(latency::blocks(group, report).into_iter().map(Part::Block));
    parts.extend(report.cost_recordings(group).filter_map(latency::heatmap).map(Part::Heatmap));
    parts.extend(samples::blocks(group, report).into_iter().map(Part::Block));
    parts.extend(recordings().flat_map(host::of_recording).map(Part::Block));
    parts.extend(recordings().map(gaps::block).map(Part::Block));
    Section::new(&group.title, parts)
}

fn side_by_side(groups: &[Group]) -> Block {
    let one_place = groups.iter().all(|group| group.place == groups[0].place);
    let title = |group: &Group| if one_place { group.subject.clone() } else { group.title.clone() };
    let mut table = Table::new(&[""], &groups.iter().map(title).collect::<Vec<_>>());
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
    let first = group.routes.first()?;
    let counters: Vec<&str> =
        [Event::CYCLES].into_iter().chain(first.counters.keys().map(String::as_str)).collect();
    let mut head = ["requests", "per s", "CPU", "probes", "CPU p50", "CPU p99", "wall p50", "wall p99"]
        .map(String::from)
        .to_vec();
    head.extend(counters.iter().map(|&name| match first.cycles {
        Some(cycles) if name == Event::CYCLES => {
            format!("cycles ({})", serde_name(cycles.source).to_uppercase())
        }
        _ => name.into(),
    }));
    let mut table = Table::new(&["route"], &head);
    for route in &group.routes {
        let RouteCost { cpu_ns: Distribution { p50, p99, .. }, wall_ns, .. } = *route;
        let times = [route.net_cpu_ns(), route.probe_ns, p50, p99, wall_ns.p50, wall_ns.p99].map(nanoseconds);
        let counts = counters.iter().map(|name| route.net(name).map_or("unavailable".into(), count));
        let leading_cells = [route.route.clone(), route.requests.to_string(), count(route.request_rate)];
        table.push(leading_cells.into_iter().chain(times).chain(counts));
    }
    let mut notes = vec!["CPU and counters are means without the probes' share. The percentiles include it."];
    if report.cost_recordings(group).any(|recording| recording.sensitivity.is_some()) {
        notes.push(
            "These costs include the experiment's disturbance. `cachelens record` gives them without it.",
        );
    }
    Some(Block::new("Cost of a request", table, &notes))
}
