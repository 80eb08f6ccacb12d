//! Compares candidates with a baseline. It gives each metric's ratio with an interval, lists what else
//! differs, and judges the ratios by a policy: a set of rules that limit them.
//!
//! The baseline and a candidate are the two sides. Each has runs, which are recordings, or rows of "outside"
//! figures that another tool measured and a CSV file supplies.

mod caution;
mod changes;
mod checks;
mod design;
mod mix;
mod note;
mod outside;
mod pair;
mod recorded;
mod side;
#[cfg(test)]
mod tests;
mod verdict;

pub use changes::ProfileChange;
pub use design::Basis;
pub use side::Side;
pub use verdict::{Ruling, Verdict};

use crate::model::{Band, Event};
use crate::profiles::{Policy, Profiles};
use anyhow::{Result, ensure};
use caution::Caution;
use changes::{FunctionChange, SettingChange};
use checks::HostDeparture;
use design::{Difference, Observation, mean_value};
use pair::Pair;
use recorded::Runs;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// Names one figure of a comparison.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Key {
    /// The route, or null for all routes together, weighted by their shares of the baseline's requests.
    pub route: Option<String>,
    pub name: String,
    /// The range of the host's CPU utilisation that the figure covers, or null for the whole run.
    pub band: Option<Band>,
    /// Whether the figure comes from a CSV file. Such figures are never compared with recorded ones.
    pub outside: bool,
}

/// Each figure's value in each run of each side.
type Observations = BTreeMap<Key, Pair<Vec<Observation>>>;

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

/// One figure of a candidate, beside the baseline's.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Metric {
    #[serde(flatten)]
    pub key: Key,
    /// The name of the candidate.
    pub candidate: String,
    /// The candidate's value over the baseline's.
    pub ratio: OptionalInterval,
    /// The mean over the baseline's runs.
    pub baseline_value: f64,
    pub candidate_value: f64,
    pub basis: Basis,
    /// The number of runs, pairs of runs or hosts behind the ratio, on the side that has fewer.
    pub units: usize,
    /// The logarithm of `ratio`, with its standard error.
    #[serde(skip)]
    difference: Difference,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Candidate {
    pub name: String,
    pub verdict: Option<Verdict>,
    pub rules: Vec<Ruling>,
    #[schemars(with = "Vec<String>")]
    pub warnings: Vec<Caution>,
    /// Metrics that one side lacks, or that are zero throughout a side.
    pub not_compared: BTreeSet<String>,
    /// The functions whose CPU time changed the most.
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
        let mut runs = Runs::of(sides);
        let mut observations = Observations::new();
        runs.observe(&mut observations);
        recorded::observe_experiments(sides, profiles, &mut observations);
        outside::observe(sides, &mut observations)?;
        if checks::mixes_tsc_and_pmu(&runs) {
            observations.retain(|key, _| key.outside || key.name != Event::CYCLES);
        }
        let name = sides.candidate.name.clone();
        let mut metrics = Vec::new();
        let mut not_compared = BTreeSet::new();

        for (key, values) in observations {
            let Some(difference) = Difference::of_logarithms(&values) else {
                not_compared.insert(key.name);
                continue;
            };
            metrics.push(Metric {
                key,
                candidate: name.clone(),
                ratio: OptionalInterval::of(&difference, f64::exp),
                baseline_value: mean_value(&values.baseline),
                candidate_value: mean_value(&values.candidate),
                basis: difference.basis,
                units: difference.units,
                difference,
            });
        }
        not_compared.retain(|name| metrics.iter().all(|metric| metric.key.name != *name));
        let (verdict, rules) = policy.map(|policy| verdict::judge(policy, &metrics)).unzip();
        let candidate = Candidate {
            name,
            verdict,
            rules: rules.unwrap_or_default(),
            warnings: checks::cautions(sides, &runs, &metrics),
            not_compared,
            functions: changes::functions(&runs),
            settings: changes::settings(sides),
            departures: checks::host_departures(sides, profiles),
        };
        Ok((candidate, metrics))
    }
}
