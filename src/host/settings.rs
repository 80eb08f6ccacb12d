//! Reads the settings of the firmware and the kernel that bear on speed.

use super::hsmp::{Port, Query};
use super::{Machine, cpuinfo};
use crate::model::units::{bytes, figure};
use crate::model::{Host, Setting};
use std::collections::{BTreeMap, BTreeSet};

const CPU_DIR: &str = "sys/devices/system/cpu";
const NO_CPUFREQ: &str = "the kernel does not control the clock here, as in most virtual machines";

/// A setting's value, or the reason why it is unknown.
type Reading = Result<String, String>;

/// Reads every setting. `host` must have its topology filled in.
pub fn read(machine: &Machine, host: &Host, hsmp: &impl Port) -> BTreeMap<String, Setting> {
    let info = machine.read("proc/cpuinfo").unwrap_or_default();
    let dmi = |files: &[&str]| {
        let words: Vec<_> =
            files.iter().filter_map(|file| machine.read(&format!("sys/class/dmi/id/{file}"))).collect();
        Some(words.join(" ").trim().to_owned())
            .filter(|text| !text.is_empty())
            .ok_or("the firmware gives no DMI table".into())
    };
    let by_socket = |query, word: usize, scale: f64| {
        let ask = |socket| Ok(figure(f64::from(hsmp.ask(socket as u16, query)?[word]) * scale));
        (0..host.sockets.unwrap_or(1)).map(ask).collect::<Result<Vec<_>, String>>().map(join_distinct)
    };
    let readings: [(&str, Reading); Setting::NAMES.len()] = [
        ("bios", dmi(&["bios_version", "bios_date"])),
        ("boost", boost(machine)),
        ("c_states", c_states(machine)),
        ("determinism", Err("only the firmware's own setup shows it".into())),
        ("fabric_mhz", by_socket(Query::Clocks, 0, 1.0)),
        ("governor", of_each_cpu(machine, "cpufreq/scaling_governor", |name| name).ok_or(NO_CPUFREQ.into())),
        ("huge_pages", huge_pages(machine)),
        ("memory_encryption", encryption(machine, &info)),
        ("memory_mhz", by_socket(Query::Clocks, 1, 1.0)),
        (
            "microcode",
            cpuinfo::field(&info, "microcode").map(Into::into).ok_or("/proc/cpuinfo does not give it".into()),
        ),
        ("numa_per_socket", numa_per_socket(host)),
        (
            "power_limit_watts",
            by_socket(Query::PowerLimit, 0, 1e-3).or_else(|why| rapl_limit(machine).ok_or(why)),
        ),
        ("product", dmi(&["product_name"])),
        (
            "smt",
            host.threads
                .zip(host.cores)
                .map(|(threads, cores)| on_or_off(threads > cores))
                .ok_or("the topology is unknown".into()),
        ),
        ("transparent_huge_pages", transparent_huge_pages(machine).ok_or("this kernel has none".into())),
        ("vendor", dmi(&["sys_vendor"])),
    ];
    readings
        .map(|(name, reading)| {
            (name.into(), Setting { value: reading.clone().ok(), reason: reading.err(), given: false })
        })
        .into()
}

fn on_or_off(on: bool) -> String {
    if on { "on" } else { "off" }.into()
}

/// Joins the distinct values, because CPUs and sockets can disagree and that is worth seeing.
fn join_distinct(values: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(values)).join(" and ")
}

/// Reads a sysfs file of each online CPU, and joins the distinct values after passing each through
/// `describe`.
fn of_each_cpu(machine: &Machine, file: &str, describe: impl Fn(String) -> String) -> Option<String> {
    let values = machine
        .online_cpus()
        .into_iter()
        .filter_map(|cpu| machine.read(&format!("{CPU_DIR}/cpu{cpu}/{file}")));
    Some(join_distinct(values.map(describe))).filter(|text| !text.is_empty())
}

fn boost(machine: &Machine) -> Reading {
    let flag = |file: &str, on: &str| Some(on_or_off(machine.read(&format!("{CPU_DIR}/{file}"))? == on));
    of_each_cpu(machine, "cpufreq/boost", |flag| on_or_off(flag == "1"))
        .or_else(|| flag("cpufreq/boost", "1"))
        .or_else(|| flag("intel_pstate/no_turbo", "0"))
        .ok_or(NO_CPUFREQ.into())
}

/// The idle states that the first CPU may enter.
fn c_states(machine: &Machine) -> Reading {
    let dir = format!("{CPU_DIR}/cpu{}/cpuidle", machine.online_cpus().first().unwrap_or(&0));
    let states = machine.names_in(&dir);
    let enabled =
        states.iter().filter(|state| machine.read(&format!("{dir}/{state}/disable")).as_deref() != Some("1"));
    let names: Vec<_> = enabled.filter_map(|state| machine.read(&format!("{dir}/{state}/name"))).collect();
    match (states.is_empty(), names.is_empty()) {
        (true, _) => Err("the kernel has no cpuidle driver here".into()),
        (_, true) => Ok("none".into()),
        _ => Ok(names.join(" ")),
    }
}

/// The NUMA nodes in each socket. AMD calls one node over two sockets NPS0, so that gives 0.
fn numa_per_socket(host: &Host) -> Reading {
    let nodes = host.numa_nodes.iter().filter(|node| !node.cpus.is_empty()).count() as u32;
    let sockets = host.sockets.filter(|_| nodes > 0).ok_or("the kernel shows no NUMA nodes")?;
    Ok((nodes / sockets).to_string())
}

/// The kind of memory encryption. The firmware can encrypt all memory without the kernel's knowledge (TSME),
/// so a missing CPU flag does not mean that encryption is off.
fn encryption(machine: &Machine, info: &str) -> Reading {
    let flags = cpuinfo::field(info, "flags").unwrap_or_default();
    let devices = machine.names_in("sys/bus/pci/devices");
    let tsme =
        devices.iter().find_map(|device| machine.read(&format!("sys/bus/pci/devices/{device}/tsme_status")));
    match (tsme.as_deref(), flags.split(' ').find(|flag| ["sme", "tme"].contains(flag))) {
        (Some("1"), _) => Ok("tsme".into()),
        (_, Some(flag)) => Ok(flag.into()),
        (Some(_), None) => Ok("off".into()),
        (None, None) => {
            Err("the kernel does not encrypt, and no driver says whether the firmware does".into())
        }
    }
}

fn huge_pages(machine: &Machine) -> Reading {
    let info = machine.read("proc/meminfo").unwrap_or_default();
    let kib =
        cpuinfo::field(&info, "Hugetlb").and_then(|text| text.trim_end_matches(" kB").parse::<f64>().ok());
    Ok(bytes(1024.0 * kib.ok_or("/proc/meminfo does not give them")?))
}

fn transparent_huge_pages(machine: &Machine) -> Option<String> {
    Some(machine.read("sys/kernel/mm/transparent_hugepage/enabled")?.split(['[', ']']).nth(1)?.into())
}

fn rapl_limit(machine: &Machine) -> Option<String> {
    let microwatts: f64 =
        machine.read("sys/class/powercap/intel-rapl:0/constraint_0_power_limit_uw")?.parse().ok()?;
    (microwatts > 0.0).then(|| figure(microwatts / 1e6))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::hsmp::Hsmp;
    use crate::testing::write_tree;

    struct SlowSecondSocket;

    impl Port for SlowSecondSocket {
        fn ask(&self, socket: u16, query: Query) -> Result<[u32; 2], String> {
            Ok(if query == Query::Clocks { [[1467, 1333][usize::from(socket)], 1467] } else { [240_000, 0] })
        }
    }

    #[test]
    fn each_setting_is_read_from_its_file() {
        let root = tempfile::tempdir().unwrap();
        write_tree(
            root.path(),
            [
                ("proc/cpuinfo", "microcode\t: 0xa0011d1\nflags\t\t: fpu smep sme"),
                ("proc/meminfo", "Hugetlb:   4096 kB"),
                ("sys/class/dmi/id/sys_vendor", "Maker"),
                ("sys/class/dmi/id/bios_version", "1.2"),
                ("sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never"),
            ],
        );
        write_tree(
            &root.path().join(CPU_DIR),
            [
                ("online", "0-1"),
                ("intel_pstate/no_turbo", "1"),
                ("cpu0/cpufreq/scaling_governor", "performance"),
                ("cpu1/cpufreq/scaling_governor", "powersave"),
                ("cpu0/cpuidle/state0/name", "C1"),
                ("cpu0/cpuidle/state1/name", "C2"),
                ("cpu0/cpuidle/state1/disable", "1"),
            ],
        );
        let host = Host { sockets: Some(2), ..Host::default() };
        let readings = read(&Machine::at(root.path()), &host, &SlowSecondSocket);
        let known: Vec<_> = readings
            .iter()
            .filter_map(|(name, setting)| Some(format!("{name}={}", setting.value.as_ref()?)))
            .collect();
        assert_eq!(
            known,
            [
                "bios=1.2",
                "boost=off",
                "c_states=C1",
                "fabric_mhz=1333 and 1467",
                "governor=performance and powersave",
                "huge_pages=4 MiB",
                "memory_encryption=sme",
                "memory_mhz=1467",
                "microcode=0xa0011d1",
                "power_limit_watts=240",
                "transparent_huge_pages=madvise",
                "vendor=Maker",
            ]
        );
    }

    #[test]
    fn what_cannot_be_read_is_unknown_with_a_reason() {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine::at(root.path());
        let readings = read(&machine, &Host::default(), &Hsmp::open(&machine));
        assert_eq!(Vec::from_iter(readings.keys()), Setting::NAMES);
        assert!(readings.values().all(|setting| setting.value.is_none() && setting.reason.is_some()));
    }
}
