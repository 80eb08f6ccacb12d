//! Feeds the analysis of an experiment back into it while it runs, since capture can't call on analysis itself.

use crate::analysis::WatchProgress;
use crate::capture::Recorder;
use crate::model::units::bytes;
use crate::model::{Batch, Recording};
use crate::profiles::Profiles;

/// The analysis runs again once the time watched has grown by this factor, so a long run spends little on it.
const GROWTH: f64 = 1.1;

pub struct Steersman<'p> {
    profiles: &'p Profiles,
    /// What has been written, without its samples.
    so_far: Recording,
    progress: WatchProgress,
    /// The time that had been watched at the last analysis.
    reviewed_ns: f64,
}

impl<'p> Steersman<'p> {
    pub fn new(profiles: &'p Profiles) -> Steersman<'p> {
        Steersman {
            profiles,
            so_far: Recording::default(),
            progress: WatchProgress::default(),
            reviewed_ns: 0.0,
        }
    }

    /// Takes each batch as it is written.
    pub fn review(&mut self, batch: &Batch, recorder: &mut Recorder) {
        let (frames, stacks, samples) = Default::default();
        let is_whole = self.so_far.append(Batch { frames, stacks, samples, ..batch.clone() }).is_ok();
        let watched_ns: f64 = self.so_far.watched.iter().map(|line| line.watched_ns as f64).sum();
        let has_grown = watched_ns > GROWTH * self.reviewed_ns;
        // Once the curve is precise, the run goes on only until it has enough rounds.
        if is_whole && (has_grown || self.progress.steering.is_precise) {
            self.progress = WatchProgress::of(&self.so_far, self.profiles);
            self.reviewed_ns = watched_ns;
            recorder.steer(self.progress.steering);
        }
    }

    /// A line of progress, once there is a first estimate.
    pub fn progress(&self) -> Option<String> {
        let size = self.progress.working_set_bytes?;
        let (lines, [value, low, high]) =
            (self.so_far.watched.len(), [size.value, size.low, size.high].map(bytes));
        Some(format!("{lines} lines watched, working set {value} ({low} to {high})"))
    }
}
