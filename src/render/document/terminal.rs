//! Draws a document as text for a terminal, with or without colour.

use super::{Block, Document, Finding, Heatmap, HeatmapRow, Part, Tone};
use anstyle::{AnsiColor, Style};
use textwrap::{Options, WordSplitter};

const SHADES: [char; 5] = [' ', '░', '▒', '▓', '█'];
const TITLE: Style = AnsiColor::Cyan.on_default().bold();
const FAINT: Style = Style::new().dimmed();
const PLAIN: Style = Style::new();

/// The text that has been drawn so far.
struct Screen {
    text: String,
    width: Option<usize>,
    has_colour: bool,
}

impl Screen {
    fn line(&mut self, text: &str, style: Style) {
        let style = if self.has_colour { style } else { PLAIN };
        self.text += &format!("{style}{text}{style:#}\n");
    }

    /// Adds a sentence, which is wrapped if the screen has a width.
    fn paragraph(&mut self, indent: &str, text: &str, style: Style) {
        let options =
            Options::new(self.width.unwrap_or(usize::MAX)).word_splitter(WordSplitter::NoHyphenation);
        for line in textwrap::wrap(text, options.initial_indent(indent).subsequent_indent(indent)) {
            self.line(&line, style);
        }
    }

    fn title(&mut self, title: &str) {
        self.line("", PLAIN);
        self.paragraph("", title, TITLE);
    }

    fn finding(&mut self, Finding { text, tone }: &Finding) {
        let style = match tone {
            Tone::Good => AnsiColor::Green.on_default().bold(),
            Tone::Unsure => AnsiColor::Yellow.on_default().bold(),
            Tone::Bad => AnsiColor::Red.on_default().bold(),
            Tone::Neutral => PLAIN.bold(),
            Tone::Aside => PLAIN,
        };
        self.paragraph("", text, style);
    }

    fn block(&mut self, Block { title, table, notes }: &Block) {
        self.title(title);
        if let Some(table) = table {
            for (index, line) in table.lines(self.width).iter().enumerate() {
                self.line(line, if index == 0 && table.has_head() { FAINT } else { PLAIN });
            }
        }
        notes.iter().for_each(|note| self.paragraph("  ", note, if table.is_some() { FAINT } else { PLAIN }));
    }

    fn heatmap(&mut self, Heatmap { title, end, rows }: &Heatmap) {
        let cell = |shade: &Option<f64>| shade.map_or('·', |shade| SHADES[(shade * 4.0).ceil() as usize]);
        self.title(title);
        for HeatmapRow { label, shades } in rows {
            self.line(&format!("  {label:>8} |{}|", shades.iter().map(cell).collect::<String>()), PLAIN);
        }
        self.line(&format!("  From 0 to {end}. Darker is more requests, and · was not measured."), FAINT);
    }

    fn parts(&mut self, parts: &[Part]) {
        for part in parts {
            match part {
                Part::Block(content) => self.block(content),
                Part::Heatmap(content) => self.heatmap(content),
                Part::Chart(_) | Part::Flamegraph(_) | Part::Chooser(_) => {}
            }
        }
    }
}

impl Document {
    pub fn terminal(&self, has_colour: bool) -> String {
        let mut screen = Screen { text: String::new(), width: self.width, has_colour };
        self.findings.iter().for_each(|finding| screen.finding(finding));
        screen.parts(&self.parts);
        for section in self.sections.iter().chain(&self.details) {
            screen.title(&format!("== {} ==", section.title));
            screen.parts(&section.parts);
        }
        screen.text
    }
}
