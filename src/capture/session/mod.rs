//! One recording: sets everything up, follows the target, and hands out a batch for each window.

mod probing;
mod window;

use super::counters::{self, Counters};
use super::governor::Governor;
use super::l3_domains::L3Counters;
use super::ledger::Ledger;
use super::plan::{Plan, Wanted};
use super::probes::Probes;
use super::programs::Programs;
use super::records::{RawSample, Record, Ring};
use super::routes::Routes;
use super::samplers::Samplers;
use super::samples::Samples;
use super::targets::{Process, Targets};
use super::trial::{check_host, plan};
use super::uprobes::Closer;
use super::workers::Workers;
use super::{perf, slowest, tables};
use crate::host::Machine;
use crate::host::clock::{now_ns, process_cpu_ns, thread_cpu_ns};
use crate::host::privilege::{self, Capability};
use crate::host::sensors::Sensors;
use crate::model::units::figure;
use crate::model::{Budget, Event, Host, Loss, Meta, RouteRule, Unsupported};
use crate::profiles::{Profiles, Proxy};
use crate::target::{HeldCommand, Selection, process};
use anyhow::{Result, bail, ensure};
use probing::Probing;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use window::OpenWindow;

/// How long a command may take to load the library, or run the program, that has the symbols.
const SYMBOL_WAIT_NS: u64 = 2_000_000_000;

/// As in `bpf/records.h`, without `(other)`.
const MOST_ROUTES: u32 = 1024;

/// Without a budget and with one, since each waking costs.
const LUA_POLL: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(500)];

#[derive(Default)]
pub struct Options {
    pub selection: Selection,
    pub wanted: Wanted,
    /// None to recognise one.
    pub proxy: Option<Proxy>,
    pub max_routes: u32,
    pub route_rules: Vec<RouteRule>,
    pub by_status: bool,
    pub names_only: bool,
    pub debug_dirs: Vec<std::path::PathBuf>,
    /// None to probe every request.
    pub budget: Option<Budget>,
    /// Lets the governor spend early what it will have by the end.
    pub duration: Option<Duration>,
}

/// Fields drop in order, so the probes come off before anything that they use.
pub struct Session {
    pub(super) probes: Probes,
    pub(super) samplers: Samplers,
    counters: Counters,
    l3: L3Counters,
    ring: Ring,
    /// The experiment's records that arrived as a window was closing.
    unclaimed: Vec<Record>,
    ledger: Ledger,
    pub(super) programs: Programs,
    pub(super) routes: Routes,
    plan: Plan,
    targets: Targets,
    samples: Samples,
    selection: Selection,
    pub command: Option<HeldCommand>,
    program: String,
    served: bool,
    /// The threads on which a measured request has ended.
    pub(super) serving_threads: BTreeSet<u32>,
    pub(super) started_ns: u64,
    window: OpenWindow,
    windows_closed: u64,
    workers: Workers,
    sensors: Sensors,
    probing: Probing,
    governor: Option<Governor>,
    may_slow_sampling: bool,
    /// Set once the budget has proved too small.
    needed_share: Option<f64>,
    startup_cpu_ns: Option<u64>,
    prepared_at_cpu_ns: u64,
}

impl Session {
    /// Loads and calibrates, and touches no target yet.
    pub fn prepare(options: Options, host: &Host, profiles: &Profiles) -> Result<Session> {
        let (machine, prepared_at_cpu_ns) =
            (Machine::this(), process_cpu_ns(std::process::id()).unwrap_or(0));
        let command = match &options.selection {
            Selection::Command(words) => Some(HeldCommand::fork(words)?),
            _ => None,
        };
        perf::raise_descriptor_limit();
        let mut plan = plan(&machine, profiles, &options.wanted)?;
        check_host(&machine)?;
        if let Some(why) = &plan.events[0].unavailable {
            bail!(Unsupported(format!("can't sample CPU time: {why}")));
        }
        let unwind_rows = tables::rows_for(&options.selection);
        let routes = (options.max_routes + options.route_rules.len() as u32).min(MOST_ROUTES) + 1;
        let mut programs = Programs::load(counters::shape(&plan, routes, unwind_rows))?;
        programs.fill_meter().store(plan.fill_meter().unwrap_or(0), SeqCst);
        let cpus = machine.online_cpus();
        let mut counters = Counters::open(&plan, &programs, &cpus)?;
        let (routes, mut ledger) = (
            Routes::new(&mut programs, &options.route_rules, options.by_status),
            Ledger::new(&programs, &plan)?,
        );
        let mut closer = Closer::default();
        let in_proxy = !options.proxy.as_ref().is_some_and(Proxy::is_custom);
        let cost = super::calibrate::measure(&programs, &ledger, &mut counters, &mut closer, in_proxy)?;
        ledger.take_tallies(&programs, &cost);
        for (&event, &amount) in &cost.counted {
            let event = &mut plan.events[event as usize];
            let slower = if event.name == Event::CYCLES { cost.hit_ns / cost.bare_hit_ns } else { 1.0 };
            event.per_probe_hit = Some(amount * slower);
        }
        let mut l3 = L3Counters::default();
        if let Some(events) = &plan.l3_domains {
            let opened = L3Counters::open(&machine, events, &host.l3_domains);
            l3 = opened.0;
            plan.events.push(opened.1);
        }
        let mut samples = Samples::new(machine.cpu_id(), programs.shape.off_cpu_event);
        samples.names.symbols.debug_dirs = options.debug_dirs;
        samples.names.symbols.names_only = options.names_only;
        samples.names.symbols.load_kernel();
        let end_ns = options.duration.map_or(f64::INFINITY, |time| time.as_nanos() as f64);
        let may_slow_sampling = options.budget.is_some() && !options.wanted.chooses_sampling();
        Ok(Session {
            workers: Workers::new(&programs, host),
            sensors: Sensors::open(&machine, host.sockets),
            targets: Targets::new(&programs)?,
            probes: Probes::new(options.proxy, &profiles.proxies, cost, closer),
            samplers: Samplers::open(&plan, &programs, &cpus, may_slow_sampling)?,
            ring: Ring::new(&programs)?,
            unclaimed: Vec::new(),
            counters,
            ledger,
            programs,
            routes,
            plan,
            l3,
            samples,
            selection: options.selection,
            command,
            program: String::new(),
            served: false,
            serving_threads: BTreeSet::new(),
            started_ns: 0,
            window: OpenWindow::default(),
            windows_closed: 0,
            probing: Probing::default(),
            governor: options.budget.map(|budget| Governor::new(budget, end_ns, fastrand::Rng::new())),
            may_slow_sampling,
            needed_share: None,
            startup_cpu_ns: None,
            prepared_at_cpu_ns,
        })
    }

    /// Returns once the probes are live.
    pub fn start(&mut self) -> Result<()> {
        let mut not_found = None;
        if let Some(command) = &self.command {
            let (pid, path) = (command.pid, command.program.clone());
            self.program = path.file_name().unwrap_or_default().to_string_lossy().into();
            self.targets.adopt(&self.programs, pid);
            not_found = match self.targets.binaries.open(&path, &self.program) {
                Some(binary) => self.probes.identify(&self.programs, &mut self.routes, pid, &[binary])?,
                None => Some(format!("{} is not an ELF program", self.program)),
            };
        } else {
            // Twice, because a child forked during the first pass is in neither the list nor the kernel's table.
            for _ in 0..2 {
                self.adopt(self.selection.processes()?);
            }
            for pid in self.targets.pids() {
                not_found = not_found.or(self.examine(pid)?);
            }
            let named = self.probes.processes().min().or(self.targets.pids().first().copied());
            self.program = named.and_then(process::executable_name).unwrap_or_default();
            for process in self.probes.processes().chain(named).filter_map(|pid| self.targets.process(pid)) {
                self.samples.names.symbols.load(&process.space);
            }
        }

        // What the calibration left.
        self.ring
            .take(Duration::ZERO)
            .into_iter()
            .filter(|record| !matches!(record, Record::Slow(_)))
            .for_each(|record| drop(self.handle(record)));
        self.workers.take(&self.programs, false);
        self.forget_slowest();
        self.probing.attached = true;
        self.probes.processes().collect::<Vec<_>>().into_iter().try_for_each(|pid| self.attach(pid))?;
        self.targets.take_cpu_ns();
        self.l3.take();
        self.sensors.take(0);
        self.startup_cpu_ns = process_cpu_ns(std::process::id()).map(|ns| ns - self.prepared_at_cpu_ns);
        self.started_ns = now_ns();
        self.window = OpenWindow::new(self.started_ns);
        self.begin_admitting();
        let now = self.reading();
        if let Some(governor) = &mut self.governor {
            governor.open_account(now, self.may_slow_sampling && self.probes.proxy.is_some());
            self.samplers.slow_down(governor.slowdown);
        }
        self.tell_governor_attached(now, false);
        self.samplers.set_enabled(true);
        self.samplers.set_bursting(self.routes_need_probes());
        if let Some(command) = &mut self.command {
            command.release()?;
        }
        while self.probes.is_chosen_by_user() && self.probes.processes().next().is_none() {
            if self.command.is_none() || self.is_over() || self.elapsed_ns() > SYMBOL_WAIT_NS {
                bail!(not_found.unwrap_or("the target exited before it could be probed".into()));
            }
            self.wait(Duration::from_millis(2));
            for pid in self.targets.pids() {
                self.targets.executed(&self.programs, pid);
                not_found = self.examine(pid)?.or(not_found);
            }
        }
        ensure!(
            !self.splits_by_status() || self.probes.proxy.is_none() || self.probes.reads_status(),
            "{} does not show its statuses; leave out --by-status, or add the USDT marks and use --proxy usdt",
            self.program
        );
        Ok(())
    }

    /// In an experiment the budget is the request probes' alone, and the rest of what we do is not charged to it.
    fn is_experiment(&self) -> bool {
        self.programs.shape.experiment_event.is_some()
    }

    /// The processes that have request probes, or all of the target's if none has.
    pub(super) fn serving_processes(&self) -> Vec<u32> {
        Some(self.probes.processes().collect::<Vec<_>>())
            .filter(|pids| !pids.is_empty())
            .unwrap_or_else(|| self.targets.pids())
    }

    /// Counts CPU time that a watch cost the target outside our programs, for the account of our overhead.
    pub(super) fn charge(&mut self, ns: f64) {
        self.window.interrupts_ns += ns as u64;
    }

    fn splits_by_status(&self) -> bool {
        self.programs.by_status().load(SeqCst) != 0
    }

    /// Gives up every capability that the rest of a recording can do without, and that `more` does not name.
    pub fn drop_privileges(&self, more: &[Capability]) -> Result<()> {
        let others = [
            (self.command.is_some(), Capability::CAP_KILL),
            (!self.programs.multi_attach, Capability::CAP_SYS_ADMIN),
        ];
        privilege::keep_only(
            others.into_iter().filter(|other| other.0).map(|other| other.1).chain(more.iter().copied()),
        )
    }

    fn adopt(&mut self, pids: BTreeSet<u32>) -> Vec<u32> {
        let new: Vec<u32> = pids.into_iter().filter(|&pid| !self.targets.contains(pid)).collect();
        let refused = new.iter().filter(|&&pid| !self.targets.adopt(&self.programs, pid)).count();
        self.window.lose(Loss::ProcessTableFull, refused as u64);
        new
    }

    /// Whether a sample gets its route only while the probes are in, because its stack does not show its request.
    fn routes_need_probes(&self) -> bool {
        self.probes.proxy.is_some() && self.programs.stack_route_site().load(SeqCst) == 0
    }

    /// Makes input on standard input end a wait.
    pub fn wake_on_input(&mut self) {
        self.ring.wakes_on_input = true;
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

    pub fn processes(&self) -> usize {
        self.targets.pids().len()
    }

    /// Whether the last process has gone, and no other can take its place.
    pub fn is_over(&self) -> bool {
        self.processes() == 0 && !self.selection.is_open()
    }

    pub fn has_served(&self) -> bool {
        self.served
    }

    /// Returns early if there is work to do.
    pub fn wait(&mut self, timeout: Duration) {
        self.wait_for_records(timeout);
    }

    /// The same, and returns the records that belong to an experiment.
    pub(super) fn wait_for_records(&mut self, timeout: Duration) -> Vec<Record> {
        let lua = self.targets.any_runs_lua().then_some(LUA_POLL[usize::from(self.governor.is_some())]);
        let timeout = timeout.min(self.govern()).min(lua.unwrap_or(timeout));
        self.receive(timeout)
    }

    /// Deals with what the kernel has sent, and returns the records that belong to an experiment.
    pub(super) fn receive(&mut self, timeout: Duration) -> Vec<Record> {
        let records = self.ring.take(timeout);
        let before_ns = records.iter().any(|record| matches!(record, Record::Sample(_))).then(thread_cpu_ns);
        let mut rest = std::mem::take(&mut self.unclaimed);
        rest.extend(records.into_iter().filter_map(|record| self.handle(record)));
        self.window.own_sampling_ns += before_ns.map_or(0, |before_ns| thread_cpu_ns() - before_ns);
        rest
    }

    fn handle(&mut self, record: Record) -> Option<Record> {
        match record {
            Record::Sample(sample) => self.add_sample(*sample),
            Record::Woke(woke) => self.samples.woke(woke.tid, woke.time_ns.saturating_sub(self.started_ns)),
            Record::Span(span) => {
                let route = u32::try_from(span.route).ok().map(|id| self.routes.index(&self.programs, id));
                self.samples.span_ended(span.tid, span.span, route);
            }
            Record::Slow(raw) => {
                self.probing.note_time(raw.route, raw.wall_ns);
                let (route, ledger) = (self.routes.index(&self.programs, raw.route), &self.ledger);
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
        let pid = sample.head.pid;
        if self.targets.refresh(&self.programs, pid, sample.head.code_pages) {
            self.examine_or_count(pid);
        }
        let leaf = sample.frames.get(sample.head.kernel_frames as usize).copied().unwrap_or(0);
        if !self.targets.agrees(&self.programs, pid, leaf, sample.head.leaf_inode) {
            sample.forget_user_stack();
        }
        sample.head.period = self.samplers.true_period(sample.head.event, sample.head.period);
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

    /// Fills in what capture knows.
    pub fn describe(&self, meta: &mut Meta) {
        meta.program = self.program.clone();
        meta.proxy = self.probes.proxy.as_ref().map(|proxy| proxy.name.clone());
        meta.probe_hit_ns = meta.proxy.is_some().then_some(self.probes.cost.hit_ns);
        meta.events = self.plan.events.clone();
        meta.memory_stalls = self.plan.memory_stalls.clone();
        meta.l3_latency_unit = self.plan.l3_domains.as_ref().map(|events| events.latency_unit.clone());
        meta.notes = self.probes.notes.iter().chain(&self.targets.tables.notes).cloned().collect();
        meta.notes.extend(self.needed_share.map(|share| {
            format!("the budget is too small to go on measuring requests at this load; raise it with --budget {}%", figure((share * 100.0).min(100.0).ceil()))
        }));
        meta.budget =
            self.governor.as_ref().map(|governor| governor.budget).filter(|_| !self.is_experiment());
        (meta.startup_cpu_ns, meta.routes_need_probes) = (self.startup_cpu_ns, self.routes_need_probes());
    }
}
