//! Draws a document as plain text.

use super::{Block, Document, Heatmap, HeatmapRow, Part};

const SHADES: [char; 5] = [' ', '░', '▒', '▓', '█'];

fn heatmap(Heatmap { title, end, rows }: &Heatmap) -> String {
    let cell = |shade: &Option<f64>| shade.map_or('·', |shade| SHADES[(shade * 4.0).ceil() as usize]);
    let row = |HeatmapRow { label, shades }: &HeatmapRow| {
        format!("  {label:>8} |{}|\n", shades.iter().map(cell).collect::<String>())
    };
    let rows: String = rows.iter().map(row).collect();
    format!("\n{title}\n{rows}  From 0 to {end}. Darker is more requests, and · was not measured.\n")
}

fn block(Block { title, table, notes }: &Block) -> String {
    let mut text = format!("\n{title}\n");
    text.extend(table.iter().map(ToString::to_string));
    text.extend(notes.iter().map(|note| format!("  {note}\n")));
    text
}

fn draw(part: &Part) -> String {
    match part {
        Part::Block(content) => block(content),
        Part::Heatmap(content) => heatmap(content),
        Part::Chart(_) | Part::Flamegraphs(_) => String::new(),
    }
}

impl Document {
    pub fn terminal(&self) -> String {
        let mut text = String::new();
        text.extend(self.findings.iter().map(|line| format!("{line}\n")));
        text.extend(self.parts.iter().map(draw));
        for section in &self.sections {
            text += &format!("\n== {} ==\n", section.title);
            text.extend(section.parts.iter().map(draw));
        }
        text.extend(self.appendix.iter().map(draw));
        text
    }
}
