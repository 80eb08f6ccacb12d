//! Defines the command line, and maps errors to exit statuses. Each command has a module that parses its
//! flags, calls the library and prints the result.

mod agent;
mod capture;
mod compare;
mod doctor;
mod flamegraph;
mod fleet;
mod host;
mod import;
mod inputs;
mod manual;
mod output;
mod record;
mod recording;
mod report;
mod restore;
#[cfg(test)]
mod schemas;
mod sensitivity;
mod symbolize;
mod target;
mod top;
mod watch_feedback;

use crate::model::Unsupported;
use crate::profiles::Profiles;
use anyhow::Result;
use clap::{Parser, Subcommand};
use std::path::PathBuf;
use std::process::ExitCode;

/// The exit status when a comparison fails its policy, which the help calls the gate.
const FAILED: u8 = 1;
/// The exit status for bad usage or input. clap uses the same number for its own errors.
const BAD_INPUT: u8 = 2;
/// The exit status when a comparison neither passes nor fails its policy.
const INCONCLUSIVE: u8 = 3;
/// The exit status when this host, or the user's privileges, can't do what was asked.
const UNSUPPORTED: u8 = 4;

/// Measures what each request costs in a running proxy, and how much of that depends on cache
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 done, or the gate passed; 1 the gate or a check failed; 2 bad usage or input; 3 the gate is inconclusive; 4 this host or these privileges can't do it"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// A folder whose hosts/, proxies/, events/ and policies/ add to or replace the built-in profiles
    #[arg(long, global = true, value_name = "DIR")]
    profiles: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    Doctor(doctor::Args),
    Top(top::Args),
    Record(record::Args),
    Sensitivity(sensitivity::Args),
    Report(report::Args),
    Flamegraph(flamegraph::Args),
    Compare(compare::Args),
    Host(host::Args),
    Agent(agent::Args),
    Fleet(fleet::Args),
    Import(import::Args),
    Symbolize(symbolize::Args),
    Restore(restore::Args),
    Completions(manual::CompletionsArgs),
    Man(manual::ManArgs),
    #[command(hide = true)]
    PlantedWorkload(doctor::WorkloadArgs),
}

fn dispatch(cli: Cli) -> Result<ExitCode> {
    let profiles = Profiles::load(cli.profiles.as_deref())?;
    match cli.command {
        Command::Doctor(args) => return doctor::run(args, &profiles),
        Command::Compare(args) => return compare::run(args, &profiles),
        Command::Fleet(args) => return fleet::run(args, profiles),
        Command::Agent(args) => agent::run(args, &profiles),
        Command::Host(args) => host::run(args, &profiles),
        Command::Record(args) => record::run(args, &profiles),
        Command::Sensitivity(args) => sensitivity::run(args, &profiles),
        Command::Report(args) => report::run(args, profiles),
        Command::Flamegraph(args) => flamegraph::run(args),
        Command::Import(args) => import::run(args, &profiles),
        Command::Symbolize(args) => symbolize::run(args),
        Command::Top(args) => top::run(args, &profiles),
        Command::Completions(args) => manual::completions(args),
        Command::Man(_) => manual::man(),
        Command::Restore(args) => restore::run(args),
        Command::PlantedWorkload(args) => doctor::run_workload(args),
    }
    .map(|()| ExitCode::SUCCESS)
}

/// Runs the command line of this process.
pub fn run() -> ExitCode {
    let error = match dispatch(Cli::parse()) {
        Ok(status) => return status,
        Err(error) => error,
    };
    output::say(&format!("error: {error:#}"));
    ExitCode::from(if error.chain().any(|cause| cause.is::<Unsupported>()) { UNSUPPORTED } else { BAD_INPUT })
}
