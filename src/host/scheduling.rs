//! Where and when the calling thread runs.

use crate::model::Unsupported;
use std::io;

fn checked(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn pin_to(cpu: u32) -> io::Result<()> {
    let mut mask = vec![0u64; cpu as usize / 64 + 1];
    mask[cpu as usize / 64] = 1 << (cpu % 64);
    // SAFETY: the mask has the stated size.
    checked(unsafe { libc::sched_setaffinity(0, mask.len() * 8, mask.as_ptr().cast()) })
}

/// The lowest real-time priority, which is above every ordinary task.
pub fn take_realtime_priority() -> io::Result<()> {
    // SAFETY: the parameter is valid for the call.
    checked(unsafe {
        libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 })
    })
}

pub fn refused(error: io::Error) -> Unsupported {
    Unsupported(format!(
        "evicting needs real-time priority on the target's CPUs ({error}); run with sudo, in a cgroup that has those CPUs and real-time bandwidth"
    ))
}

pub fn check_realtime() -> Result<(), Unsupported> {
    std::thread::spawn(take_realtime_priority).join().expect("it does not panic").map_err(refused)
}
