//! Estimates a footprint from watched lines, one stratum at a time.
//!
//! This is survival analysis. A line's state is the number of its words that have fired, and a watch that ends is
//! censored. The Aalen-Johansen estimator gives the bytes in each state at each time, and `words` the bytes touched.

use super::footprint::{Footprint, TIMES_NS, step_at, step_length_ns};
use super::words::{self, ByWordsFired};
use crate::analysis::statistics::{isotonic_decreasing, standard_normal};
use crate::model::{Stratum, WATCHED_WORDS, WatchedLine};

/// The footprint ends at the last time that this many watches reached.
const FEWEST_WATCHES: usize = 10;
/// The chance that a line with only one word in use has a watchpoint on it.
const LEAST_VISIBLE: f64 = 0.5;

/// One watched line, in steps of `TIMES_NS`.
struct History {
    weight: f64,
    /// Those that were watched from start to end.
    steps: usize,
    /// Each step in which words fired, with how many had by its end.
    changes: Vec<(usize, usize)>,
}

/// The watched lines of one stratum.
struct StratumSample {
    bytes: f64,
    histories: Vec<History>,
    /// For each step, how long the stratum was watched in it in all.
    exposure_ns: Vec<f64>,
    /// The time spent on lines that were never touched.
    untouched_ns: f64,
}

pub struct LineSample {
    strata: [StratumSample; Stratum::COUNT],
    steps: usize,
    /// For each step, the number of watches that lasted through it.
    watches: Vec<usize>,
}

/// One estimate from a resample of the lines.
pub struct Resampled {
    /// Of the lines that the survey found in this host's cache, and of the others.
    pub cached: Footprint,
    pub uncached: Footprint,
    /// What could be in use besides, in strata that were watched too little to show it.
    pub overlooked: Footprint,
}

impl History {
    fn of(line: &WatchedLine, most_steps: usize) -> History {
        let steps = step_at(line.watched_ns as f64).min(most_steps);
        let mut changes: Vec<(usize, usize)> = Vec::new();
        for (step, fired) in line.touches_ns.iter().map(|&ns| step_at(ns as f64)).zip(1..) {
            changes.pop_if(|last| last.0 == step);
            changes.extend((step < steps).then_some((step, fired)));
        }
        History { weight: line.weight_bytes(), steps, changes }
    }
}

fn watches_by_step<'l>(lines: impl Iterator<Item = &'l WatchedLine>) -> Vec<usize> {
    let mut watches = vec![0; TIMES_NS.len()];
    lines
        .for_each(|line| watches[..step_at(line.watched_ns as f64)].iter_mut().for_each(|count| *count += 1));
    watches
}

impl StratumSample {
    fn of(stratum: Stratum, lines: &[&WatchedLine], steps: usize) -> StratumSample {
        let own = || lines.iter().copied().filter(|line| line.stratum == stratum);
        let watches = watches_by_step(own());
        StratumSample {
            bytes: lines.iter().map(|line| line.strata_bytes[stratum as usize] as f64).sum::<f64>()
                / lines.len() as f64,
            histories: own().map(|line| History::of(line, steps)).collect(),
            exposure_ns: (0..steps).map(|step| watches[step] as f64 * step_length_ns(step)).collect(),
            untouched_ns: own()
                .filter(|line| line.touches_ns.is_empty())
                .map(|line| line.watched_ns as f64)
                .sum(),
        }
    }

    /// The bytes in each state at the end of each step. `boost` multiplies each line's weight.
    fn states(&self, mut boost: impl FnMut() -> f64) -> Vec<ByWordsFired> {
        let steps = self.exposure_ns.len();
        // By step: the weight that joins or leaves each state's watched lines, and that moves between two states.
        let mut joining = vec![ByWordsFired::default(); steps + 1];
        let mut moving = vec![[ByWordsFired::default(); WATCHED_WORDS]; steps];
        for history in &self.histories {
            let (weight, mut state) = (history.weight * boost(), 0);
            joining[0][state] += weight;
            for &(step, fired) in &history.changes {
                moving[step][state][fired] += weight;
                joining[step + 1][state] -= weight;
                joining[step + 1][fired] += weight;
                state = fired;
            }
            joining[history.steps][state] -= weight;
        }
        let (mut watched, mut bytes) = (ByWordsFired::default(), ByWordsFired::default());
        bytes[0] = self.bytes;
        let advance = |step: usize| {
            watched.iter_mut().zip(joining[step]).for_each(|(weight, change)| *weight += change);
            let before = bytes;
            for (from, weights) in moving[step].iter().enumerate() {
                for (to, weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
                    let moved = before[from] * (weight / watched[from]).clamp(0.0, 1.0);
                    (bytes[from], bytes[to]) = (bytes[from] - moved, bytes[to] + moved);
                }
            }
            bytes
        };
        (0..steps).map(advance).collect()
    }

    /// The footprint of any steady program is concave, so its slopes are fitted by isotonic regression. Steps that few
    /// watches reached then borrow from those before them.
    fn footprint(&self, boost: impl FnMut() -> f64) -> Footprint {
        let (mut before, mut before_bytes) = (ByWordsFired::default(), 0.0);
        let slope = |(step, states): (usize, ByWordsFired)| {
            let bytes = if states == before { before_bytes } else { words::touched(&states) };
            let slope = (bytes - before_bytes) / step_length_ns(step);
            (before, before_bytes) = (states, bytes);
            (slope, self.exposure_ns[step])
        };
        let observed =
            self.states(boost).into_iter().enumerate().map(slope).take_while(|slope| slope.1 > 0.0);
        let mut slopes = isotonic_decreasing(observed);
        slopes.resize(self.exposure_ns.len(), slopes.last().copied().unwrap_or(0.0));
        // A stratum can't hold more than itself, but clipping every resample there would bias a full one low.
        let (mut bytes, most_bytes) = (0.0, self.bytes / LEAST_VISIBLE);
        let grow = |(step, slope): (usize, f64)| {
            bytes = (bytes + slope.max(0.0) * step_length_ns(step)).min(most_bytes);
            bytes
        };
        Footprint(slopes.into_iter().enumerate().map(grow).collect())
    }

    /// A resample can't show touches where none was seen. This adds them at a rate drawn from Jeffreys's posterior
    /// for a Poisson count of 0, which is half the square of a normal deviate.
    fn overlooked(&self, found: &Footprint, random: &mut fastrand::Rng) -> Footprint {
        let touches = standard_normal(random).powi(2) / 2.0 / LEAST_VISIBLE;
        let rest_bytes = (self.bytes - found.end_bytes()).max(0.0);
        Footprint::from_fn(found.0.len(), |ns| {
            -rest_bytes * (-touches * ns / self.untouched_ns.max(1.0)).exp_m1()
        })
    }
}

impl LineSample {
    /// None if too few lines were watched for any footprint.
    pub fn of(lines: &[&WatchedLine]) -> Option<LineSample> {
        let watches = watches_by_step(lines.iter().copied());
        let steps =
            Some(watches.partition_point(|&count| count >= FEWEST_WATCHES)).filter(|&steps| steps > 0)?;
        let strata = Stratum::ALL.map(|stratum| StratumSample::of(stratum, lines, steps));
        Some(LineSample { strata, steps, watches })
    }

    pub fn resident_bytes(&self) -> f64 {
        self.strata.iter().map(|stratum| stratum.bytes).sum()
    }

    /// The bytes that a line's first touch adds to the footprint, if that came before the footprint's end.
    pub fn bytes_of_touch(&self, line: &WatchedLine) -> Option<f64> {
        let step = Some(step_at(*line.touches_ns.first()? as f64)).filter(|&step| step < self.steps)?;
        Some(line.weight_bytes() / self.watches[step] as f64)
    }

    /// By the Bayesian bootstrap, which gives each line a random weight with a mean of 1.
    pub fn resample(&self, random: &mut fastrand::Rng) -> Resampled {
        let empty = Footprint(vec![0.0; self.steps]);
        let mut all = Resampled { cached: empty.clone(), uncached: empty.clone(), overlooked: empty };
        for (stratum, sample) in Stratum::ALL.into_iter().zip(&self.strata) {
            let found = sample.footprint(|| -(1.0 - random.f64()).ln());
            all.overlooked = all.overlooked.plus(&sample.overlooked(&found, random));
            let part = if stratum == Stratum::Cached { &mut all.cached } else { &mut all.uncached };
            *part = part.plus(&found);
        }
        all
    }
}
