//! The capabilities that capture needs, and giving up the rest.

use anyhow::{Context, Result};
pub use caps::Capability;
use caps::{CapSet, CapsHashSet};

/// For the probes, and for following the target's new processes: their memory, and files that a deploy has deleted.
const NEEDED: [Capability; 5] = [
    Capability::CAP_BPF,
    Capability::CAP_PERFMON,
    Capability::CAP_SYS_PTRACE,
    Capability::CAP_DAC_READ_SEARCH,
    Capability::CAP_CHECKPOINT_RESTORE,
];

/// For good, in this thread and those that it starts. A target's files and memory are parsed all through a recording.
pub fn keep_only(more: impl Iterator<Item = Capability>) -> Result<()> {
    let change = || {
        let held = caps::read(None, CapSet::Effective)?;
        // It covers the narrower ones, where a container has left those out.
        let stand_in =
            (!NEEDED[..2].iter().all(|needed| held.contains(needed))).then_some(Capability::CAP_SYS_ADMIN);
        let kept: CapsHashSet =
            NEEDED.into_iter().chain(more).chain(stand_in).filter(|wanted| held.contains(wanted)).collect();
        caps::clear(None, CapSet::Inheritable)?;
        caps::set(None, CapSet::Effective, &kept)?;
        caps::set(None, CapSet::Permitted, &kept)
    };
    // SAFETY: it takes no pointer. Without it, root would get everything back by running a program.
    unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) };
    change().context("can't give up capabilities")
}
