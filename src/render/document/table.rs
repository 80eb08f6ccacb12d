//! Defines a table of text and numeric columns. Its `Display` lines the columns up for a terminal.

use crate::render::printable;
use crate::render::words::{ABSENT, elide};
use serde::Serialize;
use std::fmt;
use unicode_width::UnicodeWidthStr;

/// The space before each column.
const GAP: &str = "  ";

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

    /// Adds a row. Columns for which it has no cell are left blank.
    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        let mut row: Vec<_> = cells.into_iter().map(|cell| printable(&cell)).collect();
        row.resize(self.head.len(), String::new());
        self.rows.push(row);
    }

    /// Adds a row whose first cell is `name`. A figure that is `None` shows as `n/a`.
    pub fn push_named<C: Into<Option<String>>>(&mut self, name: &str, figures: impl IntoIterator<Item = C>) {
        let cells = figures.into_iter().map(|figure| figure.into().unwrap_or(ABSENT.into()));
        self.push([name.into()].into_iter().chain(cells));
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn without_empty_columns(mut self) -> Table {
        for column in (1..self.head.len()).rev() {
            if self.rows.iter().all(|row| row[column].is_empty()) {
                self.numeric.remove(column);
                self.rows.iter_mut().chain([&mut self.head]).for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }

    pub(super) fn has_head(&self) -> bool {
        self.head.iter().any(|name| !name.is_empty())
    }

    /// Lines the columns up. To fit `max_width`, the widest text is shortened, and never a number.
    pub(super) fn lines(&self, max_width: Option<usize>) -> Vec<String> {
        /// The widest that a column is padded, so that one very long cell does not stretch every row.
        const MAX_PADDED_WIDTH: usize = 200;
        let lines = || self.has_head().then_some(&self.head).into_iter().chain(&self.rows);
        let width = |column: usize| lines().map(|line| line[column].width()).max().unwrap_or(0);
        let mut widths: Vec<_> =
            (0..self.head.len()).map(|column| width(column).min(MAX_PADDED_WIDTH)).collect();
        let whole_width = widths.iter().map(|width| GAP.len() + width).sum::<usize>();
        for _ in max_width.unwrap_or(usize::MAX)..whole_width {
            let of_text = widths.iter_mut().zip(&self.numeric).filter(|(_, numeric)| !**numeric);
            if let Some((widest, _)) = of_text.max() {
                *widest = widest.saturating_sub(1);
            }
        }
        let draw = |line: &Vec<String>| {
            let padded = line.iter().zip(&widths).zip(&self.numeric).map(|((cell, &width), &numeric)| {
                let cell = if max_width.is_some() { elide(cell, width) } else { cell.clone() };
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                if numeric { format!("{GAP}{padding}{cell}") } else { format!("{GAP}{cell}{padding}") }
            });
            padded.collect::<String>().trim_end().to_owned()
        };
        lines().map(draw).collect()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.lines(None).iter().try_for_each(|line| writeln!(f, "{line}"))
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
