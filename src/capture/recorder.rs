//! The one loop of a recording: it waits or runs an experiment, closes each window on time, and decides when to end.

use super::experiment::Experimenter;
use super::session::{Options, Session};
use crate::model::{Batch, Meta, Steering, UNREADABLE_ROUTES, Window};
use crate::profiles::Profiles;
use anyhow::{Result, ensure};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// What one call of `Recorder::advance` came to.
pub enum Step {
    /// A moment passed, and the window is still open.
    Waited,
    /// A window closed. The batch has the recording's description if that has changed.
    Closed(Box<Batch>),
    /// The last batch has been handed out.
    Ended,
}

enum State {
    Recording,
    Stopping,
    /// It holds whether the experiment put back all that it had changed.
    Finished(Result<()>),
}

pub struct Recorder {
    pub session: Session,
    experimenter: Option<Experimenter>,
    /// What the experiment has found since the last window closed.
    findings: Batch,
    meta: Meta,
    duration: Duration,
    /// A signal handler sets it.
    interrupted: Arc<AtomicBool>,
    has_requests: bool,
    state: State,
}

impl Recorder {
    /// Loads and calibrates, and touches no target yet.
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
        })
    }

    /// Returns once the probes are live, with a first batch that holds only the recording's description.
    pub fn start(&mut self) -> Result<Batch> {
        self.session.start()?;
        self.describe();
        Ok(Batch { meta: Some(self.meta.clone()), ..Batch::default() })
    }

    /// The description as of the last batch.
    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    pub fn steer(&mut self, steering: Steering) {
        self.experimenter.iter_mut().for_each(|experimenter| experimenter.steer(steering));
    }

    /// Makes the next step close the last window.
    pub fn stop(&mut self) {
        if matches!(self.state, State::Recording) {
            self.state = State::Stopping;
        }
    }

    pub fn advance(&mut self) -> Result<Step> {
        if let State::Finished(put_back) = &mut self.state {
            return std::mem::replace(put_back, Ok(())).map(|()| Step::Ended);
        }
        let time_left = self.duration.saturating_sub(Duration::from_nanos(self.session.elapsed_ns()));
        let batch = if time_left.is_zero() || self.should_stop() {
            self.finish()
        } else if self.session.window_left().is_zero() {
            self.session.close_window()
        } else {
            match &mut self.experimenter {
                Some(experimenter) => experimenter.step(&mut self.session, &mut self.findings)?,
                None => self.session.wait(time_left.min(self.session.window_left())),
            }
            return Ok(Step::Waited);
        };
        // A wrong offset shows from the first requests on. Later, unreadable paths are the clients' doing.
        ensure!(
            self.has_requests || !batch.windows.iter().any(Window::has_unreadable_routes),
            UNREADABLE_ROUTES
        );
        self.has_requests |= batch.windows.iter().any(|window| window.requests_seen() > 0);
        let before = self.meta.clone();
        self.describe();
        let meta = (self.meta != before).then(|| self.meta.clone());
        Ok(Step::Closed(Box::new(Batch { meta, ..batch.with_findings(std::mem::take(&mut self.findings)) })))
    }

    fn should_stop(&self) -> bool {
        let is_done = |experimenter: &Experimenter| {
            experimenter.has_enough() || experimenter.describe().latency.passed_limit()
        };
        matches!(self.state, State::Stopping)
            || self.interrupted.load(SeqCst)
            || self.session.is_over()
            || self.experimenter.as_ref().is_some_and(is_done)
    }

    /// If the experiment can't put something back, the last batch is still handed out, and the next step fails.
    fn finish(&mut self) -> Batch {
        self.state = State::Finished(match &mut self.experimenter {
            Some(experimenter) => experimenter.finish(&mut self.session, &mut self.findings),
            None => Ok(()),
        });
        self.session.finish()
    }

    fn describe(&mut self) {
        self.session.describe(&mut self.meta);
        self.meta.experiment = self.experimenter.as_ref().map(Experimenter::describe);
    }
}
