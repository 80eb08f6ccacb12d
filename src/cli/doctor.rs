use super::output::{print, print_json};
use super::self_test::{self, EventResult, Verdict};
use crate::capture::Resctrl;
use crate::capture::{self, Trial};
use crate::host::event_spec::NO_PMU;
use crate::host::{Machine, candidate_generations, kernel, scheduling};
use crate::model::units::{bytes, nanoseconds, serde_name};
use crate::model::{Event, EventUse, Host, Unsupported};
use crate::profiles::Profiles;
use crate::render::{Table, printable};
use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::Serialize;
use std::process::ExitCode;

/// Say what this host can measure, what it can't, and the fix
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo cachelens doctor\n  sudo cachelens doctor --self-test")]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Only name the event profile that another host would get, from a copy of its /proc/cpuinfo
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "self_test"])]
    cpuinfo: Option<std::path::PathBuf>,
    /// Also run planted workloads, and say whether each event reads what it should. Exits with 1 if one does not
    #[arg(long)]
    self_test: bool,
    /// Run them on a busy host without asking
    #[arg(short, long, requires = "self_test")]
    yes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum State {
    Ok,
    Degraded,
    Unavailable,
}

#[derive(Serialize, JsonSchema)]
struct Check {
    name: String,
    status: State,
    /// What was found. Where something is missing, the reason.
    detail: String,
    fix: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    schema: u32,
    host: Host,
    can_record: bool,
    /// The most for any of our programs. The kernel's limit is a million.
    verified_instructions: Option<u32>,
    checks: Vec<Check>,
    self_test: Option<Vec<EventResult>>,
}

impl Check {
    fn ok(name: &str, detail: impl Into<String>) -> Check {
        Check { name: name.into(), status: State::Ok, detail: detail.into(), fix: None }
    }

    fn degraded(name: &str, why: Unsupported) -> Check {
        Check { name: name.into(), status: State::Degraded, detail: why.cause, fix: why.fix }
    }

    fn unavailable(name: &str, why: Unsupported) -> Check {
        Check { status: State::Unavailable, ..Check::degraded(name, why) }
    }

    fn of(name: &str, result: Result<(), Unsupported>, good: &str) -> Check {
        result.map_or_else(|why| Check::unavailable(name, why), |()| Check::ok(name, good))
    }
}

fn generation(host: &Host, profiles: &Profiles) -> Check {
    let why = match (&host.generation, &candidate_generations(host, profiles)[..]) {
        (Some(name), _) => return Check::ok("generation", name),
        (None, []) => Unsupported::new("unrecognised", "name it with --generation, or add a host profile"),
        (None, several) => {
            Unsupported::new(format!("could be {}", several.join(" or ")), "name it with --generation")
        }
    };
    Check::degraded("generation", why)
}

fn probes(trial: &Trial) -> Check {
    const NAME: &str = "request probes";
    match &trial.probes {
        Ok(probes) if probes.multi_attach => Check::ok(NAME, format!("{} a hit", nanoseconds(probes.hit_ns))),
        Ok(probes) => {
            let cause =
                format!("{} a hit, and slow to detach without uprobe_multi", nanoseconds(probes.hit_ns));
            Check::degraded(NAME, Unsupported::new(cause, "use Linux 6.12 or later"))
        }
        Err(error) => {
            let why = error.downcast_ref::<Unsupported>().cloned();
            Check::unavailable(NAME, why.unwrap_or_else(|| Unsupported::because(format!("{error:#}"))))
        }
    }
}

fn event(event: &Event) -> Check {
    let name = &title(&event.name, event.usage);
    match (&event.unavailable, event.source.as_deref().unwrap_or_default()) {
        // A report would repeat this fix for every event, so only the doctor gives it.
        (Some(why), _) if why.cause == NO_PMU => Check::unavailable(
            name,
            Unsupported::new(NO_PMU, "use bare metal, or a virtual machine that is given a PMU"),
        ),
        (Some(why), _) => Check::unavailable(name, why.clone()),
        (None, Event::TSC_SOURCE) => Check::degraded(
            name,
            Unsupported::new("from the TSC, which ignores the core's clock", "use a host with a PMU"),
        ),
        (None, source) => Check::ok(name, format!("from {source}")),
    }
}

fn title(event: &str, usage: EventUse) -> String {
    format!("{event} ({})", if usage == EventUse::Sampled { "sampled" } else { "counted" })
}

fn diagnose(profiles: &Profiles) -> Result<Diagnosis> {
    let machine = Machine::this();
    let host = machine.describe(profiles);
    let trial = capture::trial(&host, profiles)?;
    let mut checks = vec![
        generation(&host, profiles),
        Check::of("privileges", kernel::check_privilege(&machine), "enough to load BPF programs"),
        Check::of("kernel types", kernel::check_btf(&machine), "BTF is present"),
        Check::of("lockdown", kernel::check_lockdown(&machine), "tracing is allowed"),
    ];
    if kernel::check_host(&machine).is_ok() {
        checks.push(Check::of("BPF features", kernel::check_features(), "all that capture needs"));
    }
    checks.extend(kernel::usercopy_risk(&machine).map(|risk| Check::degraded("reading user memory", risk)));
    checks.push(probes(&trial));
    checks.extend(trial.events.iter().map(event));
    checks.push(Check::of(
        "sensitivity by watchpoints",
        capture::check_watchpoints([]),
        "four debug registers are free, and fire",
    ));
    checks.push(Check::of(
        "sensitivity by eviction",
        scheduling::check_realtime(),
        "real-time priority is allowed",
    ));
    checks.push(Check::of(
        "sensitivity by resctrl",
        Resctrl::open(Resctrl::USUAL_ROOT.as_ref()).map(drop),
        "L3 can be allocated",
    ));
    Ok(Diagnosis {
        schema: 1,
        host,
        can_record: trial.probes.is_ok(),
        checks,
        verified_instructions: trial.verified_instructions,
        self_test: None,
    })
}

fn describe(host: &Host) -> String {
    let known = |value: Option<String>| value.unwrap_or("unknown".into());
    let l3 = host
        .l3_domains
        .first()
        .map(|first| format!("{} × {}", host.l3_domains.len(), bytes(first.bytes as f64)));
    printable(&format!(
        "{} ({}), {} cores, {} threads, L2 {}, L3 {}, Linux {}",
        host.cpu,
        host.microarchitecture.as_deref().unwrap_or("no event profile"),
        known(host.cores.map(|n| n.to_string())),
        known(host.threads.map(|n| n.to_string())),
        known(host.l2_bytes.map(|n| bytes(n as f64))),
        known(l3),
        host.kernel,
    ))
}

pub fn run(args: Args, profiles: &Profiles) -> Result<ExitCode> {
    if let Some(path) = &args.cpuinfo {
        let text = std::fs::read_to_string(path).with_context(|| format!("can't read {}", path.display()))?;
        let profile = profiles.events_for(&crate::host::cpuinfo::parse(&text).1);
        return print(&format!("{}: {}\n", printable(&profile.name), printable(&profile.title)))
            .map(|()| ExitCode::SUCCESS);
    }
    let mut diagnosis = diagnose(profiles)?;
    diagnosis.self_test =
        args.self_test.then(|| self_test::run(&diagnosis.host, args.yes, profiles)).transpose()?;
    if args.json { print_json(&diagnosis) } else { show(&diagnosis) }?;
    let failed = diagnosis.self_test.iter().flatten().any(|reading| reading.verdict == Verdict::Fail);
    Ok(ExitCode::from(u8::from(failed)))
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
        let mut head = [title(&reading.event, reading.usage), serde_name(reading.verdict)];
        reading
            .lines
            .iter()
            .for_each(|line| table.push(std::mem::take(&mut head).into_iter().chain([line.into()])));
    }
    print(&format!("\nSelf-test of cachelens {}\n{table}", env!("CARGO_PKG_VERSION")))
}
