//! Reads "outside" figures, which are numbers from other tools or from publications, out of CSV files. A
//! table may be wide, with a column for each metric, or long, with the columns `metric` and `value`. Other
//! columns label the figures. `docs/rollout.md` has examples.

mod numbers;
mod sheet;

use crate::model::units::key;
use crate::model::{Band, OutsideFigure, Setting};
use anyhow::{Context, Result, anyhow, bail, ensure};
use numbers::{WrittenNumber, decimal_mark};
use sheet::Sheet;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

/// The largest file that is read. This limit and the next bound memory, and are far above what a table with
/// one row for each run needs.
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_FIGURES: usize = 200_000;
/// The columns that are labels, and not metrics, even where they hold numbers.
const LABEL_COLUMNS: [&str; 12] = [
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
/// The ways, in lower case, in which a cell can say that it has no value.
const MISSING_VALUE_MARKS: [&str; 7] = ["", "-", "–", "?", "n/a", "na", "#n/a"];

/// A cell that holds a figure.
struct Cell<'s> {
    row: &'s sheet::Row,
    column: usize,
    number: WrittenNumber<'s>,
}

pub fn is_csv(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        ["csv", "tsv", "txt"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    })
}

/// Reads a file's figures. The column named by `label` is never a metric.
pub fn read(path: &Path, label: Option<&str>) -> Result<Vec<OutsideFigure>> {
    let figures = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over 16 MiB; give one row for each run");
        parse(&bytes, &path.to_string_lossy(), label)
    };
    figures().with_context(|| format!("can't read {}", path.display()))
}

/// Splits a heading such as `RPS (k)` into the metric's canonical name and the unit in the brackets.
fn metric_and_unit(heading: &str) -> (String, String) {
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
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "it is not UTF-8 text; save it as CSV UTF-8");
    let Sheet { delimiter, header, rows } = Sheet::parse(&text)?;
    let names: Vec<String> = header
        .cells
        .iter()
        .take(rows.first().map_or(0, |row| row.cells.len()))
        .map(|cell| key(cell))
        .collect();
    if let Some((_, duplicate)) =
        names.iter().enumerate().find(|(index, name)| !name.is_empty() && names[..*index].contains(name))
    {
        bail!("two columns are named `{duplicate}`; rename one");
    }
    let column = |name: &str| names.iter().position(|found| found == name);
    // A long table has one figure in each row, and names its metric in a column. A wide table has a column
    // for each metric.
    let value_column = column("value").filter(|_| column("metric").is_some());
    let metric_column = column("metric").filter(|_| value_column.is_some());
    let is_absent = |cell: &str| MISSING_VALUE_MARKS.contains(&cell.to_lowercase().as_str());
    let holds_figures = |&index: &usize| match value_column {
        Some(value) => index == value,
        None => {
            let name = names[index].as_str();
            let is_label = name.is_empty()
                || LABEL_COLUMNS.contains(&name)
                || Setting::NAMES.contains(&name)
                || label.is_some_and(|label| key(label) == name);
            !is_label && rows.iter().any(|row| WrittenNumber::split(&row.cells[index]).is_some())
        }
    };
    let figure_columns: Vec<usize> = (0..names.len()).filter(holds_figures).collect();
    ensure!(
        rows.len() * figure_columns.len() <= MAX_FIGURES,
        "it has over {MAX_FIGURES} figures; keep those to compare"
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
    for (row, &index) in rows.iter().flat_map(|row| figure_columns.iter().map(move |index| (row, index))) {
        let cell = &row.cells[index];
        if !is_absent(cell) {
            let number = WrittenNumber::split(cell).with_context(|| {
                format!(
                    "line {}: `{cell}` under `{}` is not a number; correct it, or leave it empty",
                    row.line, names[index]
                )
            })?;
            cells.push(Cell { row, column: index, number });
        }
    }
    ensure!(
        !cells.is_empty(),
        "it holds no figures; give each metric a column, or use the columns `metric` and `value`"
    );
    let mark = decimal_mark(cells.iter().map(|cell| &cell.number), delimiter);
    let figure = |&Cell { row, column: index, ref number }: &Cell| {
        let is_label = |index: &usize| {
            !figure_columns.contains(index)
                && metric_column != Some(*index)
                && !names[*index].is_empty()
                && !row.cells[*index].is_empty()
        };
        let mut labels: BTreeMap<_, _> = (0..names.len())
            .filter(is_label)
            .map(|index| (names[index].clone(), row.cells[index].clone()))
            .collect();
        let (metric, unit) =
            metric_and_unit(metric_column.map_or(&header.cells[index], |column| &row.cells[column]));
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
