//! Times this host's memory: latency by size, latency by NUMA node, bandwidth, and latency against bandwidth.

use super::chase::{Chase, LINE, huge_pages};
use super::clock::thread_cpu_ns;
use super::scheduling::{allowed_cpus, bind_to_node, pin_to};
use super::{Machine, bandwidth, cpuinfo, loaded_latency, topology};
use crate::model::units::bytes;
use crate::model::{Host, MemoryBench, Unsupported};
use anyhow::{Context, Result, ensure};

/// How many times each figure is measured, to show its spread. More would lengthen the run in proportion.
const REPEATS: usize = 7;
/// The loads in one timing, which are enough to make the cost of reading the clock negligible.
const LOADS_PER_TIMING: usize = 100_000;
/// A buffer is warmed by two laps, or by this many loads if that is fewer. A round figure, which covers 64 MB
/// of lines and spares a large buffer seconds of laps that would mostly miss anyway.
const MAX_WARM_UP_LOADS: usize = 10 * LOADS_PER_TIMING;
/// The smallest buffer that is timed, which fits in any L1 data cache.
const SMALLEST_BYTES: u64 = 8 << 10;
/// The least size that is taken to be beyond cache, because a guest's L3 may be advertised as less than it
/// is, or not at all.
const MIN_BEYOND_CACHE: u64 = 256 << 20;

/// A size of buffer that mostly misses a cache of this size. The factor of four is STREAM's rule for its
/// arrays.
fn size_beyond_cache(cache_bytes: Option<u64>) -> u64 {
    cache_bytes.unwrap_or(0).saturating_mul(4).max(MIN_BEYOND_CACHE)
}

/// The most memory that a measurement takes at once, which is the three arrays of the bandwidth test.
pub fn bytes_needed(host: &Host) -> u64 {
    3 * size_beyond_cache(host.l3_bytes())
}

/// Times dependent loads in `size` bytes, and returns the nanoseconds for a load in each repeat. It uses a
/// thread of its own, so that the caller's affinity stays as it is.
fn latencies(cpu: u32, node: Option<u32>, size: u64) -> Result<Vec<f64>> {
    let run = move || {
        pin_to(cpu)?;
        let mut memory = huge_pages(size as usize)?;
        node.map(|node| bind_to_node(&mut memory, node)).transpose()?;
        let chase = Chase::over(memory, 1);
        let mut offset = chase.follow(0, (2 * size as usize / LINE).min(MAX_WARM_UP_LOADS));
        let mut time = || {
            let start = thread_cpu_ns();
            offset = chase.follow(offset, LOADS_PER_TIMING);
            (thread_cpu_ns() - start) as f64 / LOADS_PER_TIMING as f64
        };
        Ok((0..REPEATS).map(|_| time()).collect())
    };
    std::thread::spawn(run).join().expect("it does not panic")
}

pub fn run(machine: &Machine, host: &Host, progress: impl Fn(&str)) -> Result<MemoryBench> {
    let info = machine.read("proc/meminfo").unwrap_or_default();
    let free = cpuinfo::field(&info, "MemAvailable")
        .and_then(|text| text.trim_end_matches(" kB").parse::<u64>().ok());
    ensure!(
        free.is_none_or(|kib| kib * 1024 / 2 > bytes_needed(host)),
        Unsupported::new(
            format!(
                "measuring takes {}, which is over half of the free memory",
                bytes(bytes_needed(host) as f64)
            ),
            "free some"
        )
    );
    let cpus = allowed_cpus()?;
    let cpu = *cpus.last().context("this process may use no CPU")?;
    let largest = size_beyond_cache(host.l3_domains.iter().map(|domain| domain.bytes).max());
    let mut bench = MemoryBench { l1_bytes: topology::l1_data_bytes(machine, cpu), ..MemoryBench::default() };
    let sizes = (0..32).flat_map(|power| [SMALLEST_BYTES << power, (SMALLEST_BYTES * 3 / 2) << power]);
    for size in sizes.take_while(|&size| size < largest).chain([largest]) {
        progress(&format!("latency over {}", bytes(size as f64)));
        bench.ladder.insert(size, latencies(cpu, None, size)?);
    }
    for from in &host.numa_nodes {
        let Some(&cpu) = from.cpus.iter().rfind(|cpu| cpus.contains(cpu)) else { continue };
        for to in &host.numa_nodes {
            progress(&format!("latency from node {} to node {}", from.id, to.id));
            // A node with no memory, or none that this cgroup may use, stays absent.
            if let Ok(load_ns) = latencies(cpu, Some(to.id), largest) {
                bench.numa.entry(from.id).or_default().insert(to.id, load_ns);
            }
        }
    }
    progress("bandwidth");
    bench.threads = cpus.len() as u32;
    bench.array_bytes = size_beyond_cache(host.l3_bytes());
    bench.bandwidth = bandwidth::measure(&cpus, bench.array_bytes as usize, REPEATS)?;
    progress("latency against bandwidth");
    bench.loaded = loaded_latency::measure(&cpus, largest as usize, bench.array_bytes as usize)?;
    Ok(bench)
}
