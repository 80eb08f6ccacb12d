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
    pub canary: Canary,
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

/// A chase of our own that goes through the eviction too. Times are nanoseconds for each of its lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Canary {
    pub bytes: u64,
    pub hot: f32,
    /// After each line was flushed by address.
    pub flushed: f32,
    /// The first lap after the eviction.
    pub evicted: f32,
    /// The extra time over all the laps until it was warm again.
    pub refill: f32,
}
