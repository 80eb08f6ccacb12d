//! Reads the kernel's totals for each thread that serves requests.

use super::programs::{Programs, types};
use super::records::Plain;
use crate::model::{Host, Pid, Tid, WorkerWindow};
use libbpf_rs::{MapCore, MapFlags};
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

/// The totals as they were last read, by the bytes of their keys.
pub struct Workers(HashMap<Vec<u8>, types::worker>);

impl Workers {
    /// Tells the kernel each CPU's L3 domain. In its table, 0 means a CPU in no known domain.
    pub fn new(programs: &Programs, host: &Host) -> Workers {
        for domain in &host.l3_domains {
            let slots = domain.cpus.iter().filter_map(|&cpu| programs.cpu_domains().get(cpu as usize));
            slots.for_each(|slot| slot.store(domain.id + 1, Relaxed));
        }
        Workers(HashMap::new())
    }

    /// Each thread's work since the last call. An entry that has not changed is freed.
    pub fn take(&mut self, programs: &Programs, knows_waiting: bool) -> Vec<WorkerWindow> {
        let table = &programs.skeleton.maps.cl_workers;
        let before = std::mem::take(&mut self.0);
        let mut windows = Vec::new();
        for key in table.keys().take(table.max_entries() as usize).collect::<Vec<_>>() {
            let Ok(Some(bytes)) = table.lookup(&key, MapFlags::ANY) else { continue };
            let now = types::worker::from_bytes(&bytes);
            let then = before.get(&key).copied().unwrap_or_default();
            if now.requests <= then.requests {
                let _ = table.delete(&key);
                continue;
            }
            let types::worker_key { tid, domain } = Plain::from_bytes(&key);
            windows.push(WorkerWindow {
                pid: Pid(now.pid as u32),
                tid: Tid(tid),
                domain: domain.checked_sub(1),
                requests: now.requests - then.requests,
                cpu_ns: now.cpu_ns.saturating_sub(then.cpu_ns),
                running_ns: now.running_ns.saturating_sub(then.running_ns),
                runnable_ns: knows_waiting.then_some(now.runnable_ns.saturating_sub(then.runnable_ns)),
            });
            self.0.insert(key, now);
        }
        windows
    }
}
