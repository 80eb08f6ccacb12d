//! Decides when the request probes are attached and detached, so that the profiler's overhead stays under a
//! budget, which is a share of the target's CPU time.
//!
//! A burst is one period with the probes attached. It admits (starts to measure) new requests for a time, and
//! then drains, which is to wait for the admitted requests to end. The governor keeps a token bucket of CPU
//! time: the target's own CPU time fills it at the budget's share, and all our overhead draws on it. Costs
//! are settled after each window, which is about a second. The governor only decides, and is told the time,
//! so a simulation can test it. Times are nanoseconds since the recording began, and rates are nanoseconds of
//! CPU time for each nanosecond.
//!
//! A full burst waits for slow routes (classes of requests), so it is expensive and rare. It is paid off over
//! time, and meanwhile quick bursts time the fast routes and only count the slow ones.
//!
//! The constants and the factors in expressions are chosen by judgement. `cargo xtask bench` checks that they
//! keep the budget, and the `nginx-budget` and `pingora-budget` checks of `cargo xtask validate` that the
//! bursts agree with probing every request.

use crate::model::Budget;
use std::collections::VecDeque;

/// The governor spends this share of the budget, which leaves room for the error of the calibrated costs.
const SPENDABLE_SHARE: f64 = 0.92;
/// One burst may borrow the budget of this much future time. A longer horizon would let a burst wait for
/// slower requests, but the overhead of a short stretch could exceed the budget by more.
const HORIZON_NS: f64 = 15e9;
/// The intended time between bursts. With many workers, only some are probed, so that a burst is affordable
/// about this often.
const BURST_INTERVAL_NS: f64 = 1e9;
/// Requests that start within this time of a burst's start are early. The burst goes on admitting until they
/// end, so that its length follows the latency of the slowest requests.
const EARLY_NS: f64 = 5e6;
/// The least time for which a burst admits requests. A route counts as slow if one of its requests takes
/// longer than this.
pub const SHORTEST_ADMISSION_NS: f64 = 15e6;
/// A burst lasts until it has cost at least this, so that it measures a useful number of requests.
const MIN_SPEND_NS: f64 = 3e6;
/// A burst also lasts until its probe hits have cost this many times as much as attaching did, so that most
/// of its cost goes on measuring.
const SPEND_OVER_ATTACHING: f64 = 3.0;
/// Bursts are at least this far apart, because closing a link waits for an RCU grace period.
const SHORTEST_GAP_NS: f64 = 150e6;
/// How often the governor polls while it waits for traffic or for requests to end. Each wake-up costs CPU
/// time, and each late one prolongs a burst.
const POLL_NS: f64 = 15e6;
/// How often the governor polls while it can't afford a burst.
const LONGEST_SLEEP_NS: f64 = 200e6;
/// The factors by which sampling may be slowed.
const SLOWDOWNS: [u64; 4] = [1, 2, 4, 8];
/// Sampling speeds up only if it would then cost at most this share of its allowance. Nearer to 1 the rate
/// would flap, and much lower it would stay slow needlessly.
const SPEED_UP_SHARE: f64 = 0.8;
/// The number of windows over which the median cost without probes is taken. With five, two unusual windows
/// do not move the median far.
const REMEMBERED_WINDOWS: usize = 5;

/// The overhead of one window, by cause, and the target's CPU time that pays for it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bill {
    pub duration_ns: f64,
    /// The target's CPU time, without what we added to it.
    pub target_ns: f64,
    /// The cost of probe hits, of our program on context switches, and of attaching and detaching.
    pub probing_ns: f64,
    /// The cost of interrupts, of the sampling program, and of symbolising the samples.
    pub sampling_ns: f64,
    /// The rest of our own process's CPU time, and the cost of watching for stalls.
    pub other_ns: f64,
    /// The part of `other_ns` that went on watching for stalls.
    pub stall_watch_ns: f64,
}

/// The state of the probes at one moment, which can be read in the middle of a window.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeStatus {
    pub now_ns: f64,
    /// What probing has cost since the recording began.
    pub probing_ns: f64,
    /// The number of requests in flight that were admitted in the first `EARLY_NS` of the burst.
    pub early_in_flight: u32,
    /// The number of requests in flight that were admitted after the first `EARLY_NS`.
    pub late_in_flight: u32,
    /// Whether any request has been seen since the recording began.
    pub has_traffic: bool,
    /// Whether some routes are slow and some are not.
    pub has_slow_and_fast_routes: bool,
}

/// What the governor tells its caller to do next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    /// Do nothing for this long, unless a burst's last request ends.
    Wait(f64),
    /// Begin a quick or a full burst, in workers that do about this share of the target's work.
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
    /// The time at which the burst began to admit requests, and the cost of probing before it attached.
    began: ProbeStatus,
    /// The share of the target's work that the probed workers do.
    share: f64,
    is_quick: bool,
    attaching_ns: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct BurstCost {
    spent_ns: f64,
    /// What the burst would have cost with every worker probed.
    with_all_workers_ns: f64,
}

struct PastBill {
    bill: Bill,
    /// The slowdown of sampling in that window.
    slowdown: u64,
}

pub struct Governor {
    pub budget: Budget,
    /// The part of the budget that is kept for watchpoints, which pace themselves.
    pub reserved: f64,
    /// The planned end of the recording, or infinity.
    end_ns: f64,
    /// The unspent budget at the last window's end. A negative balance is a debt.
    balance_ns: f64,
    at_window_end: ProbeStatus,
    /// The latest windows' bills, newest first.
    bills: VecDeque<PastBill>,
    /// The number of CPUs that the target keeps busy.
    load: f64,
    /// The factor by which sampling is to be slowed.
    pub slowdown: u64,
    burst: Option<Burst>,
    earliest_burst_ns: f64,
    last_full: BurstCost,
    last_quick: BurstCost,
    last_full_ended_ns: f64,
    /// The balance at which the next burst begins. It is random, so that bursts do not fall into step with
    /// any periodic work of the target.
    threshold_ns: f64,
    random: fastrand::Rng,
}

impl Governor {
    pub fn new(budget: Budget, end_ns: f64, random: fastrand::Rng) -> Governor {
        Governor {
            budget,
            reserved: 0.0,
            end_ns,
            balance_ns: 0.0,
            at_window_end: ProbeStatus::default(),
            bills: VecDeque::new(),
            load: 0.0,
            slowdown: 1,
            burst: None,
            earliest_burst_ns: 0.0,
            last_full: BurstCost::default(),
            last_quick: BurstCost::default(),
            last_full_ended_ns: 0.0,
            threshold_ns: 0.0,
            random,
        }
    }

    /// Starts the accounting from `now`. Earlier costs are those of starting up, which no share of a short
    /// recording could cover.
    ///
    /// `starts_slowly` samples at a quarter of the rate at first: new stacks are expensive to symbolise, and
    /// the first burst needs that budget.
    pub fn open_account(&mut self, now: ProbeStatus, starts_slowly: bool) {
        self.at_window_end = now;
        self.slowdown = if starts_slowly { SLOWDOWNS[2] } else { 1 };
    }

    /// Raises the load to an early estimate, for use before the first window has been settled or after a
    /// window in which the target was idle.
    pub fn guess_load(&mut self, load: f64) {
        self.load = self.load.max(load);
    }

    /// The rate at which the target's work earns us budget.
    pub fn income(&self) -> f64 {
        SPENDABLE_SHARE * (1.0 - self.reserved) * self.budget.share * self.load
    }

    /// The part of what sampling cost that counts against the budget.
    fn counted_ns(&self, sampling_ns: f64) -> f64 {
        if self.budget.covers_sampling { sampling_ns } else { 0.0 }
    }

    /// The median rate of our overhead apart from probing, if sampling were slowed by `slowdown`. The rate
    /// covers sampling alone, unless `include_other` adds the rest of our own process.
    fn baseline_rate(&self, slowdown: u64, include_other: bool) -> Option<f64> {
        let rate = |PastBill { bill, slowdown: past }: &PastBill| {
            let rest_ns = if include_other { bill.other_ns } else { 0.0 };
            (rest_ns + self.counted_ns(bill.sampling_ns) * *past as f64 / slowdown as f64) / bill.duration_ns
        };
        let mut rates: Vec<f64> = self.bills.iter().map(rate).collect();
        rates.sort_by(f64::total_cmp);
        rates.get(rates.len().checked_sub(1)? / 2).copied()
    }

    /// The rate at which budget for bursts accrues.
    fn spare(&self) -> f64 {
        // Until a window has been settled, other costs are assumed to take half of the income.
        self.income() - self.baseline_rate(self.slowdown, true).unwrap_or(self.income() / 2.0)
    }

    /// Estimates the unspent budget in the middle of a window.
    fn balance(&self, now: &ProbeStatus) -> f64 {
        self.balance_ns + self.spare() * (now.now_ns - self.at_window_end.now_ns)
            - (now.probing_ns - self.at_window_end.probing_ns)
    }

    /// The most that a burst may spend from now on, and still be paid for by the end.
    fn credit(&self, now: &ProbeStatus) -> f64 {
        self.balance(now) + self.spare() * (self.end_ns - now.now_ns).min(HORIZON_NS)
    }

    /// Returns a budget that would leave room for bursts, if the present budget leaves none.
    pub fn needed_share(&self) -> Option<f64> {
        // Three windows are the fewest whose median ignores an unusual one. The suggested budget covers the
        // baseline twice over, as a margin, and the least burst in each interval.
        let baseline =
            self.baseline_rate(self.slowdown, true).filter(|_| self.bills.len() >= 3 && self.load > 0.0)?;
        (self.spare() * HORIZON_NS < MIN_SPEND_NS).then_some(
            (2.0 * baseline + MIN_SPEND_NS / BURST_INTERVAL_NS) / self.load / (1.0 - self.reserved),
        )
    }

    /// Books a window's costs against the budget. If `sampling_part` is given, it also picks the least
    /// slowdown that keeps sampling within that part of the budget.
    pub fn settle(&mut self, bill: Bill, now: ProbeStatus, sampling_part: Option<f64>) {
        self.load = bill.target_ns / bill.duration_ns;
        self.bills.truncate(REMEMBERED_WINDOWS - 1);
        self.bills.push_front(PastBill { bill, slowdown: self.slowdown });
        let mut net_ns = self.income() * bill.duration_ns - bill.other_ns - self.counted_ns(bill.sampling_ns);
        if self.spare() < 0.0 {
            // No cost could have been cut, and a debt run up while the target idles would prevent bursts when
            // its traffic returns. So the debt is forgiven.
            net_ns = net_ns.max(0.0);
        }
        // Savings are capped at a quarter of the horizon's income, so that a quiet spell can't pay for a long
        // stretch over the budget.
        self.balance_ns = (self.balance_ns + net_ns - bill.probing_ns).min(self.income() * HORIZON_NS / 4.0);
        self.at_window_end = now;
        if let Some(part) = sampling_part {
            let allowed =
                |slowdown| part * self.income() * if slowdown < self.slowdown { SPEED_UP_SHARE } else { 1.0 };
            let fits = |&slowdown: &u64| {
                self.baseline_rate(slowdown, false).is_some_and(|rate| rate <= allowed(slowdown))
            };
            self.slowdown = SLOWDOWNS.into_iter().find(fits).unwrap_or(SLOWDOWNS[SLOWDOWNS.len() - 1]);
        }
    }

    /// Notes that a burst has begun. `began` is the status from before attaching, so that the burst is
    /// charged for attaching.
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

    /// Notes what the burst cost, and draws the random conditions for the next one.
    pub fn detached(&mut self, now: ProbeStatus) {
        if let Some(burst) = self.burst.take() {
            let spent_ns = now.probing_ns - burst.began.probing_ns;
            let cost = BurstCost { spent_ns, with_all_workers_ns: spent_ns / burst.share };
            if burst.is_quick {
                self.last_quick = cost;
            } else {
                self.last_full = cost;
                self.last_full_ended_ns = now.now_ns;
            }
            self.threshold_ns =
                spent_ns.min(self.spare().max(0.0) * BURST_INTERVAL_NS) * (self.random.f64() - 0.5);
            self.earliest_burst_ns = now.now_ns + SHORTEST_GAP_NS * (1.0 + self.random.f64());
        }
    }

    /// Whether a burst is in progress that began less than half of `BURST_INTERVAL_NS` ago.
    pub fn is_in_short_burst(&self, now_ns: f64) -> bool {
        self.burst.is_some_and(|burst| now_ns - burst.began.now_ns < BURST_INTERVAL_NS / 2.0)
    }

    pub fn decide(&mut self, now: ProbeStatus) -> Decision {
        let Some(burst) = self.burst else { return self.between_bursts(&now) };
        let age_ns = now.now_ns - burst.began.now_ns;
        let spent_ns = now.probing_ns - burst.began.probing_ns;
        let min_spend_ns = MIN_SPEND_NS.max((1.0 + SPEND_OVER_ATTACHING) * burst.attaching_ns);
        // Even without credit a burst may spend twice its minimum, since draining costs as much as admitting.
        let max_spend_ns = (self.credit(&now) + spent_ns).max(2.0 * min_spend_ns);
        let (next, order) = match burst.phase {
            // The first burst starts with the first traffic.
            Phase::Early if !now.has_traffic => {
                self.burst = Some(Burst { began: now, ..burst });
                return Decision::Wait(POLL_NS);
            }
            Phase::Early if age_ns < EARLY_NS => return Decision::Wait(EARLY_NS - age_ns),
            Phase::Early => (Phase::Late, Decision::AdmitLate),
            Phase::Late if age_ns < SHORTEST_ADMISSION_NS => {
                return Decision::Wait(SHORTEST_ADMISSION_NS - age_ns);
            }
            Phase::Late => {
                // Draining costs as much as admitting, so a burst admits for as long as its slowest requests
                // take. It stops at a third of its limit, which leaves a third for draining and a third as a
                // margin.
                let is_too_short =
                    spent_ns < min_spend_ns || now.early_in_flight > 0 && spent_ns < max_spend_ns / 3.0;
                // A full burst goes on while the budget allows. One that probes only some workers ends
                // anyway, to give the others their turn.
                let can_go_on = !burst.is_quick && burst.share >= 1.0 && self.balance(&now) > 0.0;
                if is_too_short || can_go_on {
                    // Waiting a quarter of the burst's age keeps both the wake-ups and the overshoot small.
                    // The bounds, 5 to 50 ms, are below the usual waits because the probes cost time
                    // meanwhile.
                    return Decision::Wait((age_ns / 4.0).clamp(POLL_NS / 3.0, LONGEST_SLEEP_NS / 4.0));
                }
                (Phase::Draining, Decision::Drain)
            }
            Phase::Draining if now.early_in_flight + now.late_in_flight > 0 && spent_ns < max_spend_ns => {
                return Decision::Wait(POLL_NS);
            }
            Phase::Draining => return Decision::Detach,
        };
        self.burst = Some(Burst { phase: next, ..burst });
        order
    }

    /// What is still owed for the last full burst, if half of the spare budget repays it and all is repaid by
    /// the end of the recording. Quick bursts spend the other half. Without both slow and fast routes there
    /// are no quick bursts, so the result is 0.
    fn debt(&self, now: &ProbeStatus) -> f64 {
        let left_ns = self.last_full.spent_ns - self.spare() / 2.0 * (now.now_ns - self.last_full_ended_ns);
        if now.has_slow_and_fast_routes {
            left_ns.min(self.spare() * (self.end_ns - now.now_ns)).max(0.0)
        } else {
            0.0
        }
    }

    fn between_bursts(&self, now: &ProbeStatus) -> Decision {
        let (spare, debt_ns) = (self.spare(), self.debt(now));
        // The credit asked for is capped at half of the horizon's spare budget, so that one very expensive
        // burst does not rule out all later ones.
        let affords = |last: BurstCost| {
            self.credit(now) >= last.spent_ns.min(spare * HORIZON_NS / 2.0).max(MIN_SPEND_NS)
        };
        let is_quick = now.has_slow_and_fast_routes && (debt_ns > 0.0 || !affords(self.last_full));
        let last = if is_quick { self.last_quick } else { self.last_full };
        if spare <= 0.0 || !affords(last) {
            return Decision::Wait(LONGEST_SLEEP_NS);
        }
        let wait_ns = ((self.threshold_ns - self.balance(now) - debt_ns) / spare)
            .max(self.earliest_burst_ns - now.now_ns);
        if wait_ns > 0.0 {
            return Decision::Wait(wait_ns.max(POLL_NS));
        }
        let reference = if last.with_all_workers_ns > 0.0 { last } else { self.last_full };
        // Only half of any savings is counted, which leaves a margin if this burst costs more than the last.
        let affordable_ns = spare * BURST_INTERVAL_NS + self.balance(now).max(0.0) / 2.0;
        Decision::Attach { share: (affordable_ns / reference.with_all_workers_ns).min(1.0), is_quick }
    }
}

#[cfg(test)]
mod tests;
