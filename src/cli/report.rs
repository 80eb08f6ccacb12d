//! Implements `cachelens report`, which analyses recordings and prints the result as text, JSON or HTML.

use super::inputs::Inputs;
use super::output::{print_document, print_json, save};
use crate::analysis::{Report, ReportBuilder};
use crate::model::did_you_mean;
use crate::model::units::key;
use crate::profiles::{Generation, Profiles};
use crate::render;
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::path::PathBuf;

const EXAMPLES: &str = "Examples:
  cachelens report nginx.clens
  cachelens report nginx.clens --full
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
    /// Print every figure, and not only one screen
    #[arg(long, conflicts_with_all = ["json", "html"])]
    full: bool,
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
    args.shown.show(Inputs::Paths(&args.files), profiles)
}

impl ReportArgs {
    /// Analyses the recordings, with any `--what-if` hosts added, and writes the report in the chosen format.
    pub fn show(self, inputs: Inputs, mut profiles: Profiles) -> Result<()> {
        let needs_experiment = !self.what_if.is_empty();
        for host in self.what_if {
            ensure!(
                profiles.generation(&host.name).is_err(),
                "there is already a host named `{}`; give this one another name=",
                host.name
            );
            profiles.generations.push(host);
        }
        let mut builder = ReportBuilder::new(self.by.as_deref(), &profiles);
        let (mut labels, mut has_experiment) = (BTreeSet::new(), false);
        let unreadable = inputs.visit(|recording| {
            labels.extend(recording.meta.all_labels().into_keys());
            has_experiment |= recording.meta.experiment.is_some();
            builder.add(recording);
        })?;
        ensure!(
            has_experiment || !needs_experiment,
            "--what-if needs the recording of an experiment; make one with `cachelens sensitivity`"
        );
        if let Some(label) = &self.by {
            ensure!(
                labels.contains(&key(label)),
                "no recording has `{label}`; {}",
                did_you_mean(label, labels)
            );
        }
        let report = Report { unreadable, ..builder.finish() };
        match self.html {
            Some(path) => save(&path, render::report::html(&report)?.as_bytes()),
            None if self.json => print_json(&report),
            None if self.full => print_document(&render::report::full(&report)),
            None => print_document(&render::report::brief(&report)),
        }
    }
}
