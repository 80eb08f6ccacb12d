//! Finds the table in a CSV file: its delimiter, its header, and its rows.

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
    pub header: Row,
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
    /// Finds the table. Its header is the widest row without numbers that has a number in the row below it,
    /// and its delimiter is the one that makes that row widest.
    pub fn parse(text: &str) -> Result<Sheet> {
        let find_header = |delimiter| {
            let first_rows: Vec<Row> = rows(text, delimiter).take(HEADER_SEARCH_ROWS + 1).collect();
            let could_be_header =
                |&index: &usize| !first_rows[index].has_number() && first_rows[index + 1].has_number();
            let widest = (0..first_rows.len().saturating_sub(1))
                .filter(could_be_header)
                .max_by_key(|&index| (first_rows[index].filled_cells(), Reverse(index)))?;
            Some(HeaderCandidate { delimiter, row: widest, cells: first_rows[widest].filled_cells() })
        };
        let candidates = [b',', b';', b'\t', b'|'].into_iter().filter_map(find_header);
        let HeaderCandidate { delimiter, row, .. } = candidates
            .max_by_key(|candidate| (candidate.cells, candidate.delimiter == b','))
            .context("no header with numbers below it; name the columns in the first row, like `config,throughput`")?;
        let mut rows: Vec<Row> = rows(text, delimiter).skip(row).take(MAX_ROWS + 2).collect();
        let header = rows.remove(0);
        ensure!(rows.len() <= MAX_ROWS, "it has over {MAX_ROWS} rows; give one row for each run");
        ensure!(
            header.cells.len() <= MAX_COLUMNS,
            "it has over {MAX_COLUMNS} columns; keep those to compare"
        );
        rows.retain(|row| row.cells != header.cells);
        let named_columns = header.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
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
