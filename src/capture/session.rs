//! One recording: sets everything up, follows the target, and hands out a batch for each window.

use super::counters::{self, Counters};
use super::l3_domains::L3Counters;
use super::ledger::Ledger;
use super::perf;
use super::plan::{Plan, Wanted};
use super::probes::{Attached, Probes, abandon_requests};
use super::programs::Programs;
use super::records::{Record, Ring};
use super::routes::Routes;
use super::samplers::Samplers;
use super::samples::Samples;
use super::targets::{Process, Targets};
use super::trial::{check_host, plan};
use super::uprobes::Closer;
use super::window::OpenWindow;
use crate::host::Machine;
use crate::host::clock::now_ns;
use crate::model::{Batch, Event, Host, Loss, Meta, Unsupported};
use crate::profiles::{Profiles, Proxy};
use crate::target::{HeldCommand, Selection, process};
use anyhow::{Result, bail};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// How long a command may take to load the library, or run the program, that has the symbols.
const SYMBOL_WAIT_NS: u64 = 2_000_000_000;

const LUA_POLL: Duration = Duration::from_millis(100);

pub struct Options {
    pub selection: Selection,
    pub wanted: Wanted,
    /// None to recognise one.
    pub proxy: Option<Proxy>,
    pub max_routes: u32,
    pub debug_dirs: Vec<std::path::PathBuf>,
}

/// Fields drop in order, so the probes come off before anything that they use.
pub struct Session {
    pub(super) probes: Probes,
    pub(super) samplers: Samplers,
    counters: Counters,
    l3: L3Counters,
    ring: Ring,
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
    pub(super) started_ns: u64,
    window: OpenWindow,
    /// None while the probes are detached.
    probing_since_ns: Option<u64>,
}

impl Session {
    /// Loads and calibrates, and touches no target yet.
    pub fn prepare(options: Options, host: &Host, profiles: &Profiles) -> Result<Session> {
        let machine = Machine::this();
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
        // Eight bytes each. A large Rust proxy needs about a million.
        let unwind_rows = if options.selection.is_open() { 8 << 20 } else { 3 << 20 };
        let programs = Programs::load(counters::shape(&plan, options.max_routes + 1, unwind_rows))?;
        programs.fill_meter().store(plan.fill_meter().unwrap_or(0), SeqCst);
        let cpus = machine.online_cpus();
        let mut counters = Counters::open(&plan, &programs, &cpus)?;
        let (routes, mut ledger) = (Routes::new(&programs), Ledger::new(&programs, &plan)?);
        let mut closer = Closer::default();
        let in_proxy = !options.proxy.as_ref().is_some_and(Proxy::is_custom);
        let cost = super::calibrate::measure(&programs, &ledger, &mut counters, &mut closer, in_proxy)?;
        ledger.take_tallies(&programs);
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
        samples.names.symbols.load_kernel();
        Ok(Session {
            targets: Targets::new(&programs)?,
            probes: Probes::new(options.proxy, &profiles.proxies, cost, closer),
            samplers: Samplers::open(&plan, &programs, &cpus)?,
            ring: Ring::new(&programs)?,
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
            started_ns: 0,
            window: OpenWindow::default(),
            probing_since_ns: None,
        })
    }

    /// Returns once the probes are live.
    pub fn start(&mut self) -> Result<()> {
        let mut not_found = None;
        if let Some(command) = &self.command {
            let (pid, path) = (command.pid, command.program.clone());
            self.program = path.file_name().unwrap_or_default().to_string_lossy().into();
            self.targets.adopt(&self.programs, pid);
            not_found = Some(format!("{} is not an ELF program", self.program));
            if let Some(binary) = self.targets.binaries.open(&path, &self.program)
                && let Attached::NotTheProxy(why) =
                    self.probes.attach(&self.programs, &mut self.routes, pid, &[binary])?
            {
                not_found = Some(why);
            }
        } else {
            // Twice, because a child forked during the first pass is in neither the list nor the kernel's table.
            for _ in 0..2 {
                self.adopt(self.selection.processes()?);
            }
            for pid in self.targets.pids() {
                not_found = not_found.or(self.attach(pid)?);
            }
            let named = self.probes.processes().min().or(self.targets.pids().first().copied());
            self.program = named.and_then(process::executable_name).unwrap_or_default();
        }

        self.targets.take_cpu_ns();
        self.l3.take();
        self.started_ns = now_ns();
        self.window = OpenWindow::new(self.started_ns);
        self.probing_since_ns = Some(self.started_ns);
        self.programs.probe_epoch().fetch_add(1, SeqCst);
        self.samplers.set_enabled(true);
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
                not_found = self.attach(pid)?.or(not_found);
            }
        }
        Ok(())
    }

    fn adopt(&mut self, pids: BTreeSet<u32>) -> Vec<u32> {
        let new: Vec<u32> = pids.into_iter().filter(|&pid| !self.targets.contains(pid)).collect();
        let refused = new.iter().filter(|&&pid| !self.targets.adopt(&self.programs, pid)).count();
        self.window.lose(Loss::ProcessTableFull, refused as u64);
        new
    }

    /// Says why the process is not the proxy, if it isn't.
    fn attach(&mut self, pid: u32) -> Result<Option<String>> {
        let code = self.targets.code(pid);
        if code.is_empty() {
            return Ok(None);
        }
        match self.probes.attach(&self.programs, &mut self.routes, pid, &code) {
            Ok(Attached::NotTheProxy(why)) => Ok(Some(why)),
            Err(error) if process::live_dir(pid).is_some() => Err(error),
            _ => Ok(None),
        }
    }

    fn attach_or_count(&mut self, pid: u32) {
        if self.probing_since_ns.is_some() && self.attach(pid).is_err() {
            self.window.lose(Loss::ProcessNotProbed, 1);
        }
    }

    pub fn is_probing(&self) -> bool {
        self.probing_since_ns.is_some()
    }

    /// Takes the request probes out of the target's code, or puts them back. Sampling goes on.
    pub fn set_probing(&mut self, on: bool) {
        match (self.probing_since_ns, on) {
            (Some(since_ns), false) => {
                self.programs.probe_epoch().fetch_add(1, SeqCst);
                self.window.probed_ns += now_ns() - since_ns;
                self.probing_since_ns = None;
                self.probes.detach_all();
                self.window.lose(Loss::NoEnd, abandon_requests(&self.programs, |_| true));
            }
            (None, true) => {
                self.programs.probes_settled().store(0, SeqCst);
                self.probing_since_ns = Some(0);
                self.targets.pids().into_iter().for_each(|pid| self.attach_or_count(pid));
                self.programs.probe_epoch().fetch_add(1, SeqCst);
                self.probing_since_ns = Some(now_ns());
            }
            _ => {}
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

    pub fn wait(&mut self, timeout: Duration) {
        self.receive(if self.targets.any_runs_lua() { timeout.min(LUA_POLL) } else { timeout });
    }

    /// Deals with what the kernel has sent, and returns the records that belong to an experiment.
    pub(super) fn receive(&mut self, timeout: Duration) -> Vec<Record> {
        let mut rest = Vec::new();
        for record in self.ring.take(timeout) {
            match record {
                Record::Sample(sample) => {
                    let pid = sample.head.pid;
                    if self.targets.refresh(&self.programs, pid, sample.head.code_pages) {
                        self.attach_or_count(pid);
                    }
                    let access = self.samples.access(&sample);
                    self.targets.look_for(pid, access.and_then(|access| access.address));
                    let route =
                        u32::try_from(sample.head.route).ok().map(|id| self.routes.index(&self.programs, id));
                    self.samples.add(
                        &sample,
                        access,
                        self.targets.process(pid).unwrap_or(&Process::default()),
                        route,
                        self.started_ns,
                    );
                }
                Record::Woke(woke) => {
                    self.samples.woke(woke.tid, woke.time_ns.saturating_sub(self.started_ns))
                }
                Record::Span(span) => {
                    let route =
                        u32::try_from(span.route).ok().map(|id| self.routes.index(&self.programs, id));
                    self.samples.span_ended(span.tid, span.span, route);
                }
                Record::Fork { pid, parent } => {
                    self.targets.forked(pid, parent);
                    self.attach_or_count(pid);
                }
                Record::Exec { pid } => {
                    self.samples.names.forget(pid);
                    self.targets.executed(&self.programs, pid);
                    self.attach_or_count(pid);
                }
                Record::Exit { pid, cpu_ns } => {
                    self.samples.names.forget(pid);
                    self.targets.exited(pid, cpu_ns);
                    self.probes.detach(pid);
                    self.window.exited.insert(pid);
                }
                Record::Request(_) | Record::Ran { .. } => rest.push(record),
            }
        }
        rest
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
    }

    pub fn close_window(&mut self) -> Batch {
        let batch = self.take_batch(false);
        let settled = batch.windows.iter().all(|window| window.probed_ns >= window.duration_ns);
        self.programs.probes_settled().store(settled.into(), SeqCst);
        self.counters.rotate(&self.programs);
        self.targets.free_unused_tables(&self.programs);
        if self.selection.is_open() {
            let joined = self.adopt(self.selection.processes().unwrap_or_default());
            joined.into_iter().for_each(|pid| self.attach_or_count(pid));
        }
        batch
    }

    pub fn finish(&mut self) -> Batch {
        self.samplers.set_enabled(false);
        self.set_probing(false);
        let batch = self.take_batch(true);
        self.l3.review(&mut self.plan.events);
        self.counters.review(&mut self.plan.events);
        self.samplers.review(&self.programs, &mut self.plan.events);
        batch
    }

    fn take_batch(&mut self, last: bool) -> Batch {
        let end_ns = now_ns();
        let mut window = self.ledger.take_tallies(&self.programs);
        window.l3 = self.l3.take();
        window.target_cpu_ns = Some(self.targets.take_cpu_ns());
        for _ in 0..if last { 2 } else { 1 } {
            for (id, costs) in self.ledger.take_routes(&self.programs) {
                window.routes.entry(self.routes.index(&self.programs, id)).or_default().merge(&costs);
            }
        }
        self.served |= !window.routes.is_empty();
        let mut open = std::mem::replace(&mut self.window, OpenWindow::new(end_ns));
        if !open.exited.is_empty() {
            let abandoned = abandon_requests(&self.programs, |pid| open.exited.contains(&pid));
            open.lose(Loss::NoEnd, abandoned);
        }
        if let Some(since_ns) = &mut self.probing_since_ns {
            open.probed_ns += end_ns - std::mem::replace(since_ns, end_ns);
        }
        open.losses.iter().for_each(|(&loss, count)| *window.losses.entry(loss).or_default() += count);
        window.start_ns = open.start_ns - self.started_ns;
        window.duration_ns = end_ns - open.start_ns;
        window.probed_ns = if self.probes.proxy.is_some() { open.probed_ns } else { 0 };
        window.own_cpu_ns = self.window.own_cpu_ns.zip(open.own_cpu_ns).map(|(now, then)| now - then);
        let ticks = self.window.ticks.zip(open.ticks).filter(|(now, then)| now.1 > then.1);
        window.utilisation =
            ticks.map(|(now, then)| now.0.saturating_sub(then.0) as f64 / (now.1 - then.1) as f64);

        self.wait(Duration::ZERO);
        if last {
            self.samples.wake_all(end_ns - self.started_ns);
        }
        let batch = self.samples.take(if last { u64::MAX } else { self.elapsed_ns() });
        Batch { routes: self.routes.names.take_fresh(), windows: vec![window], last, ..batch }
    }
}
