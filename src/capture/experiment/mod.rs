//! Measures cache sensitivity: watches sampled lines, and takes cache from one process to time its misses.
//!
//! `docs/sensitivity.md` explains the methods.

mod bins;
mod evict;
mod resctrl;
mod subject;
mod watch;

pub use evict::Evictions;
pub use resctrl::{Allocations, Resctrl, journal};
pub use watch::{Watcher, check_watchpoints};

use super::session::Session;
use crate::host::clock::now_ns;
use crate::model::{Batch, Experiment, Method, Steering, Unsupported};
use anyhow::Result;

/// Attaching the probes takes time, so rounds come in spells of up to this long.
const SPELL_NS: u64 = 400_000_000;

/// A way of taking cache from the target.
pub trait Disturbance {
    /// Runs one round and adds what it found, or spends a moment looking for a process that serves requests.
    fn round(&mut self, session: &mut Session, found: &mut Batch) -> Result<()>;

    /// Whether another round may run, this long into the recording.
    fn is_due(&self, _elapsed_ns: u64) -> bool {
        true
    }

    /// Gives the target all of its cache until the next round.
    fn rest(&mut self) -> Result<()> {
        Ok(())
    }

    fn describe(&self) -> Experiment;

    /// Puts back whatever it changed.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Shares a run between watching and disturbing, each of which would spoil the other.
pub struct Experimenter {
    method: Method,
    watcher: Result<Watcher, Unsupported>,
    disturbance: Option<Box<dyn Disturbance>>,
    disturbed_ns: u64,
    steering: Steering,
}

impl Experimenter {
    /// Where the watchpoints were refused, the disturbance has the whole run.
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

    pub fn steer(&mut self, steering: Steering) {
        self.steering = steering;
        if let Some((watcher, reuse_ns)) = self.watcher.as_mut().ok().zip(steering.reuse_ns) {
            watcher.aim_at(reuse_ns);
        }
    }

    /// Stall counts make a disturbance needless, unless the user asked for it by name.
    fn needs_rounds(&self) -> bool {
        self.disturbance.is_some() && !(self.method == Method::Watch && self.steering.has_stalls)
    }

    pub fn has_enough(&self) -> bool {
        self.watches() && self.steering.is_precise && (self.steering.has_rounds || !self.needs_rounds())
    }

    /// Does a moment's work, and adds what it found.
    pub fn step(&mut self, session: &mut Session, found: &mut Batch) -> Result<()> {
        // The disturbance goes first, and then has half of the time at most.
        let has_turn = self.needs_rounds() && 2 * self.disturbed_ns <= session.elapsed_ns();
        match (&mut self.watcher, &mut self.disturbance) {
            (Ok(watcher), Some(disturbance))
                if has_turn && session.probes.proxy.is_some() && disturbance.is_due(session.elapsed_ns()) =>
            {
                watcher.pause(session, found);
                session.begin_full_probing();
                let start_ns = now_ns();
                while now_ns() - start_ns < SPELL_NS
                    && disturbance.is_due(session.elapsed_ns())
                    && !disturbance.describe().latency.passed_limit()
                {
                    disturbance.round(session, found)?;
                }
                disturbance.rest()?;
                session.end_full_probing();
                self.disturbed_ns += now_ns() - start_ns;
                Ok(())
            }
            // With no requests to time, the round fails with a message that says what is missing.
            (Ok(_), Some(disturbance)) if self.method != Method::Watch && session.probes.proxy.is_none() => {
                disturbance.round(session, found)
            }
            (Ok(watcher), _) => watcher.step(session, found),
            (Err(_), Some(disturbance)) => disturbance.round(session, found),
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

    /// Takes the watchpoints off, and puts back whatever the disturbance changed.
    pub fn finish(&mut self, session: &mut Session, found: &mut Batch) -> Result<()> {
        if let Ok(watcher) = &mut self.watcher {
            watcher.pause(session, found);
        }
        self.disturbance.as_mut().map_or(Ok(()), |disturbance| disturbance.finish())
    }
}
