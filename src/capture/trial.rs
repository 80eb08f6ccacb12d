//! What this host allows, found by trying.

use super::plan::Wanted;
use super::session::{Options, Session, plan_events};
use crate::host::Machine;
use crate::model::{Event, Host};
use crate::profiles::Profiles;
use anyhow::Result;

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
        events: plan_events(&machine, profiles, &wanted)?.events,
        verified_instructions: session
            .as_ref()
            .ok()
            .and_then(|session| session.programs.verified_instructions()),
        probes: session.map(|session| (session.probes.cost.hit_ns, session.programs.multi_attach)),
    })
}
