//! Loads the BPF object, and reaches its maps and variables.

use crate::host::kernel;
use crate::model::{EventId, Unsupported};
use anyhow::Result;
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{ErrorKind, Link, MapCore, MapFlags, PrintLevel};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

#[allow(clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/cachelens.skel.rs"));
}
pub use skeleton::types;

/// Each CPU remembers 2^12 searches of the unwind tables, as in `bpf/unwind.h`.
const MEMO_BITS: u32 = 12;

/// The most threads that an experiment watches at once, which is more than Gen 13 runs.
pub const MOST_WATCHED_THREADS: u32 = 512;
/// These lines hold 4 MiB of code, which is many times what a proxy runs for a request.
const MOST_CODE_LINES: u32 = 1 << 16;

static LOG: Mutex<String> = Mutex::new(String::new());

/// The sizes and choices that are fixed when the programs load.
#[derive(Clone, Copy)]
pub struct LoadOptions {
    /// The number of things that each request is charged for: CPU time, and then the counters.
    pub meters: u32,
    /// A bit for each meter whose counter takes turns on the hardware.
    pub rotating_meters: u32,
    pub routes: u32,
    pub unwind_rows: u32,
    pub off_cpu_event: Option<EventId>,
    /// The index of the experiment's event. The watchpoints' programs are loaded only if there is one.
    pub experiment_event: Option<EventId>,
}

pub struct Programs {
    pub skeleton: skeleton::CachelensSkel<'static>,
    pub shape: LoadOptions,
    /// The number of possible CPUs, online or not.
    pub cpus: u32,
    pub shards: u32,
    pub multi_attach: bool,
    globals: *mut types::bss,
    _tracepoints: Vec<Link>,
    /// The link of the program that runs on every context switch of the host. It is attached only while the probes are.
    switch: Option<Link>,
}

/// Defines an accessor for each variable that the BPF programs read while they run.
macro_rules! globals {
    ($($name:ident),*) => {$(
        pub fn $name(&self) -> &AtomicU32 {
            // SAFETY: the skeleton keeps `.bss` mapped, and Rust reaches this field only through this atomic.
            unsafe { AtomicU32::from_ptr(&raw mut (*self.globals).$name) }
        }
    )*};
}

macro_rules! arrays {
    ($($name:ident: $atomic:ty),*) => {$(
        pub fn $name(&self) -> &[$atomic] {
            // SAFETY: as for a single variable, and an atomic is laid out as its integer is.
            unsafe { &*(&raw const (*self.globals).$name as *const [_] as *const [$atomic]) }
        }
    )*};
}

impl Programs {
    pub fn load(shape: LoadOptions) -> Result<Programs> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, |_, text| {
            LOG.lock().into_iter().for_each(|mut log| log.push_str(&text));
        })));
        let multi_attach = super::multi_attach::works();
        Ok(Programs::try_load(shape, multi_attach).map_err(explain)?)
    }

    fn try_load(shape: LoadOptions, multi_attach: bool) -> libbpf_rs::Result<Programs> {
        let cpus = libbpf_rs::num_possible_cpus()? as u32;
        let shards = (cpus / 32).clamp(1, 6);
        let storage = Box::leak(Box::new(MaybeUninit::uninit()));
        let mut open = skeleton::CachelensSkelBuilder::default().open(storage)?;

        let constants = open.maps.rodata_data.as_deref_mut().expect("the programs have constants");
        constants.pid_namespace = kernel::pid_namespace();
        constants.meter_count = shape.meters;
        constants.rotating_meters = shape.rotating_meters;
        constants.off_cpu_event = shape.off_cpu_event.map_or(u32::MAX, |event| event.0);
        constants.experiment_event = shape.experiment_event.map_or(0, |event| event.0);
        constants.route_cap = shape.routes;
        constants.cpu_count = cpus;
        constants.shard_count = shards;
        constants.reads_running_time = kernel::reads_running_time();

        let columns = types::column::COLUMN_METERS.0 + shape.meters;
        open.maps.cl_histograms.set_max_entries(2 * shards * shape.routes * columns)?;
        open.maps.cl_counters.set_max_entries(shape.meters * cpus)?;
        open.maps.cl_routes.set_max_entries(shape.routes)?;
        open.maps.cl_requests.set_max_entries((cpus * 1024).clamp(1 << 14, 1 << 18))?;
        open.maps.cl_workers.set_max_entries((cpus * 32).clamp(1 << 10, 1 << 14))?;
        open.maps.cl_rows.set_max_entries(shape.unwind_rows)?;
        open.maps.cl_memos.set_max_entries(cpus << MEMO_BITS)?;
        open.maps.cl_asleep.set_max_entries(if shape.off_cpu_event.is_some() { 1 << 16 } else { 1 })?;
        open.progs.cl_woke.set_autoload(shape.off_cpu_event.is_some());
        let watches = shape.experiment_event.is_some();
        let if_watching = |entries| if watches { entries } else { 1 };
        open.maps.cl_surveys.set_max_entries(if_watching(MOST_WATCHED_THREADS))?;
        open.maps.cl_surveyed.set_max_entries(if_watching(MOST_WATCHED_THREADS))?;
        open.maps.cl_touched.set_max_entries(if_watching(8 * MOST_WATCHED_THREADS))?;
        open.maps.cl_code.set_max_entries(if_watching(MOST_CODE_LINES))?;
        open.progs.cl_survey.set_autoload(watches);
        open.progs.cl_touch.set_autoload(watches);
        open.progs.cl_site_multi.set_autoload(multi_attach);
        open.progs.cl_site.set_autoload(!multi_attach);

        let mut skeleton = open.load()?;
        let programs = &skeleton.progs;
        let tracepoints = [&programs.cl_fork, &programs.cl_exec, &programs.cl_exit];
        let _tracepoints = tracepoints
            .into_iter()
            .chain(shape.off_cpu_event.map(|_| &programs.cl_woke))
            .map(|program| program.attach())
            .collect::<Result<_, _>>()?;
        let globals = std::ptr::from_mut(skeleton.maps.bss_data.take().expect("the programs have variables"));
        Ok(Programs { skeleton, shape, cpus, shards, multi_attach, globals, _tracepoints, switch: None })
    }

    globals!(
        active_meters,
        rotation,
        routes_used,
        live_half,
        probe_epoch,
        watched_pid,
        evicting,
        admitting,
        cache_hit_ns,
        code_pid,
        fill_meter,
        stack_route_site,
        by_status,
        rules_need_host,
        route_rule_count,
        probes_settled
    );

    arrays!(untimed_routes: AtomicU32, in_flight: AtomicU32, cpu_domains: AtomicU32, slowest: AtomicU64);

    /// The lines of code that ticks have landed in, for user code and then for the kernel's.
    pub fn code_lines(&self) -> [types::code_lines; 2] {
        // SAFETY: the skeleton keeps `.bss` mapped, and any bits are valid counts.
        unsafe { (&raw const (*self.globals).code_lines).read_volatile() }
    }

    pub fn survey_ticks(&self) -> types::survey_ticks {
        // SAFETY: as above.
        unsafe { (&raw const (*self.globals).survey_ticks).read_volatile() }
    }

    /// This must be called before any probe is attached.
    pub fn set_route_rules(&mut self, rules: &[types::route_rule]) {
        // SAFETY: the skeleton keeps `.bss` mapped, and no program reads a rule beyond the count, which is still 0.
        let table = unsafe { &mut (*self.globals).route_rules };
        let count = table.iter_mut().zip(rules).map(|(place, rule)| *place = *rule).count();
        self.route_rule_count().store(count as u32, SeqCst);
    }

    pub fn follow_switches(&mut self, on: bool) -> Result<()> {
        if on != self.switch.is_some() {
            self.switch = on.then(|| self.skeleton.progs.cl_switch.attach()).transpose().map_err(explain)?;
        }
        Ok(())
    }

    pub fn admit(&self, admission: types::admission) {
        self.admitting().store(admission.0, SeqCst);
    }

    /// The most instructions that the verifier went through for any one program.
    pub fn verified_instructions(&self) -> Option<u32> {
        let of = |fd: i32| {
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
            info.lines().find_map(|line| line.strip_prefix("verified_insns:")?.trim().parse().ok())
        };
        let loaded = self.skeleton.object().progs().filter(|program| program.autoload());
        loaded.filter_map(|program| of(program.as_fd().as_raw_fd())).max()
    }

    /// One of the programs' counters, in total since loading and over all CPUs.
    pub fn tally(&self, index: u32) -> u64 {
        let found = self.skeleton.maps.cl_tallies.lookup_percpu(&index.to_ne_bytes(), MapFlags::ANY);
        found.into_iter().flatten().flatten().map(|bytes| bytemuck::pod_read_unaligned::<u64>(&bytes)).sum()
    }
}

fn explain(error: libbpf_rs::Error) -> Unsupported {
    let log = LOG.lock().map(|log| log.clone()).unwrap_or_default();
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
