//! Finds the functions that explain a change in CPU time between the two sides, the baseline and the
//! candidate. Each function is counted with all that it calls.
//!
//! Counted so, every caller of a dearer function is dearer too. A function is therefore left out if one
//! callee explains nearly all of its change, unless it is where new code begins.

use super::OptionalInterval;
use super::changes::weighted_samples;
use super::design::{Difference, Observation, mean_value};
use super::pair::Pair;
use super::recorded::{Run, Runs};
use crate::analysis::blame::{Blame, Hotspot, MIN_SAMPLES, Tally};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The most functions that are listed, and the most callees of each. The limits only keep the table readable.
const MAX_CAUSES: usize = 8;
const MAX_CALLEES: usize = 2;
/// A change must be this many times its sampling error. It is more than the usual two, because hundreds of
/// functions are tried.
const MIN_STANDARD_ERRORS: f64 = 3.0;
/// A callee explains a function's change if it has this share of the change. The value is a judgement.
const EXPLAINING_SHARE: f64 = 0.75;
/// A callee is listed if it has this share of the function's change. The value is a judgement.
const NOTABLE_SHARE: f64 = 0.15;

/// A function whose time changed. Times are in nanoseconds for a request, and include the function's callees.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Cause {
    pub name: String,
    /// Whether the baseline has no sample in the function.
    pub is_new: bool,
    pub baseline_ns: f64,
    pub candidate_ns: f64,
    pub change_ns: OptionalInterval,
    /// The callees that have the most of the change.
    pub callees: Vec<CalleeChange>,
    /// Where the candidate's time goes in the function itself.
    #[serde(skip)]
    pub hotspot: Hotspot,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct CalleeChange {
    pub name: String,
    pub change_ns: f64,
}

/// What a function calls.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Callee {
    /// A function of the program's own, by the name that it has in every build.
    Own(String),
    /// A description of work that a library or the kernel did.
    Foreign(String),
}

/// One function's time for a request in one run.
#[derive(Default)]
struct Time {
    ns: f64,
    /// The sampling variance of `ns`, with the samples taken as Poisson counts.
    variance: f64,
    samples: u64,
    by_callee: BTreeMap<Callee, f64>,
}

/// All that is known of one function.
#[derive(Default)]
struct Function {
    /// The name to show, which is the candidate's if it has the function.
    label: String,
    /// The function's time in each side's runs, by the run's index.
    times: Pair<BTreeMap<usize, Time>>,
    callers: BTreeSet<String>,
    charged_in_candidate: Tally,
}

impl Function {
    fn is_new(&self) -> bool {
        self.times.baseline.is_empty()
    }

    /// The change in each callee's time, largest in the direction of `sign` first.
    fn callee_changes(&self, run_counts: Pair<f64>, sign: f64) -> Vec<(&Callee, f64)> {
        let mut changes = BTreeMap::<_, f64>::new();
        let sides =
            [(&self.times.baseline, -run_counts.baseline), (&self.times.candidate, run_counts.candidate)];
        for (times, signed_runs) in sides {
            for (callee, ns) in times.values().flat_map(|time| &time.by_callee) {
                *changes.entry(callee).or_default() += ns / signed_runs;
            }
        }
        let mut changes = Vec::from_iter(changes);
        changes.sort_by(|a, b| (sign * b.1).total_cmp(&(sign * a.1)));
        changes
    }

    /// Whether a change of this size is more than sampling could give by chance.
    fn is_clear(&self, change_ns: f64, run_counts: Pair<f64>) -> bool {
        let variances = self.times.map(|times| times.values().map(|time| time.variance).sum::<f64>());
        let variance = variances.baseline / run_counts.baseline.powi(2)
            + variances.candidate / run_counts.candidate.powi(2);
        let samples =
            self.times.iter().flat_map(BTreeMap::values).map(|time| time.samples as f64).sum::<f64>();
        samples >= MIN_SAMPLES as f64 && change_ns.abs() > MIN_STANDARD_ERRORS * variance.sqrt()
    }
}

/// Every function by the name that it has in every build, and the runs that have samples.
fn gather<'r>(runs: &'r Runs<'r>) -> (BTreeMap<String, Function>, Pair<Vec<&'r Run<'r>>>) {
    let mut functions = BTreeMap::<String, Function>::new();
    let mut sampled_runs = Pair::<Vec<_>>::default();
    for role in super::Role::BOTH {
        for run in &runs.sides[role] {
            let Some(samples) = weighted_samples(run, runs) else { continue };
            for (sample, ns) in samples {
                let Some((blame, callers)) = Blame::with_callers(run.recording, &sample) else { continue };
                let chain: Vec<_> = callers.chain([blame.function]).collect();
                let keys: Vec<_> = chain.iter().map(|frame| frame.label_across_builds()).collect();
                // A recursive function counts once, at its innermost call.
                for (depth, key) in
                    keys.iter().enumerate().filter(|(depth, key)| !keys[depth + 1..].contains(key))
                {
                    let function = functions.entry(key.clone()).or_default();
                    function.label = chain[depth].name.clone().unwrap_or(key.clone());
                    function.callers.extend(keys[..depth].last().cloned());
                    let own_callee = keys.get(depth + 1).cloned().map(Callee::Own);
                    if own_callee.is_none() && role == super::Role::Candidate {
                        function.charged_in_candidate.add(&blame, ns, sample.count());
                    }
                    let time = function.times[role].entry(sampled_runs[role].len()).or_default();
                    time.ns += ns;
                    time.variance += ns * ns / sample.count() as f64;
                    time.samples = time.samples.saturating_add(sample.count());
                    if let Some(callee) = own_callee.or(blame.callee.clone().map(Callee::Foreign)) {
                        *time.by_callee.entry(callee).or_default() += ns;
                    }
                }
            }
            sampled_runs[role].push(run);
        }
    }
    (functions, sampled_runs)
}

/// The functions whose time clearly changed. Those that got dearer come first.
pub fn causes(runs: &Runs) -> Vec<Cause> {
    let (functions, sampled_runs) = gather(runs);
    let run_counts = sampled_runs.map(|side| side.len() as f64);
    let cause = |function: &Function| {
        let observed = Pair::from_fn(|role| {
            let observe = |(index, run): (usize, &&Run)| {
                let (value, variance) =
                    function.times[role].get(&index).map_or((0.0, 0.0), |time| (time.ns, time.variance));
                Observation { origin: run.origin.clone(), value, error: Some(variance.sqrt()) }
            };
            sampled_runs[role].iter().enumerate().map(observe).collect::<Vec<_>>()
        });
        let difference =
            Difference::between(&observed).filter(|found| function.is_clear(found.mean, run_counts))?;
        let callees = function.callee_changes(run_counts, difference.mean.signum());
        let is_explained =
            matches!(callees.first(), Some((Callee::Own(_), ns)) if ns / difference.mean >= EXPLAINING_SHARE);
        let begins_new_code =
            function.is_new() && function.callers.iter().all(|caller| !functions[caller].is_new());
        let describe = |&(callee, change_ns): &(&Callee, f64)| {
            let name = match callee {
                Callee::Own(key) => &functions[key].label,
                Callee::Foreign(words) => words,
            };
            (change_ns / difference.mean >= NOTABLE_SHARE)
                .then(|| CalleeChange { name: name.clone(), change_ns })
        };
        (begins_new_code || !is_explained).then(|| Cause {
            name: function.label.clone(),
            is_new: function.is_new(),
            baseline_ns: mean_value(&observed.baseline),
            candidate_ns: mean_value(&observed.candidate),
            change_ns: OptionalInterval::of(&difference, |ns| ns),
            callees: callees.iter().take(MAX_CALLEES).filter_map(describe).collect(),
            hotspot: function.charged_in_candidate.hotspot(),
        })
    };
    let mut causes: Vec<_> = functions.values().filter_map(cause).collect();
    // A change counts for more where it is most of the function's time, since it is then nearer its source.
    let weight = |cause: &Cause| cause.change_ns.value.powi(2) / cause.baseline_ns.max(cause.candidate_ns);
    causes.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    causes.truncate(MAX_CAUSES);
    causes.sort_by_key(|cause| cause.change_ns.value < 0.0);
    causes
}
