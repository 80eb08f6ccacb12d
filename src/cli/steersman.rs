//! Feeds the analysis of an experiment back into it while it runs, since capture can't call on analysis itself.

use crate::analysis::WatchProgress;
use crate::capture::Experimenter;
use crate::model::units::bytes;
use crate::model::{Batch, Recording};
use crate::profiles::Profiles;

/// The analysis runs again once the lines have grown by this share, so its cost does not grow with the run's length.
const GROWTH: f64 = 1.08;

pub struct Steersman<'p> {
    pub experimenter: Experimenter,
    profiles: &'p Profiles,
    /// What has been written, without its samples.
    so_far: Recording,
    progress: WatchProgress,
}

impl<'p> Steersman<'p> {
    pub fn new(experimenter: Experimenter, profiles: &'p Profiles) -> Steersman<'p> {
        Steersman { experimenter, profiles, so_far: Recording::default(), progress: WatchProgress::default() }
    }

    /// Takes each batch as it is written.
    pub fn review(&mut self, batch: &Batch) {
        if !self.experimenter.watches() {
            return;
        }
        let (frames, stacks, samples) = Default::default();
        let is_whole = self.so_far.append(Batch { frames, stacks, samples, ..batch.clone() }).is_ok();
        let has_grown = self.so_far.watched.len() as f64 > GROWTH * self.progress.lines as f64;
        // Once the curve is precise, the run goes on only until it has enough rounds.
        if is_whole && !batch.last && (has_grown || self.progress.steering.is_precise) {
            self.progress = WatchProgress::of(&self.so_far, self.profiles);
            self.experimenter.steer(self.progress.steering);
        }
    }

    /// None until there is a first estimate.
    pub fn progress(&self) -> Option<String> {
        let size = self.progress.working_set_bytes?;
        let (lines, [value, low, high]) =
            (self.so_far.watched.len(), [size.value, size.low, size.high].map(bytes));
        Some(format!("{lines} lines watched, working set {value} ({low} to {high})"))
    }
}
