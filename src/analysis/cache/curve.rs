//! Holds curves of cost against cache size that come from timing alone, by resctrl or by eviction.
//!
//! A *cost ratio* is a request's CPU time over its CPU time with no cache taken away.

use super::Sizes;
use crate::analysis::statistics::{Weighted, interpolate, interval, isotonic_decreasing, quantile};
use crate::model::Estimate;
use std::collections::BTreeMap;

/// A piecewise linear curve of cost ratio against cache size. Along the knots, sizes rise and ratios fall.
/// Beyond the last knot the ratio is 1.
#[derive(Clone, Debug, Default)]
pub struct CostCurve {
    pub knots: Vec<Knot>,
}

#[derive(Clone, Copy, Debug)]
pub struct Knot {
    pub bytes: f64,
    pub ratio: f64,
}

impl CostCurve {
    pub fn at(&self, bytes: f64) -> f64 {
        interpolate(self.knots.iter().map(|knot| (knot.bytes, knot.ratio)), bytes).unwrap_or(1.0)
    }
}

impl FromIterator<Knot> for CostCurve {
    fn from_iter<I: IntoIterator<Item = Knot>>(knots: I) -> CostCurve {
        CostCurve { knots: knots.into_iter().collect() }
    }
}

/// A best estimate, with the lower and upper bounds that the method's systematic error allows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bracket<T> {
    pub least: T,
    pub likeliest: T,
    pub most: T,
}

/// One of the three parts of a `Bracket`.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Least,
    Likeliest,
    Most,
}

impl<T> Bracket<T> {
    pub fn from_fn(part: impl Fn(End) -> T) -> Bracket<T> {
        Bracket { least: part(End::Least), likeliest: part(End::Likeliest), most: part(End::Most) }
    }
}

impl<T> std::ops::Index<End> for Bracket<T> {
    type Output = T;

    fn index(&self, end: End) -> &T {
        match end {
            End::Least => &self.least,
            End::Likeliest => &self.likeliest,
            End::Most => &self.most,
        }
    }
}

/// The cost ratios nearest to these that never rise with cache and never fall below 1.
pub fn monotone_ratios(ratios: impl IntoIterator<Item = Weighted>) -> Vec<f64> {
    isotonic_decreasing(ratios).into_iter().map(|ratio| ratio.max(1.0)).collect()
}

/// How the cost of one route, or of all routes together, depends on cache size.
#[derive(Clone, Debug)]
pub struct Response {
    pub curves: Bracket<CostCurve>,
    /// The cost ratio just after an eviction, or at resctrl's smallest allocation.
    pub cold_ratio: f64,
    /// The CPU time of a request with no cache taken away.
    pub warm_ns: f64,
    /// The route's share of all requests.
    pub share: f64,
}

/// The curves and the working set that one set of evictions or resctrl cycles gives.
#[derive(Debug)]
pub struct Fit<'r> {
    pub all: Response,
    pub routes: BTreeMap<&'r str, Response>,
    /// The working set, in bytes.
    pub working_set: Bracket<f64>,
    /// The smallest cache size at which cost was measured.
    pub least_bytes: f64,
    /// A lower bound on the share of a request's time that goes on misses with no cache taken away.
    pub missing_share: Option<f64>,
    /// The extra time for each line fetched again.
    pub penalty_ns: Option<f64>,
    /// Whether cost had stopped falling by the largest cache size that was measured.
    pub levelled: bool,
}

/// A fit to all the data, and fits to bootstrap resamples of the data.
pub struct Fits<'r> {
    pub best: Fit<'r>,
    pub resampled: Vec<Fit<'r>>,
}

impl<'r> Fits<'r> {
    /// Estimates a figure with an interval that covers both bias and noise: from the 2.5th percentile of the
    /// resamples' lower bounds to the 97.5th percentile of their upper bounds.
    pub fn estimate(&self, figure: impl Fn(&Fit<'r>, End) -> Option<f64>) -> Option<Estimate> {
        let end = |side, q| {
            quantile(self.resampled.iter().filter_map(|fit| figure(fit, side)), q)
                .or(figure(&self.best, side))
        };
        Some(Estimate::new(
            figure(&self.best, End::Likeliest)?,
            end(End::Least, 0.025)?,
            end(End::Most, 0.975)?,
        ))
    }

    pub fn cold_ratio(&self, route: Option<&str>) -> Option<Estimate> {
        let resampled = self.resampled.iter().filter_map(|fit| Some(fit.response(route)?.cold_ratio));
        Some(interval(self.best.response(route)?.cold_ratio, resampled))
    }

    /// The cost ratio with a cache of this size, for one route or with `None` for all routes.
    pub fn at(&self, route: Option<&str>, bytes: f64) -> Option<Estimate> {
        self.estimate(|fit, side| Some(fit.response(route)?.curves[side].at(bytes)))
    }
}

impl Fit<'_> {
    pub fn response(&self, route: Option<&str>) -> Option<&Response> {
        route.map_or(Some(&self.all), |route| self.routes.get(route))
    }
}

/// What timing alone finds, whether by eviction or by resctrl.
pub struct Measured<'r> {
    pub fits: Fits<'r>,
    pub sizes: Sizes,
    /// Whether the sizes have an upper bound, from page counts or from resctrl. Timing an eviction gives
    /// none.
    pub bounded: bool,
    /// The bytes of cache that the host really gave the process.
    pub host_cache: Option<Estimate>,
    /// Whether all that the process touches fits in `host_cache`, so that more cache would not help.
    pub fits_host: bool,
    /// The lowest cost ratio that more cache could give: the time of a hit over that of a miss, if timed.
    pub best_case_ratio: Option<f64>,
    /// The number of threads whose data the sizes add together.
    pub threads: f64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_averaged_rather_than_clipped() {
        let ratios = [(3.0, 1.0), (1.0, 3.0), (2.0, 1.0), (0.9, 1.0)]
            .map(|(value, weight)| Weighted { value, weight });
        assert_eq!(monotone_ratios(ratios), [3.0, 1.25, 1.25, 1.0]);
        let line = CostCurve::from_iter(
            [(10.0, 3.0), (20.0, 2.0), (20.0, 1.5)].map(|(bytes, ratio)| Knot { bytes, ratio }),
        );
        assert_eq!([0.0, 15.0, 20.0].map(|bytes| line.at(bytes)), [3.0, 2.5, 1.0]);
    }
}
