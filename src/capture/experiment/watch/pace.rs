//! Decides when the watchpoints rest (are left unset), to keep their cost to the target within a limit.
//!
//! Interrupts are only part of that cost. On some CPUs, string instructions (`rep movs` and `rep stos`) work
//! a word at a time while any watchpoint is set, which can slow a proxy that moves large buffers by a fifth.
//! The time in those instructions is estimated from the ticks of the survey's timer, which samples the target
//! while it is watched.

use super::survey::TICK_NS;
use crate::capture::programs::types::survey_ticks;
use crate::model::units::ratio;

/// The hysteresis: watching stops once this much rest is owed, and resumes with this much to spare. A smaller
/// value would follow the limit more closely, and stop and start more often.
const HYSTERESIS_NS: f64 = 300e6;

/// How much the watch may cost.
#[derive(Clone, Copy)]
pub struct Allowance {
    /// The most that the watch may add, as a share of the target's CPU time.
    pub share: f64,
    /// Whether that is part of a recording's budget. Our own CPU time then counts too, and at least half of the
    /// time is left to the bursts in which requests are probed.
    pub is_of_budget: bool,
}

pub struct Pace {
    pub allowance: Allowance,
    /// The share of a string instruction's time that a watchpoint accounts for.
    string_penalty: f64,
    /// BPF's totals for the timer ticks that landed in the target: their number, how many were in string
    /// instructions, and the time that their handler took.
    ticks: survey_ticks,
    /// The time that the watchpoints' and the timers' interrupts have taken.
    interrupts_ns: f64,
    own_ns: f64,
    watched_ns: f64,
    rested_ns: f64,
    is_resting: bool,
}

impl Pace {
    pub fn new(allowance: Allowance, string_penalty: f64) -> Pace {
        Pace {
            allowance,
            string_penalty,
            ticks: Default::default(),
            interrupts_ns: 0.0,
            own_ns: 0.0,
            watched_ns: 0.0,
            rested_ns: 0.0,
            is_resting: false,
        }
    }

    /// Counts our own process's CPU time, which only a budget covers.
    pub fn charge_own(&mut self, ns: f64) {
        self.own_ns += ns;
    }

    /// What the watch has cost the target so far.
    pub fn target_cost_ns(&self) -> f64 {
        self.interrupts_ns + self.ticks.handler_ns as f64 + self.string_delay_ns()
    }

    /// The ticks of the survey's timer that have landed in the target.
    pub fn ticks(&self) -> u64 {
        self.ticks.count
    }

    pub fn charge_interrupts(&mut self, ns: f64) {
        self.interrupts_ns += ns;
    }

    /// Takes BPF's totals so far, and returns the nanoseconds that slowed string instructions have cost since
    /// the last call.
    pub fn count_ticks(&mut self, ticks: survey_ticks, interrupt_ns: f64) -> f64 {
        let before_ns = self.string_delay_ns();
        self.interrupts_ns += ticks.count.saturating_sub(self.ticks.count) as f64 * interrupt_ns;
        self.ticks = ticks;
        self.string_delay_ns() - before_ns
    }

    /// The CPU time that the target has lost so far to slowed string instructions.
    fn string_delay_ns(&self) -> f64 {
        (self.ticks.in_rep_instructions * TICK_NS) as f64 * self.string_penalty
    }

    /// `ns` as a share of the target's CPU time while watched. The floor on that time steadies the first
    /// estimates.
    fn share_of_time(&self, ns: f64) -> f64 {
        ns / ((self.ticks.count * TICK_NS) as f64).max(HYSTERESIS_NS)
    }

    /// The share of a watched thread's CPU time that it would not have spent unwatched, outside interrupts.
    pub fn slowdown(&self) -> f64 {
        self.share_of_time(self.string_delay_ns())
    }

    /// `slowdown` averaged over the whole run, watched or not. It is 0 if no request is timed during a watch.
    pub fn slowdown_of_requests(&self) -> f64 {
        let watched_share = ratio(self.watched_ns, self.watched_ns + self.rested_ns);
        watched_share.filter(|_| !self.allowance.is_of_budget).map_or(0.0, |share| share * self.slowdown())
    }

    /// The further rest that would bring the overhead of the whole run so far down to the limit.
    fn rest_owed_ns(&self) -> f64 {
        let in_target = self.share_of_time(self.target_cost_ns());
        let cost = in_target + self.share_of_time(self.own_ns);
        // What the watch adds is measured against the time that is left for the target's own work.
        let rest_share = cost / self.allowance.share - (1.0 - in_target);
        let least_share = if self.allowance.is_of_budget { 1.0 } else { f64::NEG_INFINITY };
        self.watched_ns * rest_share.max(least_share) - self.rested_ns
    }

    pub fn watched_for(&mut self, ns: u64) {
        self.watched_ns += ns as f64;
        self.is_resting |= self.rest_owed_ns() > HYSTERESIS_NS;
    }

    pub fn rested_for(&mut self, ns: u64) {
        self.rested_ns += ns as f64;
        self.is_resting &= self.rest_owed_ns() > -HYSTERESIS_NS;
    }

    pub fn rested_ns(&self) -> u64 {
        self.rested_ns as u64
    }

    /// Whether to rest. The watches in progress may then finish, and no other may begin.
    pub fn is_resting(&self) -> bool {
        self.is_resting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The overhead over a minute, for a target that loses `string_share` of its time while it is watched.
    fn overhead(limit: f64, string_share: f64) -> f64 {
        let (mut pace, mut ticks, mut added_ns) =
            (Pace::new(Allowance { share: limit, is_of_budget: false }, 1.0), survey_ticks::default(), 0.0);
        let steps = 60_000_000_000 / TICK_NS;
        for _ in 0..steps {
            if pace.is_resting() {
                pace.rested_for(TICK_NS);
                continue;
            }
            ticks.count += 1;
            ticks.in_rep_instructions = (ticks.count as f64 * string_share) as u64;
            added_ns += pace.count_ticks(ticks, 0.0);
            pace.watched_for(TICK_NS);
        }
        added_ns / ((steps * TICK_NS) as f64 - added_ns)
    }

    #[test]
    fn a_costly_watch_rests_down_to_its_limit_and_a_cheap_one_never_rests() {
        for string_share in [0.05, 0.2, 0.6] {
            assert!((overhead(0.03, string_share) - 0.03).abs() < 0.001, "{}", overhead(0.03, string_share));
        }
        assert!((overhead(0.03, 0.02) - 0.02 / 0.98).abs() < 1e-4);
        assert!((overhead(f64::INFINITY, 0.5) - 1.0).abs() < 1e-3);
    }
}
