//! Starts a session: loads the BPF programs, calibrates their cost, finds the target processes, and attaches
//! the request probes.

use super::instruments::Instruments;
use super::probing::Probing;
use super::window::OpenWindow;
use super::{Options, Session, traffic};
use crate::capture::contention::Contention;
use crate::capture::governor::Governor;
use crate::capture::hooks::Hooks;
use crate::capture::perf::{self, Attr};
use crate::capture::plan::{CacheWork, EventOptions, Plan};
use crate::capture::probes::Probes;
use crate::capture::programs::Programs;
use crate::capture::records::Record;
use crate::capture::rings::Rings;
use crate::capture::routes::Routes;
use crate::capture::samplers::Samplers;
use crate::capture::samples::Samples;
use crate::capture::stalls::StallFinder;
use crate::capture::targets::Targets;
use crate::capture::uprobes::LinkCloser;
use crate::capture::{counters, ledger, tables};
use crate::host::clock::{now_ns, process_cpu_ns, thread_cpu_ns};
use crate::host::{Machine, kernel};
use crate::model::{Host, Pid};
use crate::profiles::{Profiles, Proxy};
use crate::target::{HeldCommand, Selection, debug_file, process};
use anyhow::{Result, bail, ensure};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// How long a launched command may take to load the library, or run the program, that has the probed symbols.
/// A longer wait would allow slower starts, but delay the error for a wrong command.
const SYMBOL_WAIT_NS: u64 = 2_000_000_000;

const DEFAULT_WINDOW: Duration = Duration::from_secs(1);

/// Chooses the events to sample and to count, by trying each on one CPU.
pub fn plan_events(machine: &Machine, profiles: &Profiles, wanted: &EventOptions) -> Result<Plan> {
    let cpu = machine.online_cpus().first().copied().unwrap_or(0);
    let try_open =
        |attrs: &[Attr]| counters::open_group(attrs, cpu).map(drop).map_err(|error| perf::explain(&error));
    Plan::make(machine, profiles, wanted, &try_open)
}

/// Chooses which of the kernel's hooks a recording loads its programs for. `in_proxy` is false if the user
/// named the functions to probe, since the target may then be any program.
fn hooks_for(options: &Options, in_proxy: bool) -> Hooks {
    let mut hooks = Hooks::of_this_kernel().narrowed_to(&options.selection);
    // A cache experiment's models are calibrated with uprobes, and it stalls the workers itself.
    let is_experiment = options.wanted.cache_work == CacheWork::Experiment;
    hooks.turns &= in_proxy && !is_experiment;
    hooks.means.prefers_uprobes = is_experiment;
    hooks.means.own_follower &= in_proxy && !options.uprobes_only && !is_experiment;
    hooks.means.other_followers &= in_proxy && !options.uprobes_only;
    hooks
}

impl Session {
    /// Loads the BPF programs and calibrates the probes' cost, without touching the target processes.
    pub fn prepare(options: Options, host: &Host, profiles: &Profiles) -> Result<Session> {
        let machine = Machine::this();
        let prepared_at_cpu_ns = process_cpu_ns(Pid::own()).unwrap_or(0);
        let command = match &options.selection {
            Selection::Command(words) => Some(HeldCommand::fork(words)?),
            _ => None,
        };
        perf::raise_descriptor_limit();
        let plan = plan_events(&machine, profiles, &options.wanted)?;
        kernel::check_host(&machine)?;
        if let Some(why) = &plan.events[0].unavailable {
            bail!(why.clone().within("can't sample CPU time"));
        }

        let unwind_rows = tables::rows_for(&options.selection);
        let route_slots = options.routes.most_named() + 1;
        let in_proxy = !options.proxy.as_ref().is_some_and(Proxy::is_custom);
        let hooks = hooks_for(&options, in_proxy);
        let shards = ledger::shard_count(host);
        let mut programs =
            Programs::load(counters::load_options(&plan, route_slots, unwind_rows, hooks, shards))?;
        programs.fill_meter().store(plan.fill_meter().unwrap_or(0), SeqCst);
        let rings = Rings::new(&programs)?;
        let routes = Routes::new(&mut programs, &options.routes);
        let mut instruments = Instruments::open(plan, &programs, &machine, host)?;
        let mut closer = LinkCloser::default();
        let cost = instruments.calibrate(&programs, &mut closer, in_proxy)?;

        let mut samples = Samples::new(machine.cpu_id(), programs.load_options.off_cpu_event);
        let mut targets = Targets::new(&programs)?;
        targets.tables.debug_dirs = options.debug_dirs.clone();
        samples.names.symbols.debug_dirs = options.debug_dirs;
        samples.names.symbols.names_only = options.names_only;
        samples.names.symbols.load_kernel();
        let end_ns = options.duration.map_or(f64::INFINITY, |time| time.as_nanos() as f64);
        let may_slow_sampling = options.budget.is_some() && !options.wanted.chooses_sampling();
        let mut governor = options.budget.map(|budget| Governor::new(budget, end_ns, fastrand::Rng::new()));
        governor
            .iter_mut()
            .for_each(|governor| governor.reserved = options.wanted.cache_work.share_of_budget());
        Ok(Session {
            targets,
            probes: Probes::new(
                options.proxy,
                &profiles.proxies,
                cost,
                closer,
                traffic::assumed(options.budget.is_some()),
            ),
            samplers: Samplers::open(
                &instruments.plan,
                &programs,
                &machine.online_cpus(),
                may_slow_sampling,
            )?,
            rings,
            unclaimed: Vec::new(),
            instruments,
            programs,
            routes,
            samples,
            stalls: StallFinder::default(),
            contention: Contention::default(),
            selection: options.selection,
            command,
            program: String::new(),
            served: false,
            has_unreadable_routes: false,
            hits_before_trial: None,
            serving_threads: BTreeSet::new(),
            started_ns: 0,
            window: OpenWindow::default(),
            window_ns: options.window.unwrap_or(DEFAULT_WINDOW).as_nanos() as u64,
            windows_closed: 0,
            probing: Probing::default(),
            governor,
            may_slow_sampling,
            needed_share: None,
            routes_from_reads_until_ns: 0,
            startup_cpu_ns: None,
            prepared_at_cpu_ns,
        })
    }

    /// Finds the target and starts measuring it. Returns once the probes are live.
    pub fn start(&mut self) -> Result<()> {
        let why_not_proxy = self.adopt_target()?;
        self.try_as_any_server();
        self.look_at_traffic()?;
        self.instruments.ledger.take_tallies(&self.programs, &self.probes.cost);
        self.forget_calibration();
        let (chosen, before_ns) = (self.choose_for_first_burst(), thread_cpu_ns());
        let attached: Vec<()> = self.attach_chosen(chosen).into_iter().collect::<Result<_>>()?;
        self.open_first_window(self.target_loss_ns(thread_cpu_ns() - before_ns, attached.len()));
        if let Some(command) = &mut self.command {
            command.release()?;
        }
        self.wait_for_chosen_proxy(why_not_proxy)?;
        ensure!(
            !self.splits_by_status() || self.probes.proxy.is_none() || self.probes.reads_status(),
            "{} does not show its statuses; leave out --by-status, or add the USDT marks and use --proxy usdt",
            self.program
        );
        Ok(())
    }

    /// Starts following the target's processes. If one of them does not run the proxy, returns the reason.
    fn adopt_target(&mut self) -> Result<Option<String>> {
        if let Some(command) = &self.command {
            let (pid, path) = (command.pid, command.program.clone());
            self.program = path.file_name().unwrap_or_default().to_string_lossy().into();
            self.targets.adopt(&self.programs, pid);
            return match self.targets.binaries.open(&path, &self.program) {
                Some(binary) => {
                    debug_file::find(&binary, &self.targets.tables.debug_dirs, "");
                    self.probes.identify(&self.programs, &mut self.routes, pid, &[binary])
                }
                None => Ok(Some(format!("{} is not an ELF program", self.program))),
            };
        }
        // Two passes are needed, because a child that is forked during the first may be in neither the list
        // of processes nor the BPF map of targets.
        for _ in 0..2 {
            self.adopt(self.selection.processes()?);
        }
        let mut why_not_proxy = None;
        for pid in self.targets.pids() {
            why_not_proxy = why_not_proxy.or(self.examine(pid)?);
        }
        let main_pid = self.probes.processes().min().or(self.targets.pids().first().copied());
        self.program = main_pid.and_then(process::executable_name).unwrap_or_default();
        for process in self.probes.processes().chain(main_pid).filter_map(|pid| self.targets.process(pid)) {
            self.samples.names.symbols.load(&process.space);
        }
        Ok(why_not_proxy)
    }

    /// Discards the calibration's dummy requests, which are still in the ring buffers and the BPF maps.
    fn forget_calibration(&mut self) {
        for record in self.rings.take(Duration::ZERO) {
            if !matches!(record, Record::Slow(_)) {
                self.handle(record);
            }
        }
        self.instruments.forget_workers(&self.programs);
        self.programs.forget_slowest();
    }

    /// Starts every clock and count from now, and starts sampling.
    ///
    /// Our own cost of the first attaching counts as start-up, which is outside the overhead budget. The
    /// target's cost, `target_loss_ns`, is charged to the budget.
    fn open_first_window(&mut self, target_loss_ns: u64) {
        self.targets.take_cpu_ns();
        self.instruments.zero_host_readings();
        self.startup_cpu_ns = process_cpu_ns(Pid::own()).map(|ns| ns - self.prepared_at_cpu_ns);
        self.started_ns = now_ns();
        self.window = OpenWindow::new(self.started_ns);
        self.begin_admitting();
        let now = self.probe_status();
        if let Some(governor) = &mut self.governor {
            governor.open_account(now, self.may_slow_sampling && self.probes.proxy.is_some());
            self.samplers.slow_down(governor.slowdown);
        }
        self.charge_attaching(0, target_loss_ns);
        self.tell_governor_attached(now, false);
        self.samplers.set_enabled(true);
        self.samplers.set_bursting(self.routes_need_probes());
    }

    /// Waits until a process runs the proxy that the user chose, and fails if none does. A launched command
    /// may be a script that runs the proxy, or may load the probed functions from a library.
    fn wait_for_chosen_proxy(&mut self, mut why_not_proxy: Option<String>) -> Result<()> {
        while self.probes.is_chosen_by_user() && self.probes.processes().next().is_none() {
            if self.command.is_none() || self.is_over() || self.elapsed_ns() > SYMBOL_WAIT_NS {
                bail!(why_not_proxy.unwrap_or("the target exited before it could be probed".into()));
            }
            self.wait(Duration::from_millis(2));
            for pid in self.targets.pids() {
                self.targets.executed(&self.programs, pid);
                why_not_proxy = self.examine(pid)?.or(why_not_proxy);
            }
        }
        Ok(())
    }
}
