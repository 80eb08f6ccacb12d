//! The capabilities that capture needs, and giving up the rest.

use super::Machine;
use anyhow::{Context, Result};
pub use caps::Capability;
use caps::{CapSet, CapsHashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// These are needed for the probes, and for following the target's new processes: their memory, and files that a deploy has deleted.
const NEEDED: [Capability; 5] = [
    Capability::CAP_BPF,
    Capability::CAP_PERFMON,
    Capability::CAP_SYS_PTRACE,
    Capability::CAP_DAC_READ_SEARCH,
    Capability::CAP_CHECKPOINT_RESTORE,
];

/// The capabilities that writing in a folder needs. Root renames and removes files in another user's folder only by
/// these.
pub fn needs_to_write_in(folder: Option<&Path>) -> &'static [Capability] {
    let folder = folder.filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    let is_ours = folder.metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw());
    if is_ours { &[] } else { &[Capability::CAP_DAC_OVERRIDE, Capability::CAP_FOWNER] }
}

/// The capabilities with which the next recording reads the kernel's symbols again, and opens its events.
pub fn needs_to_start_again() -> &'static [Capability] {
    let paranoid = Machine::this()
        .read("proc/sys/kernel/perf_event_paranoid")
        .and_then(|level| level.parse::<i32>().ok());
    // Debian's kernels have a level above 2, at which opening an event takes more.
    if paranoid > Some(2) {
        &[Capability::CAP_SYSLOG, Capability::CAP_SYS_ADMIN]
    } else {
        &[Capability::CAP_SYSLOG]
    }
}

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
