//! Implements `cachelens compare`. A side is a set of recordings and CSV figures: one side is the baseline,
//! and the others are candidates. The gate judges each candidate by a policy's limits, and sets the exit
//! status.

use super::inputs::{SymbolArgs, read_recordings};
use super::output::{print_document, print_json, save, warn};
use super::{FAILED, INCONCLUSIVE};
use crate::analysis::compare::{Comparison, ProfileChange, Side, Verdict};
use crate::model::{OutsideFigure, Recording, did_you_mean};
use crate::profiles::{Policy, Profiles};
use crate::render::{self, junit};
use crate::store::outside::PowerLog;
use crate::store::{self, outside};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::process::ExitCode;

/// The most candidates in one comparison. Each adds a column and a set of tables, so more than this suggests
/// that `--by` names a label with a value for each host or run.
const MAX_CANDIDATES: usize = 64;
const EXAMPLES: &str = "Examples:
  cachelens compare before.clens after.clens
  cachelens compare --baseline old/ --candidate new/
  cachelens compare --baseline gen12/ --candidate gen13/ --policy fl2-on-gen13 --junit gate.xml
  cachelens compare runs/ --power meter.csv --by config --against neither --html table.html

Exit status with a policy: 0 pass; 1 fail; 3 inconclusive.";

/// Compare builds, hosts or settings, with intervals. With a policy, give a verdict
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A baseline and a candidate; or recordings, folders of them and spreadsheets, which --by divides into sides
    #[arg(value_name = "FILE|DIR", conflicts_with_all = ["baseline", "candidate"])]
    files: Vec<PathBuf>,
    /// What to compare against: recordings, folders of them, spreadsheets, or the output of wrk, k6 or vegeta
    #[arg(long, num_args = 1.., value_name = "FILE|DIR", required_unless_present = "files")]
    baseline: Vec<PathBuf>,
    /// What to judge
    #[arg(long, num_args = 1.., value_name = "FILE|DIR", required_unless_present = "files")]
    candidate: Vec<PathBuf>,
    /// Make a side of each value of this label, CSV column or host setting
    #[arg(long, value_name = "LABEL")]
    by: Option<String>,
    /// The value of --by that is the baseline [default: the first]
    #[arg(long, value_name = "VALUE", requires = "by", conflicts_with = "baseline")]
    against: Option<String>,
    /// Give the recordings their power from a meter's log, with the columns time, watts and optionally host
    #[arg(long, value_name = "CSV")]
    power: Option<PathBuf>,
    #[command(flatten)]
    gate: GateArgs,
    #[command(flatten)]
    symbols: SymbolArgs,
}

#[derive(clap::Args)]
pub struct GateArgs {
    /// The limits to hold the candidate to
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Write one page that needs no network
    #[arg(long, value_name = "OUT")]
    pub html: Option<PathBuf>,
    /// Write Markdown, for a review or a job's summary
    #[arg(long, value_name = "OUT")]
    markdown: Option<PathBuf>,
    /// Write each rule as a JUnit test case
    #[arg(long, value_name = "OUT", requires = "policy")]
    junit: Option<PathBuf>,
}

struct Inputs {
    recordings: Vec<Recording>,
    /// The figures that were read from spreadsheets and from load generators' output.
    figures: Vec<OutsideFigure>,
}

impl Inputs {
    fn read(paths: &[PathBuf], label: Option<&str>, symbols: &SymbolArgs) -> Result<Inputs> {
        let (outside_paths, recording_paths): (Vec<_>, Vec<_>) =
            paths.iter().cloned().partition(|path| outside::is_outside(path) && !store::is_recording(path));
        let mut figures = Vec::new();
        for path in outside_paths {
            let contents = outside::read(&path, label)?;
            contents.remarks.iter().for_each(|remark| warn(&format!("{}: {remark}", path.display())));
            figures.extend(contents.figures);
        }
        Ok(Inputs { recordings: read_recordings(&recording_paths, symbols)?, figures })
    }

    fn side(&self, name: &str) -> Side<'_> {
        Side {
            name: name.into(),
            recordings: self.recordings.iter().collect(),
            figures: self.figures.iter().collect(),
            ..Side::default()
        }
    }
}

impl Args {
    /// Takes two files with no `--by` for the baseline and the candidate, and returns the names of those sides.
    /// A policy needs the sides to be named, because a shell's wildcard could swap them and pass a worse build.
    fn assign_sides(&mut self) -> Result<[String; 2]> {
        if self.files.is_empty() || self.by.is_some() {
            return Ok(["the baseline", "the candidate"].map(String::from));
        }
        ensure!(
            self.files.len() == 2 && self.gate.policy.is_none(),
            "say which files are on which side, with --by LABEL or with --baseline and --candidate; \
             only two files with no policy need neither"
        );
        self.candidate = self.files.split_off(1);
        self.baseline = std::mem::take(&mut self.files);
        Ok([&self.baseline, &self.candidate].map(|paths| paths[0].display().to_string()))
    }
}

pub fn run(mut args: Args, profiles: &Profiles) -> Result<ExitCode> {
    let [baseline_name, candidate_name] = args.assign_sides()?;
    let (policy, label) = (args.gate.policy(profiles)?, args.by.as_deref());
    let mut baseline_inputs = Inputs::read(&args.baseline, label, &args.symbols)?;
    let mut other_inputs = Inputs::read(&[args.files, args.candidate].concat(), label, &args.symbols)?;
    if let Some(path) = &args.power {
        let log = PowerLog::read(path)?;
        if log.assumes_utc {
            warn(&format!("{}: its times have no zone, so they are taken for UTC", path.display()));
        }
        log.apply_to(&mut Vec::from_iter(
            baseline_inputs.recordings.iter_mut().chain(&mut other_inputs.recordings),
        ))?;
    }
    let mut candidates = match label {
        Some(label) => other_inputs.side("").split(label)?,
        None => vec![other_inputs.side(&candidate_name)],
    };
    let baseline = if args.baseline.is_empty() {
        take_baseline(&mut candidates, args.against.as_deref())?
    } else {
        baseline_inputs.side(&baseline_name)
    };
    args.gate.compare_and_report(&baseline, &candidates, policy.as_ref(), profiles)
}

/// Removes and returns the side that has this name, or the first side if no name is given.
pub fn take_baseline<'r>(sides: &mut Vec<Side<'r>>, name: Option<&str>) -> Result<Side<'r>> {
    ensure!(
        sides.len() > 1,
        "everything has the same value of --by, so there is nothing to compare; choose another label"
    );
    let Some(name) = name else { return Ok(Side { is_default_baseline: true, ..sides.remove(0) }) };
    let index = sides.iter().position(|side| side.is_named(name));
    let index = index.with_context(|| {
        format!("no side is named `{name}`; {}", did_you_mean(name, sides.iter().map(|side| &side.name)))
    })?;
    Ok(sides.remove(index))
}

impl GateArgs {
    pub fn policy(&self, profiles: &Profiles) -> Result<Option<Policy>> {
        self.policy.as_deref().map(|name| profiles.policy(name)).transpose()
    }

    /// Compares the sides, writes each output that was asked for, and returns the verdict as an exit status.
    pub fn compare_and_report(
        &self,
        baseline: &Side,
        candidates: &[Side],
        policy: Option<&Policy>,
        profiles: &Profiles,
    ) -> Result<ExitCode> {
        ensure!(
            candidates.len() <= MAX_CANDIDATES,
            "--by makes {} sides, and the most is {MAX_CANDIDATES}; choose a label with fewer values",
            candidates.len()
        );
        let comparison = Comparison::new(baseline, candidates, policy, profiles)?;
        ensure!(
            policy.is_some() || !comparison.metrics.is_empty(),
            "the sides have no metric in common; give both recordings of the same routes, or both CSV with the same columns"
        );
        let document = render::compare::document(&comparison);
        if self.json { print_json(&comparison) } else { print_document(&document) }?;
        if let Some(path) = &self.junit {
            save(path, junit::xml(&comparison).as_bytes())?;
        }
        if let Some(path) = &self.markdown {
            save(path, document.markdown().as_bytes())?;
        }
        if let Some(path) = &self.html {
            let changes: Vec<_> =
                candidates.iter().filter_map(|side| ProfileChange::between(baseline, side)).collect();
            save(path, render::compare::html(&comparison, &changes)?.as_bytes())?;
        }
        Ok(ExitCode::from(match comparison.verdict {
            Some(Verdict::Fail) => FAILED,
            Some(Verdict::Inconclusive) => INCONCLUSIVE,
            Some(Verdict::Pass) | None => 0,
        }))
    }
}
