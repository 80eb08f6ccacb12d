//! Tries to follow a target that is no known proxy as a generic HTTP server, at its socket calls.
//! This trial is given up if the traffic is not HTTP.

use super::Session;
use crate::capture::programs::types::tally;
use crate::proxies::Traffic;
use crate::target::{Selection, listens_on_tcp};

/// The target is given up after this many socket calls and sleeps with no request. That is over a thousand TLS
/// handshakes, and a few hundredths of a second of CPU time.
const CALLS_WITHOUT_REQUEST: u64 = 20_000;
/// A cache experiment waits for requests, so there the target is given up after this long too.
const EXPERIMENT_WAIT_NS: u64 = 3_000_000_000;

impl Session {
    /// Whether the target is being tried, and has shown no HTTP request yet.
    pub fn is_on_trial(&self) -> bool {
        self.probes.is_trying_any_server() && !self.programs.has_seen(Traffic::Plain)
    }

    fn recognise_anew(&mut self, as_any_server: bool) {
        let was_attached = self.probing.attached;
        self.detach_all();
        self.probes.start_over(&self.programs, as_any_server);
        self.targets.pids().into_iter().for_each(|pid| self.examine_or_count_loss(pid));
        if was_attached {
            self.begin_burst(None, false);
        }
    }

    /// Begins the trial if nothing is being probed and some process listens. A recording of the whole host
    /// has no trial, since too many of its processes listen.
    pub(super) fn try_as_any_server(&mut self) {
        let may_try = self.probes.proxy.is_none()
            && self.hits_before_trial.is_none()
            && self.programs.load_options.hooks.means.other_followers
            && !matches!(self.selection, Selection::All);
        if may_try && self.targets.pids().into_iter().any(listens_on_tcp) {
            self.hits_before_trial = Some(self.programs.tally(tally::TALLY_PROBE_HITS.0));
            self.recognise_anew(true);
        }
    }

    pub(super) fn end_trial_if_failed(&mut self) {
        if !self.is_on_trial() {
            return;
        }
        let is_other_traffic = self.programs.tally(tally::TALLY_PROBE_HITS.0)
            > self.hits_before_trial.unwrap_or(0) + CALLS_WITHOUT_REQUEST;
        if is_other_traffic {
            let note = "no HTTP/1 request could be read on its sockets, so it has stacks only; --proxy http counts encrypted ones unread";
            self.probes.notes.insert(note.into());
        }
        if is_other_traffic
            || self.probes.has_found_better
            || self.is_experiment() && self.elapsed_ns() > EXPERIMENT_WAIT_NS
        {
            self.recognise_anew(false);
        }
    }
}
