//! Folded stacks, and the SVG that inferno draws from them.

use super::printable;
use crate::analysis::{Profile, Weight};
use crate::model::{Event, FrameKind};
use anyhow::Result;
use inferno::flamegraph::color::{Color, PaletteMap};
use inferno::flamegraph::{Options, TextTruncateDirection, from_lines};
use std::collections::BTreeMap;

/// Private-use characters that carry `;` and `#` through inferno, for which they are syntax.
const SEMICOLON: &str = "\u{e000}";
const HASH: &str = "\u{e001}";

/// Each stack, from its thread's name to its leaf, with its weight. `spell` gets no kind for what is not a frame.
fn fold(
    profile: &Profile,
    mut spell: impl FnMut(String, Option<FrameKind>) -> String,
) -> BTreeMap<String, u64> {
    let mut lines = BTreeMap::new();
    for trace in &profile.traces {
        let mut names = vec![spell(printable(trace.thread), None)];
        names.extend(trace.cut.map(|cut| spell(format!("[cut: {}]", cut.describe().0), None)));
        names.extend(trace.frames.iter().map(|frame| spell(printable(&frame.label()), Some(frame.kind))));
        *lines.entry(names.join(";")).or_default() += trace.weight;
    }
    lines
}

/// The format has no way to quote its separator, so a `;` in a name becomes `:`.
pub fn folded(profile: &Profile) -> String {
    let lines = fold(profile, |name, _| name.replace(';', ":"));
    lines.iter().map(|(stack, weight)| format!("{stack} {weight}\n")).collect()
}

pub fn describe(profile: &Profile) -> String {
    let Event { name, source, .. } = profile.event;
    let what = match source.as_ref().filter(|source| *source != name) {
        _ if name == Event::CPU_TIME => "CPU time".into(),
        Some(source) => format!("{name}, from {source}"),
        None => name.clone(),
    };
    let by = if profile.by == Weight::Latency { ", by cycles waited" } else { "" };
    let uncounted = profile.event.caveats.iter().any(|caveat| caveat.contains("no count"));
    let bias = if uncounted { ", filtered by the hardware" } else { "" };
    printable(&format!("{what}{by}: {} samples{bias}", profile.samples()))
}

pub fn unit<'p>(profile: &Profile<'p>) -> &'p str {
    match profile.event.name.as_str() {
        _ if profile.by == Weight::Latency => "cycles",
        Event::CPU_TIME => "ns",
        name => name,
    }
}

/// A colour for the kind, in a shade that the name picks.
fn colour(name: &str, kind: Option<FrameKind>) -> Color {
    let shade = (crc32fast::hash(name.as_bytes()) % 45) as u8;
    let (r, g, b) = match kind {
        None => (200, 200, 200),
        Some(FrameKind::Native) => (245, 140 + shade, 70 + shade),
        Some(FrameKind::Kernel) => (120 + shade, 165 + shade, 240),
    };
    Color { r, g, b }
}

pub fn svg(profile: &Profile, title: &str) -> Result<String> {
    let mut palette = PaletteMap::default();
    let lines = fold(profile, |name, kind| {
        // inferno hides these endings. They part equal names of different kinds, and keep a last word from being read as a count.
        let ending = if kind == Some(FrameKind::Kernel) { "_[k]" } else { "_[w]" };
        let spelt = name.replace(';', SEMICOLON).replace('#', HASH) + ending;
        palette.insert(&spelt, colour(&name, kind));
        spelt
    });
    palette.insert("", colour("", None));
    let lines: Vec<String> = lines.iter().map(|(stack, weight)| format!("{stack} {weight}")).collect();
    let mut options = Options::default();
    options.title = printable(title);
    options.subtitle = Some(describe(profile));
    options.count_name = printable(unit(profile));
    options.palette_map = Some(&mut palette);
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.min_width = 0.05;
    let mut svg = Vec::new();
    from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(String::from_utf8(svg)?.replace(SEMICOLON, ";").replace(HASH, "#"))
}
