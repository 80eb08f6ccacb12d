//! What this host allows, found by trying.

use super::counters;
use super::perf::{self, Attr};
use super::plan::{Plan, Wanted};
use super::session::{Options, Session};
use crate::host::{Machine, kernel};
use crate::model::{Event, Host, Unsupported};
use crate::profiles::Profiles;
use anyhow::Result;

pub fn check_host(machine: &Machine) -> Result<(), Unsupported> {
    kernel::check_privilege(machine).and(kernel::check_btf(machine)).and(kernel::check_lockdown(machine))
}

pub fn plan(machine: &Machine, profiles: &Profiles, wanted: &Wanted) -> Result<Plan> {
    let cpu = machine.online_cpus().first().copied().unwrap_or(0);
    let opens =
        |attrs: &[Attr]| counters::open_group(attrs, cpu).map(drop).map_err(|error| perf::explain(&error));
    Plan::make(machine, profiles, wanted, &opens)
}

/// What a plain recording would get on this host, found without profiling any other process.
pub struct Trial {
    pub events: Vec<Event>,
    /// The cost of a hit, and whether `uprobe_multi` is in use.
    pub probes: Result<(f64, bool)>,
    pub verified_instructions: Option<u32>,
}

pub fn trial(host: &Host, profiles: &Profiles) -> Result<Trial> {
    let (machine, wanted) = (Machine::this(), Wanted::default());
    let options = Options { max_routes: 1, ..Options::default() };
    let session = Session::prepare(options, host, profiles);
    Ok(Trial {
        events: plan(&machine, profiles, &wanted)?.events,
        verified_instructions: session
            .as_ref()
            .ok()
            .and_then(|session| session.programs.verified_instructions()),
        probes: session.map(|session| (session.probes.cost.hit_ns, session.programs.multi_attach)),
    })
}
