//! Draws a document as Markdown, for a comment on a pull request.

use super::{Block, Document, Part};

/// A review tool would otherwise obey the links, images and mentions in a route's name.
fn escape(text: &str) -> String {
    let escaped = |c| match c {
        '@' => "@&#8203;".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '#' | '~' | '$' => format!("\\{c}"),
        _ => c.to_string(),
    };
    text.chars().map(escaped).collect::<String>().replace("://", "\\://")
}

fn row(cells: &[String]) -> String {
    format!("| {} |\n", cells.iter().map(|cell| escape(cell)).collect::<Vec<_>>().join(" | "))
}

fn draw(part: &Part) -> String {
    let Part::Block(Block { title, table, notes }) = part else { return String::new() };
    let mut text = format!("### {}\n\n", escape(title));
    if let Some(table) = table {
        let rule: String =
            table.numeric.iter().map(|&numeric| if numeric { "--:|" } else { "---|" }).collect();
        let rows: String = table.rows.iter().map(|cells| row(cells)).collect();
        text += &format!("{}|{rule}\n{rows}\n", row(&table.head));
    }
    text.extend(notes.iter().map(|note| format!("- {}\n", escape(note))));
    text + if notes.is_empty() { "" } else { "\n" }
}

impl Document {
    pub fn markdown(&self) -> String {
        let mut text: String = self.findings.iter().map(|line| escape(line) + "\n\n").collect();
        text.extend(self.parts.iter().map(draw));
        for section in &self.sections {
            text += &format!("## {}\n\n", escape(&section.title));
            text.extend(section.parts.iter().map(draw));
        }
        text.extend(self.appendix.iter().map(draw));
        text.trim_end().to_owned() + "\n"
    }
}
