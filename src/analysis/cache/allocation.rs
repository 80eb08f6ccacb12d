//! Turns the steps of a resctrl experiment into a curve of cost against cache.

use super::Sizes;
use super::curve::{Bracket, Fit, Fits, Knot, Line, Measured, Response, monotone_ratios};
use super::recovery::{Tally, tallies_of};
use super::rounds::Rounds;
use crate::analysis::statistics::{Weighted, median, ratio, ratio_at_one_mix, resample};
use crate::model::{Estimate, Observation, Recording, Step};
use std::collections::{BTreeMap, BTreeSet};

/// A step with fewer requests than this is left out.
const FEWEST_REQUESTS: f64 = 8.0;
/// At or below this cost ratio, more cache no longer helps.
const LEVELLED_RATIO: f64 = 1.05;
/// The time of a miss, taken as about 350 cycles, because this method does not time a miss of its own.
const USUAL_MISS_NS: f64 = 100.0;
/// A process that holds this share of all its L3 would take more.
const FULL_SHARE: f64 = 0.9;

/// The requests that were served under one allocation of L3.
struct Level<'r> {
    step: &'r Step,
    /// The process's L2 plus the L3 that it really held. Others compete for its ways, so that may be less than it was
    /// allowed.
    cache_bytes: f64,
    l2_bytes: f64,
    routes: BTreeMap<&'r str, Tally>,
}

/// One pass through the allocations, keyed by the bytes allowed. The last is the process's own allocation, with which
/// the others are compared.
type Cycle<'r> = BTreeMap<u64, Level<'r>>;

impl Level<'_> {
    /// The cost at this level over the cost at `full`, at the mix of routes that `full` had.
    fn over(&self, full: &Level, route: Option<&str>) -> Option<f64> {
        ratio_at_one_mix(&self.costs(), &full.costs(), route)
    }

    /// What a request of each route cost, weighed by the route's requests.
    fn costs(&self) -> BTreeMap<&str, Weighted> {
        self.routes
            .iter()
            .map(|(&name, tally)| (name, Weighted { value: tally.each_ns(), weight: tally.requests }))
            .collect()
    }

    fn sum(&self, route: Option<&str>, field: fn(&Tally) -> Option<f64>) -> Option<f64> {
        tallies_of(&self.routes, route).map(field).sum()
    }
}

/// Fits the curve to the medians over the cycles.
fn fit<'r>(cycles: &[&Cycle<'r>]) -> Option<Fit<'r>> {
    let allowed: BTreeSet<u64> = cycles.iter().flat_map(|cycle| cycle.keys().copied()).collect();
    let fulls = || cycles.iter().filter_map(|cycle| cycle.values().next_back());
    let mut largest = 0.0;
    let size = |allowed: &u64| {
        largest =
            median(cycles.iter().filter_map(|cycle| Some(cycle.get(allowed)?.cache_bytes)))?.max(largest);
        Some(largest)
    };
    let sizes: Vec<f64> = allowed.iter().map(size).collect::<Option<_>>()?;
    // This is one route's sum of a field over another's requests, with the process's own allocation.
    let per_request = |route, field, requests_of: Option<&str>| {
        median(fulls().filter_map(|full| {
            ratio(full.sum(route, field)?, full.sum(requests_of, |tally| Some(tally.requests))?)
        }))
    };
    let response = |route: Option<&'r str>| {
        let at = |allowed| {
            median(
                cycles
                    .iter()
                    .filter_map(|cycle| cycle.get(allowed)?.over(cycle.values().next_back()?, route)),
            )
        };
        let ratios: Vec<f64> = allowed.iter().map(at).collect::<Option<_>>()?;
        let falling = monotone_ratios(ratios.iter().map(|&value| Weighted { value, weight: 1.0 }));
        let likeliest: Line =
            sizes.iter().zip(falling).map(|(&bytes, ratio)| Knot { bytes, ratio }).collect();
        // Between two steps the cost may fall at once, or only at the end.
        let stairs = |level: fn(f64, f64) -> f64| {
            let stair = |pair: &[Knot]| {
                [pair[0], pair[1]].map(|knot| Knot { ratio: level(pair[0].ratio, pair[1].ratio), ..knot })
            };
            likeliest.knots.windows(2).flat_map(stair).collect()
        };
        Some(Response {
            lines: Bracket { least: stairs(f64::min), most: stairs(f64::max), likeliest },
            cold_ratio: ratios[0],
            warm_ns: per_request(route, |tally| Some(tally.cost_ns), route)?,
            share: per_request(route, |tally| Some(tally.requests), None)?,
        })
    };
    let all = response(None)?;
    let knee = all.lines.likeliest.knots.iter().position(|knot| knot.ratio <= LEVELLED_RATIO)?;
    let below = knee.checked_sub(1).map_or(0.0, |index| sizes[index]);
    let fills = per_request(None, |tally| tally.fills, None).filter(|&fills| fills > 0.0);
    let names: BTreeSet<&str> = fulls().flat_map(|full| full.routes.keys().copied()).collect();
    Some(Fit {
        routes: names.into_iter().filter_map(|route| Some((route, response(Some(route))?))).collect(),
        working_set: Bracket { least: below, likeliest: sizes[knee], most: sizes[knee] },
        least_bytes: sizes[0],
        missing_share: fills.map(|fills| (fills * USUAL_MISS_NS / all.warm_ns).min(1.0)),
        penalty_ns: None,
        levelled: knee + 1 < sizes.len(),
        all,
    })
}

/// Fits a curve to the recordings' steps. It counts the steps in `tally` whether or not a curve fits.
pub fn measure<'r>(recordings: &[&'r Recording], tally: &mut Rounds) -> Option<Measured<'r>> {
    let mut cycles = BTreeMap::<_, Cycle>::new();
    for (index, recording) in recordings.iter().enumerate() {
        for observation in &recording.observations {
            let Observation::Step(step) = observation else { continue };
            let mut routes = BTreeMap::<_, Tally>::new();
            step.bins
                .iter()
                .for_each(|bin| routes.entry(recording.routes[bin.route].as_str()).or_default().add(bin));
            let l2_bytes = recording.meta.host.l2_bytes.unwrap_or(0) as f64 * f64::from(step.threads.max(1));
            let held = step.occupied_bytes.unwrap_or(u64::MAX).min(step.allowed_bytes);
            let level = Level { step, cache_bytes: l2_bytes + held as f64, l2_bytes, routes };
            if !step.settled {
                tally.unsettled += 1;
            } else if level.sum(None, |tally| Some(tally.requests)) < Some(FEWEST_REQUESTS) {
                tally.too_few_requests += 1;
            } else {
                cycles.entry((index, step.cycle)).or_default().insert(step.allowed_bytes, level);
            }
        }
    }
    let is_whole = |cycle: &Cycle| {
        cycle.len() > 1 && cycle.values().any(|level| level.step.allowed_bytes == level.step.full_bytes)
    };
    let cycles: Vec<Cycle> = cycles.into_values().filter(is_whole).collect();
    tally.used = cycles.len();
    let of_fulls = |field: fn(&Level) -> Option<f64>| {
        median(cycles.iter().filter_map(|cycle| field(cycle.values().next_back()?)))
    };
    let held_share = of_fulls(|full| ratio(full.step.occupied_bytes? as f64, full.step.full_bytes as f64));
    let cache = of_fulls(|full| Some(full.l2_bytes + full.step.full_bytes as f64))?;
    Some(Measured {
        fits: Fits { best: fit(&cycles.iter().collect::<Vec<_>>())?, resampled: resample(&cycles, fit) },
        sizes: Sizes::default(),
        bounded: true,
        fits_host: held_share.is_some_and(|share| share < FULL_SHARE),
        best_case: None,
        threads: of_fulls(|full| Some(full.step.threads.max(1).into()))?.round(),
        host_cache: Some(Estimate::new(cache, cache, cache)),
    })
}
