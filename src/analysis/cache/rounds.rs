//! What became of an experiment's rounds, and whether those that are left prove anything.

use crate::model::Method;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Rounds {
    /// The evictions that were timed, or the cycles through resctrl's allocations.
    pub used: usize,
    /// The evictions after which stacks or lines were sampled, and so no request was timed.
    pub untimed: usize,
    /// The evictions that left our own test data in cache.
    pub not_evicted: usize,
    /// The evictions during which the target ran.
    pub target_ran: usize,
    /// The evictions after which the target went on in another L3 domain.
    pub moved: usize,
    pub records_lost: usize,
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

    /// Why the rounds prove nothing. Where most evictions fail, the rest may have passed by chance.
    pub fn doubt(&self, method: Method) -> Option<String> {
        let Rounds { used, untimed, not_evicted, target_ran, moved, too_few_requests, unsettled, .. } = *self;
        let fewest = if method == Method::Evict { 8 } else { 4 };
        let evictions = used + untimed + not_evicted + target_ran + moved + too_few_requests;
        // The evictor sweeps harder after its first failures, so a handful of evictions show no cause.
        let too_few =
            || format!("only {used} rounds were usable, and {fewest} are needed; run for longer with -d");
        Some(if method == Method::Evict && evictions < fewest {
            too_few()
        } else if not_evicted > used + untimed + too_few_requests {
            format!(
                "{not_evicted} evictions left the canary in cache, so they prove nothing; try a larger --sweep"
            )
        } else if unsettled > used {
            format!("the target's occupancy of L3 did not settle at {unsettled} steps; use --method evict")
        } else if used >= fewest {
            return None;
        } else if target_ran > used {
            format!(
                "the target ran in the middle of {target_ran} evictions; it must not have real-time priority"
            )
        } else if moved > used {
            format!("the target left its L3 domain at {moved} evictions; pin it, or use --all-domains")
        } else if too_few_requests > used {
            "too few requests came in each round; send the target more traffic".into()
        } else {
            too_few()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sweep_is_blamed_only_after_enough_evictions() {
        let advice = |not_evicted| {
            Rounds { not_evicted, ..Rounds::default() }.doubt(Method::Evict).unwrap().to_string()
        };
        assert!(advice(3).contains("run for longer"));
        assert!(advice(8).contains("--sweep"));
    }
}
