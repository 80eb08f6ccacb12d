//! A table that the terminal and the HTML page both show.

use super::printable;
use serde::Serialize;
use std::fmt;

#[derive(Debug, Default, Serialize)]
pub struct Table {
    pub(super) head: Vec<String>,
    /// For each column, whether it holds figures, which are set to the right.
    pub(super) numeric: Vec<bool>,
    pub(super) rows: Vec<Vec<String>>,
}

impl Table {
    /// The columns of words come first.
    pub fn new<S: AsRef<str>>(words: &[&str], figures: &[S]) -> Table {
        let head: Vec<_> =
            words.iter().copied().chain(figures.iter().map(S::as_ref)).map(printable).collect();
        Table {
            numeric: (0..head.len()).map(|column| column >= words.len()).collect(),
            head,
            rows: Vec::new(),
        }
    }

    /// Adds columns of words after the figures.
    pub fn and(mut self, words: &[&str]) -> Table {
        self.head.extend(words.iter().copied().map(printable));
        self.numeric.resize(self.head.len(), false);
        self
    }

    pub fn of_words(words: &[&str]) -> Table {
        Table::default().and(words)
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().map(|cell| printable(&cell)).collect());
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const WIDEST: usize = 200;
        let head = Some(&self.head).filter(|head| head.iter().any(|name| !name.is_empty()));
        let lines = || head.into_iter().chain(&self.rows);
        let width = |column: usize| {
            lines().filter_map(|line| line.get(column)).map(|cell| cell.chars().count()).max()
        };
        let widths: Vec<usize> =
            (0..self.head.len()).map(|column| width(column).unwrap_or(0).min(WIDEST)).collect();
        for line in lines() {
            let cells = line.iter().zip(&widths).zip(&self.numeric);
            let padded = cells.map(|((cell, &width), &numeric)| match numeric {
                true => format!("  {cell:>width$}"),
                false => format!("  {cell:<width$}"),
            });
            writeln!(f, "{}", padded.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}
