use super::output::{print, print_json, read_recordings, save};
use crate::analysis::Report;
use crate::profiles::Profiles;
use crate::render::{html, terminal};
use anyhow::Result;
use std::path::PathBuf;

const EXAMPLES: &str = "Examples:
  cachelens report nginx.clens
  cachelens report recordings/ --html report.html";

/// Show request costs and cache sensitivity, by proxy and host generation
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Recordings, or folders of *.clens files
    #[arg(required = true, value_name = "FILE|DIR")]
    files: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write one page that needs no network
    #[arg(long, value_name = "OUT", conflicts_with = "json")]
    html: Option<PathBuf>,
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let files = read_recordings(&args.files)?;
    let report = Report::new(&files, profiles);
    match args.html {
        Some(path) => save(
            &path,
            html::report(&report, &files.iter().map(|file| &file.1).collect::<Vec<_>>())?.as_bytes(),
        ),
        None if args.json => print_json(&report),
        None => print(&terminal::report(&report)),
    }
}
