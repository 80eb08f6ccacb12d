//! Cost against cache, as timing alone finds it: from allocations, or from the recoveries of an unwatched recording.

use super::Sizes;
use crate::analysis::statistics::{Weighted, interpolate, interval, isotonic_decreasing, quantile};
use crate::model::Estimate;
use std::collections::BTreeMap;

/// A piecewise linear curve of cost ratio against cache. Sizes rise and ratios fall. Beyond the last knot the ratio is 1.
#[derive(Clone, Debug, Default)]
pub struct Line {
    pub knots: Vec<Knot>,
}

#[derive(Clone, Copy, Debug)]
pub struct Knot {
    pub bytes: f64,
    pub ratio: f64,
}

impl Line {
    pub fn at(&self, bytes: f64) -> f64 {
        interpolate(self.knots.iter().map(|knot| (knot.bytes, knot.ratio)), bytes).unwrap_or(1.0)
    }
}

impl FromIterator<Knot> for Line {
    fn from_iter<I: IntoIterator<Item = Knot>>(knots: I) -> Line {
        Line { knots: knots.into_iter().collect() }
    }
}

/// The least, the likeliest and the most that the method's own uncertainty allows.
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

/// The response of one route, or of all together.
#[derive(Clone, Debug)]
pub struct Response {
    pub lines: Bracket<Line>,
    pub cold_ratio: f64,
    /// The CPU time of a request with the cache that it had.
    pub warm_ns: f64,
    /// Its share of all requests.
    pub share: f64,
}

#[derive(Debug)]
pub struct Fit<'r> {
    pub all: Response,
    pub routes: BTreeMap<&'r str, Response>,
    pub working_set: Bracket<f64>,
    /// Nothing was measured with less cache than this.
    pub least_bytes: f64,
    /// The share of its time that a request spends on misses anyway, at least.
    pub missing_share: Option<f64>,
    /// The extra time for each line fetched again.
    pub penalty_ns: Option<f64>,
    /// It is false if cost was still falling at the most cache that was measured.
    pub levelled: bool,
}

/// A fit to all the data, and fits to resamples of it.
pub struct Fits<'r> {
    pub best: Fit<'r>,
    pub resampled: Vec<Fit<'r>>,
}

impl<'r> Fits<'r> {
    /// An interval that holds both the method's bias and its noise: from the 2.5th percentile of the resamples' least
    /// values to the 97.5th of their most.
    pub fn estimate(&self, of: impl Fn(&Fit<'r>, End) -> Option<f64>) -> Option<Estimate> {
        let end = |side, q| {
            quantile(self.resampled.iter().filter_map(|fit| of(fit, side)), q).or(of(&self.best, side))
        };
        Some(Estimate::new(of(&self.best, End::Likeliest)?, end(End::Least, 0.025)?, end(End::Most, 0.975)?))
    }

    pub fn cold_ratio(&self, route: Option<&str>) -> Option<Estimate> {
        let resampled = self.resampled.iter().filter_map(|fit| Some(fit.response(route)?.cold_ratio));
        Some(interval(self.best.response(route)?.cold_ratio, resampled))
    }

    pub fn at(&self, route: Option<&str>, bytes: f64) -> Option<Estimate> {
        self.estimate(|fit, side| Some(fit.response(route)?.lines[side].at(bytes)))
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
    /// Whether anything but time limits its sizes from above.
    pub bounded: bool,
    pub host_cache: Option<Estimate>,
    /// Whether all that it touches fits in that, so that more would not help.
    pub fits_host: bool,
    pub best_case: Option<f64>,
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
        let line = Line::from_iter(
            [(10.0, 3.0), (20.0, 2.0), (20.0, 1.5)].map(|(bytes, ratio)| Knot { bytes, ratio }),
        );
        assert_eq!([0.0, 15.0, 20.0].map(|bytes| line.at(bytes)), [3.0, 2.5, 1.0]);
    }
}
