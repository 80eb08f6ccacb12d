//! Decides when the probes go in and come out, so that all we cost stays under a share of the target's CPU time.
//!
//! A burst is one spell with the probes in. The governor keeps a token bucket of CPU time: the target's own CPU time
//! fills it at the budget's share, and everything that we do draws on it. It only decides, and is told the time, so a
//! simulation can test it. Times are nanoseconds, and rates are nanoseconds for each nanosecond.
//!
//! A full burst waits for slow routes, so it is dear and rare. It is paid off over time, and meanwhile quick bursts
//! time the other routes and only count the slow ones.
//!
//! The constants are design choices. `cargo xtask bench` checks that they keep the budget, and the `nginx-budget` and
//! `pingora-budget` checks of `cargo xtask validate` that the bursts agree with probing every request.

use crate::model::Budget;
use std::collections::VecDeque;

/// The governor spends this share of the budget, which leaves room for the error of the calibrated costs.
const AIM: f64 = 0.92;
/// One burst may spend the budget of this much time.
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
/// Bursts are at least this far apart, because closing a link waits for an RCU grace period.
const SHORTEST_GAP_NS: f64 = 150e6;
/// How soon the governor looks again while it waits for traffic or for requests to end.
const LOOK_AGAIN_NS: f64 = 15e6;
const LONGEST_SLEEP_NS: f64 = 200e6;
/// The factors by which sampling may be slowed.
const SLOWDOWNS: [u64; 4] = [1, 2, 4, 8];
const REMEMBERED_WINDOWS: usize = 5;

/// What one window cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bill {
    pub duration_ns: f64,
    /// The target's CPU time, without what we added to it.
    pub target_ns: f64,
    /// The cost of hits, the scheduler's program, attaching and detaching.
    pub probing_ns: f64,
    /// The cost of interrupts, the sampling program, and naming the samples.
    pub sampling_ns: f64,
    pub other_ns: f64,
}

/// What can be read of the probes in the middle of a window.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeStatus {
    pub now_ns: f64,
    /// What probing has cost since the recording began.
    pub probing_ns: f64,
    /// The measured requests that are still open, of those that started in the first `EARLY_NS` of the burst.
    pub early_in_flight: u32,
    pub late_in_flight: u32,
    pub has_traffic: bool,
    /// Whether some routes are slow and some are not.
    pub has_both_kinds: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Do nothing for this long, unless a burst's last request ends.
    Wait(f64),
    /// Put the probes in about this share of the workers.
    Attach {
        share: f64,
        is_quick: bool,
    },
    /// Count new requests as late ones, which do not prolong the burst.
    AdmitLate,
    /// Admit no more requests, and wait for those in flight.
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
    began: ProbeStatus,
    share: f64,
    is_quick: bool,
    attaching_ns: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct BurstCost {
    spent_ns: f64,
    /// What it would have cost with every worker probed.
    with_all_workers_ns: f64,
}

struct PastBill {
    bill: Bill,
    /// The slowdown of sampling in that window.
    slowdown: u64,
}

pub struct Governor {
    pub budget: Budget,
    end_ns: f64,
    /// The unspent budget at the last window's end, when the probes' status was `settled`.
    balance_ns: f64,
    settled: ProbeStatus,
    /// The latest windows' bills, newest first.
    bills: VecDeque<PastBill>,
    /// The target's rate of CPU use.
    load: f64,
    pub slowdown: u64,
    burst: Option<Burst>,
    /// No burst begins before this time.
    rested_ns: f64,
    last_full: BurstCost,
    last_quick: BurstCost,
    /// When the last full burst ended.
    borrowed_ns: f64,
    /// The balance at which the next burst begins. It is random, so that bursts keep step with nothing.
    threshold_ns: f64,
    random: fastrand::Rng,
}

impl Governor {
    pub fn new(budget: Budget, end_ns: f64, random: fastrand::Rng) -> Governor {
        Governor {
            budget,
            end_ns,
            balance_ns: 0.0,
            settled: ProbeStatus::default(),
            bills: VecDeque::new(),
            load: 0.0,
            slowdown: 1,
            burst: None,
            rested_ns: 0.0,
            last_full: BurstCost::default(),
            last_quick: BurstCost::default(),
            borrowed_ns: 0.0,
            threshold_ns: 0.0,
            random,
        }
    }

    /// What was spent before this is the cost of starting, which no share of a short recording could cover.
    /// `starts_slowly` samples at a quarter of the rate at first: new stacks are dear to symbolise, and the first burst
    /// needs that budget.
    pub fn open_account(&mut self, now: ProbeStatus, starts_slowly: bool) {
        self.settled = now;
        self.slowdown = if starts_slowly { SLOWDOWNS[2] } else { 1 };
    }

    /// Takes a guess at the load, before the first window has been billed or after one in which the target was idle.
    pub fn guess_load(&mut self, load: f64) {
        self.load = self.load.max(load);
    }

    /// The rate at which the target's work earns us budget.
    fn income(&self) -> f64 {
        AIM * self.budget.share * self.load
    }

    /// The part of what sampling cost that counts against the budget.
    fn counted_ns(&self, sampling_ns: f64) -> f64 {
        if self.budget.covers_sampling { sampling_ns } else { 0.0 }
    }

    /// The usual rate of what we cost with no probes, were sampling slowed by this much. It is that of sampling
    /// alone, unless `with_the_rest` adds the rest of our own process.
    fn upkeep(&self, slowdown: u64, with_the_rest: bool) -> Option<f64> {
        let rate = |PastBill { bill, slowdown: then }: &PastBill| {
            let rest_ns = if with_the_rest { bill.other_ns } else { 0.0 };
            (rest_ns + self.counted_ns(bill.sampling_ns) * *then as f64 / slowdown as f64) / bill.duration_ns
        };
        let mut rates: Vec<f64> = self.bills.iter().map(rate).collect();
        rates.sort_by(f64::total_cmp);
        rates.get(rates.len().checked_sub(1)? / 2).copied()
    }

    /// The rate at which budget for bursts accrues.
    fn spare(&self) -> f64 {
        self.income() - self.upkeep(self.slowdown, true).unwrap_or(self.income() / 2.0)
    }

    fn balance(&self, now: &ProbeStatus) -> f64 {
        self.balance_ns + self.spare() * (now.now_ns - self.settled.now_ns)
            - (now.probing_ns - self.settled.probing_ns)
    }

    /// The most that a burst may spend from now on, and still be paid for by the end.
    fn credit(&self, now: &ProbeStatus) -> f64 {
        self.balance(now) + self.spare() * (self.end_ns - now.now_ns).min(HORIZON_NS)
    }

    /// The budget that would leave room for bursts, where this one leaves none.
    pub fn needed_share(&self) -> Option<f64> {
        let upkeep = self.upkeep(self.slowdown, true).filter(|_| self.bills.len() >= 3 && self.load > 0.0)?;
        (self.spare() * HORIZON_NS < LEAST_SPEND_NS)
            .then_some((2.0 * upkeep + LEAST_SPEND_NS / CYCLE_NS) / self.load)
    }

    /// Takes a window's bill. Sampling may use `sampling_part` of the budget, if it is ours to slow.
    pub fn settle(&mut self, bill: Bill, now: ProbeStatus, sampling_part: Option<f64>) {
        self.load = bill.target_ns / bill.duration_ns;
        self.bills.truncate(REMEMBERED_WINDOWS - 1);
        self.bills.push_front(PastBill { bill, slowdown: self.slowdown });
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

    /// Starts a burst. `began` is from before the attaching, so that the burst pays for that.
    pub fn attached(&mut self, began: ProbeStatus, now: ProbeStatus, share: f64, is_quick: bool) {
        let attaching_ns = now.probing_ns - began.probing_ns;
        self.burst = Some(Burst {
            phase: Phase::Early,
            began: ProbeStatus { now_ns: now.now_ns, ..began },
            share,
            is_quick,
            attaching_ns,
        });
    }

    pub fn detached(&mut self, now: ProbeStatus) {
        if let Some(burst) = self.burst.take() {
            let spent_ns = now.probing_ns - burst.began.probing_ns;
            let cost = BurstCost { spent_ns, with_all_workers_ns: spent_ns / burst.share };
            if burst.is_quick {
                self.last_quick = cost;
            } else {
                self.last_full = cost;
                self.borrowed_ns = now.now_ns;
            }
            self.threshold_ns = spent_ns.min(self.spare().max(0.0) * CYCLE_NS) * (self.random.f64() - 0.5);
            self.rested_ns = now.now_ns + SHORTEST_GAP_NS * (1.0 + self.random.f64());
        }
    }

    pub fn is_in_short_burst(&self, now_ns: f64) -> bool {
        self.burst.is_some_and(|burst| now_ns - burst.began.now_ns < CYCLE_NS / 2.0)
    }

    pub fn decide(&mut self, now: ProbeStatus) -> Order {
        let Some(burst) = self.burst else { return self.between_bursts(&now) };
        let age_ns = now.now_ns - burst.began.now_ns;
        let spent_ns = now.probing_ns - burst.began.probing_ns;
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
    fn loan(&self, now: &ProbeStatus) -> f64 {
        let left_ns = self.last_full.spent_ns - self.spare() / 2.0 * (now.now_ns - self.borrowed_ns);
        if now.has_both_kinds { left_ns.min(self.spare() * (self.end_ns - now.now_ns)).max(0.0) } else { 0.0 }
    }

    fn between_bursts(&self, now: &ProbeStatus) -> Order {
        let (spare, loan_ns) = (self.spare(), self.loan(now));
        let affords = |last: BurstCost| {
            self.credit(now) >= last.spent_ns.min(spare * HORIZON_NS / 2.0).max(LEAST_SPEND_NS)
        };
        let is_quick = now.has_both_kinds && (loan_ns > 0.0 || !affords(self.last_full));
        let last = if is_quick { self.last_quick } else { self.last_full };
        if spare <= 0.0 || !affords(last) {
            return Order::Wait(LONGEST_SLEEP_NS);
        }
        let wait_ns =
            ((self.threshold_ns - self.balance(now) - loan_ns) / spare).max(self.rested_ns - now.now_ns);
        if wait_ns > 0.0 {
            return Order::Wait(wait_ns.max(LOOK_AGAIN_NS));
        }
        let known = if last.with_all_workers_ns > 0.0 { last } else { self.last_full };
        let affordable_ns = spare * CYCLE_NS + self.balance(now).max(0.0) / 2.0;
        Order::Attach { share: (affordable_ns / known.with_all_workers_ns).min(1.0), is_quick }
    }
}

#[cfg(test)]
mod tests;
