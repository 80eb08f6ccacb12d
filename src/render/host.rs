//! Lays out a host's topology, settings, sensor readings and memory benchmarks, for `cachelens host` and for
//! reports. A generation is a model of server, whose profile lists the settings that it should have.

use super::document::{Axis, Block, Chart, Document, Part, Point, Series, Table, Tone};
use super::words::with_range;
use crate::analysis::statistics::mean;
use crate::analysis::{Departure, HostReport, Memory, RecordingReport};
use crate::model::units::{bytes, figure, nanoseconds};
use crate::model::{Conditions, Host, LoadedLatency};
use std::collections::{BTreeMap, BTreeSet};

/// The most characters in a bar or a sparkline: half of an 80-column terminal, which leaves room for figures.
const LONGEST_BAR: f64 = 40.0;

pub fn document(report: &HostReport) -> Document {
    let host = &report.host;
    let generation =
        host.generation.as_ref().map_or("of no known generation".into(), |name| format!("a {name} host"));
    let mut document = Document::new("cachelens host");
    document.add_finding(&format!("{} ({}) is {generation}.", host.name, host.cpu), Tone::Neutral);
    report
        .departures
        .iter()
        .for_each(|departure| document.add_finding(&describe_departure(departure), Tone::Aside));
    document.parts.extend(report.memory.iter().filter_map(latency_chart).map(Part::Chart));
    document.parts.extend([topology(host), settings(host)].map(Part::Block));
    document.parts.extend(report.memory.iter().flat_map(memory_blocks).map(Part::Block));
    document
}

/// States how one of the host's settings differs from its generation's profile.
pub fn describe_departure(departure: &Departure) -> String {
    let Departure { setting, found, expected, source } = departure;
    format!("{setting} is {found}, and this generation should have {expected} (source: {source}).")
}

fn topology(host: &Host) -> Block {
    let mut domain_counts = BTreeMap::<_, u32>::new();
    host.l3_domains
        .iter()
        .for_each(|domain| *domain_counts.entry((domain.bytes, domain.cpus.len())).or_default() += 1);
    let domains: Vec<_> = domain_counts
        .iter()
        .map(|((size, cpus), count)| format!("{count} × {} for {cpus} threads", bytes(*size as f64)))
        .collect();
    let (mut table, facts) = (Table::of_words(&["", ""]), host.facts());
    let rows =
        ["kernel", "sockets", "cores", "threads", "l2", "l3"].map(|name| (name, facts.get(name).cloned()));
    let more_rows = [
        ("l3 domains", Some(domains.join(", ")).filter(|_| !domains.is_empty())),
        ("NUMA nodes", Some(host.numa_nodes.len().to_string()).filter(|_| !host.numa_nodes.is_empty())),
        ("microarchitecture", host.microarchitecture.clone()),
    ];
    rows.into_iter()
        .chain(more_rows)
        .for_each(|(name, value)| table.push([name.into(), value.unwrap_or("unknown".into())]));
    Block::of_table("Topology", table)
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
    Block::of_table("Settings", table)
}

fn bar(share: f64) -> String {
    "█".repeat((LONGEST_BAR * share).ceil().clamp(0.0, LONGEST_BAR) as usize)
}

/// The tables of the memory benchmarks: load latency by size of data (the ladder), load latency between NUMA
/// nodes, the bandwidth of each benchmark kernel, and load latency against bandwidth.
pub fn memory_blocks(memory: &Memory) -> Vec<Block> {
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
                with_range(*memory.latency_ns.get(level)?, nanoseconds)
            ))
        })
        .collect();
    notes.extend(
        memory
            .cache_bytes
            .map(|size| format!("One thread really gets {} of cache.", with_range(size, bytes))),
    );

    let nodes: BTreeSet<_> = memory.numa_latency_ns.values().flat_map(BTreeMap::keys).collect();
    let mut numa =
        Table::new(&["CPU on"], &nodes.iter().map(|node| format!("memory on {node}")).collect::<Vec<_>>());
    for (from, row) in &memory.numa_latency_ns {
        let cells = nodes.iter().map(|to| row.get(to).map(|estimate| nanoseconds(estimate.value)));
        numa.push_named(&format!("node {from}"), cells);
    }

    let fastest = memory.bandwidth.values().fold(0.0, |most, estimate| estimate.value.max(most));
    let mut bandwidth = Table::new(&["kernel"], &["GB/s"]).and(&[""]);
    for (kernel, &estimate) in &memory.bandwidth {
        bandwidth.push([
            kernel.clone(),
            with_range(estimate, |rate| figure(rate / 1e9)),
            bar(estimate.value / fastest),
        ]);
    }
    [
        Block::new("Latency ladder", ladder, &notes),
        Block::new(
            "Latency by NUMA node",
            numa,
            &["This process may use no NUMA node."][..usize::from(nodes.is_empty())],
        ),
        Block::of_table(&format!("Bandwidth on {} threads", memory.threads), bandwidth),
    ]
    .into_iter()
    .chain(loaded_latency_block(memory))
    .collect()
}

fn loaded_latency_block(memory: &Memory) -> Option<Block> {
    let slowest_ns = memory.loaded_latency.iter().map(|point| point.latency_ns).reduce(f64::max)?;
    let mut table = Table::new(&[], &["GB/s", "a load"]).and(&[""]);
    for point in &memory.loaded_latency {
        let LoadedLatency { bytes_per_second, latency_ns } = *point;
        table.push([figure(bytes_per_second / 1e9), nanoseconds(latency_ns), bar(latency_ns / slowest_ns)]);
    }
    let note =
        "With `-o FILE`, `report --memory FILE` projects this generation's cost under load from this curve.";
    Some(Block::new("Latency against the bandwidth in use", table, &[note]))
}

fn latency_chart(memory: &Memory) -> Option<Chart> {
    let points = || memory.ladder.iter().map(|step| Point { x: step.bytes as f64, y: step.latency_ns.value });
    let sizes = Axis::logarithmic(points().map(|point| point.x))?.with_powers_of(4.0, bytes);
    let times = Axis::logarithmic(points().map(|point| point.y))?.with_powers_of(2.0, nanoseconds);
    let mut chart =
        Chart::new("The time for one load", sizes, "The horizontal axis is the size of the data.");
    let series = Series { line: points().collect(), dots: points().collect(), ..Series::default() };
    chart.add_panel("", 250, &times, vec![series]);
    Some(chart)
}

/// The blocks about the host in a recording's report: sensor readings, unexpected settings and any memory
/// benchmarks.
pub fn of_recording(report: &RecordingReport) -> Vec<Block> {
    const SPARKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    type Sensor = fn(&Conditions) -> Option<f64>;
    let sensors: [(&str, Sensor); 3] = [
        ("clock, MHz", |reading| reading.mhz),
        ("power, W", |reading| reading.watts),
        ("temperature, °C", |reading| reading.celsius),
    ];
    let mut table = Table::new(&[""], &["least", "mean", "most"]).and(&["over time"]);

    for (name, sensor) in sensors {
        let values: Vec<f64> =
            report.conditions.iter().filter_map(|reading| sensor(&reading.conditions)).collect();
        let Some(least) = values.iter().copied().reduce(f64::min) else { continue };
        let most = values.iter().copied().fold(least, f64::max);
        let spark = |chunk: &[f64]| SPARKS[(((mean(chunk) - least) / (most - least) * 7.0) as usize).min(7)];
        let sparkline = values.chunks(values.len().div_ceil(LONGEST_BAR as usize)).map(spark).collect();
        table.push([name.into(), figure(least), figure(mean(&values)), figure(most), sparkline]);
    }
    let departures: Vec<_> = report.departures.iter().map(describe_departure).collect();
    let has_content = !table.is_empty() || !departures.is_empty();
    let sensor_block =
        has_content.then(|| Block::new(&format!("The host {}", report.host.name), table, &departures));
    sensor_block.into_iter().chain(report.memory.iter().flat_map(memory_blocks)).collect()
}
