//! Finds out what a recording could measure on this host, by trying. `cachelens doctor` reports the result.

use super::plan::EventOptions;
use super::session::{Options, Session, plan_events};
use crate::host::Machine;
use crate::model::{Event, Host};
use crate::profiles::Profiles;
use anyhow::Result;

/// What a plain recording would get on this host, found without profiling any other process.
pub struct Trial {
    pub events: Vec<Event>,
    pub probes: Result<ProbeTrial>,
    /// The most instructions that the BPF verifier went through for any one program.
    pub verified_instructions: Option<u32>,
}

/// What probing our own process showed.
pub struct ProbeTrial {
    /// The time of one uprobe hit.
    pub hit_ns: f64,
    /// Whether the kernel has `uprobe_multi`, without which detaching stalls the target.
    pub multi_attach: bool,
}

pub fn trial(host: &Host, profiles: &Profiles) -> Result<Trial> {
    let (machine, wanted) = (Machine::this(), EventOptions::default());
    let options = Options::default();
    let session = Session::prepare(options, host, profiles);
    Ok(Trial {
        events: plan_events(&machine, profiles, &wanted)?.events,
        verified_instructions: session
            .as_ref()
            .ok()
            .and_then(|session| session.programs.verified_instructions()),
        probes: session.map(|session| ProbeTrial {
            hit_ns: session.probes.cost.hit_ns,
            multi_attach: session.programs.multi_attach,
        }),
    })
}
