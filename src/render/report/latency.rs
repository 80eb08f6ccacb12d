//! Lays out the parts of a report that say why requests are slow: latency percentiles, the split of latency
//! into running, waiting and blocked time, the slowest requests, the busiest workers and a heatmap.

use super::cpu::{bottleneck_label, clear_leader, describe_culprit};
use super::{title_with_file, waits};
use crate::analysis::{Bottleneck, Culprit, Group, RecordingReport, Report, RouteCost, Slow, Worker};
use crate::cost::metrics::{L3_MPKI, MEMORY_STALLS, PERCENTILES};
use crate::model::Blocker;
use crate::model::units::{count, figure, nanoseconds, percent};
use crate::render::document::{Block, Heatmap, HeatmapRow, Table};
use crate::render::words::{ABSENT, or_absent, shorten, whole_percent};

/// The most rows in the tables of slow requests and of workers, which would otherwise fill the report.
const MAX_ROWS: usize = 12;

/// States a route's mean latency and its main cause. `culprits` are the functions blamed for its CPU time.
pub fn diagnosis(route: &RouteCost, culprits: &[Culprit]) -> Option<String> {
    let [running, waiting, blocked] = route.split?.shares().map(whole_percent);
    let hottest_function = clear_leader(culprits)
        .map_or(String::new(), |culprit| format!(", most of all in {}", describe_culprit(culprit)));
    let why = match route.bottleneck? {
        Bottleneck::Computing => format!("computing ({running}){hottest_function}"),
        Bottleneck::MissingCache => format!("running and missing cache ({running}){hottest_function}"),
        Bottleneck::WaitingForCpu => format!("waiting for a CPU that other threads have ({waiting})"),
        Bottleneck::Queued => format!("queued behind other requests in its worker ({waiting})"),
        Bottleneck::Blocked => format!("blocked {} ({blocked})", blocked_on(route.main_blocker())),
    };
    Some(format!("{} takes {} and is {why}.", shorten(&route.route), nanoseconds(route.wall_ns.mean)))
}

/// The words that follow "blocked".
fn blocked_on(blocker: Option<Blocker>) -> &'static str {
    match blocker {
        Some(Blocker::Connecting) => "on connecting to the origin",
        Some(Blocker::Upstream) => "on the origin's answer",
        Some(Blocker::Client) => "on its client",
        Some(Blocker::Timer) => "on a timer",
        Some(Blocker::BlockingCall) => "in a call that holds its worker",
        Some(Blocker::Task) => "on another task, as for a lock or a channel",
        None => "on the origin, the client or a timer",
    }
}

pub fn blocks(group: &Group, report: &Report) -> Vec<Block> {
    let recordings = report.cost_recordings(group);
    let of_recording = |recording| {
        [
            waits::stalls_block(recording),
            waits::peers_block(recording),
            slowest_block(recording),
            workers_block(recording),
        ]
    };
    let of_group = [percentiles_block(group), time_split_block(group), waits::blockers_block(group)];
    of_group.into_iter().chain(recordings.flat_map(of_recording)).filter(Block::has_rows).collect()
}

fn percentiles_block(group: &Group) -> Block {
    let names = PERCENTILES.map(|percentile| percentile.name);
    let mut table = Table::new(&["route"], &[&names[..], &["mean in queue"]].concat());
    for route in &group.routes {
        let times = names.iter().map(|name| route.latency_ns(name)).chain([route.queue_ns]);
        table.push_named(&route.route, times.map(|ns| ns.map(nanoseconds)));
    }
    let queue = if group.routes.iter().any(|route| route.queue_ns.is_some()) {
        "A route with a time in queue includes it."
    } else {
        "Time in the socket's queue is not seen."
    };
    Block::new("Latency", table, &[format!("A percentile needs ten requests beyond it. {queue}")])
}

fn time_split_block(group: &Group) -> Block {
    let mut table = Table::new(&["route"], &["mean", "running", "waiting", "blocked"])
        .and(&["mostly", "hottest function"]);
    for (route, split) in group.routes.iter().filter_map(|route| Some((route, route.split?))) {
        let text_cells = [
            route.bottleneck.map(|bottleneck| bottleneck_label(bottleneck).into()),
            group.breakdown.culprits_of(&route.route).first().map(|culprit| shorten(&culprit.name)),
        ];
        let cells = [route.route.clone(), nanoseconds(route.wall_ns.mean)]
            .into_iter()
            .chain(split.shares().map(percent));
        table.push(cells.chain(text_cells.map(|word| word.unwrap_or(ABSENT.into()))));
    }
    let mut notes = vec!["A waiting request is ready, and its thread has no CPU or is serving others."];
    if group
        .routes
        .iter()
        .all(|route| route.ratios.get(&L3_MPKI).or(route.ratios.get(&MEMORY_STALLS)).is_none())
    {
        notes.push("Misses were not counted, so computing includes them.");
    }
    Block::new("Where the latency goes", table, &notes)
}

/// Tabulates single slow requests. `with_counters` adds a column for each counter of the first request.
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
            slow.split.map(|split| split.running_ns),
            slow.split.map(|split| split.waiting_ns),
            slow.split.map(|split| split.blocked_ns),
        ];
        let status = slow.status.map_or(ABSENT.into(), |status| status.to_string());
        let leading_cells = [
            slow.route.clone(),
            format!("{:.1} s", slow.start_ns as f64 / 1e9),
            slow.tid.to_string(),
            status,
            nanoseconds(slow.wall_ns as f64),
        ];
        let counts =
            counters.iter().map(|&name| or_absent(slow.counters.get(name).map(|&total| total as f64), count));
        table.push(
            leading_cells.into_iter().chain(parts.map(|part| or_absent(part, nanoseconds))).chain(counts),
        );
    }
    table
}

/// Tabulates each route's two slowest requests.
fn slowest_block(report: &RecordingReport) -> Block {
    let requests = &report.slowest;
    let shown = requests.iter().enumerate().filter(|(index, slow)| {
        requests[..*index].iter().filter(|other| other.route == slow.route).count() < 2
    });
    Block::of_table(
        &title_with_file("Slowest requests", report),
        slow_table(shown.map(|(_, slow)| slow).take(MAX_ROWS), true),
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

fn workers_block(report: &RecordingReport) -> Block {
    let table = worker_table(report.workers.iter().filter(|worker| worker.work.requests > 0).take(MAX_ROWS));
    Block::new(
        &title_with_file("Busiest workers", report),
        table,
        &["No CPU is the share of its runnable time for which other threads ran."],
    )
}

/// Makes the heatmap of latency over time, with the slowest row first. The probes are attached for a
/// different length of time in each column, so each is shaded, on a log scale, against its own largest count.
pub fn heatmap(report: &RecordingReport) -> Option<Heatmap> {
    let histogram = report.heatmap.as_ref().filter(|histogram| histogram.requests.len() > 1)?;
    let shade = |counts: &Vec<u64>, row: usize| {
        let peak = counts.iter().copied().max().unwrap_or(0).max(1);
        (100.0 * ((counts[row] as f64).ln_1p() / (peak as f64).ln_1p())).ceil() / 100.0
    };
    let row = |(row, &ns): (usize, &u64)| HeatmapRow {
        label: nanoseconds(ns as f64),
        shades: histogram.requests.iter().map(|column| Some(shade(column.as_ref()?, row))).collect(),
    };
    let rows = histogram.wall_ns.iter().enumerate().rev().map(row).collect();
    Some(Heatmap::new(&title_with_file("Latency over time", report), nanoseconds(report.duration_ns), rows))
}
