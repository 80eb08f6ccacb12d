//! Estimates what one stratum adds to the footprint in each step of time.
//!
//! This is survival analysis. A line's state is the number of its words that have fired, and a watch that ends is
//! censored. The Aalen-Johansen estimator gives the share in each state at each time, and `words` the share touched.

use super::footprint::step_at;
use super::miss_curve::NEGLIGIBLE_RATE;
use super::words::{self, ByWordsFired, LEAST_VISIBLE};
use crate::analysis::statistics::{ratio, standard_normal};
use crate::model::{LINE_BYTES, Stratum, WATCHED_WORDS, WatchedLine};

/// Overlooked data is from this share of its stratum to all of it. Less would have made few misses on any host.
const LEAST_OVERLOOKED_SHARE: f64 = 1.0 / 16.0;

/// One watched line, in steps of `TIMES_NS`.
struct History {
    /// The number of steps that the watch lasted through.
    steps: usize,
    /// Each step in which words fired, with how many had by its end.
    changes: Vec<(usize, usize)>,
}

/// The watched lines of one stratum.
pub struct StratumSample {
    histories: Vec<History>,
    /// For each step, the watches that lasted through it.
    pub watches: Vec<usize>,
    /// For each step, the stratum's mean size while such watches were being made. The survey learns as it goes.
    pub bytes: Vec<f64>,
    /// The time spent on lines that were never touched.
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
    /// `lines` are those of every stratum, and some of them last through all of the steps.
    pub fn of(stratum: Stratum, lines: &[&WatchedLine], steps: usize) -> StratumSample {
        let own: Vec<_> = lines.iter().copied().filter(|line| line.stratum == stratum).collect();
        let bytes = sums_by_step(lines, steps, |line| line.strata_bytes[stratum as usize] as f64);
        let untouched = own.iter().filter(|line| line.touches_ns.is_empty());
        StratumSample {
            histories: own.iter().map(|line| History::of(line, steps)).collect(),
            watches: sums_by_step(&own, steps, |_| 1.0).into_iter().map(|count| count as usize).collect(),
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
    fn states(&self, mut weight_of_a_line: impl FnMut() -> f64) -> Vec<ByWordsFired> {
        let steps = self.watches.len();
        // By step: the weight that joins or leaves each state's watched lines, and that moves between two states.
        let mut joining = vec![ByWordsFired::default(); steps + 1];
        let mut moving = vec![[ByWordsFired::default(); WATCHED_WORDS]; steps];
        for history in &self.histories {
            let (weight, mut state) = (weight_of_a_line(), 0);
            joining[0][state] += weight;
            for &(step, fired) in &history.changes {
                moving[step][state][fired] += weight;
                joining[step + 1][state] -= weight;
                joining[step + 1][fired] += weight;
                state = fired;
            }
            joining[history.steps][state] -= weight;
        }
        let mut watched = ByWordsFired::default();
        let mut shares = ByWordsFired::default();
        shares[0] = 1.0;
        let advance = |step: usize| {
            watched.iter_mut().zip(joining[step]).for_each(|(weight, change)| *weight += change);
            let before = shares;
            for (from, weights) in moving[step].iter().enumerate() {
                for (to, weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
                    let moved = before[from] * (weight / watched[from]).clamp(0.0, 1.0);
                    (shares[from], shares[to]) = (shares[from] - moved, shares[to] + moved);
                }
            }
            shares
        };
        (0..steps).map(advance).collect()
    }

    /// The bytes first touched in each step.
    pub fn growth(&self, weight_of_a_line: impl FnMut() -> f64) -> Vec<f64> {
        let (states, mut touched) = (self.states(weight_of_a_line), vec![0.0]);
        for (step, shares) in states.iter().enumerate() {
            let is_unchanged = step > 0 && *shares == states[step - 1];
            touched.push(if is_unchanged { touched[step] } else { words::touched(shares) });
        }
        // A line's second word shows that fewer lines were hidden than its first suggested, which revises earlier steps.
        (1..touched.len()).rev().for_each(|end| touched[end - 1] = touched[end - 1].min(touched[end]));
        touched.windows(2).zip(&self.bytes).map(|(ends, bytes)| (ends[1] - ends[0]) * bytes).collect()
    }

    /// A resample can't show touches where none was seen. This adds them at a rate drawn from Jeffreys's posterior
    /// for a Poisson count of 0, which is half the square of a normal deviate. That says nothing of how much data
    /// they are spread over, so its size is drawn too.
    pub fn overlooked(&self, found_bytes: f64, random: &mut fastrand::Rng) -> Overlooked {
        let touches = standard_normal(random).powi(2) / 2.0 / LEAST_VISIBLE;
        let rest_bytes = (self.bytes[0] - found_bytes).max(0.0);
        Overlooked {
            bytes: rest_bytes * LEAST_OVERLOOKED_SHARE.powf(random.f64()),
            bytes_per_ns: rest_bytes * touches / self.untouched_ns.max(1.0),
        }
    }
}

/// Data that could be in use, at random, although no watch saw it.
#[derive(Clone, Copy)]
pub struct Overlooked {
    pub bytes: f64,
    /// How fast it is touched.
    pub bytes_per_ns: f64,
}

impl Overlooked {
    pub fn bytes_at(self, ns: f64) -> f64 {
        ratio(self.bytes_per_ns * ns, self.bytes).map_or(0.0, |turns| -self.bytes * (-turns).exp_m1())
    }

    /// The least cache with which its misses are negligible.
    pub fn working_set_bytes(self) -> f64 {
        self.bytes * (1.0 - NEGLIGIBLE_RATE * LINE_BYTES as f64 / self.bytes_per_ns).max(0.0)
    }

    pub fn scaled(self, factor: f64) -> Overlooked {
        Overlooked { bytes: factor * self.bytes, bytes_per_ns: factor * self.bytes_per_ns }
    }
}
