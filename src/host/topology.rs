//! Reads the host's sockets, cores, caches and NUMA nodes from sysfs.

use super::Machine;
use crate::model::{Host, L3Domain, NumaNode, units::parse_size};
use std::collections::BTreeSet;

/// A host with only its topology filled in.
pub fn read(machine: &Machine) -> Host {
    let cpus = machine.online_cpus();
    let mut host = Host::default();
    let (mut sockets, mut cores) = (BTreeSet::new(), BTreeSet::new());
    for &cpu in &cpus {
        let dir = format!("sys/devices/system/cpu/cpu{cpu}");
        sockets.extend(machine.read(&format!("{dir}/topology/physical_package_id")));
        // Cores are told apart by their lists of siblings, because core IDs repeat from die to die.
        cores.extend(machine.read(&format!("{dir}/topology/thread_siblings_list")));
        for index in 0..8 {
            let path = |name: &str| format!("{dir}/cache/index{index}/{name}");
            let Some(level) = machine.read(&path("level")) else { break };
            let Some(bytes) = machine.read(&path("size")).and_then(|size| parse_size(&size).ok()) else {
                continue;
            };
            if level == "2" {
                host.l2_bytes.get_or_insert(bytes);
            } else if level == "3" && !host.l3_domains.iter().any(|domain| domain.cpus.contains(&cpu)) {
                let id = machine.read(&path("id")).and_then(|id| id.parse().ok());
                let cpus = machine.cpu_list(&path("shared_cpu_list")).unwrap_or(vec![cpu]);
                host.l3_domains.push(L3Domain {
                    id: id.unwrap_or(host.l3_domains.len() as u32),
                    bytes,
                    cpus,
                });
            }
        }
    }
    for name in machine.names_in("sys/devices/system/node") {
        let id = name.strip_prefix("node").and_then(|id| id.parse().ok());
        let cpus = machine.cpu_list(&format!("sys/devices/system/node/{name}/cpulist"));
        host.numa_nodes.extend(id.zip(cpus).map(|(id, cpus)| NumaNode { id, cpus }));
    }
    host.numa_nodes.sort_by_key(|node| node.id);
    let known = |count: usize| (count > 0).then_some(count as u32);
    Host { sockets: known(sockets.len()), cores: known(cores.len()), threads: known(cpus.len()), ..host }
}

pub fn l1_data_bytes(machine: &Machine, cpu: u32) -> Option<u64> {
    let read = |index: u32, name| {
        machine.read(&format!("sys/devices/system/cpu/cpu{cpu}/cache/index{index}/{name}"))
    };
    let index = (0..8).find(|&index| read(index, "type").as_deref() == Some("Data"))?;
    parse_size(&read(index, "size")?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profiles::Profiles;
    use crate::testing::write_tree;

    /// Describes a made-up host of one socket with SMT, whose L3 IDs have gaps.
    fn describe(model: &str, cores: u32, cores_per_domain: u32) -> Host {
        let mut files = vec![
            ("proc/cpuinfo".to_owned(), format!("model name\t: {model}")),
            ("sys/devices/system/cpu/online".into(), format!("0-{}", 2 * cores - 1)),
        ];
        for cpu in 0..2 * cores {
            let core = cpu % cores;
            let first = core / cores_per_domain * cores_per_domain;
            let last = first + cores_per_domain - 1;
            let leaves = [
                ("topology/physical_package_id", "0".into()),
                ("topology/thread_siblings_list", format!("{core},{}", core + cores)),
                ("cache/index0/level", "2".into()),
                ("cache/index0/size", "1024K".into()),
                ("cache/index1/level", "3".into()),
                ("cache/index1/size", "32768K".into()),
                ("cache/index1/id", (core / cores_per_domain * 2).to_string()),
                (
                    "cache/index1/shared_cpu_list",
                    format!("{first}-{last},{}-{}", first + cores, last + cores),
                ),
            ];
            files
                .extend(leaves.map(|(leaf, text)| (format!("sys/devices/system/cpu/cpu{cpu}/{leaf}"), text)));
        }
        let root = tempfile::tempdir().unwrap();
        write_tree(root.path(), files);
        Machine::at(root.path()).describe(&Profiles::load(None).unwrap())
    }

    #[test]
    fn a_384_thread_9965_is_gen13() {
        let host = describe("AMD EPYC 9965 192-Core Processor", 192, 16);
        assert_eq!(host.generation.as_deref(), Some("gen13"));
        assert_eq!((host.sockets, host.cores, host.threads), (Some(1), Some(192), Some(384)));
        assert_eq!((host.l2_bytes, host.l3_domains.len()), (Some(1 << 20), 12));
        let last = &host.l3_domains[11];
        assert_eq!((last.id, last.bytes, last.cpus.len()), (22, 32 << 20, 32));
    }

    #[test]
    fn intel_names_match_despite_their_trademarks() {
        let host = describe("Intel(R) Xeon(R) Platinum 6162 CPU @ 1.90GHz", 48, 24);
        assert_eq!(host.generation.as_deref(), Some("gen9"));
    }

    #[test]
    fn guests_and_shared_cpus_are_unrecognised() {
        assert_eq!(describe("AMD EPYC", 1, 1).generation, None);
        assert_eq!(describe("AMD EPYC 9965 192-Core Processor", 4, 4).generation, None);
        assert_eq!(describe("AMD EPYC 7642 48-Core Processor", 48, 3).generation, None);
    }
}
