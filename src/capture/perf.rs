//! Wraps `perf_event_open(2)` and its ioctls, and turns their errors into advice for the user.

use crate::host::event_spec::Encoding;
use crate::host::{Machine, privilege};
use crate::model::{Tid, Unsupported};
use perf_event_open_sys::bindings as sys;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};

pub use sys::perf_event_attr as Attr;

pub fn out_of_descriptors() -> Unsupported {
    Unsupported::new("this process may not open enough files", "raise the limit with `ulimit -n`")
}

pub fn pmu_is_silent() -> Unsupported {
    Unsupported::because("the PMU accepted it and then counted nothing on any CPU")
}

pub fn counters_are_taken() -> Unsupported {
    Unsupported::new("the PMU's counters are taken", "stop other profilers")
}

/// Returns the attributes that count the encoded event, with its enabled and running times.
pub fn attr(encoding: &Encoding) -> Attr {
    let mut attr = Attr { size: size_of::<Attr>() as u32, type_: encoding.pmu_type, ..Attr::default() };
    [attr.config, attr.config1, attr.config2] = encoding.config;
    attr.read_format = (sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
    // No other exclusion is ever set: IBS, `msr` and the uncore PMUs refuse them all.
    attr.set_exclude_user(encoding.exclude_user.into());
    attr.set_exclude_kernel(encoding.exclude_kernel.into());
    attr
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CounterValue {
    pub value: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

/// An open perf event, which is closed when dropped.
pub struct PerfEvent(File);

impl PerfEvent {
    /// Opens an event on one CPU, for all tasks.
    pub fn open(attr: Attr, cpu: u32, leader: Option<&PerfEvent>) -> io::Result<PerfEvent> {
        PerfEvent::open_for(attr, -1, cpu as i32, leader)
    }

    /// Opens a timer that interrupts the calling thread and records nothing.
    pub fn own_timer(period_ns: u64) -> io::Result<PerfEvent> {
        let mut attr =
            Attr { size: size_of::<Attr>() as u32, type_: sys::PERF_TYPE_SOFTWARE, ..Attr::default() };
        attr.config = sys::PERF_COUNT_SW_CPU_CLOCK.into();
        attr.sample_period = period_ns;
        PerfEvent::open_for(attr, 0, -1, None)
    }

    /// Opens an event that follows one thread from CPU to CPU. Thread 0 is the caller.
    pub fn on_thread(attr: Attr, tid: Tid, leader: Option<&PerfEvent>) -> io::Result<PerfEvent> {
        PerfEvent::open_for(attr, tid.0 as i32, -1, leader)
    }

    fn open_for(mut attr: Attr, thread: i32, cpu: i32, leader: Option<&PerfEvent>) -> io::Result<PerfEvent> {
        let group = leader.map_or(-1, PerfEvent::fd);
        let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attr` is whole and states its size. A result of 0 or more is a descriptor that nothing
        // else owns.
        unsafe {
            match perf_event_open_sys::perf_event_open(&mut attr, thread, cpu, group, flags) {
                fd @ 0.. => Ok(PerfEvent(File::from_raw_fd(fd))),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Starts or stops the event. On a group leader, the whole group starts or stops.
    pub fn set_enabled(&self, enabled: bool) {
        use perf_event_open_sys::ioctls::{DISABLE, ENABLE};
        // SAFETY: both ioctls take a perf descriptor and no pointer.
        unsafe { if enabled { ENABLE(self.fd(), 0) } else { DISABLE(self.fd(), 0) } };
    }

    /// Runs a BPF program at each overflow, for as long as the event is open.
    pub fn set_program(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: the request takes a descriptor and no pointer.
        checked(unsafe { perf_event_open_sys::ioctls::SET_BPF(self.fd(), program.as_raw_fd() as u32) })
    }

    /// Enables the event until its next overflow, at which the kernel disables it.
    pub fn enable_once(&self) -> io::Result<()> {
        // SAFETY: the request takes a count and no pointer.
        checked(unsafe { perf_event_open_sys::ioctls::REFRESH(self.fd(), 1) })
    }

    /// Changes the sampling period. For a hardware event that was opened with a frequency, the kernel takes
    /// `period` as the new frequency.
    pub fn set_period(&self, period: u64) {
        // SAFETY: the kernel reads one 64-bit value from the pointer.
        unsafe { libc::ioctl(self.fd(), sys::PERIOD as _, &period) };
    }

    /// Returns `None` for a pinned event that could not keep its counter.
    pub fn read(&self) -> Option<CounterValue> {
        let mut words = [0u64; 3];
        (&self.0).read_exact(bytemuck::cast_slice_mut(&mut words)).ok()?;
        Some(CounterValue { value: words[0], enabled_ns: words[1], running_ns: words[2] })
    }
}

fn checked(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Turns an error from `perf_event_open` into a cause and, where there is one, a remedy.
pub fn explain(error: &io::Error) -> Unsupported {
    match error.raw_os_error().unwrap_or(0) {
        libc::ENOENT | libc::ENODEV => Unsupported::because("this host's PMU does not have the event"),
        libc::EOPNOTSUPP => Unsupported::because("this host's PMU can't use the event in this way"),
        libc::EBUSY => Unsupported::new("the PMU is taken by another program", "stop other profilers"),
        libc::EACCES | libc::EPERM => privilege::why_events_are_refused(&Machine::this()),
        libc::EMFILE => out_of_descriptors(),
        _ => Unsupported::because(format!("the kernel refused the event: {error}")),
    }
}

/// Raises the soft limit on open files to the hard limit. Each event takes a descriptor on each CPU, which on
/// a large host is far above the usual soft limit.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
