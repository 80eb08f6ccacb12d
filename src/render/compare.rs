//! A comparison, in order: the verdict, the rules, the ratios, and what else differs.

use super::document::{Axis, Block, Chart, Document, Flamegraphs, Part, Point, Table};
use super::flamegraph::{self, Layout};
use crate::analysis::compare::{
    Basis, Candidate, Comparison, Key, Metric, ProfileChange, Ruling, Uncertain, Verdict,
};
use crate::cost::metrics::{CPU_TIME, THROUGHPUT, Unit};
use crate::model::Band;
use crate::model::units::{count, figure, nanoseconds};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

fn change(ratio: f64) -> String {
    let text = format!("{:+.1}%", 100.0 * (ratio - 1.0));
    if ratio >= 10.0 {
        format!("{}×", count(ratio.min(1e12)))
    } else {
        text.replace("-0.0%", "+0.0%").replace(".0%", "%")
    }
}

pub fn with_interval(found: Uncertain, format: fn(f64) -> String) -> String {
    let ends = found.low.zip(found.high).map(|(low, high)| format!(" ({} to {})", format(low), format(high)));
    format(found.value) + &ends.unwrap_or_default()
}

fn title(key: &Key) -> String {
    let band = key.band.map(|band| format!(", {} band", band.name()));
    format!("{}{}{}", key.name, band.unwrap_or_default(), if key.outside { " (outside)" } else { "" })
}

/// What a rule asks.
pub fn demand(ruling: &Ruling) -> String {
    let limits = [("at least", ruling.min), ("at most", ruling.max)].into_iter();
    let limits: Vec<_> =
        limits.filter_map(|(words, limit)| Some(format!("{words} {}", change(limit?)))).collect();
    let route = ruling.key.route.as_ref().map(|route| format!(" on {route}")).unwrap_or_default();
    format!("{}{route}: {}", title(&ruling.key), limits.join(" and "))
}

/// What was found for a rule.
pub fn evidence(ruling: &Ruling) -> String {
    let parts = ruling
        .ratio
        .map(|ratio| with_interval(ratio, change))
        .into_iter()
        .chain(ruling.note.as_ref().map(ToString::to_string));
    parts.collect::<Vec<_>>().join("; ")
}

fn word(verdict: Option<Verdict>) -> &'static str {
    match verdict {
        Some(Verdict::Pass) => "PASS",
        Some(Verdict::Inconclusive) => "INCONCLUSIVE",
        Some(Verdict::Fail) => "FAIL",
        None => "skipped",
    }
}

fn amount(key: &Key, value: f64) -> String {
    if key.outside { count(value) } else { Unit::of(&key.name).format(value) }
}

fn finding(all: &Comparison, candidate: &Candidate, metrics: &[&Metric]) -> String {
    let subject = format!("{} against {}", candidate.name, all.baseline);
    let Some(policy) = &all.policy else {
        let overall = || metrics.iter().filter(|metric| metric.key.route.is_none());
        let first = overall()
            .find(|metric| metric.key.name == CPU_TIME)
            .or(overall().find(|metric| metric.key.name == THROUGHPUT))
            .or(metrics.first());
        let found =
            first.map(|metric| format!("{} {}", title(&metric.key), with_interval(metric.ratio, change)));
        return format!("{subject}: {}.", found.unwrap_or("no metric is on both sides".into()));
    };
    let deciding = candidate
        .rules
        .iter()
        .find(|ruling| ruling.verdict == candidate.verdict && candidate.verdict != Some(Verdict::Pass));
    let why = deciding.map(|ruling| format!(" The rule is {}. Found: {}.", demand(ruling), evidence(ruling)));
    let unsure = candidate
        .rules
        .iter()
        .any(|ruling| ruling.verdict.is_some() && ruling.ratio.is_some_and(|ratio| ratio.low.is_none()));
    let why = why.or(unsure.then(|| " It rests on outside figures with no interval.".into()));
    format!("{}: {subject}, by the policy \"{policy}\".{}", word(candidate.verdict), why.unwrap_or_default())
}

fn rules(candidate: &Candidate) -> Option<Block> {
    let mut table = Table::of_words(&["", "rule", "found"]);
    candidate
        .rules
        .iter()
        .for_each(|ruling| table.push([word(ruling.verdict).into(), demand(ruling), evidence(ruling)]));
    let sources: BTreeSet<_> = candidate
        .rules
        .iter()
        .filter_map(|ruling| Some(format!("{}: {}.", title(&ruling.key), ruling.source.as_ref()?)))
        .collect();
    (!table.is_empty()).then(|| Block::new("Rules", table, &Vec::from_iter(sources)))
}

fn ratios(candidate: &Candidate, metrics: &[&Metric]) -> Block {
    let mut table =
        Table::new(&["metric"], &["baseline", "candidate", "change (95% interval)"]).and(&["from"]);
    for metric in metrics.iter().filter(|metric| metric.key.route.is_none()) {
        let from = match metric.basis {
            Basis::Single => "no repeats".into(),
            Basis::WithinRun => "within one run".into(),
            basis => format!("{} {}", metric.units, basis.units()),
        };
        let key = &metric.key;
        table.push([
            title(key),
            amount(key, metric.baseline_value),
            amount(key, metric.candidate_value),
            with_interval(metric.ratio, change),
            from,
        ]);
    }
    let mut notes = Vec::from_iter(
        metrics.iter().any(|metric| metric.key.band.is_some()).then(|| Band::EXPLANATION.to_owned()),
    );
    let absent = Vec::from_iter(candidate.not_compared.iter().cloned()).join(", ");
    notes.extend(
        (!absent.is_empty()).then(|| format!("Absent or zero on one side, so not compared: {absent}.")),
    );
    Block::new("All routes", table, &notes)
}

/// A row for each `row` and a column for each `column`, in the order first seen.
fn grid<'m>(
    corner: &str,
    metrics: impl Iterator<Item = &'m Metric>,
    place: impl Fn(&Metric) -> (String, String),
) -> Table {
    let mut rows = Vec::new();
    let mut columns = Vec::new();
    let mut cells = BTreeMap::new();
    for metric in metrics {
        let (row, column) = place(metric);
        rows.extend((!rows.contains(&row)).then(|| row.clone()));
        columns.extend((!columns.contains(&column)).then(|| column.clone()));
        cells.insert((row, column), with_interval(metric.ratio, change));
    }
    let mut table = Table::new(&[corner], &columns);
    for row in rows {
        table.push_named(&row, columns.iter().map(|column| cells.remove(&(row.clone(), column.clone()))));
    }
    table
}

fn by_route(metrics: &[&Metric]) -> Option<Block> {
    let shown = |key: &Key| {
        key.outside
            || key.band.is_none()
                && [CPU_TIME, "l3-misses", "latency_p50", "latency_p99", "cold_ratio"]
                    .contains(&key.name.as_str())
    };
    let chosen = metrics.iter().copied().filter(|metric| metric.key.route.is_some() && shown(&metric.key));
    let table =
        grid("route", chosen, |metric| (metric.key.route.clone().unwrap_or_default(), title(&metric.key)));
    (!table.is_empty())
        .then(|| Block::new("By route", table, &["--json has every metric, by route and band."]))
}

fn what_differs(candidate: &Candidate) -> Vec<Block> {
    let mut functions =
        Table::new(&[], &["baseline", "candidate", "change (95% interval)"]).and(&["function"]);
    let signed = |ns: f64| format!("{}{}", if ns > 0.0 { "+" } else { "" }, nanoseconds(ns));
    for found in &candidate.functions {
        functions.push([
            nanoseconds(found.baseline_ns),
            nanoseconds(found.candidate_ns),
            with_interval(found.change_ns, signed),
            found.name.clone(),
        ]);
    }
    let mut settings = Table::of_words(&["setting", "baseline", "candidate"]);
    let list = |values: &BTreeSet<String>| {
        Some(Vec::from_iter(values.iter().cloned()).join(", "))
            .filter(|text| !text.is_empty())
            .unwrap_or("unknown".into())
    };
    candidate
        .settings
        .iter()
        .for_each(|found| settings.push([found.name.clone(), list(&found.baseline), list(&found.candidate)]));
    let departures: Vec<_> = candidate
        .departures
        .iter()
        .map(|found| format!("{}: {}", list(&found.hosts), super::host::departure(&found.departure)))
        .collect();
    let blocks = [
        Block::of_table("Functions that changed most, in their own CPU time for a request", functions),
        Block::new("Host settings that differ", settings, &departures),
        Block::of_notes("Read with care", &candidate.warnings),
    ];
    blocks.into_iter().filter(|block| !block.is_empty()).collect()
}

/// A row for each of the overall ratios, with its interval as a line.
fn chart(heading: &str, metrics: &[&Metric]) -> Option<Chart> {
    const TICKS: [f64; 12] = [0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0, 10.0];
    /// The share of the axis that a tick's label takes.
    const LABEL_SHARE: f64 = 0.075;
    const ROW_HEIGHT: f64 = 17.0;
    // The vertical axis rises, so the last metric is row 0.
    let rows: Vec<_> = metrics.iter().rev().filter(|metric| metric.key.route.is_none()).collect();
    let ends = |ratio: Uncertain| [ratio.low, ratio.high].map(|end| end.unwrap_or(ratio.value));
    // An interval that is wider than a factor of two on either side runs off the chart.
    let shown = rows
        .iter()
        .flat_map(|row| ends(row.ratio).map(|end| end.max(row.ratio.value / 2.0).min(2.0 * row.ratio.value)));
    let ratios = Axis::logarithmic(shown.chain([0.89, 1.11])).filter(|_| !rows.is_empty())?;
    let has_room = |tick: &f64| *tick == 1.0 || (ratios.share(*tick) - ratios.share(1.0)).abs() > LABEL_SHARE;
    let ticks: Vec<f64> = TICKS.into_iter().filter(has_room).collect();
    let ratios = ratios.with_ticks(ticks, |tick| format!("{}×", figure(tick)));
    let names = Axis::linear(-0.5, rows.len() as f64 - 0.5)
        .with_ticks((0..rows.len()).map(|row| row as f64), |row| title(&rows[row as usize].key));

    let mut chart = Chart::new(heading, ratios, names, ROW_HEIGHT * rows.len() as f64);
    chart.add_marker(1.0, "");
    for (row, metric) in rows.iter().enumerate() {
        let at = |x| Point { x, y: row as f64 };
        chart.add_line(ends(metric.ratio).map(at));
        chart.add_dots([at(metric.ratio.value)]);
    }
    Some(chart)
}

pub fn document(all: &Comparison) -> Document {
    let mut document = Document::new("cachelens compare");
    let mut blocks = Vec::new();
    let has_several = all.candidates.len() > 1;
    if has_several {
        let overall = all.metrics.iter().filter(|metric| metric.key.route.is_none());
        let table = grid("metric", overall, |metric| (title(&metric.key), metric.candidate.clone()));
        blocks.push(Block::of_table(&format!("Against {}", all.baseline), table));
    }
    for candidate in &all.candidates {
        let metrics: Vec<_> =
            all.metrics.iter().filter(|metric| metric.candidate == candidate.name).collect();
        document.add_finding(&finding(all, candidate, &metrics));
        document
            .parts
            .extend(chart(&format!("{} over {}", candidate.name, all.baseline), &metrics).map(Part::Chart));
        let own = [rules(candidate), (!has_several).then(|| ratios(candidate, &metrics)), by_route(&metrics)];
        let own = own.into_iter().flatten().chain(what_differs(candidate));
        blocks.extend(own.map(|block| if has_several { block.about(&candidate.name) } else { block }));
    }
    document.parts.extend(blocks.into_iter().map(Part::Block));
    document
}

/// The comparison as HTML, with a differential flamegraph of each of `changes`.
pub fn html(all: &Comparison, changes: &[ProfileChange]) -> Result<String> {
    let graph = |change: &ProfileChange| {
        let layout = Layout {
            inverted: false,
            baseline: Some(flamegraph::Baseline { profile: &change.baseline, scale: change.scale }),
        };
        flamegraph::embed(&change.candidate, &format!("{} against {}", change.name, all.baseline), &layout)
    };
    let mut document = document(all);
    document
        .appendix
        .extend(Flamegraphs::part("Flamegraphs", changes.iter().map(graph).collect::<Result<_>>()?));
    document.html()
}
