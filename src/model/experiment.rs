//! Holds what a cache sensitivity experiment records. The experiment takes cache away from the target process
//! and times its requests, or else observes the target's memory with hardware watchpoints.
//!
//! A round is one eviction of the caches with the requests that follow it. A route is a class of requests,
//! usually named by the first segment of the path. The probes are the uprobes that time each request.

use super::WatchMeasurements;
use super::ids::{Pid, RouteId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// How an experiment finds what a cache miss costs the target.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// Evict the caches by reading a large buffer, and time the requests that refill them.
    Evict,
    /// Give the target fewer ways of L3 through resctrl, and time its requests.
    Resctrl,
    /// Use watchpoints only, and take the cost of a miss from stall counters or from the host's latency.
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
    /// What the watchpoint phase measured, or `None` if no watchpoints were used.
    #[serde(default)]
    pub watching: Option<WatchMeasurements>,
    /// Why no watchpoints could be used. In a file from a release without watchpoints, both this field and
    /// `watching` are `None`.
    #[serde(default)]
    pub watch_refused: Option<String>,
    /// Whether this is a copy of an ordinary recording, which is kept for its miss curve while its costs and its
    /// samples are added up with others'. This field is never written to a file.
    #[serde(skip)]
    pub is_copy: bool,
}

impl Experiment {
    pub fn new(method: Method) -> Experiment {
        let latency = Latency::default();
        Experiment { method, sweep_bytes: 0, latency, watching: None, watch_refused: None, is_copy: false }
    }
}

/// How much an experiment slowed the target: the 99th percentile of the time that its requests spent running
/// or waiting to run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Latency {
    /// The percentile before the target was disturbed.
    pub before_ns: Option<u64>,
    /// The percentile in the worst round, or the target's longest pause if that was longer.
    pub worst_ns: Option<u64>,
    /// The limit on `worst_ns`, above which the experiment stops.
    pub limit_ns: Option<u64>,
    /// Whether an eviction was abandoned, because its pause would have passed the limit.
    #[serde(default)]
    pub pause_was_cut: bool,
}

impl Latency {
    /// Whether the worst latency exceeded the limit, or would have if its pause had not been cut short.
    pub fn reached_limit(&self) -> bool {
        self.pause_was_cut || self.worst_ns.zip(self.limit_ns).is_some_and(|(worst, limit)| worst > limit)
    }
}

/// Why a round's timings can't be used.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rejection {
    /// The target ran on the evicted CPUs during the eviction, and so refilled some of the cache.
    TargetRan,
    /// Some of the round's records from BPF were lost.
    RecordsLost,
    /// The target went on to serve its requests on other CPUs than those that were evicted.
    Moved,
    /// The eviction was abandoned, because its pause would have passed the limit on latency.
    CutShort,
}

/// One eviction, and the requests that followed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// How long the eviction kept the target off its CPUs.
    pub burst_ns: u64,
    pub rejected: Option<Rejection>,
    pub canary: Canary,
    /// The requests that began before the eviction ended, each in a bin of its own.
    pub interrupted: Vec<Bin>,
    /// The requests that began after the eviction, in the order that their work was done. Later bins hold
    /// more requests.
    pub recovery: Vec<Bin>,
    /// Whether stacks or cache lines were sampled in this round. Sampling distorts the requests' times, so
    /// such a round has no bins.
    #[serde(default)]
    pub untimed: bool,
    /// The number of threads that served the round's requests, or 0 if that is not known.
    #[serde(default)]
    pub threads: u32,
    /// The load latency that was measured just before this round's eviction.
    #[serde(default)]
    pub rung: Option<Rung>,
}

/// One point on a curve of load latency against buffer size. The size at which loads start to miss shows how
/// much cache the host really gives.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rung {
    pub bytes: u64,
    /// The time of a dependent load in a buffer of `bytes`, just after the whole buffer was read.
    pub load_ns: f32,
}

impl Rung {
    /// The share of a flushed line's latency at which a buffer counts as too large for the cache. The value
    /// is a judgement: a lower one could mistake slow L3 hits for misses, and a higher one might never be
    /// reached.
    pub const MISS_THRESHOLD: f32 = 0.7;
}

/// What an experiment learns, other than the times after an eviction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Observation {
    /// How much of the target's memory timed reads found in cache, at points after an eviction. This variant
    /// is read from older files and never written.
    Survey(Vec<Footprint>),
    /// How much memory the target referenced, at points after its pages' referenced bits were cleared. This
    /// variant is read from older files and never written.
    Pages { pause_ns: u64, counts: Vec<Footprint> },
    /// A period in which stacks were sampled at a high rate. Its times count from the start of the recording.
    Sampled {
        pid: Pid,
        /// Whether the target was deprived of cache in this period.
        starved: bool,
        start_ns: u64,
        end_ns: u64,
        /// The requests served in that time, by route.
        requests: BTreeMap<RouteId, u32>,
    },
    /// The requests that were timed under one resctrl allocation.
    Step(Step),
}

/// The bytes of memory that the target had used after serving some number of requests.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Footprint {
    /// The requests served so far.
    pub requests: u32,
    pub bytes: u64,
}

/// The requests that were served under one resctrl allocation of L3.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// The number of the cycle that this step belongs to. A cycle tries every allocation once, in random
    /// order.
    pub cycle: u32,
    /// The size of this step's L3 allocation.
    pub allowed_bytes: u64,
    /// The size of the target's L3 allocation when it is not restricted.
    pub full_bytes: u64,
    /// The L3 that the target really held, where resctrl can monitor occupancy.
    pub occupied_bytes: Option<u64>,
    /// Whether the target's L3 occupancy had stopped changing.
    pub settled: bool,
    /// The number of threads that served the step's requests.
    pub threads: u32,
    /// The step's requests, in one bin for each route.
    pub bins: Vec<Bin>,
}

/// The summed costs of one route's requests at one position in a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bin {
    /// The requests' place in the order of service after the eviction. Positions below 8 are exact, and then
    /// there are four to each doubling. The position is 0 for interrupted requests and in a resctrl step.
    pub position: u16,
    pub route: RouteId,
    pub requests: u32,
    pub cpu_ns: u64,
    /// The part of `cpu_ns` that the probes took.
    pub probe_ns: u64,
    /// The cache lines fetched from beyond L3, or `None` unless a counter covered every request in the bin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fills: Option<u64>,
}

impl Bin {
    /// The requests' CPU time without the probes' share.
    pub fn net_ns(&self) -> f64 {
        self.cpu_ns.saturating_sub(self.probe_ns).max(1) as f64
    }
}

/// The timings of the canary: a pointer chase of our own, which is warm before each eviction and so shows
/// whether the eviction worked. A lap is one pass over the chase. Times are in nanoseconds per cache line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Canary {
    pub bytes: u64,
    /// The time of the fastest lap, with the chase in cache.
    pub hot: f32,
    /// The time of a lap after every line was flushed by address.
    pub flushed: f32,
    /// The time of the first lap after the eviction.
    pub evicted: f32,
    /// The extra time, compared with warm laps, of the laps that refilled the cache after the eviction.
    pub refill: f32,
    /// Whether the chase's lines lie apart, so that a miss on one can't prefetch another.
    #[serde(default)]
    pub sparse: bool,
}

impl Canary {
    /// Whether the eviction left the canary about as slow as a flush did, and a flush slowed it clearly. The
    /// factors 0.8 and 1.5 are judgements that leave room for the noise of timing a single lap.
    pub fn proves_eviction(&self) -> bool {
        self.evicted >= 0.8 * self.flushed
            && self.flushed > 1.5 * self.hot
            && self.evicted.is_finite()
            && self.hot > 0.0
    }
}
