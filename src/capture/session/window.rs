//! Closes a window, which is about a second of a recording. It gathers what BPF and user space counted, and
//! reports the window's overhead to the governor.
//!
//! The governor keeps overhead within a budget, by slowing sampling and by attaching the request probes only
//! in short bursts.

use super::Session;
use crate::capture::governor::Bill;
use crate::capture::in_flight::abandon_requests;
use crate::capture::programs::types::tally;
use crate::capture::slowest;
use crate::host::clock::{now_ns, process_cpu_ns};
use crate::host::{CpuTicks, Machine};
use crate::model::{Batch, Loss, Pid, Quantities, RouteId, SlowRequest, Stall, Unfinished, Window, Witness};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// The share of the budget that sampling may use when requests are probed too. A larger share would give more
/// stacks and fewer measured requests.
const SAMPLING_SHARE_BESIDE_PROBES: f64 = 0.3;
/// The share of the budget that sampling may use when no requests are probed. The rest is for our own
/// process.
const SAMPLING_SHARE_ALONE: f64 = 0.7;

/// The target's CPU time in the open window, as of one moment.
#[derive(Clone, Copy)]
pub struct TargetClock {
    pub now_ns: u64,
    pub cpu_ns: u64,
}

impl TargetClock {
    /// The number of CPUs that the target has kept busy since `earlier`, once enough time has passed to tell.
    pub fn load_since(self, earlier: TargetClock) -> Option<f64> {
        /// A round figure. Over a shorter time one request could pass for a steady load, and a much longer
        /// one would leave the first burst without an estimate.
        const SHORTEST_NS: u64 = 5_000_000;
        let elapsed_ns = self.now_ns - earlier.now_ns;
        (elapsed_ns > SHORTEST_NS)
            .then(|| self.cpu_ns.saturating_sub(earlier.cpu_ns) as f64 / elapsed_ns as f64)
    }
}

/// What user space counts for the window in progress.
#[derive(Default)]
pub struct OpenWindow {
    start_ns: u64,
    /// Our own CPU clock at the window's start.
    own_cpu_ns: Option<u64>,
    /// The host's CPU ticks at the window's start.
    ticks: Option<CpuTicks>,
    /// The time for which new requests were measured, times the share of the target's work that was probed.
    pub probed_ns: u64,
    /// The time for which the probes waited for the first traffic, which `probed_ns` leaves out.
    pub idle_ns: u64,
    /// The target's clock when the first traffic came, from which its load is first estimated.
    pub traffic_since: Option<TargetClock>,
    /// The time that the target lost to attaching and detaching.
    pub attaching_ns: u64,
    /// The time that the target lost to a cache experiment's interrupts.
    pub interrupts_ns: u64,
    /// The part of the cost of interrupts and of the sampling programs that went on watchpoints.
    pub watch_ns: u64,
    /// The part of our own CPU time that went on watchpoints.
    pub own_watch_ns: u64,
    /// The part of our own CPU time that went on attaching and detaching.
    pub own_attaching_ns: u64,
    /// The part of our own CPU time that went on symbolising samples.
    pub own_sampling_ns: u64,
    losses: BTreeMap<Loss, u64>,
    /// The requests that were still in flight when the probes were detached, and so were dropped.
    cut_off: u64,
    pub exited: BTreeSet<Pid>,
    pub slowest: Vec<SlowRequest>,
    pub stalls: Vec<Stall>,
    /// The requests that were still in flight when their burst ended.
    pub unfinished: BTreeMap<RouteId, Unfinished>,
}

impl OpenWindow {
    pub fn new(start_ns: u64) -> OpenWindow {
        let own_cpu_ns = process_cpu_ns(Pid::own());
        let ticks = Machine::this().cpu_ticks();
        OpenWindow { start_ns, own_cpu_ns, ticks, ..OpenWindow::default() }
    }

    /// Counts data that was lost, by its cause.
    pub fn lose(&mut self, loss: Loss, count: u64) {
        if count > 0 {
            *self.losses.entry(loss).or_default() += count;
        }
    }

    /// Counts requests that were seen to start, and are dropped as the probes come out.
    pub fn cut_off(&mut self, requests: u64) {
        self.lose(Loss::NoEnd, requests);
        self.cut_off += requests;
    }

    /// Divides the closed window's overhead into probing, sampling and the rest.
    fn bill(&self, window: &Window) -> Bill {
        let indirect = window.indirect.unwrap_or_default();
        Bill {
            duration_ns: window.duration_ns as f64,
            target_ns: Quantities::of(window).target_alone_ns().unwrap_or(0.0),
            probing_ns: (window.probe_ns
                + indirect.switches_ns
                + indirect.attaching_ns
                + self.own_attaching_ns) as f64,
            sampling_ns: (window.sampling_ns + indirect.interrupts_ns + self.own_sampling_ns)
                .saturating_sub(self.watch_ns) as f64,
            stall_watch_ns: indirect.stall_watch_ns as f64,
            other_ns: (window.own_cpu_ns.unwrap_or(0) + indirect.stall_watch_ns)
                .saturating_sub(self.own_attaching_ns + self.own_sampling_ns + self.own_watch_ns)
                as f64,
        }
    }
}

impl Session {
    /// The time until the window should close. Closing is put off during a short burst, because the work
    /// would disturb the burst's few requests.
    pub fn window_left(&self) -> Duration {
        let window_index = (self.window.start_ns - self.started_ns) / self.window_ns;
        let due_ns = (window_index + 1 + u64::from(self.is_in_burst())) * self.window_ns;
        Duration::from_nanos(due_ns.saturating_sub(self.elapsed_ns()))
    }

    pub fn close_window(&mut self) -> Batch {
        let (batch, bill) = self.take_batch(false);
        self.look_for_traffic();
        self.widen_if_no_traffic();
        // In a cache experiment, sampling stays as slow as it began, which leaves more of the allowed
        // overhead to the watchpoints.
        let now = self.probe_status();
        let adjusts_sampling = self.may_slow_sampling && !self.is_experiment();
        if let Some(governor) = &mut self.governor {
            let share =
                if self.probes.proxy.is_some() { SAMPLING_SHARE_BESIDE_PROBES } else { SAMPLING_SHARE_ALONE };
            governor.settle(bill, now, adjusts_sampling.then_some(share));
            self.samplers.slow_down(governor.slowdown);
            if let Some(watch) = &mut self.probes.stall_watch {
                watch.keep_within_budget(
                    &self.programs,
                    bill.stall_watch_ns / bill.duration_ns,
                    governor.income(),
                );
            }
            self.needed_share = self.needed_share.or(governor.needed_share().filter(|_| self.served));
        }
        self.check_routes_from_reads();
        let charged_ns = self.programs.tally(tally::TALLY_PROBE_NS.0) as f64;
        // A cache experiment compares requests from different times, so the cost of a hit must not change.
        if let Some(factor) = self.contention.correction(charged_ns).filter(|_| !self.is_experiment()) {
            self.probes.scale_hit_cost(&self.programs, &mut self.routes, factor);
        }
        self.instruments.counters.rotate(&self.programs);
        self.targets.free_unused_tables(&self.programs);
        // Children are followed as they fork. Finding other processes that now match the selection means
        // reading all of /proc, so a run with a budget does that only in every tenth window.
        self.windows_closed += 1;
        // A server that has just been launched may take some time to listen.
        if self.windows_closed.is_power_of_two() {
            self.try_as_any_server();
        }
        if self.selection.can_gain_processes()
            && (self.governor.is_none()
                || self.windows_closed.is_multiple_of(10)
                || self.process_count() == 0)
        {
            let joined = self.adopt(self.selection.processes().unwrap_or_default());
            joined.into_iter().for_each(|pid| self.examine_or_count_loss(pid));
        }
        batch
    }

    /// Stops probing and sampling, and returns the last batch.
    pub fn finish(&mut self) -> Batch {
        self.look_for_traffic();
        self.set_probing(false);
        self.samplers.set_enabled(false);
        let (batch, _) = self.take_batch(true);
        self.instruments.note_event_faults();
        self.samplers.note_event_faults(&self.programs, &mut self.instruments.plan.events);
        batch
    }

    fn take_batch(&mut self, last: bool) -> (Batch, Bill) {
        self.count_admitted(true);
        let end_ns = now_ns();
        if self.probing.attached {
            self.programs.sweep(end_ns - self.window_ns);
        }
        let target_cpu_ns = Some(self.targets.take_cpu_ns());
        let counted = self.instruments.take_window(&self.programs, &mut self.routes, &self.probes.cost, last);
        let mut window = Window { target_cpu_ns, ..counted };
        if !window.routes.is_empty() {
            self.served = true;
            self.programs.forget_slowest();
        }
        self.unclaimed = self.receive(Duration::ZERO);
        // A full ring buffer may have lost the record of an exit, without which a recording would never end.
        if window.losses.contains_key(&Loss::RingFull) {
            self.targets.exited_unnoticed(&self.programs).into_iter().for_each(|pid| self.note_exit(pid, 0));
        }
        self.count_requests_of_exited();

        let open = std::mem::replace(&mut self.window, OpenWindow::new(end_ns));
        open.losses.iter().for_each(|(&loss, count)| *window.losses.entry(loss).or_default() += count);
        self.has_unreadable_routes |= window.losses.contains_key(&Loss::RouteUnreadable);
        // The witness holds independent counts, against which the accounting of requests is checked.
        let from_samples = Witness { cut_off: open.cut_off, ..std::mem::take(&mut self.samples.witness) };
        window.witness = window.witness.filter(|_| self.probes.proxy.is_some()).map(|mut tallied| {
            tallied.every_request_hits.take_if(|_| !self.probes.has_site_on_every_request());
            tallied.plus(from_samples)
        });
        window.start_ns = open.start_ns - self.started_ns;
        window.duration_ns = end_ns - open.start_ns;
        window.conditions = self.instruments.sensors.take(window.duration_ns);
        if self.probes.proxy.is_some() {
            (window.probed_ns, window.idle_ns) = (open.probed_ns, open.idle_ns);
        }
        if let Some(indirect) = &mut window.indirect {
            indirect.attaching_ns = open.attaching_ns;
            indirect.interrupts_ns += open.interrupts_ns;
        }
        window.own_cpu_ns = self.window.own_cpu_ns.zip(open.own_cpu_ns).map(|(now, earlier)| now - earlier);
        if let Some((now, earlier)) = self.window.ticks.zip(open.ticks) {
            window.utilisation = now.busy_share_since(earlier);
            window.stolen_ns =
                now.steal_rate_since(earlier).zip(target_cpu_ns).map(|(rate, ns)| (rate * ns as f64) as u64);
        }
        let mut bill = open.bill(&window);
        if self.is_experiment() {
            bill.other_ns = 0.0;
        }
        if self.programs.load_options.experiment_event.is_some() {
            self.serving_threads.extend(window.workers.iter().map(|worker| worker.tid));
        }
        window.slowest = slowest::choose(open.slowest);
        (window.unfinished, window.stalls) = (open.unfinished, open.stalls);

        if last {
            self.samples.wake_all(end_ns - self.started_ns);
        }
        // A sample is held until BPF says which request it belongs to, or until it times out. While the
        // probes are detached no answer can come, so all are released. Otherwise the timeout runs only to
        // `end_ns`, since a later answer may still be unread in the ring buffer.
        let waited_until_ns =
            if last || !self.probing.attached { u64::MAX } else { end_ns - self.started_ns };
        let batch = self.samples.take(waited_until_ns);
        let (routes, retired_routes) =
            (self.routes.names.take_new(), std::mem::take(&mut self.routes.retired));
        (Batch { routes, retired_routes, windows: vec![window], last, ..batch }, bill)
    }

    /// Counts as unfinished the requests that were in flight in a process that exited in this window. Their
    /// clients got no answer.
    fn count_requests_of_exited(&mut self) {
        if self.window.exited.is_empty() {
            return;
        }
        for request in abandon_requests(&self.programs, |pid| self.window.exited.contains(&pid)) {
            if let Some(count) = self.programs.in_flight().get(usize::from(request.admission)) {
                count.fetch_sub(1, SeqCst);
            }
            self.count_unfinished(&request, now_ns());
        }
    }
}
