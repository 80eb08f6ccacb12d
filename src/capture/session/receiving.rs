//! Waits for records from the BPF ring buffers, and handles each: samples, slow requests, forks and exits.

use super::Session;
use crate::capture::records::{RawSample, Record};
use crate::capture::slowest;
use crate::capture::stacks;
use crate::capture::stalls::{Activity, Glimpse};
use crate::capture::targets::Process;
use crate::host::clock::thread_cpu_ns;
use crate::model::{EventId, Pid, RouteId, STREAM_ROUTE, Tid};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Stands for the route of a span (a thread's time between two probe hits) whose work several requests share.
/// It must equal `SHARED_SPAN` in `bpf/shared/records.h`.
const SHARED_SPAN: i32 = -2;
/// How often the ring is read while the target runs Lua. Inlined calls, and functions with no source file, are
/// named from the target's memory, which must be read before it is reused.
const LUA_POLL_PERIOD: Duration = Duration::from_millis(100);
/// Each wake-up counts against the overhead budget, so a run with a budget reads the ring less often.
const BUDGETED_LUA_POLL_PERIOD: Duration = Duration::from_millis(500);

impl Session {
    /// Waits for records and handles them. It returns before the timeout if there is work to do.
    pub fn wait(&mut self, timeout: Duration) {
        self.wait_for_records(timeout);
    }

    /// Like `wait`, but returns the records that belong to a cache experiment.
    pub(in crate::capture) fn wait_for_records(&mut self, timeout: Duration) -> Vec<Record> {
        self.end_trial_if_failed();
        self.keep_up_with_traffic();
        let mut timeout = timeout.min(self.govern());
        if self.targets.any_runs_lua() {
            timeout =
                timeout.min(if self.governor.is_some() { BUDGETED_LUA_POLL_PERIOD } else { LUA_POLL_PERIOD });
        }
        self.receive(timeout)
    }

    /// Handles what BPF has sent, and returns the records that belong to a cache experiment. Unlike
    /// `wait_for_records`, it never attaches or detaches probes for the sake of the overhead budget.
    pub(in crate::capture) fn receive(&mut self, timeout: Duration) -> Vec<Record> {
        let records = self.rings.take(timeout);
        let before_ns = records.iter().any(|record| matches!(record, Record::Sample(_))).then(thread_cpu_ns);
        let mut for_experiment = std::mem::take(&mut self.unclaimed);
        for_experiment.extend(records.into_iter().filter_map(|record| self.handle(record)));
        self.window.own_sampling_ns += before_ns.map_or(0, |before_ns| thread_cpu_ns() - before_ns);
        for_experiment
    }

    /// Handles one record, or returns the record if it belongs to a cache experiment.
    pub(super) fn handle(&mut self, record: Record) -> Option<Record> {
        match record {
            Record::Sample(sample) => self.add_sample(*sample),
            Record::Blocked(sample) => {
                self.add_glimpse(&sample, Activity::Blocking { after_ns: sample.head.period })
            }
            Record::Lingering(sample) => {
                self.add_glimpse(&sample, Activity::Running { period_ns: sample.head.period })
            }
            Record::LongTurn(turn) => {
                let is_whole = self
                    .probes
                    .stall_watch
                    .as_ref()
                    .is_some_and(|watch| watch.turns.since_ns <= turn.start_ns);
                self.window
                    .stalls
                    .extend(self.stalls.stalls_in(&turn, self.started_ns).into_iter().filter(|_| is_whole));
            }
            Record::Woke(woke) => {
                self.samples.woke(Tid(woke.tid), woke.time_ns.saturating_sub(self.started_ns))
            }
            Record::LuaChunk { id, name } => self.samples.names.lua.chunks.learn(id, &name),
            Record::Span(span) => {
                let route = u32::try_from(span.route).ok().map(|id| self.routes.index(&self.programs, id));
                if route.is_some() || span.route != SHARED_SPAN && self.charges_all_that_stacks_show() {
                    let stream = self.routes.names.get(&STREAM_ROUTE.into());
                    self.samples.check_span(Tid(span.tid), span.span, route, stream);
                }
                self.samples.span_ended(Tid(span.tid), span.span, route);
            }
            Record::Slow(raw) => {
                self.probing.note_latency(raw.route, raw.wall_ns);
                let route = self.routes.index(&self.programs, raw.route);
                let ledger = &self.instruments.ledger;
                self.window.slowest.push(slowest::decode(
                    &raw,
                    route,
                    self.started_ns,
                    &ledger.events,
                    ledger.has_run_delay,
                ));
            }
            Record::Fork { pid, parent } => {
                self.targets.forked(pid, parent);
                self.examine_forked(pid);
            }
            Record::Exec { pid } => {
                self.samples.names.forget(pid);
                self.targets.executed(&self.programs, pid);
                self.examine_or_count_loss(pid);
            }
            Record::Exit { pid, cpu_ns } => self.note_exit(pid, cpu_ns),
            Record::Request(_) | Record::Ran { .. } | Record::Touch(_) | Record::Tick(_) => {
                return Some(record);
            }
        }
        None
    }

    /// Whether a span should have been charged to a request if a sample's stack shows one. Under an overhead
    /// budget, only some requests are measured.
    fn charges_all_that_stacks_show(&self) -> bool {
        self.governor.is_none() && self.programs.stack_route_site().load(SeqCst) != 0
    }

    /// `cpu_ns` is all the CPU time that the process used, or 0 if that is not known.
    pub(super) fn note_exit(&mut self, pid: Pid, cpu_ns: u64) {
        self.samples.names.forget(pid);
        self.targets.exited(pid, cpu_ns);
        self.probes.forget(&self.programs, pid);
        self.stalls.forget(pid);
        self.window.exited.insert(pid);
    }

    fn add_sample(&mut self, mut sample: RawSample) {
        let pid = Pid(sample.head.pid);
        if self.targets.refresh(&self.programs, pid, sample.head.code_pages) {
            self.examine_or_count_loss(pid);
        }
        let leaf = sample.frames.get(sample.head.kernel_frames as usize).copied().unwrap_or(0);
        if !self.targets.maps_inode(&self.programs, pid, leaf, sample.head.leaf_inode) {
            sample.forget_user_stack();
        }
        sample.head.period = self.samplers.true_period(EventId(sample.head.event), sample.head.period);
        if sample.head.is_in_trap != 0 && EventId(sample.head.event) == EventId::CPU_TIME {
            self.contention.add_sample_in_trap(sample.head.period);
        }
        let access = self.samples.access(&sample);
        self.targets.find_mapping(pid, access.and_then(|access| access.address));
        // The kernel's count of code pages, by which `refresh` notices new mappings, leaves out writable code
        // such as a compiled regex.
        self.targets.find_mapping(pid, stacks::user_address(&sample));
        if sample.head.request != 0 {
            self.stalls.note_serving(pid);
        }
        let (route, unknown) = (self.route_of(&sample), Process::default());
        let process = self.targets.process(pid).unwrap_or(&unknown);
        self.samples.add(&sample, access, process, route, self.started_ns);
    }

    fn route_of(&mut self, sample: &RawSample) -> Option<RouteId> {
        u32::try_from(sample.head.route).ok().map(|id| self.routes.index(&self.programs, id))
    }

    /// Takes a sample of a worker that may be in a stall.
    fn add_glimpse(&mut self, sample: &RawSample, activity: Activity) {
        let (head, route) = (&sample.head, self.route_of(sample));
        let Some(process) = self.targets.process(Pid(head.pid)) else { return };
        let glimpse = Glimpse {
            time_ns: head.time_ns.saturating_sub(self.started_ns),
            request: head.request,
            route,
            stack: self.samples.add_stack(sample, process),
            lua: stacks::lua_mode(sample, process),
            activity,
        };
        self.stalls.add(Pid(head.pid), Tid(head.tid), head.turn, glimpse);
    }
}
