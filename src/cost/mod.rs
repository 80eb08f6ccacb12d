//! The one place where a recording's sums become figures, and the list of metrics. It imports only `model`.
//!
//! Reports, `top`, policies, Prometheus and the fleet all go from windows to `Totals`, and from those to figures here.

mod adding;
mod distribution;
mod figures;
pub mod metrics;

pub use distribution::Distribution;
pub use figures::{MeanRequest, served};
pub use metrics::Ratios;
