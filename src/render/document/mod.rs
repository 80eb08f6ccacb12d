//! Defines `Document`, a format-neutral model of a result's headings, sentences, tables and charts. The
//! submodules draw it as plain text, Markdown or HTML.
//!
//! Every constructor passes its text through `printable`, which escapes control characters, so that a format
//! need only escape its own syntax.

mod chart;
mod html;
mod markdown;
mod table;
mod terminal;

pub use chart::{Axis, Chart, Point};
pub use table::Table;

use super::printable;
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Document {
    title: &'static str,
    /// The sentences that state the main result, which are drawn first.
    findings: Vec<String>,
    pub parts: Vec<Part>,
    /// Titled groups of parts, drawn after `parts`. A wide HTML page sets them side by side.
    pub sections: Vec<Section>,
    /// The parts that are drawn last, after `sections`.
    pub appendix: Vec<Part>,
}

impl Document {
    pub fn new(title: &'static str) -> Document {
        Document { title, ..Document::default() }
    }

    pub fn add_finding(&mut self, sentence: &str) {
        self.findings.push(printable(sentence));
    }
}

#[derive(Serialize)]
pub struct Section {
    title: String,
    parts: Vec<Part>,
}

impl Section {
    pub fn new(title: &str, parts: Vec<Part>) -> Section {
        Section { title: printable(title), parts }
    }
}

/// One element of a document. HTML draws every kind, and the other formats leave out those that they can't.
#[derive(Serialize)]
#[serde(tag = "kind", content = "content", rename_all = "kebab-case")]
pub enum Part {
    Block(Block),
    Chart(Chart),
    Heatmap(Heatmap),
    Flamegraphs(Flamegraphs),
}

/// A heading, with a table or some sentences or both.
#[derive(Serialize)]
pub struct Block {
    title: String,
    table: Option<Table>,
    notes: Vec<String>,
}

impl Block {
    pub fn new(title: &str, table: Table, notes: &[impl ToString]) -> Block {
        let notes = notes.iter().map(|note| printable(&note.to_string())).collect();
        Block { notes, ..Block::of_table(title, table) }
    }

    pub fn of_table(title: &str, table: Table) -> Block {
        Block {
            title: printable(title),
            table: Some(table).filter(|table| !table.is_empty()),
            notes: Vec::new(),
        }
    }

    pub fn of_notes(title: &str, notes: &[impl ToString]) -> Block {
        Block::new(title, Table::default(), notes)
    }

    pub fn has_rows(&self) -> bool {
        self.table.is_some()
    }

    pub fn is_empty(&self) -> bool {
        !self.has_rows() && self.notes.is_empty()
    }

    /// Changes the block's title to `SUBJECT: TITLE`.
    pub fn with_title_prefix(self, subject: &str) -> Block {
        Block { title: format!("{}: {}", printable(subject), self.title), ..self }
    }
}

/// A latency heatmap. Time runs from left to right, each row is a range of latency, and a cell's shade shows
/// how many requests fell in it.
#[derive(Serialize)]
pub struct Heatmap {
    title: String,
    /// The label for the time at the right edge.
    end: String,
    rows: Vec<HeatmapRow>,
}

#[derive(Serialize)]
pub struct HeatmapRow {
    pub label: String,
    /// The shade of each cell, from 0 to 1, or `None` where nothing was measured.
    pub shades: Vec<Option<f64>>,
}

impl Heatmap {
    pub fn new(title: &str, end: String, rows: Vec<HeatmapRow>) -> Heatmap {
        Heatmap { title: printable(title), end, rows }
    }
}

#[derive(Serialize)]
pub struct Flamegraphs {
    title: String,
    graphs: Vec<Flamegraph>,
}

#[derive(Serialize)]
pub struct Flamegraph {
    pub title: String,
    pub svg: String,
    /// The height in pixels.
    pub height: u32,
}

impl Flamegraphs {
    /// Returns `None` if there are no graphs.
    pub fn part(title: &str, graphs: Vec<Flamegraph>) -> Option<Part> {
        (!graphs.is_empty()).then(|| Part::Flamegraphs(Flamegraphs { title: printable(title), graphs }))
    }
}
