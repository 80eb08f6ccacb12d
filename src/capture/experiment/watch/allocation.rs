//! Decides which stratum the next line comes from, and how long it is watched.

use super::cohort::pick_by_weight;
use crate::model::{Stratum, WatchedLine};

/// Moving the watchpoints interrupts the thread for some tens of microseconds. This keeps that near 1% of its time.
const SHORTEST_WATCH_NS: f64 = 5e6;
/// A longer watch would leave too few lines in a run.
const LONGEST_WATCH_NS: f64 = 1e9;
const FIRST_REUSE_NS: f64 = 15e6;

/// One length of watch.
struct Length {
    /// Of the time in which the thread touches its working set.
    multiple: f64,
    /// Of the registers' time.
    share: f64,
}

/// Short watches give the curve at small sizes, middling ones the working set, and long ones what lies beyond it.
const LENGTHS: [Length; 4] = [
    Length { multiple: 0.1, share: 0.1 },
    Length { multiple: 0.4, share: 0.2 },
    Length { multiple: 1.2, share: 0.55 },
    Length { multiple: 4.0, share: 0.15 },
];

#[derive(Clone, Copy, Default)]
struct Outcomes {
    watched: f64,
    touched: f64,
}

pub struct Allocation {
    reuse_ns: f64,
    outcomes: [Outcomes; Stratum::COUNT],
}

impl Allocation {
    pub fn new() -> Allocation {
        Allocation { reuse_ns: FIRST_REUSE_NS, outcomes: Default::default() }
    }

    /// It lengthens by steps, so that one stray touch early in a run can't leave the rest with a few long watches.
    pub fn aim_at(&mut self, reuse_ns: f64) {
        self.reuse_ns = reuse_ns.min(2.0 * self.reuse_ns).max(SHORTEST_WATCH_NS);
    }

    pub fn learn(&mut self, line: &WatchedLine) {
        let outcomes = &mut self.outcomes[line.stratum as usize];
        outcomes.watched += 1.0;
        outcomes.touched += f64::from(!line.touches_ns.is_empty());
    }

    /// A stratum and the chance that it had. None if all are empty.
    ///
    /// This is Neyman's allocation: in proportion to size, times the standard deviation of a count of touches. Half a
    /// touch is added to each, so a stratum that has shown none is still tested, ever more rarely.
    pub fn stratum(
        &self,
        bytes: [u64; Stratum::COUNT],
        random: &mut fastrand::Rng,
    ) -> Option<(Stratum, f32)> {
        let deviation = |seen: &Outcomes| ((seen.touched + 0.5) / (seen.watched + 1.0)).sqrt();
        let weights: Vec<f64> =
            self.outcomes.iter().zip(bytes).map(|(seen, bytes)| bytes as f64 * deviation(seen)).collect();
        let index = pick_by_weight(weights.iter().copied(), random)?;
        Some((Stratum::ALL[index], ((weights[index] / weights.iter().sum::<f64>()) as f32).max(1e-6)))
    }

    /// In the thread's CPU time. It is drawn without regard to the line, so the end of a watch says nothing about it.
    pub fn length_ns(&self, random: &mut fastrand::Rng) -> u64 {
        let ns =
            |length: &Length| (length.multiple * self.reuse_ns).clamp(SHORTEST_WATCH_NS, LONGEST_WATCH_NS);
        let index =
            pick_by_weight(LENGTHS.iter().map(|length| length.share / ns(length)), random).unwrap_or(0);
        (ns(&LENGTHS[index]) * (0.75 + 0.5 * random.f64())) as u64
    }
}
