//! Finds what could explain a difference between the baseline and a candidate (the two sides): the functions
//! whose CPU time changed, and the host settings that differ.

use super::Side;
use super::design::{Difference, Observation, mean_value};
use super::mix::own_mix;
use super::pair::{Pair, Role};
use super::recorded::{Run, Runs};
use crate::analysis::blame::leaf;
use crate::analysis::statistics::ratio;
use crate::analysis::{Extent, Filter, Profile, Scale};
use crate::cost;
use crate::model::Sample;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The most changed functions that are listed. The limit only keeps the table readable.
const MAX_FUNCTIONS: usize = 10;

/// A function's sampled self time on each side, in nanoseconds for a request. Routes are weighted by their
/// shares of the baseline's requests.
#[derive(Debug, Serialize, JsonSchema)]
pub struct FunctionChange {
    pub name: String,
    pub baseline_ns: f64,
    pub candidate_ns: f64,
    pub change_ns: super::OptionalInterval,
}

/// The run's distinct CPU samples, each with the nanoseconds of a request that it stands for. Routes are
/// weighted by their shares of the baseline's requests. Returns `None` for a run with no samples.
pub(super) fn weighted_samples(run: &Run, runs: &Runs) -> Option<Vec<(Sample, f64)>> {
    let (recording, own_mix) = (run.recording, own_mix(&run.whole));
    let requests = cost::served(recording).filter(|&requests| requests > 0.0)?;
    recording.cpu_samples().next()?;
    let weigh = |sample: Sample| {
        let mix_weight = recording
            .route_of(&sample)
            .and_then(|route| ratio(*runs.mix.get(route).unwrap_or(&0.0), *own_mix.get(route)?));
        let ns = sample.period as f64 * mix_weight.unwrap_or(1.0) / requests;
        (sample, ns)
    };
    Some(recording.distinct_cpu_samples().into_iter().map(weigh).collect())
}

/// Each function's self time for a request.
fn self_time_per_request(run: &Run, runs: &Runs) -> Option<BTreeMap<String, f64>> {
    let mut times = BTreeMap::new();
    for (sample, ns) in weighted_samples(run, runs)? {
        if let Some(frame) = leaf(run.recording, &sample) {
            // Offsets differ from build to build, so code with no name goes by its module.
            *times.entry(frame.name.clone().unwrap_or_else(|| frame.label_across_builds())).or_default() +=
                ns;
        }
    }
    Some(times)
}

/// The functions whose time changed the most, largest change first.
pub fn functions(runs: &Runs) -> Vec<FunctionChange> {
    let sampled = runs.sides.map(|side| {
        side.iter().filter_map(|run| Some((run, self_time_per_request(run, runs)?))).collect::<Vec<_>>()
    });
    let names: BTreeSet<&String> = sampled.iter().flatten().flat_map(|(_, times)| times.keys()).collect();
    let change = |name: &String| {
        let observe = |(run, times): &(&Run, BTreeMap<String, f64>)| {
            let value = times.get(name).copied().unwrap_or(0.0);
            Observation { origin: run.origin.clone(), value, error: None }
        };
        let observed = sampled.map(|side| side.iter().map(observe).collect());
        Some((name.clone(), Difference::between(&observed)?, observed.map(|side| mean_value(side))))
    };
    let mut ranked: Vec<_> = names.into_iter().filter_map(change).collect();
    let size = |means: &Pair<f64>| (means.candidate - means.baseline).abs();
    ranked.sort_by(|(.., a), (.., b)| size(b).total_cmp(&size(a)));
    let describe = |(name, difference, means): (String, Difference, Pair<f64>)| FunctionChange {
        name,
        baseline_ns: means.baseline,
        candidate_ns: means.candidate,
        change_ns: super::OptionalInterval::of(&difference, |ns| ns),
    };
    ranked.into_iter().take(MAX_FUNCTIONS).map(describe).collect()
}

/// The CPU profiles of a candidate and its baseline, for a differential flamegraph.
pub struct ProfileChange<'r> {
    /// The candidate's name.
    pub name: String,
    pub baseline: Profile<'r>,
    pub candidate: Profile<'r>,
    pub scale: Scale,
}

impl<'r> ProfileChange<'r> {
    /// Returns `None` where a side has no stacks.
    pub fn between(baseline: &Side<'r>, candidate: &Side<'r>) -> Option<ProfileChange<'r>> {
        let (name, filter) = (candidate.name.clone(), Filter::default());
        let profiles = Pair { baseline, candidate }.map(|side| {
            let mut runs = side.undisturbed();
            runs.retain(|run| !run.samples.is_empty());
            let mut extent = Extent::default();
            runs.iter().for_each(|run| extent.add(run, &filter));
            Some((Profile::new(&runs, &filter).ok()?, extent))
        });
        let Pair { baseline: (baseline, before), candidate: (candidate, after) } = profiles.both()?;
        let scale = Scale::new(&baseline, &before, &candidate, &after);
        Some(ProfileChange { name, scale, baseline, candidate })
    }
}

/// A setting's values among each side's hosts. A side's set is empty where the setting is unknown on all of
/// its hosts.
#[derive(Debug, Serialize, JsonSchema)]
pub struct SettingChange {
    pub name: String,
    pub baseline: BTreeSet<String>,
    pub candidate: BTreeSet<String>,
}

pub fn settings(sides: Pair<&Side>) -> Vec<SettingChange> {
    let mut all = BTreeMap::<String, Pair<BTreeSet<String>>>::new();
    for role in Role::BOTH {
        for (name, value) in sides[role].hosts().iter().flat_map(|host| host.facts()) {
            all.entry(name).or_default()[role].insert(value);
        }
    }
    all.into_iter()
        .filter(|(_, values)| values.baseline != values.candidate)
        .map(|(name, Pair { baseline, candidate })| SettingChange { name, baseline, candidate })
        .collect()
}
