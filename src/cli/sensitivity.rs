use super::output::{print, say};
use super::recorder::{Recorder, RecordingArgs, parse_duration};
use crate::analysis::Report;
use crate::capture::Evictions;
use crate::host::Machine;
use crate::model::units::bytes;
use crate::profiles::Profiles;
use crate::{render, store};
use anyhow::{Result, ensure};
use std::io::{self, IsTerminal};
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  cachelens sensitivity --name nginx -o nginx-cache.clens
  cachelens sensitivity -p 1234 -d 10s --yes -o proxy-cache.clens";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Method {
    /// The best that this host has
    Auto,
    /// Empty the caches from the target's own CPUs, and watch it recover
    Evict,
}

/// Record while taking cache away, to learn how much of a request's cost depends on it. This disturbs the target
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How long to run
    #[arg(short, long, default_value = "20s", value_parser = parse_duration)]
    duration: Duration,
    /// How to take cache away
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    method: Method,
    /// Go ahead without asking
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    recording: RecordingArgs,
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let (Method::Auto | Method::Evict) = args.method;
    args.recording.target.selection().processes()?;
    crate::capture::check_host(&Machine::this())?;
    let host = Machine::this().describe(profiles);
    say(&format!(
        "For {}, this pauses the target's busiest process for some milliseconds up to 20 times a second, and\n\
         empties its caches by reading {} at real-time priority on its CPUs in one L3 domain. Requests there wait\n\
         for each pause and then run slower, as does everything else on those CPUs.",
        humantime::format_duration(args.duration),
        bytes(Evictions::sweep_bytes(&host) as f64),
    ));
    confirm(args.yes)?;

    let mut recorder = Recorder::prepare(&args.recording, profiles)?;
    let mut evictions = Evictions::new(&host)?;
    recorder.meta.experiment = Some(evictions.describe());
    recorder.run(Some(args.duration), |session, _| evictions.step(session))?;
    let files = store::read_all(std::slice::from_ref(&args.recording.output))?;
    print(&render::terminal::findings(&Report::new(&files, profiles)))
}

pub fn confirm(yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    }
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask on; pass --yes to go ahead");
    say("Go ahead? [y/N]");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "not confirmed, so nothing was done"
    );
    Ok(())
}
