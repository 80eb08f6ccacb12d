//! Turns a profile into folded stacks, and into a flamegraph SVG that the inferno crate draws from them.

mod difference;

use super::document::Flamegraph;
use super::printable;
use crate::analysis::{NormalisedBy, Profile, Scale, Trace, Weight};
use crate::model::{Event, Frame, FrameKind};
use anyhow::Result;
use difference::Difference;
use inferno::flamegraph::color::{Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection, from_lines};
use std::collections::{BTreeMap, HashMap, HashSet};

/// Private-use characters that carry `;` and `#` through inferno, for which they are syntax.
const SEMICOLON: &str = "\u{e000}";
const HASH: &str = "\u{e001}";
/// Boxes narrower than this percentage of the graph are left out, which is one pixel in 2,000. The value is a
/// judgement: a lower one would swell the SVG with boxes that show only on zooming in.
const MIN_WIDTH_PERCENT: f64 = 0.05;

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

/// The text of one box. Its kind is `None` for a thread's name, and for the `[cut: …]` marker of a truncated
/// stack.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Name {
    text: String,
    kind: Option<FrameKind>,
}

#[derive(Clone, Copy, Default)]
struct Weights {
    /// The baseline's weight, scaled to match.
    before: f64,
    after: u64,
}

impl Weights {
    fn add(&mut self, other: Weights) {
        self.before += other.before;
        self.after += other.after;
    }
}

/// The weights of each distinct stack.
type Folded = BTreeMap<Vec<Name>, Weights>;

fn fold(profile: &Profile, layout: &Layout) -> Folded {
    // A Lua function's label includes its line, which an edit can change. A baseline label that the profile
    // lacks is therefore matched without its line.
    let frames = profile.traces.iter().flat_map(|trace| &trace.frames);
    let lua: HashSet<&Frame> = frames.filter(|frame| frame.kind == FrameKind::Lua).copied().collect();
    let labels: BTreeMap<_, _> =
        lua.iter().map(|frame| (frame.label(), frame.label_across_builds())).collect();
    let moved: HashMap<_, _> = labels.iter().map(|(label, lasting)| (lasting, label)).collect();
    let label = |frame: &Frame| match frame.label() {
        label if frame.kind != FrameKind::Lua || labels.contains_key(&label) => label,
        label => moved.get(&frame.label_across_builds()).map_or(label, |&found| found.clone()),
    };
    let stack_of = |trace: &Trace| {
        let name = |text: &str, kind| Name { text: printable(text), kind };
        let mut names = vec![name(trace.thread, None)];
        names.extend(trace.cut.map(|cut| name(&cut.label(), None)));
        names.extend(trace.frames.iter().map(|frame| name(&label(frame), Some(frame.kind))));
        if layout.inverted {
            names.reverse();
        }
        names
    };
    let mut stacks = Folded::new();
    if let Some(Baseline { profile, scale }) = layout.baseline {
        for trace in &profile.traces {
            stacks.entry(stack_of(trace)).or_default().before += trace.weight as f64 * scale.factor;
        }
    }
    for trace in &profile.traces {
        stacks.entry(stack_of(trace)).or_default().after += trace.weight;
    }
    stacks
}

/// Returns a line for each distinct stack: `STACK WEIGHT`, or `STACK BASELINE_WEIGHT WEIGHT` with a baseline.
/// The format can't quote its separator, so a `;` in a name becomes `:`.
pub fn folded(profile: &Profile, layout: &Layout) -> String {
    let mut lines = BTreeMap::<String, Weights>::new();
    for (stack, weights) in fold(profile, layout) {
        let names: Vec<_> = stack.iter().map(|name| name.text.replace(';', ":")).collect();
        lines.entry(names.join(";")).or_default().add(weights);
    }
    let line = |(stack, Weights { before, after })| match layout.baseline {
        Some(_) => format!("{stack} {before:.0} {after}\n"),
        None => format!("{stack} {after}\n"),
    };
    lines.into_iter().map(line).collect()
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

fn legend(layout: &Layout) -> &'static str {
    match layout.baseline.map(|baseline| baseline.scale.per) {
        Some(NormalisedBy::Request) => "Purple is new. Red grew and blue shrank, per request.",
        Some(NormalisedBy::Second) => "Purple is new. Red grew and blue shrank, per second.",
        Some(NormalisedBy::Whole) => "Purple is new. Red grew and blue shrank, as a share of the whole.",
        None => "Lua is green, native code orange, the kernel blue.",
    }
}

fn draw(profile: &Profile, layout: &Layout, options: Options) -> Result<String> {
    let stacks = fold(profile, layout);
    let difference = layout.baseline.map(|_| Difference::of(&stacks));
    let mut palette = PaletteMap::default();
    let mut lines = Vec::new();
    for (stack, weights) in stacks.iter().filter(|(_, weights)| weights.after > 0) {
        let names = stack.iter().enumerate().map(|(depth, Name { text, kind })| {
            let change = difference.as_ref().map(|difference| difference.change(&stack[..=depth]));
            // inferno hides these endings. They keep apart frames of different kinds that share a name, and
            // stop a name's last word from being read as a count.
            let ending = match kind {
                Some(FrameKind::Kernel) => "_[k]",
                Some(FrameKind::Lua) => "_[j]",
                _ => "_[w]",
            };
            let suffix = change.as_ref().map_or("", |change| &change.suffix);
            let escaped = text.replace(';', SEMICOLON).replace('#', HASH) + suffix + ending;
            palette.insert(&escaped, change.map_or(colour(text, *kind), |change| change.colour));
            escaped
        });
        lines.push(format!("{} {}", Vec::from_iter(names).join(";"), weights.after));
    }
    palette.insert("", colour("", None));
    let mut options = options;
    options.count_name = printable(unit(profile));
    options.palette_map = Some(&mut palette);
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.min_width = MIN_WIDTH_PERCENT;
    let mut svg = Vec::new();
    from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(String::from_utf8(svg)?.replace(SEMICOLON, ";").replace(HASH, "#"))
}

pub fn svg(profile: &Profile, title: &str, layout: &Layout) -> Result<String> {
    let mut options = Options::default();
    options.title = printable(title);
    options.subtitle = Some(format!("{}. {}", describe(profile), legend(layout)));
    options.direction = if layout.inverted { Direction::Inverted } else { Direction::Straight };
    draw(profile, layout, options)
}

/// Draws the SVG for an HTML page, with no title and no XML prologue. Its root is at the top, where a reader
/// who scrolls down meets it first.
pub fn embed(profile: &Profile, layout: &Layout) -> Result<Flamegraph> {
    let mut options = Options::default();
    options.title = String::new();
    options.direction = Direction::Inverted;
    let svg = draw(profile, layout, options)?;
    let svg = &svg[svg.find("<svg").unwrap_or(0)..];
    let height = svg.split("height=\"").nth(1).and_then(|rest| rest.split('"').next()?.parse().ok());
    // A hidden iframe has no width to fit text to, so the SVG's script is patched to wait until it is shown.
    let fit_to_width = "update_for_width_change = function() {";
    let wait = "if (!svg.width.baseVal.value) return requestAnimationFrame(update_for_width_change);";
    let svg = svg
        .replacen("init(evt)", "innerWidth ? init() : addEventListener('resize', init, {once: true})", 1)
        .replacen(fit_to_width, &format!("{fit_to_width} {wait}"), 1);
    let (title, legend) = (describe(profile), legend(layout));
    Ok(Flamegraph { title, legend, height_px: height.unwrap_or(600), svg })
}
