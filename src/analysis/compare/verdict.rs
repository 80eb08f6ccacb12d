//! Judges a candidate by a policy's rules. Each rule limits a metric's ratio to the baseline, or its own
//! value. A rule may name a route, and a band (a range of the host's CPU utilisation).
//!
//! A rule passes only on complete evidence: every run of both sides must have the figure. Evidence that is
//! incomplete can still fail it.

use super::checks::host_departures;
use super::design::{Basis, Difference, Observation};
use super::experiments::{condition_on, generation_of};
use super::note::Note;
use super::pair::{Pair, Role};
use super::{Key, Metric, Observations, OptionalInterval, Ruling, Series, Side, Verdict};
use crate::cost::Failures;
use crate::cost::metrics::{LATENCY_PREFIX, PROJECTED_CPU_TIME, PROJECTED_MISSES, RATIOS, WORKING_SET};
use crate::model::units::key;
use crate::model::{Amount, Band, Dimension, suggestion};
use crate::profiles::{Limits, Policy, Profiles, Rule, WHOLE_RUN};
use std::collections::BTreeSet;

/// The metric that counts the hosts, on either side, which depart from their generation's profile.
const DEPARTURES: &str = "departures";
/// Two runs are the fewest that show the variation from run to run.
const DEFAULT_MIN_RUNS: usize = 2;

/// One of a rule's sets of limits, which is applied to each figure that the rule covers.
struct Test<'p> {
    rule: &'p Rule,
    limits: &'p Limits,
    min_runs: Option<usize>,
}

/// A figure as the limits see it: either a ratio, or the candidate's value in the limits' unit.
struct Evidence {
    estimate: OptionalInterval,
    basis: Basis,
    /// The number of runs, pairs of runs or hosts behind the estimate.
    units: usize,
    /// The estimate on the scale of its t interval, which for a ratio is logarithmic. It is `None` where a
    /// side is zero throughout.
    scaled: Option<Difference>,
    /// What is missing, which keeps the figure from passing.
    gap: Option<Note>,
}

/// The note for a side that has runs without a value.
fn missing_runs(series: &Series, side: Role) -> Option<Note> {
    let missing = series.missing[side];
    (missing > 0).then(|| Note::RunsLack { side, missing, runs: missing + series.runs[side].len() })
}

/// The note for a host that has a value on the other side and none on this one.
fn missing_host(series: &Series, side: Role) -> Option<Note> {
    let hosts: BTreeSet<_> = series.runs[side].iter().map(|run| &run.origin.host).collect();
    let lone = series.runs[side.other()].iter().find(|run| !hosts.contains(&run.origin.host))?;
    Some(Note::HostLacks { side, host: lone.origin.host.clone() })
}

impl Test<'_> {
    /// A ruling that states the limits, and has no verdict yet.
    fn ruling(&self, key: Key) -> Ruling {
        let Limits { min, max, unit } = self.limits.clone();
        let ruling = Ruling { key, source: self.rule.source.clone(), ..Ruling::default() };
        match unit {
            None => Ruling { min, max, ..ruling },
            unit => Ruling { at_least: min, at_most: max, unit, ..ruling },
        }
    }

    /// The ruling where there is nothing to judge. Only an optional rule may then go without a verdict.
    fn unchecked(&self, key: Key, why: Note) -> Ruling {
        let verdict = self.rule.required.then_some(Verdict::Inconclusive);
        Ruling { verdict, note: Some(why), ..self.ruling(key) }
    }

    fn judge(&self, key: &Key, series: &Series) -> Ruling {
        match &self.limits.unit {
            None => self.excuse_if_small(self.judge_ratio(key, series), series),
            Some(unit) => self.judge_value(key, series, unit),
        }
    }

    /// Passes a ratio that would not pass, if the candidate's own value is surely under `ignore_below`.
    fn excuse_if_small(&self, ruling: Ruling, series: &Series) -> Ruling {
        let Some(Amount { value, unit, .. }) = self.rule.ignore_below.clone().map(|floor| floor.0) else {
            return ruling;
        };
        let limits = Limits { min: None, max: Some(value), unit: Some(unit.clone()) };
        let is_small =
            Test { limits: &limits, ..*self }.judge(&ruling.key, series).verdict == Some(Verdict::Pass);
        if is_small && ruling.verdict != Some(Verdict::Pass) {
            let ruling = Ruling { units_needed: None, ..ruling };
            ruling.concluded(Verdict::Pass, Some(Note::TooSmallToMatter { value, unit }))
        } else {
            ruling
        }
    }

    fn judge_ratio(&self, key: &Key, series: &Series) -> Ruling {
        let Some(Metric { ratio, baseline_value, basis, units, log_ratio, .. }) = Metric::of(key, series, "")
        else {
            let side = if series.runs.candidate.is_empty() { Role::Candidate } else { Role::Baseline };
            return self.unchecked(key.clone(), Note::OneSideLacks(side));
        };
        let ruling = Ruling { ratio: Some(ratio), ..self.ruling(key.clone()) };
        if baseline_value == 0.0 && self.limits.min.is_some() {
            return ruling.inconclusive(Note::BaselineIsZero);
        }
        // A host need not visit every band, but it must run both sides if the others do.
        let hosts_must_match = basis == Basis::PairedHosts && (key.outside || key.band.is_none());
        let gap = [Role::Candidate, Role::Baseline].into_iter().find_map(|side| {
            missing_runs(series, side).or(missing_host(series, side).filter(|_| hosts_must_match))
        });
        self.decide(ruling, Evidence { estimate: ratio, basis, units, scaled: log_ratio, gap })
    }

    fn judge_value(&self, key: &Key, series: &Series, unit: &str) -> Ruling {
        let factor = series.unit.as_deref().and_then(|own| match (unit, Dimension::of(own)) {
            // A bare limit on a time could be in any unit, unless the metric's name gives one.
            ("", Some(Dimension::Time)) if !key.name.ends_with(&format!("_{own}")) => None,
            ("", _) => Some(1.0),
            _ => Amount::new(1.0, own).in_unit(unit),
        });
        let ruling = self.ruling(key.clone());
        let Some(factor) = factor else {
            return ruling.inconclusive(Note::UnitsDiffer { figures: series.unit.clone() });
        };
        let convert = |run: &Observation| Observation {
            origin: run.origin.clone(),
            value: factor * run.value,
            error: run.error.map(|error| factor * error),
        };
        let converted: Vec<_> = series.runs.candidate.iter().map(convert).collect();
        let Some(mean) = Difference::from_zero(&converted) else {
            return self.unchecked(key.clone(), Note::OneSideLacks(Role::Candidate));
        };
        let estimate = OptionalInterval::of(&mean, |value| value.max(0.0));
        let evidence = Evidence {
            estimate,
            basis: mean.basis,
            units: mean.units,
            scaled: Some(mean),
            gap: missing_runs(series, Role::Candidate),
        };
        self.decide(Ruling { value: Some(estimate), ..ruling }, evidence)
    }

    /// Whether an estimate passes or fails, which it does only if its whole interval is on one side of the
    /// limits.
    fn verdict_on(&self, estimate: OptionalInterval) -> Verdict {
        // Rounding must not put a figure that equals its limit outside it.
        let min = self.limits.min.unwrap_or(0.0) * (1.0 - 1e-9);
        let max = self.limits.max.unwrap_or(f64::INFINITY) * (1.0 + 1e-9);
        let (low, high) = estimate.low.zip(estimate.high).unwrap_or((estimate.value, estimate.value));
        if min <= low && high <= max {
            Verdict::Pass
        } else if high < min || low > max {
            Verdict::Fail
        } else {
            Verdict::Inconclusive
        }
    }

    fn decide(&self, ruling: Ruling, evidence: Evidence) -> Ruling {
        let Evidence { estimate, basis, units, scaled, gap } = evidence;
        let (verdict, is_outside) = (self.verdict_on(estimate), ruling.key.outside);
        // A lone figure from another tool is taken for a published one. Those seldom have repeats, so they
        // need none unless the policy asks.
        let is_published = is_outside && basis == Basis::Single;
        let min_runs = self.min_runs.unwrap_or(if is_published { 1 } else { DEFAULT_MIN_RUNS });
        // A side with one host borrows the variance of the other side's hosts, so it counts as two units.
        let has_enough_units = (units >= min_runs || basis == Basis::Hosts && min_runs <= 2)
            && (is_outside || basis != Basis::Single);

        if verdict == Verdict::Fail && (has_enough_units || is_outside) {
            return ruling.concluded(verdict, Note::on_basis(basis, is_outside));
        }
        if let Some(gap) = gap {
            return ruling.inconclusive(gap);
        }
        if !has_enough_units {
            let needed = min_runs.max(DEFAULT_MIN_RUNS);
            let ruling = Ruling { units_needed: Some(needed), ..ruling };
            return ruling.inconclusive(Note::TooFewUnits { needed, present: units, basis });
        }
        if verdict == Verdict::Pass {
            return ruling.concluded(verdict, Note::on_basis(basis, is_outside));
        }
        let Some(difference) = scaled else { return ruling.inconclusive(Note::MayBeChance) };
        let scale = |limit: f64| if self.limits.unit.is_none() { limit.ln() } else { limit };
        let limits = self.limits.min.into_iter().chain(self.limits.max).map(scale);
        let nearest =
            limits.min_by(|a, b| (a - difference.mean).abs().total_cmp(&(b - difference.mean).abs()));
        let units_needed = nearest.and_then(|limit| difference.units_to_clear(limit));
        let more = units_needed.map(|needed| Note::MoreUnitsWouldSettle { more: needed - units, basis });
        Ruling { units_needed, ..ruling }.inconclusive(more.unwrap_or(Note::TooNearTheLimit))
    }

    /// The key that the rule itself names.
    fn own_key(&self) -> Key {
        let band = self.rule.band.as_deref().filter(|&band| band != WHOLE_RUN).map(Band::named);
        Key { route: self.rule.route.clone(), name: self.rule.metric.clone(), band, ..Key::default() }
    }

    fn judge_departures(&self, sides: Pair<&Side>, profiles: &Profiles) -> Ruling {
        let ruling = self.ruling(self.own_key());
        if self.limits.unit.as_deref() != Some("") {
            return ruling.inconclusive(Note::NeedsPlainLimit);
        }
        let hosts: BTreeSet<_> =
            host_departures(sides, profiles).into_iter().flat_map(|one| one.hosts).collect();
        let count = OptionalInterval { value: hosts.len() as f64, low: None, high: None };
        let verdict = self.verdict_on(count);
        let has_profile = |name: &String| profiles.generation(name).is_ok();
        let mut all_hosts = sides.iter().flat_map(|side| side.hosts());
        match all_hosts.find(|host| !host.generation.as_ref().is_some_and(has_profile)) {
            Some(host) if verdict == Verdict::Pass => {
                self.unchecked(self.own_key(), Note::NoProfile { host: host.name })
            }
            _ => Ruling { value: Some(count), ..ruling }.concluded(verdict, None),
        }
    }
}

/// Why a rule covers no figure.
fn why_unmeasured(rule: &Rule, observations: &Observations, profiles: &Profiles) -> Note {
    let wanted = key(&rule.metric);
    let named = || observations.keys().filter(|found| key(&found.name) == wanted);
    let has_recorded_latency =
        observations.keys().any(|found| !found.outside && found.name.starts_with(LATENCY_PREFIX));
    let is_percentile = wanted.strip_prefix("latency_p").is_some_and(|rank| rank.parse::<f64>().is_ok());
    let mut known_names = profiles
        .event_names()
        .into_iter()
        .chain(RATIOS.iter().map(|ratio| ratio.name))
        .chain(Failures::NAMES)
        .chain([PROJECTED_CPU_TIME, PROJECTED_MISSES, WORKING_SET]);
    match (named().next(), &rule.route) {
        (None, _) if is_percentile && has_recorded_latency => Note::TooFewRequestsForPercentile,
        // A real metric's name is no misspelling, however like another it is.
        (None, _) if is_percentile || known_names.any(|name| key(name) == wanted) => {
            Note::NotMeasured { suggestion: None }
        }
        (None, _) => Note::NotMeasured {
            suggestion: suggestion(&rule.metric, observations.keys().map(|found| &found.name)),
        },
        (_, Some(route)) if !named().any(|found| matches_route(rule, found)) => {
            Note::RouteNotShared { route: route.clone() }
        }
        _ => Note::BandNotShared,
    }
}

fn matches_route(rule: &Rule, figure: &Key) -> bool {
    rule.route == figure.route || rule.route.as_deref() == Some("*") && figure.route.is_some()
}

fn covers(rule: &Rule, figure: &Key) -> bool {
    let Key { name, band, outside, .. } = figure;
    let in_band = match rule.band.as_deref() {
        Some(WHOLE_RUN) => band.is_none(),
        Some(wanted) => band.as_ref().is_some_and(|band| band.name == wanted),
        // By default, recorded latency is judged in each band that a side ran in, and other recorded metrics
        // over the whole run. Figures from other tools are judged in any band.
        None => *outside || band.is_some() == name.starts_with(LATENCY_PREFIX),
    };
    key(name) == key(&rule.metric) && matches_route(rule, figure) && in_band
}

/// Applies every rule to each figure that it covers.
pub fn apply(
    policy: &Policy,
    sides: Pair<&Side>,
    observations: &Observations,
    profiles: &Profiles,
) -> Vec<Ruling> {
    let mut rulings = Vec::new();
    for rule in &policy.rules {
        let host = generation_of(rule, profiles).ok().flatten().map(condition_on);
        let is_covered = |figure: &Key| covers(rule, figure) && (host.is_none() || figure.condition == host);
        let covered: Vec<_> = observations.iter().filter(|(figure, _)| is_covered(figure)).collect();
        for limits in &rule.limits {
            let test = Test { rule, limits, min_runs: policy.min_runs };
            if !covered.is_empty() {
                rulings.extend(covered.iter().map(|(figure, series)| test.judge(figure, series)));
            } else if key(&rule.metric) == DEPARTURES {
                rulings.push(test.judge_departures(sides, profiles));
            } else {
                rulings.push(test.unchecked(test.own_key(), why_unmeasured(rule, observations, profiles)));
            }
        }
    }
    rulings
}
