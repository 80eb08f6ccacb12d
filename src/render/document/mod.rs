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

pub use chart::{Axis, Chart, Point, Series};
pub use table::Table;

use super::printable;
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Document {
    title: &'static str,
    /// The sentences that state the main result, which are drawn first.
    findings: Vec<Finding>,
    pub parts: Vec<Part>,
    /// Titled groups of parts, drawn after `parts`.
    pub sections: Vec<Section>,
    /// The sections that are drawn last. In HTML they start collapsed.
    pub details: Vec<Section>,
    /// The width in columns that terminal text must fit, or `None` for no limit.
    pub width: Option<usize>,
}

/// What a sentence or a series means, which decides its colour.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tone {
    Good,
    Unsure,
    Bad,
    Neutral,
    /// The sentence adds to the one before it, and is drawn smaller.
    Aside,
}

#[derive(Serialize)]
struct Finding {
    text: String,
    tone: Tone,
}

impl Document {
    pub fn new(title: &'static str) -> Document {
        Document { title, ..Document::default() }
    }

    pub fn add_finding(&mut self, sentence: &str, tone: Tone) {
        self.findings.push(Finding { text: printable(sentence), tone });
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

    pub fn is_empty(&self) -> bool {
        self.parts.iter().all(|part| matches!(part, Part::Block(block) if block.is_empty()))
    }
}

/// One element of a document. HTML draws every kind, and the other formats leave out those that they can't.
#[derive(Serialize)]
#[serde(tag = "kind", content = "content", rename_all = "kebab-case")]
pub enum Part {
    Block(Block),
    Chart(Chart),
    Heatmap(Heatmap),
    Flamegraph(Flamegraph),
    Chooser(Chooser),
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

    pub fn without_notes(self) -> Block {
        Block { notes: Vec::new(), ..self }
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
pub struct Flamegraph {
    pub title: String,
    /// The sentence that explains the colours.
    pub legend: &'static str,
    pub svg: String,
    pub height_px: u32,
}

/// A table in which choosing a row shows that row's parts. Rows beyond the last pane can't be chosen.
#[derive(Serialize)]
pub struct Chooser {
    pub rows: Block,
    pub panes: Vec<Vec<Part>>,
}
