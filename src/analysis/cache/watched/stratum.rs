//! Estimates the bytes of one stratum that are first touched in each time step.
//!
//! A *stratum* is a group of cache lines that are about equally likely to be in use. A *watch* sets
//! watchpoints on four of one line's eight words, and a word *fires* when it is first touched. A *step* is
//! one of a fixed series of intervals of CPU time, counted from the start of a watch.
//!
//! The method is survival analysis. A line's state is the number of its words that have fired, and a watch
//! that ends is censored. The Aalen-Johansen estimator gives the share of lines in each state at each time,
//! and the module `words` adds the lines that were touched only in unwatched words.

use super::footprint::step_at;
use super::miss_curve::NEGLIGIBLE_RATE;
use super::words::{self, ByWordsFired, MIN_DETECTION_CHANCE};
use crate::analysis::statistics::{ratio, standard_normal};
use crate::model::{LINE_BYTES, Stratum, WATCHED_WORDS, WatchedLine};

/// Overlooked data is drawn as between this share and all of the stratum's bytes that were not found in use.
/// Less would have made few misses on any host.
const MIN_OVERLOOKED_SHARE: f64 = 1.0 / 16.0;

/// What happened to one watched line, step by step.
struct History {
    /// The number of steps that the watch lasted through.
    steps: usize,
    /// Each step in which words fired, with the number of words that had fired by its end.
    changes: Vec<(usize, usize)>,
}

/// The watched lines of one stratum.
pub struct StratumSample {
    histories: Vec<History>,
    /// For each step, the number of watches that lasted through it.
    pub watches: Vec<usize>,
    /// For each step, the stratum's mean size during the watches that lasted through it. The size changes
    /// during a run, as more lines are sorted into strata.
    pub bytes: Vec<f64>,
    /// The CPU time spent watching lines that were never touched.
    untouched_ns: f64,
}

impl History {
    fn of(line: &WatchedLine, most_steps: usize) -> History {
        let steps = step_at(line.watched_ns as f64).min(most_steps);
        let mut changes: Vec<(usize, usize)> = Vec::new();
        for (step, fired) in line.touches_ns.iter().map(|&ns| step_at(ns as f64)).zip(1..) {
            changes.pop_if(|&mut (last_step, _)| last_step == step);
            changes.extend((step < steps).then_some((step, fired)));
        }
        History { steps, changes }
    }
}

/// For each step, the sum of `amount` over the lines whose watch lasted through it.
pub fn sums_by_step(lines: &[&WatchedLine], steps: usize, amount: impl Fn(&WatchedLine) -> f64) -> Vec<f64> {
    let mut sums = vec![0.0; steps];
    for line in lines {
        let amount = amount(line);
        sums.iter_mut().take(step_at(line.watched_ns as f64)).for_each(|sum| *sum += amount);
    }
    sums
}

impl StratumSample {
    /// `lines` holds the lines of every stratum. At least one of them must last through all the `steps`.
    pub fn of(stratum: Stratum, lines: &[&WatchedLine], steps: usize) -> StratumSample {
        let stratum_lines: Vec<_> = lines.iter().copied().filter(|line| line.stratum == stratum).collect();
        let bytes = sums_by_step(lines, steps, |line| line.strata_bytes[stratum as usize] as f64);
        let untouched = stratum_lines.iter().filter(|line| line.touches_ns.is_empty());
        StratumSample {
            histories: stratum_lines.iter().map(|line| History::of(line, steps)).collect(),
            watches: sums_by_step(&stratum_lines, steps, |_| 1.0)
                .into_iter()
                .map(|count| count as usize)
                .collect(),
            bytes: bytes
                .iter()
                .zip(sums_by_step(lines, steps, |_| 1.0))
                .map(|(sum, count)| sum / count)
                .collect(),
            untouched_ns: untouched.map(|line| line.watched_ns as f64).sum(),
        }
    }

    /// The step of each line's first touch.
    pub fn touches(&self) -> impl Iterator<Item = usize> {
        self.histories.iter().filter_map(|history| history.changes.first().map(|&(step, _)| step))
    }

    /// The share of the stratum in each state at the end of each step.
    fn states(&self, mut line_weight: impl FnMut() -> f64) -> Vec<ByWordsFired> {
        let steps = self.watches.len();
        // For each step, `at_risk_change` is the change in the weight of watched lines in each state, and
        // `transitions` is the weight that moves from one state to another.
        let mut at_risk_change = vec![ByWordsFired::default(); steps + 1];
        let mut transitions = vec![[ByWordsFired::default(); WATCHED_WORDS]; steps];
        for history in &self.histories {
            let (weight, mut state) = (line_weight(), 0);
            at_risk_change[0][state] += weight;
            for &(step, fired) in &history.changes {
                transitions[step][state][fired] += weight;
                at_risk_change[step + 1][state] -= weight;
                at_risk_change[step + 1][fired] += weight;
                state = fired;
            }
            at_risk_change[history.steps][state] -= weight;
        }
        let mut at_risk = ByWordsFired::default();
        let mut shares = ByWordsFired::default();
        shares[0] = 1.0;
        let advance = |step: usize| {
            at_risk.iter_mut().zip(at_risk_change[step]).for_each(|(weight, change)| *weight += change);
            let before = shares;
            for (from, weights) in transitions[step].iter().enumerate() {
                for (to, weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
                    let moved = before[from] * (weight / at_risk[from]).clamp(0.0, 1.0);
                    (shares[from], shares[to]) = (shares[from] - moved, shares[to] + moved);
                }
            }
            shares
        };
        (0..steps).map(advance).collect()
    }

    /// The bytes first touched in each step. `line_weight` gives each line's bootstrap weight.
    pub fn growth(&self, line_weight: impl FnMut() -> f64) -> Vec<f64> {
        let (states, mut touched) = (self.states(line_weight), vec![0.0]);
        for (step, shares) in states.iter().enumerate() {
            let is_unchanged = step > 0 && *shares == states[step - 1];
            touched.push(if is_unchanged { touched[step] } else { words::touched(shares) });
        }
        // When a line's second word fires, the estimate of lines touched only in unwatched words falls.
        // Earlier steps are revised down to match, so that the total never decreases.
        (1..touched.len()).rev().for_each(|end| touched[end - 1] = touched[end - 1].min(touched[end]));
        touched.windows(2).zip(&self.bytes).map(|(ends, bytes)| (ends[1] - ends[0]) * bytes).collect()
    }

    /// Draws the data that could be in use although no watch saw it, which a bootstrap can't show. The rate
    /// of touches comes from Jeffreys's posterior for a Poisson count of 0, which is half the square of a
    /// normal deviate. The rate says nothing of how much data the touches are spread over, so the size is
    /// drawn too.
    pub fn overlooked(&self, found_bytes: f64, random: &mut fastrand::Rng) -> Overlooked {
        let touches = standard_normal(random).powi(2) / 2.0 / MIN_DETECTION_CHANCE;
        let rest_bytes = (self.bytes[0] - found_bytes).max(0.0);
        Overlooked {
            bytes: rest_bytes * MIN_OVERLOOKED_SHARE.powf(random.f64()),
            bytes_per_ns: rest_bytes * touches / self.untouched_ns.max(1.0),
        }
    }
}

/// Data that could be in use although no watch saw it. It is taken to be accessed at random.
#[derive(Clone, Copy)]
pub struct Overlooked {
    pub bytes: f64,
    /// The rate at which the data is touched.
    pub bytes_per_ns: f64,
}

impl Overlooked {
    pub fn bytes_at(self, ns: f64) -> f64 {
        ratio(self.bytes_per_ns * ns, self.bytes)
            .map_or(0.0, |visits_per_line| -self.bytes * (-visits_per_line).exp_m1())
    }

    /// The least cache with which this data's misses are negligible.
    pub fn working_set_bytes(self) -> f64 {
        self.bytes * (1.0 - NEGLIGIBLE_RATE * LINE_BYTES as f64 / self.bytes_per_ns).max(0.0)
    }

    pub fn scaled(self, factor: f64) -> Overlooked {
        Overlooked { bytes: factor * self.bytes, bytes_per_ns: factor * self.bytes_per_ns }
    }
}
