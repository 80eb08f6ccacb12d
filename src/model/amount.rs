//! Holds numbers with the units that people and other tools write after them, and converts between units.

/// A number with its unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Amount {
    /// The number, times any multiplier that was written after it, such as the `k` of `12.5k`.
    pub value: f64,
    /// The unit in lower case, which is empty for a bare number.
    pub unit: String,
    /// Whether the number was written with a sign, which marks a relative change such as `+62%`.
    pub signed: bool,
}

/// What a unit measures. Only units of one dimension can be converted into each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dimension {
    Time,
    Size,
    Bandwidth,
    Rate,
    Power,
    Frequency,
    Share,
}

/// A unit's dimension, and its size in seconds, bytes, watts, hertz or wholes.
fn definition(unit: &str) -> Option<(Dimension, f64)> {
    use Dimension::*;
    if let Some((counted, period)) = unit.split_once('/') {
        let (_, seconds) = definition(period).filter(|(dimension, _)| *dimension == Time)?;
        return match definition(counted) {
            Some((Size, bytes)) => Some((Bandwidth, bytes / seconds)),
            _ => ["", "r", "req", "reqs", "requests", "op", "ops", "errors"]
                .contains(&counted)
                .then_some((Rate, 1.0 / seconds)),
        };
    }
    Some(match unit {
        "ns" | "nsec" => (Time, 1e-9),
        // The first letters are the micro sign and the Greek mu, which look alike.
        "us" | "usec" | "\u{b5}s" | "\u{3bc}s" => (Time, 1e-6),
        "ms" | "msec" => (Time, 1e-3),
        "s" | "sec" | "secs" | "seconds" => (Time, 1.0),
        "m" | "min" | "mins" | "minutes" => (Time, 60.0),
        "h" | "hours" => (Time, 3600.0),
        "b" | "bytes" => (Size, 1.0),
        "kb" => (Size, 1e3),
        "mb" => (Size, 1e6),
        "gb" => (Size, 1e9),
        "kib" => (Size, 2f64.powi(10)),
        "mib" => (Size, 2f64.powi(20)),
        "gib" => (Size, 2f64.powi(30)),
        "rps" | "qps" => (Rate, 1.0),
        "rpm" => (Rate, 1.0 / 60.0),
        "w" | "watts" => (Power, 1.0),
        "kw" => (Power, 1e3),
        "mhz" => (Frequency, 1e6),
        "ghz" => (Frequency, 1e9),
        "%" => (Share, 0.01),
        Amount::SHARE => (Share, 1.0),
        _ => return None,
    })
}

impl Dimension {
    /// The dimension of a unit in lower case, if the unit is known.
    pub fn of(unit: &str) -> Option<Dimension> {
        definition(unit).map(|(dimension, _)| dimension)
    }
}

/// Splits a multiplier off the front of a unit, as in `K req/s`, `krps` or `M`. A lone `m` is minutes.
fn split_multiplier(written: &str) -> Option<(f64, &str)> {
    let prefixes =
        [("thousands", 1e3), ("millions", 1e6), ("Mil", 1e6), ("k", 1e3), ("K", 1e3), ("M", 1e6), ("G", 1e9)];
    prefixes.into_iter().find_map(|(prefix, factor)| {
        let rest = written.strip_prefix(prefix)?;
        let stands_apart = rest.chars().next().is_none_or(char::is_whitespace);
        (stands_apart || Dimension::of(&rest.to_lowercase()) == Some(Dimension::Rate))
            .then_some((factor, rest.trim_start()))
    })
}

impl Amount {
    /// The unit of a share from 0 to 1.
    pub const SHARE: &str = "share";

    /// `written_unit` may start with a multiplier.
    pub fn new(value: f64, written_unit: &str) -> Amount {
        let (factor, unit) = split_multiplier(written_unit).unwrap_or((1.0, written_unit));
        Amount { value: factor * value, unit: unit.to_lowercase(), signed: false }
    }

    /// Parses digits with a decimal point, and then any known unit, as in `12ms`, `600 W` or `9.5k`.
    pub fn parse(text: &str) -> Option<Amount> {
        let text = text.trim();
        let (digits, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let amount = Amount::new(digits.parse().ok()?, unit.trim_start());
        (amount.value.is_finite() && Amount::is_unit(unit.trim_start())).then_some(amount)
    }

    /// Whether the text is a known unit, a multiplier, both or nothing.
    pub fn is_unit(written: &str) -> bool {
        let unit = Amount::new(1.0, written).unit;
        unit.is_empty() || Dimension::of(&unit).is_some()
    }

    /// The value in another unit, or `None` if the two units measure different things.
    pub fn in_unit(&self, unit: &str) -> Option<f64> {
        if self.unit == unit {
            return Some(self.value);
        }
        let ((from, from_size), (to, to_size)) = definition(&self.unit).zip(definition(unit))?;
        (from == to).then_some(self.value * from_size / to_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multipliers_and_units_convert() {
        for (text, unit, expected) in [
            ("12.5K req/s", "rps", 12_500.0),
            ("12.5krps", "/s", 12_500.0),
            ("1.2M", "", 1.2e6),
            ("1.2m", "s", 72.0),
            ("2900 µs", "ms", 2.9),
            ("3 MS", "us", 3000.0),
            ("0.6 kW", "w", 600.0),
            ("2 MiB/s", "kb/s", 2097.152),
            ("120 req/min", "rps", 2.0),
            ("8%", Amount::SHARE, 0.08),
        ] {
            let found = Amount::parse(text).and_then(|amount| amount.in_unit(unit));
            assert!(found.is_some_and(|found| (found / expected - 1.0).abs() < 1e-9), "{text}: {found:?}");
        }
        assert_eq!(Amount::parse("3 ms").unwrap().in_unit("w"), None);
        assert!(["", "ms", "1,5 ms", "3 furlongs"].iter().all(|text| Amount::parse(text).is_none()));
    }
}
