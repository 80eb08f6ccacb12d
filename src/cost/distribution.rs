//! Summarises a histogram as the mean, median and 99th percentile that reports give.

use crate::model::Histogram;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Distribution {
    pub mean: f64,
    pub p50: f64,
    pub p99: f64,
}

impl Distribution {
    pub fn of(histogram: &Histogram) -> Option<Distribution> {
        Some(Distribution {
            mean: histogram.mean()?,
            p50: histogram.quantile(0.5)?,
            p99: histogram.quantile(0.99)?,
        })
    }
}
