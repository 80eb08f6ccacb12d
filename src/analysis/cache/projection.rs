//! Reads each host generation's cost off the curve, where the curve reaches it.

use super::Measured;
use crate::model::Estimate;
use crate::model::units::bytes;
use crate::profiles::{Generation, Sharing};
use schemars::JsonSchema;
use serde::Serialize;

/// The time of an L3 hit over that of a miss, for a method that has no canary.
const USUAL_BEST_CASE: f64 = 50.0 / 350.0;

pub const ASSUMPTIONS: [&str; 4] = [
    "Only the amount of cache changes: each thread keeps the clock, IPC and memory latency that it had here",
    "Every thread of the host is busy with the same traffic, and the threads of a core split its cache evenly",
    "Caches keep what was used most recently, and L3 holds what L2 evicts",
    "Requests per host count only the CPU time of requests, at full utilisation",
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    Projected,
    Bound,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct GenerationCost {
    pub name: String,
    pub title: String,
    pub sharing: Sharing,
    pub cache_bytes: u64,
    /// Whether a figure behind `cache_bytes` is unconfirmed.
    pub unconfirmed: bool,
    pub threads: u32,
    pub basis: Basis,
    pub cost_ratio: Option<Estimate>,
    /// Why it is only a bound.
    pub reason: Option<String>,
    /// For the whole host, at equal clock and IPC.
    pub requests_per_second: Option<Estimate>,
    /// From a recording on that generation, at the same mix of routes. It includes any change of clock and IPC.
    pub measured_ratio: Option<f64>,
}

/// The cost ratio, and why it is only a bound.
fn cost(measured: &Measured, route: Option<&str>, cache_bytes: f64) -> (Option<Estimate>, Option<String>) {
    let fits = &measured.fits;
    let (at, cold) = (fits.at(route, cache_bytes), fits.cold_ratio(route));
    let Some(host) = measured.host_cache.filter(|_| measured.bounded) else {
        let loose = at.zip(cold).map(|(at, cold)| Estimate::new(at.value, 1.0, cold.high));
        return (loose, Some("time alone does not bound the working set from above".into()));
    };
    if cache_bytes > host.value {
        let best = if measured.fits_host { 1.0 } else { measured.best_case.unwrap_or(USUAL_BEST_CASE) };
        let why =
            format!("this host gave only {}, so the gain from more was not measured", bytes(host.value));
        (Some(Estimate::new(1.0, best, 1.0)), Some(why))
    } else if let Some(cold) = cold.filter(|_| cache_bytes < fits.best.least_bytes) {
        let least = bytes(fits.best.least_bytes);
        (
            None,
            Some(format!(
                "nothing was measured below {least}, where the cost was at least {:.2} times",
                cold.low
            )),
        )
    } else {
        (at, None)
    }
}

pub fn project(measured: &Measured, route: Option<&str>, generations: &[Generation]) -> Vec<GenerationCost> {
    let warm_ns = measured.fits.best.response(route).map(|response| response.warm_ns);
    let one = |generation: &Generation, sharing| {
        let (cache_bytes, threads) = (generation.cache_bytes(sharing)?, generation.threads.value);
        // The curve is of all the threads that were disturbed together.
        let together = if sharing == Sharing::Private { measured.threads } else { 1.0 };
        let (cost_ratio, reason) = cost(measured, route, together * cache_bytes as f64);
        let rate = |(ratio, warm_ns): (Estimate, f64)| {
            let at = |ratio: f64| f64::from(threads) * 1e9 / (warm_ns * ratio);
            Estimate::new(at(ratio.value), at(ratio.high), at(ratio.low))
        };
        Some(GenerationCost {
            name: generation.name.clone(),
            title: generation.title.clone(),
            sharing,
            cache_bytes,
            unconfirmed: generation.cache_unconfirmed(),
            threads,
            basis: if reason.is_some() { Basis::Bound } else { Basis::Projected },
            cost_ratio,
            reason,
            requests_per_second: cost_ratio.zip(warm_ns).map(rate),
            measured_ratio: None,
        })
    };
    generations
        .iter()
        .flat_map(|generation| [Sharing::Private, Sharing::Shared].map(|sharing| one(generation, sharing)))
        .flatten()
        .collect()
}
