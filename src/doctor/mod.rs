//! Finds out what this host can measure, what it can't, and the fix.

pub mod self_test;

use crate::capture::Resctrl;
use crate::capture::{self, Trial};
use crate::host::event_spec::NO_PMU;
use crate::host::{Machine, candidate_generations, kernel, scheduling};
use crate::model::units::nanoseconds;
use crate::model::{Event, EventUse, Host, Unsupported};
use crate::profiles::Profiles;
use anyhow::Result;
use schemars::JsonSchema;
use self_test::EventResult;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Ok,
    Degraded,
    Unavailable,
}

#[derive(Serialize, JsonSchema)]
pub struct Check {
    pub name: String,
    pub status: State,
    /// What was found. Where something is missing, the reason.
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    schema: u32,
    pub host: Host,
    pub can_record: bool,
    /// The most for any of our programs. The kernel's limit is a million.
    verified_instructions: Option<u32>,
    pub checks: Vec<Check>,
    pub self_test: Option<Vec<EventResult>>,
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

/// An event's name with its use, since one event may be both sampled and counted.
pub fn title(event: &str, usage: EventUse) -> String {
    format!("{event} ({})", if usage == EventUse::Sampled { "sampled" } else { "counted" })
}

/// Tries everything that capture needs. It profiles no other process.
pub fn diagnose(profiles: &Profiles) -> Result<Diagnosis> {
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
