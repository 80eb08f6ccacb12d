//! Turns the recovery from evictions into a curve of cost against cache size.
//!
//! After an eviction, the extra time so far over the cost of a miss gives the bytes that have been fetched
//! again. The next request then costs what it would with a cache of that size. A *round* is one eviction, a
//! *position* is a request's place in the order after it, and a *ratio* is a cost over the cost with a warm
//! cache.

use super::calibration::{self, LINE_BYTES, Penalty};
use super::sizes::Footprints;
use crate::analysis::cache::Sizes;
use crate::analysis::cache::curve::{
    Bracket, CostCurve, End, Fit, Fits, Knot, Measured, Response, monotone_ratios,
};
use crate::analysis::cache::recovery::{
    ClassifiedRounds, PositionMedians, Progress, Recovery, Tally, classify_rounds, cold_ratio,
    medians_by_position, tallies_of,
};
use crate::analysis::cache::rounds::Rounds;
use crate::analysis::statistics::{Weighted, median, resample};
use crate::model::Recording;
use std::collections::BTreeSet;

/// The cache counts as refilled once the extra cost is at most this share of both the warm cost and the first
/// request's extra cost. A smaller share would be lost in timing noise.
const RECOVERED_EXCESS_SHARE: f64 = 0.05;
/// Scales the lower bound on a size. Even after allowing for sparse data, the true size has been seen to be
/// as little as this share of the size from timing.
const LOWER_BOUND_FACTOR: f64 = 0.85;

/// The host and program measurements that convert extra time after an eviction into bytes.
struct Scales {
    penalty: Penalty,
    footprints: Footprints,
    host_cache: Option<f64>,
}

/// The cost ratio at or below which requests have recovered, given the first request's ratio.
fn recovered_ratio(cold_ratio: f64) -> f64 {
    1.0 + RECOVERED_EXCESS_SHARE * (cold_ratio - 1.0).clamp(0.0, 1.0)
}

/// The index of the first position that has recovered (the knee), and of the position at twice as many
/// requests (the horizon), where the working set is read.
fn knee_and_horizon(positions: &[PositionMedians]) -> Option<(usize, usize)> {
    let level = recovered_ratio(positions.first()?.ratio);
    let last = positions.len() - 1;
    let knee = positions.iter().position(|medians| medians.ratio <= level).unwrap_or(last);
    let horizon =
        positions.iter().position(|medians| medians.end.requests >= 2.0 * positions[knee].end.requests);
    Some((knee, horizon.unwrap_or(last)))
}

fn fit<'r>(rounds: &[&Recovery<'r>], scales: &Scales) -> Option<Fit<'r>> {
    let positions = medians_by_position(rounds);
    let (knee, horizon) = knee_and_horizon(&positions)?;
    let end = positions[horizon].end;
    let knee_requests = positions[knee].end.requests;
    let penalty_ns = scales.penalty.per_line(end.excess_ns);
    let sparse_ns = scales.penalty.per_sparse_line(end.excess_ns);
    let bracket = |at: Progress| {
        let (lines, fewest) =
            at.fills.map_or((at.excess_ns / penalty_ns, at.excess_ns / sparse_ns), |fills| (fills, fills));
        scales.footprints.bracket(at.requests, lines * LINE_BYTES, LOWER_BOUND_FACTOR * fewest * LINE_BYTES)
    };
    let working_set = bracket(end);
    let mut sizes = Vec::<Bracket<f64>>::new();
    for medians in &positions[..=horizon] {
        let own = bracket(medians.middle);
        let before = sizes.last().copied().unwrap_or_default();
        sizes.push(Bracket::from_fn(|side| own[side].max(before[side]).min(working_set[side])));
    }

    // The median over the rounds of a field's value for one request, once the cache has refilled.
    let warm = |route: Option<&str>, field: &dyn Fn(&Tally) -> Option<f64>| {
        let of_round = |round: &&Recovery| {
            let sum: Option<f64> = tallies_of(&round.warm, route).map(field).sum();
            Some(sum? / tallies_of(&round.warm, route).map(|tally| tally.requests).sum::<f64>())
        };
        median(rounds.iter().filter_map(of_round))
    };
    let requests = |route: Option<&str>| -> f64 {
        rounds.iter().flat_map(|round| tallies_of(&round.warm, route)).map(|tally| tally.requests).sum()
    };
    let response = |route: Option<&str>| {
        let ratio = |medians: &PositionMedians| {
            route.map_or(Some(Weighted { value: medians.ratio, weight: 1.0 }), |route| {
                medians.routes.get(route).copied()
            })
        };
        let (seen, ratios): (Vec<&Bracket<f64>>, Vec<_>) =
            sizes.iter().zip(&positions).filter_map(|(size, medians)| Some((size, ratio(medians)?))).unzip();
        let cold_ratio = cold_ratio(&positions, route)?;
        let ratios = monotone_ratios(ratios);
        let curve = |side: End| {
            // For the upper bound, an extra cost too small to measure may last until every touched page fits.
            let floor_ratio = if side == End::Most { recovered_ratio(cold_ratio) } else { 1.0 };
            let all_pages = scales.footprints.pages_at(f64::MAX).filter(|_| side == End::Most).unwrap_or(0.0);
            let ends = [
                Knot { bytes: working_set[side], ratio: floor_ratio },
                Knot { bytes: all_pages.max(working_set[side]), ratio: 1.0 },
            ];
            let knots = seen
                .iter()
                .zip(&ratios)
                .map(|(size, &ratio)| Knot { bytes: size[side], ratio: ratio.max(floor_ratio) });
            knots.chain(ends).collect::<CostCurve>()
        };
        let warm_ns = warm(route, &|tally| Some(tally.cost_ns))?;
        Some(Response {
            curves: Bracket::from_fn(curve),
            cold_ratio,
            warm_ns,
            share: requests(route) / requests(None),
        })
    };
    let all = response(None)?;
    let names = rounds.iter().flat_map(|round| round.warm.keys().copied()).collect::<BTreeSet<_>>();

    let inferred = |cache| scales.footprints.steady_misses(knee_requests, end.excess_ns / penalty_ns, cache);
    let misses = warm(None, &|tally| tally.fills)
        .filter(|_| end.fills.is_some())
        .or_else(|| inferred(scales.host_cache?));
    Some(Fit {
        routes: names.into_iter().filter_map(|route| Some((route, response(Some(route))?))).collect(),
        working_set,
        least_bytes: sizes[0].likeliest,
        missing_share: misses.map(|misses| (misses * penalty_ns / all.warm_ns).min(1.0)),
        penalty_ns: Some(penalty_ns),
        levelled: 2.0 * knee_requests <= positions[positions.len() - 1].end.requests,
        all,
    })
}

/// Fits a curve to the recordings' evictions. Counts their outcomes in `tally`, whether or not a curve fits.
pub fn measure<'r>(
    recordings: &[&'r Recording],
    kernel_share: Option<f64>,
    tally: &mut Rounds,
) -> Option<Measured<'r>> {
    let ClassifiedRounds { verified, timed } = classify_rounds(recordings, tally);
    let observations: Vec<_> = recordings.iter().flat_map(|recording| &recording.observations).collect();
    let host_cache = calibration::host_cache(&verified);
    let scales = Scales {
        penalty: Penalty::of(&verified)?,
        footprints: Footprints::of(&observations, kernel_share),
        host_cache: host_cache.map(|cache| cache.value),
    };
    let all: Vec<_> = timed.iter().collect();
    let (best, positions) = (fit(&all, &scales)?, medians_by_position(&all));
    let end = positions[knee_and_horizon(&positions)?.1].end;
    Some(Measured {
        sizes: Sizes {
            by_time: best.penalty_ns.map(|line_ns| end.excess_ns / line_ns * LINE_BYTES),
            by_fills: end.fills.map(|fills| fills * LINE_BYTES),
            by_survey: scales.footprints.surveyed_at(end.requests),
            by_pages: scales.footprints.pages_at(end.requests),
        },
        bounded: scales.footprints.is_bounded(),
        fits_host: scales
            .footprints
            .pages_at(f64::MAX)
            .zip(host_cache)
            .is_some_and(|(pages, cache)| pages < cache.low),
        best_case_ratio: calibration::best_case_ratio(&verified),
        threads: median(verified.iter().map(|round| round.threads.max(1).into()))?.round(),
        host_cache,
        fits: Fits { best, resampled: resample(&timed, |rounds| fit(rounds, &scales)) },
    })
}
