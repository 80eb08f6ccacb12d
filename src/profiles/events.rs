//! What an event's name means on each CPU.

use super::Profile;
use crate::model::{CpuId, StallFormula};
use anyhow::{Result, ensure};
use serde::Deserialize;
use std::collections::BTreeMap;

pub const GENERIC: &str = "generic";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EventProfile {
    #[serde(skip)]
    pub name: String,
    pub title: String,
    #[serde(default)]
    cpus: Vec<Cpus>,
    /// General-purpose counters for each hardware thread that any of these events can use.
    pub counters: usize,
    /// Whether the NMI watchdog, when on, leaves one fewer.
    pub watchdog_takes_counter: bool,
    /// What a plain `record` samples and counts, beside CPU time and cycles.
    pub sample: Vec<String>,
    /// The counted events, in order of priority. Neighbours share a group when the counters must take turns.
    pub count: Vec<String>,
    pub memory_stalls: Option<StallFormula>,
    pub l3_domains: Option<L3Events>,
    pub events: BTreeMap<String, EventDef>,
}

/// What each L3 domain counts, for every process on it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct L3Events {
    pub accesses: String,
    pub misses: String,
    /// The mean latency of a miss is this, times `latency_scale`, over `latency_requests`.
    pub latency_sum: String,
    pub latency_requests: String,
    pub latency_scale: u32,
    pub latency_unit: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Cpus {
    vendor: String,
    #[serde(default)]
    family: u32,
    /// The first and the last model of each range.
    models: Vec<[u32; 2]>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EventDef {
    /// The event's encodings, as perf spells them. The first that the host has is used.
    pub perf: Vec<String>,
    /// Where the encoding comes from.
    pub source: String,
    #[serde(default)]
    pub caveats: Vec<String>,
    /// Events between samples, unless `-c` or `-F` says otherwise.
    pub period: Option<u64>,
    /// An event that must lead its group when it is sampled, on hosts that have that event.
    pub leader: Option<String>,
    /// Whether it has a fixed counter of its own, and so takes no general-purpose one.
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
