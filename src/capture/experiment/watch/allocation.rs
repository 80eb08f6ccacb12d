//! Decides which stratum the next line comes from, and how long it is watched.

use super::cohort::pick_by_weight;
use crate::model::{Stratum, WatchedLine};

/// Moving the watchpoints interrupts the thread for up to 100 µs. This keeps that a small part of a watch.
const SHORTEST_WATCH_NS: f64 = 5e6;
/// A longer watch would leave too few lines in a run.
const LONGEST_WATCH_NS: f64 = 1e9;
const FIRST_REUSE_NS: f64 = 40e6;
/// The share of the lines that go to strata whatever their record, so that none is written off.
const EXPLORING: f64 = 0.3;
/// This many touches do not make a stratum promising. A huge one would otherwise take every line after its first.
const STRAY_TOUCHES: f64 = 2.0;

/// One length of watch.
struct Length {
    ns: f64,
    /// Of the registers' time.
    share: f64,
}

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

    /// It moves by steps, since the first estimates rest on a handful of touches.
    pub fn aim_at(&mut self, reuse_ns: f64) {
        self.reuse_ns = reuse_ns
            .clamp(self.reuse_ns / 1.5, 3.0 * self.reuse_ns)
            .clamp(SHORTEST_WATCH_NS, LONGEST_WATCH_NS);
    }

    pub fn learn(&mut self, line: &WatchedLine) {
        let outcomes = &mut self.outcomes[line.stratum as usize];
        outcomes.watched += 1.0;
        outcomes.touched += f64::from(!line.touches_ns.is_empty());
    }

    /// None if all are empty.
    ///
    /// Most lines follow Neyman's allocation: in proportion to size, times the standard deviation of a count of
    /// touches. The rest go by the square root of size, which neither starves a small stratum nor neglects a large one.
    pub fn stratum(&self, bytes: [u64; Stratum::COUNT], random: &mut fastrand::Rng) -> Option<Stratum> {
        let deviation =
            |seen: &Outcomes| ((seen.touched - STRAY_TOUCHES).max(0.0) / seen.watched.max(1.0)).sqrt();
        let neyman = self.outcomes.iter().zip(bytes).map(|(seen, bytes)| bytes as f64 * deviation(seen));
        let proven = if random.f64() < EXPLORING { None } else { pick_by_weight(neyman, random) };
        let index =
            proven.or_else(|| pick_by_weight(bytes.iter().map(|&bytes| (bytes as f64).sqrt()), random))?;
        Some(Stratum::ALL[index])
    }

    /// Short watches give the curve at small sizes, middling ones the working set, and long ones what lies beyond it.
    fn lengths(&self) -> Vec<Length> {
        let halves = (2..).map(|halvings| self.reuse_ns / f64::from(1 << halvings));
        let short: Vec<f64> =
            halves.take_while(|&ns| ns > SHORTEST_WATCH_NS).chain([SHORTEST_WATCH_NS]).collect();
        let mut lengths: Vec<_> =
            short.iter().map(|&ns| Length { ns, share: 0.25 / short.len() as f64 }).collect();
        lengths.push(Length { ns: (0.65 * self.reuse_ns).max(SHORTEST_WATCH_NS), share: 0.6 });
        lengths.push(Length { ns: (1.5 * self.reuse_ns).min(LONGEST_WATCH_NS), share: 0.15 });
        lengths
    }

    /// In the thread's CPU time. It is drawn without regard to the line, so the end of a watch says nothing about it.
    pub fn length_ns(&self, random: &mut fastrand::Rng) -> u64 {
        let lengths = self.lengths();
        let index =
            pick_by_weight(lengths.iter().map(|length| length.share / length.ns), random).unwrap_or(0);
        (lengths[index].ns * (0.75 + 0.5 * random.f64())) as u64
    }
}
