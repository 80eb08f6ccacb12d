//! Defines a table of text and numeric columns. Its `Display` lines the columns up for a terminal.

use crate::render::printable;
use crate::render::words::ABSENT;
use serde::Serialize;
use std::fmt;
use unicode_width::UnicodeWidthStr;

#[derive(Debug, Default, Serialize)]
pub struct Table {
    pub(in crate::render) head: Vec<String>,
    /// For each column, whether it holds numbers, which are right-aligned.
    pub(in crate::render) numeric: Vec<bool>,
    pub(in crate::render) rows: Vec<Vec<String>>,
}

impl Table {
    /// Makes an empty table whose text columns come before its numeric ones.
    pub fn new<S: AsRef<str>>(text_headings: &[&str], numeric_headings: &[S]) -> Table {
        let head: Vec<_> = text_headings
            .iter()
            .copied()
            .chain(numeric_headings.iter().map(S::as_ref))
            .map(printable)
            .collect();
        Table {
            numeric: (0..head.len()).map(|column| column >= text_headings.len()).collect(),
            head,
            rows: Vec::new(),
        }
    }

    /// Appends text columns.
    pub fn and(mut self, headings: &[&str]) -> Table {
        self.head.extend(headings.iter().copied().map(printable));
        self.numeric.resize(self.head.len(), false);
        self
    }

    /// Makes an empty table that has only text columns.
    pub fn of_words(headings: &[&str]) -> Table {
        Table::default().and(headings)
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().map(|cell| printable(&cell)).collect());
    }

    /// Adds a row whose first cell is `name`. A figure that is `None` shows as `n/a`.
    pub fn push_named<C: Into<Option<String>>>(&mut self, name: &str, figures: impl IntoIterator<Item = C>) {
        let cells = figures.into_iter().map(|figure| figure.into().unwrap_or(ABSENT.into()));
        self.push([name.into()].into_iter().chain(cells));
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        /// The widest that a column is padded, so that one very long cell does not stretch every row.
        const MAX_PADDED_WIDTH: usize = 200;
        let head = Some(&self.head).filter(|head| head.iter().any(|name| !name.is_empty()));
        let lines = || head.into_iter().chain(&self.rows);
        let width =
            |column: usize| lines().filter_map(|line| line.get(column)).map(|cell| cell.width()).max();
        let widths: Vec<usize> =
            (0..self.head.len()).map(|column| width(column).unwrap_or(0).min(MAX_PADDED_WIDTH)).collect();
        for line in lines() {
            let cells = line.iter().zip(&widths).zip(&self.numeric);
            let padded = cells.map(|((cell, &width), &numeric)| {
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                if numeric { format!("  {padding}{cell}") } else { format!("  {cell}{padding}") }
            });
            writeln!(f, "{}", padded.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_keep_the_columns_in_line() {
        let mut table = Table::new(&["route"], &["CPU"]);
        table.push(["/日本語".into(), "1".into()]);
        assert_eq!(table.to_string(), "  route    CPU\n  /日本語    1\n");
    }
}
