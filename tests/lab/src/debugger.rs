//! Holds a thread's debug registers, as a debugger does.

use perf_event_open_sys::bindings as sys;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

/// Holds every debug register of a thread that was free, until it is dropped.
pub struct DebugRegisters(Vec<OwnedFd>);

impl DebugRegisters {
    pub fn take(tid: u32) -> DebugRegisters {
        DebugRegisters(std::iter::from_fn(|| watchpoint(tid).ok()).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// Opens a watchpoint on an address that no program maps, so that it never fires.
fn watchpoint(tid: u32) -> io::Result<OwnedFd> {
    let mut attr = sys::perf_event_attr {
        size: size_of::<sys::perf_event_attr>() as u32,
        type_: sys::PERF_TYPE_BREAKPOINT,
        bp_type: sys::HW_BREAKPOINT_RW,
        ..Default::default()
    };
    (attr.config1, attr.config2) = (4096, 8);
    // SAFETY: `attr` is whole and states its size. A result of 0 or more is a descriptor that nothing else
    // owns.
    unsafe {
        match perf_event_open_sys::perf_event_open(
            &mut attr,
            tid as i32,
            -1,
            -1,
            sys::PERF_FLAG_FD_CLOEXEC.into(),
        ) {
            fd @ 0.. => Ok(OwnedFd::from_raw_fd(fd)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
