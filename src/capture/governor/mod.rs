//! Decides when the probes go in and come out, so that all we cost stays under a share of the target's CPU time.
//!
//! It keeps an account. The target's CPU time pays in, and everything that we do draws on it. It only decides, and is
//! told the time, so a simulation can test it. Times are nanoseconds, and rates are nanoseconds for each nanosecond.
//!
//! A burst that waits for slow routes is dear, and so rare. It is paid off over time, and meanwhile quick bursts time
//! the other routes and only count the slow ones.

use crate::model::Budget;
use std::collections::VecDeque;

/// Leaves room for the error of the calibrated costs.
const AIM: f64 = 0.92;
/// One burst may spend what this much time pays in.
const HORIZON_NS: f64 = 15e9;
/// With many workers, fewer are probed so that a burst comes about this often.
const CYCLE_NS: f64 = 1e9;
/// Requests that start this early in a burst show how long it must last.
const EARLY_NS: f64 = 5e6;
/// A route with a request that takes longer than this is slow.
pub const SHORTEST_ADMISSION_NS: f64 = 15e6;
/// A burst's hits must cost at least this, and several times its attaching, or it would measure too little for its price.
const LEAST_SPEND_NS: f64 = 3e6;
const SPEND_OVER_ATTACHING: f64 = 3.0;
/// Closing a link takes a grace period.
const SHORTEST_GAP_NS: f64 = 150e6;
const LOOK_AGAIN_NS: f64 = 15e6;
const LONGEST_SLEEP_NS: f64 = 200e6;
const SLOWDOWNS: [u64; 4] = [1, 2, 4, 8];
const REMEMBERED_WINDOWS: usize = 5;

/// What one window cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bill {
    pub duration_ns: f64,
    /// Without what we added to it.
    pub target_ns: f64,
    /// Hits, the scheduler's program, attaching and detaching.
    pub probing_ns: f64,
    /// Interrupts, the sampling program, and naming the samples.
    pub sampling_ns: f64,
    pub other_ns: f64,
}

/// What can be read in the middle of a window.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub now_ns: f64,
    /// Since the recording began.
    pub probing_ns: f64,
    pub early_in_flight: u32,
    pub late_in_flight: u32,
    pub has_traffic: bool,
    /// Some routes are slow, and some are not.
    pub has_both_kinds: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Nothing to do for this long, unless a burst's last request ends.
    Wait(f64),
    /// With about this share of the workers.
    Attach {
        share: f64,
        is_quick: bool,
    },
    AdmitLate,
    Drain,
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Early,
    Late,
    Draining,
}

#[derive(Clone, Copy, Debug)]
struct Burst {
    phase: Phase,
    began: Reading,
    share: f64,
    is_quick: bool,
    attaching_ns: f64,
}

pub struct Governor {
    pub budget: Budget,
    end_ns: f64,
    /// As of the last window's end, which is `settled`.
    balance_ns: f64,
    settled: Reading,
    /// With the slowdown of sampling that each had.
    bills: VecDeque<(Bill, u64)>,
    /// The target's rate of CPU use.
    load: f64,
    pub slowdown: u64,
    burst: Option<Burst>,
    rested_ns: f64,
    /// For the last full burst and the last quick one: what it cost, and what it would have with every worker.
    last_ns: [(f64, f64); 2],
    /// When the last full burst ended.
    borrowed_ns: f64,
    /// The balance at which the next burst begins. It is random, so that bursts keep step with nothing.
    threshold_ns: f64,
    random: fastrand::Rng,
}

impl Governor {
    pub fn new(budget: Budget, end_ns: f64, random: fastrand::Rng) -> Governor {
        let (balance_ns, settled, bills, load, burst, rested_ns, last_ns, borrowed_ns, threshold_ns) =
            Default::default();
        Governor {
            budget,
            end_ns,
            balance_ns,
            settled,
            bills,
            load,
            slowdown: 1,
            burst,
            rested_ns,
            last_ns,
            borrowed_ns,
            threshold_ns,
            random,
        }
    }

    /// What was spent before this is the cost of starting, which no share of a short recording could cover.
    /// The first samples are the dearest to name, so they start slowly where the probes need the money.
    pub fn open_account(&mut self, now: Reading, starts_slowly: bool) {
        (self.settled, self.slowdown) = (now, if starts_slowly { SLOWDOWNS[2] } else { 1 });
    }

    /// Before the first window has been billed, or after one in which the target was idle.
    pub fn guess_load(&mut self, load: f64) {
        self.load = self.load.max(load);
    }

    fn income(&self) -> f64 {
        AIM * self.budget.share * self.load
    }

    fn counted_ns(&self, sampling_ns: f64) -> f64 {
        if self.budget.covers_sampling { sampling_ns } else { 0.0 }
    }

    /// The usual rate of what we cost with no probes, were sampling slowed by this much.
    fn upkeep(&self, slowdown: u64, with_the_rest: bool) -> Option<f64> {
        let rate = |(bill, then): &(Bill, u64)| {
            let rest_ns = if with_the_rest { bill.other_ns } else { 0.0 };
            (rest_ns + self.counted_ns(bill.sampling_ns) * *then as f64 / slowdown as f64) / bill.duration_ns
        };
        let mut rates: Vec<f64> = self.bills.iter().map(rate).collect();
        rates.sort_by(f64::total_cmp);
        rates.get(rates.len().checked_sub(1)? / 2).copied()
    }

    /// The rate at which money for bursts comes in.
    fn spare(&self) -> f64 {
        self.income() - self.upkeep(self.slowdown, true).unwrap_or(self.income() / 2.0)
    }

    fn balance(&self, now: &Reading) -> f64 {
        self.balance_ns + self.spare() * (now.now_ns - self.settled.now_ns)
            - (now.probing_ns - self.settled.probing_ns)
    }

    /// The most that a burst may spend from now on, and still be paid for by the end.
    fn credit(&self, now: &Reading) -> f64 {
        self.balance(now) + self.spare() * (self.end_ns - now.now_ns).min(HORIZON_NS)
    }

    /// The budget that would leave room for bursts, where this one leaves none.
    pub fn needed_share(&self) -> Option<f64> {
        let upkeep = self.upkeep(self.slowdown, true).filter(|_| self.bills.len() >= 3 && self.load > 0.0)?;
        (self.spare() * HORIZON_NS < LEAST_SPEND_NS)
            .then_some((2.0 * upkeep + LEAST_SPEND_NS / CYCLE_NS) / self.load)
    }

    /// Takes a window's bill. Sampling may use `sampling_part` of the budget, if it is ours to slow.
    pub fn settle(&mut self, bill: Bill, now: Reading, sampling_part: Option<f64>) {
        self.load = bill.target_ns / bill.duration_ns;
        self.bills.truncate(REMEMBERED_WINDOWS - 1);
        self.bills.push_front((bill, self.slowdown));
        let mut net_ns = self.income() * bill.duration_ns - bill.other_ns - self.counted_ns(bill.sampling_ns);
        if self.spare() < 0.0 {
            // Nothing could be cut, and a debt run up while the target idles would keep us from its next rush.
            net_ns = net_ns.max(0.0);
        }
        self.balance_ns = (self.balance_ns + net_ns - bill.probing_ns).min(self.income() * HORIZON_NS / 4.0);
        self.settled = now;
        if let Some(part) = sampling_part {
            // Speeding up needs a margin, or the rate would flap.
            let allowed = |slowdown| part * self.income() * if slowdown < self.slowdown { 0.8 } else { 1.0 };
            let fits =
                |&slowdown: &u64| self.upkeep(slowdown, false).is_some_and(|rate| rate <= allowed(slowdown));
            self.slowdown = SLOWDOWNS.into_iter().find(fits).unwrap_or(SLOWDOWNS[SLOWDOWNS.len() - 1]);
        }
    }

    /// `began` is from before the attaching, so that a burst pays for it.
    pub fn attached(&mut self, began: Reading, now: Reading, share: f64, is_quick: bool) {
        let attaching_ns = now.probing_ns - began.probing_ns;
        self.burst = Some(Burst {
            phase: Phase::Early,
            began: Reading { now_ns: now.now_ns, ..began },
            share,
            is_quick,
            attaching_ns,
        });
    }

    pub fn detached(&mut self, now: Reading) {
        if let Some(burst) = self.burst.take() {
            let spent_ns = now.probing_ns - burst.began.probing_ns;
            self.last_ns[usize::from(burst.is_quick)] = (spent_ns, spent_ns / burst.share);
            if !burst.is_quick {
                self.borrowed_ns = now.now_ns;
            }
            self.threshold_ns = spent_ns.min(self.spare().max(0.0) * CYCLE_NS) * (self.random.f64() - 0.5);
            self.rested_ns = now.now_ns + SHORTEST_GAP_NS * (1.0 + self.random.f64());
        }
    }

    pub fn is_in_short_burst(&self, now_ns: f64) -> bool {
        self.burst.is_some_and(|burst| now_ns - burst.began.now_ns < CYCLE_NS / 2.0)
    }

    pub fn decide(&mut self, now: Reading) -> Order {
        let Some(burst) = self.burst else { return self.between_bursts(&now) };
        let (age_ns, spent_ns) = (now.now_ns - burst.began.now_ns, now.probing_ns - burst.began.probing_ns);
        let least_ns = LEAST_SPEND_NS.max((1.0 + SPEND_OVER_ATTACHING) * burst.attaching_ns);
        let most_ns = (self.credit(&now) + spent_ns).max(2.0 * least_ns);
        let (next, order) = match burst.phase {
            // The first burst starts with the first traffic.
            Phase::Early if !now.has_traffic => {
                self.burst = Some(Burst { began: now, ..burst });
                return Order::Wait(LOOK_AGAIN_NS);
            }
            Phase::Early if age_ns < EARLY_NS => return Order::Wait(EARLY_NS - age_ns),
            Phase::Early => (Phase::Late, Order::AdmitLate),
            Phase::Late if age_ns < SHORTEST_ADMISSION_NS => {
                return Order::Wait(SHORTEST_ADMISSION_NS - age_ns);
            }
            Phase::Late => {
                // Draining costs as much as admitting, so a burst admits for as long as its slowest requests take.
                let worth_more = spent_ns < least_ns || now.early_in_flight > 0 && spent_ns < most_ns / 3.0;
                // A burst that has only some workers ends even so, to give the others their turn.
                let can_go_on = !burst.is_quick && burst.share >= 1.0 && self.balance(&now) > 0.0;
                if worth_more || can_go_on {
                    return Order::Wait((age_ns / 4.0).clamp(LOOK_AGAIN_NS / 3.0, LONGEST_SLEEP_NS / 4.0));
                }
                (Phase::Draining, Order::Drain)
            }
            Phase::Draining if now.early_in_flight + now.late_in_flight > 0 && spent_ns < most_ns => {
                return Order::Wait(LOOK_AGAIN_NS);
            }
            Phase::Draining => return Order::Detach,
        };
        self.burst = Some(Burst { phase: next, ..burst });
        order
    }

    /// What is still owed for the last full burst, if half of what comes in goes to that. It is all paid by the end.
    fn loan(&self, now: &Reading) -> f64 {
        let left_ns = self.last_ns[0].0 - self.spare() / 2.0 * (now.now_ns - self.borrowed_ns);
        if now.has_both_kinds { left_ns.min(self.spare() * (self.end_ns - now.now_ns)).max(0.0) } else { 0.0 }
    }

    fn between_bursts(&self, now: &Reading) -> Order {
        let (spare, loan_ns) = (self.spare(), self.loan(now));
        let affords = |kind: usize| {
            self.credit(now) >= self.last_ns[kind].0.min(spare * HORIZON_NS / 2.0).max(LEAST_SPEND_NS)
        };
        let is_quick = now.has_both_kinds && (loan_ns > 0.0 || !affords(0));
        if spare <= 0.0 || !affords(is_quick.into()) {
            return Order::Wait(LONGEST_SLEEP_NS);
        }
        let wait_ns =
            ((self.threshold_ns - self.balance(now) - loan_ns) / spare).max(self.rested_ns - now.now_ns);
        if wait_ns > 0.0 {
            return Order::Wait(wait_ns.max(LOOK_AGAIN_NS));
        }
        let with_all_ns =
            if is_quick && self.last_ns[1].1 > 0.0 { self.last_ns[1].1 } else { self.last_ns[0].1 };
        let purse_ns = spare * CYCLE_NS + self.balance(now).max(0.0) / 2.0;
        Order::Attach { share: (purse_ns / with_all_ns).min(1.0), is_quick }
    }
}

#[cfg(test)]
mod tests;
