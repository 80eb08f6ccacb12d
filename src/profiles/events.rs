//! Parses event profiles, which map portable event names such as `l3-misses` to each CPU model's PMU
//! encodings.

use super::Profile;
use crate::model::{CpuId, StallFormula};
use anyhow::{Result, ensure};
use serde::Deserialize;
use std::collections::BTreeMap;

/// The name of the profile whose events are valid on any CPU.
pub const GENERIC: &str = "generic";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EventProfile {
    #[serde(skip)]
    pub name: String,
    pub title: String,
    #[serde(default)]
    cpus: Vec<Cpus>,
    /// The number of general-purpose counters in each hardware thread that any of these events can use.
    pub counters: usize,
    /// Whether the NMI watchdog, when it is on, occupies one of those counters.
    pub watchdog_takes_counter: bool,
    /// The events that `record` samples by default, beside CPU time.
    pub sample: Vec<String>,
    /// The events that `record` counts by default, beside cycles, in order of priority. Neighbours in the
    /// list share a group when the counters must be multiplexed.
    pub count: Vec<String>,
    pub memory_stalls: Option<StallFormula>,
    pub l3_domains: Option<L3Events>,
    pub events: BTreeMap<String, EventDef>,
}

/// The events that each L3 cache's own PMU counts, for all processes together.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct L3Events {
    pub accesses: String,
    pub misses: String,
    /// The event that sums the latency of misses. The mean latency is its count, times `latency_scale`,
    /// divided by the count of `latency_requests`.
    pub latency_sum: String,
    pub latency_requests: String,
    pub latency_scale: u32,
    pub latency_unit: String,
}

/// A set of CPU models that a profile applies to.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Cpus {
    vendor: String,
    #[serde(default)]
    family: u32,
    /// The first and the last model of each range.
    models: Vec<[u32; 2]>,
}

/// How to open one named event.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EventDef {
    /// The event's encodings, as perf spells them. The first that the host has is used.
    pub perf: Vec<String>,
    /// Where the encoding comes from.
    pub source: String,
    #[serde(default)]
    pub caveats: Vec<String>,
    /// The number of events between samples, unless `-c` or `-F` says otherwise.
    pub period: Option<u64>,
    /// The event that must lead the perf group when this one is sampled, on hosts that have that leader.
    pub leader: Option<String>,
    /// Whether the event has a fixed counter of its own, and so takes no general-purpose one.
    #[serde(default)]
    pub fixed_counter: bool,
}

impl EventProfile {
    pub fn is_generic(&self) -> bool {
        self.name == GENERIC
    }

    pub(super) fn matches(&self, cpu: &CpuId) -> bool {
        // A profile that names no CPU is a user's own, for whichever host it is used on.
        self.cpus.is_empty() && !self.is_generic()
            || self.cpus.iter().any(|cpus| {
                (cpus.vendor == cpu.vendor && cpus.family == cpu.family)
                    && cpus.models.iter().any(|&[first, last]| (first..=last).contains(&cpu.model))
            })
    }
}

impl Profile for EventProfile {
    const FOLDER: &str = "events";

    fn finish(&mut self, name: &str) -> Result<()> {
        self.name = name.into();
        for (name, event) in &self.events {
            ensure!(!event.perf.is_empty(), "the event `{name}` needs at least one spelling in `perf`");
            ensure!(!event.source.is_empty(), "the event `{name}` needs the `source` of its encoding");
            ensure!(event.period != Some(0), "the event `{name}` needs a period of at least 1");
        }
        Ok(())
    }
}
