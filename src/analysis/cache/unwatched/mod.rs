//! Estimates cache sensitivity from timing alone, for a recording that has no hardware watchpoint data.
//!
//! Such a recording comes from a host that withheld the debug registers, or from a release that did not use
//! them. Timing shows only what the host kept in cache, so these sizes can be far too small. A *cost ratio*
//! is a request's CPU time over its CPU time with no cache taken away.

mod calibration;
mod eviction;
mod sizes;
#[cfg(test)]
mod tests;

use super::curve::Measured;
use super::doubt::Doubt;
use super::projection::{self, Projected, Projector};
use super::{
    Finding, MISSING_SHARE, Point, RouteSensitivity, Sensitivity, Status, TRIVIAL_BYTES, allocation,
    experiments,
};
use crate::model::units::bytes;
use crate::model::{Estimate, Method, Observation, Recording};
use crate::profiles::{Generation, Profiles, Sharing};

/// The points of the reported curve. At three to a doubling, they span a factor of 32 in cache size.
const CURVE_POINTS: i32 = 16;
/// The curve reaches at least this size, so that even a tiny working set's curve gets to a realistic cache.
/// The value is a judgement, and equals the smallest cache on a curve from watchpoints.
const MIN_CURVE_END_BYTES: f64 = 256.0 * 1024.0;
/// The lowest cost ratio that more cache could give, if the method did not time it: an L3 hit of about 50
/// cycles over a miss of about 350.
const ASSUMED_BEST_CASE_RATIO: f64 = 50.0 / 350.0;

/// The curve of one route, or of all together.
struct Scope<'m> {
    measured: &'m Measured<'m>,
    route: Option<&'m str>,
}

impl Projector for Scope<'_> {
    fn on(&self, generation: &Generation, sharing: Sharing) -> Option<Projected> {
        let cache_bytes = generation.cache_bytes(sharing)?;
        // The curve covers the data of all the disturbed threads, so private caches are added together.
        let cache_count = if sharing == Sharing::Private { self.measured.threads } else { 1.0 };
        let (cost_ratio, reason) = cost(self.measured, self.route, cache_count * cache_bytes as f64);
        Some(Projected { cache_bytes, cost_ratio, misses_per_request: None, reason })
    }

    fn relative_cost(&self, _: &Generation, _: &Generation, _: Sharing) -> Option<Estimate> {
        None
    }

    fn warm_ns(&self) -> Option<f64> {
        self.measured.fits.best.response(self.route).map(|response| response.warm_ns)
    }
}

/// The cost ratio with this much cache, and the reason if it is only a bound.
fn cost(measured: &Measured, route: Option<&str>, cache_bytes: f64) -> (Option<Estimate>, Option<String>) {
    let fits = &measured.fits;
    let (at, cold) = (fits.at(route, cache_bytes), fits.cold_ratio(route));
    let Some(host) = measured.host_cache.filter(|_| measured.bounded) else {
        let loose = at.zip(cold).map(|(at, cold)| Estimate::new(at.value, 1.0, cold.high));
        return (loose, Some("time alone does not bound the working set from above".into()));
    };
    if cache_bytes > host.value {
        let best = if measured.fits_host {
            1.0
        } else {
            measured.best_case_ratio.unwrap_or(ASSUMED_BEST_CASE_RATIO)
        };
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

/// Fills in `result` from recordings that all used `result.method`. `kernel_share` is the kernel's share of
/// the CPU time that was sampled without cache.
pub(super) fn describe(
    result: &mut Sensitivity,
    recordings: &[&Recording],
    kernel_share: Option<f64>,
    profiles: &Profiles,
) {
    for observation in recordings.iter().flat_map(|recording| &recording.observations) {
        if let Observation::Pages { pause_ns, .. } = observation {
            result.rounds.add_pause(*pause_ns);
        }
    }
    let measured = match result.method {
        Method::Resctrl => allocation::measure(recordings, &mut result.rounds),
        Method::Evict | Method::Watch => eviction::measure(recordings, kernel_share, &mut result.rounds),
    };
    result.reason = result.rounds_doubt(result.method);
    if result.reason.is_none()
        && measured.and_then(|measured| add_figures(result, measured, profiles)).is_none()
    {
        result.reason = Some(Doubt::NoCurveFits);
    }
    if result.status == Status::Measured {
        let remedy = match experiments(recordings).find_map(|experiment| experiment.watch_refused.as_ref()) {
            Some(why) => format!("No watchpoints could be used: {why}."),
            None => "Record it again, and watchpoints will size it.".into(),
        };
        let warning = "Its size may be far too small, and its projections too low: timing shows only what this host kept in cache.";
        result.caveats.insert(0, format!("{warning} {remedy}"));
    }
}

fn add_figures(result: &mut Sensitivity, measured: Measured, profiles: &Profiles) -> Option<()> {
    let (fits, best) = (&measured.fits, &measured.fits.best);
    let cold = fits.cold_ratio(None)?;
    let size = fits.estimate(|fit, side| Some(fit.working_set[side]))?;
    let largest = size.high.max(MIN_CURVE_END_BYTES);
    let sizes = (1 - CURVE_POINTS..=0).map(|step| (largest * 2f64.powf(f64::from(step) / 3.0)).ceil());
    // Below its smallest step, resctrl measured nothing.
    let sizes = sizes.filter(|&bytes| result.method == Method::Evict || bytes >= best.least_bytes);
    result.curve = sizes
        .filter_map(|bytes| {
            Some(Point {
                cache_bytes: bytes as u64,
                cost_ratio: fits.at(None, bytes)?,
                misses_per_request: None,
            })
        })
        .collect();
    result.generations =
        projection::project(&Scope { measured: &measured, route: None }, &profiles.generations);
    result.assumptions = projection::ASSUMPTIONS.into();
    for (&route, response) in &best.routes {
        result.routes.push(RouteSensitivity {
            route: route.into(),
            share: response.share,
            warm_cpu_ns: response.warm_ns,
            cold_ratio: fits.cold_ratio(Some(route)),
            curve: Vec::new(),
            generations: projection::project(
                &Scope { measured: &measured, route: Some(route) },
                &profiles.generations,
            ),
        });
    }
    result.routes.sort_by(|a, b| (b.share * b.warm_cpu_ns).total_cmp(&(a.share * a.warm_cpu_ns)));
    result.finding = finding_of(result.method, &measured, cold, size);
    if !measured.bounded {
        result.caveats.push(
            "Sizes are inferred from time, so data that the CPU prefetches reads far too small.".into(),
        );
    }
    if !best.levelled && result.finding == Some(Finding::Sensitive) {
        result
            .caveats
            .push("Cost was still falling where the experiment ended, so the working set is larger.".into());
    }
    result.status = Status::Measured;
    result.cold_ratio = Some(cold);
    result.working_set_bytes = Some(size);
    result.miss_penalty_ns = best.penalty_ns;
    result.missing_share = best.missing_share;
    result.host_cache_bytes = measured.host_cache;
    result.threads = Some(measured.threads as u32);
    result.sizes = measured.sizes;
    Some(())
}

fn finding_of(method: Method, measured: &Measured, cold: Estimate, size: Estimate) -> Option<Finding> {
    let missing = measured.fits.best.missing_share;
    // A flat curve from resctrl is the same for a process that needs no L3 and for one that overflows it.
    let may_overflow = method == Method::Resctrl && missing.is_none();
    if missing >= Some(MISSING_SHARE) {
        Some(Finding::AlreadyMissing)
    } else if method == Method::Evict && measured.bounded && size.high <= TRIVIAL_BYTES {
        Some(Finding::Insensitive)
    } else {
        Finding::from_ratio(cold).filter(|&finding| finding == Finding::Sensitive || !may_overflow)
    }
}
