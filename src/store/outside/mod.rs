//! Figures from other tools, as CSV. `docs/rollout.md` describes the two layouts.

mod numbers;
mod sheet;

use crate::model::units::key;
use crate::model::{Band, OutsideFigure, Setting};
use anyhow::{Context, Result, anyhow, bail, ensure};
use numbers::{Written, decimal_mark};
use sheet::Sheet;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

const MOST_BYTES: u64 = 16 << 20;
const MOST_FIGURES: usize = 200_000;
/// These are labels even where they hold numbers.
const LABELS: [&str; 12] = [
    "route",
    "band",
    "host",
    "run",
    "pair",
    "generation",
    "config",
    "build",
    "source",
    "unit",
    "date",
    "note",
];
const ABSENT: [&str; 7] = ["", "-", "–", "?", "n/a", "na", "#n/a"];

/// A cell that holds a figure.
struct Cell<'s> {
    row: &'s sheet::Row,
    column: usize,
    number: Written<'s>,
}

pub fn is_csv(path: &Path) -> bool {
    path.extension()
        .is_some_and(|ending| ["csv", "tsv", "txt"].iter().any(|known| ending.eq_ignore_ascii_case(known)))
}

/// Reads a file's figures. The column named by `label` is never a metric.
pub fn read(path: &Path, label: Option<&str>) -> Result<Vec<OutsideFigure>> {
    let figures = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MOST_BYTES, "it is over 16 MiB; give one row for each run");
        parse(&bytes, &path.to_string_lossy(), label)
    };
    figures().with_context(|| format!("can't read {}", path.display()))
}

/// A metric's usual name, and the unit in its brackets.
fn metric(heading: &str) -> (String, String) {
    let (name, unit) = heading.split_once(['(', '[']).unwrap_or((heading, ""));
    let name = match key(name).as_str() {
        "requests" | "rps" | "requests/s" | "requests/sec" | "request_rate" => "throughput".into(),
        "utilization" | "cpu%" | "cpu_%" => "utilisation".into(),
        "power" => "watts".into(),
        other => other.into(),
    };
    (name, unit.trim_end_matches([')', ']']).trim().to_lowercase())
}

pub(super) fn parse(bytes: &[u8], file: &str, label: Option<&str>) -> Result<Vec<OutsideFigure>> {
    let (text, _, damaged) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!damaged, "it is not UTF-8 text; save it as CSV UTF-8");
    let Sheet { delimiter, header, rows } = Sheet::parse(&text)?;
    let names: Vec<String> = header
        .cells
        .iter()
        .take(rows.first().map_or(0, |row| row.cells.len()))
        .map(|cell| key(cell))
        .collect();
    if let Some((_, twice)) =
        names.iter().enumerate().find(|(at, name)| !name.is_empty() && names[..*at].contains(name))
    {
        bail!("two columns are named `{twice}`; rename one");
    }
    let column = |name: &str| names.iter().position(|found| found == name);
    // A long table has one figure a row, and names its metric in a column. A wide one has a column for each metric.
    let value_column = column("value").filter(|_| column("metric").is_some());
    let metric_column = column("metric").filter(|_| value_column.is_some());
    let is_absent = |cell: &str| ABSENT.contains(&cell.to_lowercase().as_str());
    let holds_figures = |&at: &usize| match value_column {
        Some(value) => at == value,
        None => {
            let name = names[at].as_str();
            let is_label = name.is_empty()
                || LABELS.contains(&name)
                || Setting::NAMES.contains(&name)
                || label.is_some_and(|label| key(label) == name);
            !is_label && rows.iter().any(|row| Written::split(&row.cells[at]).is_some())
        }
    };
    let figures: Vec<usize> = (0..names.len()).filter(holds_figures).collect();
    ensure!(
        rows.len() * figures.len() <= MOST_FIGURES,
        "it has over {MOST_FIGURES} figures; keep those to compare"
    );
    let is_summary = |cell: &&String| ["total", "sum", "average", "mean"].contains(&key(cell).as_str());
    if let Some((row, word)) = rows
        .last()
        .filter(|_| metric_column != Some(0))
        .and_then(|row| Some((row, row.cells.first().filter(is_summary)?)))
    {
        bail!("line {} is the `{word}` of the rows above, and would count as a run; remove it", row.line);
    }
    let mut cells = Vec::new();
    for (row, &at) in rows.iter().flat_map(|row| figures.iter().map(move |at| (row, at))) {
        let cell = &row.cells[at];
        if !is_absent(cell) {
            let number = Written::split(cell).with_context(|| {
                format!(
                    "line {}: `{cell}` under `{}` is not a number; correct it, or leave it empty",
                    row.line, names[at]
                )
            })?;
            cells.push(Cell { row, column: at, number });
        }
    }
    ensure!(
        !cells.is_empty(),
        "it holds no figures; give each metric a column, or use the columns `metric` and `value`"
    );
    let mark = decimal_mark(cells.iter().map(|cell| &cell.number), delimiter);
    let figure = |&Cell { row, column: at, ref number }: &Cell| {
        let is_label = |at: &usize| {
            !figures.contains(at)
                && metric_column != Some(*at)
                && !names[*at].is_empty()
                && !row.cells[*at].is_empty()
        };
        let mut labels: BTreeMap<_, _> =
            (0..names.len()).filter(is_label).map(|at| (names[at].clone(), row.cells[at].clone())).collect();
        let (metric, unit) = metric(metric_column.map_or(&header.cells[at], |column| &row.cells[column]));
        ensure!(!metric.is_empty(), "the value has no metric; name it");
        let mut amount = number.amount(mark)?;
        let unit = labels.remove("unit").map_or(unit, |unit| unit.to_lowercase());
        if amount.unit.is_empty() {
            amount.unit = unit;
        }
        let band = labels.remove("band").filter(|band| !band.eq_ignore_ascii_case("all"));
        let band = band.map(|band| Band::parse(&band)).transpose().map_err(|why| anyhow!(why))?;
        Ok(OutsideFigure {
            place: format!("{file}, line {}", row.line),
            route: labels.remove("route"),
            metric,
            band,
            amount,
            labels,
        })
    };
    cells.iter().map(|cell| figure(cell).with_context(|| format!("line {}", cell.row.line))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(text: impl AsRef<[u8]>) -> Result<Vec<(String, String, f64)>, String> {
        let figures = parse(text.as_ref(), "a.csv", None).map_err(|error| format!("{error:#}"))?;
        Ok(figures
            .into_iter()
            .map(|figure| (figure.labels["config"].to_lowercase(), figure.metric, figure.amount.value))
            .collect())
    }

    #[test]
    fn every_way_of_saving_a_table_gives_the_same_figures() {
        let plain = "config,iops,utilisation\nold,3384,1.27\nnew,3758.5,1\n";
        let expected = values(plain).unwrap();
        assert_eq!(expected.iter().map(|figure| figure.2).collect::<Vec<_>>(), [3384.0, 1.27, 3758.5, 1.0]);
        for text in [
            "config;iops;utilisation\r\nold;3.384;1,27\r\nnew;3.758,5;1\r\n",
            "\u{feff}Config,IOPS,Utilization\nOLD,\"3,384\",1.27\nNew,\"3,758.5\",1",
            "Results, week 7,,\n\n,,\nconfig,iops,utilisation,\n\nold,3384,1.27,\n,,\nnew,3.7585E+03,1\n\n",
            "sep=;\nconfig ; iops ; utilisation\nold ; 3 384 ; 1,27\nnew ; 3 758,5 ; 1\n",
            "config\tmetric\tvalue\nold\tIOPS\t3384\nold\tutilisation\t1.27\nnew\tiops\t3758.5\nnew\tutilisation\t1\nnew\tpower\tn/a\n",
        ] {
            assert_eq!(values(text).as_ref(), Ok(&expected), "{text}");
        }
        let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(values(utf16), Ok(expected));
    }

    #[test]
    fn what_is_ambiguous_is_named_with_its_line() {
        for (text, why) in [
            ("config;iops\nold;3,384\n", "line 2: `3,384` is ambiguous"),
            ("config,iops\nold,\"3,384\"\n", "line 2: `3,384` is ambiguous"),
            ("config;iops\nold;1,5\nnew;2.5\n", "line 3: `2.5` has another decimal mark"),
            ("config,iops\nold,1\nnew,1,5\n", "line 3 has more cells"),
            ("config,iops\nold,1\nnew,over 2\n", "line 3: `over 2` under `iops`"),
            ("config,iops,IOPS\nold,1,2\n", "two columns"),
            ("config,iops\nold,1\nnew,2\nTotal,3\n", "line 4 is the `Total`"),
            ("1,2\n3,4\n", "no header"),
        ] {
            assert!(values(text).is_err_and(|error| error.contains(why)), "{text}: {:?}", values(text));
        }
    }
}
