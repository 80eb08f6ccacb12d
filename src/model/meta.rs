//! Defines a recording's metadata: its host, its target, its events and how it was made. The probes are the
//! uprobes that time the target's requests.
//!
//! The field names are the file format: add a field with `#[serde(default)]`, and never rename one.

use super::{
    Container, EventId, Experiment, Host, MemoryBench, StallFormula, Unsupported, WatchMeasurements,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meta {
    /// A unique id, which keeps a recording from being counted twice.
    pub id: String,
    pub started_unix_ns: u64,
    /// The name and version of the program that made the recording.
    pub tool: String,
    pub host: Host,
    /// The name of the program recorded.
    pub program: String,
    /// The name of the proxy profile that placed the probes, if there were any.
    pub proxy: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// The events that were asked for. An `EventId` is an index into this list.
    pub events: Vec<Event>,
    /// The calibrated cost of one probe hit.
    pub probe_hit_ns: Option<f64>,
    pub experiment: Option<Experiment>,
    /// What hardware watchpoints measured of the working set, in a recording that is not an experiment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watching: Option<WatchMeasurements>,
    pub memory_stalls: Option<StallFormula>,
    /// The unit in which the PMU counts the latency of L3 misses.
    pub l3_latency_unit: Option<String>,
    /// The format of the file that the recording was imported from, if it was imported.
    pub imported: Option<String>,
    pub notes: Vec<String>,
    #[serde(default)]
    pub budget: Option<Budget>,
    /// The CPU time that cachelens used before it began to record: loading BPF, calibrating, and reading the
    /// target's binaries.
    #[serde(default)]
    pub startup_cpu_ns: Option<u64>,
    /// Whether a sample's route (its class of request) is known only while the probes are attached, because
    /// the target's stacks do not show their request.
    #[serde(default)]
    pub routes_need_probes: bool,
    /// If `routes_need_probes` is set, how long from the start samples still had routes without the probes.
    #[serde(default)]
    pub routes_without_probes_until_ns: u64,
    /// The results of `host --measure`.
    #[serde(default)]
    pub memory: Option<MemoryBench>,
    #[serde(default)]
    pub accounting: Accounting,
    /// Whether every stall (one request holding up its worker) was looked for, so that a recording which
    /// lists none had none.
    #[serde(default)]
    pub watches_stalls: bool,
    /// The containers that the target's processes ran in. A `ContainerId` is an index into this list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub containers: Vec<Container>,
    /// Whether every one of the target's processes ran in one of `containers`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_contained: bool,
    /// What was added up, if this recording is the sum of many. This field is never written to a file.
    #[serde(skip)]
    pub merged: Option<Merged>,
}

/// How requests are followed from their start to their end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Accounting {
    /// Uprobes in the proxy's own code mark each step.
    #[default]
    Uprobes,
    /// The proxy's memory is read at its socket calls, and uprobes mark only the steps that make none.
    Sockets,
    /// An async runtime's tasks are followed by its tables, and requests start and end by the bytes on the sockets.
    Tasks,
    /// Only the bytes on the sockets are read, and the order of a thread's calls tells whose work is whose.
    Traffic,
}

impl Accounting {
    /// A note on how requests were followed and what that can't show, for the methods with such limits.
    pub fn caveat(self) -> Option<&'static str> {
        match self {
            Accounting::Uprobes | Accounting::Sockets => None,
            Accounting::Tasks => Some(
                "requests were followed by tokio's tasks, with no symbols; that shows no status over HTTP/2, and no timer from any other wait",
            ),
            Accounting::Traffic => Some(
                "requests were followed by their HTTP/1 traffic alone; a route's cost is estimated from the order of socket calls, and leaves out threads that make none",
            ),
        }
    }
}

/// What a recording stands for, when it is the sum of many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Merged {
    pub recordings: u64,
    pub hosts: usize,
    /// The number of requests served, extrapolated in each recording from the part that was probed.
    pub served: Option<f64>,
    /// How much earlier than `Meta::started_unix_ns` the first of the recordings began.
    #[serde(skip)]
    pub earlier_ns: u64,
}

/// The limit on the overhead of cachelens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    /// The most that cachelens may cost, as a share of the target's CPU time.
    pub share: f64,
    /// Whether the cost of sampling counts against the budget. It does not if the user kept the default
    /// budget, and either chose the sampling or ran an experiment.
    pub covers_sampling: bool,
}

impl Meta {
    /// The `proxy` of a recording whose requests the user marked by naming two functions.
    pub const CUSTOM_PROXY: &str = "custom";
    /// The `proxy` of a recording of any other HTTP server.
    pub const ANY_SERVER: &str = "http";

    /// The name of the proxy, unless that could be any program.
    pub fn known_proxy(&self) -> Option<&str> {
        self.proxy.as_deref().filter(|name| ![Meta::CUSTOM_PROXY, Meta::ANY_SERVER].contains(name))
    }

    /// The labels that all the target's processes have from their containers.
    fn container_labels(&self) -> Vec<(&str, &str)> {
        let mut labels = self.containers.first().map(Container::labels).unwrap_or_default();
        labels.retain(|label| {
            self.is_contained && self.containers.iter().all(|other| other.labels().contains(label))
        });
        labels
    }

    /// Every name and value that recordings can be grouped by. The user's labels override facts about the
    /// host.
    pub fn all_labels(&self) -> BTreeMap<String, String> {
        let known = [
            ("host", Some(&self.host.name)),
            ("proxy", self.proxy.as_ref()),
            ("program", Some(&self.program)),
        ];
        let mut all = self.host.facts();
        all.extend(known.into_iter().filter_map(|(name, value)| Some((name.into(), value?.clone()))));
        all.extend(self.container_labels().into_iter().map(|(name, value)| (name.into(), value.into())));
        all.extend(self.labels.iter().map(|(name, value)| (super::units::key(name), value.clone())));
        all
    }

    /// Empty metadata with a new id, and with the present as its start time.
    pub fn fresh() -> Meta {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), now);
        let tool = concat!("cachelens ", env!("CARGO_PKG_VERSION")).into();
        Meta { id: format!("{now:016x}{random:016x}"), started_unix_ns: now, tool, ..Meta::default() }
    }
}

/// How an event was measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EventUse {
    /// The event triggers stack samples.
    Sampled,
    /// The event is counted for each request.
    Counted,
    /// The event is counted for all processes together.
    HostWide,
    /// The event is sampled only in short periods of a cache sensitivity experiment.
    Experiment,
}

/// An event that a recording sampled or counted, or tried to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub name: String,
    pub usage: EventUse,
    /// The perf event that was opened for this name, in perf's syntax.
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
    /// The `source` of cycles that were read from the time stamp counter, for want of a PMU.
    pub const TSC_SOURCE: &str = "msr/tsc/";
    /// The closing words of the caveat that marks an event whose samples the hardware filters. Files hold
    /// this text, so it must not change.
    pub const FILTERED: &str = "no count of misses";

    /// Whether the hardware discarded some samples, so that their number does not measure the event's count.
    pub fn is_filtered(&self) -> bool {
        self.caveats.iter().any(|caveat| caveat.ends_with(Event::FILTERED))
    }

    /// Pairs each event with its id, which is its index in `events`.
    pub fn with_ids(events: &[Event]) -> impl Iterator<Item = (EventId, &Event)> + Clone {
        (0..).map(EventId).zip(events)
    }

    pub fn new(name: &str, usage: EventUse) -> Event {
        let (source, unavailable, per_probe_hit) = (None, None, None);
        Event { name: name.into(), usage, source, unavailable, caveats: Vec::new(), per_probe_hit }
    }
}
