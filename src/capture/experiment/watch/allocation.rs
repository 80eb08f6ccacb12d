//! Decides which stratum the next line comes from, and how long it is watched.

use super::cohort::pick_by_weight;
use crate::model::{Stratum, WatchedLine};

/// Moving the watchpoints interrupts the thread for up to 100 µs. This keeps that a small part of a watch.
const SHORTEST_WATCH_NS: f64 = 5e6;
/// A longer watch would leave too few lines in a run.
const LONGEST_WATCH_NS: f64 = 1e9;
/// Some watches last this long however small the working set seems. Otherwise a quick part of it can hide a slow one.
const LEAST_LONG_WATCH_NS: f64 = 80e6;
const FIRST_REUSE_NS: f64 = 40e6;
/// The share of the lines that go to strata whatever their record, so that none is written off.
const EXPLORING: f64 = 0.2;
/// This many touches do not make a doubtful stratum promising. A huge one would otherwise take every line after its first.
const STRAY_TOUCHES: f64 = 2.0;
/// Lines that never hit are doubtful even beside ones that did, if there are over this many times as many of them.
const MOST_NEARBY: u64 = 4;

/// One length of watch.
struct Length {
    ns: f64,
    /// The share of the registers' time that watches of this length get.
    share: f64,
}

#[derive(Clone, Copy, Default)]
struct Outcomes {
    watched: f64,
    touched: f64,
}

impl Outcomes {
    /// The standard deviation of a count of touches. A stratum that is likely to be in use starts with a touch to its credit, so that a
    /// few unlucky watches do not write it off.
    fn deviation(self, is_likely: bool) -> f64 {
        let touched = if is_likely { self.touched + 1.0 } else { (self.touched - STRAY_TOUCHES).max(0.0) };
        (touched / (self.watched + 2.0)).sqrt()
    }
}

/// Whether the survey gives reason to think that much of this stratum is in use.
fn is_likely(stratum: Stratum, bytes: [u64; Stratum::COUNT]) -> bool {
    let reused = [Stratum::Cached, Stratum::OftenCached, Stratum::OnceCached, Stratum::Stray];
    let reused_bytes: u64 = reused.iter().map(|&stratum| bytes[stratum as usize]).sum();
    reused.contains(&stratum)
        || stratum == Stratum::NearCached && bytes[stratum as usize] <= MOST_NEARBY * reused_bytes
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

    /// Picks the stratum of the next line, or `None` if all are empty.
    ///
    /// Most lines follow Neyman's allocation: in proportion to size, times the standard deviation of a count of
    /// touches. The rest go by the square root of size, which neither starves a small stratum nor neglects a large one.
    pub fn stratum(&self, bytes: [u64; Stratum::COUNT], random: &mut fastrand::Rng) -> Option<Stratum> {
        let neyman = Stratum::ALL.into_iter().map(|stratum| {
            bytes[stratum as usize] as f64
                * self.outcomes[stratum as usize].deviation(is_likely(stratum, bytes))
        });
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
            short.iter().map(|&ns| Length { ns, share: 0.2 / short.len() as f64 }).collect();
        lengths.push(Length { ns: (0.65 * self.reuse_ns).max(SHORTEST_WATCH_NS), share: 0.55 });
        lengths.push(Length {
            ns: (1.5 * self.reuse_ns).clamp(LEAST_LONG_WATCH_NS, LONGEST_WATCH_NS),
            share: 0.25,
        });
        lengths
    }

    /// The length of the next watch, in the thread's CPU time. It is drawn without regard to the line, so the end of
    /// a watch says nothing about that.
    pub fn length_ns(&self, random: &mut fastrand::Rng) -> u64 {
        let lengths = self.lengths();
        let index =
            pick_by_weight(lengths.iter().map(|length| length.share / length.ns), random).unwrap_or(0);
        (lengths[index].ns * (0.75 + 0.5 * random.f64())) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the lines that go to `Stratum::NearCached`, once twenty of its watches have found nothing.
    fn share_after_bad_luck(near_bytes: u64) -> f64 {
        let (mut allocation, mut bytes) = (Allocation::new(), [0; Stratum::COUNT]);
        (bytes[Stratum::Cached as usize], bytes[Stratum::NearCached as usize]) = (1 << 20, near_bytes);
        bytes[Stratum::Cold as usize] = 16 << 20;
        allocation.outcomes[Stratum::Cached as usize] = Outcomes { watched: 100.0, touched: 30.0 };
        allocation.outcomes[Stratum::NearCached as usize] = Outcomes { watched: 20.0, touched: 0.0 };
        let mut random = fastrand::Rng::with_seed(1);
        let is_near = |_: &u32| allocation.stratum(bytes, &mut random) == Some(Stratum::NearCached);
        (0..1000).filter(is_near).count() as f64 / 1000.0
    }

    #[test]
    fn bad_luck_writes_off_a_huge_stratum_and_not_a_likely_one() {
        assert!(share_after_bad_luck(3 << 20) > 0.4, "{}", share_after_bad_luck(3 << 20));
        assert!(share_after_bad_luck(200 << 20) < EXPLORING, "{}", share_after_bad_luck(200 << 20));
    }
}
