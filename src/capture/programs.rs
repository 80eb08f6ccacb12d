//! Loads the BPF object, and gives access to its maps and global variables. The variables are documented
//! where they are declared, in `bpf/`.

use super::hooks::Hooks;
use super::plan::CacheWork;
use crate::host::{clock, kernel};
use crate::model::{EventId, Unsupported};
use crate::proxies::{Follower, Traffic};
use anyhow::Result;
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{ErrorKind, Link, MapCore, MapFlags, PrintLevel, ProgramInput, ProgramMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

#[allow(clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/cachelens.skel.rs"));
}
pub use skeleton::types;

/// Each CPU caches 2^12 look-ups in the unwind tables. The value must equal `RULE_CACHE_BITS` in
/// `bpf/unwind.h`.
const RULE_CACHE_BITS: u32 = 12;

/// The most copies of the histograms. A host with more L3 domains shares each copy among several, since a copy
/// takes up to 6 MB. It must equal `MAX_SHARDS` in `bpf/shared/limits.h`.
pub const MAX_SHARDS: usize = 16;
/// The most threads on which a cache experiment sets watchpoints at once. The largest CPU in `profiles/hosts`
/// has 384 hardware threads.
pub const MAX_WATCHED_THREADS: u32 = 512;
/// The most cache lines of code that an experiment tracks. They hold 4 MiB, which is many times the code that
/// a proxy runs for a request.
const MAX_CODE_LINES: u32 = 1 << 16;

/// The warnings of libbpf, which include the verifier's log when a program is refused.
static LIBBPF_LOG: Mutex<String> = Mutex::new(String::new());

/// The sizes and choices that are fixed when the programs load.
#[derive(Clone, Copy)]
pub struct LoadOptions {
    /// The number of meters, the quantities that each request is charged for: CPU time, then each counter.
    pub meters: u32,
    /// A bit for each meter whose counter is multiplexed with others on the hardware.
    pub rotating_meters: u32,
    /// The most routes (classes of requests) that get histograms, including the catch-all `(other)`.
    pub routes: u32,
    /// The capacity of the unwind table that all binaries share.
    pub unwind_rows: u32,
    pub off_cpu_event: Option<EventId>,
    /// The cache experiment's sampling event. The experiment's programs are loaded only if there is one.
    pub experiment_event: Option<EventId>,
    pub cache_work: CacheWork,
    /// The hooks whose programs are loaded.
    pub hooks: Hooks,
    /// The number of copies of the histograms and the ring buffer: one for each L3 domain, up to
    /// `MAX_SHARDS`.
    pub shards: u32,
}

/// A route name that has no number yet, with its costs: `struct candidate` in `bpf/shared/totals.h`.
#[repr(C)]
pub struct SharedCandidate {
    _hash: AtomicU32,
    pub requests: AtomicU32,
    pub cpu_ns: AtomicU64,
    _rival_hash: AtomicU64,
    _name: [AtomicU8; size_of::<types::route_name>()],
}
const _: () = assert!(size_of::<SharedCandidate>() == size_of::<types::candidate>());

pub struct Programs {
    pub skeleton: skeleton::CachelensSkel<'static>,
    pub load_options: LoadOptions,
    /// The number of possible CPUs, online or not.
    pub cpus: u32,
    /// Whether uprobes are attached with `uprobe_multi`, rather than one by one.
    pub multi_attach: bool,
    globals: *mut types::bss,
    _tracepoints: Vec<Link>,
}

/// Defines an accessor for each variable that the BPF programs read while they run.
macro_rules! globals {
    ($atomic:ident: $($name:ident),*) => {$(
        pub fn $name(&self) -> &$atomic {
            // SAFETY: the skeleton keeps `.bss` mapped, and Rust reaches this field only through this atomic.
            unsafe { $atomic::from_ptr(&raw mut (*self.globals).$name) }
        }
    )*};
}

/// Defines an accessor for each global array that is shared with the running BPF programs.
macro_rules! arrays {
    ($($name:ident: $atomic:ty),*) => {$(
        pub fn $name(&self) -> &[$atomic] {
            // SAFETY: the skeleton keeps `.bss` mapped, Rust reaches this array only through these atomics,
            // and an atomic has the layout of its integer.
            unsafe { &*(&raw const (*self.globals).$name as *const [_] as *const [$atomic]) }
        }
    )*};
}

impl Programs {
    pub fn load(options: LoadOptions) -> Result<Programs> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, |_, text| {
            LIBBPF_LOG.lock().into_iter().for_each(|mut log| log.push_str(&text));
        })));
        let multi_attach = super::multi_attach::works();
        Ok(Programs::try_load(options, multi_attach).map_err(explain)?)
    }

    fn try_load(options: LoadOptions, multi_attach: bool) -> libbpf_rs::Result<Programs> {
        let cpus = libbpf_rs::num_possible_cpus()? as u32;
        let LoadOptions { shards, hooks, .. } = options;
        let storage = Box::leak(Box::new(MaybeUninit::uninit()));
        let mut open = skeleton::CachelensSkelBuilder::default().open(storage)?;

        let constants = open.maps.rodata_data.as_deref_mut().expect("the programs have constants");
        constants.pid_namespace = kernel::pid_namespace();
        constants.meter_count = options.meters;
        constants.rotating_meters = options.rotating_meters;
        constants.off_cpu_event = options.off_cpu_event.map_or(u32::MAX, |event| event.0);
        constants.experiment_event = options.experiment_event.map_or(0, |event| event.0);
        constants.route_cap = options.routes;
        constants.cpu_count = cpus;
        constants.jiffy_ns = clock::jiffy_ns();
        constants.shard_count = shards;
        constants.loads_nginx = hooks.means.own_follower;
        constants.loads_exchanges = hooks.means.other_followers;
        constants.reads_running_time = kernel::reads_running_time();

        let columns = types::column::COLUMN_METERS.0 + options.meters;
        open.maps.cl_histograms.set_max_entries(2 * shards * options.routes * columns)?;
        open.maps.cl_sums.set_max_entries(2 * shards * options.routes)?;
        open.maps.cl_counters.set_max_entries(options.meters * cpus)?;
        open.maps.cl_weights.set_max_entries(2 * options.routes)?;
        open.maps.cl_routes.set_max_entries(options.routes)?;
        // The next two sizes are generous round figures for each CPU, with a floor for small hosts and a cap
        // on kernel memory. What does not fit is counted as a loss.
        open.maps.cl_requests.set_max_entries((cpus * 1024).clamp(1 << 14, 1 << 18))?;
        open.maps.cl_workers.set_max_entries((cpus * 32).clamp(1 << 10, 1 << 14))?;
        open.maps.cl_rows.set_max_entries(options.unwind_rows)?;
        open.maps.cl_rule_cache.set_max_entries(cpus << RULE_CACHE_BITS)?;
        open.maps.cl_asleep.set_max_entries(if options.off_cpu_event.is_some() { 1 << 16 } else { 1 })?;
        open.progs.cl_woke.set_autoload(options.off_cpu_event.is_some());
        let has_experiment = options.experiment_event.is_some();
        let if_experiment = |entries| if has_experiment { entries } else { 1 };
        open.maps.cl_surveys.set_max_entries(if_experiment(MAX_WATCHED_THREADS))?;
        open.maps.cl_surveyed.set_max_entries(if_experiment(MAX_WATCHED_THREADS))?;
        // Entries are never deleted, so the factor, a round figure, leaves room for the watched threads to
        // change. A thread that does not fit has its stack sampled at every touch, not once for each line.
        open.maps.cl_touched.set_max_entries(if_experiment(8 * MAX_WATCHED_THREADS))?;
        open.maps.cl_code.set_max_entries(if_experiment(MAX_CODE_LINES))?;
        open.progs.cl_survey.set_autoload(has_experiment);
        open.progs.cl_touch.set_autoload(has_experiment);
        open.progs.cl_site_multi.set_autoload(multi_attach);
        open.progs.cl_site.set_autoload(!multi_attach);
        open.progs.cl_arrival.set_autoload(hooks.arrivals);
        open.progs.cl_arrival_move.set_autoload(hooks.has_sockets());
        open.progs.cl_sleep.set_autoload(hooks.turns);
        open.progs.cl_tick.set_autoload(hooks.turns);
        open.progs.cl_task_read.set_autoload(hooks.turns);
        open.progs.cl_switch_move.set_autoload(hooks.has_sockets());
        open.progs.cl_read.set_autoload(hooks.has_sockets());
        open.progs.cl_write.set_autoload(hooks.has_sockets());
        open.progs.cl_close.set_autoload(hooks.means.other_followers);
        open.progs.cl_sweep.set_autoload(hooks.means.other_followers);
        open.progs.cl_move_multi.set_autoload(hooks.has_sockets() && multi_attach);
        open.progs.cl_move.set_autoload(hooks.has_sockets() && !multi_attach);

        let mut skeleton = open.load()?;
        let programs = &skeleton.progs;
        let tracepoints = [&programs.cl_fork, &programs.cl_exec, &programs.cl_exit];
        let _tracepoints = tracepoints
            .into_iter()
            .chain(options.off_cpu_event.map(|_| &programs.cl_woke))
            .map(|program| program.attach())
            .collect::<Result<_, _>>()?;
        let globals = std::ptr::from_mut(skeleton.maps.bss_data.take().expect("the programs have variables"));
        Ok(Programs { skeleton, load_options: options, cpus, multi_attach, globals, _tracepoints })
    }

    globals!(AtomicU64: quiet_since_ns, unnumbered_requests, unnumbered_cpu_ns, bar_ns);

    globals!(
        AtomicU32: active_meters,
        rotation,
        routes_used,
        live_half,
        probe_epoch,
        experiment_pid,
        evicting,
        admitting,
        cache_hit_ns,
        code_pid,
        tick_stride,
        fill_meter,
        stack_route_site,
        by_status,
        rules_need_host,
        route_rule_count,
        hook_entry_ns,
        route_depth,
        by_method,
        by_host,
        counts_unread,
        has_parser,
        expected_traffic,
        traffic_seen,
        routes_from_reads
    );

    arrays!(untimed_routes: AtomicU32, in_flight: AtomicU32, cpu_domains: AtomicU32, cpu_shards: AtomicU32, slowest: AtomicU64, proxy_filter: AtomicU8);

    /// The number of unfinished requests that began to be measured in this part of the burst (a period with
    /// the request probes attached).
    pub fn requests_in_flight(&self, part: types::admission) -> u32 {
        let shards = self.in_flight().chunks(self.in_flight().len() / MAX_SHARDS);
        let sum = shards.fold(0, |sum: u32, shard| sum.wrapping_add(shard[part.0 as usize].load(SeqCst)));
        // The sum can pass below zero for a moment, if a request ends on one CPU as it is counted on another.
        (sum as i32).max(0) as u32
    }

    /// Resets the latencies that a request must exceed for BPF to send it as one of its route's slowest.
    pub fn forget_slowest(&self) {
        let routes = self.slowest().chunks(self.slowest().len() / self.untimed_routes().len());
        routes
            .take(self.routes_used().load(SeqCst) as usize)
            .flatten()
            .for_each(|time| time.store(0, Relaxed));
    }

    /// The counts of cache lines of code that an experiment's timer has landed in: user, then kernel.
    pub fn code_lines(&self) -> [types::code_lines; 2] {
        // SAFETY: the skeleton keeps `.bss` mapped, and any bits are valid counts.
        unsafe { (&raw const (*self.globals).code_lines).read_volatile() }
    }

    /// The count and cost of the timer ticks of the survey, the part of an experiment that times reads of the
    /// target's memory to find which lines are cached.
    pub fn survey_ticks(&self) -> types::survey_ticks {
        // SAFETY: the skeleton keeps `.bss` mapped, and any bits are valid counts.
        unsafe { (&raw const (*self.globals).survey_ticks).read_volatile() }
    }

    /// Gives BPF the user's `--route` rules. Call this before any probe is attached.
    pub fn set_route_rules(&mut self, rules: &[types::route_rule]) {
        // SAFETY: the skeleton keeps `.bss` mapped, and no program reads a rule beyond the count, which is
        // still 0.
        let table = unsafe { &mut (*self.globals).route_rules };
        let count = table.iter_mut().zip(rules).map(|(place, rule)| *place = *rule).count();
        self.route_rule_count().store(count as u32, SeqCst);
    }

    /// Attaches the programs that watch for stalls.
    pub fn hook_turns(&self) -> Result<Vec<Link>> {
        attach_all([&self.skeleton.progs.cl_sleep, &self.skeleton.progs.cl_tick])
    }

    /// Attaches the program that notes the buffers into which async tasks read their requests.
    pub fn hook_task_reads(&self) -> Result<Vec<Link>> {
        attach_all([&self.skeleton.progs.cl_task_read])
    }

    /// Attaches the program on TCP reads that finds when their data arrived, if the kernel has the hook.
    pub fn hook_arrivals(&self) -> Result<Vec<Link>> {
        attach_all(self.load_options.hooks.arrivals.then_some(&self.skeleton.progs.cl_arrival))
    }

    /// Attaches the programs on context switches and socket calls that `follower` uses. A follower is a way
    /// to tell which request a socket call serves.
    pub fn hook_requests(&self, follower: Follower) -> Result<Vec<Link>> {
        let programs = &self.skeleton.progs;
        match follower {
            // A cache experiment's models are calibrated without the hook on reads.
            Follower::Nothing if self.load_options.cache_work == CacheWork::Experiment => {
                attach_all([&programs.cl_switch])
            }
            Follower::Nothing => {
                Ok(attach_all([&programs.cl_switch])?.into_iter().chain(self.hook_arrivals()?).collect())
            }
            _ => {
                let hooks = [
                    &programs.cl_switch_move,
                    &programs.cl_arrival_move,
                    &programs.cl_read,
                    &programs.cl_write,
                ];
                attach_all(
                    hooks.into_iter().chain((follower != Follower::Nginx).then_some(&programs.cl_close)),
                )
            }
        }
    }

    /// Ends the encrypted requests that were answered before this time, as `bpf/tls.h` explains.
    pub fn sweep(&self, answered_before_ns: u64) {
        if self.load_options.hooks.means.other_followers && self.has_seen(Traffic::Opaque) {
            self.quiet_since_ns().store(answered_before_ns, SeqCst);
            // The program takes no input, so running it can't fail.
            let _ = self.skeleton.progs.cl_sweep.test_run(ProgramInput::default());
        }
    }

    pub fn has_seen(&self, traffic: Traffic) -> bool {
        self.traffic_seen().load(SeqCst) >> traffic as u32 & 1 != 0
    }

    /// The names that are waiting for a route's number.
    pub fn candidates(&self) -> &[SharedCandidate] {
        // SAFETY: the skeleton keeps `.bss` mapped, and the two types have one layout. Rust reaches only the atomics.
        unsafe { &*(&raw const (*self.globals).candidates as *const [_] as *const [SharedCandidate]) }
    }

    /// Sets whether BPF measures the requests that start from now on, and how it counts them in flight.
    pub fn admit(&self, admission: types::admission) {
        self.admitting().store(admission.0, SeqCst);
    }

    /// The most instructions that the verifier went through for any one program.
    pub fn verified_instructions(&self) -> Option<u32> {
        let verified_by_fd = |fd: i32| {
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
            info.lines().find_map(|line| line.strip_prefix("verified_insns:")?.trim().parse().ok())
        };
        let loaded = self.skeleton.object().progs().filter(|program| program.autoload());
        loaded.filter_map(|program| verified_by_fd(program.as_fd().as_raw_fd())).max()
    }

    /// Reads the counter at `index` of `enum tally`, in total since loading and over all CPUs.
    pub fn tally(&self, index: u32) -> u64 {
        let found = self.skeleton.maps.cl_tallies.lookup_percpu(&index.to_ne_bytes(), MapFlags::ANY);
        found.into_iter().flatten().flatten().map(|bytes| bytemuck::pod_read_unaligned::<u64>(&bytes)).sum()
    }
}

fn attach_all<'p>(programs: impl IntoIterator<Item = &'p ProgramMut<'static>>) -> Result<Vec<Link>> {
    Ok(programs.into_iter().map(|program| program.attach()).collect::<Result<_, _>>().map_err(explain)?)
}

/// Turns a failure to load or attach a program into a cause and a remedy.
fn explain(error: libbpf_rs::Error) -> Unsupported {
    let log = LIBBPF_LOG.lock().map(|log| log.clone()).unwrap_or_default();
    let features = kernel::check_features();
    if log.contains("PROG LOAD LOG") && features.is_ok() {
        let saved = tempfile::Builder::new().prefix("cachelens-verifier-").suffix(".log").tempfile();
        let saved = saved.and_then(|file| std::fs::write(file.path(), &log).and(Ok(file.keep()?.1)));
        let place = saved.map_or("not saved".into(), |path| format!("in {}", path.display()));
        let fix = format!("please report it, with the log, which is {place}");
        Unsupported::new("this kernel's verifier refused our programs", fix)
    } else if error.kind() == ErrorKind::PermissionDenied {
        Unsupported::new(
            "the kernel refused to load BPF programs",
            "run with sudo, outside any sandbox that forbids bpf(2)",
        )
    } else if format!("{error:#}").contains("Too many open files") {
        super::perf::out_of_descriptors()
    } else if let Err(missing) = features {
        missing
    } else {
        Unsupported::new(
            format!("can't load the BPF programs: {error:#}"),
            "`cachelens doctor` checks this host",
        )
    }
}
