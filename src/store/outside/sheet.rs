//! Finds the table in a CSV file: its delimiter, its header, and its rows.

use super::cells;
use super::numbers::WrittenNumber;
use anyhow::{Context, Result, ensure};
use std::cmp::Reverse;

/// The most rows in a table. This limit and the next bound memory, and are far above what a table with one
/// row for each run needs.
const MAX_ROWS: usize = 100_000;
const MAX_COLUMNS: usize = 256;
/// The number of rows that are searched for the header, since a title and notes may come before it. Searching
/// further would raise the risk of picking the header of a second table.
const HEADER_SEARCH_ROWS: usize = 20;

pub struct Row {
    pub line: u64,
    pub cells: Vec<String>,
}

pub struct Sheet {
    pub delimiter: u8,
    /// The columns' headings. A unit from the row below a heading is added to it in brackets.
    pub header: Vec<String>,
    pub rows: Vec<Row>,
}

/// The row that would be the header if the file had this delimiter, and its number of filled cells.
struct HeaderCandidate {
    delimiter: u8,
    row: usize,
    cells: usize,
}

impl Row {
    fn filled_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    fn has_number(&self) -> bool {
        self.cells.iter().any(|cell| WrittenNumber::split(cell).is_some())
    }

    /// Whether the row has only units, or words such as `failed`, in the columns where `data` has numbers. It
    /// is then no header, although it has no number.
    fn has_no_headings_over(&self, data: &Row) -> bool {
        let mut above_numbers =
            self.cells.iter().zip(&data.cells).filter(|(_, below)| WrittenNumber::split(below).is_some());
        above_numbers.all(|(cell, _)| {
            cells::is_absent(cell) || cells::is_reference(cell) || cells::as_unit(cell).is_some()
        })
    }

    fn is_of_units(&self) -> bool {
        let is_title = |cell: &String| ["", "-", "unit", "units"].contains(&cell.to_lowercase().as_str());
        let mut others = self.cells.iter().filter(|cell| !is_title(cell)).peekable();
        others.peek().is_some() && others.all(|cell| cells::as_unit(cell).is_some())
    }
}

/// The rows of the text that are not empty, with their cells trimmed.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let row = |record: csv::StringRecord| Row {
        line: record.position().map_or(0, |position| position.line()),
        cells: record.iter().take(MAX_COLUMNS + 1).map(|cell| cell.trim().to_owned()).collect(),
    };
    reader.into_records().flatten().map(row).filter(|row| row.filled_cells() > 0)
}

impl Sheet {
    /// Finds the table. Its header is the widest row of words that comes before a row with a number, and its
    /// delimiter is the one that makes that row widest.
    pub fn parse(text: &str) -> Result<Sheet> {
        let find_header = |delimiter| {
            let first_rows: Vec<Row> = rows(text, delimiter).take(HEADER_SEARCH_ROWS + 1).collect();
            let header_above = |data: usize| {
                let of_words = (0..data).rev().take_while(|&index| !first_rows[index].has_number());
                let mut upwards = of_words.filter(|_| first_rows[data].has_number());
                // A row such as `build,rps` looks like units, and is the header if nothing as wide is above
                // it.
                let nearest = upwards.next()?;
                let is_wide =
                    |&index: &usize| first_rows[index].filled_cells() >= first_rows[nearest].filled_cells();
                let has_headings =
                    |&index: &usize| !first_rows[index].has_no_headings_over(&first_rows[data]);
                Some(
                    [nearest]
                        .into_iter()
                        .chain(upwards)
                        .find(has_headings)
                        .filter(is_wide)
                        .unwrap_or(nearest),
                )
            };
            let widest = (1..first_rows.len())
                .filter_map(header_above)
                .max_by_key(|&index| (first_rows[index].filled_cells(), Reverse(index)))?;
            Some(HeaderCandidate { delimiter, row: widest, cells: first_rows[widest].filled_cells() })
        };
        let candidates = [b',', b';', b'\t', b'|'].into_iter().filter_map(find_header);
        let HeaderCandidate { delimiter, row, .. } = candidates
            .max_by_key(|candidate| (candidate.cells, candidate.delimiter == b','))
            .context("no header with numbers below it; name the columns in the first row, like `config,throughput`")?;
        let mut rows: Vec<Row> = rows(text, delimiter).skip(row).take(MAX_ROWS + 2).collect();
        let mut header = rows.remove(0).cells;
        ensure!(rows.len() <= MAX_ROWS, "it has over {MAX_ROWS} rows; give one row for each run");
        ensure!(header.len() <= MAX_COLUMNS, "it has over {MAX_COLUMNS} columns; keep those to compare");
        rows.retain(|row| row.cells != header);
        let named_columns = header.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        header.truncate(named_columns);
        if rows.first().is_some_and(Row::is_of_units) {
            let units = rows.remove(0).cells;
            rows.retain(|row| row.cells != units);
            for (heading, unit) in header.iter_mut().zip(&units) {
                heading.extend(cells::as_unit(unit).map(|unit| format!(" ({unit})")));
            }
        }
        for row in &mut rows {
            ensure!(
                row.cells.iter().skip(named_columns).all(String::is_empty),
                "line {} has more cells than the header; put quotes round a cell that holds `{}`",
                row.line,
                char::from(delimiter).escape_default()
            );
            row.cells.resize(named_columns, String::new());
        }
        Ok(Sheet { delimiter, header, rows })
    }
}
