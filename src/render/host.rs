//! A host's description and its measurements.

use super::Table;
use super::page::{Page, Plot};
use super::view::{ABSENT, Block};
use crate::analysis::{Departure, HostReport, Memory, RecordingReport};
use crate::model::units::{bytes, figure, nanoseconds};
use crate::model::{Conditions, Estimate, Host};
use std::collections::{BTreeMap, BTreeSet};

const BAR: f64 = 40.0;

pub fn page(report: &HostReport) -> Page {
    let host = &report.host;
    let generation =
        host.generation.as_ref().map_or("of no known generation".into(), |name| format!("a {name} host"));
    let mut findings = vec![format!("{} ({}) is {generation}.", host.name, host.cpu)];
    findings.extend(report.departures.iter().map(departure));
    let mut blocks = vec![topology(host), settings(host)];
    blocks.extend(report.memory.iter().flat_map(memory));
    Page {
        title: "cachelens host".into(),
        findings,
        blocks,
        plots: report.memory.iter().filter_map(ladder_plot).collect(),
        flames: Vec::new(),
    }
}

pub fn departure(found: &Departure) -> String {
    let Departure { setting, found, expected, source } = found;
    format!("{setting} is {found}, and this generation should have {expected} (source: {source}).")
}

fn topology(host: &Host) -> Block {
    let mut kinds = BTreeMap::<_, u32>::new();
    host.l3_domains
        .iter()
        .for_each(|domain| *kinds.entry((domain.bytes, domain.cpus.len())).or_default() += 1);
    let domains: Vec<_> = kinds
        .iter()
        .map(|((size, cpus), count)| format!("{count} × {} for {cpus} threads", bytes(*size as f64)))
        .collect();
    let (mut table, facts) = (Table::of_words(&["", ""]), host.facts());
    let rows =
        ["kernel", "sockets", "cores", "threads", "l2", "l3"].map(|name| (name, facts.get(name).cloned()));
    let more = [
        ("l3 domains", Some(domains.join(", ")).filter(|_| !domains.is_empty())),
        ("NUMA nodes", Some(host.numa_nodes.len().to_string()).filter(|_| !host.numa_nodes.is_empty())),
        ("microarchitecture", host.microarchitecture.clone()),
    ];
    rows.into_iter()
        .chain(more)
        .for_each(|(name, value)| table.push([name.into(), value.unwrap_or("unknown".into())]));
    Block::new("Topology", table, &[""; 0])
}

fn settings(host: &Host) -> Block {
    let mut table = Table::of_words(&["", ""]);
    for (name, setting) in &host.settings {
        let unknown = || format!("unknown: {}", setting.reason.as_deref().unwrap_or_default());
        table.push([
            name.clone(),
            setting.value.clone().unwrap_or_else(unknown) + if setting.given { " (given)" } else { "" },
        ]);
    }
    Block::new("Settings", table, &[""; 0])
}

fn ranged(found: Estimate, spell: impl Fn(f64) -> String) -> String {
    format!("{} ({} to {})", spell(found.value), spell(found.low), spell(found.high))
}

fn bar(share: f64) -> String {
    "█".repeat((BAR * share).ceil().clamp(0.0, BAR) as usize)
}

pub fn memory(memory: &Memory) -> Vec<Block> {
    let slowest = memory.ladder.iter().fold(0.0, |most, step| step.latency_ns.value.max(most));
    let mut ladder = Table::new(&[], &["over", "a load"]).and(&[""]);
    for step in &memory.ladder {
        ladder.push([
            bytes(step.bytes as f64),
            nanoseconds(step.latency_ns.value),
            bar(step.latency_ns.value / slowest),
        ]);
    }
    let levels = ["l1", "l2", "l3", "dram"].into_iter();
    let mut notes: Vec<_> = levels
        .filter_map(|level| {
            Some(format!(
                "{}: {}.",
                level.to_uppercase(),
                ranged(*memory.latency_ns.get(level)?, nanoseconds)
            ))
        })
        .collect();
    notes.extend(
        memory.cache_bytes.map(|size| format!("One thread really gets {} of cache.", ranged(size, bytes))),
    );

    let nodes: BTreeSet<_> = memory.numa_latency_ns.values().flat_map(BTreeMap::keys).collect();
    let mut numa =
        Table::new(&["CPU on"], &nodes.iter().map(|node| format!("memory on {node}")).collect::<Vec<_>>());
    for (from, row) in &memory.numa_latency_ns {
        let cells =
            nodes.iter().map(|to| row.get(to).map_or(ABSENT.into(), |found| nanoseconds(found.value)));
        numa.push([format!("node {from}")].into_iter().chain(cells));
    }

    let fastest = memory.bandwidth.values().fold(0.0, |most, found| found.value.max(most));
    let mut bandwidth = Table::new(&["kernel"], &["GB/s"]).and(&[""]);
    for (kernel, &found) in &memory.bandwidth {
        bandwidth.push([
            kernel.clone(),
            ranged(found, |rate| figure(rate / 1e9)),
            bar(found.value / fastest),
        ]);
    }
    vec![
        Block::new("Latency ladder", ladder, &notes),
        Block::new(
            "Latency by NUMA node",
            numa,
            &["This process may use no NUMA node."][..usize::from(nodes.is_empty())],
        ),
        Block::new(&format!("Bandwidth on {} threads", memory.threads), bandwidth, &[""; 0]),
    ]
}

fn ladder_plot(memory: &Memory) -> Option<Plot> {
    let points: Vec<_> = memory.ladder.iter().map(|step| (step.bytes as f64, step.latency_ns)).collect();
    Plot::logarithmic("The time for one load, against the size of the data", &points, bytes, nanoseconds)
}

/// The host's part of a recording's report.
pub fn of_recording(report: &RecordingReport) -> Vec<Block> {
    const SPARKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    type Sensor = fn(&Conditions) -> Option<f64>;
    let sensors: [(&str, Sensor); 3] =
        [("clock, MHz", |c| c.mhz), ("power, W", |c| c.watts), ("temperature, °C", |c| c.celsius)];
    let mut table = Table::new(&[""], &["least", "mean", "most"]).and(&["over time"]);
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    for (name, sensor) in sensors {
        let values: Vec<f64> =
            report.conditions.iter().filter_map(|reading| sensor(&reading.conditions)).collect();
        let Some((least, most)) =
            values.iter().map(|&value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        else {
            continue;
        };
        let spark = |part: &[f64]| SPARKS[(((mean(part) - least) / (most - least) * 7.0) as usize).min(7)];
        let line = values.chunks(values.len().div_ceil(BAR as usize)).map(spark).collect();
        table.push([name.into(), figure(least), figure(mean(&values)), figure(most), line]);
    }
    let departures: Vec<_> = report.departures.iter().map(departure).collect();
    let shown = !table.is_empty() || !departures.is_empty();
    let own = shown.then(|| Block::new(&format!("The host {}", report.host.name), table, &departures));
    own.into_iter().chain(report.memory.iter().flat_map(memory)).collect()
}
