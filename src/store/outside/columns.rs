//! Decides which of a table's columns hold figures, and which metric each heading names.

use super::cells;
use super::numbers::WrittenNumber;
use super::sheet::Sheet;
use crate::cost::metrics::THROUGHPUT;
use crate::model::units::key;
use crate::model::{Amount, Dimension, OutsideFigure, Setting};
use anyhow::{Result, bail};
use std::collections::{BTreeMap, BTreeSet};

/// The columns that are labels, and not metrics, even where they hold numbers.
const LABELS: [&str; 7] = ["route", "band", "host", "generation", "config", "build", "unit"];
/// The columns that set how hard a run was driven. They are labels where they hold only whole numbers.
pub const LOAD_LABELS: [&str; 6] = ["load", "concurrency", "connections", "clients", "vus", "threads"];
/// The headings of a number of requests. Beside a duration it is a count, and without one it is taken for a
/// rate.
pub const REQUEST_COUNTS: [&str; 3] = ["requests", "total_requests", "requests_total"];
/// A number this large under `time` is a Unix time, and not a duration.
const EARLIEST_UNIX_TIME: f64 = 1e9;

/// The text that names a metric, such as `latency (p99, ms)`, in its parts.
#[derive(Clone, Debug)]
pub struct Heading {
    /// The words outside the brackets, in `lower_snake_case`.
    pub name: String,
    /// The words in the brackets that are not a known unit.
    qualifier: String,
    /// The unit as it was written, which may start with a multiplier.
    unit: String,
}

impl Heading {
    pub fn parse(text: &str) -> Heading {
        let (before, rest) = text.split_once(['(', '[', '（']).unwrap_or((text, ""));
        let (inside, after) = rest.rsplit_once([')', ']', '）']).unwrap_or((rest, ""));
        let parts = inside.split([',', '(', ')', '[', ']']).map(str::trim).filter(|part| !part.is_empty());
        let (units, others): (Vec<_>, Vec<_>) = parts.partition(|part| Amount::is_unit(part));
        let name = key(&format!("{before} {after}"));
        let (qualifier, unit) = (key(&others.join(" ")), units.join(" "));
        Heading { name, qualifier, unit }
    }

    /// The unit of the cells that give none. Without one in brackets, it may end the name, as in `p99_ms`.
    pub fn unit(&self) -> &str {
        let suffix = self.name.rsplit_once('_').map(|(_, last)| last);
        let suffix = suffix.filter(|&last| last != "min" && Dimension::of(last) == Some(Dimension::Time));
        [&self.unit, suffix.unwrap_or(""), &self.qualifier]
            .into_iter()
            .find(|unit| !unit.is_empty())
            .unwrap_or("")
    }

    /// The name that cachelens uses for the metric.
    fn canonical_name(&self) -> &str {
        match self.name.as_str() {
            "rps" | "req/s" | "requests/s" | "requests/sec" | "request_rate" => THROUGHPUT,
            name if REQUEST_COUNTS.contains(&name) => THROUGHPUT,
            "utilization" | "cpu%" | "cpu_%" => "utilisation",
            "power" => "watts",
            name => name,
        }
    }

    fn full_name(&self) -> String {
        key(&format!("{} {}", self.name, self.qualifier))
    }
}

/// Gives each heading its metric's name. Headings that would share a name although they differ, such as
/// `latency (p50)` and `latency (p99)` or `requests` and `rps`, keep their own words, so that two columns are
/// never pooled.
pub fn metric_names(headings: &[Heading]) -> Vec<String> {
    let mut rivals = BTreeMap::<&str, BTreeSet<_>>::new();
    for heading in headings {
        let is_canonical = heading.full_name() == heading.canonical_name();
        let is_count = REQUEST_COUNTS.contains(&heading.name.as_str());
        let rank = (!heading.qualifier.is_empty(), !is_canonical, is_count, heading.full_name());
        rivals.entry(heading.canonical_name()).or_default().insert(rank);
    }
    let name = |heading: &Heading| {
        let (rivals, full_name) = (&rivals[heading.canonical_name()], heading.full_name());
        let has_best_claim = rivals.first().is_some_and(|(.., best)| *best == full_name);
        // Brackets that hold one unknown word are taken for a unit, unless that would pool two columns.
        let may_drop_qualifier = heading.qualifier.is_empty() || rivals.len() == 1 && heading.unit.is_empty();
        if has_best_claim && may_drop_qualifier { heading.canonical_name().into() } else { full_name }
    };
    headings.iter().map(name).collect()
}

/// The roles of a table's columns, which are given by their indices.
pub struct Columns {
    /// Each column's heading in `lower_snake_case`.
    pub names: Vec<String>,
    pub figures: Vec<usize>,
    pub labels: Vec<usize>,
    /// The column that names each row's metric, in a long table: one with a single figure in each row.
    pub metric: Option<usize>,
}

impl Columns {
    /// The column named by `label` is never a metric.
    pub fn of(sheet: &Sheet, label: Option<&str>) -> Result<Columns> {
        let names: Vec<String> = sheet.header.iter().map(|cell| key(cell)).collect();
        let mut seen = BTreeSet::new();
        if let Some(twice) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            bail!("two columns are named `{twice}`; rename one");
        }
        let position = |name: &str| names.iter().position(|found| found == name);
        let (metric, value) = position("metric").zip(position("value")).unzip();
        let is_wide_figure = |index: usize| {
            let name = names[index].as_str();
            let mut numbers =
                sheet.rows.iter().filter_map(|row| WrittenNumber::split(&row.cells[index])).peekable();
            let is_unix_time =
                |number: WrittenNumber| number.whole().is_some_and(|n| n >= EARLIEST_UNIX_TIME);
            let is_label = numbers.peek().is_none()
                || Columns::is_always_label(name)
                || label.is_some_and(|label| key(label) == name)
                || LOAD_LABELS.contains(&name) && numbers.all(|number| number.whole().is_some())
                || name == "time" && numbers.all(is_unix_time);
            !is_label
        };
        let (figures, labels) = (0..names.len())
            .filter(|&index| !names[index].is_empty() && Some(index) != metric)
            .partition(|&index| value.map_or_else(|| is_wide_figure(index), |value| index == value));
        Ok(Columns { names, figures, labels, metric })
    }

    fn is_always_label(name: &str) -> bool {
        let lists = [
            &LABELS[..],
            &Setting::NAMES,
            &OutsideFigure::RUN_LABELS,
            &OutsideFigure::NOTE_LABELS,
            &OutsideFigure::TIME_LABELS,
        ];
        name != "time" && lists.iter().any(|list| list.contains(&name))
    }

    /// A remark on each column that is not compared, although it seems to hold figures.
    pub fn remarks(&self, sheet: &Sheet, label: Option<&str>) -> Vec<String> {
        let seems_a_number = |cell: &str| {
            let rest = cell.trim_start_matches(['<', '>', '~', '≈', '$', '€', '£', '+', '-', ' ']);
            rest.starts_with(|first: char| first.is_ascii_digit())
        };
        let remark = |(index, name): (usize, &String)| {
            let mut filled =
                sheet.rows.iter().map(|row| &row.cells[index]).filter(|cell| !cells::is_absent(cell));
            let example = filled.next().filter(|first| seems_a_number(first))?;
            let is_meant_as_label = Columns::is_always_label(name)
                || name == "time"
                || label.is_some_and(|label| key(label) == *name)
                || self.metric.is_some();
            if name.is_empty() {
                Some(format!("column {} has no heading, so it is left out", index + 1))
            } else {
                (self.labels.contains(&index)
                    && !is_meant_as_label
                    && WrittenNumber::split(example).is_none())
                .then(|| format!("`{name}` is not compared, because `{example}` is not a plain number"))
            }
        };
        self.names.iter().enumerate().filter_map(remark).collect()
    }
}
