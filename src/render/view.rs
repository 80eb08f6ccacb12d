//! What a report shows, in order. The terminal and the HTML page lay out the same view.

use super::{Table, cache, latency, printable, sentences};
use crate::analysis::{Group, RecordingReport, Report, RouteCost};
use crate::cost::Distribution;
use crate::model::Event;
use crate::model::units::{count, nanoseconds};
use serde::Serialize;
use std::collections::BTreeSet;

pub const ABSENT: &str = "n/a";

#[derive(Serialize)]
pub struct View {
    pub findings: Vec<String>,
    /// Only with more than one group.
    pub comparison: Option<Block>,
    pub groups: Vec<GroupView>,
    pub published: Option<Block>,
}

#[derive(Serialize)]
pub struct GroupView {
    pub title: String,
    pub costs: Vec<Block>,
    pub latency: Vec<Block>,
    pub heatmaps: Vec<latency::Heat>,
    pub sensitivity: Vec<Block>,
    pub samples: Vec<Block>,
    pub gaps: Vec<Block>,
}

#[derive(Serialize)]
pub struct Block {
    pub title: String,
    pub table: Option<Table>,
    pub notes: Vec<String>,
}

impl Block {
    pub fn new(title: &str, table: Table, notes: &[impl AsRef<str>]) -> Block {
        let notes = notes.iter().map(|note| printable(note.as_ref())).collect();
        Block { title: printable(title), table: Some(table).filter(|table| !table.is_empty()), notes }
    }
}

impl View {
    pub fn new(report: &Report) -> View {
        let group = |group: &Group| GroupView {
            title: printable(&group.title),
            costs: Vec::from_iter(costs(group, report)),
            latency: latency::blocks(group, report),
            heatmaps: group
                .cost_recordings
                .iter()
                .filter_map(|&index| latency::heat(&report.recordings[index]))
                .collect(),
            samples: (super::samples::blocks(group, report).into_iter())
                .chain(
                    group
                        .recordings
                        .iter()
                        .flat_map(|&index| super::host::of_recording(&report.recordings[index])),
                )
                .collect(),
            sensitivity: group.sensitivity.iter().flat_map(cache::blocks).collect(),
            gaps: group.recordings.iter().map(|&index| gaps(&report.recordings[index])).collect(),
        };
        View {
            findings: report.groups.iter().map(|group| printable(&sentences::finding(group))).collect(),
            comparison: (report.groups.len() > 1).then(|| comparison(&report.groups)),
            groups: report.groups.iter().map(group).collect(),
            published: cache::published(&report.published),
        }
    }
}

fn comparison(groups: &[Group]) -> Block {
    let place = |group: &Group| group.title.rsplit_once(" on ").map(|parts| parts.1.to_owned());
    let one_place = groups.iter().all(|group| place(group) == place(&groups[0]));
    let title = |group: &Group| {
        group
            .title
            .rsplit_once(" on ")
            .filter(|_| one_place)
            .map_or(&*group.title, |parts| parts.0)
            .to_owned()
    };
    let mut table = Table::new(&[""], &groups.iter().map(title).collect::<Vec<_>>());
    let mut row = |name: String, cell: &dyn Fn(&Group) -> Option<String>| {
        if groups.iter().any(|group| cell(group).is_some()) {
            table.push(
                [name].into_iter().chain(groups.iter().map(|group| cell(group).unwrap_or(ABSENT.into()))),
            );
        }
    };
    for name in
        groups.iter().flat_map(|group| &group.routes).map(|route| &route.route).collect::<BTreeSet<_>>()
    {
        let cpu =
            |group: &Group| Some(nanoseconds(group.routes.iter().find(|r| r.route == *name)?.net_cpu_ns()));
        row(format!("CPU for {name}"), &cpu);
    }
    row("Cold ratio".into(), &|group| group.sensitivity.as_ref()?.cold_ratio.map(sentences::times));
    row("Working set".into(), &|group| group.sensitivity.as_ref()?.working_set_bytes.map(sentences::size));
    Block::new("Side by side", table, &[""; 0])
}

fn costs(group: &Group, report: &Report) -> Option<Block> {
    let first = group.routes.first()?;
    let counters: Vec<&str> =
        [Event::CYCLES].into_iter().chain(first.counters.keys().map(String::as_str)).collect();
    let mut head = ["requests", "per s", "CPU", "probes", "CPU p50", "CPU p99", "wall p50", "wall p99"]
        .map(String::from)
        .to_vec();
    head.extend(counters.iter().map(|&name| match first.cycles {
        Some(cycles) if name == Event::CYCLES => {
            format!("cycles ({})", format!("{:?}", cycles.source).to_uppercase())
        }
        _ => name.into(),
    }));
    let mut table = Table::new(&["route"], &head);
    for route in &group.routes {
        let RouteCost { cpu_ns: Distribution { p50, p99, .. }, wall_ns, .. } = *route;
        let times = [route.net_cpu_ns(), route.probe_ns, p50, p99, wall_ns.p50, wall_ns.p99].map(nanoseconds);
        let counts = counters.iter().map(|name| route.net(name).map_or("unavailable".into(), count));
        let names = [route.route.clone(), route.requests.to_string(), count(route.request_rate)];
        table.push(names.into_iter().chain(times).chain(counts));
    }
    let mut notes = vec!["CPU and counters are means without the probes' share. The percentiles include it."];
    if group.cost_recordings.iter().any(|&index| report.recordings[index].sensitivity.is_some()) {
        notes.push(
            "These costs include the experiment's disturbance. `cachelens record` gives them without it.",
        );
    }
    Some(Block::new("Cost of a request", table, &notes))
}

fn gaps(report: &RecordingReport) -> Block {
    let labels: String = report.labels.iter().map(|(key, value)| format!(", {key}={value}")).collect();
    let file = report.file.rsplit('/').next().unwrap_or_default();
    let title = format!("Lost or not measured in {file} ({}{labels})", nanoseconds(report.duration_ns));
    Block::new(&title, Table::default(), &sentences::gaps(report))
}
