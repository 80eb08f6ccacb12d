//! Checks a host against the profile of its server generation, which lists the settings that it should have.
//! It also summarises the memory benchmarks of `cachelens host --measure`, and the sensors' readings.

use super::statistics::{mean_interval, median};
use crate::model::{Amount, Conditions, Estimate, Host, LoadedLatency, MemoryBench, Recording};
use crate::profiles::Profiles;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

/// The JSON of `cachelens host`.
#[derive(Debug, Serialize, JsonSchema)]
pub struct HostReport {
    /// The version of this JSON format.
    pub schema: u32,
    #[serde(flatten)]
    pub host: Host,
    pub departures: Vec<Departure>,
    /// The results of the memory benchmarks. It is null without `--measure`.
    pub memory: Option<Memory>,
}

impl HostReport {
    pub fn new(host: Host, bench: Option<&MemoryBench>, profiles: &Profiles) -> HostReport {
        HostReport {
            schema: 1,
            departures: departures(&host, profiles),
            memory: bench.map(|bench| Memory::of(bench, &host)),
            host,
        }
    }
}

/// A setting in which a host differs from its generation's profile.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Departure {
    pub setting: String,
    pub found: String,
    pub expected: String,
    /// Where the expected value comes from.
    pub source: String,
}

/// The settings in which the host differs from its generation's profile. Unknown settings are skipped.
pub fn departures(host: &Host, profiles: &Profiles) -> Vec<Departure> {
    let Some(generation) = host.generation.as_ref().and_then(|name| profiles.generation(name).ok()) else {
        return Vec::new();
    };
    let facts = host.facts();
    let check = |(name, (wanted, source)): (&str, (String, &str))| {
        let (value, expected) = match wanted.strip_prefix("same as ") {
            Some(other) => (facts.get(other)?, format!("{}, the {wanted}", facts.get(other)?)),
            None => (&wanted, wanted.clone()),
        };
        let found = facts.get(name).filter(|found| !agree(name, found, value))?.clone();
        Some(Departure { setting: name.into(), found, expected, source: source.into() })
    };
    generation.expectations().into_iter().filter_map(check).collect()
}

/// Whether two values of a setting match, however each is spelt. Numbers may differ by 0.1%, because tools
/// round a clock such as 1466.67 MHz either way.
fn agree(setting: &str, found: &str, wanted: &str) -> bool {
    // A setting's name ends with the unit of a bare number, as in `fabric_mhz`.
    let own_unit = setting.rsplit('_').next().unwrap_or_default();
    let number = |text: &str| {
        let amount = Amount::parse(text)?;
        if amount.unit.is_empty() { Some(amount.value) } else { amount.in_unit(own_unit) }
    };
    let switch = |text: &str| match text.trim().to_lowercase().as_str() {
        "on" | "enabled" | "enable" | "true" | "yes" | "1" => Some(true),
        "off" | "disabled" | "disable" | "false" | "no" | "0" => Some(false),
        _ => None,
    };
    match (number(found).zip(number(wanted)), switch(found).zip(switch(wanted))) {
        (Some((found, wanted)), _) => (found - wanted).abs() <= 0.001 * wanted,
        (_, Some((found, wanted))) => found == wanted,
        _ => found.trim().eq_ignore_ascii_case(wanted.trim()),
    }
}

/// The latency and bandwidth that the memory benchmarks measured.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Memory {
    /// The latency of a dependent load in buffers of each size.
    pub ladder: Vec<LadderStep>,
    /// The latency of a load from each of `l1`, `l2`, `l3` and `dram`. A level is left out if no size in
    /// `ladder` falls clearly within it.
    pub latency_ns: BTreeMap<&'static str, Estimate>,
    /// The buffer size at which latency is halfway to DRAM's: the cache that one thread really gets.
    pub cache_bytes: Option<Estimate>,
    /// The latency of a load, by the NUMA node of the CPU and then by that of the memory.
    pub numa_latency_ns: BTreeMap<u32, BTreeMap<u32, Estimate>>,
    /// Bytes a second on all `threads`, for each of the STREAM benchmark's loops.
    pub bandwidth: BTreeMap<String, Estimate>,
    pub threads: u32,
    /// The latency of a load from memory as the other threads read faster. It is empty on a host with one CPU.
    pub loaded_latency: Vec<LoadedLatency>,
}

/// The latency of a dependent load in a buffer of one size.
#[derive(Debug, Serialize, JsonSchema)]
pub struct LadderStep {
    pub bytes: u64,
    pub latency_ns: Estimate,
}

/// The median of a benchmark's repeats, which resists the odd repeat that something else on the host
/// disturbs. The interval is as wide as the mean's 95% interval, but stops at the lowest repeat.
fn median_estimate(repeats: &[f64]) -> Option<Estimate> {
    let interval = mean_interval(repeats)?;
    let value = median(repeats.iter().copied())?;
    let margin = (interval.high - interval.low) / 2.0;
    Some(Estimate::new(
        value,
        (value - margin).max(repeats.iter().copied().fold(value, f64::min)),
        value + margin,
    ))
}

impl Memory {
    pub fn of(bench: &MemoryBench, host: &Host) -> Memory {
        let ladder: Vec<_> = (bench.ladder.iter())
            .filter_map(|(&bytes, repeats)| Some(LadderStep { bytes, latency_ns: median_estimate(repeats)? }))
            .collect();
        let cache_bytes = effective_cache_size(&ladder);
        let middle_latency_between = |min_bytes: u64, max_bytes: Option<u64>| {
            let steps: Vec<_> = ladder
                .iter()
                .filter(|step| step.bytes >= min_bytes && Some(step.bytes) <= max_bytes)
                .collect();
            steps.get(steps.len() / 2).map(|step| step.latency_ns)
        };
        let doubled = |bytes: Option<u64>| bytes.map_or(u64::MAX, |bytes| bytes.saturating_mul(2));
        // Latency changes gradually near a cache's size, so each level keeps a factor of two clear of the
        // sizes of L1 and L2.
        let levels = [
            ("l1", middle_latency_between(0, bench.l1_bytes.map(|bytes| bytes / 2))),
            ("l2", middle_latency_between(doubled(bench.l1_bytes), host.l2_bytes.map(|bytes| bytes / 2))),
            ("l3", middle_latency_between(doubled(host.l2_bytes), cache_bytes.map(|bytes| bytes.low as u64))),
            ("dram", ladder.last().map(|step| step.latency_ns)),
        ];
        fn median_estimates<K: Ord + Clone>(all: &BTreeMap<K, Vec<f64>>) -> BTreeMap<K, Estimate> {
            all.iter().filter_map(|(key, repeats)| Some((key.clone(), median_estimate(repeats)?))).collect()
        }
        Memory {
            latency_ns: levels.into_iter().filter_map(|(name, found)| Some((name, found?))).collect(),
            numa_latency_ns: bench.numa.iter().map(|(&from, row)| (from, median_estimates(row))).collect(),
            bandwidth: median_estimates(&bench.bandwidth),
            threads: bench.threads,
            loaded_latency: bench.loaded.clone(),
            cache_bytes,
            ladder,
        }
    }

    /// Every figure, under its name as a metric of `cachelens compare`.
    pub fn figures(&self) -> Vec<(String, Estimate)> {
        let slowest = |is_local: bool| {
            let rows = self.numa_latency_ns.iter();
            let cells =
                rows.flat_map(|(from, row)| row.iter().filter(move |(to, _)| (from == *to) == is_local));
            cells.map(|(_, &latency)| latency).max_by(|a, b| a.value.total_cmp(&b.value))
        };
        let others = [
            ("cache_bytes", self.cache_bytes),
            ("local_latency_ns", slowest(true)),
            ("remote_latency_ns", slowest(false)),
        ];
        (self.latency_ns.iter().map(|(level, &found)| (format!("{level}_latency_ns"), found)))
            .chain(self.bandwidth.iter().map(|(kernel, &found)| (format!("{kernel}_bandwidth"), found)))
            .chain(others.into_iter().filter_map(|(name, found)| Some((name.into(), found?))))
            .collect()
    }
}

/// The buffer size at which latency is halfway between the smallest buffer's and the largest's. Its interval
/// runs between the measured sizes on either side.
fn effective_cache_size(ladder: &[LadderStep]) -> Option<Estimate> {
    let halfway = (ladder.first()?.latency_ns.value + ladder.last()?.latency_ns.value) / 2.0;
    let below = ladder.iter().position(|step| step.latency_ns.value > halfway)?.checked_sub(1)?;
    let (low, high) = (&ladder[below], ladder.get(below + 1)?);
    let fraction = (halfway - low.latency_ns.value) / (high.latency_ns.value - low.latency_ns.value);
    let (low, high) = (low.bytes as f64, high.bytes as f64);
    Some(Estimate::new(low + fraction * (high - low), low, high))
}

/// The sensors' readings in one window, which is about a second of a recording.
#[derive(Debug, Serialize, JsonSchema)]
pub struct SensorReading {
    /// The window's start, since the recording began.
    pub start_ns: u64,
    #[serde(flatten)]
    pub conditions: Conditions,
}

pub fn sensor_readings(recording: &Recording) -> Vec<SensorReading> {
    let with_readings = recording.windows.iter().filter(|window| window.conditions != Conditions::default());
    with_readings
        .map(|window| SensorReading { start_ns: window.start_ns, conditions: window.conditions })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_agrees_however_it_is_spelt() {
        assert!(agree("power_limit_watts", "600 W", "600") && agree("fabric_mhz", "1.467 GHz", "1466.67"));
        assert!(agree("smt", "Disabled", "off") && agree("boost", "1", "on"));
        assert!(!agree("power_limit_watts", "600 kW", "600") && !agree("smt", "enabled", "off"));
    }

    #[test]
    fn a_planted_ladder_gives_its_levels_and_its_cache() {
        let latency = |kib: u64| {
            [(32, 1.0), (1024, 4.0), (8192, 20.0)]
                .iter()
                .find(|level| kib <= level.0)
                .map_or(100.0, |level| level.1)
        };
        let ladder = (3..=18).map(|power| (1024 << power, vec![latency(1 << power); 3])).collect();
        let bench = MemoryBench { ladder, l1_bytes: Some(32 << 10), ..MemoryBench::default() };
        let found = Memory::of(&bench, &Host { l2_bytes: Some(1 << 20), ..Host::default() });
        assert_eq!(
            ["l1", "l2", "l3", "dram"].map(|level| found.latency_ns[level].value),
            [1.0, 4.0, 20.0, 100.0]
        );
        assert_eq!(
            found.cache_bytes.map(|bytes| (bytes.low as u64 >> 20, bytes.high as u64 >> 20)),
            Some((8, 16))
        );
    }
}
