//! Holds ratios to a policy.

use super::design::Basis;
use super::{Key, Metric, Uncertain};
use crate::cost::metrics::LATENCY_PREFIX;
use crate::model::suggestion;
use crate::model::units::key;
use crate::profiles::{Policy, Rule, Within};
use schemars::JsonSchema;
use serde::Serialize;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Inconclusive,
    Fail,
}

/// One rule, on one metric.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Ruling {
    #[serde(flatten)]
    pub key: Key,
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// Where the limit comes from.
    pub source: Option<String>,
    pub ratio: Option<Uncertain>,
    /// Null where an optional rule's metric was not measured.
    pub verdict: Option<Verdict>,
    pub note: Option<String>,
    /// About how many runs or hosts a side, in all, would settle it.
    pub units_needed: Option<usize>,
}

impl Ruling {
    fn new(rule: &Rule, key: Key) -> Ruling {
        let (min, max) = rule.limits();
        Ruling {
            key,
            min,
            max,
            source: rule.source.clone(),
            ratio: None,
            verdict: None,
            note: None,
            units_needed: None,
        }
    }

    fn on(rule: &Rule, metric: &Metric, min_runs: usize) -> Ruling {
        let mut ruling = Ruling {
            ratio: Some(metric.ratio),
            verdict: Some(Verdict::Inconclusive),
            ..Ruling::new(rule, metric.key.clone())
        };
        let (Uncertain { value, low, high }, units) = (metric.ratio, metric.basis.units());
        // Rounding must not put a figure that equals its limit outside it.
        let (min, max) =
            (ruling.min.unwrap_or(0.0) * (1.0 - 1e-9), ruling.max.unwrap_or(f64::INFINITY) * (1.0 + 1e-9));
        let (low, high) = (low.unwrap_or(value), high.unwrap_or(value));
        let decided = (min <= low && high <= max)
            .then_some(Verdict::Pass)
            .or((high < min || low > max).then_some(Verdict::Fail));
        let nearest = [min.ln(), max.ln()]
            .into_iter()
            .min_by(|a, b| (a - value.ln()).abs().total_cmp(&(b - value.ln()).abs()));
        // One host beside many is judged by how the many vary.
        let too_few = !metric.key.outside
            && metric.units < min_runs
            && !(metric.basis == Basis::Hosts && min_runs <= 2);
        if too_few || !metric.key.outside && metric.basis == Basis::Single {
            ruling.units_needed = Some(min_runs.max(2));
            ruling.note =
                Some(format!("it needs at least {} {units}, and has {}", min_runs.max(2), metric.units));
        } else if decided.is_some() {
            ruling.verdict = decided;
            ruling.note = match metric.basis {
                Basis::Single => Some("on outside figures without repeats, so with no interval".into()),
                Basis::WithinRun => Some("on one run a side, which can't show how runs differ".into()),
                _ => metric.key.outside.then(|| "on outside figures".into()),
            };
        } else {
            ruling.units_needed = nearest.and_then(|limit| metric.difference.units_to_clear(limit));
            ruling.note = Some(match ruling.units_needed {
                Some(needed) => format!(
                    "about {} more {units} would settle it, if the ratio holds",
                    needed - metric.units
                ),
                None => "it is too near the limit for more data to settle it".into(),
            });
        }
        ruling
    }

    fn unmeasured(rule: &Rule, metrics: &[Metric]) -> Ruling {
        let band = if let Some(Within::Band(band)) = rule.band { Some(band) } else { None };
        let named = || metrics.iter().filter(|metric| key(&metric.key.name) == key(&rule.metric));
        let why = match &rule.route {
            _ if named().next().is_none()
                && key(&rule.metric).starts_with(LATENCY_PREFIX)
                && metrics
                    .iter()
                    .any(|metric| !metric.key.outside && metric.key.name.starts_with(LATENCY_PREFIX)) =>
            {
                "it was not measured on both sides; a run needs ten requests beyond a percentile".into()
            }
            _ if named().next().is_none() => {
                let hint = suggestion(&rule.metric, metrics.iter().map(|metric| &metric.key.name))
                    .filter(|_| !rule.metric.starts_with(LATENCY_PREFIX));
                format!(
                    "it was not measured on both sides{}",
                    hint.map_or(String::new(), |hint| format!("; {hint}"))
                )
            }
            Some(route) if !named().any(|metric| on_route(rule, metric)) => {
                format!("the sides do not both have it for {route}")
            }
            _ => "the sides did not both run in that band of utilisation".into(),
        };
        let key = Key { route: rule.route.clone(), name: rule.metric.clone(), band, outside: false };
        Ruling {
            verdict: rule.required.then_some(Verdict::Inconclusive),
            note: Some(why),
            ..Ruling::new(rule, key)
        }
    }
}

fn on_route(rule: &Rule, metric: &Metric) -> bool {
    rule.route == metric.key.route || rule.route.as_deref() == Some("*") && metric.key.route.is_some()
}

fn covers(rule: &Rule, metric: &Metric) -> bool {
    let Key { name, band, outside, .. } = &metric.key;
    let in_band = match rule.band {
        Some(Within::Band(wanted)) => *band == Some(wanted),
        Some(Within::All) => band.is_none(),
        // Recorded latency is judged in each band that both sides ran in.
        None => *outside || band.is_some() == name.starts_with(LATENCY_PREFIX),
    };
    key(name) == key(&rule.metric) && on_route(rule, metric) && in_band
}

pub fn judge(policy: &Policy, metrics: &[Metric]) -> (Verdict, Vec<Ruling>) {
    let mut rulings = Vec::new();
    for rule in &policy.rules {
        let before = rulings.len();
        rulings.extend(
            metrics
                .iter()
                .filter(|metric| covers(rule, metric))
                .map(|metric| Ruling::on(rule, metric, policy.min_runs)),
        );
        rulings.extend((rulings.len() == before).then(|| Ruling::unmeasured(rule, metrics)));
    }
    (rulings.iter().filter_map(|ruling| ruling.verdict).max().unwrap_or(Verdict::Inconclusive), rulings)
}
