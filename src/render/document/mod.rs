//! One model of a result's headings, sentences, tables and charts, which the terminal, Markdown and HTML each draw.
//!
//! Every constructor passes its text through `printable`, so that a format need only escape its own syntax.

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
    /// The answer, which comes first.
    findings: Vec<String>,
    pub parts: Vec<Part>,
    /// They follow the parts, and a wide page sets them side by side.
    pub sections: Vec<Section>,
    /// It follows the sections.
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

/// A format leaves out the kinds of part that it can't draw. HTML draws them all.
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

    /// Puts the name of what it is about before its title.
    pub fn about(self, subject: &str) -> Block {
        Block { title: format!("{}: {}", printable(subject), self.title), ..self }
    }
}

/// Requests, by when they ended and how long they took.
#[derive(Serialize)]
pub struct Heatmap {
    title: String,
    /// The time at the right edge.
    end: String,
    rows: Vec<HeatmapRow>,
}

#[derive(Serialize)]
pub struct HeatmapRow {
    pub label: String,
    /// Each is from 0 to 1, or None where nothing was measured.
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
