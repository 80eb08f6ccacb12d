//! Holds what our uprobes and sampling interrupts cost on this host, as `calibrate` measures it.

use super::programs::types::tally;
use crate::model::EventId;
use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct ProbeCost {
    /// The time of one hit of a request probe, among the work of a proxy.
    pub hit_ns: f64,
    /// The time of one hit when hits come back to back, which is also how `counted` is measured.
    pub bare_hit_ns: f64,
    /// The extra time of a hit at an instruction that the kernel single-steps.
    pub step_ns: f64,
    /// The time of one run of a program on a kernel hook that finds nothing to do.
    pub hook_ns: f64,
    /// The time of one sampling interrupt, without our program.
    pub interrupt_ns: f64,
    /// How much one hit adds to each counter, by the index of its event.
    pub counted: BTreeMap<EventId, f64>,
}

impl ProbeCost {
    /// Estimates what the programs cost that run on every context switch and socket call while requests are
    /// probed, given a way to read BPF's counts of their runs.
    ///
    /// A context switch is too rare in a tight loop to time, so its cost is estimated from a probe hit, whose
    /// program does much the same but needs a trap: a third of a hit for the target's threads, and a seventh for
    /// other threads, where the program returns early.
    pub fn host_wide_ns(&self, mut runs: impl FnMut(tally) -> u64) -> f64 {
        let hits =
            runs(tally::TALLY_OTHER_SWITCHES) as f64 / 7.0 + runs(tally::TALLY_TARGET_SWITCHES) as f64 / 3.0;
        self.bare_hit_ns * hits + self.hook_ns * runs(tally::TALLY_OTHER_SOCKET_CALLS) as f64
    }
}
