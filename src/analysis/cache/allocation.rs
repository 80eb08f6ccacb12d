//! Turns a resctrl experiment into a curve of cost against cache size.
//!
//! A *step* holds the process at one allocation of L3, and a *cycle* takes each step once. A step's cost
//! ratio is its CPU time per request over that with the full allocation in the same cycle, so that drift
//! cancels.

use super::Sizes;
use super::curve::{Bracket, CostCurve, Fit, Fits, Knot, Measured, Response, monotone_ratios};
use super::recovery::{Tally, tallies_of};
use super::rounds::Rounds;
use crate::analysis::statistics::{Weighted, median, ratio, ratio_at_base_weights, resample};
use crate::model::{Estimate, Gauge, Observation, Recording, Step, Totals};
use std::collections::{BTreeMap, BTreeSet};

/// A step with fewer requests than this is left out, because its mean cost would be mostly noise.
const MIN_REQUESTS: f64 = 8.0;
/// The working set ends at the first step whose cost ratio is at most this. The 5% allows for timing noise.
const LEVELLED_RATIO: f64 = 1.05;
/// The assumed time of a miss, about 350 cycles, because this method does not time one.
const ASSUMED_MISS_NS: f64 = 100.0;

/// The requests that were served under one allocation of L3.
struct Level<'r> {
    step: &'r Step,
    /// The process's L2 plus the L3 that it really occupied. Other processes compete for the same ways, so
    /// the occupancy may be less than the allocation.
    cache_bytes: f64,
    routes: BTreeMap<&'r str, Tally>,
}

/// One pass through the allocations, keyed by the bytes allowed. The last entry is the process's full
/// allocation, with which the others are compared.
type Cycle<'r> = BTreeMap<u64, Level<'r>>;

impl Level<'_> {
    /// The cost at this level over the cost at `full`, at the mix of routes that `full` had.
    fn cost_ratio_to(&self, full: &Level, route: Option<&str>) -> Option<f64> {
        ratio_at_base_weights(&self.costs(), &full.costs(), route)
    }

    /// What a request of each route cost, weighed by the route's requests.
    fn costs(&self) -> BTreeMap<&str, Weighted> {
        self.routes
            .iter()
            .map(|(&name, tally)| (name, Weighted { value: tally.mean_ns(), weight: tally.requests }))
            .collect()
    }

    /// Sums a field over one route, or with `None` over all routes.
    fn sum(&self, route: Option<&str>, field: fn(&Tally) -> Option<f64>) -> Option<f64> {
        tallies_of(&self.routes, route).map(field).sum()
    }
}

/// Fits the curve to the medians over the cycles.
fn fit<'r>(cycles: &[&Cycle<'r>]) -> Option<Fit<'r>> {
    let allowed: BTreeSet<u64> = cycles.iter().flat_map(|cycle| cycle.keys().copied()).collect();
    let full_levels = || cycles.iter().filter_map(|cycle| cycle.values().next_back());
    let mut largest = 0.0;
    let size = |allowed: &u64| {
        largest =
            median(cycles.iter().filter_map(|cycle| Some(cycle.get(allowed)?.cache_bytes)))?.max(largest);
        Some(largest)
    };
    let sizes: Vec<f64> = allowed.iter().map(size).collect::<Option<_>>()?;
    // At the full allocation, divides the sum of `field` for `route` by the requests of `requests_of`.
    let per_request = |route, field, requests_of: Option<&str>| {
        median(full_levels().filter_map(|full| {
            ratio(full.sum(route, field)?, full.sum(requests_of, |tally| Some(tally.requests))?)
        }))
    };
    let response = |route: Option<&'r str>| {
        let median_ratio_at =
            |allowed| {
                median(cycles.iter().filter_map(|cycle| {
                    cycle.get(allowed)?.cost_ratio_to(cycle.values().next_back()?, route)
                }))
            };
        let ratios: Vec<f64> = allowed.iter().map(median_ratio_at).collect::<Option<_>>()?;
        let monotone = monotone_ratios(ratios.iter().map(|&value| Weighted { value, weight: 1.0 }));
        let likeliest: CostCurve =
            sizes.iter().zip(monotone).map(|(&bytes, ratio)| Knot { bytes, ratio }).collect();
        // Between two steps the cost may fall at once, or only at the end.
        let stairs = |level: fn(f64, f64) -> f64| {
            let stair = |pair: &[Knot]| {
                [pair[0], pair[1]].map(|knot| Knot { ratio: level(pair[0].ratio, pair[1].ratio), ..knot })
            };
            likeliest.knots.windows(2).flat_map(stair).collect()
        };
        Some(Response {
            curves: Bracket { least: stairs(f64::min), most: stairs(f64::max), likeliest },
            cold_ratio: ratios[0],
            warm_ns: per_request(route, |tally| Some(tally.cost_ns), route)?,
            share: per_request(route, |tally| Some(tally.requests), None)?,
        })
    };
    let all = response(None)?;
    let knee = all.curves.likeliest.knots.iter().position(|knot| knot.ratio <= LEVELLED_RATIO)?;
    let below = knee.checked_sub(1).map_or(0.0, |index| sizes[index]);
    let fills = per_request(None, |tally| tally.fills, None).filter(|&fills| fills > 0.0);
    let names: BTreeSet<&str> = full_levels().flat_map(|full| full.routes.keys().copied()).collect();
    Some(Fit {
        routes: names.into_iter().filter_map(|route| Some((route, response(Some(route))?))).collect(),
        working_set: Bracket { least: below, likeliest: sizes[knee], most: sizes[knee] },
        least_bytes: sizes[0],
        missing_share: fills.map(|fills| (fills * ASSUMED_MISS_NS / all.warm_ns).min(1.0)),
        penalty_ns: None,
        levelled: knee + 1 < sizes.len(),
        all,
    })
}

/// The L2 and L3 that a step's threads really had. The threads of a core split its L2, as they do in a
/// projection. Where occupancy can't be read, they are taken to hold an even share of what was allowed among
/// the busy CPUs of their domain.
fn cache_held(step: &Step, recording: &Recording, utilisation: f64) -> f64 {
    let (host, threads) = (&recording.meta.host, f64::from(step.threads.max(1)));
    let threads_per_core = host.threads.zip(host.cores).map_or(1, |(all, cores)| all.div_ceil(cores.max(1)));
    let l2_bytes = host.l2_bytes.unwrap_or(0) as f64 * threads / f64::from(threads_per_core.max(1));
    let busy_cpus = utilisation * host.l3_domains.first().map_or(0, |domain| domain.cpus.len()) as f64;
    let even_share = step.full_bytes as f64 * threads / busy_cpus.max(threads);
    l2_bytes + step.occupied_bytes.map_or(even_share, |bytes| bytes as f64).min(step.allowed_bytes as f64)
}

/// Fits a curve to the recordings' steps. Counts the used cycles and the rejected steps in `rounds`, whether
/// or not a curve fits.
pub fn measure<'r>(recordings: &[&'r Recording], rounds: &mut Rounds) -> Option<Measured<'r>> {
    let mut cycles = BTreeMap::<_, Cycle>::new();
    for (index, recording) in recordings.iter().enumerate() {
        let utilisation = Totals::of(recording).gauge(Gauge::Utilisation).unwrap_or(1.0);
        for observation in &recording.observations {
            let Observation::Step(step) = observation else { continue };
            let mut routes = BTreeMap::<_, Tally>::new();
            step.bins
                .iter()
                .for_each(|bin| routes.entry(recording.routes[bin.route].as_str()).or_default().add(bin));
            let level = Level { step, cache_bytes: cache_held(step, recording, utilisation), routes };
            if !step.settled {
                rounds.unsettled += 1;
            } else if level.sum(None, |tally| Some(tally.requests)) < Some(MIN_REQUESTS) {
                rounds.too_few_requests += 1;
            } else {
                cycles.entry((index, step.cycle)).or_default().insert(step.allowed_bytes, level);
            }
        }
    }
    let is_whole = |cycle: &Cycle| {
        cycle.len() > 1 && cycle.values().any(|level| level.step.allowed_bytes == level.step.full_bytes)
    };
    let cycles: Vec<Cycle> = cycles.into_values().filter(is_whole).collect();
    rounds.used = cycles.len();
    let median_at_full = |field: fn(&Level) -> Option<f64>| {
        median(cycles.iter().filter_map(|cycle| field(cycle.values().next_back()?)))
    };
    // A worker among many holds a small part of its L3 domain, whatever its mask allows, so a low occupancy
    // does not show that its data fits. The data fits only if the cost fell, and then stayed level as the
    // occupancy grew.
    let cache = median_at_full(|full| Some(full.cache_bytes))?;
    let best = fit(&cycles.iter().collect::<Vec<_>>())?;
    let fits_host = best.all.cold_ratio > LEVELLED_RATIO && best.working_set.most < cache;
    Some(Measured {
        fits: Fits { best, resampled: resample(&cycles, fit) },
        sizes: Sizes::default(),
        bounded: true,
        fits_host,
        best_case_ratio: None,
        threads: median_at_full(|full| Some(full.step.threads.max(1).into()))?.round(),
        host_cache: Some(Estimate::new(cache, cache, cache)),
    })
}
