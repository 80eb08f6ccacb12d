//! Implements `cachelens sensitivity`, which measures how the cost of the target (the profiled program)
//! depends on cache.
//!
//! The experiment has two parts. The watch puts hardware watchpoints on sampled cache lines, to find the miss
//! curve. A disturbance takes cache away, by eviction or by resctrl, to time a miss. This file chooses the
//! parts, and asks the user before any disturbance.

use super::capture::{BudgetArgs, Limit, Purpose, parse_duration, parse_limit};
use super::output::{confirm, say, warn};
use super::recording::RecordingArgs;
use crate::capture::{
    Allocations, Allowance, Disturbance, Evictions, Experimenter, Resctrl, Watcher, check_watchpoints,
    journal,
};
use crate::host::{Machine, kernel};
use crate::model::units::{bytes, parse_size, percent};
use crate::model::{self, Host, Unsupported};
use crate::profiles::Profiles;
use anyhow::{Result, ensure};
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  cachelens sensitivity --name nginx
  cachelens sensitivity --name nginx --method watch -d 3m -o nginx-cache.clens
  cachelens sensitivity -p 1234 -d 10s --max-latency 100ms --yes -o proxy-cache.clens";

/// The largest share of a run for which `--method auto` may pause the target to evict its caches. More
/// evictions would time a miss more precisely, and delay more requests. `cargo xtask validate` measures the
/// share that results.
const AUTO_PAUSE_SHARE: f64 = 0.01;

/// The part of `--max-overhead` that the watchpoints may not use: the request probes' default budget of 1%,
/// and 0.5% for CPU samples.
const PROBES_AND_SAMPLING_SHARE: f64 = 0.015;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Method {
    /// Watch, and time a miss in the gentlest way: by stall counts, by resctrl, or by a few evictions
    Auto,
    /// Watch sampled lines with the debug registers. It pauses nothing, and its costs have wider intervals
    Watch,
    /// Watch, and time a miss by limiting the target's ways of L3
    Resctrl,
    /// Watch, and time a miss by emptying the caches from the target's own CPUs many times
    Evict,
}

/// Measure the target's miss curve, and project its cost onto each host generation. Only `--method watch` disturbs nothing
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The longest to run. It ends sooner once the answer is precise
    #[arg(short, long, default_value = "60s", value_parser = parse_duration)]
    duration: Duration,
    /// How to measure
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    method: Method,
    /// The most that watching may add to the target's CPU time. More, or `off`, can give a quicker answer
    #[arg(long, value_name = "PERCENT|off", default_value = "5%", value_parser = parse_overhead)]
    max_overhead: f64,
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

fn parse_overhead(text: &str) -> Result<f64, &'static str> {
    match parse_limit(text)? {
        Limit::Off => Ok(f64::INFINITY),
        Limit::Share(share @ 0.02..) => Ok(share),
        Limit::Share(_) => Err("the request probes and the CPU samples need 1.5%, so give at least 2%"),
    }
}

/// Parses the number of bytes that each eviction reads in order to displace the target's data.
fn parse_sweep(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    (4 << 10..=4 << 30)
        .contains(&size)
        .then_some(size)
        .ok_or("give a size from 4 KiB to 4 GiB, like 128MiB".into())
}

/// Asks the user for consent, and sets up evictions. `pause_share` limits their pauses to that share of the
/// run.
fn by_eviction(args: &Args, host: &Host, pause_share: Option<f64>) -> Result<Box<dyn Disturbance>> {
    let sweep_bytes = args.sweep.unwrap_or(Evictions::sweep_bytes(host));
    say(&format!(
        "For up to {}, this pauses the target's busiest process for some milliseconds {}, and\n\
         empties its caches by reading {} at real-time priority on its CPUs in {}. Requests there wait\n\
         for each pause and then run slower, as does everything else on those CPUs.",
        humantime::format_duration(args.duration),
        pause_share.map_or("up to 20 times a second".into(), |share| format!(
            "at a time, {} of the run at most",
            percent(share)
        )),
        bytes(sweep_bytes as f64),
        if args.all_domains { "every L3 domain" } else { "one L3 domain" },
    ));
    confirm(args.yes)?;
    let domains = match args.all_domains {
        true => vec![Machine::this().online_cpus()],
        false => host.l3_domains.iter().map(|domain| domain.cpus.clone()).collect(),
    };
    let evictions = Evictions::new(domains, sweep_bytes, args.max_latency)?;
    Ok(Box::new(match pause_share {
        Some(share) => evictions.pausing_at_most(share),
        None => evictions,
    }))
}

/// Asks the user for consent, and sets up limits on the target's ways of L3 through resctrl.
fn by_allocation(args: &Args, host: &Host, resctrl: Resctrl) -> Result<Box<dyn Disturbance>> {
    say(&format!(
        "For up to {}, this limits the target's busiest process to parts of its L3, down to the least that the CPU allows.\n\
         Its requests run slower. Its allocation is put back however this ends.",
        humantime::format_duration(args.duration),
    ));
    confirm(args.yes)?;
    if journal::replay_abandoned()? > 0 {
        warn("an earlier run had left its cache limits in place; they are now undone");
    }
    Ok(Box::new(Allocations::new(resctrl, host, args.max_latency)))
}

/// Resolves `--method` against what this host supports. Returns the method to note in the recording, and the
/// disturbance if there is one.
fn choose_method(
    args: &Args,
    host: &Host,
    can_watch: bool,
) -> Result<(model::Method, Option<Box<dyn Disturbance>>)> {
    let asks_to_evict = args.method == Method::Evict || args.sweep.is_some() || args.all_domains;
    let is_auto = args.method == Method::Auto && can_watch;
    let recorded_method = |method| if is_auto { model::Method::Watch } else { method };
    Ok(match (args.method, Resctrl::open(&args.resctrl)) {
        (Method::Watch, _) if can_watch => (model::Method::Watch, None),
        (Method::Resctrl, Err(why)) => Err(Unsupported::new(why, "--method evict needs none"))?,
        (_, Ok(resctrl)) if !asks_to_evict => {
            (recorded_method(model::Method::Resctrl), Some(by_allocation(args, host, resctrl)?))
        }
        _ => (
            recorded_method(model::Method::Evict),
            Some(by_eviction(args, host, is_auto.then_some(AUTO_PAUSE_SHARE))?),
        ),
    })
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    ensure!(
        args.sweep.is_none() && !args.all_domains || matches!(args.method, Method::Auto | Method::Evict),
        "--sweep and --all-domains are for evicting; leave them out, or use --method evict"
    );
    let pids = args.recording.capture.target.selection().processes()?;
    kernel::check_host(&Machine::this())?;
    let host = Machine::this().describe(profiles);
    let watcher = match check_watchpoints(pids) {
        Ok(()) => Ok(Watcher::new(Allowance {
            share: args.max_overhead - PROBES_AND_SAMPLING_SHARE,
            is_of_budget: false,
        })?),
        Err(why) => {
            // Whoever chose `watch` has not agreed to any pause.
            ensure!(
                args.method != Method::Watch || args.yes || io::stdin().is_terminal(),
                Unsupported::new(
                    why,
                    "pass --yes to fall back on taking cache away, which disturbs the target"
                )
            );
            warn(&format!(
                "{why}, so this falls back on taking cache away, whose sizes can be far too small"
            ));
            Err(why)
        }
    };
    let (method, disturbance) = choose_method(&args, &host, watcher.is_ok())?;
    let experimenter = Experimenter::new(method, watcher, disturbance);
    let budget = experimenter.watches().then_some(&BudgetArgs::FOR_PROBES);
    let purpose = Purpose {
        budget,
        duration: Some(args.duration),
        experimenter: Some(experimenter),
        is_experiment: true,
    };
    args.recording.record(host, purpose, profiles)
}
