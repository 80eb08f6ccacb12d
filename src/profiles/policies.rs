//! Parses policies. A policy is a set of limits on how a candidate's metrics may differ from a baseline's,
//! and `compare --policy` turns it into a verdict of pass, fail or inconclusive.

use super::Profile;
use super::limits::{AbsoluteLimit, Limit, PercentRange};
use crate::model::{Amount, Band, did_you_mean};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::collections::BTreeMap;

/// The value of a rule's `band` that stands for the whole run, whatever its utilisation.
pub const WHOLE_RUN: &str = "all";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    #[serde(skip)]
    pub name: String,
    pub title: Option<String>,
    /// The number of runs, or hosts, that baseline and candidate each need before a rule can pass.
    pub min_runs: Option<usize>,
    /// The share of a side's requests that may be on routes which the other side lacks.
    max_unshared: Option<AbsoluteLimit>,
    /// The ranges of CPU utilisation that take the place of low, medium and high, by name.
    #[serde(default)]
    bands: BTreeMap<String, PercentRange>,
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
    /// The name of the range of CPU utilisation that the rule covers, or `WHOLE_RUN`. `None` means each range
    /// in which a side ran.
    pub band: Option<String>,
    /// The host generation that a projected metric is for. `None` means the one with the most threads.
    pub generation: Option<String>,
    min: Option<Limit>,
    max: Option<Limit>,
    at_least: Option<AbsoluteLimit>,
    at_most: Option<AbsoluteLimit>,
    /// The candidate's value below which any ratio passes. A rare event's ratio is mostly noise.
    pub ignore_below: Option<AbsoluteLimit>,
    /// The values of `min`, `max`, `at_least` and `at_most`, sorted into limits on the ratio and on the
    /// candidate's own value.
    #[serde(skip)]
    pub limits: Vec<Limits>,
    /// Whether the policy can't pass unless this rule's metric was measured.
    #[serde(default = "required_by_default")]
    pub required: bool,
    /// Where the limit comes from.
    pub source: Option<String>,
}

fn required_by_default() -> bool {
    true
}

/// The range that a rule allows.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// The unit of limits on the candidate's own value, which may be empty. It is `None` for limits on the
    /// ratio of the candidate's value to the baseline's.
    pub unit: Option<String>,
}

impl Rule {
    fn sort_limits(&self) -> Result<Vec<Limits>> {
        let ratio = |limit: &Option<Limit>| match limit {
            Some(Limit::Ratio(ratio)) => Some(*ratio),
            _ => None,
        };
        let absolute = |limit: &Option<Limit>, own_key: &Option<AbsoluteLimit>| match limit {
            Some(Limit::Absolute(amount)) => {
                ensure!(own_key.is_none(), "it limits the same amount twice; remove one limit");
                Ok(Some(amount.clone()))
            }
            _ => Ok(own_key.as_ref().map(|limit| limit.0.clone())),
        };
        let (least, most) = (absolute(&self.min, &self.at_least)?, absolute(&self.max, &self.at_most)?);
        let unit = most.as_ref().or(least.as_ref()).map(|amount| amount.unit.clone()).unwrap_or_default();
        let convert = |amount: Option<Amount>| {
            let mismatch = "its two limits measure different things; give both the same unit";
            amount.map(|amount| amount.in_unit(&unit).context(mismatch)).transpose()
        };
        let mut all = vec![
            Limits { min: ratio(&self.min), max: ratio(&self.max), unit: None },
            Limits { min: convert(least)?, max: convert(most)?, unit: Some(unit.clone()) },
        ];
        all.retain(|limits| limits.min.or(limits.max).is_some());
        ensure!(
            self.ignore_below.is_none() || ratio(&self.min).is_none(),
            "`ignore_below` would pass any fall that is large enough; use it only with `max`"
        );
        ensure!(!all.is_empty(), "it has no limit; give it `min` or `max`");
        ensure!(
            all.iter().all(|limits| limits.min.zip(limits.max).is_none_or(|(min, max)| min < max)),
            "it can't be met; put the lower limit below the upper one"
        );
        Ok(all)
    }
}

impl Policy {
    /// The ranges of CPU utilisation within which latencies are compared.
    pub fn bands(&self) -> Vec<Band> {
        let own: Vec<_> = self.bands.iter().map(|(name, range)| Band::new(name, range.0.clone())).collect();
        if own.is_empty() { Band::standard() } else { own }
    }

    /// The share of a side's requests that may be on routes which the other side lacks.
    pub fn max_unshared(&self) -> f64 {
        self.max_unshared.as_ref().and_then(|limit| limit.0.in_unit(Amount::SHARE)).unwrap_or(0.0)
    }
}

impl Profile for Policy {
    const FOLDER: &str = "policies";

    fn finish(&mut self, name: &str) -> Result<()> {
        self.name = name.into();
        ensure!(!self.rules.is_empty(), "it has no [[rule]], so it would pass anything; add one");
        ensure!(
            self.max_unshared.as_ref().is_none_or(|limit| limit.0.unit == "%"),
            "`max_unshared` is a share of the requests; write it like \"2%\""
        );
        let band_names: Vec<_> =
            self.bands().into_iter().map(|band| band.name).chain([WHOLE_RUN.into()]).collect();
        for (number, rule) in (1..).zip(&mut self.rules) {
            rule.limits = rule.sort_limits().with_context(|| format!("rule {number} ({})", rule.metric))?;
            if let Some(band) = &mut rule.band {
                *band = band.trim().to_lowercase();
                ensure!(
                    band_names.contains(band),
                    "rule {number} has the unknown band `{band}`; {}",
                    did_you_mean(band, &band_names)
                );
            }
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
        policy.map(|policy| policy.rules[0].limits[0].max).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_limit_with_a_unit_is_absolute() {
        let limits = |keys: &str| {
            Policy::from_text(&format!("[[rule]]\nmetric = 'x'\n{keys}"))
                .map(|mut all| all.rules.remove(0).limits)
        };
        let absolute = |min, max, unit: &str| Limits { min, max, unit: Some(unit.into()) };
        assert_eq!(limits("max = '12 ms'\nmin = '500us'").unwrap(), [absolute(Some(0.5), Some(12.0), "ms")]);
        assert_eq!(limits("At-Least = '9.5k'").unwrap(), [absolute(Some(9500.0), None, "")]);
        assert_eq!(limits("max = 0").unwrap(), [absolute(None, Some(0.0), "")]);
        assert_eq!(limits("max = '2x'\nat_most = '0.1%'").unwrap()[1], absolute(None, Some(0.1), "%"));
        for keys in [
            "max = '12ms'\nmin = '3 W'",
            "max = '1s'\nat_most = '2s'",
            "min = '-5%'\nignore_below = 9",
            "at_most = '+5%'",
            "at_most = '1,5s'",
        ] {
            assert!(limits(keys).is_err(), "{keys}");
        }
    }

    #[test]
    fn a_policy_may_define_its_own_bands() {
        let policy = |range: &str, band: &str| {
            Policy::from_text(&format!(
                "[bands]\nPeak = '{range}'\n[[rule]]\nmetric = 'x'\nmax = 2\nband = '{band}'"
            ))
        };
        for range in ["70-100%", "70% to 100%", "70 – 100"] {
            assert_eq!(policy(range, "PEAK").unwrap().bands(), [Band::new("peak", 70..100)]);
        }
        assert!(["72-100%", "100-70%", "70%", "70-105"].iter().all(|range| policy(range, "peak").is_err()));
        assert!(format!("{:#}", policy("70-100%", "peek").unwrap_err()).contains("did you mean `peak`"));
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
