//! Lists the capabilities that capture needs, and gives up the rest.

use super::Machine;
use crate::model::Unsupported;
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

/// Whether `kernel.perf_event_paranoid` is above 2. Debian's kernels have such a level, at which opening an
/// event takes CAP_SYS_ADMIN.
fn is_paranoid(machine: &Machine) -> bool {
    machine.read("proc/sys/kernel/perf_event_paranoid").and_then(|level| level.parse::<i32>().ok()) > Some(2)
}

/// The capabilities beyond `NEEDED` with which perf events can still be opened.
pub fn capabilities_to_open_events() -> &'static [Capability] {
    if is_paranoid(&Machine::this()) { &[Capability::CAP_SYS_ADMIN] } else { &[] }
}

/// Why the kernel did not permit a perf event. A service or a container may have the capabilities and still
/// be refused.
pub fn why_events_are_refused(machine: &Machine) -> Unsupported {
    if super::kernel::check_privilege(machine).is_err() {
        Unsupported::new("opening it needs privileges", "run with sudo")
    } else if is_paranoid(machine) {
        Unsupported::new("kernel.perf_event_paranoid is above 2", "set it to 2, or grant CAP_SYS_ADMIN")
    } else {
        Unsupported::new(
            "the kernel refused it despite the capabilities",
            "in a container, check that its seccomp profile allows perf_event_open and bpf",
        )
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_event_is_put_down_to_capabilities_the_sysctl_or_seccomp() {
        const BPF_AND_PERFMON: &str = "CapEff: c000000000";
        let cases = [
            ("CapEff: 0", "3", "sudo"),
            (BPF_AND_PERFMON, "3", "paranoid"),
            (BPF_AND_PERFMON, "2", "seccomp"),
        ];
        for (status, level, word) in cases {
            let root = tempfile::tempdir().unwrap();
            let files = [("proc/self/status", status), ("proc/sys/kernel/perf_event_paranoid", level)];
            crate::testing::write_tree(root.path(), files);
            assert!(why_events_are_refused(&Machine::at(root.path())).to_string().contains(word), "{word}");
        }
    }
}
