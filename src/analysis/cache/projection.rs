//! Projects a request's cost onto each host generation, by reading a curve of cost against cache size at the
//! cache that one thread has on that generation.

use crate::analysis::load::{Capacity, LoadPoint};
use crate::model::Estimate;
use crate::profiles::{Generation, Sharing};
use schemars::JsonSchema;
use serde::Serialize;

pub const ASSUMPTIONS: [&str; 4] = [
    "Each thread keeps the clock, IPC and idle memory latency that it had here, unless --what-if says otherwise",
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
    /// The cache that one thread has on this generation, with this sharing. Where that was measured, it is the thread's
    /// even share and the shared data in the other threads' shares.
    pub cache_bytes: u64,
    /// Whether a figure behind `cache_bytes` is unconfirmed.
    pub unconfirmed: bool,
    pub threads: u32,
    /// The rated power (TDP) of the CPUs, or of the proxy's share of them, if the profile gives it.
    pub watts: Option<f64>,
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
    /// Cost and latency at each utilisation. Only all routes together have them, and only in each generation's one
    /// answer: its `measured` row, or if there is none its `private` one.
    pub load: Vec<LoadPoint>,
    /// What the host serves within a limit on latency. It is null where `load` is empty.
    pub capacity: Option<Capacity>,
}

/// Which of a generation's rows is reported as its result: the one with measured sharing, or if there is none
/// the one that takes all data as private.
pub fn answer_sharing(costs: &[GenerationCost]) -> Sharing {
    if costs.iter().any(|cost| cost.sharing == Sharing::Measured) {
        Sharing::Measured
    } else {
        Sharing::Private
    }
}

/// One row for each generation, as `answer_sharing` chooses it.
pub fn answers(costs: &[GenerationCost]) -> impl Iterator<Item = &GenerationCost> {
    let sharing = answer_sharing(costs);
    costs.iter().filter(move |cost| cost.sharing == sharing)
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
    pub cache_bytes: u64,
    pub cost_ratio: Option<Estimate>,
    pub misses_per_request: Option<Estimate>,
    /// Why the cost is only a bound.
    pub reason: Option<String>,
}

/// A curve of cost against one thread's cache, for all requests or for one route's.
pub trait Projector {
    /// Returns `None` if the generation's caches, or the sharing, are not known.
    fn on(&self, generation: &Generation, sharing: Sharing) -> Option<Projected>;

    /// The cost on one generation over the cost on another, where the curve can give that.
    fn relative_cost(&self, generation: &Generation, base: &Generation, sharing: Sharing)
    -> Option<Estimate>;

    /// The CPU time of a request as recorded.
    fn warm_ns(&self) -> Option<f64>;
}

pub fn project(curve: &impl Projector, generations: &[Generation]) -> Vec<GenerationCost> {
    let cost_on = |generation: &Generation, sharing| {
        let threads = generation.threads.value;
        let Projected { cache_bytes, cost_ratio, misses_per_request, reason } =
            curve.on(generation, sharing)?;
        let rate = |(ratio, warm_ns): (Estimate, f64)| ratio.dividing(f64::from(threads) * 1e9 / warm_ns);
        let relative_to = |base: &Generation| {
            let cost_ratio = curve.relative_cost(generation, base, sharing)?;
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
            watts: generation.watts(),
            basis: if reason.is_some() { Basis::Bound } else { Basis::Projected },
            cost_ratio,
            misses_per_request,
            over_predecessor: generations.iter().find(|base| generation.replaces(base)).and_then(relative_to),
            reason,
            requests_per_second: cost_ratio.zip(curve.warm_ns()).map(rate),
            measured_ratio: None,
            load: Vec::new(),
            capacity: None,
        })
    };
    generations
        .iter()
        .flat_map(|generation| {
            [Sharing::Private, Sharing::Shared, Sharing::Measured].map(|sharing| cost_on(generation, sharing))
        })
        .flatten()
        .collect()
}
