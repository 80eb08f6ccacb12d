//! Implements `cachelens flamegraph`, which writes the stacks of recordings as an SVG, as folded stacks or
//! in another profiler's format.

use super::capture::parse_duration;
use super::inputs::{Inputs, SymbolArgs};
use super::output::{save, warn};
use crate::analysis::{Extent, Filter, Pool, Profile, Scale, Weight};
use crate::model::units::percent;
use crate::model::{Event, EventUse, Pid, Recording};
use crate::render::export::{self, firefox, otlp::Otlp, pprof};
use crate::render::flamegraph::{self, Layout};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The share of dropped samples that gets a warning, because it could visibly change a box's width.
const NOTABLY_DROPPED: f64 = 0.01;
const EXAMPLES: &str = "Examples:
  cachelens flamegraph nginx.clens -o cpu.svg
  cachelens flamegraph nginx.clens -e l3-misses --route /api -o misses.folded
  cachelens flamegraph cache.clens -e cache-sensitivity -o gained.svg
  cachelens flamegraph new.clens --diff old.clens -o change.svg
  cachelens flamegraph nginx.clens -o timeline.json.gz";

/// Draw a flamegraph, or write its stacks for another tool
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Recordings, or folders of *.clens files
    #[arg(required = true, value_name = "FILE|DIR")]
    files: Vec<PathBuf>,
    /// Colour each frame by its change from this baseline, per request
    #[arg(long, value_name = "BASE")]
    diff: Vec<PathBuf>,
    #[command(flatten)]
    symbols: SymbolArgs,
    #[command(flatten)]
    drawn: DrawArgs,
    /// Only these processes
    #[arg(short, long, value_delimiter = ',', value_name = "PID[,PID]", help_heading = "Filters")]
    pid: Vec<Pid>,
    /// Only from this long after the recording began
    #[arg(long, value_name = "TIME", value_parser = parse_offset, help_heading = "Filters")]
    from: Option<Duration>,
    /// Only until this long after it began
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Filters")]
    to: Option<Duration>,
}

#[derive(clap::Args)]
pub struct DrawArgs {
    /// Its ending picks the format: .svg, .folded, .pb.gz (pprof), .otlp (OpenTelemetry), or .json or .json.gz (Firefox Profiler)
    #[arg(short, long, value_name = "OUT", default_value = "flamegraph.svg")]
    output: PathBuf,
    /// The sampled event to draw [default: CPU time]
    #[arg(short, long)]
    event: Option<String>,
    /// What a frame's width means [default: latency for mem-latency, else period]
    #[arg(long, value_enum)]
    weight: Option<Weight>,
    /// Start from the leaves, with their callers below
    #[arg(long)]
    inverted: bool,
    /// Only this route
    #[arg(long, help_heading = "Filters")]
    route: Option<String>,
    /// Only the threads with this name, or the one with this id
    #[arg(long, value_name = "NAME|TID", help_heading = "Filters")]
    thread: Option<String>,
}

/// Parses a time from the start of a recording. Unlike a duration, it may be zero.
fn parse_offset(text: &str) -> Result<Duration, &'static str> {
    if text.trim_end_matches(['m', 's']).parse() == Ok(0.0) {
        Ok(Duration::ZERO)
    } else {
        parse_duration(text)
    }
}

pub fn run(args: Args) -> Result<()> {
    let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
    let from_ns = args.from.map_or(0, nanoseconds);
    let to_ns = args.to.map(nanoseconds);
    ensure!(to_ns.is_none_or(|to_ns| from_ns < to_ns), "--from is not before --to; swap them");
    let base = (!args.diff.is_empty()).then_some(Inputs::Paths(&args.diff, &args.symbols));
    let filter = Filter { pids: args.pid, from_ns, to_ns, ..Filter::default() };
    args.drawn.draw(Inputs::Paths(&args.files, &args.symbols), base, filter)
}

/// Adds up the samples that `filter` admits, and the requests and time that they stand for.
fn gather(inputs: Inputs, filter: &Filter) -> Result<(Vec<Recording>, Extent)> {
    let (mut pool, mut extent) = (Pool::default(), Extent::default());
    inputs.visit(|recording| {
        pool.add(recording, filter);
        if !recording.is_copy() {
            extent.add(recording, filter);
        }
    })?;
    let mut recordings = pool.into_recordings();
    // The pool and fleet queries keep copies of single recordings for their miss curves. Only a copy's
    // cache-sensitivity samples count, since its others are in the sum already.
    recordings.retain(|recording| {
        !recording.is_copy() || filter.event.as_deref() == Some(Event::CACHE_SENSITIVITY)
    });
    Ok((recordings, extent))
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Svg,
    Folded,
    Pprof,
    Otlp,
    Firefox,
    FirefoxCompressed,
}

impl Format {
    const ENDINGS: [(&str, Format); 7] = [
        (".svg", Format::Svg),
        (".folded", Format::Folded),
        (".pb.gz", Format::Pprof),
        (".pprof", Format::Pprof),
        (".otlp", Format::Otlp),
        (".json", Format::Firefox),
        (".json.gz", Format::FirefoxCompressed),
    ];

    fn of(path: &Path) -> Result<Format> {
        let name = path.to_string_lossy().to_lowercase();
        let found = Format::ENDINGS.into_iter().find(|(ending, _)| name.ends_with(ending));
        found.map(|(_, format)| format).with_context(|| {
            format!(
                "can't tell the format of {}; end its name in .svg, .folded, .pb.gz, .otlp or .json.gz",
                path.display()
            )
        })
    }
}

fn warn_if_dropped(kept_share: f64) {
    let dropped = 1.0 - kept_share;
    if dropped >= NOTABLY_DROPPED {
        warn(&format!("{} of the samples were dropped; record fewer with -F or -c", percent(dropped)));
    }
}

/// Exports an OTLP profile for each recording that has a matching sample, and fails if none has.
fn to_otlp(inputs: Inputs, filter: &Filter) -> Result<Vec<u8>> {
    let (mut otlp, mut why_empty) = (Otlp::default(), anyhow::anyhow!("there is no recording"));
    let mut least_kept = 1.0;
    inputs.visit(|recording| match Profile::new(&[recording], filter) {
        // A copy that a fleet query returned for its miss curve has its CPU samples in the sums already.
        Ok(profile) if recording.is_copy() && profile.event.usage != EventUse::Experiment => {}
        Ok(profile) => {
            let extent = Extent::of([recording], filter);
            least_kept = extent.kept_share(&profile).min(least_kept);
            otlp.add(&profile, extent.time_range());
        }
        Err(error) => why_empty = error,
    })?;
    warn_if_dropped(least_kept);
    otlp.finish().ok_or(why_empty)
}

fn to_firefox(inputs: Inputs, filter: &Filter) -> Result<Vec<u8>> {
    let mut recordings = Vec::new();
    inputs.visit(|recording| recordings.push(recording.clone()))?;
    let profile = Profile::new(&Vec::from_iter(&recordings), filter)?;
    ensure!(
        profile.event.usage == EventUse::Sampled && filter.weight != Some(Weight::Latency),
        "a timeline shows samples as they were taken, so it can't weigh them by cache or latency; write an .svg"
    );
    warn_if_dropped(Extent::of(&recordings, filter).kept_share(&profile));
    firefox::export(&recordings, profile.event, filter)
}

/// Adds the recordings up into one profile, and writes that as a picture, as folded stacks or for pprof.
fn to_sum(
    format: Format,
    inputs: Inputs,
    base_inputs: Option<Inputs>,
    filter: &Filter,
    inverted: bool,
) -> Result<Vec<u8>> {
    let (recordings, extent) = gather(inputs, filter)?;
    let base_parts = base_inputs.map(|inputs| gather(inputs, filter)).transpose()?;
    let profile = Profile::new(&Vec::from_iter(&recordings), filter)?;
    warn_if_dropped(extent.kept_share(&profile));
    let base_filter =
        Filter { event: Some(profile.event.name.clone()), weight: Some(profile.by), ..filter.clone() };
    let base = base_parts.as_ref().map(|(recordings, base_extent)| {
        Profile::new(&Vec::from_iter(recordings), &base_filter).map(|base| (base, base_extent))
    });
    let base = base.transpose().context("in the baseline")?;
    let baseline = base.as_ref().map(|(base, base_extent)| flamegraph::Baseline {
        profile: base,
        scale: Scale::new(base, base_extent, &profile, &extent),
    });
    let layout = Layout { inverted, baseline };
    let title = [Some(&recordings[0].meta.program), filter.route.as_ref(), filter.thread.as_ref()];
    let title = title.into_iter().flatten().cloned().collect::<Vec<_>>().join(" ");
    Ok(match format {
        Format::Svg => flamegraph::svg(&profile, &title, &layout)?.into(),
        Format::Folded => flamegraph::folded(&profile, &layout).into(),
        _ => pprof::export(&profile, extent.time_range())?,
    })
}

impl DrawArgs {
    /// Writes the flamegraph of `inputs`, as a difference from `base_inputs` if there are any.
    /// `other_filters` supplies the filters that are not among these flags.
    pub fn draw(self, inputs: Inputs, base_inputs: Option<Inputs>, other_filters: Filter) -> Result<()> {
        let DrawArgs { output, event, weight, inverted, route, thread } = self;
        let (format, filter) =
            (Format::of(&output)?, Filter { event, route, weight, thread, ..other_filters });
        ensure!(
            matches!(format, Format::Svg | Format::Folded) || base_inputs.is_none() && !inverted,
            "this format holds one plain profile; export each side, and compare or invert them in the viewer, as with `go tool pprof -diff_base`"
        );
        let bytes = match format {
            Format::Svg | Format::Folded | Format::Pprof => {
                to_sum(format, inputs, base_inputs, &filter, inverted)?
            }
            Format::Otlp => to_otlp(inputs, &filter)?,
            Format::Firefox => to_firefox(inputs, &filter)?,
            Format::FirefoxCompressed => export::gzip(&to_firefox(inputs, &filter)?)?,
        };
        save(&output, &bytes)
    }
}
