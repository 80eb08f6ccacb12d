//! Runs the checks of `cachelens doctor`: finds out what this host can measure, what it can't, and how to fix
//! each gap.

mod check;
pub mod self_test;
pub mod target;

use crate::capture::Resctrl;
use crate::capture::{self, Trial};
use crate::host::event_spec::NO_PMU;
use crate::host::{Machine, candidate_generations, kernel, scheduling};
use crate::model::units::nanoseconds;
use crate::model::{Event, EventUse, Host, Unsupported};
use crate::profiles::Profiles;
use anyhow::Result;
use check::Check;
use schemars::JsonSchema;
use self_test::EventResult;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    /// The version of this JSON format.
    schema: u32,
    pub host: Host,
    pub can_record: bool,
    /// The most instructions that the BPF verifier processed for any one of cachelens's programs. The
    /// kernel's limit is a million.
    verified_instructions: Option<u32>,
    pub checks: Vec<Check>,
    pub self_test: Option<Vec<EventResult>>,
}

/// Checks that the host matches exactly one generation, which is a model of server that has a profile.
fn check_generation(host: &Host, profiles: &Profiles) -> Check {
    let why = match (&host.generation, &candidate_generations(host, profiles)[..]) {
        (Some(name), _) => return Check::ok("generation", name),
        (None, []) => Unsupported::new("unrecognised", "name it with --generation, or add a host profile"),
        (None, several) => {
            Unsupported::new(format!("could be {}", several.join(" or ")), "name it with --generation")
        }
    };
    Check::degraded("generation", why)
}

/// Reports whether a trial load of the BPF programs could attach uprobes, and what one hit costs.
fn check_probes(trial: &Trial) -> Check {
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

fn check_event(event: &Event) -> Check {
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

/// Labels an event as sampled or counted, since one event may be used in both ways.
pub fn title(event: &str, usage: EventUse) -> String {
    format!("{event} ({})", if usage == EventUse::Sampled { "sampled" } else { "counted" })
}

/// Tries every kernel and hardware feature that recording needs. It profiles no other process.
pub fn diagnose(profiles: &Profiles) -> Result<Diagnosis> {
    let machine = Machine::this();
    let host = machine.describe(profiles);
    let trial = capture::trial(&host, profiles)?;
    let mut checks = vec![
        check_generation(&host, profiles),
        Check::from_result("privileges", kernel::check_privilege(&machine), "enough to load BPF programs"),
        Check::from_result("kernel types", kernel::check_btf(&machine), "BTF is present"),
        Check::from_result("lockdown", kernel::check_lockdown(&machine), "tracing is allowed"),
    ];
    if kernel::check_host(&machine).is_ok() {
        checks.push(Check::from_result("BPF features", kernel::check_features(), "all that capture needs"));
    }
    checks.extend(kernel::usercopy_risk(&machine).map(|risk| Check::degraded("reading user memory", risk)));
    checks.push(check_probes(&trial));
    checks.extend(trial.events.iter().map(check_event));
    checks.push(Check::from_result(
        "sensitivity by watchpoints",
        capture::check_watchpoints([]),
        "four debug registers are free, and fire",
    ));
    checks.push(Check::from_result(
        "sensitivity by eviction",
        scheduling::check_realtime(),
        "real-time priority is allowed",
    ));
    checks.push(Check::from_result(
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
