//! Reads the clocks that BPF and the scheduler use, in nanoseconds.

use crate::model::Pid;

fn read(clock: libc::clockid_t) -> Option<u64> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    let ok = unsafe { libc::clock_gettime(clock, &mut time) } == 0;
    ok.then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The monotonic time, on the same clock as `bpf_ktime_get_ns`.
pub fn now_ns() -> u64 {
    read(libc::CLOCK_MONOTONIC).expect("Linux has a monotonic clock")
}

/// The CPU time of all of a process's threads, while it exists.
pub fn process_cpu_ns(pid: Pid) -> Option<u64> {
    let mut clock = 0;
    // SAFETY: `clock` is a valid place for the result.
    (unsafe { libc::clock_getcpuclockid(pid.0 as i32, &mut clock) } == 0).then(|| read(clock))?
}

/// The CPU time of the calling thread.
pub fn thread_cpu_ns() -> u64 {
    read(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0)
}

/// The length of the kernel's timer tick, which is the resolution of its coarse clocks.
pub fn jiffy_ns() -> u32 {
    let mut resolution = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `resolution` is a valid place for the result.
    unsafe { libc::clock_getres(libc::CLOCK_MONOTONIC_COARSE, &mut resolution) };
    resolution.tv_nsec as u32
}
