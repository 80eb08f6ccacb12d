//! Formats numbers, intervals and names for table cells and sentences.

use super::printable;
use crate::model::Estimate;
use crate::model::units::bytes;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The text for a value that was not measured, which must never be shown as 0.
pub const ABSENT: &str = "n/a";
/// The most columns shown of a function's name. More would push a table's other columns off the screen.
const MAX_NAME_WIDTH: usize = 70;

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

/// Formats a share for a sentence, as in `62%`.
pub fn whole_percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Cuts the middle out of text that is wider than this. More of the end is kept, because that is what tells
/// Rust paths apart.
pub fn elide(text: &str, max_width: usize) -> String {
    fn within(chars: impl Iterator<Item = char>, width: usize) -> Vec<char> {
        let take = |left: &mut usize, c: char| {
            *left = left.checked_sub(c.width().unwrap_or(1))?;
            Some(c)
        };
        chars.scan(width, take).collect()
    }
    if text.width() <= max_width {
        return text.into();
    }
    let start_width = max_width / 3;
    let end = within(text.chars().rev(), max_width.saturating_sub(start_width + 1));
    within(text.chars(), start_width).into_iter().chain(['…']).chain(end.into_iter().rev()).collect()
}

/// Makes a function's or a route's name printable, and no wider than a table or a sentence can hold.
pub fn shorten(name: &str) -> String {
    elide(&printable(name), MAX_NAME_WIDTH)
}

/// A recording's path, without its folders.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}
