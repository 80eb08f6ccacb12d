//! Holds the links that keep the request probes attached, and closes them if the recording stalls.
//!
//! A probe costs the target a trap for as long as its link is open. The recorder's thread closes links in
//! time, unless it is blocked, as on a full pipe or a terminal that Ctrl-S has stopped. A watchdog thread
//! then closes them instead.

use super::uprobes::LinkCloser;
use crate::host::clock::now_ns;
use crate::host::{job_control, privilege};
use crate::model::Pid;
use anyhow::Result;
use libbpf_rs::Link;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

/// How often the watchdog looks. Each wake-up counts against the overhead budget.
const WATCHDOG_PERIOD: Duration = Duration::from_secs(1);
/// The recording has stalled once this many looks in a row find the recorder's thread still away in its
/// caller's code. Writing a batch and drawing it take well under a second.
const LOOKS_FOR_STALL: u32 = 3;

#[derive(Default)]
struct Shared {
    by_process: HashMap<Pid, Vec<Link>>,
    /// The hooks on context switches and socket calls, which serve all the processes.
    host_wide: Option<Vec<Link>>,
    /// While the recorder's thread is away in its caller's code, how often the watchdog has found it so.
    looks_while_away: Option<u32>,
    /// When the watchdog closed the links, if the recorder has not yet been told.
    withdrawn_ns: Option<u64>,
}

pub struct Links {
    shared: Arc<Mutex<Shared>>,
    closer: LinkCloser,
    /// Dropping this sender ends the watchdog.
    watchdog: Option<mpsc::Sender<()>>,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Links {
    pub fn new(closer: LinkCloser) -> Links {
        Links { shared: Arc::default(), closer, watchdog: None }
    }

    pub fn has(&self, pid: Pid) -> bool {
        lock(&self.shared).by_process.contains_key(&pid)
    }

    pub fn insert(&mut self, pid: Pid, links: Vec<Link>) {
        lock(&self.shared).by_process.insert(pid, links);
    }

    /// Keeps the links that `attach` makes for the whole host, unless there are such links already.
    pub fn ensure_host_wide(&mut self, attach: impl FnOnce() -> Result<Vec<Link>>) -> Result<()> {
        let mut shared = lock(&self.shared);
        if shared.host_wide.is_none() {
            shared.host_wide = Some(attach()?);
        }
        Ok(())
    }

    /// Starts closing one process's links.
    pub fn close(&mut self, pid: Pid) {
        self.closer.close(lock(&self.shared).by_process.remove(&pid).unwrap_or_default());
    }

    /// Starts closing every link.
    pub fn close_all(&mut self) {
        let mut shared = lock(&self.shared);
        shared.host_wide = None;
        shared.by_process.drain().for_each(|(_, links)| self.closer.close(links));
    }

    pub fn wait_until_closed(&mut self) {
        drop(std::mem::take(&mut self.closer));
    }

    /// Starts the watchdog. Once `interrupted` is set, it also frees a recording that its output has blocked.
    pub fn start_watchdog(&mut self, interrupted: Arc<AtomicBool>) -> Result<()> {
        let (sender, receiver) = mpsc::channel();
        let shared = Arc::downgrade(&self.shared);
        std::thread::Builder::new().name("watchdog".into()).spawn(move || {
            // Closing a link takes no capability, and a new thread starts with all of its parent's.
            let _ = privilege::keep_exactly([].into_iter());
            while receiver.recv_timeout(WATCHDOG_PERIOD) == Err(RecvTimeoutError::Timeout) {
                if close_if_stalled(&shared).is_some() && interrupted.load(SeqCst) {
                    job_control::discard_blocked_output();
                }
            }
        })?;
        self.watchdog = Some(sender);
        Ok(())
    }

    /// Tells the watchdog whether the recorder's thread is in its caller's code, where it may block.
    pub fn set_away(&self, is_away: bool) {
        lock(&self.shared).looks_while_away = is_away.then_some(0);
    }

    /// Whether the watchdog has closed links since the last call of `take_withdrawal`.
    pub fn were_withdrawn(&self) -> bool {
        lock(&self.shared).withdrawn_ns.is_some()
    }

    /// When the watchdog closed links, if it has since the last call.
    pub fn take_withdrawal(&mut self) -> Option<u64> {
        lock(&self.shared).withdrawn_ns.take()
    }
}

/// Returns `None` unless the recording has stalled.
fn close_if_stalled(shared: &Weak<Mutex<Shared>>) -> Option<()> {
    let shared = shared.upgrade()?;
    let mut shared = lock(&shared);
    let looks = shared.looks_while_away.as_mut()?;
    *looks += 1;
    (*looks >= LOOKS_FOR_STALL).then_some(())?;
    if shared.host_wide.is_some() {
        shared.withdrawn_ns = Some(now_ns());
        shared.host_wide = None;
        // The lock is held until the links have closed, so that no process can be probed twice.
        let mut closer = LinkCloser::default();
        shared.by_process.drain().for_each(|(_, links)| closer.close(links));
    }
    Some(())
}
