//! Judges the ratios of a candidate to its baseline by a policy: a set of rules, each of which limits a
//! metric's ratio. A rule may name a route, and a band (a range of the host's CPU utilisation).

use super::design::Basis;
use super::note::Note;
use super::{Key, Metric, OptionalInterval};
use crate::cost::metrics::LATENCY_PREFIX;
use crate::model::suggestion;
use crate::model::units::key;
use crate::profiles::{BandScope, Policy, Rule};
use schemars::JsonSchema;
use serde::Serialize;

/// The outcome of a rule or of a whole policy. The values are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Inconclusive,
    Fail,
}

/// The result of applying one rule to one metric.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Ruling {
    #[serde(flatten)]
    pub key: Key,
    /// The lowest ratio that the rule allows.
    pub min: Option<f64>,
    /// The highest ratio that the rule allows.
    pub max: Option<f64>,
    /// Where the limit comes from.
    pub source: Option<String>,
    pub ratio: Option<OptionalInterval>,
    /// The outcome, which is null where an optional rule's metric was not measured.
    pub verdict: Option<Verdict>,
    #[schemars(with = "Option<String>")]
    pub note: Option<Note>,
    /// About how many runs or hosts each side would need in all, to settle an inconclusive verdict.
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

    /// Judges a metric. It passes or fails only if its whole interval is on one side of the limits.
    fn of_metric(rule: &Rule, metric: &Metric, min_runs: usize) -> Ruling {
        let Metric { ratio, basis, units, .. } = *metric;
        let inconclusive = Ruling {
            ratio: Some(ratio),
            verdict: Some(Verdict::Inconclusive),
            ..Ruling::new(rule, metric.key.clone())
        };
        // A side with one host borrows the variance of the other side's hosts, so it counts as two units.
        let has_enough_units = units >= min_runs || basis == Basis::Hosts && min_runs <= 2;
        if !metric.key.outside && (!has_enough_units || basis == Basis::Single) {
            let needed = min_runs.max(2);
            let note = Some(Note::TooFewUnits { needed, present: units, basis });
            return Ruling { units_needed: Some(needed), note, ..inconclusive };
        }

        // Rounding must not put a figure that equals its limit outside it.
        let min = inconclusive.min.unwrap_or(0.0) * (1.0 - 1e-9);
        let max = inconclusive.max.unwrap_or(f64::INFINITY) * (1.0 + 1e-9);
        let low = ratio.low.unwrap_or(ratio.value);
        let high = ratio.high.unwrap_or(ratio.value);
        let passes = min <= low && high <= max;
        if passes || high < min || low > max {
            let note = match basis {
                Basis::Single => Some(Note::OnOutsideFiguresWithoutRepeats),
                Basis::WithinRun => Some(Note::OnOneRunEach),
                _ => metric.key.outside.then_some(Note::OnOutsideFigures),
            };
            return Ruling {
                verdict: Some(if passes { Verdict::Pass } else { Verdict::Fail }),
                note,
                ..inconclusive
            };
        }

        let distance = |limit: f64| (limit.ln() - ratio.value.ln()).abs();
        let nearest_limit = if distance(min) <= distance(max) { min } else { max };
        let units_needed = metric.difference.units_to_clear(nearest_limit.ln());
        let more = units_needed.map(|needed| Note::MoreUnitsWouldSettle { more: needed - units, basis });
        Ruling { units_needed, note: more.or(Some(Note::TooNearTheLimit)), ..inconclusive }
    }

    /// The ruling for a rule that applies to no metric, with a note that says why.
    fn unmeasured(rule: &Rule, metrics: &[Metric]) -> Ruling {
        let band = if let Some(BandScope::Band(band)) = rule.band { Some(band) } else { None };
        let named = || metrics.iter().filter(|metric| key(&metric.key.name) == key(&rule.metric));
        let has_recorded_latency =
            metrics.iter().any(|metric| !metric.key.outside && metric.key.name.starts_with(LATENCY_PREFIX));
        let is_latency = key(&rule.metric).starts_with(LATENCY_PREFIX);
        let why = match (named().next(), &rule.route) {
            (None, _) if is_latency && has_recorded_latency => Note::TooFewRequestsForPercentile,
            // Percentiles' names all resemble each other, so suggesting one as a spelling fix would mislead.
            (None, _) if is_latency => Note::NotMeasured { suggestion: None },
            (None, _) => Note::NotMeasured {
                suggestion: suggestion(&rule.metric, metrics.iter().map(|metric| &metric.key.name)),
            },
            (_, Some(route)) if !named().any(|metric| matches_route(rule, metric)) => {
                Note::RouteNotShared { route: route.clone() }
            }
            _ => Note::BandNotShared,
        };
        let key = Key { route: rule.route.clone(), name: rule.metric.clone(), band, outside: false };
        Ruling {
            verdict: rule.required.then_some(Verdict::Inconclusive),
            note: Some(why),
            ..Ruling::new(rule, key)
        }
    }
}

fn matches_route(rule: &Rule, metric: &Metric) -> bool {
    rule.route == metric.key.route || rule.route.as_deref() == Some("*") && metric.key.route.is_some()
}

fn applies_to(rule: &Rule, metric: &Metric) -> bool {
    let Key { name, band, outside, .. } = &metric.key;
    let in_band = match rule.band {
        Some(BandScope::Band(wanted)) => *band == Some(wanted),
        Some(BandScope::All) => band.is_none(),
        // By default, recorded latency is judged in each band that both sides ran in, and other recorded
        // metrics over the whole run. Figures from a CSV file are judged in any band.
        None => *outside || band.is_some() == name.starts_with(LATENCY_PREFIX),
    };
    key(name) == key(&rule.metric) && matches_route(rule, metric) && in_band
}

/// Applies every rule, and returns the worst verdict with all the rulings.
pub fn judge(policy: &Policy, metrics: &[Metric]) -> (Verdict, Vec<Ruling>) {
    let mut rulings = Vec::new();
    for rule in &policy.rules {
        let before = rulings.len();
        rulings.extend(
            metrics
                .iter()
                .filter(|metric| applies_to(rule, metric))
                .map(|metric| Ruling::of_metric(rule, metric, policy.min_runs)),
        );
        rulings.extend((rulings.len() == before).then(|| Ruling::unmeasured(rule, metrics)));
    }
    (rulings.iter().filter_map(|ruling| ruling.verdict).max().unwrap_or(Verdict::Inconclusive), rulings)
}
