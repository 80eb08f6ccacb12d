//! Lays out the result of `cachelens compare`: the verdict, the policy's rules, each candidate's ratios to
//! the baseline, and the functions and host settings that differ.
//!
//! An outside figure is one that was read from a CSV file and not from a recording. A band is a range of the
//! host's CPU utilisation.

use super::document::{Axis, Block, Chart, Document, Flamegraphs, Part, Point, Table};
use super::flamegraph::{self, Layout};
use crate::analysis::compare::{
    Basis, Candidate, Comparison, HostDeparture, Key, Metric, OptionalInterval, ProfileChange, Ruling,
    Verdict,
};
use crate::cost::metrics::{CPU_TIME, THROUGHPUT, Unit};
use crate::model::units::{count, figure, nanoseconds};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

/// Formats a ratio as a signed percentage, such as `+2.5%`, or as a factor from ten times upwards.
fn format_change(ratio: f64) -> String {
    let text = format!("{:+.1}%", 100.0 * (ratio - 1.0));
    if ratio == Metric::FROM_ZERO {
        "up from zero".into()
    } else if ratio >= 10.0 {
        format!("{}×", count(ratio.min(1e12)))
    } else {
        text.replace("-0.0%", "+0.0%").replace(".0%", "%")
    }
}

/// Formats a value, followed by its 95% interval if it has one.
pub fn with_interval(estimate: OptionalInterval, format: impl Fn(f64) -> String) -> String {
    // A fall to zero, or a sure rise from it, has no width to show.
    let has_width = |&(low, high): &(f64, f64)| low != Metric::FROM_ZERO && (low, high) != (0.0, 0.0);
    let ends = estimate.low.zip(estimate.high).filter(has_width);
    let ends = ends.map(|(low, high)| format!(" ({} to {})", format(low), format(high)));
    format(estimate.value) + &ends.unwrap_or_default()
}

fn metric_title(key: &Key) -> String {
    let band = key.band.as_ref().map(|band| format!("{} band", band.name));
    let parts: Vec<_> = [key.name.clone()].into_iter().chain(band).chain(key.condition.clone()).collect();
    parts.join(", ") + if key.outside { " (outside)" } else { "" }
}

/// A ruling's metric, with its route.
fn rule_subject(ruling: &Ruling) -> String {
    let route = ruling.key.route.as_ref().map(|route| format!(" on {route}"));
    metric_title(&ruling.key) + &route.unwrap_or_default()
}

/// Formats a value in the unit of a ruling's absolute limits.
fn format_amount(ruling: &Ruling, value: f64) -> String {
    match ruling.unit.as_deref().unwrap_or_default() {
        unit @ ("" | "%") => format!("{}{unit}", figure(value)),
        unit => format!("{} {unit}", figure(value)),
    }
}

/// States a policy's rule, as in `cpu_ns on /api: at most +15%`.
pub fn describe_rule(ruling: &Ruling) -> String {
    let format = |ratio: Option<f64>, amount: Option<f64>| {
        ratio.map(format_change).or(amount.map(|amount| format_amount(ruling, amount)))
    };
    let limits =
        [("at least", format(ruling.min, ruling.at_least)), ("at most", format(ruling.max, ruling.at_most))];
    let limits = limits.into_iter().filter_map(|(words, limit)| Some(format!("{words} {}", limit?)));
    let demand = limits.reduce(|least, most| format!("{least} and {most}"));
    format!("{}: {}", rule_subject(ruling), demand.unwrap_or("complete on both sides".into()))
}

/// States what was measured for a rule, and any note on it.
pub fn describe_result(ruling: &Ruling) -> String {
    let parts = [
        ruling.ratio.map(|ratio| with_interval(ratio, format_change)),
        ruling.value.map(|value| with_interval(value, |value| format_amount(ruling, value))),
        ruling.note.as_ref().map(ToString::to_string),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

/// States each setting in which some hosts depart from their generation's profile.
pub fn describe_departures(candidate: &Candidate) -> Vec<String> {
    let describe = |entry: &HostDeparture| {
        format!("{}: {}", comma_list(&entry.hosts), super::host::describe_departure(&entry.departure))
    };
    candidate.departures.iter().map(describe).collect()
}

/// The sentence that a verdict needs if nobody chose the baseline.
pub fn describe_default_baseline(comparison: &Comparison) -> Option<String> {
    comparison.baseline_is_default.then(|| {
        format!("The baseline is {} because it came first; --against chooses it.", comparison.baseline)
    })
}

fn comma_list(values: &BTreeSet<String>) -> String {
    values.iter().cloned().reduce(|all, next| format!("{all}, {next}")).unwrap_or("unknown".into())
}

fn verdict_label(verdict: Option<Verdict>) -> &'static str {
    match verdict {
        Some(Verdict::Pass) => "PASS",
        Some(Verdict::Inconclusive) => "INCONCLUSIVE",
        Some(Verdict::Fail) => "FAIL",
        None => "skipped",
    }
}

fn format_value(key: &Key, value: f64) -> String {
    if key.outside { count(value) } else { Unit::of(&key.name).format(value) }
}

/// The opening line for a candidate: the verdict and the rule that decided it or, with no policy, the change
/// in the main metric.
fn summary_sentence(comparison: &Comparison, candidate: &Candidate, metrics: &[&Metric]) -> String {
    let subject = format!("{} against {}", candidate.name, comparison.baseline);
    let Some(policy) = &comparison.policy else {
        let overall = || metrics.iter().filter(|metric| metric.key.route.is_none());
        let headline = overall()
            .find(|metric| metric.key.name == CPU_TIME)
            .or(overall().find(|metric| metric.key.name == THROUGHPUT))
            .or(metrics.first());
        let change_text = headline.map(|metric| {
            format!("{} {}", metric_title(&metric.key), with_interval(metric.ratio, format_change))
        });
        return format!("{subject}: {}.", change_text.unwrap_or("no metric is on both sides".into()));
    };
    let deciding_rule = candidate
        .rules
        .iter()
        .find(|ruling| ruling.verdict == candidate.verdict && candidate.verdict != Some(Verdict::Pass));
    let why = deciding_rule
        .map(|ruling| format!("The rule is {}. Found: {}.", describe_rule(ruling), describe_result(ruling)));
    let lacks_interval = candidate
        .rules
        .iter()
        .any(|ruling| ruling.verdict.is_some() && ruling.ratio.is_some_and(|ratio| ratio.low.is_none()));
    let why = why.or(lacks_interval.then(|| "It rests on outside figures with no interval.".into()));
    let skipped: BTreeSet<_> =
        candidate.rules.iter().filter(|ruling| ruling.verdict.is_none()).map(rule_subject).collect();
    let skipped =
        (!skipped.is_empty()).then(|| format!("Not checked: {}.", Vec::from_iter(skipped).join("; ")));
    let verdict = format!("{}: {subject}, by the policy \"{policy}\".", verdict_label(candidate.verdict));
    let sentences = [Some(verdict), why, skipped, describe_default_baseline(comparison)];
    sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn rules_block(candidate: &Candidate) -> Option<Block> {
    let mut table = Table::of_words(&["", "rule", "found"]);
    candidate.rules.iter().for_each(|ruling| {
        table.push([verdict_label(ruling.verdict).into(), describe_rule(ruling), describe_result(ruling)])
    });
    let sources: BTreeSet<_> = candidate
        .rules
        .iter()
        .filter_map(|ruling| Some(format!("{}: {}.", metric_title(&ruling.key), ruling.source.as_ref()?)))
        .collect();
    (!table.is_empty()).then(|| Block::new("Rules", table, &Vec::from_iter(sources)))
}

/// The table of each metric over all routes together.
fn overall_block(candidate: &Candidate, metrics: &[&Metric]) -> Block {
    let mut table =
        Table::new(&["metric"], &["baseline", "candidate", "change (95% interval)"]).and(&["from"]);
    for metric in metrics.iter().filter(|metric| metric.key.route.is_none()) {
        let sample_size = match metric.basis {
            Basis::Single => "no repeats".into(),
            Basis::WithinRun => "within one run".into(),
            basis => format!("{} {}", metric.units, basis.units()),
        };
        let key = &metric.key;
        table.push([
            metric_title(key),
            format_value(key, metric.baseline_value),
            format_value(key, metric.candidate_value),
            with_interval(metric.ratio, format_change),
            sample_size,
        ]);
    }
    let bands: BTreeSet<_> = metrics.iter().filter_map(|metric| metric.key.band.as_ref()).collect();
    let ranges = bands.into_iter().filter(|band| !band.percent().is_empty());
    let ranges =
        ranges.map(|band| format!("{} is {} to {}%", band.name, band.percent().start, band.percent().end));
    let ranges = ranges.reduce(|all, next| format!("{all}, {next}"));
    let mut notes = Vec::from_iter(
        ranges.map(|ranges| format!("A band is a range of the host's CPU utilisation: {ranges}.")),
    );
    if !candidate.not_compared.is_empty() {
        notes.push(format!("Absent on one side, so not compared: {}.", comma_list(&candidate.not_compared)));
    }
    Block::new("All routes", table, &notes)
}

/// Tabulates each metric's change in the row and column that `row_and_column` names for it. Rows and columns
/// are in the order first seen.
fn pivot_table<'m>(
    row_heading: &str,
    metrics: impl Iterator<Item = &'m Metric>,
    row_and_column: impl Fn(&Metric) -> (String, String),
) -> Table {
    let mut rows = Vec::new();
    let mut columns = Vec::new();
    let mut cells = BTreeMap::new();
    for metric in metrics {
        let (row, column) = row_and_column(metric);
        rows.extend((!rows.contains(&row)).then(|| row.clone()));
        columns.extend((!columns.contains(&column)).then(|| column.clone()));
        cells.insert((row, column), with_interval(metric.ratio, format_change));
    }
    let mut table = Table::new(&[row_heading], &columns);
    for row in rows {
        table.push_named(&row, columns.iter().map(|column| cells.remove(&(row.clone(), column.clone()))));
    }
    table
}

fn by_route_block(metrics: &[&Metric]) -> Option<Block> {
    let is_shown = |key: &Key| {
        key.outside
            || key.band.is_none()
                && [CPU_TIME, "l3-misses", "latency_p50", "latency_p99", "cold_ratio"]
                    .contains(&key.name.as_str())
    };
    let chosen = metrics.iter().copied().filter(|metric| metric.key.route.is_some() && is_shown(&metric.key));
    let table = pivot_table("route", chosen, |metric| {
        (metric.key.route.clone().unwrap_or_default(), metric_title(&metric.key))
    });
    (!table.is_empty())
        .then(|| Block::new("By route", table, &["--json has every metric, by route and band."]))
}

/// The blocks that may explain a change: the functions and host settings that differ, and any warnings.
fn difference_blocks(candidate: &Candidate) -> Vec<Block> {
    let mut functions =
        Table::new(&[], &["baseline", "candidate", "change (95% interval)"]).and(&["function"]);
    let signed = |ns: f64| format!("{}{}", if ns > 0.0 { "+" } else { "" }, nanoseconds(ns));
    for function in &candidate.functions {
        functions.push([
            nanoseconds(function.baseline_ns),
            nanoseconds(function.candidate_ns),
            with_interval(function.change_ns, signed),
            function.name.clone(),
        ]);
    }
    let mut settings = Table::of_words(&["setting", "baseline", "candidate"]);
    candidate.settings.iter().for_each(|diff| {
        settings.push([diff.name.clone(), comma_list(&diff.baseline), comma_list(&diff.candidate)])
    });
    let blocks = [
        Block::of_table("Functions that changed most, in their own CPU time for a request", functions),
        Block::new("Host settings that differ", settings, &describe_departures(candidate)),
        Block::of_notes("Read with care", &candidate.warnings),
    ];
    blocks.into_iter().filter(|block| !block.is_empty()).collect()
}

/// Draws a forest plot of the ratios over all routes: a row for each metric, with its interval as a line.
fn chart(heading: &str, metrics: &[&Metric]) -> Option<Chart> {
    const TICKS: [f64; 12] = [0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0, 10.0];
    /// The share of the axis that a tick's label takes. A tick that is nearer than this to 1× is left out.
    const LABEL_SHARE: f64 = 0.075;
    /// The height of a row in SVG units, which fits one line of the labels' 11-unit text.
    const ROW_HEIGHT: f64 = 17.0;
    // A fall to zero, or a rise from it, has no place on a logarithmic axis.
    let is_drawable = |metric: &Metric| metric.baseline_value > 0.0 && metric.candidate_value > 0.0;
    // The vertical axis rises, so the last metric is row 0.
    let rows: Vec<_> =
        metrics.iter().rev().filter(|metric| metric.key.route.is_none() && is_drawable(metric)).collect();
    let interval_ends =
        |ratio: OptionalInterval| [ratio.low, ratio.high].map(|end| end.unwrap_or(ratio.value));
    // An interval that is wider than a factor of two on either side runs off the chart.
    let visible_ends = rows.iter().flat_map(|row| {
        interval_ends(row.ratio).map(|end| end.max(row.ratio.value / 2.0).min(2.0 * row.ratio.value))
    });
    let ratio_axis = Axis::logarithmic(visible_ends.chain([0.89, 1.11])).filter(|_| !rows.is_empty())?;
    let has_room = |tick: &f64| {
        *tick == 1.0
            || (ratio_axis.fraction_along(*tick) - ratio_axis.fraction_along(1.0)).abs() > LABEL_SHARE
    };
    let ticks: Vec<f64> = TICKS.into_iter().filter(has_room).collect();
    let ratio_axis = ratio_axis.with_ticks(ticks, |tick| format!("{}×", figure(tick)));
    let metric_axis = Axis::linear(-0.5, rows.len() as f64 - 0.5)
        .with_ticks((0..rows.len()).map(|row| row as f64), |row| metric_title(&rows[row as usize].key));

    let mut chart = Chart::new(heading, ratio_axis, metric_axis, ROW_HEIGHT * rows.len() as f64);
    chart.add_marker(1.0, "");
    for (row, metric) in rows.iter().enumerate() {
        let at = |x| Point { x, y: row as f64 };
        chart.add_line(interval_ends(metric.ratio).map(at));
        chart.add_dots([at(metric.ratio.value)]);
    }
    Some(chart)
}

pub fn document(comparison: &Comparison) -> Document {
    let mut document = Document::new("cachelens compare");
    let mut blocks = Vec::new();
    let has_several = comparison.candidates.len() > 1;
    if has_several {
        let overall = comparison.metrics.iter().filter(|metric| metric.key.route.is_none());
        let table =
            pivot_table("metric", overall, |metric| (metric_title(&metric.key), metric.candidate.clone()));
        blocks.push(Block::of_table(&format!("Against {}", comparison.baseline), table));
    }
    for candidate in &comparison.candidates {
        let metrics: Vec<_> =
            comparison.metrics.iter().filter(|metric| metric.candidate == candidate.name).collect();
        document.add_finding(&summary_sentence(comparison, candidate, &metrics));
        document.parts.extend(
            chart(&format!("{} over {}", candidate.name, comparison.baseline), &metrics).map(Part::Chart),
        );
        let candidate_blocks = [
            rules_block(candidate),
            (!has_several).then(|| overall_block(candidate, &metrics)),
            by_route_block(&metrics),
        ];
        let candidate_blocks = candidate_blocks.into_iter().flatten().chain(difference_blocks(candidate));
        blocks.extend(
            candidate_blocks
                .map(|block| if has_several { block.with_title_prefix(&candidate.name) } else { block }),
        );
    }
    document.parts.extend(blocks.into_iter().map(Part::Block));
    document
}

/// Draws the comparison as HTML, with a differential flamegraph for each of `changes`.
pub fn html(comparison: &Comparison, changes: &[ProfileChange]) -> Result<String> {
    let graph = |change: &ProfileChange| {
        let layout = Layout {
            inverted: false,
            baseline: Some(flamegraph::Baseline { profile: &change.baseline, scale: change.scale }),
        };
        flamegraph::embed(
            &change.candidate,
            &format!("{} against {}", change.name, comparison.baseline),
            &layout,
        )
    };
    let mut document = document(comparison);
    document
        .appendix
        .extend(Flamegraphs::part("Flamegraphs", changes.iter().map(graph).collect::<Result<_>>()?));
    document.html()
}
