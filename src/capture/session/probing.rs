//! Puts the request probes in and takes them out: for good, at the user's word, or in the governor's bursts.

use super::Session;
use super::window::TargetClock;
use crate::capture::governor::{Order, ProbeStatus, SHORTEST_ADMISSION_NS};
use crate::capture::probes::abandon_requests;
use crate::capture::programs::types::{admission, tally};
use crate::host::clock::{now_ns, process_cpu_ns, thread_cpu_ns};
use crate::model::{Loss, Pid};
use crate::target::process;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// What a process loses while its code is patched and restored is taken to be this many times the CPU time that the
/// attaching takes us.
const TARGET_LOSS: f64 = 1.0;
/// What each process loses on top without `uprobe_multi`, where detaching stalls it.
const SLOW_DETACH_NS: u64 = 60_000_000;

/// How long an experiment waits for the requests in flight, as it takes the probes or hands them back.
const LONGEST_DRAIN_NS: u64 = 100_000_000;

/// The processes that one burst probes.
pub struct Chosen {
    pids: BTreeSet<Pid>,
    /// Their share of the target's work.
    share: f64,
}

#[derive(Default)]
pub struct Probing {
    pub attached: bool,
    /// It is `None` while all processes are probed, present and future.
    chosen: Option<Chosen>,
    admitting_since_ns: Option<u64>,
    paused: bool,
    /// Whether an experiment has taken the probes from the governor.
    is_full: bool,
    /// What attaching and detaching have cost us and the target, since the recording began.
    attaching_ns: u64,
    has_traffic: bool,
    /// Whether each route that was seen since the last full burst began is slow, by the kernel's number for it.
    slow_routes: BTreeMap<u32, bool>,
}

impl Probing {
    fn is_chosen(&self, pid: Pid) -> bool {
        self.chosen.as_ref().is_none_or(|chosen| chosen.pids.contains(&pid))
    }

    pub fn note_time(&mut self, kernel_route: u32, wall_ns: u64) {
        *self.slow_routes.entry(kernel_route).or_default() |= wall_ns as f64 > SHORTEST_ADMISSION_NS;
    }
}

impl Session {
    /// Says why the process is not the proxy, if it isn't.
    pub(super) fn examine(&mut self, pid: Pid) -> Result<Option<String>> {
        let code = self.targets.code(pid);
        if code.is_empty() {
            return Ok(None);
        }
        let why = self.probes.identify(&self.programs, &mut self.routes, pid, &code)?;
        self.attach(pid).map(|()| why)
    }

    pub(super) fn examine_or_count(&mut self, pid: Pid) {
        if self.examine(pid).is_err() {
            self.window.lose(Loss::ProcessNotProbed, 1);
        }
    }

    /// Probes a new worker, and counts as lost what it did before its probes were in.
    pub(super) fn examine_newborn(&mut self, pid: Pid) {
        self.examine_or_count(pid);
        if self.probing.attached
            && self.probing.chosen.is_none()
            && self.probes.processes().any(|known| known == pid)
        {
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
        self.programs.follow_switches(true)?;
        self.probes
            .attach(&self.programs, pid)
            .or_else(|error| process::live_dir(pid).map_or(Ok(()), |_| Err(error)))
    }

    /// Picks workers at random, until they do `wanted` of the work.
    fn choose(&self, wanted: f64) -> Option<Chosen> {
        let load = |pid| (pid, self.targets.process(pid).map_or(0, |process| process.recent_cpu_ns) as f64);
        let mut workers: Vec<_> = self.probes.processes().map(load).collect();
        let all: f64 = workers.iter().map(|(_, load)| load).sum();
        fastrand::shuffle(&mut workers);
        let (mut chosen, mut sum) = (BTreeSet::new(), 0.0);
        for (pid, load) in workers.into_iter().filter(|&(_, load)| load > 0.0) {
            if sum < wanted * all {
                chosen.insert(pid);
                sum += load;
            }
        }
        (sum > 0.0).then_some(Chosen { pids: chosen, share: sum / all })
    }

    /// The share of the work that is probed.
    fn share(&self) -> f64 {
        self.probing.chosen.as_ref().map_or(1.0, |chosen| chosen.share)
    }

    /// Counts the time admitted so far, and goes on admitting or not.
    pub(super) fn count_admitted(&mut self, goes_on: bool) {
        let now = now_ns();
        let waits = self.governor.is_some() && !self.probing.has_traffic;
        if let Some(since_ns) = self.probing.admitting_since_ns {
            let share = self.share();
            *if waits { &mut self.window.idle_ns } else { &mut self.window.probed_ns } +=
                ((now - since_ns) as f64 * share) as u64;
            self.probing.admitting_since_ns = goes_on.then_some(now);
        }
    }

    /// Starts measuring requests, once the probes are in place. A new epoch makes each thread forget what it knew.
    pub(super) fn begin_admitting(&mut self) {
        self.programs.in_flight().iter().for_each(|count| count.store(0, SeqCst));
        self.programs.probes_settled().store(0, SeqCst);
        self.programs.admit(if self.governor.is_some() {
            admission::ADMIT_EARLY
        } else {
            admission::ADMIT_ALWAYS
        });
        self.programs.probe_epoch().fetch_add(1, SeqCst);
        self.probing.admitting_since_ns = Some(now_ns());
    }

    /// Puts the probes in the chosen processes, or with `None` in all of them, and gives the outcome for each.
    pub(super) fn attach_chosen(&mut self, chosen: Option<Chosen>) -> Vec<Result<()>> {
        self.probing.attached = true;
        self.probing.chosen = chosen;
        let pids: Vec<_> = self.probes.processes().filter(|&pid| self.probing.is_chosen(pid)).collect();
        pids.into_iter().map(|pid| self.attach(pid)).collect()
    }

    /// Attaches, bills that, and starts admitting requests. A quick burst only counts the routes that are slow.
    fn begin_burst(&mut self, chosen: Option<Chosen>, is_quick: bool) {
        for (&route, &is_slow) in &self.probing.slow_routes {
            if let Some(flag) = self.programs.untimed_routes().get(route as usize) {
                flag.store((is_quick && is_slow).into(), SeqCst);
            }
        }
        if !is_quick {
            self.probing.slow_routes.clear();
            self.forget_slowest();
        }
        let (before, before_ns) = (self.probe_status(), thread_cpu_ns());
        let outcomes = self.attach_chosen(chosen);
        let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
        self.window.lose(Loss::ProcessNotProbed, failed as u64);
        if self.governor.is_some() && self.routes_need_probes() && self.share() > 0.5 {
            self.samplers.set_bursting(true);
        }
        let own_ns = thread_cpu_ns() - before_ns;
        self.charge_attaching(own_ns, self.target_loss_ns(own_ns, outcomes.len()));
        self.begin_admitting();
        self.tell_governor_attached(before, is_quick);
    }

    /// What these processes lose to one burst's attaching and detaching, if the attaching took us `own_ns`.
    pub(super) fn target_loss_ns(&self, own_ns: u64, processes: usize) -> u64 {
        let stalls_ns = if self.programs.multi_attach { 0 } else { SLOW_DETACH_NS * processes as u64 };
        if processes == 0 { 0 } else { (own_ns as f64 * TARGET_LOSS) as u64 + stalls_ns }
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

    pub(super) fn detach_all(&mut self) {
        if !std::mem::take(&mut self.probing.attached) {
            return;
        }
        let before_ns = thread_cpu_ns();
        self.count_admitted(false);
        self.programs.probe_epoch().fetch_add(1, SeqCst);
        self.probes.detach_all();
        let _ = self.programs.follow_switches(false);
        self.samplers.set_bursting(false);
        let left = abandon_requests(&self.programs, |_| true);
        let now = now_ns();
        if self.governor.is_none() {
            self.window.lose(Loss::NoEnd, left.len() as u64);
        }
        for request in left.iter().filter(|_| self.governor.is_some()) {
            let unfinished =
                self.window.unfinished.entry(self.routes.index(&self.programs, request.route)).or_default();
            self.probing.note_time(request.route, now - request.start_ns);
            unfinished.requests += 1;
            unfinished.wall_ns += now - request.start_ns;
            // The first meter is CPU time, and its bit in `unknown` is set if a span of it was lost.
            unfinished.cpu_ns += if request.cost.unknown & 1 == 0 { request.cost.value[0] } else { 0 };
        }
        self.charge_attaching(thread_cpu_ns() - before_ns, 0);
        let now = self.probe_status();
        self.governor.iter_mut().for_each(|governor| governor.detached(now));
    }

    pub fn is_probing(&self) -> bool {
        !self.probing.paused
    }

    /// Takes the request probes out of the target's code, or lets them back. Sampling goes on.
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
        (self.probing.is_full, self.probing.has_traffic) = (true, true);
        self.begin_burst(None, false);
        self.programs.admit(admission::ADMIT_LATE);
    }

    /// Hands the probes back to the governor.
    pub(in crate::capture) fn end_full_probing(&mut self) {
        self.drain_and_detach();
        self.probing.is_full = false;
    }

    /// Lets the requests in flight end first, so that they are not counted as having outlasted their burst.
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

    pub(super) fn is_in_burst(&self) -> bool {
        self.probing.has_traffic
            && self
                .governor
                .as_ref()
                .is_some_and(|governor| governor.is_in_short_burst(self.elapsed_ns() as f64))
    }

    pub(super) fn probe_status(&self) -> ProbeStatus {
        let count = |which: tally| self.programs.tally(which.0);
        let switches_ns = self
            .probes
            .cost
            .switches_ns(count(tally::TALLY_OTHER_SWITCHES), count(tally::TALLY_TARGET_SWITCHES));
        // The count can pass below zero for a moment, if a request ends on one CPU as it is counted on another.
        let in_flight =
            |part: admission| (self.programs.in_flight()[part.0 as usize].load(SeqCst) as i32).max(0) as u32;
        ProbeStatus {
            now_ns: self.elapsed_ns() as f64,
            probing_ns: (count(tally::TALLY_PROBE_NS) + self.probing.attaching_ns) as f64 + switches_ns,
            early_in_flight: in_flight(admission::ADMIT_EARLY),
            late_in_flight: in_flight(admission::ADMIT_LATE),
            has_traffic: self.probing.has_traffic,
            // A quick burst counts a slow request as it starts, when it has no status yet.
            has_both_kinds: !self.splits_by_status()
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

    /// Does what the governor says, and returns how long it can be left alone.
    pub(super) fn govern(&mut self) -> Duration {
        while self.governor.is_some()
            && self.probes.proxy.is_some()
            && !self.probing.paused
            && !self.probing.is_full
        {
            self.look_for_traffic();
            let now = self.probe_status();
            let early_load =
                self.window.traffic_since.and_then(|then| self.read_target_clock().load_since(then));
            let Some(governor) = &mut self.governor else { break };
            governor.guess_load(early_load.unwrap_or(0.0));
            match governor.decide(now) {
                Order::Wait(ns) => return Duration::from_nanos(ns as u64),
                Order::Attach { share, is_quick } => self.begin_burst(self.choose(share), is_quick),
                Order::AdmitLate => self.programs.admit(admission::ADMIT_LATE),
                Order::Drain => {
                    self.programs.admit(admission::ADMIT_NONE);
                    self.count_admitted(false);
                }
                Order::Detach => {
                    self.detach_all();
                    self.window.traffic_since = None;
                    return Duration::ZERO;
                }
            }
        }
        Duration::MAX
    }
}
