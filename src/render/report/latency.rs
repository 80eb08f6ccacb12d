//! The parts of a report that say why requests are slow.

use crate::analysis::{Bottleneck, Group, RecordingReport, Report, RouteCost, Slow, Worker};
use crate::cost::metrics::{L3_MPKI, MEMORY_STALLS, PERCENTILES};
use crate::model::units::{count, figure, nanoseconds, percent};
use crate::render::document::{Block, Heatmap, HeatmapRow, Table};
use crate::render::words::{ABSENT, file_name, or_absent, shorten};

const MOST_ROWS: usize = 12;

pub fn cause(bottleneck: Bottleneck) -> &'static str {
    match bottleneck {
        Bottleneck::Computing => "computing",
        Bottleneck::MissingCache => "missing cache",
        Bottleneck::WaitingForCpu => "waiting for a CPU",
        Bottleneck::Queued => "queued in worker",
        Bottleneck::Blocked => "blocked",
    }
}

/// Why one route takes as long as it does.
pub fn diagnosis(route: &RouteCost) -> Option<String> {
    let [running, waiting, blocked] = route.split?.shares().map(|share| format!("{:.0}%", 100.0 * share));
    let place = route
        .functions
        .first()
        .map_or(String::new(), |hot| format!(", most of all in {}", shorten(&hot.name)));
    let why = match route.bottleneck? {
        Bottleneck::Computing => format!("computing ({running}){place}"),
        Bottleneck::MissingCache => format!("running and missing cache ({running}){place}"),
        Bottleneck::WaitingForCpu => format!("waiting for a CPU that other threads have ({waiting})"),
        Bottleneck::Queued => format!("queued behind other requests in its worker ({waiting})"),
        Bottleneck::Blocked => format!("blocked on the origin, the client or a timer ({blocked})"),
    };
    Some(format!("{} takes {} and is {why}.", route.route, nanoseconds(route.wall_ns.mean)))
}

pub fn blocks(group: &Group, report: &Report) -> Vec<Block> {
    let own = report.behind_costs(group);
    let all =
        [latency(group), split(group)].into_iter().chain(own.flat_map(|one| [slowest(one), workers(one)]));
    all.filter(Block::has_rows).collect()
}

fn latency(group: &Group) -> Block {
    let names = PERCENTILES.map(|percentile| percentile.name);
    let mut table = Table::new(&["route"], &names);
    for route in &group.routes {
        table.push_named(&route.route, names.map(|name| route.wall_percentiles[name].map(nanoseconds)));
    }
    Block::new(
        "Latency",
        table,
        &["A percentile needs ten requests beyond it. Time in the socket's queue is not seen."],
    )
}

fn split(group: &Group) -> Block {
    let mut table = Table::new(&["route"], &["mean", "running", "waiting", "blocked"])
        .and(&["mostly", "hottest function"]);
    for (route, split) in group.routes.iter().filter_map(|route| Some((route, route.split?))) {
        let words = [
            route.bottleneck.map(|found| cause(found).into()),
            route.functions.first().map(|hot| shorten(&hot.name)),
        ];
        let cells = [route.route.clone(), nanoseconds(route.wall_ns.mean)]
            .into_iter()
            .chain(split.shares().map(percent));
        table.push(cells.chain(words.map(|word| word.unwrap_or(ABSENT.into()))));
    }
    let mut notes = vec!["A waiting request is ready, and its thread has no CPU or is serving others."];
    if group
        .routes
        .iter()
        .all(|route| route.ratios.get(&L3_MPKI).or(route.ratios.get(&MEMORY_STALLS)).is_none())
    {
        notes.push("Misses were not counted, so computing includes them.");
    }
    Block::new("Where the time goes", table, &notes)
}

pub fn slow_table<'s>(requests: impl Iterator<Item = &'s Slow> + Clone, with_counters: bool) -> Table {
    let first = requests.clone().next().filter(|_| with_counters);
    let counters: Vec<&str> =
        first.iter().flat_map(|slow| slow.counters.keys()).map(String::as_str).collect();
    let mut table = Table::new(
        &["route"],
        &[&["at", "thread", "status", "took", "running", "waiting", "blocked"], &counters[..]].concat(),
    );
    for slow in requests {
        let parts = [
            slow.split.map(|s| s.running_ns),
            slow.split.map(|s| s.waiting_ns),
            slow.split.map(|s| s.blocked_ns),
        ];
        let status = slow.status.map_or(ABSENT.into(), |status| status.to_string());
        let head = [
            slow.route.clone(),
            format!("{:.1} s", slow.start_ns as f64 / 1e9),
            slow.tid.to_string(),
            status,
            nanoseconds(slow.wall_ns as f64),
        ];
        let counts =
            counters.iter().map(|&name| or_absent(slow.counters.get(name).map(|&all| all as f64), count));
        table.push(head.into_iter().chain(parts.map(|part| or_absent(part, nanoseconds))).chain(counts));
    }
    table
}

fn titled(title: &str, report: &RecordingReport) -> String {
    format!("{title} in {}", file_name(&report.file))
}

/// Each route's two slowest.
fn slowest(report: &RecordingReport) -> Block {
    let all = &report.slowest;
    let shown = all
        .iter()
        .enumerate()
        .filter(|(index, slow)| all[..*index].iter().filter(|other| other.route == slow.route).count() < 2);
    Block::of_table(
        &titled("Slowest requests", report),
        slow_table(shown.map(|(_, slow)| slow).take(MOST_ROWS), true),
    )
}

pub fn worker_table<'w>(workers: impl Iterator<Item = &'w Worker>) -> Table {
    let mut table =
        Table::new(&["worker"], &["pid", "thread", "L3", "CPUs", "measured", "CPU each", "no CPU"]);
    for Worker { pid, tid, name, domains, work } in workers {
        let domains = match Vec::from_iter(domains)[..] {
            [] => ABSENT.into(),
            [only] => only.to_string(),
            ref many => format!("{} of them", many.len()),
        };
        table.push([
            name.clone().unwrap_or(ABSENT.into()),
            pid.to_string(),
            tid.to_string(),
            domains,
            or_absent(work.cpus, figure),
            work.requests.to_string(),
            or_absent(work.cpu_ns, nanoseconds),
            or_absent(work.runnable_share, percent),
        ]);
    }
    table
}

fn workers(report: &RecordingReport) -> Block {
    let table = worker_table(report.workers.iter().filter(|worker| worker.work.requests > 0).take(MOST_ROWS));
    Block::new(
        &titled("Busiest workers", report),
        table,
        &["No CPU is the share of its runnable time for which other threads ran."],
    )
}

/// Draws the slowest row first. Bursts measure unequal times, so each column is shaded against its own largest count.
pub fn heatmap(report: &RecordingReport) -> Option<Heatmap> {
    let counted = report.heatmap.as_ref().filter(|counted| counted.requests.len() > 1)?;
    let shade = |counts: &Vec<u64>, row: usize| {
        let most = counts.iter().copied().max().unwrap_or(0).max(1);
        (100.0 * ((counts[row] as f64).ln_1p() / (most as f64).ln_1p())).ceil() / 100.0
    };
    let row = |(row, &ns): (usize, &u64)| HeatmapRow {
        label: nanoseconds(ns as f64),
        shades: counted.requests.iter().map(|column| Some(shade(column.as_ref()?, row))).collect(),
    };
    let rows = counted.wall_ns.iter().enumerate().rev().map(row).collect();
    Some(Heatmap::new(&titled("Latency over time", report), nanoseconds(report.duration_ns), rows))
}
