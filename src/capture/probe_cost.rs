//! Holds what our uprobes and sampling interrupts cost on this host, as `calibrate` measures it.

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
    /// The time of one sampling interrupt, without our program.
    pub interrupt_ns: f64,
    /// How much one hit adds to each counter, by the index of its event.
    pub counted: BTreeMap<EventId, f64>,
}

impl ProbeCost {
    /// Estimates the cost of our `sched_switch` program, given the numbers of context switches that do not
    /// and that do involve a probed thread.
    ///
    /// The cost is too small to time on a live host, so it is estimated from a probe hit, whose program does
    /// much the same but needs a trap: a third of a hit for the target's threads, and a seventh for other
    /// threads, where the program returns early.
    pub fn switches_ns(&self, other_switches: u64, target_switches: u64) -> f64 {
        self.bare_hit_ns * (other_switches as f64 / 7.0 + target_switches as f64 / 3.0)
    }
}
