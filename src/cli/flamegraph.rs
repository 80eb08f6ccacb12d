use super::output::{read_recordings, save};
use crate::analysis::{Filter, Profile, Weight};
use crate::render::flamegraph;
use anyhow::{Result, bail};
use std::path::PathBuf;

const EXAMPLES: &str = "Examples:
  cachelens flamegraph nginx.clens -o cpu.svg
  cachelens flamegraph nginx.clens -e l3-misses --route /api -o misses.folded";

/// Draw a flamegraph, or write its stacks for another tool
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Recordings, or folders of *.clens files
    #[arg(required = true, value_name = "FILE|DIR")]
    files: Vec<PathBuf>,
    /// Its ending picks the format: .svg or .folded
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The sampled event to draw [default: CPU time]
    #[arg(short, long)]
    event: Option<String>,
    /// What a frame's width means [default: latency for mem-latency, else period]
    #[arg(long, value_enum)]
    weight: Option<Weight>,
    /// Only this route
    #[arg(long)]
    route: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let files = read_recordings(&args.files)?;
    let recordings: Vec<_> = files.iter().map(|file| &file.1).collect();
    let title = [Some(&recordings[0].meta.program), args.route.as_ref()]
        .into_iter()
        .flatten()
        .cloned()
        .collect::<Vec<_>>();
    let profile =
        Profile::new(&recordings, &Filter { event: args.event, route: args.route, weight: args.weight })?;
    let name = args.output.to_string_lossy().to_lowercase();
    let text = match name.rsplit('.').next() {
        Some("svg") => flamegraph::svg(&profile, &title.join(" "))?,
        Some("folded") => flamegraph::folded(&profile),
        _ => bail!("can't tell the format of {}; end its name in .svg or .folded", args.output.display()),
    };
    save(&args.output, text.as_bytes())
}
