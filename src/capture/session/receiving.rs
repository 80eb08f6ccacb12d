//! Waits for the kernel's records, and deals with each: samples, slow requests, forks and exits.

use super::Session;
use crate::capture::records::{RawSample, Record};
use crate::capture::slowest;
use crate::capture::targets::Process;
use crate::host::clock::thread_cpu_ns;
use crate::model::{EventId, Pid, Tid};
use std::time::Duration;

/// How often an interpreter's frames are named, which must be done before their memory is reused.
const NAMING_PERIOD: Duration = Duration::from_millis(100);
/// Each wake-up counts against the budget, so a budgeted run names them less often.
const BUDGETED_NAMING_PERIOD: Duration = Duration::from_millis(500);

impl Session {
    /// Returns early if there is work to do.
    pub fn wait(&mut self, timeout: Duration) {
        self.wait_for_records(timeout);
    }

    /// The same, and returns the records that belong to an experiment.
    pub(in crate::capture) fn wait_for_records(&mut self, timeout: Duration) -> Vec<Record> {
        let mut timeout = timeout.min(self.govern());
        if self.targets.any_runs_lua() {
            timeout =
                timeout.min(if self.governor.is_some() { BUDGETED_NAMING_PERIOD } else { NAMING_PERIOD });
        }
        self.receive(timeout)
    }

    /// Deals with what the kernel has sent, and returns the records that belong to an experiment.
    pub(in crate::capture) fn receive(&mut self, timeout: Duration) -> Vec<Record> {
        let records = self.ring.take(timeout);
        let before_ns = records.iter().any(|record| matches!(record, Record::Sample(_))).then(thread_cpu_ns);
        let mut rest = std::mem::take(&mut self.unclaimed);
        rest.extend(records.into_iter().filter_map(|record| self.handle(record)));
        self.window.own_sampling_ns += before_ns.map_or(0, |before_ns| thread_cpu_ns() - before_ns);
        rest
    }

    pub(super) fn handle(&mut self, record: Record) -> Option<Record> {
        match record {
            Record::Sample(sample) => self.add_sample(*sample),
            Record::Woke(woke) => {
                self.samples.woke(Tid(woke.tid), woke.time_ns.saturating_sub(self.started_ns))
            }
            Record::Span(span) => {
                let route = u32::try_from(span.route).ok().map(|id| self.routes.index(&self.programs, id));
                self.samples.span_ended(Tid(span.tid), span.span, route);
            }
            Record::Slow(raw) => {
                self.probing.note_time(raw.route, raw.wall_ns);
                let route = self.routes.index(&self.programs, raw.route);
                let ledger = &self.instruments.ledger;
                self.window.slowest.push(slowest::decode(
                    &raw,
                    route,
                    self.started_ns,
                    &ledger.events,
                    ledger.knows_waiting,
                ));
            }
            Record::Fork { pid, parent } => {
                self.targets.forked(pid, parent);
                self.examine_newborn(pid);
            }
            Record::Exec { pid } => {
                self.samples.names.forget(pid);
                self.targets.executed(&self.programs, pid);
                self.examine_or_count(pid);
            }
            Record::Exit { pid, cpu_ns } => {
                self.samples.names.forget(pid);
                self.targets.exited(pid, cpu_ns);
                self.probes.forget(pid);
                self.window.exited.insert(pid);
            }
            Record::Request(_) | Record::Ran { .. } | Record::Touch(_) => return Some(record),
        }
        None
    }

    fn add_sample(&mut self, mut sample: RawSample) {
        let pid = Pid(sample.head.pid);
        if self.targets.refresh(&self.programs, pid, sample.head.code_pages) {
            self.examine_or_count(pid);
        }
        let leaf = sample.frames.get(sample.head.kernel_frames as usize).copied().unwrap_or(0);
        if !self.targets.agrees(&self.programs, pid, leaf, sample.head.leaf_inode) {
            sample.forget_user_stack();
        }
        sample.head.period = self.samplers.true_period(EventId(sample.head.event), sample.head.period);
        let access = self.samples.access(&sample);
        self.targets.look_for(pid, access.and_then(|access| access.address));
        let route = u32::try_from(sample.head.route).ok().map(|id| self.routes.index(&self.programs, id));
        self.samples.add(
            &sample,
            access,
            self.targets.process(pid).unwrap_or(&Process::default()),
            route,
            self.started_ns,
        );
    }
}
