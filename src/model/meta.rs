//! What a recording says of itself. The field names are the file format: add with `#[serde(default)]`, never rename.

use super::{EventId, Experiment, Host, MemoryBench, StallFormula, Unsupported};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meta {
    pub id: String,
    pub started_unix_ns: u64,
    pub tool: String,
    pub host: Host,
    /// The name of the program recorded.
    pub program: String,
    pub proxy: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// Samples and windows refer to these by index.
    pub events: Vec<Event>,
    /// The calibrated cost of one probe hit.
    pub probe_hit_ns: Option<f64>,
    pub experiment: Option<Experiment>,
    pub memory_stalls: Option<StallFormula>,
    pub l3_latency_unit: Option<String>,
    /// The format that it was imported from.
    pub imported: Option<String>,
    pub notes: Vec<String>,
    #[serde(default)]
    pub budget: Option<Budget>,
    /// Our own CPU time before the first window: loading, calibrating, and reading the target's binaries.
    #[serde(default)]
    pub startup_cpu_ns: Option<u64>,
    /// Whether a sample has a route only if its request was measured.
    #[serde(default)]
    pub routes_need_probes: bool,
    #[serde(default)]
    pub memory: Option<MemoryBench>,
    /// This is set only for a fleet's sum, and is never in a file.
    #[serde(skip)]
    pub merged: Option<Merged>,
}

/// What a recording stands for, when it is the sum of many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Merged {
    pub recordings: u64,
    pub hosts: usize,
    /// The requests served, judged in each recording by the part that was probed.
    pub served: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    /// The most that cachelens may cost, as a share of the target's CPU time.
    pub share: f64,
    /// This is false where the user chose the sampling and left the budget as it was.
    pub covers_sampling: bool,
}

impl Meta {
    /// All that a recording can be grouped by. Its own labels override the host's facts.
    pub fn all_labels(&self) -> BTreeMap<String, String> {
        let known = [
            ("host", Some(&self.host.name)),
            ("proxy", self.proxy.as_ref()),
            ("program", Some(&self.program)),
        ];
        let mut all = self.host.facts();
        all.extend(known.into_iter().filter_map(|(name, value)| Some((name.into(), value?.clone()))));
        all.extend(self.labels.iter().map(|(name, value)| (super::units::key(name), value.clone())));
        all
    }

    /// An empty description with a new id, starting now.
    pub fn fresh() -> Meta {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), now);
        let tool = concat!("cachelens ", env!("CARGO_PKG_VERSION")).into();
        Meta { id: format!("{now:016x}{random:016x}"), started_unix_ns: now, tool, ..Meta::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EventUse {
    Sampled,
    Counted,
    /// The event is counted for all processes together.
    HostWide,
    /// The event is sampled only in short spells of an experiment.
    Experiment,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub name: String,
    pub usage: EventUse,
    /// What was really opened, as perf spells it.
    pub source: Option<String>,
    /// Why nothing was measured.
    pub unavailable: Option<Unsupported>,
    pub caveats: Vec<String>,
    /// How much of a counted event one probe hit causes.
    pub per_probe_hit: Option<f64>,
}

impl Event {
    pub const CPU_TIME: &str = "cpu-clock";
    pub const OFF_CPU: &str = "off-cpu";
    pub const CYCLES: &str = "cycles";
    pub const INSTRUCTIONS: &str = "instructions";
    pub const L3_MISSES: &str = "l3-misses";
    pub const L3_FILLS: &str = "l3-fills";
    pub const CACHE_SENSITIVITY: &str = "cache-sensitivity";
    pub const MEM_LATENCY: &str = "mem-latency";
    pub const TSC_SOURCE: &str = "msr/tsc/";
    /// The end of the caveat of an event whose samples the hardware filters. Files hold it, so it must not change.
    pub const FILTERED: &str = "no count of misses";

    /// Whether the hardware picked among the samples, so that their number counts nothing.
    pub fn is_filtered(&self) -> bool {
        self.caveats.iter().any(|caveat| caveat.ends_with(Event::FILTERED))
    }

    /// Each of these events with its id.
    pub fn with_ids(events: &[Event]) -> impl Iterator<Item = (EventId, &Event)> + Clone {
        (0..).map(EventId).zip(events)
    }

    pub fn new(name: &str, usage: EventUse) -> Event {
        let (source, unavailable, per_probe_hit) = (None, None, None);
        Event { name: name.into(), usage, source, unavailable, caveats: Vec::new(), per_probe_hit }
    }
}
