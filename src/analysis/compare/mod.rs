//! Compares candidates with a baseline. It gives each metric's ratio with an interval, lists what else
//! differs, and judges the ratios by a policy: a set of rules that limit them.
//!
//! The baseline and a candidate are the two sides. Each has runs, which are recordings, or rows of "outside"
//! figures that another tool measured and a CSV file supplies.

mod baseline;
mod causes;
mod caution;
mod changes;
mod checks;
mod design;
mod experiments;
mod mix;
mod notation;
mod note;
mod outside;
mod pair;
mod ratio;
mod recorded;
mod ruling;
mod side;
mod soundness;
#[cfg(test)]
mod tests;
mod verdict;

pub use causes::Cause;
pub use changes::ProfileChange;
pub use checks::HostDeparture;
pub use design::Basis;
pub use ratio::Metric;
pub use ruling::{Ruling, Verdict};
pub use side::Side;

use crate::cost::metrics::can_be_zero;
use crate::model::{Band, Dimension, Event};
use crate::profiles::{Policy, Profiles};
use anyhow::{Result, ensure};
use caution::Caution;
use changes::{FunctionChange, SettingChange};
use design::{Difference, Observation};
use pair::{Pair, Role};
use recorded::Runs;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// Names one figure of a comparison.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Key {
    /// The route, or null for all routes together, weighted by their shares of the baseline's requests.
    pub route: Option<String>,
    pub name: String,
    /// The range of the host's CPU utilisation that the figure covers, or null for the whole run.
    #[schemars(with = "Option<String>")]
    pub band: Option<Band>,
    /// What else a spreadsheet's rows were measured under, such as `connections=100`. For a projection
    /// it names the host, as in `generation=gen13`.
    pub condition: Option<String>,
    /// Whether the figure comes from a CSV file. Such figures are never compared with recorded ones.
    pub outside: bool,
}

/// One figure's value in each run of each side.
#[derive(Default)]
struct Series {
    runs: Pair<Vec<Observation>>,
    /// The number of each side's runs that should have a value, and have none.
    missing: Pair<usize>,
    /// The values' unit, which is empty for a plain number. It is `None` for values that are only relative to
    /// each other.
    unit: Option<String>,
    /// How far the method of measuring may move the logarithm of the sides' ratio.
    log_bias: f64,
}

impl Series {
    /// Counts each zero as missing, if zero can only mean that the measurement of this metric failed.
    fn discard_impossible_zeros(&mut self, metric: &str) {
        if can_be_zero(metric) && self.unit.as_deref().and_then(Dimension::of) != Some(Dimension::Time) {
            return;
        }
        for role in Role::BOTH {
            self.missing[role] += self.runs[role].extract_if(.., |run| run.value <= 0.0).count();
        }
    }
}

type Observations = BTreeMap<Key, Series>;

/// A value with its 95% interval, whose ends are null where nothing was repeated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct OptionalInterval {
    pub value: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

impl OptionalInterval {
    /// `convert` is applied to the mean and to each end of the interval, for example to undo a logarithm.
    fn of(difference: &Difference, convert: fn(f64) -> f64) -> OptionalInterval {
        let (low, high) =
            difference.interval().map(|(low, high)| (convert(low), convert(high).min(f64::MAX))).unzip();
        OptionalInterval { value: convert(difference.mean), low, high }
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Candidate {
    pub name: String,
    pub verdict: Option<Verdict>,
    pub rules: Vec<Ruling>,
    #[schemars(with = "Vec<String>")]
    pub warnings: Vec<Caution>,
    /// The metrics that one side lacks.
    pub not_compared: BTreeSet<String>,
    /// The functions that explain the change in CPU time, each with all that it calls.
    pub causes: Vec<Cause>,
    /// The functions whose own CPU time changed the most.
    pub functions: Vec<FunctionChange>,
    /// The host settings that differ between the sides.
    pub settings: Vec<SettingChange>,
    /// The settings in which hosts of either side differ from the profile of their server generation.
    pub departures: Vec<HostDeparture>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Comparison {
    /// The version of this JSON format.
    pub schema: u32,
    /// The worst of the candidates' verdicts. It is null without a policy.
    pub verdict: Option<Verdict>,
    pub policy: Option<String>,
    pub baseline: String,
    /// Whether the baseline was taken because it came first, and was not named.
    pub baseline_is_default: bool,
    pub metrics: Vec<Metric>,
    pub candidates: Vec<Candidate>,
}

impl Comparison {
    pub fn new(
        baseline: &Side,
        candidates: &[Side],
        policy: Option<&Policy>,
        profiles: &Profiles,
    ) -> Result<Comparison> {
        let results =
            candidates.iter().map(|candidate| Candidate::new(Pair { baseline, candidate }, policy, profiles));
        let (candidates, metrics): (Vec<_>, Vec<_>) = results.collect::<Result<_>>()?;
        Ok(Comparison {
            schema: 1,
            verdict: candidates.iter().filter_map(|candidate| candidate.verdict).max(),
            policy: policy.map(|policy| policy.title.clone().unwrap_or(policy.name.clone())),
            baseline: baseline.name.clone(),
            baseline_is_default: baseline.is_default_baseline,
            metrics: metrics.into_iter().flatten().collect(),
            candidates,
        })
    }
}

impl Candidate {
    fn new(
        sides: Pair<&Side>,
        policy: Option<&Policy>,
        profiles: &Profiles,
    ) -> Result<(Candidate, Vec<Metric>)> {
        let ids: BTreeSet<_> = sides.baseline.recordings.iter().map(|recording| &recording.meta.id).collect();
        ensure!(
            sides.candidate.recordings.iter().all(|recording| !ids.contains(&recording.meta.id)),
            "one recording is on both sides, which would hide a difference; give each side its own"
        );
        let runs = Runs::of(sides, policy.map_or_else(Band::standard, Policy::bands));
        let mut observations = Observations::new();
        runs.observe(&mut observations);
        experiments::observe_memory(sides, &mut observations);
        experiments::observe_curves(sides, policy, profiles, &mut observations)?;
        outside::observe(sides, &mut observations)?;
        if checks::mixes_tsc_and_pmu(&runs) {
            observations.retain(|key, _| key.outside || key.name != Event::CYCLES);
        }
        observations.iter_mut().for_each(|(key, series)| series.discard_impossible_zeros(&key.name));
        let name = sides.candidate.name.clone();
        let metrics: Vec<_> =
            observations.iter().filter_map(|(key, series)| Metric::of(key, series, &name)).collect();
        let compared: BTreeSet<_> = metrics.iter().map(|metric| &metric.key.name).collect();
        let names = observations.keys().map(|key| &key.name);
        let not_compared = names.filter(|name| !compared.contains(name)).cloned().collect();

        let mut warnings = checks::cautions(sides, &runs, &observations, &metrics);
        let mut rules = Vec::new();
        if let Some(policy) = policy {
            rules = verdict::apply(policy, sides, &observations, profiles);
            warnings.extend(rules.iter().filter_map(Ruling::misspelling));
            rules.extend(soundness::objections(policy, sides, &runs, profiles));
            if baseline::is_in_doubt(sides) {
                rules.iter_mut().for_each(|ruling| ruling.withhold(sides));
            }
        }
        let worst = rules.iter().filter_map(|ruling| ruling.verdict).max();
        let candidate = Candidate {
            name,
            verdict: policy.map(|_| worst.unwrap_or(Verdict::Inconclusive)),
            rules,
            warnings,
            not_compared,
            causes: causes::causes(&runs),
            functions: changes::functions(&runs),
            settings: changes::settings(sides),
            departures: checks::host_departures(sides, profiles),
        };
        Ok((candidate, metrics))
    }
}
