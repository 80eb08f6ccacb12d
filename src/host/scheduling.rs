//! Sets the calling thread's CPU affinity and priority, and the NUMA node of its memory.

use crate::model::Unsupported;
use std::io;

/// Turns the return value of a system call into a result, with `errno` as the error.
fn checked(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn pin_to(cpu: u32) -> io::Result<()> {
    let mut mask = vec![0u64; cpu as usize / 64 + 1];
    mask[cpu as usize / 64] = 1 << (cpu % 64);
    // SAFETY: the mask has the stated size.
    checked(unsafe { libc::sched_setaffinity(0, mask.len() * 8, mask.as_ptr().cast()) })
}

/// The CPUs that the calling thread may use.
pub fn allowed_cpus() -> io::Result<Vec<u32>> {
    let mut mask = [0u64; 128];
    // SAFETY: the mask has the stated size.
    checked(unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) })?;
    Ok((0..64 * mask.len() as u32).filter(|cpu| mask[*cpu as usize / 64] >> (cpu % 64) & 1 == 1).collect())
}

/// Puts the pages on one NUMA node as they are first touched.
pub fn bind_to_node(memory: &mut [u8], node: u32) -> io::Result<()> {
    let mut mask = vec![0u64; node as usize / 64 + 2];
    mask[node as usize / 64] = 1 << (node % 64);
    // SAFETY: the range is ours, and the mask has the stated number of bits.
    checked(unsafe {
        libc::syscall(
            libc::SYS_mbind,
            memory.as_mut_ptr(),
            memory.len(),
            libc::MPOL_BIND,
            mask.as_ptr(),
            64 * mask.len(),
            0,
        ) as i32
    })
}

/// Takes the lowest real-time priority, which is above every ordinary task.
pub fn take_realtime_priority() -> io::Result<()> {
    // SAFETY: the parameter is valid for the call.
    checked(unsafe {
        libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 })
    })
}

/// Explains a failure to pin a thread or to give it real-time priority.
pub fn refused(error: io::Error) -> Unsupported {
    Unsupported::new(
        format!("evicting needs real-time priority on the target's CPUs ({error})"),
        "run with sudo, in a cgroup that has those CPUs and real-time bandwidth",
    )
}

/// Checks that real-time priority is allowed, on a short-lived thread so that the caller's stays as it is.
pub fn check_realtime() -> Result<(), Unsupported> {
    std::thread::spawn(take_realtime_priority).join().expect("it does not panic").map_err(refused)
}
