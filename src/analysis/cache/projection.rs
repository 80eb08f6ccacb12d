//! Projects a request's cost onto each host generation, by reading a curve of cost against cache size at the
//! cache that one thread has on that generation.

use crate::model::Estimate;
use crate::profiles::{Generation, Sharing};
use schemars::JsonSchema;
use serde::Serialize;

pub const ASSUMPTIONS: [&str; 4] = [
    "Only the amount of cache changes: each thread keeps the clock, IPC and memory latency that it had here",
    "Every thread of the host is busy with the same traffic, and the threads of a core split its cache evenly",
    "Caches keep what was used most recently, and L3 holds what L2 evicts",
    "Requests per host count only the CPU time of requests, at full utilisation",
];

/// Whether a generation's cost was read off the curve, or is only bounded because the curve can't give it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    Projected,
    Bound,
}

/// What a request is projected to cost on one host generation.
#[derive(Debug, Serialize, JsonSchema)]
pub struct GenerationCost {
    pub name: String,
    pub title: String,
    /// Whether the user described this host on the command line.
    #[serde(skip)]
    pub is_what_if: bool,
    pub sharing: Sharing,
    /// The cache that one thread has on this generation, with this sharing.
    pub cache_bytes: u64,
    /// Whether a figure behind `cache_bytes` is unconfirmed.
    pub unconfirmed: bool,
    pub threads: u32,
    pub basis: Basis,
    /// A request's CPU time on this generation over its CPU time as recorded.
    pub cost_ratio: Option<Estimate>,
    /// The cache misses of one request. They are modelled, never counted.
    pub misses_per_request: Option<Estimate>,
    /// The cost over that on the generation which this one replaces, with the same sharing.
    pub over_predecessor: Option<RelativeCost>,
    /// Why the cost is only a bound.
    pub reason: Option<String>,
    /// The rate that the whole host could serve, at equal clock and IPC.
    pub requests_per_second: Option<Estimate>,
    /// The ratio that a recording on that generation shows, at the same mix of routes. It includes any change
    /// of clock and IPC.
    pub measured_ratio: Option<f64>,
}

/// One generation's cost over that of the generation named here. The interval leaves out the errors that the
/// two have in common.
#[derive(Debug, Serialize, JsonSchema)]
pub struct RelativeCost {
    pub name: String,
    pub title: String,
    pub cost_ratio: Estimate,
}

/// The cost and the misses that a curve gives for one cache size.
pub struct Projected {
    pub cost_ratio: Option<Estimate>,
    pub misses_per_request: Option<Estimate>,
    /// Why the cost is only a bound.
    pub reason: Option<String>,
}

/// A curve of cost against one thread's cache, for all requests or for one route's.
pub trait Projector {
    fn at(&self, sharing: Sharing, cache_bytes: f64) -> Projected;

    /// The cost with one amount of cache over the cost with another, where the curve can give that.
    fn relative_cost(&self, cache_bytes: f64, base_bytes: f64) -> Option<Estimate>;

    /// The CPU time of a request as recorded.
    fn warm_ns(&self) -> Option<f64>;
}

pub fn project(curve: &impl Projector, generations: &[Generation]) -> Vec<GenerationCost> {
    let cost_on = |generation: &Generation, sharing| {
        let cache_bytes = generation.cache_bytes(sharing)?;
        let threads = generation.threads.value;
        let Projected { cost_ratio, misses_per_request, reason } = curve.at(sharing, cache_bytes as f64);
        let rate = |(ratio, warm_ns): (Estimate, f64)| {
            let at = |ratio: f64| f64::from(threads) * 1e9 / (warm_ns * ratio);
            Estimate::new(at(ratio.value), at(ratio.high), at(ratio.low))
        };
        let relative_to = |base: &Generation| {
            let cost_ratio = curve.relative_cost(cache_bytes as f64, base.cache_bytes(sharing)? as f64)?;
            Some(RelativeCost { name: base.name.clone(), title: base.title.clone(), cost_ratio })
        };
        Some(GenerationCost {
            name: generation.name.clone(),
            title: generation.title.clone(),
            is_what_if: generation.is_what_if,
            sharing,
            cache_bytes,
            unconfirmed: generation.cache_unconfirmed(),
            threads,
            basis: if reason.is_some() { Basis::Bound } else { Basis::Projected },
            cost_ratio,
            misses_per_request,
            over_predecessor: generations.iter().find(|base| generation.replaces(base)).and_then(relative_to),
            reason,
            requests_per_second: cost_ratio.zip(curve.warm_ns()).map(rate),
            measured_ratio: None,
        })
    };
    generations
        .iter()
        .flat_map(|generation| {
            [Sharing::Private, Sharing::Shared].map(|sharing| cost_on(generation, sharing))
        })
        .flatten()
        .collect()
}
