//! Lays out latency and throughput against load, on each generation (model of server) and on the recorded
//! host. A generation's predecessor is the one that it replaces.

use super::hosts::{marked_title, newest};
use crate::analysis::load::{HIGH_UTILISATION, LOW_UTILISATION, LoadPoint, MIDDLE_UTILISATION, RelativeLoad};
use crate::analysis::{GenerationCost, Group, Sensitivity, answers};
use crate::model::Estimate;
use crate::model::units::{count, nanoseconds};
use crate::render::document::{Axis, Block, Chart, Point, Series, Table};
use crate::render::words::{shorten, times, whole_percent, with_range};

const SHOWN_UTILISATIONS: [f64; 3] = [LOW_UTILISATION, MIDDLE_UTILISATION, HIGH_UTILISATION];
const QUEUE_NOTE: &str =
    "Each worker is taken to be a queue, at which requests arrive at random with their recorded times.";
const CHART_HEIGHT_PX: u32 = 300;

fn at(points: &[LoadPoint], utilisation: f64) -> Option<&LoadPoint> {
    points.iter().find(|point| point.utilisation == utilisation)
}

fn relative_at(host: &GenerationCost, utilisation: f64) -> Option<&RelativeLoad> {
    at(&host.load, utilisation)?.over_predecessor.as_ref()
}

/// Tabulates each generation's throughput, throughput per watt and p99, as ratios to its predecessor's.
pub fn overview(sensitivity: &Sensitivity, max_rows: usize) -> Block {
    let [low, high] =
        [LOW_UTILISATION, HIGH_UTILISATION].map(|share| format!("p99 at {}", whole_percent(share)));
    let mut table = Table::new(&["generation"], &["throughput", "per watt", &low, &high]);
    for host in newest(&sensitivity.generations, max_rows) {
        let Some((quiet, busy)) = relative_at(host, LOW_UTILISATION).zip(relative_at(host, HIGH_UTILISATION))
        else {
            continue;
        };
        let per_watt = busy.requests_per_watt.map(|ratio| format!("{:.2}×", ratio.value));
        table.push_named(
            &host.title,
            [Some(times(busy.requests_per_second)), per_watt, Some(times(quiet.p99)), Some(times(busy.p99))],
        );
    }
    Block::of_table("Projected under load, over each predecessor", table)
}

pub fn generations_block(sensitivity: &Sensitivity) -> Block {
    let head = ["load", "cost", "p50", "p99", "requests per s", "bandwidth"];
    let mut table = Table::new(&["generation"], &head).and(&["most within the limit"]);
    let hosts = newest(&sensitivity.generations, sensitivity.generations.len());
    for host in &hosts {
        for point in SHOWN_UTILISATIONS.iter().filter_map(|&utilisation| at(&host.load, utilisation)) {
            let capacity =
                host.capacity.as_ref().filter(|_| point.utilisation == HIGH_UTILISATION).map(|found| {
                    let per_watt =
                        found.requests_per_watt.map(|rate| format!(", {} a watt", count(rate.value)));
                    format!(
                        "{} a second{}",
                        with_range(found.requests_per_second, count),
                        per_watt.unwrap_or_default()
                    )
                });
            let cells = [
                Some(whole_percent(point.utilisation)),
                Some(times(point.cost_ratio)),
                Some(nanoseconds(point.p50_ns.value)),
                Some(with_range(point.p99_ns, nanoseconds)),
                point.requests_per_second.map(|rate| count(rate.value)),
                point.bandwidth_share.map(whole_percent),
                Some(capacity.unwrap_or_default()),
            ];
            table.push_named(&marked_title(host), cells);
        }
    }
    let limit_ns =
        hosts.iter().find_map(|host| Some(host.capacity.as_ref()?.p99_limit_ns)).unwrap_or_default();
    let notes = [
        format!(
            "The limit is a p99 of {}; --latency-limit sets it. Watts are the CPU's rated power.",
            nanoseconds(limit_ns)
        ),
        "Cost is over that on this host, and rises as the misses use more of the memory's bandwidth.".into(),
        QUEUE_NOTE.into(),
    ];
    Block::new("Projected latency against load", table, &notes)
}

pub fn recorded_host_block(group: &Group) -> Option<Block> {
    let mut table = Table::new(&["workers' utilisation"], &["p50", "p99"]);
    for point in SHOWN_UTILISATIONS.iter().filter_map(|&utilisation| at(&group.load, utilisation)) {
        table.push_named(
            &whole_percent(point.utilisation),
            [point.p50_ns, point.p99_ns].map(|ns| with_range(ns, nanoseconds)),
        );
    }
    (!table.is_empty())
        .then(|| Block::new("Projected latency on this host, at other loads", table, &[QUEUE_NOTE]))
}

/// Draws p99 against a host's throughput, for each group on the target generation and on its predecessor.
pub fn chart(groups: &[Group]) -> Option<Chart> {
    let mut all = Vec::new();
    for (group, found) in groups.iter().filter_map(|group| Some((group, group.sensitivity.as_ref()?))) {
        let named = |name: &str| answers(&found.generations).find(|host| host.name == name);
        let Some(target) = found.target.as_ref().and_then(|target| named(&target.name)) else { continue };
        let predecessor = target.over_predecessor.as_ref().and_then(|over| named(&over.name));
        let what_ifs = answers(&found.generations).filter(|host| host.is_what_if && host.name != target.name);
        for host in predecessor.into_iter().chain([target]).chain(what_ifs) {
            let place = |point: &LoadPoint| {
                point
                    .requests_per_second
                    .map(|Estimate { value, .. }| Point { x: value, y: point.p99_ns.value })
            };
            let shown = SHOWN_UTILISATIONS.iter().filter_map(|&utilisation| at(&host.load, utilisation));
            all.push(Series {
                name: format!("{} on {}", shorten(super::name(group, groups)), host.title),
                line: host.load.iter().filter_map(place).collect(),
                dots: shown.filter_map(place).collect(),
                ..Series::default()
            });
        }
    }
    let points = || all.iter().flat_map(|series| &series.line);
    let latency = Axis::logarithmic(points().flat_map(|point| [0.8 * point.y, 1.1 * point.y]))?
        .with_round_ticks(nanoseconds);
    let rate =
        Axis::linear(0.0, 1.05 * points().map(|point| point.x).fold(0.0, f64::max)).with_round_ticks(count);
    let caption = "The horizontal axis is a host's requests a second. The dots are at 30%, 60% and 85% utilisation. All of it is \
        projected, at equal clock and IPC.";
    let mut chart = Chart::new("p99 latency, against load", rate, caption);
    chart.add_panel("", CHART_HEIGHT_PX, &latency, all);
    Some(chart)
}
