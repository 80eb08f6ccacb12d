//! Folded stacks, and the SVG that inferno draws from them.

use super::document::Flamegraph;
use super::printable;
use crate::analysis::{Per, Profile, Scale, Trace, Weight};
use crate::model::{Event, FrameKind};
use anyhow::Result;
use inferno::flamegraph::color::{Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection, from_lines};
use std::collections::BTreeMap;

/// Private-use characters that carry `;` and `#` through inferno, for which they are syntax.
const SEMICOLON: &str = "\u{e000}";
const HASH: &str = "\u{e001}";

/// How to lay a profile out.
#[derive(Default)]
pub struct Layout<'p> {
    /// Leaves first, so that a function's callers hang below it.
    pub inverted: bool,
    pub baseline: Option<Baseline<'p>>,
}

/// What a differential flamegraph is drawn against.
#[derive(Clone, Copy)]
pub struct Baseline<'p> {
    pub profile: &'p Profile<'p>,
    pub scale: Scale,
}

/// Each stack with its weight, after the baseline's if there is one. `label` gives a name its text, and gets no kind for
/// a name that is not a frame's.
fn fold(
    profile: &Profile,
    layout: &Layout,
    mut label: impl FnMut(String, Option<FrameKind>) -> String,
) -> Vec<String> {
    #[derive(Default)]
    struct Weights {
        before: u64,
        after: u64,
    }
    let mut stack_of = |trace: &Trace| {
        let mut names = vec![label(printable(trace.thread), None)];
        names.extend(trace.cut.map(|cut| label(format!("[cut: {}]", cut.name()), None)));
        names.extend(trace.frames.iter().map(|frame| label(printable(&frame.label()), Some(frame.kind))));
        if layout.inverted {
            names.reverse();
        }
        names.join(";")
    };
    let mut lines = BTreeMap::<String, Weights>::new();
    for trace in layout.baseline.iter().flat_map(|baseline| &baseline.profile.traces) {
        lines.entry(stack_of(trace)).or_default().before += trace.weight;
    }
    for trace in &profile.traces {
        lines.entry(stack_of(trace)).or_default().after += trace.weight;
    }
    let line = |(stack, Weights { before, after })| match layout.baseline {
        Some(baseline) => format!("{stack} {:.0} {after}", before as f64 * baseline.scale.factor),
        None => format!("{stack} {after}"),
    };
    lines.into_iter().map(line).collect()
}

/// The format has no way to quote its separator, so a `;` in a name becomes `:`.
pub fn folded(profile: &Profile, layout: &Layout) -> String {
    fold(profile, layout, |name, _| name.replace(';', ":")).join("\n") + "\n"
}

fn describe(profile: &Profile) -> String {
    let Event { name, source, .. } = profile.event;
    let what = match source.as_ref().filter(|source| *source != name) {
        _ if name == Event::CPU_TIME => "CPU time".into(),
        _ if name == Event::OFF_CPU => "Time off the CPU".into(),
        _ if name == Event::CACHE_SENSITIVITY => "CPU time that depends on cache".into(),
        Some(source) => format!("{name}, from {source}"),
        None => name.clone(),
    };
    let by = if profile.by == Weight::Latency { ", by cycles waited" } else { "" };
    let bias = if profile.event.is_filtered() { ", filtered by the hardware" } else { "" };
    printable(&format!("{what}{by}: {} samples{bias}", profile.samples()))
}

pub fn unit<'p>(profile: &Profile<'p>) -> &'p str {
    match profile.event.name.as_str() {
        _ if profile.by == Weight::Latency => "cycles",
        Event::CPU_TIME | Event::OFF_CPU | Event::CACHE_SENSITIVITY => "ns",
        name => name,
    }
}

/// A colour for the kind, in a shade that the name picks.
fn colour(name: &str, kind: Option<FrameKind>) -> Color {
    let shade = (crc32fast::hash(name.as_bytes()) % 45) as u8;
    let (r, g, b) = match kind {
        None => (200, 200, 200),
        Some(FrameKind::Native) => (245, 140 + shade, 70 + shade),
        Some(FrameKind::Lua) => (110 + shade, 200 + shade / 2, 120 + shade),
        Some(FrameKind::Kernel) => (120 + shade, 165 + shade, 240),
    };
    Color { r, g, b }
}

pub fn svg(profile: &Profile, title: &str, layout: &Layout) -> Result<String> {
    let mut palette = PaletteMap::default();
    let lines = fold(profile, layout, |name, kind| {
        // inferno hides these endings. They part equal names of different kinds, and keep a last word from being read as a count.
        let ending = match kind {
            Some(FrameKind::Kernel) => "_[k]",
            Some(FrameKind::Lua) => "_[j]",
            _ => "_[w]",
        };
        let spelt = name.replace(';', SEMICOLON).replace('#', HASH) + ending;
        palette.insert(&spelt, colour(&name, kind));
        spelt
    });
    palette.insert("", colour("", None));
    let mut options = Options::default();
    options.title = printable(title);
    let key = match layout.baseline.map(|baseline| baseline.scale.per) {
        Some(Per::Request) => "Red grew and blue shrank, per request",
        Some(Per::Second) => "Red grew and blue shrank, per second",
        Some(Per::Whole) => "Red grew and blue shrank, as a share of the whole",
        None => "Lua is green, native code orange, the kernel blue",
    };
    options.subtitle = Some(format!("{}. {key}.", describe(profile)));
    options.direction = if layout.inverted { Direction::Inverted } else { Direction::Straight };
    options.count_name = printable(unit(profile));
    options.palette_map = Some(&mut palette);
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.min_width = 0.05;
    let mut svg = Vec::new();
    from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(String::from_utf8(svg)?.replace(SEMICOLON, ";").replace(HASH, "#"))
}

/// The SVG without its XML prologue, to go inside a page.
pub fn embed(profile: &Profile, title: &str, layout: &Layout) -> Result<Flamegraph> {
    let svg = svg(profile, title, layout)?;
    let svg = &svg[svg.find("<svg").unwrap_or(0)..];
    let height = svg.split("height=\"").nth(1).and_then(|rest| rest.split('"').next()?.parse().ok());
    Ok(Flamegraph { title: describe(profile), height: height.unwrap_or(600), svg: svg.into() })
}
