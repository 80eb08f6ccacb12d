//! Decides which stratum the next watched cache line comes from, and how long it is watched.
//!
//! A stratum is a group of lines that the survey's timed reads found in cache about equally often. The reuse
//! time is the CPU time in which a thread touches its working set.

use super::cohort::pick_by_weight;
use crate::model::{Stratum, WatchedLine};

/// Moving the watchpoints interrupts the thread for up to 100 µs. This keeps that a small part of a watch.
const SHORTEST_WATCH_NS: f64 = 5e6;
/// A longer watch would leave too few lines in a run.
pub const LONGEST_WATCH_NS: f64 = 1e9;
/// Some watches last at least this long, however small the working set seems. Otherwise data that is reused
/// quickly could hide data that is reused slowly.
const MIN_LONG_WATCH_NS: f64 = 80e6;
/// The reuse time that is assumed until the analysis estimates it. It lies well inside the range of watch
/// lengths, so a few steps reach either end.
const INITIAL_REUSE_NS: f64 = 40e6;
/// The largest factors by which one step lowers and raises the reuse time, chosen by judgement. Falling is
/// slower, because watches that are too short can't see the slow reuse that would correct them.
const MAX_FALL_FACTOR: f64 = 1.5;
const MAX_RISE_FACTOR: f64 = 3.0;
/// The lengths of middling and long watches, as multiples of the reuse time. They are judgements that lie on
/// either side of it, even after a watch's length is varied at random by a quarter.
const MIDDLING_LENGTH_FACTOR: f64 = 0.65;
const LONG_LENGTH_FACTOR: f64 = 1.5;
/// The shares of the registers' time for short, middling and long watches, which add up to 1. They are
/// judgements that give most to the middling watches, since those size the working set.
const SHORT_SHARE: f64 = 0.2;
const MIDDLING_SHARE: f64 = 0.55;
const LONG_SHARE: f64 = 0.25;
/// The share of the lines whose stratum is picked without regard to earlier results, so that no stratum is
/// written off. A larger share would waste more watches on cold memory.
const EXPLORATION_SHARE: f64 = 0.2;
/// The touched lines that are discounted in a stratum that is unlikely to be in use. A huge one would
/// otherwise take every watch after its first touch.
const STRAY_TOUCHES: f64 = 2.0;
/// Lines that never hit in cache, but lie near ones that did, count as likely to be in use unless they
/// outnumber the lines that hit by more than this factor. So many would be mostly cold memory.
const MAX_NEARBY_RATIO: u64 = 4;

/// One length of watch.
struct WatchLength {
    ns: f64,
    /// The share of the registers' time that watches of this length get.
    share: f64,
}

/// How many of one stratum's lines were watched, and how many of those were touched.
#[derive(Clone, Copy, Default)]
struct Outcomes {
    watched: f64,
    touched: f64,
}

impl Outcomes {
    /// Estimates the standard deviation of a line's count of touches, as the root of the rate. A stratum that
    /// is likely to be in use is credited with one touch, so that a few unlucky watches do not write it off.
    fn standard_deviation(self, is_likely_in_use: bool) -> f64 {
        let touched =
            if is_likely_in_use { self.touched + 1.0 } else { (self.touched - STRAY_TOUCHES).max(0.0) };
        (touched / (self.watched + 2.0)).sqrt()
    }
}

/// Whether the survey gives reason to think that much of this stratum is in use.
fn is_likely_in_use(stratum: Stratum, bytes: [u64; Stratum::COUNT]) -> bool {
    let reused = [Stratum::Cached, Stratum::OftenCached, Stratum::OnceCached, Stratum::Stray];
    let reused_bytes: u64 = reused.iter().map(|&stratum| bytes[stratum as usize]).sum();
    reused.contains(&stratum)
        || stratum == Stratum::NearCached && bytes[stratum as usize] <= MAX_NEARBY_RATIO * reused_bytes
}

/// The state that decides how the watches are divided among strata and lengths.
pub struct Allocation {
    reuse_ns: f64,
    outcomes: [Outcomes; Stratum::COUNT],
}

impl Allocation {
    pub fn new() -> Allocation {
        Allocation { reuse_ns: INITIAL_REUSE_NS, outcomes: Default::default() }
    }

    /// Moves towards a new estimate of the reuse time by a limited step, since the first estimates rest on a
    /// handful of touches.
    pub fn aim_at(&mut self, reuse_ns: f64) {
        self.reuse_ns = reuse_ns
            .clamp(self.reuse_ns / MAX_FALL_FACTOR, MAX_RISE_FACTOR * self.reuse_ns)
            .clamp(SHORTEST_WATCH_NS, LONGEST_WATCH_NS);
    }

    pub fn reuse_ns(&self) -> u64 {
        self.reuse_ns as u64
    }

    pub fn note_outcome(&mut self, line: &WatchedLine) {
        let outcomes = &mut self.outcomes[line.stratum as usize];
        outcomes.watched += 1.0;
        outcomes.touched += f64::from(!line.touches_ns.is_empty());
    }

    /// Picks the stratum of the next line, or `None` if all are empty.
    ///
    /// Most lines follow Neyman's allocation: in proportion to size, times the standard deviation of a count
    /// of touches. The rest go by the square root of size, which neither starves a small stratum nor neglects
    /// a large one.
    pub fn pick_stratum(&self, bytes: [u64; Stratum::COUNT], random: &mut fastrand::Rng) -> Option<Stratum> {
        let neyman = Stratum::ALL.into_iter().map(|stratum| {
            bytes[stratum as usize] as f64
                * self.outcomes[stratum as usize].standard_deviation(is_likely_in_use(stratum, bytes))
        });
        let by_neyman = if random.f64() < EXPLORATION_SHARE { None } else { pick_by_weight(neyman, random) };
        let index =
            by_neyman.or_else(|| pick_by_weight(bytes.iter().map(|&bytes| (bytes as f64).sqrt()), random))?;
        Some(Stratum::ALL[index])
    }

    /// The lengths to choose from. Short watches give the miss curve at small sizes, middling ones the
    /// working set, and long ones what lies beyond it.
    fn lengths(&self) -> Vec<WatchLength> {
        let halves = (2..).map(|halvings| self.reuse_ns / f64::from(1 << halvings));
        let short: Vec<f64> =
            halves.take_while(|&ns| ns > SHORTEST_WATCH_NS).chain([SHORTEST_WATCH_NS]).collect();
        let mut lengths: Vec<_> =
            short.iter().map(|&ns| WatchLength { ns, share: SHORT_SHARE / short.len() as f64 }).collect();
        lengths.push(WatchLength {
            ns: (MIDDLING_LENGTH_FACTOR * self.reuse_ns).max(SHORTEST_WATCH_NS),
            share: MIDDLING_SHARE,
        });
        lengths.push(WatchLength {
            ns: (LONG_LENGTH_FACTOR * self.reuse_ns).clamp(MIN_LONG_WATCH_NS, LONGEST_WATCH_NS),
            share: LONG_SHARE,
        });
        lengths
    }

    /// Picks the length of the next watch, in the thread's CPU time. The length is independent of the line,
    /// so a watch that ends untouched is non-informative censoring.
    pub fn pick_length_ns(&self, random: &mut fastrand::Rng) -> u64 {
        let lengths = self.lengths();
        let index =
            pick_by_weight(lengths.iter().map(|length| length.share / length.ns), random).unwrap_or(0);
        (lengths[index].ns * (0.75 + 0.5 * random.f64())) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the lines that go to `Stratum::NearCached`, once twenty of its watches have found
    /// nothing.
    fn share_after_bad_luck(near_bytes: u64) -> f64 {
        let (mut allocation, mut bytes) = (Allocation::new(), [0; Stratum::COUNT]);
        (bytes[Stratum::Cached as usize], bytes[Stratum::NearCached as usize]) = (1 << 20, near_bytes);
        bytes[Stratum::Cold as usize] = 16 << 20;
        allocation.outcomes[Stratum::Cached as usize] = Outcomes { watched: 100.0, touched: 30.0 };
        allocation.outcomes[Stratum::NearCached as usize] = Outcomes { watched: 20.0, touched: 0.0 };
        let mut random = fastrand::Rng::with_seed(1);
        let is_near = |_: &u32| allocation.pick_stratum(bytes, &mut random) == Some(Stratum::NearCached);
        (0..1000).filter(is_near).count() as f64 / 1000.0
    }

    #[test]
    fn bad_luck_writes_off_a_huge_stratum_and_not_a_likely_one() {
        assert!(share_after_bad_luck(3 << 20) > 0.4, "{}", share_after_bad_luck(3 << 20));
        assert!(share_after_bad_luck(200 << 20) < EXPLORATION_SHARE, "{}", share_after_bad_luck(200 << 20));
    }
}
