//! Counts the outcomes of an experiment's rounds, and decides whether enough of them were usable. A *round*
//! is one eviction, or one cycle through resctrl's allocations of L3.

use super::doubt::Doubt;
use crate::model::Method;
use schemars::JsonSchema;
use serde::Serialize;

/// The fewest timed evictions that give an answer. A bootstrap's interval means little with fewer.
const MIN_EVICTIONS: usize = 8;
/// The fewest resctrl cycles that give an answer. A cycle times every allocation, so fewer are needed.
const MIN_CYCLES: usize = 4;

/// The outcomes of an experiment's evictions or resctrl cycles.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Rounds {
    /// The evictions that were timed, or the cycles through resctrl's allocations.
    pub used: usize,
    /// The evictions after which stacks or lines were sampled, and so no request was timed.
    pub untimed: usize,
    /// The evictions that failed: the canary, a buffer of the profiler's own, stayed in cache.
    pub not_evicted: usize,
    /// The evictions during which the target ran.
    pub target_ran: usize,
    /// The evictions after which the target went on in another L3 domain.
    pub moved: usize,
    /// The evictions that were abandoned to keep within `--max-latency`.
    pub cut_short: usize,
    /// The evictions whose records from the kernel were partly lost.
    pub records_lost: usize,
    /// The evictions or allocations that had too few requests to time.
    pub too_few_requests: usize,
    /// The allocations at which the target's occupancy of L3 did not settle.
    pub unsettled: usize,
    /// The time for which the target was kept off its CPUs, in all.
    pub paused_ns: f64,
    pub longest_pause_ns: u64,
}

impl Rounds {
    pub fn add_pause(&mut self, pause_ns: u64) {
        self.paused_ns += pause_ns as f64;
        self.longest_pause_ns = self.longest_pause_ns.max(pause_ns);
    }

    /// Why the rounds are not enough for an answer, or `None` if they are enough. Where most evictions fail,
    /// the rest are not trusted, since they may have passed by chance.
    pub fn doubt(&self, method: Method) -> Option<Doubt> {
        let Rounds { used, untimed, not_evicted, target_ran, moved, too_few_requests, unsettled, .. } = *self;
        let needed = if method == Method::Evict { MIN_EVICTIONS } else { MIN_CYCLES };
        let evicted = used + untimed + too_few_requests;
        // The evictor reads more memory after its first failures, so a few failures do not yet show a cause.
        Some(if method == Method::Evict && evicted + not_evicted + target_ran + moved < needed {
            Doubt::TooFewRounds { used, needed }
        } else if not_evicted > evicted {
            Doubt::NotEvicted { evictions: not_evicted }
        } else if unsettled > used {
            Doubt::Unsettled { steps: unsettled }
        } else if used >= needed {
            return None;
        } else if target_ran > used {
            Doubt::TargetRan { evictions: target_ran }
        } else if moved > used {
            Doubt::Moved { evictions: moved }
        } else if too_few_requests > used {
            Doubt::TooFewRequests
        } else {
            Doubt::TooFewRounds { used, needed }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sweep_is_blamed_only_after_enough_evictions() {
        let doubt = |not_evicted| Rounds { not_evicted, ..Rounds::default() }.doubt(Method::Evict);
        assert_eq!(doubt(3), Some(Doubt::TooFewRounds { used: 0, needed: 8 }));
        assert_eq!(doubt(8), Some(Doubt::NotEvicted { evictions: 8 }));
    }
}
