//! Formats numbers, intervals and names for table cells and sentences.

use crate::model::Estimate;
use crate::model::units::bytes;

/// The text for a value that was not measured, which must never be shown as 0.
pub const ABSENT: &str = "n/a";
/// The most characters shown of a function's name. More would push a table's other columns off the screen.
const MAX_NAME_CHARS: usize = 70;

pub fn or_absent(value: Option<f64>, format: fn(f64) -> String) -> String {
    value.map_or(ABSENT.into(), format)
}

/// Formats a value and its interval, as in `4 MiB (3 MiB to 5 MiB)`.
pub fn with_range(estimate: Estimate, format: impl Fn(f64) -> String) -> String {
    format!("{} ({} to {})", format(estimate.value), format(estimate.low), format(estimate.high))
}

/// Formats a ratio and its interval, as in `1.20× (1.10 to 1.30)`.
pub fn times(ratio: Estimate) -> String {
    format!("{:.2}× ({:.2} to {:.2})", ratio.value, ratio.low, ratio.high)
}

/// Formats a number of bytes and its interval.
pub fn size(estimate: Estimate) -> String {
    with_range(estimate, bytes)
}

/// Cuts the start off a long function name. The end is kept, because that is what tells Rust paths apart.
pub fn shorten(name: &str) -> String {
    let extra = name.chars().count().saturating_sub(MAX_NAME_CHARS);
    if extra == 0 { name.into() } else { ['…'].into_iter().chain(name.chars().skip(extra + 1)).collect() }
}

/// A recording's path, without its folders.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}
