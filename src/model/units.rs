//! Parses sizes, names and ranges as people type them, and formats quantities for people to read.

/// Parses a size such as `32 MB`, `1.375MiB` or `512k` into bytes. Cache sizes are powers of two, so a
/// megabyte is 2^20 bytes however it is spelt.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    match (number.trim().parse::<f64>(), shift) {
        (Ok(number), Some(shift)) if (0.0..1e12).contains(&number) => Ok((number * 2f64.powi(shift)) as u64),
        _ => Err(format!("`{text}` is not a size; write it like 512 KiB or 1.5 MiB")),
    }
}

/// Normalises the name of a metric, a setting or a column to `lower_snake_case`.
pub fn key(text: &str) -> String {
    let words =
        text.split(|c: char| c.is_whitespace() || c == '-' || c == '_').filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

/// The name under which serde writes an enum's unit variant. The result is empty for a value that is not
/// written as a string, such as `None`.
pub fn serde_name(variant: impl serde::Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|name| Some(name.as_str()?.into())).unwrap_or_default()
}

/// Parses a list in the kernel's cpulist format, such as `0-11,16-27`. Numbers must be below 65,536, so that
/// a bad range can't fill memory.
pub fn parse_ranges(text: &str) -> Option<Vec<u32>> {
    let mut all = Vec::new();
    for part in text.trim().split(',').filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        all.extend(first.parse::<u32>().ok()?..=last.parse().ok().filter(|&last| last < 1 << 16)?);
    }
    Some(all)
}

/// The quotient, or `None` unless the denominator is positive.
pub fn ratio(numerator: f64, denominator: f64) -> Option<f64> {
    (denominator > 0.0).then(|| numerator / denominator)
}

/// Formats a number to about three significant digits, with no trailing zeros after the decimal point.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    let text = format!("{value:.decimals$}");
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// Formats `value` in the largest of `units` that it reaches. Each unit is `step` times the one before.
fn format_with_unit(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.abs() >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    format!("{}{}", figure(value), units[unit])
}

pub fn bytes(value: f64) -> String {
    format_with_unit(value, 1024.0, &[" B", " KiB", " MiB", " GiB"])
}

pub fn nanoseconds(value: f64) -> String {
    format_with_unit(value, 1000.0, &[" ns", " µs", " ms", " s"])
}

pub fn count(value: f64) -> String {
    format_with_unit(value, 1000.0, &["", "k", "M", "G"])
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_typed() {
        for text in ["2 MB", "2MiB", "2048K", " 2 mb ", "2097152"] {
            assert_eq!(parse_size(text), Ok(2 << 20), "{text}");
        }
        for text in ["", "MB", "-1 MB", "1,5 MB", "2 MBit", "nan"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn ranges_may_have_gaps() {
        assert_eq!(parse_ranges("0-2,16,18-19\n"), Some(vec![0, 1, 2, 16, 18, 19]));
        assert_eq!(parse_ranges("0-x"), None);
    }

    #[test]
    fn figures_keep_three_digits() {
        let shown =
            [nanoseconds(23_456.0), nanoseconds(999_700.0), bytes(1.5 * 1048576.0), count(0.0), count(37.0)];
        assert_eq!(shown, ["23.5 µs", "1 ms", "1.5 MiB", "0", "37"]);
    }
}
