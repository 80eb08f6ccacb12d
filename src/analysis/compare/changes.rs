//! What else differs between the sides: functions, and the hosts' settings.

use super::Side;
use super::design::{Difference, Observation};
use super::mix::own_mix;
use super::recorded::{Run, Runs};
use crate::analysis::leaf::leaf;
use crate::analysis::statistics::ratio;
use crate::analysis::{Filter, Profile, Scale};
use crate::cost;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet, HashMap};

const MOST_FUNCTIONS: usize = 10;

/// A function's own sampled CPU time on each side, in nanoseconds for a request of the common mix.
#[derive(Debug, Serialize, JsonSchema)]
pub struct FunctionChange {
    pub name: String,
    pub baseline_ns: f64,
    pub candidate_ns: f64,
    pub change_ns: super::Uncertain,
}

fn own_time(run: &Run, runs: &Runs) -> Option<BTreeMap<String, f64>> {
    let (recording, own_mix) = (run.recording, own_mix(&run.whole));
    let mut stacks = HashMap::new();
    for sample in recording.cpu_samples() {
        let reweighed = recording
            .route_of(sample)
            .and_then(|route| ratio(*runs.mix.get(route).unwrap_or(&0.0), *own_mix.get(route)?));
        stacks.entry(sample.stack).or_insert((sample, 0.0)).1 +=
            sample.period as f64 * reweighed.unwrap_or(1.0);
    }
    let (mut times, requests) =
        (BTreeMap::new(), cost::served(recording).filter(|&requests| requests > 0.0 && !stacks.is_empty())?);
    for (frame, ns) in stacks.into_values().filter_map(|(sample, ns)| Some((leaf(recording, sample)?, ns))) {
        // Offsets differ from build to build, so code with no name goes by its module.
        *times.entry(frame.name.clone().unwrap_or_else(|| format!("[{}]", frame.module))).or_default() +=
            ns / requests;
    }
    Some(times)
}

/// The functions whose time changed the most, largest change first.
pub fn functions(runs: &Runs) -> Vec<FunctionChange> {
    let sides = runs.sides.each_ref().map(|side| {
        side.iter().filter_map(|run| Some((&run.origin, own_time(run, runs)?))).collect::<Vec<_>>()
    });
    let names: BTreeSet<&String> = sides.iter().flatten().flat_map(|run| run.1.keys()).collect();
    let time = |times: &BTreeMap<String, f64>, name: &str| times.get(name).copied().unwrap_or(0.0);
    let mean = |side: usize, name: &str| {
        sides[side].iter().map(|run| time(&run.1, name)).sum::<f64>() / sides[side].len() as f64
    };
    let mut ranked: Vec<_> = names.into_iter().map(|name| (name, mean(0, name), mean(1, name))).collect();
    ranked.sort_by(|a, b| (b.2 - b.1).abs().total_cmp(&(a.2 - a.1).abs()));
    let change = |(name, baseline_ns, candidate_ns): (&String, f64, f64)| {
        let [base, new] = sides.each_ref().map(|side| {
            side.iter()
                .map(|(origin, times)| Observation {
                    origin: (*origin).clone(),
                    value: time(times, name),
                    error: None,
                })
                .collect::<Vec<_>>()
        });
        let change_ns = super::Uncertain::of(&Difference::between(&base, &new)?, |ns| ns);
        Some(FunctionChange { name: name.clone(), baseline_ns, candidate_ns, change_ns })
    };
    ranked.into_iter().take(MOST_FUNCTIONS).filter_map(change).collect()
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
        let [old, new] = [baseline, candidate].map(|side| {
            side.undisturbed().into_iter().filter(|run| !run.samples.is_empty()).collect::<Vec<_>>()
        });
        let (name, filter) = (candidate.name.clone(), Filter::default());
        let (baseline, candidate) = (Profile::new(&old, &filter).ok()?, Profile::new(&new, &filter).ok()?);
        let scale = Scale::new((&old, &baseline), (&new, &candidate), &filter);
        Some(ProfileChange { name, baseline, candidate, scale })
    }
}

/// A setting's values among each side's hosts. A side's set is empty where the setting is unknown on all of its hosts.
#[derive(Debug, Serialize, JsonSchema)]
pub struct SettingChange {
    pub name: String,
    pub baseline: BTreeSet<String>,
    pub candidate: BTreeSet<String>,
}

pub fn settings(sides: [&Side; 2]) -> Vec<SettingChange> {
    let mut all = BTreeMap::<String, [BTreeSet<String>; 2]>::new();
    for (at, side) in sides.iter().enumerate() {
        for (name, value) in side.hosts().iter().flat_map(|host| host.facts()) {
            all.entry(name).or_default()[at].insert(value);
        }
    }
    all.into_iter()
        .filter(|(_, [base, new])| base != new)
        .map(|(name, [baseline, candidate])| SettingChange { name, baseline, candidate })
        .collect()
}
