//! How much of a request's cost depends on cache, and what that means for each host generation.

use super::recovery::{Curve, Fault, Recovery};
use super::statistics::{interval, resample};
use crate::model::{Estimate, Method, Recording};
use crate::profiles::{Profiles, Sharing};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

const FEWEST_ROUNDS: usize = 8;
/// How far the true size has been seen to lie below and above one that is inferred from time.
const SIZE_BIAS: (f64, f64) = (1.0 / 1.8, 1.25);
const CURVE_POINTS: i32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Measured,
    Inconclusive,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Finding {
    Sensitive,
    Insensitive,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    Bound,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Point {
    pub cache_bytes: u64,
    pub cost_ratio: Estimate,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct GenerationCost {
    pub name: String,
    pub title: String,
    pub sharing: Sharing,
    pub cache_bytes: u64,
    /// Whether a figure behind `cache_bytes` is unconfirmed.
    pub unconfirmed: bool,
    pub basis: Basis,
    pub cost_ratio: Option<Estimate>,
    pub reason: Option<String>,
}

#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Rounds {
    pub used: usize,
    /// The canary showed that the eviction left data in cache.
    pub not_evicted: usize,
    pub target_ran: usize,
    pub records_lost: usize,
    pub too_few_requests: usize,
    /// The time for which the target was kept off its CPUs, in all.
    pub paused_ns: f64,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Sensitivity {
    pub status: Status,
    /// Why it is inconclusive.
    pub reason: Option<String>,
    pub method: Method,
    pub finding: Option<Finding>,
    pub cold_ratio: Option<Estimate>,
    pub working_set_bytes: Option<Estimate>,
    pub curve: Vec<Point>,
    pub generations: Vec<GenerationCost>,
    pub miss_penalty_ns: Option<f64>,
    pub rounds: Rounds,
    pub caveats: Vec<String>,
}

impl Sensitivity {
    /// Pools the rounds of all the experiments. None if there was no experiment.
    pub fn of(recordings: &[&Recording], profiles: &Profiles) -> Option<Sensitivity> {
        let method = recordings.iter().find_map(|recording| recording.meta.experiment.as_ref())?.method;
        let (good, rounds) = sort_rounds(recordings);
        let mut result = Sensitivity {
            status: Status::Inconclusive,
            reason: doubt(&rounds),
            method,
            finding: None,
            cold_ratio: None,
            working_set_bytes: None,
            curve: Vec::new(),
            generations: Vec::new(),
            miss_penalty_ns: None,
            rounds,
            caveats: Vec::new(),
        };
        if let Some(curve) = Curve::fit(&good.iter().collect::<Vec<_>>()).filter(|_| result.reason.is_none())
        {
            result.measure(&curve, &resample(&good, Curve::fit), profiles);
        }
        Some(result)
    }

    fn measure(&mut self, curve: &Curve, resampled: &[Curve], profiles: &Profiles) {
        let cold = interval(curve.cold_ratio, resampled.iter().map(|curve| curve.cold_ratio));
        let size = interval(curve.working_set_bytes, resampled.iter().map(|curve| curve.working_set_bytes));
        let size = Estimate::new(size.value, size.low * SIZE_BIAS.0, size.high * SIZE_BIAS.1);
        let at = |bytes: f64| {
            let with = |bias: f64| {
                interval(curve.at(bytes / bias), resampled.iter().map(|curve| curve.at(bytes / bias)))
            };
            Estimate::new(curve.at(bytes), with(SIZE_BIAS.0).low, with(SIZE_BIAS.1).high)
        };
        let largest = size.high.max(256.0 * 1024.0);
        let sizes = (1 - CURVE_POINTS..=0).map(|step| (largest * 2f64.powf(f64::from(step) / 3.0)).round());
        self.curve = sizes.map(|bytes| Point { cache_bytes: bytes as u64, cost_ratio: at(bytes) }).collect();
        (self.status, self.cold_ratio, self.working_set_bytes) = (Status::Measured, Some(cold), Some(size));
        self.miss_penalty_ns = Some(curve.penalty_ns);
        self.finding = match cold {
            _ if cold.value >= 1.15 && cold.low > 1.05 => Some(Finding::Sensitive),
            _ if cold.high < 1.25 => Some(Finding::Insensitive),
            _ => None,
        };
        self.caveats.push(
            "Sizes are inferred from time, so data that the CPU prefetches reads far too small.".into(),
        );
        if !curve.levelled && self.finding == Some(Finding::Sensitive) {
            self.caveats.push(
                "Requests were still getting cheaper when each round ended, so the working set is larger."
                    .into(),
            );
        }
        for generation in &profiles.generations {
            for sharing in [Sharing::Private, Sharing::Shared] {
                self.generations.extend(generation.cache_bytes(sharing).map(|cache_bytes| GenerationCost {
                    name: generation.name.clone(),
                    title: generation.title.clone(),
                    sharing,
                    cache_bytes,
                    unconfirmed: generation.cache_unconfirmed(),
                    basis: Basis::Bound,
                    cost_ratio: Some(Estimate::new(curve.at(cache_bytes as f64), 1.0, cold.high)),
                    reason: Some("time alone does not bound the working set from above".into()),
                }));
            }
        }
    }
}

fn sort_rounds(recordings: &[&Recording]) -> (Vec<Recovery>, Rounds) {
    let (mut good, mut faults, mut paused_ns) = (Vec::new(), BTreeMap::new(), 0.0);
    for round in recordings.iter().flat_map(|recording| &recording.rounds) {
        paused_ns += round.burst_ns as f64;
        match Recovery::of(round) {
            Ok(recovery) => good.push(recovery),
            Err(fault) => *faults.entry(fault).or_insert(0) += 1,
        }
    }
    let count = |fault| faults.get(&fault).copied().unwrap_or(0);
    let rounds = Rounds {
        used: good.len(),
        not_evicted: count(Fault::NotEvicted),
        target_ran: count(Fault::TargetRan),
        records_lost: count(Fault::RecordsLost),
        too_few_requests: count(Fault::TooFewRequests),
        paused_ns,
    };
    (good, rounds)
}

/// Why the rounds prove nothing. Where most evictions fail, the rest may have passed by chance.
fn doubt(rounds: &Rounds) -> Option<String> {
    let Rounds { used, not_evicted, target_ran, too_few_requests, .. } = *rounds;
    Some(if not_evicted > used + too_few_requests {
        format!("{not_evicted} evictions left the canary in cache, so they prove nothing on this host")
    } else if used >= FEWEST_ROUNDS {
        return None;
    } else if target_ran > used {
        format!("the target ran in the middle of {target_ran} evictions; it must not have real-time priority")
    } else if too_few_requests > used {
        "too few requests followed each eviction; send the target more traffic".into()
    } else {
        format!("only {used} rounds were usable, and {FEWEST_ROUNDS} are needed; run for longer with -d")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::recovery::tests::simulated_round;
    use crate::model::{Experiment, Round};

    fn analyse(rounds: usize, change: impl Fn(usize, &mut Round)) -> Sensitivity {
        let (mut recording, mut random) = (Recording::default(), fastrand::Rng::with_seed(3));
        recording.meta.experiment = Some(Experiment { method: Method::Evict, sweep_bytes: 1 });
        recording.rounds = (0..rounds).map(|_| simulated_round(1048576.0, 2000.0, &mut random)).collect();
        recording.rounds.iter_mut().enumerate().for_each(|(index, round)| change(index, round));
        Sensitivity::of(&[&recording], &Profiles::load(None).unwrap()).unwrap()
    }

    #[test]
    fn the_curve_falls_to_one_and_the_interval_holds_the_planted_size() {
        let found = analyse(20, |_, _| {});
        let size = found.working_set_bytes.unwrap();
        assert!(found.finding == Some(Finding::Sensitive) && (size.low..size.high).contains(&1048576.0));
        assert!(found.curve.windows(2).all(|pair| pair[0].cost_ratio.value >= pair[1].cost_ratio.value));
        assert_eq!(found.curve.last().unwrap().cost_ratio.value, 1.0);
    }

    #[test]
    fn a_flat_recovery_is_insensitive() {
        let found = analyse(20, |_, round| round.recovery.iter_mut().for_each(|bin| bin.cpu_ns = 100_000));
        assert_eq!((found.finding, found.cold_ratio.unwrap().value), (Some(Finding::Insensitive), 1.0));
    }

    #[test]
    fn failed_evictions_and_short_runs_are_inconclusive() {
        let weak = analyse(40, |index, round| round.canary.evicted = if index < 10 { 105.0 } else { 9.0 });
        for (found, why) in [(weak, "canary"), (analyse(3, |_, _| {}), "longer")] {
            assert_eq!((found.status, found.finding, found.cold_ratio), (Status::Inconclusive, None, None));
            assert!(found.reason.unwrap().contains(why));
        }
    }
}
