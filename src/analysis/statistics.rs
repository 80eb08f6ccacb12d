//! Provides the statistics that the analyses share: quantiles, t intervals, the bootstrap, interpolation and
//! isotonic regression.

use crate::model::Estimate;
pub use crate::model::units::ratio;
use statrs::distribution::{ContinuousCDF, StudentsT};
use std::collections::BTreeMap;

/// The number of bootstrap resamples. It leaves five beyond each end of a 95% interval. More would steady the
/// ends, and slow each report.
const RESAMPLES: usize = 200;

/// The quantile `q`, interpolated between the nearest ranks. Values that are not finite are left out.
pub fn quantile(values: impl IntoIterator<Item = f64>, q: f64) -> Option<f64> {
    let mut sorted: Vec<f64> = values.into_iter().filter(|value| value.is_finite()).collect();
    sorted.sort_by(f64::total_cmp);
    let rank = q * sorted.len().checked_sub(1)? as f64;
    let below = sorted[rank.floor() as usize];
    let above = sorted[rank.ceil() as usize];
    Some(below + (above - below) * rank.fract())
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

/// The mean and its standard error. Returns `None` for fewer than two values.
pub fn mean_and_standard_error(values: impl Iterator<Item = f64> + Clone) -> Option<(f64, f64)> {
    let count = values.clone().count() as f64;
    let mean = ratio(values.clone().sum(), count)?;
    Some((mean, ratio(values.map(|value| (value - mean).powi(2)).sum(), count * (count - 1.0))?.sqrt()))
}

/// The standard error of an estimate that follows Student's t distribution.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub standard_error: f64,
    pub degrees_of_freedom: f64,
}

impl Spread {
    /// The spread of a sample's mean. Returns `None` for fewer than two values.
    pub fn of_mean(values: &[f64]) -> Option<Spread> {
        let (_, standard_error) = mean_and_standard_error(values.iter().copied())?;
        Some(Spread { standard_error, degrees_of_freedom: values.len() as f64 - 1.0 })
    }

    /// The spread of the difference between two independent means, by the Welch-Satterthwaite equation.
    pub fn welch(self, other: Spread) -> Spread {
        let standard_error = self.standard_error.hypot(other.standard_error);
        let term = |part: Spread| part.standard_error.powi(4) / part.degrees_of_freedom;
        let degrees_of_freedom = ratio(standard_error.powi(4), term(self) + term(other))
            .unwrap_or(self.degrees_of_freedom + other.degrees_of_freedom);
        Spread { standard_error, degrees_of_freedom }
    }

    fn distribution(self) -> Option<StudentsT> {
        StudentsT::new(0.0, 1.0, self.degrees_of_freedom.clamp(1.0, 1e4)).ok()
    }

    /// Half of the width of the 95% interval.
    pub fn margin(self) -> f64 {
        self.standard_error * self.distribution().map_or(f64::NAN, |t| t.inverse_cdf(0.975))
    }

    /// The one-sided p-value of `effect`, against the hypothesis that the true effect is zero.
    pub fn p_value(self, effect: f64) -> f64 {
        let statistic = effect / self.standard_error;
        self.distribution().filter(|_| !statistic.is_nan()).map_or(1.0, |t| t.sf(statistic))
    }
}

/// The mean, which is NaN if there are no values.
pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The mean with its 95% t interval. Returns `None` for fewer than two values.
pub fn mean_interval(values: &[f64]) -> Option<Estimate> {
    let (mean, margin) = (mean(values), Spread::of_mean(values)?.margin());
    Some(Estimate::new(mean, mean - margin, mean + margin))
}

#[derive(Clone, Copy, Debug)]
pub struct Weighted {
    pub value: f64,
    pub weight: f64,
}

/// The weighted mean of the routes' `costs` over that of their costs in `base`. Both means use the weights in
/// `base`, so that a different mix of traffic does not move the ratio. If `route` is given, only that route
/// counts.
pub fn ratio_at_base_weights<Name: Ord + AsRef<str>>(
    costs: &BTreeMap<Name, Weighted>,
    base: &BTreeMap<Name, Weighted>,
    route: Option<&str>,
) -> Option<f64> {
    let (mut numerator, mut denominator) = (0.0, 0.0);
    for (name, base) in base.iter().filter(|(name, _)| route.is_none_or(|route| route == name.as_ref())) {
        if let Some(cost) = costs.get(name) {
            numerator += base.weight * cost.value;
            denominator += base.weight * base.value;
        }
    }
    ratio(numerator, denominator)
}

/// Computes `statistic` on each bootstrap resample of `units`. The seed is fixed, so that a report is the
/// same each time.
pub fn resample<'u, T, S>(units: &'u [T], statistic: impl Fn(&[&'u T]) -> Option<S>) -> Vec<S> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut draw = || units.iter().map(|_| &units[random.usize(..units.len())]).collect::<Vec<_>>();
    (0..RESAMPLES).filter_map(|_| statistic(&draw())).collect()
}

/// The bootstrap percentile interval: `value`, with the middle 95% of its resampled values.
pub fn interval(value: f64, resampled: impl Iterator<Item = f64> + Clone) -> Estimate {
    let end = |q| quantile(resampled.clone(), q).unwrap_or(value);
    Estimate::new(value, end(0.025), end(0.975))
}

/// Interpolates linearly between points `(x, y)` that are in order of x. Returns the first y before the first
/// point, and `None` from the last point on.
pub fn interpolate(points: impl IntoIterator<Item = (f64, f64)>, x: f64) -> Option<f64> {
    let mut before = None;
    for (x1, y1) in points {
        if x < x1 {
            return Some(before.map_or(y1, |(x0, y0)| y0 + (y1 - y0) * (x - x0) / (x1 - x0)));
        }
        before = Some((x1, y1));
    }
    None
}

/// The least positive number in `within` for which `holds`, to a part in a million or so. It must hold for every
/// larger one too.
pub fn bisect(within: std::ops::Range<f64>, holds: impl Fn(f64) -> bool) -> f64 {
    const HALVINGS: usize = 24;
    let (mut low, mut high) = (within.start, within.end);
    for _ in 0..HALVINGS {
        let middle = (low * high).sqrt();
        *if holds(middle) { &mut high } else { &mut low } = middle;
    }
    high
}

/// Fits a non-increasing series by weighted isotonic regression, pooling adjacent violators.
pub fn isotonic_decreasing(values: impl IntoIterator<Item = Weighted>) -> Vec<f64> {
    let mut pools: Vec<(Weighted, usize)> = Vec::new();
    for mut pool in values {
        let mut count = 1;
        while let Some((before, before_count)) = pools.pop_if(|(last, _)| last.value < pool.value) {
            let weight = pool.weight + before.weight;
            pool = Weighted {
                value: (pool.value * pool.weight + before.value * before.weight) / weight,
                weight,
            };
            count += before_count;
        }
        pools.push((pool, count));
    }
    pools.into_iter().flat_map(|(pool, count)| std::iter::repeat_n(pool.value, count)).collect()
}

/// A standard normal variate, by the Box-Muller transform.
pub fn standard_normal(random: &mut fastrand::Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

/// Kish's effective size of a weighted sample.
pub fn effective_count(weights: impl Iterator<Item = f64> + Clone) -> f64 {
    ratio(weights.clone().sum::<f64>().powi(2), weights.map(|weight| weight * weight).sum()).unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate_and_skip_what_is_not_a_number() {
        assert_eq!(median([4.0, f64::NAN, 1.0, 2.0, 3.0]), Some(2.5));
        assert_eq!((quantile([1.0, 3.0], 1.0), median([])), (Some(3.0), None));
    }

    #[test]
    fn the_interval_of_a_median_covers_the_truth() {
        let mut random = fastrand::Rng::with_seed(7);
        let covers = |_: &u32| {
            let values: Vec<f64> = (0..41).map(|_| random.f64()).collect();
            let medians = resample(&values, |values| median(values.iter().map(|value| **value)));
            let found = interval(median(values).unwrap(), medians.iter().copied());
            (found.low..=found.high).contains(&0.5)
        };
        assert!((180..=198).contains(&(0..200).filter(covers).count()));
    }
}
