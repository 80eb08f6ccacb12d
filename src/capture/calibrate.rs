//! Measures what a probe hit and a sampling interrupt cost on this host, by probing our own process with the
//! real BPF programs.
//!
//! The kernel's BPF run-time statistics can't serve, because they leave out the trap, which is most of the
//! cost of a hit.

use super::counters::Counters;
use super::ledger::Ledger;
use super::perf::{self, PerfEvent};
use super::probe_cost::ProbeCost;
use super::programs::{Programs, types};
use super::uprobes::{self, LinkCloser};
use crate::host::clock::{now_ns, thread_cpu_ns};
use crate::model::{Accounting, Pid, RouteWindow, Unsupported};
use crate::target::{AddressSpace, Binaries};
use anyhow::{Context, Result, ensure};
use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use types::{action, key_source};

/// The number of entries that calibration takes at the start of the BPF map of sites (probed instructions).
pub const SITES: u32 = 5;
/// The number of dummy requests that are timed for each multiplexed group of counters. More would steady the
/// medians, and lengthen every start.
const DUMMY_REQUESTS: usize = 600;
/// Each dummy request calls `start`, `pause`, `end` and `close`.
const HITS_PER_REQUEST: f64 = 4.0;
/// The cap on the cost of a hit among a proxy's work, as a multiple of the cost of back-to-back hits. It is
/// the largest ratio that was observed, so a larger one is taken for a disturbed measurement.
const MAX_COLD_HIT_FACTOR: f64 = 2.3;
/// The number of measurements of which a median is taken.
const BATCHES: usize = 51;

/// Defines naked functions that do nothing, each from its x86-64 and its arm64 instructions.
macro_rules! markers {
    ($($name:ident: $x86:literal, $arm:literal;)*) => {$(
        #[unsafe(naked)]
        extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!($x86, "ret");
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!($arm, "ret");
        }
    )*};
}

// These are the functions that we probe. The first four begin as real functions do, and they differ so that
// no linker folds them. `stepped` begins with an instruction that the kernel must single-step.
markers! {
    start: "push rax; pop rax", "stp x29, x30, [sp, -16]!; add sp, sp, 16";
    pause: "push rcx; pop rcx", "stp x29, x30, [sp, -32]!; add sp, sp, 32";
    end: "push rdx; pop rdx", "stp x29, x30, [sp, -48]!; add sp, sp, 48";
    close: "push rsi; pop rsi", "stp x29, x30, [sp, -64]!; add sp, sp, 64";
    stepped: "test eax, eax", "cmp x0, x0";
}

/// Measures the costs of probe hits and interrupts. A program that is no proxy may be one tight loop, so
/// without `in_proxy` a hit is given its least cost, that of back-to-back hits.
pub fn measure(
    programs: &Programs,
    ledger: &Ledger,
    counters: &mut Counters,
    closer: &mut LinkCloser,
    in_proxy: bool,
) -> Result<ProbeCost> {
    let markers: [(extern "C" fn(), u32); SITES as usize] = [
        (start, action::ACTION_START.0 | action::ACTION_BACKDATE.0),
        (pause, action::ACTION_SUSPEND.0),
        (end, action::ACTION_END.0 | action::ACTION_LINGER.0),
        (close, action::ACTION_SUSPEND.0),
        (stepped, action::ACTION_SUSPEND.0),
    ];
    let space =
        AddressSpace::read(Pid::own(), &mut Binaries::default()).context("can't read /proc/self/maps")?;
    let mapping = space.find(start as *const () as u64).context("can't find our own code")?;
    let mut places = Vec::new();
    for (&(marker, actions), index) in markers.iter().zip(0..) {
        uprobes::write_site(
            programs,
            index,
            &types::site { actions, key_source: key_source::KEY_THREAD.0, ..Default::default() },
        )?;
        places.push(uprobes::ProbePoint {
            offset: mapping.file_offset(marker as *const () as u64),
            site: index,
        });
    }
    let links =
        uprobes::attach(programs, Accounting::Uprobes, Pid::own(), "/proc/self/exe".as_ref(), &places)
            .map_err(|error| {
                Unsupported::new(
                    format!("can't attach a uprobe: {error:#}"),
                    "run with sudo, on a kernel with CONFIG_UPROBE_EVENTS",
                )
            })?;

    // A dummy request does no work between its four hits, so all that it is charged is the cost of the hits.
    let mut costs = RouteWindow::default();
    programs.admit(types::admission::ADMIT_ALWAYS);
    programs.probe_epoch().fetch_add(1, SeqCst);
    for _ in 0..counters.turns() {
        close();
        (0..DUMMY_REQUESTS).for_each(|_| markers[..4].iter().for_each(|(marker, _)| marker()));
        ledger.take_routes(programs).iter().for_each(|(_, route)| costs.merge(route));
        counters.rotate(programs);
    }
    let busy_hit_ns = if in_proxy { hit_among_work_ns()? } else { 0.0 };
    let step_ns = (median_ns(stepped) - median_ns(close)).max(0.0);
    programs.probe_epoch().fetch_add(1, SeqCst);
    ledger.take_routes(programs);
    closer.close(links);

    let never_fired =
        || Unsupported::new("uprobes attach on this kernel and never fire", "boot another kernel");
    let bare_hit_ns = costs.cpu_ns.quantile(0.5).ok_or_else(never_fired)? / HITS_PER_REQUEST;
    let counted = costs
        .counters
        .iter()
        .filter_map(|(&event, all)| Some((event, all.quantile(0.5)? / HITS_PER_REQUEST)));
    Ok(ProbeCost {
        hit_ns: busy_hit_ns.clamp(bare_hit_ns, MAX_COLD_HIT_FACTOR * bare_hit_ns),
        bare_hit_ns,
        step_ns,
        // A hook that can't be timed gets a seventh of a hit, the estimate for the program that runs on
        // another thread's context switch.
        hook_ns: hook_ns(programs).unwrap_or(bare_hit_ns / 7.0),
        interrupt_ns: interrupt_ns()?,
        counted: counted.collect(),
    })
}

/// Times a hit between stretches of a proxy's kind of work: parsing, look-ups and system calls. In a proxy, a
/// hit finds its own code and data cold, and evicts the proxy's in turn, which can double its cost.
fn hit_among_work_ns() -> Result<f64> {
    /// The number of timings with the probes, and of timings without, chosen by judgement. More would steady
    /// the quartiles, and lengthen every start.
    const TIMINGS: usize = 61;
    let (sender, receiver) = UnixDatagram::pair()?;
    let (mut buffer, heap) = ([0; 8192], vec![1u8; 128 << 10]);
    let mut request = |probed: bool| {
        let before = thread_cpu_ns();
        for marker in [start, pause, end, close] {
            black_box(
                toml::from_str::<toml::Table>(black_box("host = 'a.example'\nrules = [{ id = 1 }]")).is_ok(),
            );
            let _ = sender.send(&buffer).and_then(|_| receiver.recv(&mut buffer));
            black_box(black_box(&heap).iter().step_by(64).fold(0, |sum, byte| sum ^ byte));
            black_box(std::fs::read("/proc/self/stat").is_ok());
            if probed {
                marker();
            }
        }
        (thread_cpu_ns() - before) as i64
    };
    // The first request of each pair only warms the caches.
    let mut warm_request = |probed| {
        request(probed);
        request(probed)
    };
    let (probed, unprobed): (Vec<_>, Vec<_>) =
        (0..TIMINGS).map(|_| (warm_request(true), warm_request(false))).unzip();
    // Being pre-empted on a busy host does not move the lower quartile.
    let lower_quartile = |mut times: Vec<i64>| {
        times.sort();
        times[times.len() / 4]
    };
    Ok((lower_quartile(probed) - lower_quartile(unprobed)) as f64 / HITS_PER_REQUEST)
}

/// The cost of one timer interrupt, from doing the same arithmetic with and without a fast timer of our own.
fn interrupt_ns() -> Result<f64> {
    /// The period is short so that many interrupts land in each timed loop.
    const PERIOD_NS: u64 = 100_000;
    /// At an ordinary rate an interrupt finds its code cold and evicts the target's, which is assumed to
    /// double its cost.
    const COLD_CACHE_FACTOR: f64 = 2.0;
    /// The number of pairs of loops, which is odd so that one is the median. It is a judgement: more would
    /// steady the median, and lengthen every start.
    const LOOP_PAIRS: usize = 21;
    let timer = PerfEvent::own_timer(PERIOD_NS)
        .map_err(|error| perf::explain(&error).within("can't sample CPU time"))?;
    let spin = |timed: bool| {
        timer.set_enabled(timed);
        let before = thread_cpu_ns();
        black_box(
            (0..200_000).fold(black_box(1u64), |x, _| (x ^ x >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15)),
        );
        (thread_cpu_ns() - before) as f64
    };
    let mut shares = [(); LOOP_PAIRS].map(|()| 1.0 - spin(false) / spin(true));
    shares.sort_by(f64::total_cmp);
    Ok(COLD_CACHE_FACTOR * PERIOD_NS as f64 * shares[shares.len() / 2].max(0.0))
}

/// The cost of one run of a hook (a BPF program on a kernel tracepoint) that finds nothing to do, from
/// reading a loopback connection with and without it.
///
/// A shared host's speed drifts by more than a hook costs, so the reads are timed against those of a Unix
/// socket, which do much the same work and have no hook.
fn hook_ns(programs: &Programs) -> Result<f64> {
    const READS: usize = 50;
    /// A loopback connection that takes this long is being dropped.
    const FIREWALL_TIMEOUT: Duration = Duration::from_millis(200);
    ensure!(programs.load_options.hooks.arrivals, "no hook is used");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let tcp_reader = TcpStream::connect_timeout(&listener.local_addr()?, FIREWALL_TIMEOUT)?;
    let (mut tcp_writer, caller) = listener.accept()?;
    ensure!(caller == tcp_reader.local_addr()?, "another program called first");
    let (unix_reader, mut unix_writer) = UnixStream::pair()?;
    // Three rounds of batches are timed below, and each read takes one byte.
    tcp_writer.write_all(&[0; 3 * BATCHES * READS])?;
    unix_writer.write_all(&[0; 3 * BATCHES * READS])?;
    let read_ns = |reader: &mut dyn Read| {
        let before = now_ns();
        (0..READS).for_each(|_| _ = reader.read(&mut [0]));
        (now_ns() - before) as f64 / READS as f64
    };
    let tcp_over_unix = || median(|| read_ns(&mut &tcp_reader) / read_ns(&mut &unix_reader));
    let without = tcp_over_unix();
    let _links = programs.hook_arrivals()?;
    Ok((tcp_over_unix() - without).max(0.0) * median(|| read_ns(&mut &unix_reader)))
}

fn median(mut measure: impl FnMut() -> f64) -> f64 {
    let mut values = [(); BATCHES].map(|()| measure());
    values.sort_by(f64::total_cmp);
    values[BATCHES / 2]
}

/// The median wall time of a call of `marker`.
fn median_ns(marker: extern "C" fn()) -> f64 {
    median(|| {
        let before = now_ns();
        marker();
        (now_ns() - before) as f64
    })
}
