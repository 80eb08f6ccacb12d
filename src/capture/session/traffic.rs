//! Gives a proxy with async tasks as few uprobes as its traffic allows, and more once other traffic comes.
//!
//! `Plain` traffic is readable HTTP/1, `Opaque` is HTTP/1 under TLS, and `Hidden` makes no socket calls of
//! its own, as in HTTP/2. Each kind needs more uprobes than the one before it.

use super::Session;
use crate::capture::in_flight::abandon_requests;
use crate::capture::programs::types::admission;
use crate::capture::stall_watch::StallWatch;
use crate::model::Accounting;
use crate::proxies::Traffic;
use anyhow::Result;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// How long the traffic is looked at before a recording begins. A longer look would meet rarer traffic, and delay
/// every start.
const FIRST_LOOK: Duration = Duration::from_millis(50);

/// The traffic to expect of a proxy that has shown none. Adding uprobes takes some milliseconds, in which requests
/// are missed. A recording with an overhead budget probes only in short bursts anyway, but one with no budget
/// promises exact counts.
pub fn assumed(has_budget: bool) -> Traffic {
    if has_budget { Traffic::Plain } else { Traffic::Hidden }
}

impl Session {
    fn most_demanding_seen(&self) -> Option<Traffic> {
        [Traffic::Hidden, Traffic::Opaque, Traffic::Plain]
            .into_iter()
            .find(|&kind| self.programs.has_seen(kind))
    }

    /// Probes the proxy for a moment without measuring, and chooses the uprobes for the traffic that shows.
    pub(super) fn look_at_traffic(&mut self) -> Result<()> {
        let Some(assumed) = self.probes.expected_traffic().filter(|_| self.command.is_none()) else {
            return Ok(());
        };
        self.probes.expect(&self.programs, &mut self.routes, Traffic::Plain)?;
        self.programs.admit(admission::ADMIT_NONE);
        self.attach_chosen(None).into_iter().collect::<Result<()>>()?;
        self.programs.probe_epoch().fetch_add(1, SeqCst);
        std::thread::sleep(FIRST_LOOK);
        self.programs.probe_epoch().fetch_add(1, SeqCst);
        self.probes.detach_all(&self.programs);
        let traffic = self.most_demanding_seen().unwrap_or(assumed);
        self.probes.expect(&self.programs, &mut self.routes, traffic)
    }

    /// While BPF's `routes_from_reads` is set, a sample takes its route from its task's last read. This notes
    /// how long that has held, and clears the flag once the hook on reads has been detached for its cost.
    pub(super) fn check_routes_from_reads(&mut self) {
        if self.programs.routes_from_reads().load(SeqCst) == 0 {
            return;
        }
        self.routes_from_reads_until_ns = self.elapsed_ns();
        if let Some(shortfall) = self.probes.stall_watch.as_ref().and_then(StallWatch::shortfall_for_reads) {
            self.programs.routes_from_reads().store(0, SeqCst);
            let note = self.ask_for_budget("samples and stalls between bursts lack their routes", shortfall);
            self.probes.notes.extend(note);
        }
    }

    /// Changes the uprobes if traffic has come that they can't follow.
    pub(super) fn keep_up_with_traffic(&mut self) {
        if self.probes.accounting() == Accounting::Tasks && self.most_demanding_seen() > Some(Traffic::Plain)
        {
            self.programs.routes_from_reads().store(0, SeqCst);
        }
        let expected = self.probes.expected_traffic();
        let Some(traffic) =
            self.most_demanding_seen().filter(|&seen| expected.is_some_and(|known| seen > known))
        else {
            return;
        };
        let was_attached = self.probing.attached;
        // The requests in flight are lost to us, but their clients are not left waiting.
        self.programs.admit(admission::ADMIT_NONE);
        self.window.cut_off(abandon_requests(&self.programs, |_| true).len() as u64);
        self.detach_all();
        self.probes.links.wait_until_closed();
        let note = match self.probes.expect(&self.programs, &mut self.routes, traffic) {
            Ok(()) if self.governor.is_some() => None,
            Ok(()) => Some("a new kind of traffic needed more probes, and some requests were missed while they went in; --uprobes avoids that".into()),
            Err(error) => Some(format!("some requests are not measured: {error:#}")),
        };
        self.probes.notes.extend(note);
        if was_attached {
            self.begin_burst(None, false);
        }
    }
}
