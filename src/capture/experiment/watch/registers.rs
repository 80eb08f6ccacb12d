//! Sets one thread's debug registers, through a group of perf events.
//!
//! The kernel frees the registers when the descriptors close, so even `kill -9` leaves no watchpoint behind.

use crate::capture::perf::{self, Attr, PerfEvent};
use crate::model::{Pid, Tid, Unsupported, WATCHED_WORDS};
use crate::target::process;
use perf_event_open_sys::bindings as sys;
use std::io;
use std::os::fd::BorrowedFd;

/// The most that one debug register covers.
pub const WORD_BYTES: u64 = 8;
/// The thread ID by which `perf_event_open` means the calling thread.
const CALLING_THREAD: Tid = Tid(0);

/// The accesses that make a watchpoint fire.
#[derive(Clone, Copy, PartialEq)]
pub enum Trigger {
    ReadOrWrite,
    Write,
}

/// What one debug register is set to.
#[derive(Clone, Copy)]
pub struct Watchpoint {
    /// The address of the word.
    pub address: u64,
    pub trigger: Trigger,
}

impl Watchpoint {
    pub fn on_access(address: u64) -> Watchpoint {
        Watchpoint { address, trigger: Trigger::ReadOrWrite }
    }

    pub fn on_write(address: u64) -> Watchpoint {
        Watchpoint { address, trigger: Trigger::Write }
    }
}

pub struct Registers {
    tid: Tid,
    /// These are declared before `leader` so that they drop first. A watchpoint that outlived its leader
    /// would come on by itself.
    watchpoints: Vec<PerfEvent>,
    /// The group's leader, which counts context switches. While it is disabled, watchpoints join the group
    /// with no interrupt, and enabling it starts them all at one instant.
    leader: PerfEvent,
    /// The leader's totals at the start of the current watch.
    baseline: Activity,
}

/// What a thread did while its registers were set.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub cpu_ns: u64,
    /// The thread's context switches. The kernel clears the registers at each, and later sets them again.
    pub switches: u64,
}

fn disabled_attr(event_type: u32) -> Attr {
    let mut attr = Attr { size: size_of::<Attr>() as u32, type_: event_type, ..Attr::default() };
    attr.read_format = (sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
    attr.set_disabled(1);
    attr
}

impl Registers {
    pub fn open(tid: Tid) -> io::Result<Registers> {
        let attr = Attr {
            config: sys::PERF_COUNT_SW_CONTEXT_SWITCHES.into(),
            ..disabled_attr(sys::PERF_TYPE_SOFTWARE)
        };
        let leader = PerfEvent::on_thread(attr, tid, None)?;
        Ok(Registers { tid, watchpoints: Vec::new(), leader, baseline: Activity::default() })
    }

    /// Sets the watchpoints. Each fires once and runs `program`, at the next access to its
    /// word by the thread or by the kernel on its behalf.
    ///
    /// The events are new each time. Linux does not restart one that has reached its limit and is then moved.
    pub fn watch(&mut self, wanted: &[Watchpoint], program: Option<BorrowedFd>) -> io::Result<()> {
        let open = |&Watchpoint { address, trigger }| {
            let accesses =
                if trigger == Trigger::Write { sys::HW_BREAKPOINT_W } else { sys::HW_BREAKPOINT_RW };
            let mut attr = disabled_attr(sys::PERF_TYPE_BREAKPOINT);
            (attr.bp_type, attr.sample_period) = (accesses, 1);
            (attr.config1, attr.config2) = (address, WORD_BYTES);
            let watchpoint = PerfEvent::on_thread(attr, self.tid, Some(&self.leader))?;
            program.map_or(Ok(()), |program| watchpoint.set_program(program))?;
            watchpoint.enable_once().and(Ok(watchpoint))
        };
        self.watchpoints = wanted.iter().map(open).collect::<io::Result<_>>()?;
        self.leader.set_enabled(true);
        Ok(())
    }

    /// What the thread has done since `watch` was called.
    pub fn activity(&self) -> Activity {
        self.leader.read().map_or_else(Activity::default, |reading| Activity {
            cpu_ns: reading.running_ns.saturating_sub(self.baseline.cpu_ns),
            switches: reading.value.saturating_sub(self.baseline.switches),
        })
    }

    /// Frees the registers, and returns what the thread did while they were set.
    pub fn release(&mut self) -> Activity {
        self.leader.set_enabled(false);
        self.watchpoints.clear();
        let activity = self.activity();
        self.baseline.cpu_ns += activity.cpu_ns;
        self.baseline.switches += activity.switches;
        activity
    }
}

fn on_own_word(word: &u64) -> Watchpoint {
    Watchpoint::on_access(std::ptr::from_ref(word) as u64)
}

/// Measures the share of the time of a long `rep stosb` that is due to a watchpoint on unrelated memory.
#[cfg(target_arch = "x86_64")]
pub fn string_penalty() -> io::Result<f64> {
    let (mut buffer, unused) = ([0u8; 4096], [0u64; WATCHED_WORDS]);
    let mut clear_ns = || {
        let before_ns = crate::host::clock::now_ns();
        for _ in 0..16 {
            // SAFETY: the instruction writes exactly the buffer, and the direction flag is clear on entry to
            // any `asm!`.
            unsafe {
                std::arch::asm!("rep stosb", inout("rdi") buffer.as_mut_ptr() => _, inout("rcx") buffer.len() => _, in("al") 0u8);
            }
        }
        crate::host::clock::now_ns() - before_ns
    };
    let mut fastest_ns = || (0..9).map(|_| clear_ns()).min().unwrap_or(0) as f64;
    let (unwatched_ns, mut own) = (fastest_ns(), Registers::open(CALLING_THREAD)?);
    own.watch(&unused.each_ref().map(on_own_word), None)?;
    Ok((1.0 - unwatched_ns / fastest_ns().max(1.0)).max(0.0))
}

/// Only x86-64 has string instructions.
#[cfg(not(target_arch = "x86_64"))]
pub fn string_penalty() -> io::Result<f64> {
    Ok(0.0)
}

/// Explains an error from setting a watchpoint.
pub fn refused(error: &io::Error) -> Unsupported {
    match error.raw_os_error().unwrap_or(0) {
        libc::ENOSPC => Unsupported::because(format!(
            "fewer than {WATCHED_WORDS} debug registers are free, because a debugger or another profiler holds some, or the hypervisor offers too few"
        )),
        libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP => {
            Unsupported::because("this kernel has no hardware watchpoints")
        }
        _ => perf::explain(error).within("can't set a watchpoint"),
    }
}

/// Whether watchpoints fire on this host, and whether any thread of these processes has its registers free.
pub fn check_watchpoints(pids: impl IntoIterator<Item = Pid>) -> Result<(), Unsupported> {
    let mut words = [0u64; WATCHED_WORDS];
    let wanted = words.each_ref().map(on_own_word);
    let watch = |tid| Registers::open(tid).and_then(|mut open| open.watch(&wanted, None).and(Ok(open)));

    let own = watch(CALLING_THREAD).map_err(|error| refused(&error))?;
    // SAFETY: each pointer comes from a reference. The writes are volatile so that each word gets its own.
    words.iter_mut().for_each(|word| unsafe { std::ptr::from_mut(word).write_volatile(1) });
    if !own.watchpoints.iter().all(|watchpoint| watchpoint.read().is_some_and(|reading| reading.value > 0)) {
        return Err(Unsupported::because("the hypervisor accepts watchpoints and never fires them"));
    }

    // One thread is enough to try, since a debugger takes the registers of every thread of its process. The
    // busiest process is chosen, since an idle parent says nothing of its workers.
    let busiest = pids.into_iter().max_by_key(|&pid| process::stat(pid).map(|stat| stat.cpu_ticks));
    match busiest.map(|pid| watch(pid.main_thread())) {
        Some(Err(error)) if error.raw_os_error() != Some(libc::ESRCH) => Err(refused(&error)),
        _ => Ok(()),
    }
}
