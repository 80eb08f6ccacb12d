//! Defines the form in which analyses report an uncertain value.

use schemars::JsonSchema;
use serde::Serialize;

/// A value with its 95% interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// Widens the interval where needed, so that it always holds the value.
    pub fn new(value: f64, low: f64, high: f64) -> Estimate {
        Estimate { value, low: low.min(value), high: high.max(value) }
    }

    /// Applies a non-decreasing function to the value and to each end of the interval.
    pub fn map(self, rising: impl Fn(f64) -> f64) -> Estimate {
        Estimate::new(rising(self.value), rising(self.low), rising(self.high))
    }

    /// `amount` divided by this estimate.
    pub fn dividing(self, amount: f64) -> Estimate {
        Estimate::new(amount / self.value, amount / self.high, amount / self.low)
    }
}
