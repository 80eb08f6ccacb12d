//! A result as findings and tables, which the terminal, Markdown and HTML each lay out.

use super::html::{self, Flame};
use super::view::Block;
use super::{printable, terminal};
use crate::model::Estimate;
use crate::model::units::figure;
use anyhow::Result;
use serde::Serialize;

const RIGHT: f64 = 615.0;

#[derive(Default, Serialize)]
pub struct Page {
    pub title: String,
    pub findings: Vec<String>,
    pub blocks: Vec<Block>,
    /// These two are for HTML alone.
    pub plots: Vec<Plot>,
    pub flames: Vec<Flame>,
}

impl Page {
    pub fn terminal(&self) -> String {
        let findings = self.findings.iter().map(|line| printable(line) + "\n");
        findings.chain(self.blocks.iter().map(terminal::block)).collect()
    }

    pub fn html(mut self) -> Result<String> {
        self.findings.iter_mut().for_each(|line| *line = printable(line));
        html::render(include_str!("templates/page.html"), minijinja::Value::from_serialize(self))
    }

    pub fn markdown(&self) -> String {
        let mut text: String = self.findings.iter().map(|line| markdown_text(line) + "\n\n").collect();
        let row = |cells: &Vec<String>| {
            format!("| {} |\n", cells.iter().map(|cell| markdown_text(cell)).collect::<Vec<_>>().join(" | "))
        };
        for block in &self.blocks {
            text += &format!("### {}\n\n", markdown_text(&block.title));
            if let Some(table) = &block.table {
                let rule: String =
                    table.numeric.iter().map(|&numeric| if numeric { "--:|" } else { "---|" }).collect();
                text += &format!(
                    "{}|{rule}\n{}\n",
                    row(&table.head),
                    table.rows.iter().map(row).collect::<String>()
                );
            }
            text.extend(block.notes.iter().map(|note| format!("- {}\n", markdown_text(note))));
            text += if block.notes.is_empty() { "" } else { "\n" };
        }
        text.trim_end().to_owned() + "\n"
    }
}

/// A review tool would otherwise obey a route's links, images and mentions.
fn markdown_text(text: &str) -> String {
    let escape = |c| match c {
        '@' => "@&#8203;".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '#' | '~' | '$' => format!("\\{c}"),
        _ => c.to_string(),
    };
    printable(text).chars().map(escape).collect::<String>().replace("://", "\\://")
}

/// Geometry, which `templates/page.html` draws.
#[derive(Default, Serialize)]
pub struct Plot {
    title: String,
    left: f64,
    height: f64,
    rows: Vec<(f64, String)>,
    columns: Vec<(f64, String)>,
    lines: Vec<String>,
    dots: Vec<(f64, f64)>,
}

/// From values to places, on a logarithmic scale.
fn axis(values: impl Iterator<Item = f64>, from: f64, to: f64) -> Option<(impl Fn(f64) -> f64, f64, f64)> {
    let (least, most) = values
        .filter(|value| value.is_normal() && *value > 0.0)
        .map(|value| (value, value))
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
    let place = move |value: f64| {
        (from + (to - from) * ((value / least).ln() / (most / least).ln()).clamp(0.0, 1.0)).round()
    };
    (most > least).then_some((place, least, most))
}

impl Plot {
    pub fn logarithmic(
        title: &str,
        points: &[(f64, Estimate)],
        spell_x: fn(f64) -> String,
        spell_y: fn(f64) -> String,
    ) -> Option<Plot> {
        let (left, height) = (60.0, 260.0);
        let (x, least_x, most_x) = axis(points.iter().map(|point| point.0), left, RIGHT)?;
        let (y, least_y, most_y) = axis(points.iter().map(|point| point.1.value), height - 8.0, 8.0)?;
        let powers = |step: f64, least, most| {
            (0..40).map(move |power| step.powi(power)).filter(move |value| (least..=most).contains(value))
        };
        let dots: Vec<_> = points.iter().map(|point| (x(point.0), y(point.1.value))).collect();
        Some(Plot {
            title: title.into(),
            rows: powers(2.0, least_y, most_y).map(|value| (y(value), spell_y(value))).collect(),
            columns: powers(4.0, least_x, most_x).map(|value| (x(value), spell_x(value))).collect(),
            lines: vec![dots.iter().map(|(x, y)| format!("{x},{y} ")).collect()],
            dots,
            left,
            height,
        })
    }

    /// A row for each ratio, with its interval as a line.
    pub fn ratios(title: &str, ratios: &[(String, Estimate)]) -> Option<Plot> {
        let (left, step) = (210.0, 17.0);
        let values = ratios
            .iter()
            .flat_map(|(_, ratio)| [ratio.low.max(ratio.value / 2.0), ratio.high.min(ratio.value * 2.0)]);
        let (x, least, most) =
            axis(values.chain([0.89, 1.11]), left, RIGHT).filter(|_| !ratios.is_empty())?;
        let marks = [0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0, 10.0].into_iter();
        let apart =
            |mark: &f64| (least..=most).contains(mark) && (*mark == 1.0 || (x(*mark) - x(1.0)).abs() > 30.0);
        let rows = || ratios.iter().zip((0..).map(|row| 10.0 + step * f64::from(row)));
        Some(Plot {
            title: printable(title),
            left,
            height: step * ratios.len() as f64 + 4.0,
            rows: rows().map(|((name, _), y)| (y, printable(name))).collect(),
            columns: marks.filter(apart).map(|mark| (x(mark), format!("{}×", figure(mark)))).collect(),
            lines: rows()
                .map(|((_, ratio), y)| format!("{},{y} {},{y}", x(ratio.low), x(ratio.high)))
                .collect(),
            dots: rows().map(|((_, ratio), y)| (x(ratio.value), y)).collect(),
        })
    }
}
