//! Implements `cachelens flamegraph`, which writes the stacks of recordings as an SVG, as folded stacks or
//! for pprof.

use super::capture::parse_duration;
use super::inputs::{Inputs, SymbolArgs};
use super::output::{save, warn};
use crate::analysis::{Extent, Filter, Pool, Profile, Scale, Weight};
use crate::model::units::percent;
use crate::model::{Event, Pid, Recording};
use crate::render::flamegraph::{self, Layout};
use crate::render::pprof;
use anyhow::{Context, Result, bail, ensure};
use std::path::PathBuf;
use std::time::Duration;

/// The share of dropped samples that gets a warning, because it could visibly change a box's width.
const NOTABLY_DROPPED: f64 = 0.01;
const EXAMPLES: &str = "Examples:
  cachelens flamegraph nginx.clens -o cpu.svg
  cachelens flamegraph nginx.clens -e l3-misses --route /api -o misses.folded
  cachelens flamegraph cache.clens -e cache-sensitivity -o gained.svg
  cachelens flamegraph new.clens --diff old.clens -o change.svg";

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
    /// Its ending picks the format: .svg, .folded or .pb.gz (pprof)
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
    // A copy has the samples of a miss curve to itself, and its other samples are in the sum already.
    recordings.retain(|recording| {
        !recording.is_copy() || filter.event.as_deref() == Some(Event::CACHE_SENSITIVITY)
    });
    Ok((recordings, extent))
}

impl DrawArgs {
    /// Writes the flamegraph of `inputs`, as a difference from `base_inputs` if there are any.
    /// `other_filters` supplies the filters that are not among these flags.
    pub fn draw(self, inputs: Inputs, base_inputs: Option<Inputs>, other_filters: Filter) -> Result<()> {
        let filter = Filter {
            event: self.event,
            route: self.route,
            weight: self.weight,
            thread: self.thread,
            ..other_filters
        };
        let (recordings, extent) = gather(inputs, &filter)?;
        let base_parts = base_inputs.map(|inputs| gather(inputs, &filter)).transpose()?;
        let profile = Profile::new(&Vec::from_iter(&recordings), &filter)?;
        let dropped = 1.0 - extent.kept_share(&profile);
        if dropped >= NOTABLY_DROPPED {
            warn(&format!("{} of the samples were dropped; record fewer with -F or -c", percent(dropped)));
        }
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
        let layout = Layout { inverted: self.inverted, baseline };

        let title = [Some(&recordings[0].meta.program), filter.route.as_ref(), filter.thread.as_ref()];
        let title = title.into_iter().flatten().cloned().collect::<Vec<_>>().join(" ");
        let name = self.output.to_string_lossy().to_lowercase();
        let bytes = if name.ends_with(".svg") {
            flamegraph::svg(&profile, &title, &layout)?.into()
        } else if name.ends_with(".folded") {
            flamegraph::folded(&profile, &layout).into()
        } else if name.ends_with(".pb.gz") || name.ends_with(".pprof") {
            ensure!(
                base.is_none() && !self.inverted,
                "pprof holds one plain profile; export each, and use `go tool pprof -diff_base`"
            );
            pprof::export(&profile)?
        } else {
            bail!(
                "can't tell the format of {}; end its name in .svg, .folded or .pb.gz",
                self.output.display()
            );
        };
        save(&self.output, &bytes)
    }
}
