//! Implements `cachelens report`, which analyses recordings and prints the result as text, JSON or HTML.

use super::output::{print, print_json, read_recordings, save};
use crate::analysis::Report;
use crate::model::units::key;
use crate::model::{Recording, did_you_mean};
use crate::profiles::{Generation, Profiles};
use crate::render;
use anyhow::{Result, ensure};
use std::path::PathBuf;

const EXAMPLES: &str = "Examples:
  cachelens report nginx.clens
  cachelens report recordings/ --html report.html
  cachelens report cache.clens --what-if name=gen14,cores=256,l2=1MB,l3=512MB,l3-domains=16";

/// Show request costs and cache sensitivity, by proxy and host generation
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Recordings, or folders of *.clens files
    #[arg(required = true, value_name = "FILE|DIR")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    shown: ReportArgs,
}

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Also divide the groups by this label or host setting
    #[arg(long, value_name = "LABEL")]
    pub by: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write one page that needs no network
    #[arg(long, value_name = "OUT", conflicts_with = "json")]
    html: Option<PathBuf>,
    /// Project onto a host that has no profile: cores, l2 for each core and l3 in all, and perhaps threads, l3-domains and name
    #[arg(long, value_name = "KEY=VALUE,…", value_parser = Generation::what_if)]
    what_if: Vec<Generation>,
}

pub fn run(args: Args, profiles: Profiles) -> Result<()> {
    args.shown.show(&read_recordings(&args.files)?, profiles)
}

impl ReportArgs {
    /// Analyses the recordings, with any `--what-if` hosts added, and writes the report in the chosen format.
    pub fn show(self, files: &[Recording], mut profiles: Profiles) -> Result<()> {
        for host in self.what_if {
            let has_curve = files.iter().any(|recording| recording.meta.experiment.is_some());
            ensure!(
                has_curve,
                "--what-if needs the recording of an experiment; make one with `cachelens sensitivity`"
            );
            ensure!(
                profiles.generation(&host.name).is_err(),
                "there is already a host named `{}`; give this one another name=",
                host.name
            );
            profiles.generations.push(host);
        }
        if let Some(label) = &self.by {
            let known: Vec<_> = files.iter().flat_map(|file| file.meta.all_labels().into_keys()).collect();
            ensure!(
                known.contains(&key(label)),
                "no recording has `{label}`; {}",
                did_you_mean(label, known)
            );
        }
        let report = Report::by(files, self.by.as_deref(), &profiles);
        match self.html {
            Some(path) => save(&path, render::report::html(&report, &report.profiles(files))?.as_bytes()),
            None if self.json => print_json(&report),
            None => print(&render::report::document(&report).terminal()),
        }
    }
}
