//! Checks what the kernel offers and allows. Features are tried, and not inferred from a version.

use super::Machine;
use crate::model::Unsupported;
use aya::maps::MapType;
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported, is_map_supported, is_program_supported};
use std::os::unix::fs::MetadataExt;

const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;
/// The inode of the initial PID namespace, which the kernel fixes as `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Checks for what every command that captures needs: privileges, BTF, and no lockdown that forbids tracing.
pub fn check_host(machine: &Machine) -> Result<(), Unsupported> {
    check_privilege(machine).and(check_btf(machine)).and(check_lockdown(machine))
}

pub fn check_privilege(machine: &Machine) -> Result<(), Unsupported> {
    let status = machine.read("proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let has = |capability: u32| mask.unwrap_or(0) >> capability & 1 == 1;
    if has(CAP_SYS_ADMIN) || has(CAP_BPF) && has(CAP_PERFMON) {
        return Ok(());
    }
    Err(Unsupported::new(
        "loading BPF programs needs privileges that this process lacks",
        "run it with sudo, or with CAP_BPF and CAP_PERFMON",
    ))
}

pub fn check_btf(machine: &Machine) -> Result<(), Unsupported> {
    if machine.path("sys/kernel/btf/vmlinux").exists() {
        return Ok(());
    }
    Err(Unsupported::new("this kernel has no BTF", "boot one built with CONFIG_DEBUG_INFO_BTF=y"))
}

pub fn check_lockdown(machine: &Machine) -> Result<(), Unsupported> {
    if machine.read("sys/kernel/security/lockdown").is_some_and(|modes| modes.contains("[confidentiality]")) {
        return Err(Unsupported::new(
            "kernel lockdown is `confidentiality`, which forbids tracing",
            "boot with lockdown=integrity",
        ));
    }
    Ok(())
}

/// A warning for kernels whose `copy_from_user_nofault` can hang the host. No trial can show that, so this
/// goes by the version. Upstream fixed it in 6.1.36, 6.3.10 and 6.4.
pub fn usercopy_risk(machine: &Machine) -> Option<Unsupported> {
    let release = machine.read("proc/sys/kernel/osrelease")?;
    // Debian's release string stays at 6.1.0, and the upstream version is in its version string.
    let version = machine.read("proc/sys/kernel/version").unwrap_or_default();
    let upstream = version.split_once("Debian ").map_or(&*release, |(_, rest)| rest);
    let numbers: Vec<u32> =
        upstream.split(|c: char| !c.is_ascii_digit()).take(3).map_while(|part| part.parse().ok()).collect();
    matches!(numbers[..], [6, 1, ..36] | [6, 2, _] | [6, 3, ..10]).then(|| {
        Unsupported::new(format!("Linux {release} can hang when a sampler reads user memory, if it has CONFIG_HARDENED_USERCOPY and lacks the fix"), "use 6.1.36 or later, or 6.4 or later")
    })
}

/// The inode of our PID namespace, or 0 for the initial one.
pub fn pid_namespace() -> u32 {
    let inode = std::fs::metadata("/proc/self/ns/pid").map_or(INITIAL_PID_NAMESPACE, |file| file.ino());
    if inode == INITIAL_PID_NAMESPACE { 0 } else { inode as u32 }
}

/// Checks that the kernel has all that our BPF programs use. Finding out needs privileges.
pub fn check_features() -> Result<(), Unsupported> {
    let helper = |helper| is_helper_supported(ProgramType::PerfEvent, helper).unwrap_or(false);
    let features = [
        ("perf-event programs", is_program_supported(ProgramType::PerfEvent).unwrap_or(false)),
        ("uprobe programs", is_program_supported(ProgramType::KProbe).unwrap_or(false)),
        ("ring buffers", is_map_supported(MapType::RingBuf).unwrap_or(false)),
        ("task storage", is_map_supported(MapType::TaskStorage).unwrap_or(false)),
        ("attach cookies", helper(BpfHelper::BPF_FUNC_get_attach_cookie)),
        ("bpf_loop", helper(BpfHelper::BPF_FUNC_loop)),
    ];
    let missing: Vec<_> =
        features.into_iter().filter_map(|(name, is_there)| (!is_there).then_some(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(Unsupported::new(format!("this kernel lacks {}", missing.join(", ")), "use Linux 6.1 or later"))
}

/// Whether BPF can read a counter together with the time that it ran.
pub fn reads_running_time() -> bool {
    is_helper_supported(ProgramType::KProbe, BpfHelper::BPF_FUNC_perf_event_read_value).unwrap_or(false)
}

/// Whether the scheduler counts each thread's time on a run queue.
pub fn counts_run_delay() -> bool {
    std::path::Path::new("/proc/self/schedstat").exists()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_kernels_are_named_as_a_risk() {
        let at_risk = |release, version| {
            let root = tempfile::tempdir().unwrap();
            crate::testing::write_tree(
                &root.path().join("proc/sys/kernel"),
                [("osrelease", release), ("version", version)],
            );
            usercopy_risk(&Machine::at(root.path())).is_some()
        };
        assert!(at_risk("6.1.25-37.47.amzn2023", "#1") && at_risk("6.1.0-9-amd64", "#1 SMP Debian 6.1.27-1"));
        assert!(!at_risk("6.1.0-30-amd64", "#1 SMP Debian 6.1.124-1") && !at_risk("6.12.3", "#1"));
    }

    #[test]
    fn lockdown_is_named_as_the_cause() {
        let root = tempfile::tempdir().unwrap();
        crate::testing::write_tree(
            root.path(),
            [("sys/kernel/security/lockdown", "none integrity [confidentiality]")],
        );
        assert!(
            check_lockdown(&Machine::at(root.path())).unwrap_err().to_string().contains("lockdown=integrity")
        );
    }
}
