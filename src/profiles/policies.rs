//! Parses policies. A policy is a set of limits on how a candidate's metrics may differ from a baseline's,
//! and `compare --policy` turns it into a verdict of pass, fail or inconclusive.

use super::Profile;
use crate::model::Band;
use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    #[serde(skip)]
    pub name: String,
    pub title: Option<String>,
    /// The number of runs, or hosts, that baseline and candidate each need before recordings can decide a
    /// rule.
    #[serde(default = "default_min_runs")]
    pub min_runs: usize,
    #[serde(default, rename = "rule", alias = "rules")]
    pub rules: Vec<Rule>,
}

/// The limits on one metric.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub metric: String,
    /// The route (class of requests) that the rule covers. `*` means each route on its own, and `None` means
    /// all routes together.
    pub route: Option<String>,
    /// The range of CPU utilisation that the rule covers. `None` means each range in which both sides ran.
    pub band: Option<BandScope>,
    min: Option<Limit>,
    max: Option<Limit>,
    /// Whether the policy can't pass unless this rule's metric was measured.
    #[serde(default = "required_by_default")]
    pub required: bool,
    /// Where the limit comes from.
    pub source: Option<String>,
}

/// Two runs are the fewest that show the variation from run to run.
fn default_min_runs() -> usize {
    2
}

fn required_by_default() -> bool {
    true
}

/// The part of a run that a rule is judged on.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum BandScope {
    /// Only the time in which the host's CPU utilisation was in this range.
    Band(Band),
    /// The whole run, whatever its utilisation.
    All,
}

impl TryFrom<String> for BandScope {
    type Error = String;

    fn try_from(text: String) -> Result<BandScope, String> {
        if text.trim().eq_ignore_ascii_case("all") {
            Ok(BandScope::All)
        } else {
            Band::parse(&text).map(BandScope::Band)
        }
    }
}

/// A limit on the ratio of the candidate's value to the baseline's.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
struct Limit(f64);

impl TryFrom<toml::Value> for Limit {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Limit, String> {
        let shown = value.as_str().map_or_else(
            || {
                value
                    .as_float()
                    .or(value.as_integer().map(|n| n as f64))
                    .map_or(String::new(), |n| n.to_string())
            },
            Into::into,
        );
        let text = shown.to_lowercase().replace('−', "-").replace(char::is_whitespace, "");
        let number = |text: &str| text.parse::<f64>().ok();
        let ratio = match (text.strip_suffix('%'), text.strip_suffix(['x', '×'])) {
            (Some(change), _) if change.starts_with(['+', '-']) || number(change) == Some(0.0) => {
                number(change).map(|change| 1.0 + change / 100.0)
            }
            (Some(change), _) => {
                return Err(format!(
                    "`{shown}` could be a rise, a fall or a share; give its sign, like \"+{change}%\""
                ));
            }
            (_, Some(factor)) => number(factor),
            // A bare number so far from 1 is more likely a percentage or a share than a ratio.
            _ if number(&text).is_some_and(|ratio| !(0.5..=3.0).contains(&ratio)) => {
                return Err(format!(
                    "`{shown}` would mean {shown} times the baseline; write a change like \"+15%\", or \"{shown}x\" if that is meant"
                ));
            }
            _ => number(&text),
        };
        let ratio = ratio.filter(|ratio| ratio.is_finite() && *ratio > 0.0);
        ratio
            .map(Limit)
            .ok_or(format!("`{shown}` is not a limit; write it like \"+15%\", \"-2.5%\" or \"1.15x\""))
    }
}

impl Rule {
    /// The lower and the upper limit, as ratios of the candidate's value to the baseline's.
    pub fn limits(&self) -> (Option<f64>, Option<f64>) {
        (self.min.map(|limit| limit.0), self.max.map(|limit| limit.0))
    }
}

impl Profile for Policy {
    const FOLDER: &str = "policies";

    fn finish(&mut self, name: &str) -> Result<()> {
        self.name = name.into();
        ensure!(!self.rules.is_empty(), "it has no [[rule]], so it would pass anything; add one");
        for (number, rule) in (1..).zip(&self.rules) {
            let (min, max) = rule.limits();
            ensure!(
                min.or(max).is_some(),
                "rule {number} ({}) has no limit; give it `min` or `max`",
                rule.metric
            );
            ensure!(
                min.zip(max).is_none_or(|(min, max)| min < max),
                "rule {number} ({}) can't be met; put `min` below `max`",
                rule.metric
            );
        }
        Ok(())
    }
}

#[cfg(test)]
impl Policy {
    pub fn from_text(text: &str) -> Result<Policy> {
        super::parse(std::path::Path::new("test.toml"), text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(text: &str) -> Result<Option<f64>, String> {
        let policy = Policy::from_text(&format!(
            "\u{feff}[[Rule]]\r\nMetric = 'cpu_ns'\r\nBAND = 'High'\r\nMax = {text}\r\n"
        ));
        policy.map(|policy| policy.rules[0].limits().1).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_limit_is_read_as_typed_and_never_guessed() {
        for text in ["'+25%'", "'+ 25 %'", "1.25", "'1.25X'", "'1.25×'"] {
            assert_eq!(limit(text), Ok(Some(1.25)), "{text}");
        }
        for (text, why) in [
            ("'25%'", "sign"),
            ("25", "25 times"),
            ("0.25", "0.25 times"),
            ("'-100%'", "not a limit"),
            ("'nanx'", "not a limit"),
            ("true", "not a limit"),
        ] {
            assert!(
                limit(text).is_err_and(|error| error.contains(why) && error.contains("line 4")),
                "{text}: {:?}",
                limit(text)
            );
        }
    }
}
