//! Reads the totals that BPF keeps for each worker, which here is a thread that serves requests. A worker has
//! separate totals for each L3 domain (set of CPUs that share an L3 cache) in which it ran.

use super::programs::{Programs, types};
use super::records::Plain;
use crate::model::{Host, Pid, Tid, WorkerWindow};
use libbpf_rs::{MapCore, MapFlags};
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

/// Each worker's totals as they were last read, by the bytes of its key in the BPF map.
pub struct Workers(HashMap<Vec<u8>, types::worker>);

impl Workers {
    /// Tells BPF each CPU's L3 domain. Ids are stored plus one, so that 0 means an unknown domain.
    pub fn new(programs: &Programs, host: &Host) -> Workers {
        for domain in &host.l3_domains {
            let slots = domain.cpus.iter().filter_map(|&cpu| programs.cpu_domains().get(cpu as usize));
            slots.for_each(|slot| slot.store(domain.id + 1, Relaxed));
        }
        Workers(HashMap::new())
    }

    /// Returns each thread's work since the last call, and deletes the map entries that did not change.
    pub fn take(&mut self, programs: &Programs, has_run_delay: bool) -> Vec<WorkerWindow> {
        let table = &programs.skeleton.maps.cl_workers;
        let last_totals = std::mem::take(&mut self.0);
        let mut windows = Vec::new();
        for key in table.keys().take(table.max_entries() as usize).collect::<Vec<_>>() {
            let Ok(Some(bytes)) = table.lookup(&key, MapFlags::ANY) else { continue };
            let current = types::worker::from_bytes(&bytes);
            let previous = last_totals.get(&key).copied().unwrap_or_default();
            if current.requests <= previous.requests {
                let _ = table.delete(&key);
                continue;
            }
            let types::worker_key { tid, domain } = Plain::from_bytes(&key);
            windows.push(WorkerWindow {
                pid: Pid(current.pid as u32),
                tid: Tid(tid),
                domain: domain.checked_sub(1),
                requests: current.requests - previous.requests,
                cpu_ns: current.cpu_ns.saturating_sub(previous.cpu_ns),
                running_ns: current.running_ns.saturating_sub(previous.running_ns),
                runnable_ns: has_run_delay
                    .then_some(current.runnable_ns.saturating_sub(previous.runnable_ns)),
            });
            self.0.insert(key, current);
        }
        windows
    }
}
