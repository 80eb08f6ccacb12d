//! Pairs the first touch (read or write) of each cache line that had a watchpoint with the stack that made
//! it.

use super::sample::LineSample;
use crate::analysis::blame::leaf;
use crate::model::{EventUse, Frame, Recording, Sample, Tid, WatchedLine};
use std::collections::HashMap;

/// The fewest touches for which misses are attributed to a function. Fewer could be chance.
pub const MIN_TOUCHES: usize = 5;

/// The first touch of a watched line.
pub struct Touch<'r> {
    pub recording: &'r Recording,
    pub sample: &'r Sample,
    pub line: &'r WatchedLine,
    /// The thread's CPU time from setting the watchpoint to the touch.
    pub waited_ns: f64,
    /// The memory that the line stands for in the sample.
    pub bytes: f64,
}

impl<'r> Touch<'r> {
    pub fn function(&self) -> Option<&'r Frame> {
        leaf(self.recording, self.sample)
    }
}

/// The samples that watchpoints took, by their thread and their time.
pub fn watch_samples(recording: &Recording) -> HashMap<(Tid, u64), &Sample> {
    let samples =
        recording.samples.iter().filter(|sample| recording.event_of(sample).usage == EventUse::Experiment);
    samples.map(|sample| ((sample.tid, sample.time_ns), sample)).collect()
}

pub fn touches<'r>(recordings: &[&'r Recording], lines: &LineSample) -> Vec<Touch<'r>> {
    let mut touches = Vec::new();
    for &recording in recordings {
        let samples = watch_samples(recording);
        touches.extend(recording.watched.iter().filter_map(|line| {
            let sample = samples.get(&(line.tid, line.sample_ns?))?;
            let bytes = lines.bytes_of_touch(line)?;
            Some(Touch { recording, sample, line, waited_ns: line.touches_ns[0] as f64, bytes })
        }));
    }
    touches
}

/// A share that was estimated from a sample, with its standard error.
#[derive(Clone, Copy)]
pub struct Share {
    pub value: f64,
    pub error: f64,
}

impl Share {
    /// Half an observation is added to each side, so that a share of 0 or 1 still has an error.
    pub fn of(value: f64, observations: f64) -> Share {
        let shrunk = (value * observations + 0.5) / (observations + 1.0);
        Share { value, error: (shrunk * (1.0 - shrunk) / (observations + 1.0)).sqrt() }
    }

    /// The share plus this many standard errors, kept between 0 and 1.
    pub fn moved_by(self, errors: f64) -> f64 {
        (self.value + errors * self.error).clamp(0.0, 1.0)
    }
}
