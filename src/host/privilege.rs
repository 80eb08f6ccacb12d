//! The capabilities that capture needs, and giving up the rest.

use anyhow::{Context, Result};
pub use caps::Capability;
use caps::{CapSet, CapsHashSet};

/// These are needed for the probes, and for following the target's new processes: their memory, and files that a deploy has deleted.
const NEEDED: [Capability; 5] = [
    Capability::CAP_BPF,
    Capability::CAP_PERFMON,
    Capability::CAP_SYS_PTRACE,
    Capability::CAP_DAC_READ_SEARCH,
    Capability::CAP_CHECKPOINT_RESTORE,
];

/// A target's files and memory are parsed all through a recording, so capture keeps only these and `more`.
pub fn keep_only(more: impl Iterator<Item = Capability>) -> Result<()> {
    let lacks = |needed: &Capability| !caps::has_cap(None, CapSet::Effective, *needed).unwrap_or(false);
    // CAP_SYS_ADMIN does for CAP_BPF and CAP_PERFMON, where a container has left those out.
    let stand_in = NEEDED[..2].iter().any(lacks).then_some(Capability::CAP_SYS_ADMIN);
    keep_exactly(NEEDED.into_iter().chain(more).chain(stand_in))
}

/// Gives up all other capabilities for good, in this thread and those that it starts.
pub fn keep_exactly(wanted: impl Iterator<Item = Capability>) -> Result<()> {
    let change = || {
        let kept = &caps::read(None, CapSet::Effective)? & &wanted.collect::<CapsHashSet>();
        caps::clear(None, CapSet::Inheritable)?;
        caps::set(None, CapSet::Effective, &kept)?;
        caps::set(None, CapSet::Permitted, &kept)
    };
    // Without this, root would get everything back by running a program.
    let _ = rustix::thread::set_no_new_privs(true);
    change().context("can't give up capabilities")
}
