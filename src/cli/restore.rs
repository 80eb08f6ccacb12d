//! Implements `cachelens restore`. Before `sensitivity` limits a program's cache through resctrl, it writes a
//! journal of how to undo that. This command replays the journals of runs that were killed.
//!
//! With the hidden `--watch` flag it is the watchdog: a process that replays one run's journal if that run
//! dies.

use super::output::say;
use crate::capture::journal;
use anyhow::Result;
use std::path::PathBuf;

/// Undo the cache limits of a `sensitivity` run that was killed together with its watchdog
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo cachelens restore")]
pub struct Args {
    /// Be the watchdog of this journal
    #[arg(long, hide = true)]
    watch: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(path) = args.watch {
        return journal::run_watchdog(&path);
    }
    say(&match journal::replay_abandoned()? {
        0 => "there is nothing to restore".into(),
        count => format!("restored the allocation; abandoned runs: {count}"),
    });
    Ok(())
}
