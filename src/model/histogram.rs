//! Defines the histogram that holds each per-request cost. All histograms have the same buckets, so they
//! merge by addition, across time and across hosts.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A log-linear histogram with an exact sum: exact below 64, then 32 buckets to each power of two.
/// `bpf/histograms.h` fills the same buckets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    sum: u64,
    /// The count in each bucket that is not empty, by the bucket's index.
    buckets: BTreeMap<u16, u64>,
}

impl Histogram {
    /// The number of buckets, equal to `BUCKETS` in `bpf/shared/limits.h`. The 64 exact buckets and 38 powers of
    /// two reach 2^44, which is 4.9 hours in nanoseconds. Larger values go in the last bucket.
    pub const BUCKETS: usize = 1280;

    /// Builds a histogram from the count of every bucket, in order of index.
    pub fn from_buckets(sum: u64, counts: impl IntoIterator<Item = u64>) -> Histogram {
        Histogram { sum, buckets: (0..).zip(counts).filter(|&(_, count)| count > 0).collect() }
    }

    /// Builds a histogram from pairs of a bucket's index and its count.
    pub fn from_sparse(sum: u64, counts: impl IntoIterator<Item = (u16, u64)>) -> Histogram {
        Histogram { sum, buckets: counts.into_iter().collect() }
    }

    /// The index and the count of each bucket in use.
    pub fn sparse(&self) -> impl Iterator<Item = (u16, u64)> {
        self.buckets.iter().map(|(&bucket, &count)| (bucket, count))
    }

    pub fn add(&mut self, value: u64) {
        self.add_many(value, 1);
    }

    pub fn add_many(&mut self, value: u64, count: u64) {
        let bucket = match value.checked_ilog2() {
            Some(log @ 6..) => 64 + u64::from(log - 6) * 32 + (value >> (log - 5) & 31),
            _ => value,
        };
        self.sum = self.sum.saturating_add(value.saturating_mul(count));
        *self.buckets.entry(bucket.min(Self::BUCKETS as u64 - 1) as u16).or_default() += count;
    }

    pub fn merge(&mut self, other: &Histogram) {
        self.sum = self.sum.saturating_add(other.sum);
        for (&bucket, &count) in &other.buckets {
            let total = self.buckets.entry(bucket).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn count(&self) -> u64 {
        self.buckets.values().fold(0, |total, &count| total.saturating_add(count))
    }

    /// The midpoint and the count of each bucket in use.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        self.buckets.iter().map(|(&bucket, &count)| (bucket_midpoint(bucket), count))
    }

    /// The width of the bucket that holds this value.
    pub fn width_at(value: u64) -> f64 {
        (1u64 << value.max(1).ilog2().saturating_sub(5)) as f64
    }

    pub fn sum(&self) -> u64 {
        self.sum
    }

    pub fn mean(&self) -> Option<f64> {
        (self.count() > 0).then(|| self.sum as f64 / self.count() as f64)
    }

    /// The midpoint of the bucket that holds the nearest-rank quantile, or `None` if the histogram is empty.
    pub fn quantile(&self, probability: f64) -> Option<f64> {
        let rank = (probability * self.count() as f64).ceil().max(1.0);
        let mut cumulative = 0.0;
        let found = self.buckets.iter().find(|&(_, &count)| {
            cumulative += count as f64;
            cumulative >= rank
        });
        found.map(|(&bucket, _)| bucket_midpoint(bucket))
    }
}

fn bucket_midpoint(bucket: u16) -> f64 {
    match bucket.checked_sub(64) {
        None => f64::from(bucket),
        Some(log_bucket) => {
            let width = 2f64.powi(i32::from(log_bucket / 32) + 1);
            f64::from(32 + log_bucket % 32) * width + (width - 1.0) / 2.0
        }
    }
}

impl FromIterator<u64> for Histogram {
    fn from_iter<I: IntoIterator<Item = u64>>(values: I) -> Histogram {
        let mut histogram = Histogram::default();
        values.into_iter().for_each(|value| histogram.add(value));
        histogram
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn values() -> impl Strategy<Value = Vec<u64>> {
        prop::collection::vec((0u64..1 << 43, 0..43).prop_map(|(value, shift)| value >> shift), 1..200)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn quantiles_are_exact_below_64_and_within_two_percent_above(mut values in values(), q in 0.0..=1.0) {
            let found = Histogram::from_iter(values.iter().copied()).quantile(q).unwrap();
            values.sort();
            let truth = values[((q * values.len() as f64).ceil() as usize).max(1) - 1] as f64;
            let allowed = if truth < 64.0 { 0.0 } else { truth * 0.02 };
            prop_assert!((found - truth).abs() <= allowed);
        }

        #[test]
        fn merging_equals_adding(a in values(), b in values()) {
            let mut merged = Histogram::from_iter(a.iter().copied());
            merged.merge(&b.iter().copied().collect());
            prop_assert_eq!(merged, a.into_iter().chain(b).collect());
        }
    }

    #[test]
    fn an_empty_histogram_has_no_values() {
        assert_eq!((Histogram::default().mean(), Histogram::default().quantile(0.5)), (None, None));
    }
}
