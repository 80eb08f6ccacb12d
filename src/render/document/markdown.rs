//! Draws a document as Markdown, for a comment on a pull request.

use super::{Block, Document, Part};

/// Escapes Markdown syntax, so that a code review tool does not turn a route's name into a link, an image or
/// a mention. A zero-width space after `@` breaks a mention.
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

/// Draws a block. The other parts have no Markdown form, and are left out.
fn draw(part: &Part) -> String {
    let Part::Block(Block { title, table, notes }) = part else { return String::new() };
    let mut text = format!("### {}\n\n", escape(title));
    if let Some(table) = table {
        let alignment_row: String =
            table.numeric.iter().map(|&numeric| if numeric { "--:|" } else { "---|" }).collect();
        let rows: String = table.rows.iter().map(|cells| row(cells)).collect();
        text += &format!("{}|{alignment_row}\n{rows}\n", row(&table.head));
    }
    text.extend(notes.iter().map(|note| format!("- {}\n", escape(note))));
    text + if notes.is_empty() { "" } else { "\n" }
}

impl Document {
    pub fn markdown(&self) -> String {
        let mut text: String = self.findings.iter().map(|finding| escape(&finding.text) + "\n\n").collect();
        text.extend(self.parts.iter().map(draw));
        for section in self.sections.iter().chain(&self.details) {
            text += &format!("## {}\n\n", escape(&section.title));
            text.extend(section.parts.iter().map(draw));
        }
        text.trim_end().to_owned() + "\n"
    }
}
