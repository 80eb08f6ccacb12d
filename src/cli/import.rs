use super::output::say;
use super::recorder::parse_label;
use crate::model::{Host, Meta};
use crate::profiles::Profiles;
use crate::store::{self, Writer};
use anyhow::{Result, ensure};
use std::path::PathBuf;

const EXAMPLES: &str = "Examples:
  cachelens import perf.data -o old.clens
  perf script | cachelens import - -o old.clens";

/// Turn perf.data, `perf script` text or folded stacks into a recording
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The file, or - for standard input
    input: PathBuf,
    /// The recording to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// What folded stacks count, since they do not say
    #[arg(short, long, default_value = "samples")]
    event: String,
    /// A label to keep with the recording
    #[arg(long, value_name = "K=V", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// The generation of the host that was recorded
    #[arg(long, value_name = "NAME")]
    generation: Option<String>,
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let same = args.input.canonicalize().is_ok_and(|input| args.output.canonicalize().ok() == Some(input));
    ensure!(!same, "{} is the input, and would be lost; choose another name", args.output.display());
    let generation =
        args.generation.map(|name| profiles.generation(&name).map(|known| known.name.clone())).transpose()?;
    let host = Host { cpu: "unknown CPU".into(), generation, ..Host::default() };
    let meta = Meta { host, labels: args.label.into_iter().collect(), ..Meta::fresh() };
    let mut writer = Writer::create(&args.output, args.force)?;
    let samples = store::import(&args.input, meta, &args.event, profiles, &mut writer)?;
    writer.keep()?;
    say(&format!("wrote {}: {samples} samples", args.output.display()));
    Ok(())
}
