//! The report as plain text.

use super::latency::Heat;
use super::view::{Block, View};
use crate::analysis::Report;

pub fn report(report: &Report) -> String {
    let view = View::new(report);
    let mut text = view.findings.join("\n") + "\n";
    text.extend(view.comparison.iter().map(block));
    for group in &view.groups {
        text += &format!("\n== {} ==\n", group.title);
        text.extend(group.costs.iter().chain(&group.sensitivity).chain(&group.latency).map(block));
        text.extend(group.heatmaps.iter().map(heatmap));
        text.extend(group.samples.iter().chain(&group.gaps).map(block));
    }
    text.extend(view.published.iter().map(block));
    text
}

fn heatmap(heat: &Heat) -> String {
    const SHADES: [char; 5] = [' ', '░', '▒', '▓', '█'];
    let cell = |shade: &Option<f64>| shade.map_or('·', |shade| SHADES[(shade * 4.0).ceil() as usize]);
    let row = |(label, cells): &(String, Vec<Option<f64>>)| {
        format!("  {label:>8} |{}|\n", cells.iter().map(cell).collect::<String>())
    };
    let rows: String = heat.rows.iter().map(row).collect();
    format!(
        "\n{}\n{rows}  From 0 to {}. Darker is more requests, and · was not measured.\n",
        heat.title, heat.end
    )
}

pub(super) fn block(block: &Block) -> String {
    let table = block.table.as_ref().map(ToString::to_string).unwrap_or_default();
    let notes: String = block.notes.iter().map(|note| format!("  {note}\n")).collect();
    format!("\n{}\n{table}{notes}", block.title)
}

/// What an experiment found, and what it did to its target.
pub fn findings(report: &Report) -> String {
    let disturbances =
        report.groups.iter().filter_map(|group| super::cache::disturbance(group.sensitivity.as_ref()?));
    View::new(report).findings.into_iter().chain(disturbances).map(|line| line + "\n").collect()
}
