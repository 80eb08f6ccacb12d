//! Owns all that is attached to the target processes and the host for one recording. A `Recorder` drives the
//! session.
//!
//! `setup` loads and starts the session, `receiving` handles records from BPF as they come, `probing`
//! attaches and detaches the request probes, and `window` turns each window (about a second of measurements)
//! into a batch for the file. `traffic` fits the probes to the proxy's protocols, `any_server` tries an
//! unknown program as an HTTP server, and `instruments` holds what is read once in each window.

mod any_server;
mod instruments;
mod probing;
mod receiving;
mod setup;
mod traffic;
mod window;

pub use setup::plan_events;

use super::contention::Contention;
use super::governor::Governor;
use super::plan::{CacheWork, EventOptions};
use super::probes::Probes;
use super::programs::Programs;
use super::records::Record;
use super::rings::Rings;
use super::routes::{RouteOptions, Routes};
use super::samplers::Samplers;
use super::samples::Samples;
use super::stalls::StallFinder;
use super::targets::Targets;
use crate::host::clock::now_ns;
use crate::host::privilege::{self, Capability};
use crate::model::units::figure;
use crate::model::{Accounting, Budget, Loss, Meta, Pid, Tid};
use crate::profiles::Proxy;
use crate::proxies::Traffic;
use crate::target::{AddressSpace, HeldCommand, Selection};
use anyhow::Result;
use instruments::Instruments;
use probing::Probing;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use window::OpenWindow;

#[derive(Default)]
pub struct Options {
    pub selection: Selection,
    pub wanted: EventOptions,
    /// The proxy to probe, or `None` to recognise one.
    pub proxy: Option<Proxy>,
    pub routes: RouteOptions,
    /// Whether requests are followed with uprobes even where they could be followed at their socket calls.
    pub uprobes_only: bool,
    /// Whether frames are named from symbol tables alone, without debug information.
    pub names_only: bool,
    pub debug_dirs: Vec<std::path::PathBuf>,
    /// The limit on overhead, or `None` to probe every request.
    pub budget: Option<Budget>,
    /// The planned length of the recording. Knowing it lets the overhead budget be spent ahead of time.
    pub duration: Option<Duration>,
    /// The length of a window, if it is not one second.
    pub window: Option<Duration>,
}

/// The state of one recording. Fields drop in order, so the probes are detached before anything that they use
/// is freed.
pub struct Session {
    pub(super) probes: Probes,
    pub(super) samplers: Samplers,
    instruments: Instruments,
    rings: Rings,
    /// A cache experiment's records that arrived as a window was closing, and that it has not yet been given.
    unclaimed: Vec<Record>,
    pub(super) programs: Programs,
    pub(super) routes: Routes,
    targets: Targets,
    samples: Samples,
    stalls: StallFinder,
    contention: Contention,
    selection: Selection,
    /// The command that we launch, if the target is one. It is held back until the probes are ready.
    pub command: Option<HeldCommand>,
    /// The name of the target's executable.
    program: String,
    /// Whether any measured request has ended.
    served: bool,
    /// Whether any request's route has been unreadable.
    has_unreadable_routes: bool,
    /// The count of probe hits when the target began to be tried as any HTTP server, if it has.
    hits_before_trial: Option<u64>,
    /// The threads on which a measured request has ended.
    pub(super) serving_threads: BTreeSet<Tid>,
    pub(super) started_ns: u64,
    window: OpenWindow,
    /// The length of a window.
    window_ns: u64,
    windows_closed: u64,
    probing: Probing,
    /// The scheduler that keeps overhead within the budget, or `None` if there is no budget.
    governor: Option<Governor>,
    /// Whether the governor may slow sampling: there is a budget, and the user chose no events or rate.
    may_slow_sampling: bool,
    /// The budget that would be enough, once the present one has proved too small.
    needed_share: Option<f64>,
    /// The end of the last window in which samples took their routes from what their async task last read.
    routes_from_reads_until_ns: u64,
    /// Our own CPU time from the start of `prepare` to the first window.
    startup_cpu_ns: Option<u64>,
    /// Our own CPU clock at the start of `prepare`.
    prepared_at_cpu_ns: u64,
}

/// Formats a share as a whole percentage, rounded up, without the per cent sign.
fn whole_percent_above(share: f64) -> String {
    figure((share * 100.0).min(100.0).ceil())
}

impl Session {
    /// Whether a cache experiment runs. The budget then leaves out the experiment's own work.
    pub(super) fn is_experiment(&self) -> bool {
        self.programs.load_options.cache_work == CacheWork::Experiment
    }

    /// The processes that have request probes, or all of the target's if none has.
    pub(super) fn serving_processes(&self) -> Vec<Pid> {
        Some(self.probes.processes().collect::<Vec<_>>())
            .filter(|pids| !pids.is_empty())
            .unwrap_or_else(|| self.targets.pids())
    }

    /// Adds to our overhead the CPU time that an experiment's interrupts cost the target outside our BPF
    /// programs.
    pub(super) fn charge_interrupts(&mut self, ns: f64) {
        self.window.interrupts_ns += ns as u64;
    }

    /// Notes what watchpoints have cost the target and our own process. They keep to a part of the budget of their
    /// own, so the governor is not billed for them.
    pub(super) fn note_watch_cost(&mut self, target_ns: f64, own_ns: f64) {
        self.window.watch_ns += target_ns as u64;
        self.window.own_watch_ns += own_ns as u64;
    }

    /// The mappings of a process, which are read again if they lack this address.
    pub(super) fn mappings_with(&mut self, pid: Pid, address: u64) -> Option<&AddressSpace> {
        self.targets.find_mapping(pid, Some(address));
        Some(&self.targets.process(pid)?.space)
    }

    fn splits_by_status(&self) -> bool {
        self.programs.by_status().load(SeqCst) != 0
    }

    /// Gives up every capability that the rest of a recording can do without, except `also_keep`.
    pub fn drop_privileges(&self, also_keep: &[Capability]) -> Result<()> {
        let to_end_the_command = self.command.is_some().then_some(Capability::CAP_KILL);
        let to_attach_singly = (!self.programs.multi_attach).then_some(Capability::CAP_SYS_ADMIN);
        privilege::keep_only(also_keep.iter().copied().chain(to_end_the_command).chain(to_attach_singly))
    }

    /// Starts following those of `pids` that are not yet targets, and returns them.
    fn adopt(&mut self, pids: BTreeSet<Pid>) -> Vec<Pid> {
        let new: Vec<Pid> = pids.into_iter().filter(|&pid| !self.targets.contains(pid)).collect();
        let refused = new.iter().filter(|&&pid| !self.targets.adopt(&self.programs, pid)).count();
        self.window.lose(Loss::ProcessTableFull, refused as u64);
        new
    }

    /// Whether a sample gets its route (class of requests) only while the probes are attached, because this
    /// proxy's stacks do not show their request, and nor do its reads.
    fn routes_need_probes(&self) -> bool {
        let ways = [self.programs.stack_route_site(), self.programs.routes_from_reads()];
        self.probes.proxy.is_some() && !self.is_on_trial() && ways.iter().all(|way| way.load(SeqCst) == 0)
    }

    /// Makes `wait` return as soon as standard input is readable.
    pub fn wake_on_input(&mut self) {
        self.rings.wakes_on_input = true;
    }

    pub fn scale_budget(&mut self, factor: f64) {
        if let Some(governor) = &mut self.governor {
            governor.budget.share = (governor.budget.share * factor).clamp(1e-4, 1.0);
            self.needed_share = None;
        }
    }

    pub fn elapsed_ns(&self) -> u64 {
        now_ns() - self.started_ns
    }

    /// The number of target processes.
    pub fn process_count(&self) -> usize {
        self.targets.pids().len()
    }

    /// Whether the last process has gone, and no other can take its place.
    pub fn is_over(&self) -> bool {
        self.process_count() == 0 && !self.selection.can_gain_processes()
    }

    /// Whether any measured request has ended.
    pub fn has_served(&self) -> bool {
        self.served
    }

    /// A note that something was given up, and that a budget `shortfall` times as large would have paid for it.
    fn ask_for_budget(&self, loss: &str, shortfall: f64) -> Option<String> {
        let enough = whole_percent_above(shortfall * self.governor.as_ref()?.budget.share);
        Some(format!("{loss}, to keep within the budget; raise it with --budget {enough}%"))
    }

    /// What this way of following requests can't tell, in general and of the traffic so far.
    fn limits_of(&self, accounting: Accounting) -> impl Iterator<Item = &'static str> {
        let is_by_bytes = matches!(accounting, Accounting::Tasks | Accounting::Traffic);
        let has_unread = is_by_bytes && self.has_unreadable_routes && self.programs.has_seen(Traffic::Opaque);
        let misses_streams = accounting == Accounting::Traffic && self.programs.has_seen(Traffic::Hidden);
        [
            has_unread.then_some(
                "some encrypted requests are in (other), since their text could not be read; a debug file or USDT marks would name them",
            ),
            misses_streams.then_some("its HTTP/2 requests are not measured; USDT marks would show them"),
            accounting.caveat(),
        ]
        .into_iter()
        .flatten()
    }

    /// Fills in the parts of the recording's metadata that the session knows.
    pub fn describe(&self, meta: &mut Meta) {
        meta.program = self.program.clone();
        meta.proxy =
            self.probes.proxy.as_ref().filter(|_| !self.is_on_trial()).map(|proxy| proxy.name.clone());
        meta.accounting = meta.proxy.as_ref().map(|_| self.probes.accounting()).unwrap_or_default();
        meta.probe_hit_ns = meta.proxy.is_some().then_some(self.probes.cost.hit_ns);
        self.instruments.describe(meta);
        self.targets.describe(meta);
        meta.notes = self.limits_of(meta.accounting).map(Into::into).collect();
        meta.notes.extend(self.probes.notes.iter().chain(&self.targets.tables.notes).cloned());
        meta.notes.extend(self.needed_share.map(|share| {
            format!("the budget is too small to go on measuring requests at this load; raise it with --budget {}%", whole_percent_above(share))
        }));
        meta.budget =
            self.governor.as_ref().map(|governor| governor.budget).filter(|_| !self.is_experiment());
        let watch = self.probes.stall_watch.as_ref();
        meta.watches_stalls = watch.is_some_and(|watch| watch.turns.shortfall.is_none());
        let shortfall = watch.and_then(|watch| watch.turns.shortfall);
        meta.notes.extend(
            shortfall.and_then(|factor| self.ask_for_budget("stalls went unwatched for a time", factor)),
        );
        meta.startup_cpu_ns = self.startup_cpu_ns;
        meta.routes_need_probes = self.routes_need_probes();
        meta.routes_without_probes_until_ns =
            if meta.routes_need_probes { self.routes_from_reads_until_ns } else { 0 };
    }
}
