//! Turns a profile into folded stacks, and into a flamegraph SVG that the inferno crate draws from them.

use super::document::Flamegraph;
use super::printable;
use crate::analysis::{NormalisedBy, Profile, Scale, Trace, Weight};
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
    /// Whether stacks start from their leaves, so that a function's callers hang below it.
    pub inverted: bool,
    pub baseline: Option<Baseline<'p>>,
}

/// The profile that a differential flamegraph is drawn against, and how to scale its weights to match.
#[derive(Clone, Copy)]
pub struct Baseline<'p> {
    pub profile: &'p Profile<'p>,
    pub scale: Scale,
}

/// Returns a line for each distinct stack: `STACK WEIGHT`, or `STACK BASELINE_WEIGHT WEIGHT` in a
/// differential flamegraph. `label` formats each name in a stack. Its `FrameKind` is `None` for the thread's
/// name, and for the `[cut: …]` marker of a truncated stack.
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

/// Returns the profile as folded stacks. The format can't quote its separator, so a `;` in a name becomes
/// `:`.
pub fn folded(profile: &Profile, layout: &Layout) -> String {
    fold(profile, layout, |name, _| name.replace(';', ":")).join("\n") + "\n"
}

fn describe(profile: &Profile) -> String {
    let Event { name, source, .. } = profile.event;
    let subject = match source.as_ref().filter(|source| *source != name) {
        _ if name == Event::CPU_TIME => "CPU time".into(),
        _ if name == Event::OFF_CPU => "Time off the CPU".into(),
        _ if name == Event::CACHE_SENSITIVITY => "CPU time that depends on cache".into(),
        Some(source) => format!("{name}, from {source}"),
        None => name.clone(),
    };
    let weighting = if profile.by == Weight::Latency { ", by cycles waited" } else { "" };
    let bias = if profile.event.is_filtered() { ", filtered by the hardware" } else { "" };
    printable(&format!("{subject}{weighting}: {} samples{bias}", profile.samples()))
}

/// The unit of the profile's weights.
pub fn unit<'p>(profile: &Profile<'p>) -> &'p str {
    match profile.event.name.as_str() {
        _ if profile.by == Weight::Latency => "cycles",
        Event::CPU_TIME | Event::OFF_CPU | Event::CACHE_SENSITIVITY => "ns",
        name => name,
    }
}

/// Picks a hue by the kind of frame, and a shade by a hash of the name, so that neighbours look different.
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
        // inferno hides these suffixes. They keep apart frames of different kinds that share a name, and stop
        // a name's last word from being read as a count.
        let suffix = match kind {
            Some(FrameKind::Kernel) => "_[k]",
            Some(FrameKind::Lua) => "_[j]",
            _ => "_[w]",
        };
        let escaped = name.replace(';', SEMICOLON).replace('#', HASH) + suffix;
        palette.insert(&escaped, colour(&name, kind));
        escaped
    });
    palette.insert("", colour("", None));
    let mut options = Options::default();
    options.title = printable(title);
    let legend = match layout.baseline.map(|baseline| baseline.scale.per) {
        Some(NormalisedBy::Request) => "Red grew and blue shrank, per request",
        Some(NormalisedBy::Second) => "Red grew and blue shrank, per second",
        Some(NormalisedBy::Whole) => "Red grew and blue shrank, as a share of the whole",
        None => "Lua is green, native code orange, the kernel blue",
    };
    options.subtitle = Some(format!("{}. {legend}.", describe(profile)));
    options.direction = if layout.inverted { Direction::Inverted } else { Direction::Straight };
    options.count_name = printable(unit(profile));
    options.palette_map = Some(&mut palette);
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.min_width = 0.05;
    let mut svg = Vec::new();
    from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(String::from_utf8(svg)?.replace(SEMICOLON, ";").replace(HASH, "#"))
}

/// Draws the SVG without its XML prologue, for embedding in an HTML page.
pub fn embed(profile: &Profile, title: &str, layout: &Layout) -> Result<Flamegraph> {
    let svg = svg(profile, title, layout)?;
    let svg = &svg[svg.find("<svg").unwrap_or(0)..];
    let height = svg.split("height=\"").nth(1).and_then(|rest| rest.split('"').next()?.parse().ok());
    Ok(Flamegraph { title: describe(profile), height: height.unwrap_or(600), svg: svg.into() })
}
