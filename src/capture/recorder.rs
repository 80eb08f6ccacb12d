//! Runs the main loop of a recording, which waits or runs a cache experiment, closes each window on time, and
//! decides when to end.
//!
//! A window is about a second of measurements. Each is handed to the caller in a `Batch`, the unit that is
//! written to the file.

use super::experiment::Experimenter;
use super::session::{Options, Session};
use crate::host::job_control::DeferredStop;
use crate::model::{Accounting, Batch, Meta, Steering, UNREADABLE_ROUTES, Window};
use crate::profiles::Profiles;
use anyhow::{Result, ensure};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// The outcome of one call of `Recorder::advance`.
pub enum Step {
    /// A moment passed, and the window is still open.
    Waited,
    /// A window closed. The batch includes the recording's metadata if the metadata has changed.
    Closed(Box<Batch>),
    /// The last batch has been handed out.
    Ended,
}

enum State {
    Recording,
    Stopping,
    /// The last window is closed. The result says whether the experiment undid its changes to the host.
    Finished(Result<()>),
}

pub struct Recorder {
    pub session: Session,
    experimenter: Option<Experimenter>,
    /// What the experiment has found since the last window closed.
    findings: Batch,
    meta: Meta,
    duration: Duration,
    /// The flag that a signal handler sets to end the recording.
    interrupted: Arc<AtomicBool>,
    /// Whether any closed window has held a request.
    has_requests: bool,
    state: State,
    /// Holds Ctrl-Z back until the probes are out. It is the last field, so that it is dropped last.
    deferred_stop: Option<DeferredStop>,
}

impl Recorder {
    /// Loads the BPF programs and calibrates the probes' cost, without touching the target processes.
    pub fn prepare(
        options: Options,
        meta: Meta,
        experimenter: Option<Experimenter>,
        interrupted: Arc<AtomicBool>,
        profiles: &Profiles,
    ) -> Result<Recorder> {
        Ok(Recorder {
            duration: options.duration.unwrap_or(Duration::MAX),
            session: Session::prepare(options, &meta.host, profiles)?,
            experimenter,
            findings: Batch::default(),
            meta,
            interrupted,
            has_requests: false,
            state: State::Recording,
            deferred_stop: None,
        })
    }

    /// Returns once the probes are live, with a first batch that holds only the recording's metadata.
    pub fn start(&mut self) -> Result<Batch> {
        self.deferred_stop = Some(DeferredStop::begin());
        self.session.probes.links.start_watchdog(self.interrupted.clone())?;
        self.session.start()?;
        self.session.probes.links.set_away(true);
        self.update_meta();
        Ok(Batch { meta: Some(self.meta.clone()), ..Batch::default() })
    }

    /// The recording's metadata as of the last batch.
    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    /// Passes the analysis's latest estimates to the experiment, if one is running.
    pub fn steer(&mut self, steering: Steering) {
        self.experimenter.iter_mut().for_each(|experimenter| experimenter.steer(steering));
    }

    /// Makes the next call of `advance` close the last window.
    pub fn stop(&mut self) {
        if matches!(self.state, State::Recording) {
            self.state = State::Stopping;
        }
    }

    /// Stops the process as Ctrl-Z does, and returns once it is continued. The probes are taken out first,
    /// since a stopped process could not take them out to keep within its overhead budget.
    pub fn suspend(&mut self) {
        if let Some(experimenter) = &mut self.experimenter {
            experimenter.pause(&mut self.session, &mut self.findings);
        }
        self.session.without_probes(|| self.deferred_stop.iter().for_each(DeferredStop::stop_now));
    }

    /// Does the next piece of work: waits, takes a step of the experiment, or closes a window. If the caller
    /// does not call again within a few seconds, the probes are taken out until it does.
    pub fn advance(&mut self) -> Result<Step> {
        self.session.probes.links.set_away(false);
        self.session.recover_from_stall();
        if self.deferred_stop.as_ref().is_some_and(DeferredStop::is_pending) {
            // An experiment has changes to the host to undo. The process stops once it has ended.
            if self.session.is_experiment() { self.stop() } else { self.suspend() }
        }
        let step = self.step();
        self.session.probes.links.set_away(true);
        step
    }

    fn step(&mut self) -> Result<Step> {
        if let State::Finished(restored) = &mut self.state {
            return std::mem::replace(restored, Ok(())).map(|()| Step::Ended);
        }
        let time_left = self.duration.saturating_sub(Duration::from_nanos(self.session.elapsed_ns()));
        let batch = if time_left.is_zero() || self.should_stop() {
            self.finish()
        } else if self.session.window_left().is_zero() {
            self.session.close_window()
        } else {
            match &mut self.experimenter {
                Some(experimenter) => match experimenter.step(&mut self.session, &mut self.findings) {
                    Err(error) if !self.session.is_experiment() => self.give_up_curve(&error),
                    stepped => stepped?,
                },
                None => self.session.wait(time_left.min(self.session.window_left())),
            }
            return Ok(Step::Waited);
        };
        // A wrong offset for the request path shows from the first requests on. Paths that are unreadable
        // only later were sent that way by clients, so they are no reason to fail.
        let uses_offsets =
            matches!(self.session.probes.accounting(), Accounting::Uprobes | Accounting::Sockets);
        ensure!(
            self.has_requests || !uses_offsets || !batch.windows.iter().any(Window::has_unreadable_routes),
            UNREADABLE_ROUTES
        );
        self.has_requests |= batch.windows.iter().any(|window| window.requests_seen() > 0);
        let before = self.meta.clone();
        self.update_meta();
        let meta = (self.meta != before).then(|| self.meta.clone());
        Ok(Step::Closed(Box::new(Batch { meta, ..batch.with_findings(std::mem::take(&mut self.findings)) })))
    }

    /// Goes on with an ordinary recording whose watchpoints have failed, as when a debugger takes the registers.
    fn give_up_curve(&mut self, why: &anyhow::Error) {
        if let Some(mut experimenter) = self.experimenter.take() {
            // With nothing to undo, this can't fail.
            let _ = experimenter.finish(&mut self.session, &mut self.findings);
            self.session.probes.notes.insert(format!("the miss curve stopped early, because {why:#}"));
        }
    }

    fn should_stop(&self) -> bool {
        let is_done = |experimenter: &Experimenter| {
            experimenter.has_enough() || experimenter.describe().latency.reached_limit()
        };
        matches!(self.state, State::Stopping)
            || self.interrupted.load(SeqCst)
            || self.session.is_over()
            || self.session.is_experiment() && self.experimenter.as_ref().is_some_and(is_done)
    }

    /// Ends the experiment and closes the last window. If the experiment can't undo a change to the host, the
    /// batch is still returned, and the next call of `advance` fails.
    fn finish(&mut self) -> Batch {
        self.state = State::Finished(match &mut self.experimenter {
            Some(experimenter) => experimenter.finish(&mut self.session, &mut self.findings),
            None => Ok(()),
        });
        self.session.finish()
    }

    fn update_meta(&mut self) {
        self.session.describe(&mut self.meta);
        let experiment = self.experimenter.as_ref().map(Experimenter::describe);
        if self.session.is_experiment() {
            self.meta.experiment = experiment;
        } else if let Some(experiment) = experiment {
            self.meta.watching = experiment.watching;
        }
    }
}
