//! Implements `cachelens symbolize`, which writes a copy of a recording with its stripped code named.

use super::inputs::SymbolArgs;
use super::output::{progress, say, warn};
use crate::model::BinaryBuild;
use crate::store::{self, Writer};
use anyhow::{Result, ensure};
use std::path::PathBuf;

const EXAMPLES: &str = "Examples:
  cachelens symbolize edge.clens --debug-dir target/release -o named.clens
  DEBUGINFOD_URLS=https://debuginfod.debian.net cachelens symbolize edge.clens -o named.clens";

/// Name a recording's stripped code from debug files, and keep the names in a copy
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// The recording to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    symbols: SymbolArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (mut namer, mut recording) = (args.symbols.namer()?, store::read(&args.file)?);
    let shown = args.file.display();
    // A file that is still being written, or that a later release could read further, would lose its end.
    if let Some(why) = recording.damage {
        let is_input = args.output.canonicalize().ok() == args.file.canonicalize().ok();
        ensure!(!is_input, "{shown}: {why}, so a copy would lose its end; give -o another name");
        warn(&format!("{shown}: {why}; the copy has its first {} windows", recording.windows.len()));
    }
    ensure!(
        !recording.binaries.is_empty(),
        "{shown} has no build ids; record again with this release, from binaries that were linked with --build-id"
    );
    let mut writer = Writer::create(&args.output, args.force)?;
    progress("looking for debug files");
    let outcome = namer.name(&mut recording);
    namer.warnings.iter().for_each(|warning| warn(warning));
    for BinaryBuild { name, build_id } in &outcome.missing {
        warn(&format!("found no debug file for {name}, whose build id is {build_id}"));
    }
    ensure!(
        !outcome.named.is_empty() || outcome.missing.is_empty(),
        "found none of the debug files; give their folder with --debug-dir, or a server in DEBUGINFOD_URLS"
    );
    writer.write_all(recording)?;
    writer.keep()?;
    let named: Vec<_> = outcome.named.iter().map(|binary| binary.name.as_str()).collect();
    let named =
        if named.is_empty() { "all had names already".into() } else { format!("named {}", named.join(", ")) };
    say(&format!("wrote {}: {named}", args.output.display()));
    Ok(())
}
