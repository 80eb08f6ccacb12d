//! A comparison, in order: the verdict, the rules, the ratios, and what else differs.

use super::Table;
use super::flamegraph::Layout;
use super::html::Flame;
use super::page::{Page, Plot};
use super::view::{ABSENT, Block};
use crate::analysis::compare::{Basis, Candidate, Comparison, Key, Metric, Ruling, Side, Uncertain, Verdict};
use crate::analysis::{Filter, Profile, Scale};
use crate::cost::metrics::{CPU_TIME, THROUGHPUT, Unit};
use crate::model::units::{count, nanoseconds};
use crate::model::{Band, Estimate};
use std::collections::{BTreeMap, BTreeSet};

fn change(ratio: f64) -> String {
    let text = format!("{:+.1}%", 100.0 * (ratio - 1.0));
    if ratio >= 10.0 {
        format!("{}×", count(ratio.min(1e12)))
    } else {
        text.replace("-0.0%", "+0.0%").replace(".0%", "%")
    }
}

pub fn with_interval(found: Uncertain, spell: fn(f64) -> String) -> String {
    let ends = found.low.zip(found.high).map(|(low, high)| format!(" ({} to {})", spell(low), spell(high)));
    spell(found.value) + &ends.unwrap_or_default()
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
    let parts = ruling.ratio.map(|ratio| with_interval(ratio, change)).into_iter().chain(ruling.note.clone());
    parts.collect::<Vec<_>>().join("; ")
}

fn word(verdict: Option<Verdict>) -> &'static str {
    verdict.map_or("skipped", |verdict| ["PASS", "INCONCLUSIVE", "FAIL"][verdict as usize])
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
    let (mut rows, mut columns, mut cells) = (Vec::new(), Vec::new(), BTreeMap::new());
    for metric in metrics {
        let (row, column) = place(metric);
        rows.extend((!rows.contains(&row)).then(|| row.clone()));
        columns.extend((!columns.contains(&column)).then(|| column.clone()));
        cells.insert((row, column), with_interval(metric.ratio, change));
    }
    let mut table = Table::new(&[corner], &columns);
    for row in rows {
        let cells = columns
            .iter()
            .map(|column| cells.remove(&(row.clone(), column.clone())).unwrap_or(ABSENT.into()));
        table.push([row.clone()].into_iter().chain(cells));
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
        Block::new("Functions that changed most, in their own CPU time for a request", functions, &[""; 0]),
        Block::new("Host settings that differ", settings, &departures),
        Block::new("Read with care", Table::default(), &candidate.warnings),
    ];
    blocks.into_iter().filter(|block| block.table.is_some() || !block.notes.is_empty()).collect()
}

pub fn page(all: &Comparison) -> Page {
    let (mut page, several) =
        (Page { title: "cachelens compare".into(), ..Page::default() }, all.candidates.len() > 1);
    let overall = || all.metrics.iter().filter(|metric| metric.key.route.is_none());
    if several {
        let table = grid("metric", overall(), |metric| (title(&metric.key), metric.candidate.clone()));
        page.blocks.push(Block::new(&format!("Against {}", all.baseline), table, &[""; 0]));
    }
    for candidate in &all.candidates {
        let metrics: Vec<_> =
            all.metrics.iter().filter(|metric| metric.candidate == candidate.name).collect();
        page.findings.push(finding(all, candidate, &metrics));
        let own = rules(candidate)
            .into_iter()
            .chain((!several).then(|| ratios(candidate, &metrics)))
            .chain(by_route(&metrics));
        page.blocks.extend(own.chain(what_differs(candidate)).map(|mut block| {
            block.title.insert_str(
                0,
                &if several { super::printable(&format!("{}: ", candidate.name)) } else { String::new() },
            );
            block
        }));
        let row = |metric: &&Metric| {
            let Uncertain { value, low, high } = metric.ratio;
            (title(&metric.key), Estimate::new(value, low.unwrap_or(value), high.unwrap_or(value)))
        };
        let rows: Vec<_> = metrics.iter().filter(|metric| metric.key.route.is_none()).map(row).collect();
        page.plots.extend(Plot::ratios(&format!("{} over {}", candidate.name, all.baseline), &rows));
    }
    page
}

/// None where a side has no stacks.
pub fn flame(baseline: &Side, candidate: &Side) -> Option<Flame> {
    let [old, new] = [baseline, candidate]
        .map(|side| side.calm().into_iter().filter(|run| !run.samples.is_empty()).collect::<Vec<_>>());
    let filter = Filter::default();
    let (base, profile) = (Profile::new(&old, &filter).ok()?, Profile::new(&new, &filter).ok()?);
    let layout = Layout {
        inverted: false,
        baseline: Some((&base, Scale::new((&old, &base), (&new, &profile), &filter))),
    };
    Flame::new(&profile, &format!("{} against {}", candidate.name, baseline.name), &layout).ok()
}
