//! Implements `cachelens doctor`, which prints what this host can measure, and the hidden command that runs
//! the self-test's workloads (small programs whose event counts are known in advance).

use super::output::{confirm, print, print_json, say};
use crate::doctor::self_test::{self, EventResult, Verdict};
use crate::doctor::{Diagnosis, diagnose, target, title};
use crate::host::{Machine, cpuinfo, kernel, planted};
use crate::model::units::{bytes, serde_name};
use crate::model::{Host, Pid};
use crate::profiles::Profiles;
use crate::render::{Table, printable};
use anyhow::{Context, Result};
use std::process::ExitCode;
use std::time::Duration;

/// The CPU utilisation above which the self-test asks before it runs. The test empties one L3 for a few
/// seconds, which matters only on a host that is doing real work.
const BUSY_CPU_SHARE: f64 = 0.25;

/// Say what this host can measure, what it can't, and the fix
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  sudo cachelens doctor\n  sudo cachelens doctor -p 1234\n  sudo cachelens doctor --self-test"
)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also say what a recording of this process would give. Nothing is attached to it
    #[arg(short, long)]
    pid: Option<Pid>,
    /// A folder with .build-id/ in it, for its debug files
    #[arg(long, value_name = "DIR", requires = "pid")]
    debug_dir: Vec<std::path::PathBuf>,
    /// Only name the event profile that another host would get, from a copy of its /proc/cpuinfo
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "self_test", "pid"])]
    cpuinfo: Option<std::path::PathBuf>,
    /// Also run planted workloads, and say whether each event reads what it should. Exits with 1 if one does not
    #[arg(long)]
    self_test: bool,
    /// Run them on a busy host without asking
    #[arg(short, long, requires = "self_test")]
    yes: bool,
}

fn describe(host: &Host) -> String {
    let or_unknown = |value: Option<String>| value.unwrap_or("unknown".into());
    let l3 = host
        .l3_domains
        .first()
        .map(|first| format!("{} × {}", host.l3_domains.len(), bytes(first.bytes as f64)));
    printable(&format!(
        "{} ({}), {} cores, {} threads, L2 {}, L3 {}, Linux {}",
        host.cpu,
        host.microarchitecture.as_deref().unwrap_or("no event profile"),
        or_unknown(host.cores.map(|n| n.to_string())),
        or_unknown(host.threads.map(|n| n.to_string())),
        or_unknown(host.l2_bytes.map(|n| bytes(n as f64))),
        or_unknown(l3),
        host.kernel,
    ))
}

pub fn run(args: Args, profiles: &Profiles) -> Result<ExitCode> {
    if let Some(path) = &args.cpuinfo {
        let text = std::fs::read_to_string(path).with_context(|| format!("can't read {}", path.display()))?;
        let profile = profiles.events_for(&cpuinfo::cpu_id(&text));
        return print(&format!("{}: {}\n", printable(&profile.name), printable(&profile.title)))
            .map(|()| ExitCode::SUCCESS);
    }
    let of_target = args.pid.map(|pid| target::check(pid, &args.debug_dir, profiles)).transpose()?;
    let mut diagnosis = diagnose(profiles)?;
    diagnosis.checks.extend(of_target.into_iter().flatten());
    diagnosis.self_test =
        args.self_test.then(|| run_self_test(&diagnosis.host, args.yes, profiles)).transpose()?;
    if args.json { print_json(&diagnosis) } else { show(&diagnosis) }?;
    let failed = diagnosis.self_test.iter().flatten().any(|reading| reading.verdict == Verdict::Fail);
    Ok(ExitCode::from(u8::from(failed)))
}

fn run_self_test(host: &Host, yes: bool, profiles: &Profiles) -> Result<Vec<EventResult>> {
    let machine = Machine::this();
    kernel::check_host(&machine)?;
    let is_busy = machine.busy_share(Duration::from_millis(300)) > Some(BUSY_CPU_SHARE);
    say(&format!(
        "For {} seconds, the self-test reads {} at random on one CPU, which empties its L3.",
        self_test::RUN_TIME.as_secs(),
        bytes(self_test::chase_bytes(host) as f64)
    ));
    confirm(yes || !is_busy)?;
    self_test::run(host, profiles)
}

/// The self-test's child process, which it records.
#[derive(clap::Args)]
pub struct WorkloadArgs {
    bytes: usize,
}

pub fn run_workload(args: WorkloadArgs) -> Result<()> {
    Ok(planted::run(args.bytes.max(1 << 20), self_test::RUN_TIME)?)
}

fn show(diagnosis: &Diagnosis) -> Result<()> {
    let mut table = Table::of_words(&["check", "status", "detail"]);
    for check in &diagnosis.checks {
        table.push([check.name.clone(), serde_name(check.status), check.detail.clone()]);
        check.fix.iter().for_each(|fix| table.push([String::new(), String::new(), format!("fix: {fix}")]));
    }
    let verdict = if diagnosis.can_record {
        "This host can record."
    } else {
        "This process can't record. It can still make reports."
    };
    print(&format!("{}\n\n{table}\n{verdict}\n", describe(&diagnosis.host)))?;
    let Some(readings) = &diagnosis.self_test else { return Ok(()) };
    let mut table = Table::of_words(&["event", "verdict", "reading"]);
    for reading in readings {
        let mut first_row_cells = [title(&reading.event, reading.usage), serde_name(reading.verdict)];
        reading.lines.iter().for_each(|line| {
            table.push(std::mem::take(&mut first_row_cells).into_iter().chain([line.into()]))
        });
    }
    print(&format!("\nSelf-test of cachelens {}\n{table}", env!("CARGO_PKG_VERSION")))
}
