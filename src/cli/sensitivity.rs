use super::capture::{Purpose, parse_duration};
use super::output::{print, say, warn};
use super::recorder::{Recorder, RecordingArgs};
use crate::analysis::Report;
use crate::capture::{Allocations, Evictions, Experimenter, Resctrl, journal};
use crate::host::Machine;
use crate::model::units::{bytes, parse_size};
use crate::model::{Host, Unsupported};
use crate::profiles::Profiles;
use crate::{render, store};
use anyhow::{Result, ensure};
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  cachelens sensitivity --name nginx -o nginx-cache.clens
  cachelens sensitivity -p 1234 -d 10s --max-latency 100ms --yes -o proxy-cache.clens";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Method {
    /// resctrl where it is mounted, or else evict
    Auto,
    /// Limit the target's ways of L3
    Resctrl,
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
    /// Stop if a pause, or the p99 time that requests spend running or waiting to run, is longer than this
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = parse_duration)]
    max_latency: Duration,
    /// What each eviction reads [default: twice L3, and at least 64 MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_sweep)]
    sweep: Option<u64>,
    /// Evict on every CPU that the target may use, for one that keeps leaving its L3 domain
    #[arg(long)]
    all_domains: bool,
    /// Where resctrl is mounted
    #[arg(long, value_name = "DIR", default_value = Resctrl::USUAL_ROOT)]
    resctrl: PathBuf,
    /// Go ahead without asking
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    recording: RecordingArgs,
}

fn parse_sweep(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    (4 << 10..=4 << 30)
        .contains(&size)
        .then_some(size)
        .ok_or("give a size from 4 KiB to 4 GiB, like 128MiB".into())
}

fn by_eviction(args: &Args, host: &Host) -> Result<Box<dyn Experimenter>> {
    let sweep_bytes = args.sweep.unwrap_or(Evictions::sweep_bytes(host));
    say(&format!(
        "For {}, this pauses the target's busiest process for some milliseconds up to 20 times a second, and\n\
         empties its caches by reading {} at real-time priority on its CPUs in {}. Requests there wait\n\
         for each pause and then run slower, as does everything else on those CPUs. It also clears the marks on the\n\
         process's pages, so under memory pressure they are reclaimed sooner.",
        humantime::format_duration(args.duration),
        bytes(sweep_bytes as f64),
        if args.all_domains { "every L3 domain" } else { "one L3 domain" },
    ));
    confirm(args.yes)?;
    let domains = match args.all_domains {
        true => vec![Machine::this().online_cpus()],
        false => host.l3_domains.iter().map(|domain| domain.cpus.clone()).collect(),
    };
    Ok(Box::new(Evictions::new(domains, sweep_bytes, args.max_latency)?))
}

fn by_allocation(args: &Args, host: &Host, tree: Resctrl) -> Result<Box<dyn Experimenter>> {
    say(&format!(
        "For {}, this limits the target's busiest process to parts of its L3, down to the least that the CPU allows.\n\
         Its requests run slower. Its allocation is put back however this ends.",
        humantime::format_duration(args.duration),
    ));
    confirm(args.yes)?;
    if journal::replay_abandoned()? > 0 {
        warn("an earlier run had left its cache limits in place; they are now undone");
    }
    Ok(Box::new(Allocations::new(tree, host, args.max_latency)))
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let asks_to_evict = args.sweep.is_some() || args.all_domains;
    ensure!(
        !asks_to_evict || args.method != Method::Resctrl,
        "--sweep and --all-domains are for evicting; leave them out, or use --method evict"
    );
    args.recording.capture.target.selection().processes()?;
    crate::capture::check_host(&Machine::this())?;
    let host = Machine::this().describe(profiles);
    let experimenter = match (args.method, Resctrl::open(&args.resctrl)) {
        (Method::Resctrl, Err(why)) => Err(Unsupported(format!("{why}; --method evict needs none")))?,
        (Method::Auto | Method::Resctrl, Ok(tree)) if !asks_to_evict => by_allocation(&args, &host, tree)?,
        _ => by_eviction(&args, &host)?,
    };
    let purpose = Purpose { budget: None, duration: Some(args.duration), experiment: true };
    Recorder::prepare(&args.recording, host, purpose, Some(experimenter), profiles)?.run()?;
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
