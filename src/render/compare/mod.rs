//! Lays out the result of `cachelens compare`: the verdict, the policy's rules, each candidate's ratios to
//! the baseline, and the functions and host settings that differ.
//!
//! An outside figure is one that was read from a CSV file and not from a recording. A band is a range of the
//! host's CPU utilisation. A ruling is the result of checking one rule.

mod changes;
mod chart;

use super::document::{Block, Document, Part, Section, Table, Tone};
use super::flamegraph::{self, Layout};
use crate::analysis::compare::{
    Basis, Candidate, Comparison, HostDeparture, Key, Metric, OptionalInterval, ProfileChange, Ruling,
    Verdict,
};
use crate::cost::metrics::{CPU_TIME, THROUGHPUT, Unit};
use crate::model::units::{count, figure};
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

/// Says which side is the baseline, if the user did not choose it.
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

fn tone(verdict: Option<Verdict>) -> Tone {
    match verdict {
        Some(Verdict::Pass) => Tone::Good,
        Some(Verdict::Inconclusive) => Tone::Unsure,
        Some(Verdict::Fail) => Tone::Bad,
        None => Tone::Neutral,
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
        if let Some(metric) = overall().find(|metric| metric.key.name == CPU_TIME && !metric.key.outside) {
            let change = with_interval(metric.ratio, format_change);
            return format!("CPU time for a request changed by {change}, in {subject}.");
        }
        let named = |name| overall().find(|metric| metric.key.name == name);
        let headline = named(CPU_TIME).or(named(THROUGHPUT)).or(metrics.first());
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

fn settings_block(candidate: &Candidate) -> Block {
    let mut table = Table::of_words(&["setting", "baseline", "candidate"]);
    for setting in &candidate.settings {
        table.push([setting.name.clone(), comma_list(&setting.baseline), comma_list(&setting.candidate)]);
    }
    Block::new("Host settings that differ", table, &describe_departures(candidate))
}

/// The verdicts, each rule or metric against its limit, and what changed. The other figures come last.
pub fn document(comparison: &Comparison) -> Document {
    let mut document = Document::new("cachelens compare");
    let (mut blocks, mut figures) = (Vec::new(), Vec::new());
    let has_several = comparison.candidates.len() > 1;
    if has_several {
        let overall = comparison.metrics.iter().filter(|metric| metric.key.route.is_none());
        let table =
            pivot_table("metric", overall, |metric| (metric_title(&metric.key), metric.candidate.clone()));
        blocks.push(Part::Block(Block::of_table(&format!("Against {}", comparison.baseline), table)));
    }
    for candidate in &comparison.candidates {
        let metrics: Vec<_> =
            comparison.metrics.iter().filter(|metric| metric.candidate == candidate.name).collect();
        document.add_finding(&summary_sentence(comparison, candidate, &metrics), tone(candidate.verdict));
        if let Some(sentence) = changes::summary(candidate, &metrics) {
            document.add_finding(&sentence, Tone::Aside);
        }
        let title = format!("Ratios of {} to {}", candidate.name, comparison.baseline);
        document.parts.extend(chart::chart(&title, candidate, &metrics).map(Part::Chart));
        let part = |block: Block| {
            let titled = if has_several { block.with_title_prefix(&candidate.name) } else { block };
            (!titled.is_empty()).then_some(Part::Block(titled))
        };
        let cautions = [settings_block(candidate), Block::of_notes("Read with care", &candidate.warnings)];
        let reasons = rules_block(candidate).into_iter().chain(changes::blocks(candidate, &metrics));
        blocks.extend(reasons.chain(cautions).filter_map(part));
        let tables = [(!has_several).then(|| overall_block(candidate, &metrics)), by_route_block(&metrics)];
        figures.extend(tables.into_iter().flatten().filter_map(part));
    }
    document.parts.extend(blocks);
    document.details.extend((!figures.is_empty()).then(|| Section::new("Every metric", figures)));
    document
}

/// Draws the comparison as HTML, with a differential flamegraph for each of `changes`.
pub fn html(comparison: &Comparison, changes: &[ProfileChange]) -> Result<String> {
    let mut document = document(comparison);
    for change in changes {
        let baseline = flamegraph::Baseline { profile: &change.baseline, scale: change.scale };
        let graph =
            flamegraph::embed(&change.candidate, &Layout { inverted: false, baseline: Some(baseline) })?;
        let title = format!("The code of {}, against {}", change.name, comparison.baseline);
        document.sections.push(Section::new(&title, vec![Part::Flamegraph(graph)]));
    }
    document.html()
}
