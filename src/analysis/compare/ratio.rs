//! Computes the ratio of a candidate's figure to the baseline's, with its interval. Zero is a value like any
//! other, although it has no logarithm.

use super::design::{Basis, Difference, mean_value};
use super::{Key, OptionalInterval, Series};
use schemars::JsonSchema;
use serde::Serialize;

/// One figure of a candidate, beside the baseline's.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Metric {
    #[serde(flatten)]
    pub key: Key,
    /// The name of the candidate.
    pub candidate: String,
    /// The candidate's value over the baseline's. It is 1 where both are zero. JSON has no infinity, so a
    /// rise from zero is the largest finite number.
    pub ratio: OptionalInterval,
    /// The mean over the baseline's runs.
    pub baseline_value: f64,
    pub candidate_value: f64,
    pub basis: Basis,
    /// The number of runs, pairs of runs or hosts behind the ratio, on the side that has fewer.
    pub units: usize,
    /// The logarithm of `ratio`, with its standard error. It is `None` where a side is zero throughout.
    #[serde(skip)]
    pub(super) log_ratio: Option<Difference>,
}

impl Metric {
    /// The ratio that stands for a rise from zero.
    pub const FROM_ZERO: f64 = f64::MAX;

    /// Returns `None` where a side has no value.
    pub(super) fn of(key: &Key, series: &Series, candidate: &str) -> Option<Metric> {
        let log_ratio = Difference::of_logarithms(&series.runs)
            .map(|found| Difference { bias: series.log_bias, ..found });
        let difference = log_ratio.or_else(|| Difference::between(&series.runs))?;
        let means = series.runs.map(|side| mean_value(side));
        let ratio = if log_ratio.is_some() {
            OptionalInterval::of(&difference, f64::exp)
        } else {
            let value = match (means.baseline > 0.0, means.candidate > 0.0) {
                (false, false) => 1.0,
                (true, false) => 0.0,
                (false, true) => Metric::FROM_ZERO,
                (true, true) => return None,
            };
            // A rise that shows in only some of the runs, and within their scatter, may be chance.
            let may_be_chance = series.runs.candidate.iter().any(|run| run.value == 0.0)
                && difference.interval().is_some_and(|(low, _)| low <= 0.0);
            let low = if may_be_chance { value.min(1.0) } else { value };
            let (low, high) = difference.spread.map(|_| (low, value)).unzip();
            OptionalInterval { value, low, high }
        };
        Some(Metric {
            key: key.clone(),
            candidate: candidate.into(),
            ratio,
            baseline_value: means.baseline,
            candidate_value: means.candidate,
            basis: difference.basis,
            units: difference.units,
            log_ratio,
        })
    }
}
