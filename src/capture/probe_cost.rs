//! What our probes and interrupts cost on this host, as `calibrate` measures it.

use crate::model::EventId;
use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct ProbeCost {
    /// The time of one hit of a request probe, among the work of a proxy.
    pub hit_ns: f64,
    /// The time of one hit with nothing between it and the next, which is how `counted` is measured.
    pub bare_hit_ns: f64,
    /// What a hit costs on top, at an instruction that the kernel single-steps.
    pub step_ns: f64,
    /// The time of one sampling interrupt, without our program.
    pub interrupt_ns: f64,
    /// How much one hit adds to each counter, by the index of its event.
    pub counted: BTreeMap<EventId, f64>,
}

impl ProbeCost {
    /// The cost of our program on these numbers of context switches. It is too small to time on a live host, so it is
    /// estimated from a hit, whose program does much the same with no trap: a third of one for the target's threads,
    /// and a seventh for others, where it returns early.
    pub fn switches_ns(&self, of_others: u64, of_target: u64) -> f64 {
        self.bare_hit_ns * (of_others as f64 / 7.0 + of_target as f64 / 3.0)
    }
}
