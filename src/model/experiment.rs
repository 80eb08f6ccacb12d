use super::Watching;
use super::ids::{Pid, RouteId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Evict,
    Resctrl,
    Watch,
}

/// How a recording measured cache sensitivity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experiment {
    pub method: Method,
    /// The bytes that each eviction read, or 0 if there were no evictions.
    pub sweep_bytes: u64,
    #[serde(default)]
    pub latency: Latency,
    /// This is absent where no watchpoints were used.
    #[serde(default)]
    pub watching: Option<Watching>,
    /// Why no watchpoints could be used. A recording from a release without watchpoints has neither this nor
    /// `watching`.
    #[serde(default)]
    pub watch_refused: Option<String>,
}

impl Experiment {
    pub fn new(method: Method) -> Experiment {
        let latency = Latency::default();
        Experiment { method, sweep_bytes: 0, latency, watching: None, watch_refused: None }
    }
}

/// The 99th percentile of the disturbed process's requests, running or waiting to run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Latency {
    pub before_ns: Option<u64>,
    /// The percentile in the worst round, or the longest pause if that was longer.
    pub worst_ns: Option<u64>,
    /// The experiment stops if `worst_ns` passes this.
    pub limit_ns: Option<u64>,
}

impl Latency {
    pub fn passed_limit(&self) -> bool {
        self.worst_ns.zip(self.limit_ns).is_some_and(|(worst, limit)| worst > limit)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rejection {
    TargetRan,
    RecordsLost,
    /// The target served its requests on other CPUs.
    Moved,
}

/// One eviction, and the requests that followed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// How long the target was kept off its CPUs.
    pub burst_ns: u64,
    pub rejected: Option<Rejection>,
    pub canary: Canary,
    /// Requests that began before the eviction ended, one to a bin.
    pub interrupted: Vec<Bin>,
    /// The other requests, in the order that their work was done. Later positions hold more requests.
    pub recovery: Vec<Bin>,
    /// Whether its stacks or lines were sampled. That spoils its times, so it then has no bins.
    #[serde(default)]
    pub untimed: bool,
    /// The number of threads that served its requests, or 0 if that is not known.
    #[serde(default)]
    pub threads: u32,
    #[serde(default)]
    pub rung: Option<Rung>,
}

/// The latency in one of a series of ever larger buffers, which finds how much cache the host really gives.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rung {
    pub bytes: u64,
    /// The time of a dependent load in that much data, just after reading it all.
    pub load_ns: f32,
}

impl Rung {
    /// A load that takes this share of a miss's time or more has mostly missed.
    pub const MISSING: f32 = 0.7;
}

/// What an experiment learns, other than the times after an eviction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Observation {
    /// The process's own memory found in cache, at points after an eviction. Only older recordings have it.
    Survey(Vec<Footprint>),
    /// The pages that it referenced, at points after their marks were cleared. Only older recordings have it.
    Pages {
        pause_ns: u64,
        counts: Vec<Footprint>,
    },
    /// A spell in which stacks were sampled quickly, with or without cache. Times are since the recording began.
    Sampled {
        pid: Pid,
        starved: bool,
        start_ns: u64,
        end_ns: u64,
        /// The requests served in that time, by route.
        requests: BTreeMap<RouteId, u32>,
    },
    Step(Step),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Footprint {
    /// The requests served so far.
    pub requests: u32,
    pub bytes: u64,
}

/// The requests under one allocation of L3.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Each cycle has every allocation once, in random order.
    pub cycle: u32,
    pub allowed_bytes: u64,
    /// What the process has when it is left alone.
    pub full_bytes: u64,
    pub occupied_bytes: Option<u64>,
    /// Whether its occupancy had stopped changing.
    pub settled: bool,
    pub threads: u32,
    /// There is one bin for each route.
    pub bins: Vec<Bin>,
}

/// One route's requests at one position in a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bin {
    pub position: u16,
    pub route: RouteId,
    pub requests: u32,
    pub cpu_ns: u64,
    pub probe_ns: u64,
    /// Lines fetched from beyond L3, where a counter had them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fills: Option<u64>,
}

impl Bin {
    /// The requests' CPU time without the probes' share.
    pub fn net_ns(&self) -> f64 {
        self.cpu_ns.saturating_sub(self.probe_ns).max(1) as f64
    }
}

/// A pointer chase of our own that goes through the eviction too, and so shows whether it worked. Times are nanoseconds
/// for each of its lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Canary {
    pub bytes: u64,
    pub hot: f32,
    /// The lap after each line was flushed by address.
    pub flushed: f32,
    /// The first lap after the eviction.
    pub evicted: f32,
    /// The extra time over all the laps until it was warm again.
    pub refill: f32,
    /// Whether its lines lie apart, so that no miss brings in another's data.
    #[serde(default)]
    pub sparse: bool,
}

impl Canary {
    /// Whether the eviction left the canary about as slow as a flush did, and a flush made a difference at all.
    pub fn proves_eviction(&self) -> bool {
        self.evicted >= 0.8 * self.flushed
            && self.flushed > 1.5 * self.hot
            && self.evicted.is_finite()
            && self.hot > 0.0
    }
}
