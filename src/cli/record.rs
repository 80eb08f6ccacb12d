//! Implements `cachelens record`, which profiles a program into one recording file.

use super::capture::{BudgetArgs, CurveArgs, Purpose, parse_duration};
use super::recording::RecordingArgs;
use crate::host::Machine;
use crate::profiles::Profiles;
use anyhow::Result;
use std::time::Duration;

/// How long to record a program that is already running. Longer gives more samples, and a longer wait.
/// `cargo xtask validate` checks the default mode's accuracy on runs of this length.
const DEFAULT_DURATION: Duration = Duration::from_secs(30);
const EXAMPLES: &str = "Examples:
  cachelens record --name nginx
  cachelens record -p 1234 --budget off --count page-faults --label build=v2 -o v2.clens
  cachelens record --name nginx --miss-curve -d 5m
  cachelens record --request-start handle --request-end reply -o app.clens -- ./app

SIGUSR1 detaches the request probes, or attaches them again.";

/// Sample stacks, and charge CPU time and counters to requests
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How long to record [default: 30s, or until a command exits]
    #[arg(short, long, value_parser = parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    curve: CurveArgs,
    #[command(flatten)]
    recording: RecordingArgs,
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let duration =
        args.duration.or((!args.recording.capture.target.is_command()).then_some(DEFAULT_DURATION));
    let experimenter = args.curve.watch(&args.budget, &args.recording.capture.target)?;
    let purpose = Purpose { budget: Some(&args.budget), duration, experimenter, is_experiment: false };
    args.recording.record(Machine::this().describe(profiles), purpose, profiles)
}
