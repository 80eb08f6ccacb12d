//! Lists the capabilities that capture needs, and gives up the rest.

use super::Machine;
use anyhow::{Context, Result};
pub use caps::Capability;
use caps::{CapSet, CapsHashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The first two capabilities are for the probes. The rest are for following the target's new processes:
/// reading their memory, and opening files that a deploy has deleted.
const NEEDED: [Capability; 5] = [
    Capability::CAP_BPF,
    Capability::CAP_PERFMON,
    Capability::CAP_SYS_PTRACE,
    Capability::CAP_DAC_READ_SEARCH,
    Capability::CAP_CHECKPOINT_RESTORE,
];

/// The capabilities needed to write in a folder, by default the current one. Even root needs them to rename
/// and remove files in another user's folder.
pub fn capabilities_to_write_in(folder: Option<&Path>) -> &'static [Capability] {
    let folder = folder.filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    let is_ours =
        folder.metadata().is_ok_and(|metadata| metadata.uid() == rustix::process::geteuid().as_raw());
    if is_ours { &[] } else { &[Capability::CAP_DAC_OVERRIDE, Capability::CAP_FOWNER] }
}

/// The capabilities beyond `NEEDED` with which perf events can still be opened.
pub fn capabilities_to_open_events() -> &'static [Capability] {
    let paranoid = Machine::this()
        .read("proc/sys/kernel/perf_event_paranoid")
        .and_then(|level| level.parse::<i32>().ok());
    // Debian's kernels have a level above 2, at which opening an event takes CAP_SYS_ADMIN.
    if paranoid > Some(2) { &[Capability::CAP_SYS_ADMIN] } else { &[] }
}

/// The capabilities with which the next recording reads the kernel's symbols again, and opens its events.
pub fn capabilities_to_restart() -> Vec<Capability> {
    [&[Capability::CAP_SYSLOG], capabilities_to_open_events()].concat()
}

/// Gives up all capabilities but those in `NEEDED` and `extra`, because a target's untrusted files and memory
/// are parsed all through a recording.
pub fn keep_only(extra: impl Iterator<Item = Capability>) -> Result<()> {
    let lacks = |needed: &Capability| !caps::has_cap(None, CapSet::Effective, *needed).unwrap_or(false);
    // CAP_SYS_ADMIN stands in for CAP_BPF and CAP_PERFMON, where a container has left those out.
    let stand_in = NEEDED[..2].iter().any(lacks).then_some(Capability::CAP_SYS_ADMIN);
    keep_exactly(NEEDED.into_iter().chain(extra).chain(stand_in))
}

/// Gives up all capabilities but `wanted` for good, in this thread and those that it starts.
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
