//! Reads figures out of a spreadsheet. A table may be wide, with a column for each metric, or long, with the
//! columns `metric` and `value`. Other columns label the figures.

use super::Contents;
use super::cells;
use super::columns::{Columns, Heading, LOAD_LABELS, REQUEST_COUNTS, metric_names};
use super::numbers::{WrittenNumber, decimal_mark};
use super::sheet::{Row, Sheet};
use crate::cost::metrics::THROUGHPUT;
use crate::model::{Amount, Band, OutsideFigure};
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};

/// The limit bounds memory, and is far above what a table with one row for each run needs.
const MAX_FIGURES: usize = 200_000;
/// The headings of a run's length, once any unit such as the `_s` of `duration_s` is taken off.
const DURATIONS: [&str; 6] = ["duration", "seconds", "elapsed", "runtime", "run_time", "test_duration"];

/// A figure, with the heading that it was under.
struct Entry {
    heading: Heading,
    figure: OutsideFigure,
}

pub fn parse(text: &str, file: &str, label: Option<&str>) -> Result<Contents> {
    let mut sheet = Sheet::parse(text)?;
    let columns = Columns::of(&sheet, label)?;
    ensure!(
        sheet.rows.len() * columns.figures.len() <= MAX_FIGURES,
        "it has over {MAX_FIGURES} figures; keep those to compare"
    );
    let mut remarks = Vec::from_iter(drop_summary_rows(&mut sheet.rows, &columns));
    remarks.extend(columns.remarks(&sheet, label));
    let mut entries = entries(&sheet, &columns, file)?;
    ensure!(
        entries.iter().any(|entry| entry.figure.amount.is_some()),
        "it holds no figures; give each metric a column, or use the columns `metric` and `value`"
    );
    remarks.extend(turn_counts_into_rates(&mut entries));
    if columns.labels.iter().any(|&index| ["time", "timestamp"].contains(&columns.names[index].as_str())) {
        remarks.push(
            "each row counts as a run, so if they are moments of one run, the intervals are too narrow"
                .into(),
        );
    }
    Ok(Contents { figures: entries.into_iter().map(|entry| entry.figure).collect(), remarks })
}

fn words(cell: &str) -> impl Iterator<Item = String> {
    cell.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

/// Removes the rows that are computed from others, such as `Total` or `Average (old)`, since they would count
/// as runs. A table that has no other rows is left whole. Returns a remark that names the lines.
fn drop_summary_rows(rows: &mut Vec<Row>, columns: &Columns) -> Option<String> {
    // In these columns a word such as `mean` or `total` says what was measured.
    let subjects = [
        &["route", "band", "stat", "statistic", "percentile"][..],
        &LOAD_LABELS,
        &OutsideFigure::NOTE_LABELS,
    ];
    let mut lines = BTreeSet::new();
    for &column in &columns.labels {
        if subjects.concat().contains(&columns.names[column].as_str()) {
            continue;
        }
        let values: BTreeSet<Vec<String>> =
            rows.iter().map(|row| words(&row.cells[column]).collect()).collect();
        // Any other words in a summary's cell must be another row's label, as in `Average (old)`.
        let lines_with = |is_summary: fn(&str) -> bool| {
            let is_summary_row = |row: &&Row| {
                let (found, rest): (Vec<_>, Vec<_>) =
                    words(&row.cells[column]).partition(|word| is_summary(word));
                !found.is_empty() && (rest.is_empty() || values.contains(&rest))
            };
            rows.iter().filter(is_summary_row).map(|row| row.line).collect::<Vec<_>>()
        };
        let summaries = lines_with(cells::is_summary);
        if !summaries.is_empty() {
            lines.extend(summaries.into_iter().chain(lines_with(cells::is_extreme)));
        }
    }
    if lines.is_empty() || lines.len() == rows.len() {
        return None;
    }
    rows.retain(|row| !lines.contains(&row.line));
    let listed: Vec<_> = lines.iter().take(10).map(u64::to_string).collect();
    Some(format!("rows that sum up others are left out, at line {}", listed.join(", ")))
}

/// A figure with a row's labels, which has no metric or amount yet.
fn labelled_figure(row: &Row, columns: &Columns, file: &str) -> OutsideFigure {
    let filled = columns.labels.iter().filter(|&&index| !row.cells[index].is_empty());
    let mut labels: BTreeMap<_, _> =
        filled.map(|&index| (columns.names[index].clone(), row.cells[index].clone())).collect();
    let is_everything = |value: &String| value.eq_ignore_ascii_case("all") || cells::is_summary(value);
    let route = labels.remove("route").filter(|route| !is_everything(route));
    let band = match labels.remove("band") {
        Some(band) => Some(Band::named(&band)).filter(|_| !is_everything(&band)),
        None => {
            labels.get("load").map(|load| Band::named(load)).filter(|band| Band::standard().contains(band))
        }
    };
    if labels.get("load").map(|load| Band::named(load)) == band {
        labels.remove("load");
    }
    labels.remove("unit");
    OutsideFigure {
        place: format!("{file}, line {}", row.line),
        route,
        band,
        labels,
        ..OutsideFigure::default()
    }
}

/// Reads every cell that should hold a figure.
fn entries(sheet: &Sheet, columns: &Columns, file: &str) -> Result<Vec<Entry>> {
    let figure_cells =
        || sheet.rows.iter().flat_map(|row| columns.figures.iter().map(move |&index| (row, index)));
    let headings: Vec<_> = figure_cells()
        .map(|(row, index)| {
            Heading::parse(columns.metric.map_or(&sheet.header[index], |metric| &row.cells[metric]))
        })
        .collect();
    let metrics = metric_names(&headings);
    let mut seen = BTreeSet::new();
    if let Some(twice) = metrics.iter().take(columns.figures.len()).find(|metric| !seen.insert(*metric)) {
        bail!("two columns are named `{twice}`; rename one");
    }
    let numbers: Vec<_> =
        figure_cells().map(|(row, index)| WrittenNumber::split(&row.cells[index])).collect();
    let mark = decimal_mark(numbers.iter().flatten(), sheet.delimiter);
    let unit_column = columns.names.iter().position(|name| name == "unit");

    let mut entries = Vec::new();
    for (((row, index), number), (heading, metric)) in
        figure_cells().zip(&numbers).zip(headings.into_iter().zip(metrics))
    {
        let figure = labelled_figure(row, columns, file);
        let cell = &row.cells[index];
        let has_failed = (OutsideFigure::OUTCOME_LABELS.iter())
            .any(|&label| figure.labels.get(label).is_some_and(|outcome| cells::is_failure(outcome)));
        let row_unit = unit_column.map(|column| row.cells[column].as_str()).filter(|unit| !unit.is_empty());
        let amount = || match number {
            _ if has_failed || cells::is_absent(cell) => Ok(None),
            _ if metric.is_empty() => bail!("the value has no metric; name it"),
            Some(number) => number.amount(mark, row_unit.unwrap_or(heading.unit())).map(Some),
            None if cells::is_reference(cell) => Ok(Some(Amount { signed: true, ..Amount::new(0.0, "%") })),
            None => bail!(
                "`{cell}` under `{}` is not a number; correct it, or leave it empty",
                columns.names[index]
            ),
        };
        let amount = amount().with_context(|| format!("line {}", row.line))?;
        entries.push(Entry { heading, figure: OutsideFigure { metric, amount, ..figure } });
    }
    Ok(entries)
}

/// Divides counts of requests and of failures by their run's duration, where the table gives one, so that a
/// longer run does not read as a faster one. Returns a remark if it divided any.
fn turn_counts_into_rates(entries: &mut [Entry]) -> Option<String> {
    // A run is identified by its labels and a repeat number: the nth figure of each metric with those labels
    // belongs to the nth run.
    let mut repeats = BTreeMap::<_, usize>::new();
    let mut run_of = |figure: &OutsideFigure| {
        let labels = (figure.labels.clone(), figure.route.clone(), figure.band.clone());
        let repeat = repeats.entry((labels.clone(), figure.metric.clone())).or_default();
        *repeat += 1;
        (labels, *repeat)
    };
    let runs: Vec<_> = entries.iter().map(|entry| run_of(&entry.figure)).collect();
    let mut seconds = BTreeMap::new();
    for (run, Entry { heading, figure }) in runs.iter().zip(&*entries) {
        let name = heading.name.strip_suffix(&format!("_{}", heading.unit())).unwrap_or(&heading.name);
        let Some(amount) = figure.amount.as_ref().filter(|_| DURATIONS.contains(&name)) else { continue };
        let length = if amount.unit.is_empty() { Some(amount.value) } else { amount.in_unit("s") };
        // A duration under a second is that of a request, and not of a run.
        seconds.extend(length.filter(|&length| length >= 1.0).map(|length| (run, length)));
    }
    let mut divided = BTreeSet::new();
    for (run, Entry { heading, figure }) in runs.iter().zip(entries).filter(|_| !seconds.is_empty()) {
        let is_request_count = figure.metric == THROUGHPUT && REQUEST_COUNTS.contains(&heading.name.as_str());
        let is_failure_count = OutsideFigure::counts_failures(&figure.metric)
            && !["rate", "ratio", "share", "percent", "pct", "/"]
                .iter()
                .any(|word| figure.metric.contains(word));
        if let Some(count) =
            figure.amount.take_if(|amount| (is_request_count || is_failure_count) && amount.unit.is_empty())
        {
            figure.amount = seconds.get(run).map(|seconds| Amount::new(count.value / seconds, "/s"));
            divided.insert(format!("`{}`", heading.name));
        }
    }
    let names = divided.into_iter().reduce(|all, next| format!("{all} and {next}"))?;
    Some(format!("the counts under {names} are divided by each run's duration"))
}
