//! Attaches and detaches the request probes: for a whole recording, when the user asks, or in bursts.
//!
//! A burst is a short period with the probes attached. The governor schedules bursts so that our overhead
//! stays within its budget. A burst admits (starts to measure) new requests for a time, and then drains,
//! which is to wait for the admitted requests to end. A full burst times every route, or class of requests. A
//! quick burst only counts the requests of slow routes.

use super::Session;
use super::window::TargetClock;
use crate::capture::governor::{Decision, ProbeStatus, SHORTEST_ADMISSION_NS};
use crate::capture::in_flight::abandon_requests;
use crate::capture::programs::types::{self, admission, tally};
use crate::host::clock::{now_ns, process_cpu_ns, thread_cpu_ns};
use crate::model::{Loss, Pid};
use crate::target::process;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// The time that the target loses while its code is patched and restored, as a multiple of the CPU time that
/// attaching takes us. The value is an assumption, which `docs/overhead.md` states.
const TARGET_LOSS_FACTOR: f64 = 1.0;
/// An estimate of the further time that each process loses on a kernel without `uprobe_multi`, where
/// detaching stalls the process. Charging it to the budget makes bursts rare on such kernels.
const SLOW_DETACH_NS: u64 = 60_000_000;

/// How long a cache experiment waits for the requests in flight when it takes over the probes or hands them
/// back. A longer wait would let slower requests finish, but would delay the experiment.
const LONGEST_DRAIN_NS: u64 = 100_000_000;

/// Without bursts, the probes are detached in the midst of traffic. Only the requests that have by then
/// waited this long are recorded as unfinished, since the rest are merely in progress.
const LONG_WAIT_NS: u64 = 1_000_000_000;

/// The first burst probes about this many of a busy proxy's workers. Attaching to one and detaching from it takes
/// a few milliseconds, so more would use up the budget of a small host's first seconds.
const FIRST_BURST_WORKERS: f64 = 4.0;
/// The first burst probes every worker unless those few are less than this share of them. A half is a
/// judgement: above it, choosing saves little and may miss the workers that have traffic.
const MAX_FIRST_BURST_SHARE: f64 = 0.5;
/// A burst switches to the faster timer only if the probed workers do more than this share of the work. A
/// half is a judgement: the timer interrupts every worker, so below it most of the extra samples are wasted.
const MIN_SHARE_FOR_BURST_TIMER: f64 = 0.5;

/// The processes that one burst probes.
pub struct ChosenWorkers {
    pids: BTreeSet<Pid>,
    /// The share of the target's CPU time that these processes use.
    share: f64,
}

#[derive(Default)]
pub struct Probing {
    pub attached: bool,
    /// The processes to probe, or `None` for all processes, present and future.
    chosen: Option<ChosenWorkers>,
    /// While requests are admitted, the start of the time that has not yet been added to a window.
    admitting_since_ns: Option<u64>,
    /// Whether probing is switched off, by the user or because the recording is ending.
    paused: bool,
    /// Whether a cache experiment has taken over the probes from the governor.
    held_by_experiment: bool,
    /// What attaching and detaching have cost us and the target, since the recording began.
    attaching_ns: u64,
    /// When the proxy last forked a worker.
    last_fork_ns: Option<u64>,
    /// Whether the first request has been seen.
    has_traffic: bool,
    /// Whether each route seen since the last full burst began is slow, by BPF's number for the route.
    slow_routes: BTreeMap<u32, bool>,
}

impl Probing {
    fn is_chosen(&self, pid: Pid) -> bool {
        self.chosen.as_ref().is_none_or(|chosen| chosen.pids.contains(&pid))
    }

    /// Marks the route as seen, and as slow if this request outlasted the shortest burst.
    pub fn note_latency(&mut self, kernel_route: u32, wall_ns: u64) {
        *self.slow_routes.entry(kernel_route).or_default() |= wall_ns as f64 > SHORTEST_ADMISSION_NS;
    }
}

impl Session {
    /// Looks for the proxy in a process, and probes the process if the probes are attached. Returns the
    /// reason if the process does not run the proxy.
    pub(super) fn examine(&mut self, pid: Pid) -> Result<Option<String>> {
        let code = self.targets.code(pid);
        if code.is_empty() {
            return Ok(None);
        }
        let why = self.probes.identify(&self.programs, &mut self.routes, pid, &code)?;
        self.attach(pid).map(|()| why)
    }

    /// Like `examine`, but counts a failure as lost data instead of returning it.
    pub(super) fn examine_or_count_loss(&mut self, pid: Pid) {
        if self.examine(pid).is_err() {
            self.window.lose(Loss::ProcessNotProbed, 1);
        }
    }

    /// Examines a process that has just been forked, and counts as lost the CPU time that it used before it
    /// was probed.
    ///
    /// A new worker may take over the traffic of the chosen ones, as it does in a reload. Their share of the
    /// work is then unknown, so the burst goes on with all workers.
    pub(super) fn examine_forked(&mut self, pid: Pid) {
        self.examine_or_count_loss(pid);
        if !self.probes.processes().any(|known| known == pid) {
            return;
        }
        self.probing.last_fork_ns = Some(now_ns());
        if self.probing.attached {
            if self.probing.chosen.is_some() {
                self.count_admitted(true);
                self.attach_and_charge(None);
            }
            self.window.lose(Loss::UnprobedMicroseconds, process_cpu_ns(pid).unwrap_or(0).div_ceil(1000));
        }
    }

    fn attach(&mut self, pid: Pid) -> Result<()> {
        if !self.probing.attached
            || !self.probing.is_chosen(pid)
            || !self.probes.processes().any(|known| known == pid)
        {
            return Ok(());
        }
        self.probes
            .attach(&self.programs, pid)
            .or_else(|error| process::live_dir(pid).map_or(Ok(()), |_| Err(error)))
    }

    /// Picks worker processes at random, until they account for `wanted_share` of the workers' CPU time.
    /// Returns `None`, which means all processes, if no worker has been busy, or if one is too new to have
    /// run through a whole window, over which its CPU time is taken.
    fn choose(&self, wanted_share: f64) -> Option<ChosenWorkers> {
        if self.probing.last_fork_ns.is_some_and(|fork_ns| now_ns() - fork_ns < 2 * self.window_ns) {
            return None;
        }
        let load = |pid| (pid, self.targets.process(pid).map_or(0, |process| process.recent_cpu_ns) as f64);
        let mut workers: Vec<_> = self.probes.processes().map(load).collect();
        let all: f64 = workers.iter().map(|(_, load)| load).sum();
        fastrand::shuffle(&mut workers);
        let (mut chosen, mut sum) = (BTreeSet::new(), 0.0);
        for (pid, load) in workers.into_iter().filter(|&(_, load)| load > 0.0) {
            if sum < wanted_share * all {
                chosen.insert(pid);
                sum += load;
            }
        }
        (sum > 0.0).then_some(ChosenWorkers { pids: chosen, share: sum / all })
    }

    /// Picks the workers for the first burst, by their CPU time since they were found. Nothing is yet known of what
    /// a burst costs.
    pub(super) fn choose_for_first_burst(&mut self) -> Option<ChosenWorkers> {
        let share = FIRST_BURST_WORKERS / self.probes.processes().count() as f64;
        self.targets.take_cpu_ns();
        (self.governor.is_some() && !self.is_experiment() && share < MAX_FIRST_BURST_SHARE)
            .then(|| self.choose(share))
            .flatten()
    }

    /// Probes every worker, if those that were picked for the first burst have seen no request.
    pub(super) fn widen_if_no_traffic(&mut self) {
        if self.probing.attached && self.probing.chosen.is_some() && !self.probing.has_traffic {
            self.count_admitted(true);
            self.attach_and_charge(None);
        }
    }

    /// The share of the work that is probed.
    fn share(&self) -> f64 {
        self.probing.chosen.as_ref().map_or(1.0, |chosen| chosen.share)
    }

    /// Adds the time for which requests have been admitted to the open window, scaled by the share of the
    /// work that is probed. The clock stops unless `keeps_admitting` is set.
    pub(super) fn count_admitted(&mut self, keeps_admitting: bool) {
        let now = now_ns();
        let awaits_traffic = self.governor.is_some() && !self.probing.has_traffic;
        if let Some(since_ns) = self.probing.admitting_since_ns {
            let share = self.share();
            *if awaits_traffic { &mut self.window.idle_ns } else { &mut self.window.probed_ns } +=
                ((now - since_ns) as f64 * share) as u64;
            self.probing.admitting_since_ns = keeps_admitting.then_some(now);
        }
    }

    /// Starts measuring requests, once the probes are attached. Advancing the epoch makes BPF discard each
    /// thread's state from earlier bursts.
    pub(super) fn begin_admitting(&mut self) {
        self.programs.in_flight().iter().for_each(|count| count.store(0, SeqCst));
        self.programs.admit(if self.governor.is_some() {
            admission::ADMIT_EARLY
        } else {
            admission::ADMIT_ALWAYS
        });
        self.programs.probe_epoch().fetch_add(1, SeqCst);
        self.probing.admitting_since_ns = Some(now_ns());
    }

    /// Attaches the probes to the chosen processes, or with `None` to all, and returns the outcome for each.
    pub(super) fn attach_chosen(&mut self, chosen: Option<ChosenWorkers>) -> Vec<Result<()>> {
        self.probing.attached = true;
        self.probing.chosen = chosen;
        let pids: Vec<_> = self.probes.processes().filter(|&pid| self.probing.is_chosen(pid)).collect();
        pids.into_iter().map(|pid| self.attach(pid)).collect()
    }

    /// Attaches the probes, charges the cost of attaching, and starts admitting requests.
    pub(super) fn begin_burst(&mut self, chosen: Option<ChosenWorkers>, is_quick: bool) {
        for (&route, &is_slow) in &self.probing.slow_routes {
            if let Some(flag) = self.programs.untimed_routes().get(route as usize) {
                flag.store((is_quick && is_slow).into(), SeqCst);
            }
        }
        if !is_quick {
            self.probing.slow_routes.clear();
            self.programs.forget_slowest();
        }
        let before = self.probe_status();
        self.attach_and_charge(chosen);
        self.begin_admitting();
        self.tell_governor_attached(before, is_quick);
    }

    fn attach_and_charge(&mut self, chosen: Option<ChosenWorkers>) {
        let before_ns = thread_cpu_ns();
        let outcomes = self.attach_chosen(chosen);
        let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
        self.window.lose(Loss::ProcessNotProbed, failed as u64);
        if self.governor.is_some() && self.routes_need_probes() && self.share() > MIN_SHARE_FOR_BURST_TIMER {
            self.samplers.set_bursting(true);
        }
        let own_ns = thread_cpu_ns() - before_ns;
        self.charge_attaching(own_ns, self.target_loss_ns(own_ns, outcomes.len()));
    }

    /// Estimates the time that this many processes lose to one burst's attaching and detaching, if attaching
    /// took `own_ns` of our CPU time.
    pub(super) fn target_loss_ns(&self, own_ns: u64, processes: usize) -> u64 {
        let stalls_ns = if self.programs.multi_attach { 0 } else { SLOW_DETACH_NS * processes as u64 };
        if processes == 0 { 0 } else { (own_ns as f64 * TARGET_LOSS_FACTOR) as u64 + stalls_ns }
    }

    pub(super) fn tell_governor_attached(&mut self, before: ProbeStatus, is_quick: bool) {
        let (now, share) = (self.probe_status(), self.share());
        self.governor.iter_mut().for_each(|governor| governor.attached(before, now, share, is_quick));
    }

    pub(super) fn charge_attaching(&mut self, own_ns: u64, targets_ns: u64) {
        self.probing.attaching_ns += own_ns + targets_ns;
        self.window.own_attaching_ns += own_ns;
        self.window.attaching_ns += targets_ns;
    }

    /// Detaches the probes, and records the requests still in flight as unfinished or as lost.
    pub(super) fn detach_all(&mut self) {
        if !std::mem::take(&mut self.probing.attached) {
            return;
        }
        let before_ns = thread_cpu_ns();
        // Nothing was measured after the watchdog closed the links, not even the ends of requests.
        let withdrawn_ns = self.probes.links.take_withdrawal();
        if let Some((since_ns, withdrawn_ns)) = self.probing.admitting_since_ns.as_mut().zip(withdrawn_ns) {
            *since_ns += now_ns() - withdrawn_ns.max(*since_ns);
        }
        self.count_admitted(false);
        self.programs.probe_epoch().fetch_add(1, SeqCst);
        self.probes.detach_all(&self.programs);
        self.samplers.set_bursting(false);
        self.programs.sweep(u64::MAX);
        let in_flight_requests = abandon_requests(&self.programs, |_| true);
        let now = now_ns();
        for request in in_flight_requests {
            if withdrawn_ns.is_some() || self.governor.is_none() && now - request.start_ns < LONG_WAIT_NS {
                self.window.cut_off(1);
            } else {
                self.probing.note_latency(request.route, now - request.start_ns);
                self.count_unfinished(&request, now);
            }
        }
        self.charge_attaching(thread_cpu_ns() - before_ns, 0);
        let now = self.probe_status();
        self.governor.iter_mut().for_each(|governor| governor.detached(now));
    }

    /// Adds to the open window a request whose end will never be seen, as of the time `now_ns`.
    pub(super) fn count_unfinished(&mut self, request: &types::request, now_ns: u64) {
        let route = self.routes.index(&self.programs, request.route);
        let unfinished = self.window.unfinished.entry(route).or_default();
        unfinished.requests += 1;
        unfinished.wall_ns += now_ns - request.start_ns;
        // `value[0]` is the request's CPU time, and bit 0 of `unknown` is set if part of that was lost.
        unfinished.cpu_ns += if request.cost.unknown & 1 == 0 { request.cost.value[0] } else { 0 };
    }

    /// Detaches the probes, calls `work` once they are out, and then lets probing go on.
    pub(in crate::capture) fn without_probes(&mut self, work: impl FnOnce()) {
        let was_probing = self.is_probing();
        self.set_probing(false);
        self.probes.links.wait_until_closed();
        work();
        self.set_probing(was_probing);
    }

    /// Resumes probing if the watchdog closed the links while the recording was stalled.
    pub(in crate::capture) fn recover_from_stall(&mut self) {
        if self.probes.links.were_withdrawn() {
            self.probes
                .notes
                .insert("the probes were taken out for a time, because output was blocked".into());
            self.without_probes(|| ());
        }
    }

    pub fn is_probing(&self) -> bool {
        !self.probing.paused
    }

    /// Detaches the request probes, or allows them to be attached again. Sampling goes on either way.
    pub fn set_probing(&mut self, on: bool) {
        self.probing.paused = !on;
        if !on {
            self.detach_all();
        } else if !self.probing.attached && self.governor.is_none() {
            self.begin_burst(None, false);
        }
    }

    /// Probes every request of every process, whatever the budget, until `end_full_probing`.
    pub(in crate::capture) fn begin_full_probing(&mut self) {
        self.drain_and_detach();
        (self.probing.held_by_experiment, self.probing.has_traffic) = (true, true);
        self.begin_burst(None, false);
        self.programs.admit(admission::ADMIT_LATE);
    }

    /// Hands the probes back to the governor.
    pub(in crate::capture) fn end_full_probing(&mut self) {
        self.drain_and_detach();
        self.probing.held_by_experiment = false;
    }

    /// Makes way for watchpoints, which would slow the requests that a burst times. Returns false while a
    /// burst has only just begun or waits for its first traffic. An older one is ended, since a large budget
    /// may pay for it for ever.
    pub(in crate::capture) fn try_to_end_burst(&mut self) -> bool {
        if self.probing.attached && self.probes.proxy.is_some() {
            if !self.probing.has_traffic || self.is_in_burst() {
                return false;
            }
            self.drain_and_detach();
        }
        true
    }

    /// Waits for the requests in flight before detaching, so that they are not counted as unfinished.
    fn drain_and_detach(&mut self) {
        self.programs.admit(admission::ADMIT_NONE);
        self.count_admitted(false);
        let deadline_ns = now_ns() + LONGEST_DRAIN_NS;
        while self.probing.attached && now_ns() < deadline_ns {
            let now = self.probe_status();
            if now.early_in_flight + now.late_in_flight == 0 {
                break;
            }
            self.receive(Duration::from_millis(2));
        }
        self.detach_all();
    }

    /// Whether a burst is in progress that has seen traffic and began only a short time ago.
    pub(super) fn is_in_burst(&self) -> bool {
        self.probing.has_traffic
            && self
                .governor
                .as_ref()
                .is_some_and(|governor| governor.is_in_short_burst(self.elapsed_ns() as f64))
    }

    pub(super) fn probe_status(&self) -> ProbeStatus {
        let count = |which: tally| self.programs.tally(which.0);
        let host_wide_ns = self.probes.cost.host_wide_ns(count);
        ProbeStatus {
            now_ns: self.elapsed_ns() as f64,
            probing_ns: (count(tally::TALLY_PROBE_NS) + self.probing.attaching_ns) as f64 + host_wide_ns,
            early_in_flight: self.programs.requests_in_flight(admission::ADMIT_EARLY),
            late_in_flight: self.programs.requests_in_flight(admission::ADMIT_LATE),
            has_traffic: self.probing.has_traffic,
            // A quick burst counts a slow request as it starts, when its HTTP status is not yet known. So
            // there are no quick bursts when routes are split by status.
            has_slow_and_fast_routes: !self.splits_by_status()
                && [true, false]
                    .iter()
                    .all(|kind| self.probing.slow_routes.values().any(|is_slow| is_slow == kind)),
        }
    }

    /// Notices the first traffic, which the first burst waits for.
    pub(super) fn look_for_traffic(&mut self) {
        if self.governor.is_some() && self.probes.proxy.is_some() && !self.probing.has_traffic {
            self.probing.has_traffic =
                self.probe_status().early_in_flight > 0 || self.served || !self.window.slowest.is_empty();
            self.count_admitted(true);
            self.window.traffic_since = self.probing.has_traffic.then(|| self.read_target_clock());
        }
    }

    fn read_target_clock(&self) -> TargetClock {
        TargetClock { now_ns: now_ns(), cpu_ns: self.targets.untaken_cpu_ns() }
    }

    /// Carries out the governor's decisions, and returns the time until the governor must be asked again.
    pub(super) fn govern(&mut self) -> Duration {
        while self.governor.is_some()
            && self.probes.proxy.is_some()
            && !self.probing.paused
            && !self.probing.held_by_experiment
        {
            self.look_for_traffic();
            let now = self.probe_status();
            let early_load =
                self.window.traffic_since.and_then(|then| self.read_target_clock().load_since(then));
            let Some(governor) = &mut self.governor else { break };
            governor.guess_load(early_load.unwrap_or(0.0));
            match governor.decide(now) {
                Decision::Wait(ns) => return Duration::from_nanos(ns as u64),
                Decision::Attach { share, is_quick } => self.begin_burst(self.choose(share), is_quick),
                Decision::AdmitLate => self.programs.admit(admission::ADMIT_LATE),
                Decision::Drain => {
                    self.programs.admit(admission::ADMIT_NONE);
                    self.count_admitted(false);
                }
                Decision::Detach => {
                    self.detach_all();
                    self.window.traffic_since = None;
                    return Duration::ZERO;
                }
            }
        }
        Duration::MAX
    }
}
