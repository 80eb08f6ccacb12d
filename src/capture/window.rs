//! What user space counts for the window in progress.

use crate::host::Machine;
use crate::host::clock::process_cpu_ns;
use crate::model::Loss;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct OpenWindow {
    pub start_ns: u64,
    pub own_cpu_ns: Option<u64>,
    pub ticks: Option<(u64, u64)>,
    pub probed_ns: u64,
    pub losses: BTreeMap<Loss, u64>,
    pub exited: BTreeSet<u32>,
}

impl OpenWindow {
    pub fn new(start_ns: u64) -> OpenWindow {
        let (own_cpu_ns, ticks) = (process_cpu_ns(std::process::id()), Machine::this().cpu_ticks());
        OpenWindow { start_ns, own_cpu_ns, ticks, ..OpenWindow::default() }
    }

    pub fn lose(&mut self, loss: Loss, count: u64) {
        if count > 0 {
            *self.losses.entry(loss).or_default() += count;
        }
    }
}
