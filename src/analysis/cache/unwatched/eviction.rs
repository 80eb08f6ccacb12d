//! Turns rounds of eviction and recovery into a curve of cost against cache, with sizes inferred from the recovery.

use super::calibration::{self, LINE_BYTES, Penalty};
use super::sizes::Footprints;
use crate::analysis::cache::Sizes;
use crate::analysis::cache::curve::{
    Bracket, End, Fit, Fits, Knot, Line, Measured, Response, monotone_ratios,
};
use crate::analysis::cache::recovery::{
    Column, Progress, Recovery, SortedRounds, Tally, cold_ratio, columns, sort_rounds, tallies_of,
};
use crate::analysis::cache::rounds::Rounds;
use crate::analysis::statistics::{Weighted, median, resample};
use crate::model::Recording;
use std::collections::BTreeSet;

/// The excess cost at which the cache counts as refilled.
const RECOVERED: f64 = 0.05;
/// Time has been seen to give sizes this much too large, after allowing for sparse data.
const LEAST_SHARE: f64 = 0.85;

/// What turns the extra time after an eviction into bytes.
struct Scales {
    penalty: Penalty,
    footprints: Footprints,
    host_cache: Option<f64>,
}

/// The cost ratio at or below which a request has recovered from this cold ratio.
fn recovered(cold_ratio: f64) -> f64 {
    1.0 + RECOVERED * (cold_ratio - 1.0).clamp(0.0, 1.0)
}

/// The first column that has recovered, and the one at twice as many requests.
fn knee_and_horizon(columns: &[Column]) -> Option<(usize, usize)> {
    let level = recovered(columns.first()?.ratio);
    let last = columns.len() - 1;
    let knee = columns.iter().position(|column| column.ratio <= level).unwrap_or(last);
    let horizon = columns.iter().position(|column| column.end.requests >= 2.0 * columns[knee].end.requests);
    Some((knee, horizon.unwrap_or(last)))
}

fn fit<'r>(rounds: &[&Recovery<'r>], scales: &Scales) -> Option<Fit<'r>> {
    let columns = columns(rounds);
    let (knee, horizon) = knee_and_horizon(&columns)?;
    let end = columns[horizon].end;
    let knee_requests = columns[knee].end.requests;
    let penalty_ns = scales.penalty.per_line(end.excess_ns);
    let sparse_ns = scales.penalty.per_sparse_line(end.excess_ns);
    let bracket = |at: Progress| {
        let (lines, fewest) =
            at.fills.map_or((at.excess_ns / penalty_ns, at.excess_ns / sparse_ns), |fills| (fills, fills));
        scales.footprints.bracket(at.requests, lines * LINE_BYTES, LEAST_SHARE * fewest * LINE_BYTES)
    };
    let working_set = bracket(end);
    let mut sizes = Vec::<Bracket<f64>>::new();
    for column in &columns[..=horizon] {
        let own = bracket(column.middle);
        let before = sizes.last().copied().unwrap_or_default();
        sizes.push(Bracket::from_fn(|side| own[side].max(before[side]).min(working_set[side])));
    }

    // This is a field's value for one request, once the cache has refilled.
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
        let ratio = |column: &Column| {
            route.map_or(Some(Weighted { value: column.ratio, weight: 1.0 }), |route| {
                column.routes.get(route).copied()
            })
        };
        let (seen, ratios): (Vec<&Bracket<f64>>, Vec<_>) =
            sizes.iter().zip(&columns).filter_map(|(size, column)| Some((size, ratio(column)?))).unzip();
        let cold_ratio = cold_ratio(&columns, route)?;
        let ratios = monotone_ratios(ratios);
        let line = |side: End| {
            // An excess too small to see may last until every page fits.
            let unseen = if side == End::Most { recovered(cold_ratio) } else { 1.0 };
            let all_pages = scales.footprints.pages_at(f64::MAX).filter(|_| side == End::Most).unwrap_or(0.0);
            let ends = [
                Knot { bytes: working_set[side], ratio: unseen },
                Knot { bytes: all_pages.max(working_set[side]), ratio: 1.0 },
            ];
            let knots = seen
                .iter()
                .zip(&ratios)
                .map(|(size, &ratio)| Knot { bytes: size[side], ratio: ratio.max(unseen) });
            knots.chain(ends).collect::<Line>()
        };
        let warm_ns = warm(route, &|tally| Some(tally.cost_ns))?;
        Some(Response {
            lines: Bracket::from_fn(line),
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
        levelled: 2.0 * knee_requests <= columns[columns.len() - 1].end.requests,
        all,
    })
}

/// Fills in `tally` whether or not a curve fits.
pub fn measure<'r>(
    recordings: &[&'r Recording],
    kernel_share: Option<f64>,
    tally: &mut Rounds,
) -> Option<Measured<'r>> {
    let SortedRounds { proved, timed } = sort_rounds(recordings, tally);
    let observations: Vec<_> = recordings.iter().flat_map(|recording| &recording.observations).collect();
    let host_cache = calibration::host_cache(&proved);
    let scales = Scales {
        penalty: Penalty::of(&proved)?,
        footprints: Footprints::of(&observations, kernel_share),
        host_cache: host_cache.map(|cache| cache.value),
    };
    let all: Vec<_> = timed.iter().collect();
    let (best, columns) = (fit(&all, &scales)?, columns(&all));
    let end = columns[knee_and_horizon(&columns)?.1].end;
    Some(Measured {
        sizes: Sizes {
            by_time: best.penalty_ns.map(|each_ns| end.excess_ns / each_ns * LINE_BYTES),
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
        best_case: calibration::best_case(&proved),
        threads: median(proved.iter().map(|round| round.threads.max(1).into()))?.round(),
        host_cache,
        fits: Fits { best, resampled: resample(&timed, |rounds| fit(rounds, &scales)) },
    })
}
