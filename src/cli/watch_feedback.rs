//! Analyses the miss curve while it is being recorded, and feeds the estimates back to the recorder. They
//! steer the watch (hardware watchpoints on sampled cache lines), and end an experiment once the curve is
//! precise.
//!
//! This is in `cli` because the `capture` module may not import `analysis`.

use crate::analysis::WatchProgress;
use crate::capture::Recorder;
use crate::model::units::bytes;
use crate::model::{Batch, Recording};
use crate::profiles::Profiles;

/// The factor by which the time watched must grow before the analysis runs again. A run's number of analyses
/// is then logarithmic in its length, and an estimate lags the data by about a tenth at most.
const REANALYSIS_GROWTH: f64 = 1.1;
/// The same factor in an ordinary recording, where each analysis counts against the budget and none ends the run.
const BUDGETED_REANALYSIS_GROWTH: f64 = 2.0;

pub struct WatchFeedback<'p> {
    profiles: &'p Profiles,
    /// The recording so far, without its samples, stacks and frames.
    so_far: Recording,
    progress: WatchProgress,
    /// The time that had been watched at the last analysis.
    analysed_ns: f64,
}

impl<'p> WatchFeedback<'p> {
    pub fn new(profiles: &'p Profiles) -> WatchFeedback<'p> {
        WatchFeedback {
            profiles,
            so_far: Recording::default(),
            progress: WatchProgress::default(),
            analysed_ns: 0.0,
        }
    }

    /// Adds a batch that has just been written and, if an analysis is due, gives the recorder new estimates.
    pub fn review(&mut self, batch: &Batch, recorder: &mut Recorder) {
        let (instructions, frames, stacks, samples) = Default::default();
        let was_appended =
            self.so_far.append(Batch { instructions, frames, stacks, samples, ..batch.clone() }).is_ok();
        let watched_ns: f64 = self.so_far.watched.iter().map(|line| line.watched_ns as f64).sum();
        let is_experiment = self.so_far.meta.experiment.is_some();
        let growth = if is_experiment { REANALYSIS_GROWTH } else { BUDGETED_REANALYSIS_GROWTH };
        let has_grown = watched_ns > growth * self.analysed_ns;
        // Once the curve is precise, the run waits only for enough rounds of taking cache away to time a
        // miss. Every batch is then analysed, so that the run ends promptly.
        if was_appended && (has_grown || is_experiment && self.progress.steering.is_precise) {
            self.progress = WatchProgress::of(&self.so_far, self.profiles);
            self.analysed_ns = watched_ns;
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
