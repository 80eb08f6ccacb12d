//! Turns a recording's sums into figures, and lists the metrics. This module imports only `model`.
//!
//! A recording is a series of windows, each holding about a second of counts. Reports, `top`, policies,
//! Prometheus and the fleet all add windows up into `Totals` and take their figures from here, so that they
//! agree.

mod adding;
mod distribution;
mod failures;
mod figures;
pub mod metrics;

pub use distribution::Distribution;
pub use failures::Failures;
pub use figures::{MeanRequest, served};
pub use metrics::Ratios;
