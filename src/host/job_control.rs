//! Deals with the two ways in which a terminal or a pipeline halts cachelens: Ctrl-Z, and blocked output.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, getpid, kill_process};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

static IS_STOP_PENDING: AtomicBool = AtomicBool::new(false);

/// While this guard lives, Ctrl-Z (SIGTSTP) does not stop the process until `stop_now` is called or the guard
/// is dropped.
pub struct DeferredStop {
    previous_handler: libc::sighandler_t,
}

fn set_handler(handler: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: the handler is one that was installed before, or `note_stop`, which only stores to an atomic.
    unsafe { libc::signal(libc::SIGTSTP, handler) }
}

extern "C" fn note_stop(_signal: libc::c_int) {
    IS_STOP_PENDING.store(true, SeqCst);
}

impl DeferredStop {
    pub fn begin() -> DeferredStop {
        DeferredStop { previous_handler: set_handler(note_stop as *const () as libc::sighandler_t) }
    }

    pub fn is_pending(&self) -> bool {
        IS_STOP_PENDING.load(SeqCst)
    }

    /// Stops the process as Ctrl-Z would have, and returns once it is continued.
    pub fn stop_now(&self) {
        let deferring_handler = set_handler(self.previous_handler);
        IS_STOP_PENDING.store(false, SeqCst);
        // SAFETY: `raise` takes no pointer.
        unsafe { libc::raise(libc::SIGTSTP) };
        set_handler(deferring_handler);
    }
}

impl Drop for DeferredStop {
    fn drop(&mut self) {
        if self.is_pending() {
            self.stop_now();
        }
        set_handler(self.previous_handler);
    }
}

/// Points standard output and standard error at `/dev/null`, each only if a write to it would block, and frees
/// the main thread from such a write. The process must have a handler for SIGTERM.
pub fn discard_blocked_output() {
    let Ok(null) = std::fs::File::options().write(true).open("/dev/null") else { return };
    for stream in [std::io::stdout().as_fd(), std::io::stderr().as_fd()] {
        if poll(&mut [PollFd::new(&stream, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0) {
            // SAFETY: both descriptors are open, and the standard one stays open.
            unsafe { libc::dup2(null.as_raw_fd(), stream.as_raw_fd()) };
            // A write that a signal interrupts is restarted, and looks its descriptor up again.
            let _ = kill_process(getpid(), Signal::TERM);
        }
    }
}
