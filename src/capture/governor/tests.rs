//! Tests the governor against a simulated proxy, which advances a millisecond at a time. A burst is one
//! period with the request probes attached, and a quick one does not wait for slow routes.

use super::*;
use proptest::prelude::*;

const MS: f64 = 1e6;

#[derive(Clone, Copy, Debug)]
struct Proxy {
    workers: f64,
    /// The share of a CPU that one worker keeps busy.
    load: f64,
    /// The share by which probes increase a worker's CPU time.
    overhead: f64,
    /// The latency of the slowest requests.
    slowest_ms: f64,
    /// The time before the first traffic.
    idle_ms: f64,
    has_quick_routes: bool,
}

const BUSY: Proxy =
    Proxy { workers: 1.0, load: 1.0, overhead: 0.2, slowest_ms: 1.0, idle_ms: 0.0, has_quick_routes: false };

#[derive(Debug, Default)]
struct Outcome {
    /// The total overhead as a share of the target's CPU time.
    cost_share: f64,
    /// For each burst: its start in ms, the ms for which it admitted requests, and its share of the workers.
    bursts: Vec<(f64, f64, f64)>,
    /// The number of bursts that detached with requests still in flight.
    cut_short: usize,
    needed_share: Option<f64>,
}

/// Simulates a recording of 30 s with a budget of `share`.
fn simulate(proxy: Proxy, share: f64, seed: u64) -> Outcome {
    const END_MS: u32 = 30_000;
    let budget = Budget { share, covers_sampling: true };
    let mut governor = Governor::new(budget, f64::from(END_MS) * MS, fastrand::Rng::with_seed(seed));
    let (mut now, mut bill, mut outcome) = (ProbeStatus::default(), Bill::default(), Outcome::default());
    let (mut probed_share, mut drain_began_ms, mut wake_ns, mut totals) = (Some(1.0), None, 0.0, (0.0, 0.0));
    governor.attached(now, now, 1.0, false);
    let mut slowest_ms = proxy.slowest_ms;
    outcome.bursts.push((proxy.idle_ms, 0.0, 1.0));
    for ms in (1..=END_MS).map(f64::from) {
        let load = if ms > proxy.idle_ms { proxy.load * proxy.workers } else { 0.0 };
        let mut probing_ns = probed_share.unwrap_or(0.0) * load * proxy.overhead * MS;
        let began_ms = outcome.bursts[outcome.bursts.len() - 1].0;
        now = ProbeStatus {
            now_ns: ms * MS,
            probing_ns: now.probing_ns + probing_ns,
            early_in_flight: (ms < began_ms + 5.0 + slowest_ms).into(),
            late_in_flight: drain_began_ms.is_none_or(|drain_began| ms < drain_began + slowest_ms).into(),
            has_traffic: load > 0.0,
            has_slow_and_fast_routes: proxy.has_quick_routes,
        };
        governor.guess_load(load);
        let drained = probed_share.is_some() && now.late_in_flight == 0;
        match if now.now_ns >= wake_ns || drained { governor.decide(now) } else { Decision::AdmitLate } {
            Decision::Wait(ns) => wake_ns = now.now_ns + ns.min(1e9),
            Decision::Attach { share: wanted, is_quick } => {
                slowest_ms = if is_quick { 1.0 } else { proxy.slowest_ms };
                let (before, workers) = (now, (wanted * proxy.workers).ceil());
                (now.probing_ns, probing_ns) = (now.probing_ns + workers * MS / 2.0, workers * MS / 2.0);
                (probed_share, drain_began_ms) = (Some(workers / proxy.workers), None);
                governor.attached(before, now, workers / proxy.workers, is_quick);
                outcome.bursts.push((ms, 0.0, workers / proxy.workers));
            }
            Decision::AdmitLate => {}
            Decision::Drain => {
                (drain_began_ms, outcome.bursts.last_mut().unwrap().1) = (Some(ms), ms - began_ms)
            }
            Decision::Detach => {
                (probed_share, outcome.cut_short) = (None, outcome.cut_short + now.late_in_flight as usize);
                governor.detached(now);
            }
        }
        let sampling_ns = 0.005 * load * MS / governor.slowdown as f64;
        bill = Bill {
            duration_ns: bill.duration_ns + MS,
            target_ns: bill.target_ns + load * MS,
            probing_ns: bill.probing_ns + probing_ns,
            sampling_ns: bill.sampling_ns + sampling_ns,
            other_ns: bill.other_ns + 0.001 * MS,
            ..bill
        };
        if bill.duration_ns >= 1e9 {
            totals =
                (totals.0 + bill.probing_ns + bill.sampling_ns + bill.other_ns, totals.1 + bill.target_ns);
            governor.settle(std::mem::take(&mut bill), now, Some(0.3));
        }
    }
    Outcome { cost_share: totals.0 / totals.1, needed_share: governor.needed_share(), ..outcome }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..crate::testing::seeded() })]

    #[test]
    fn the_cost_stays_under_the_budget_and_most_of_it_is_used(
        workers in 1u32..200, load in 0.5..1.0, overhead in 0.05..0.5, slowest_ms in 1.0..3000.0, percent in 1.0..4.0, seed: u64,
    ) {
        let proxy = Proxy { workers: f64::from(workers >> (seed % 8)).max(1.0), load, overhead, slowest_ms, idle_ms: 0.0, has_quick_routes: seed & 8 == 0 };
        let outcome = simulate(proxy, percent / 100.0, seed);
        prop_assert!((0.5..=1.0).contains(&(100.0 * outcome.cost_share / percent)), "{proxy:?} {outcome:?}");
    }
}

#[test]
fn bursts_outlast_slow_requests_and_keep_no_rhythm() {
    let (quick, slow) = (simulate(BUSY, 0.01, 1), simulate(Proxy { slowest_ms: 100.0, ..BUSY }, 0.01, 1));
    assert!(slow.cut_short == 0 && slow.bursts.iter().all(|burst| burst.1 >= 60.0), "{slow:?}");
    assert!(quick.bursts.len() > 3 * slow.bursts.len(), "{quick:?}");
    let gaps: std::collections::HashSet<_> =
        quick.bursts.windows(2).map(|pair| (pair[1].0 - pair[0].0) as u64).collect();
    assert!(2 * gaps.len() > quick.bursts.len(), "{quick:?}");
}

#[test]
fn quick_bursts_go_on_while_a_full_one_is_paid_off() {
    let outcome = simulate(Proxy { slowest_ms: 100.0, has_quick_routes: true, ..BUSY }, 0.01, 1);
    assert!(outcome.bursts.windows(2).all(|pair| pair[1].0 - pair[0].0 < 4000.0), "{outcome:?}");
    assert!(
        outcome.bursts.iter().filter(|burst| burst.1 >= 60.0).count() >= 2 && outcome.cut_short == 0,
        "{outcome:?}"
    );
}

#[test]
fn many_workers_take_turns_and_so_can_wait_for_slower_requests() {
    let outcome = simulate(Proxy { workers: 384.0, slowest_ms: 1000.0, ..BUSY }, 0.01, 1);
    let last = outcome.bursts[outcome.bursts.len() - 2];
    assert!(outcome.bursts.len() > 6, "{outcome:?}");
    assert!(last.2 < 0.05 && last.1 >= 1000.0 && outcome.cut_short <= 2, "{outcome:?}");
}

#[test]
fn the_first_burst_waits_for_traffic_and_too_small_a_budget_says_so() {
    let late = simulate(Proxy { idle_ms: 10_000.0, ..BUSY }, 0.01, 1);
    assert!(late.bursts[0].1 > 0.0 && late.bursts.len() > 10 && late.needed_share.is_none(), "{late:?}");
    let tiny = simulate(BUSY, 0.0005, 1);
    assert_eq!(tiny.bursts.len(), 1);
    assert!(simulate(BUSY, tiny.needed_share.unwrap(), 1).bursts.len() > 5);
}
