//! Bounds the cost of a miss by the CPU profile. A thread stalls at the load that missed, so this host's
//! misses can't take more time than the functions that make them.
//!
//! The bound matters where the host already misses most of the time, since an eviction then adds too little
//! to measure. A *touch* is the first access to a cache line that had a watchpoint. It counts as a miss if
//! the line was not in cache when first sampled.

use super::touch::{MIN_TOUCHES, Share, Touch};
use crate::analysis::blame::leaf;
use crate::analysis::statistics::ratio;
use crate::model::{Frame, Recording, Stratum, Tid};
use std::collections::{HashMap, HashSet};

/// The fewest CPU samples that give a bound. With 100, a share's standard error is at most five points.
const MIN_SAMPLES: usize = 100;

/// The functions that miss in this host's cache, taken together. Each has at least `MIN_TOUCHES` misses.
#[derive(Clone, Copy, Debug)]
pub struct MissingCode {
    /// Those functions' share of the watched threads' CPU time, at the high end of its interval.
    pub time_share: f64,
    /// Those functions' share of this host's misses.
    pub miss_share: f64,
}

impl MissingCode {
    /// Returns `None` with too few CPU samples, or no misses.
    pub fn of(recordings: &[&Recording], touches: &[Touch]) -> Option<MissingCode> {
        let missed = || touches.iter().filter(|touch| touch.line.stratum != Stratum::Cached);
        let mut counts = HashMap::<&Frame, usize>::new();
        for function in missed().filter_map(Touch::function) {
            *counts.entry(function).or_default() += 1;
        }
        let is_missing = |function: &Frame| counts.get(function).is_some_and(|&count| count >= MIN_TOUCHES);
        let attributed = missed().filter(|touch| touch.function().is_some_and(is_missing));
        let miss_share =
            ratio(attributed.map(|touch| touch.bytes).sum(), missed().map(|touch| touch.bytes).sum())?;

        let profile: Vec<_> = recordings.iter().flat_map(|recording| cpu_profile(recording)).collect();
        let attributed_ns =
            profile.iter().filter(|(function, _)| is_missing(function)).map(|&(_, ns)| ns).sum();
        let share = ratio(attributed_ns, profile.iter().map(|&(_, ns)| ns).sum())?;
        let time_share = Share::of(share, profile.len() as f64).moved_by(2.0);
        (profile.len() >= MIN_SAMPLES).then_some(MissingCode { time_share, miss_share })
    }

    /// The most that the average miss can cost, if one in any other function costs `elsewhere_ns`.
    pub fn most_ns(self, host_miss_rate: f64, elsewhere_ns: f64) -> f64 {
        ratio(self.time_share, host_miss_rate).unwrap_or(f64::INFINITY)
            + (1.0 - self.miss_share) * elsewhere_ns
    }
}

/// The function and the CPU time of each sample of a watched thread.
fn cpu_profile(recording: &Recording) -> impl Iterator<Item = (&Frame, f64)> {
    let watched: HashSet<Tid> = recording.watched.iter().map(|line| line.tid).collect();
    let samples = recording.cpu_samples().filter(move |sample| watched.contains(&sample.tid));
    samples.filter_map(|sample| Some((leaf(recording, sample)?, sample.period as f64)))
}
