use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Evict,
}

/// How cache was taken away during a recording.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experiment {
    pub method: Method,
    pub sweep_bytes: u64,
    pub canary_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rejection {
    TargetRan,
    RecordsLost,
}

/// One eviction, and the requests that followed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// How long the target was kept off its CPUs.
    pub burst_ns: u64,
    pub rejected: Option<Rejection>,
    /// Nanoseconds for each load of the canary: hot, after the eviction, and after flushing each line.
    pub canary_hot: f32,
    pub canary_evicted: f32,
    pub canary_flushed: f32,
    /// Requests that began before the eviction ended, one to a bin.
    pub interrupted: Vec<Bin>,
    /// The others, in the order that they ended. Later positions hold more requests.
    pub recovery: Vec<Bin>,
}

/// One route's requests at one position in a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bin {
    pub position: u16,
    pub route: u32,
    pub requests: u32,
    pub cpu_ns: u64,
    pub probe_ns: u64,
}
