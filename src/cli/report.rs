//! Implements `cachelens report`, which analyses recordings and prints the result as text, JSON or HTML.

use super::capture::parse_duration;
use super::inputs::{Inputs, SymbolArgs};
use super::output::{print_document, print_json, save};
use crate::analysis::{Report, ReportBuilder};
use crate::model::did_you_mean;
use crate::model::units::key;
use crate::profiles::{Profiles, WhatIf};
use crate::{render, store};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  cachelens report nginx.clens
  cachelens report nginx.clens --full
  cachelens report recordings/ --html report.html
  cachelens report cache.clens --what-if base=gen13,smt=off,ipc=1.4 --latency-limit 5ms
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
    #[command(flatten)]
    symbols: SymbolArgs,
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
    /// Project onto another host: `base` with any of workers, smt, domains and cache-lost; or cores, l2 for each core and l3 in all, and perhaps threads and l3-domains. Both take name, clock, ipc, bandwidth and watts
    #[arg(long, value_name = "KEY=VALUE,…", value_parser = WhatIf::parse)]
    what_if: Vec<WhatIf>,
    /// Count a host's requests within this p99 [default: the recorded host's, at 85% utilisation]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    latency_limit: Option<Duration>,
    /// Take a generation's curve of latency against bandwidth from a recording of `host --measure`
    #[arg(long, value_name = "FILE")]
    memory: Vec<PathBuf>,
}

pub fn run(args: Args, profiles: Profiles) -> Result<()> {
    args.shown.show(Inputs::Paths(&args.files, &args.symbols), profiles)
}

fn use_measured_memory(path: &Path, profiles: &mut Profiles) -> Result<()> {
    let meta = store::read(path)?.meta;
    let generation = meta
        .host
        .generation
        .context("its host is of no known generation; measure again with --generation")?;
    profiles.set_loaded_latency(&generation, &meta.memory.unwrap_or_default())
}

impl ReportArgs {
    /// Analyses the recordings, with any `--what-if` hosts added, and writes the report in the chosen format.
    pub fn show(self, inputs: Inputs, mut profiles: Profiles) -> Result<()> {
        let needs_experiment = !self.what_if.is_empty();
        for path in &self.memory {
            use_measured_memory(path, &mut profiles)
                .with_context(|| format!("can't use {}", path.display()))?;
        }
        for what_if in &self.what_if {
            profiles.generations.push(what_if.host(&profiles).context("bad --what-if")?);
        }
        profiles.latency_limit_ns = self.latency_limit.map(|limit| limit.as_nanos() as f64);
        let mut builder = ReportBuilder::new(self.by.as_deref(), &profiles);
        let (mut labels, mut has_experiment) = (BTreeSet::new(), false);
        let unreadable = inputs.visit(|recording| {
            labels.extend(recording.meta.all_labels().into_keys());
            has_experiment |= recording.meta.experiment.is_some() || recording.meta.watching.is_some();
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
