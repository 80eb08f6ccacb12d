//! Figures and names, as a table's cell or a sentence gives them.

use crate::model::Estimate;
use crate::model::units::bytes;

/// What stands where nothing was measured. It is never 0.
pub const ABSENT: &str = "n/a";
const LONGEST_NAME: usize = 70;

pub fn or_absent(value: Option<f64>, format: fn(f64) -> String) -> String {
    value.map_or(ABSENT.into(), format)
}

/// The value and then its interval, as in `4 MiB (3 MiB to 5 MiB)`.
pub fn with_range(estimate: Estimate, format: impl Fn(f64) -> String) -> String {
    format!("{} ({} to {})", format(estimate.value), format(estimate.low), format(estimate.high))
}

pub fn times(ratio: Estimate) -> String {
    format!("{:.2}× ({:.2} to {:.2})", ratio.value, ratio.low, ratio.high)
}

pub fn size(estimate: Estimate) -> String {
    with_range(estimate, bytes)
}

/// Keeps the end of a long name, which is what tells Rust's paths apart.
pub fn shorten(name: &str) -> String {
    let extra = name.chars().count().saturating_sub(LONGEST_NAME);
    if extra == 0 { name.into() } else { ['…'].into_iter().chain(name.chars().skip(extra + 1)).collect() }
}

/// A recording's path, without its folders.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}
