//! Measures how much a target depends on its caches, in two ways that take turns.
//!
//! The watch puts hardware watchpoints on sampled cache lines, which shows how much memory the target uses. A
//! disturbance takes cache from one process, by eviction or through resctrl, which shows what a miss costs.
//! One trial of a disturbance is a round. `docs/sensitivity.md` explains the methods.

mod bins;
mod evict;
mod resctrl;
mod subject;
mod watch;

pub use evict::Evictions;
pub use resctrl::{Allocations, Resctrl, journal};
pub use watch::{Allowance, Watcher, check_watchpoints};

use super::session::Session;
use crate::host::clock::now_ns;
use crate::model::{Batch, Experiment, Method, Steering, Unsupported};
use anyhow::Result;

/// How long the disturbance keeps starting rounds once it has its turn. Rounds need every request probed, and
/// attaching the probes takes time, so several rounds share one attachment.
const DISTURBANCE_TURN_NS: u64 = 400_000_000;

/// A way of taking cache from the target, one round at a time.
pub trait Disturbance {
    /// Runs one round and adds its results to `batch`. If no process has been chosen to disturb, it looks
    /// briefly for one that serves requests instead.
    fn round(&mut self, session: &mut Session, batch: &mut Batch) -> Result<()>;

    /// Whether another round may run, `elapsed_ns` into the recording.
    fn is_due(&self, _elapsed_ns: u64) -> bool {
        true
    }

    /// Gives the target all of its cache until the next round.
    fn rest(&mut self) -> Result<()> {
        Ok(())
    }

    fn describe(&self) -> Experiment;

    /// Undoes every change that the disturbance made to the host.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Divides a run between the watch and the disturbance. Each would spoil the other's measurements.
pub struct Experimenter {
    method: Method,
    watcher: Result<Watcher, Unsupported>,
    disturbance: Option<Box<dyn Disturbance>>,
    /// The time that the disturbance's turns have taken so far.
    disturbed_ns: u64,
    /// The latest feedback from the analysis of the data so far.
    steering: Steering,
}

impl Experimenter {
    /// If `watcher` is an error, because watchpoints are unavailable, the disturbance has the whole run.
    pub fn new(
        method: Method,
        watcher: Result<Watcher, Unsupported>,
        disturbance: Option<Box<dyn Disturbance>>,
    ) -> Experimenter {
        Experimenter { method, watcher, disturbance, disturbed_ns: 0, steering: Steering::default() }
    }

    /// Whether watchpoints are in use. Without them the experiment needs every request probed throughout.
    pub fn watches(&self) -> bool {
        self.watcher.is_ok()
    }

    /// Takes feedback from the analysis, which sets the length of later watches and says when to stop.
    pub fn steer(&mut self, steering: Steering) {
        self.steering = steering;
        if let Some((watcher, reuse_ns)) = self.watcher.as_mut().ok().zip(steering.reuse_ns) {
            watcher.aim_at(reuse_ns);
        }
    }

    /// Whether to disturb the target. The PMU's stall counts also give the cost of a miss, so with them the
    /// disturbance runs only if the user asked for it by name.
    fn needs_rounds(&self) -> bool {
        self.disturbance.is_some() && !(self.method == Method::Watch && self.steering.has_stalls)
    }

    /// Whether both the miss curve and the cost of a miss are known well enough to end the run early.
    pub fn has_enough(&self) -> bool {
        self.watches() && self.steering.is_precise && (self.steering.has_rounds || !self.needs_rounds())
    }

    /// Runs one step of the watch or one turn of the disturbance, and adds the results to `batch`.
    pub fn step(&mut self, session: &mut Session, batch: &mut Batch) -> Result<()> {
        // The disturbance goes first, and then has half of the time at most.
        let has_turn = self.needs_rounds() && 2 * self.disturbed_ns <= session.elapsed_ns();
        match (&mut self.watcher, &mut self.disturbance) {
            (Ok(watcher), Some(disturbance))
                if has_turn && session.probes.proxy.is_some() && disturbance.is_due(session.elapsed_ns()) =>
            {
                watcher.pause(session, batch);
                session.begin_full_probing();
                let start_ns = now_ns();
                while now_ns() - start_ns < DISTURBANCE_TURN_NS
                    && disturbance.is_due(session.elapsed_ns())
                    && !disturbance.describe().latency.reached_limit()
                {
                    disturbance.round(session, batch)?;
                }
                disturbance.rest()?;
                session.end_full_probing();
                self.disturbed_ns += now_ns() - start_ns;
                Ok(())
            }
            // With no requests to time, the round fails with a message that says what is missing.
            (Ok(_), Some(disturbance)) if self.method != Method::Watch && session.probes.proxy.is_none() => {
                disturbance.round(session, batch)
            }
            (Ok(watcher), _) => watcher.step(session, batch),
            (Err(_), Some(disturbance)) => disturbance.round(session, batch),
            (Err(why), None) => Err(why.clone().into()),
        }
    }

    pub fn describe(&self) -> Experiment {
        let disturbed = self.disturbance.as_ref().map(|disturbance| disturbance.describe());
        Experiment {
            method: self.method,
            watching: self.watcher.as_ref().ok().map(Watcher::describe),
            watch_refused: self.watcher.as_ref().err().map(Unsupported::to_string),
            ..disturbed.unwrap_or(Experiment::new(self.method))
        }
    }

    /// Removes the watchpoints until the next step.
    pub fn pause(&mut self, session: &mut Session, batch: &mut Batch) {
        self.watcher.iter_mut().for_each(|watcher| watcher.pause(session, batch));
    }

    /// Removes the watchpoints, and undoes the disturbance's changes to the host.
    pub fn finish(&mut self, session: &mut Session, batch: &mut Batch) -> Result<()> {
        if let Ok(watcher) = &mut self.watcher {
            watcher.finish(session, batch);
        }
        self.disturbance.as_mut().map_or(Ok(()), |disturbance| disturbance.finish())
    }
}
