//! Parses the limits in a pass/fail policy's rules, and its bands (ranges of CPU utilisation), as people type
//! them. A rule compares a candidate run with a baseline.

use crate::model::{Amount, Band, Dimension};
use serde::Deserialize;
use std::ops::Range;

/// The text of a TOML string or number.
fn text_of(value: &toml::Value) -> String {
    let number = value.as_float().or(value.as_integer().map(|whole| whole as f64));
    value.as_str().map(String::from).or(number.map(|number| number.to_string())).unwrap_or_default()
}

/// The value of `min` or `max`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Limit {
    /// A limit on the candidate's value over the baseline's.
    Ratio(f64),
    /// A limit on the candidate's own value. Only zero, or an amount with a unit, can't be mistaken for a
    /// ratio.
    Absolute(Amount),
}

impl TryFrom<toml::Value> for Limit {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Limit, String> {
        let shown = text_of(&value);
        let is_absolute = |amount: &Amount| match Dimension::of(&amount.unit) {
            Some(dimension) => dimension != Dimension::Share,
            None => amount.value == 0.0,
        };
        if let Some(amount) = Amount::parse(&shown).filter(is_absolute) {
            return Ok(Limit::Absolute(amount));
        }
        let text = shown.to_lowercase().replace('−', "-").replace(char::is_whitespace, "");
        let number = |text: &str| text.parse::<f64>().ok();
        let ratio = match (text.strip_suffix('%'), text.strip_suffix(['x', '×'])) {
            (Some(change), _) if change.starts_with(['+', '-']) || number(change) == Some(0.0) => {
                number(change).map(|change| 1.0 + change / 100.0)
            }
            (Some(change), _) => {
                return Err(format!(
                    "`{shown}` could be a rise, a fall or a share; give its sign, like \"+{change}%\", or \
                     use `at_most` for a share"
                ));
            }
            (_, Some(factor)) => number(factor),
            // A bare number so far from 1 is more likely a percentage or an amount than a ratio.
            _ if number(&text).is_some_and(|ratio| !(0.5..=3.0).contains(&ratio)) => {
                return Err(format!(
                    "`{shown}` would mean {shown} times the baseline; write \"{shown}x\" if that is meant, a \
                     change like \"+15%\", or use `at_least` or `at_most` for an amount"
                ));
            }
            _ => number(&text),
        };
        let ratio = ratio.filter(|ratio| ratio.is_finite() && *ratio > 0.0);
        ratio.map(Limit::Ratio).ok_or(format!(
            "`{shown}` is not a limit; write it like \"+15%\", \"-2.5%\", \"1.15x\" or \"12ms\""
        ))
    }
}

/// The value of `at_least` or `at_most`, which limit the candidate's own value.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct AbsoluteLimit(pub Amount);

impl TryFrom<toml::Value> for AbsoluteLimit {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<AbsoluteLimit, String> {
        let shown = text_of(&value);
        let wrong = format!("`{shown}` is not an amount; write it like \"12ms\", \"0.1%\" or 9000");
        Amount::parse(&shown).map(AbsoluteLimit).ok_or(wrong)
    }
}

/// A range of CPU utilisation in per cent, typed as `70-100%` or `70% to 100%`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct PercentRange(pub Range<u8>);

impl TryFrom<String> for PercentRange {
    type Error = String;

    fn try_from(text: String) -> Result<PercentRange, String> {
        let plain = text.to_lowercase().replace(['%', ' '], "").replace("to", "-").replace('–', "-");
        let end =
            |end: &str| end.parse::<u8>().ok().filter(|&end| end <= 100 && end % Band::STEP_PERCENT == 0);
        let range = plain.split_once('-').and_then(|(from, to)| Some(end(from)?..end(to)?));
        range.filter(|range| !range.is_empty()).map(PercentRange).ok_or(format!(
            "`{text}` is not a range of utilisation; write it like \"70-100%\", in steps of {}",
            Band::STEP_PERCENT
        ))
    }
}
