//! Finds the table in a CSV file: its delimiter, its header, and its rows.

use super::numbers::Written;
use anyhow::{Context, Result, ensure};
use std::cmp::Reverse;

const MOST_ROWS: usize = 100_000;
const MOST_COLUMNS: usize = 256;
/// Titles and notes may come before the header.
const HEADER_WITHIN: usize = 20;

pub struct Row {
    pub line: u64,
    pub cells: Vec<String>,
}

pub struct Sheet {
    pub delimiter: u8,
    pub header: Row,
    pub rows: Vec<Row>,
}

/// Where the header would be, were the file divided by this delimiter.
struct HeaderPlace {
    delimiter: u8,
    row: usize,
    cells: usize,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    fn has_number(&self) -> bool {
        self.cells.iter().any(|cell| Written::split(cell).is_some())
    }
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let row = |record: csv::StringRecord| Row {
        line: record.position().map_or(0, |position| position.line()),
        cells: record.iter().take(MOST_COLUMNS + 1).map(|cell| cell.trim().to_owned()).collect(),
    };
    reader.into_records().flatten().map(row).filter(|row| row.filled() > 0)
}

impl Sheet {
    /// The header is the widest row of words that has a number in the row below it.
    pub fn parse(text: &str) -> Result<Sheet> {
        let find = |delimiter| {
            let top: Vec<Row> = rows(text, delimiter).take(HEADER_WITHIN + 1).collect();
            let fits = |&at: &usize| !top[at].has_number() && top[at + 1].has_number();
            let widest = (0..top.len().saturating_sub(1))
                .filter(fits)
                .max_by_key(|&at| (top[at].filled(), Reverse(at)))?;
            Some(HeaderPlace { delimiter, row: widest, cells: top[widest].filled() })
        };
        let places = [b',', b';', b'\t', b'|'].into_iter().filter_map(find);
        let HeaderPlace { delimiter, row, .. } = places.max_by_key(|place| (place.cells, place.delimiter == b','))
            .context("no header with numbers below it; name the columns in the first row, like `config,throughput`")?;
        let mut rows: Vec<Row> = rows(text, delimiter).skip(row).take(MOST_ROWS + 2).collect();
        let header = rows.remove(0);
        ensure!(rows.len() <= MOST_ROWS, "it has over {MOST_ROWS} rows; give one row for each run");
        ensure!(
            header.cells.len() <= MOST_COLUMNS,
            "it has over {MOST_COLUMNS} columns; keep those to compare"
        );
        rows.retain(|row| row.cells != header.cells);
        let named = header.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        for row in &mut rows {
            ensure!(
                row.cells.iter().skip(named).all(String::is_empty),
                "line {} has more cells than the header; put quotes round a cell that holds `{}`",
                row.line,
                char::from(delimiter).escape_default()
            );
            row.cells.resize(named, String::new());
        }
        Ok(Sheet { delimiter, header, rows })
    }
}
