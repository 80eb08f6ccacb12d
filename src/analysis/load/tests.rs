//! Tests the projection of latency against load, on a simulated queue and on synthetic recordings.

use super::*;
use crate::analysis::statistics::quantile;
use crate::model::{Histogram, RouteId, RouteWindow, Window};
use proptest::prelude::*;

/// The latencies of requests that are served one at a time, by Lindley's recursion.
fn simulate(classes: &[Class], utilisation: f64, seed: u64) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    let gap_ns = classes.iter().map(|class| class.share * class.cpu_ns).sum::<f64>() / utilisation;
    let mut wait_ns = 0.0;
    let request = |_| {
        let class = classes[usize::from(random.f64() < classes[1].share)];
        let latency_ns = wait_ns + class.cpu_ns + class.blocked_ns;
        wait_ns = f64::max(wait_ns + class.cpu_ns + gap_ns * (1.0 - random.f64()).ln(), 0.0);
        latency_ns
    };
    (0..1_500_000).map(request).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, ..crate::testing::seeded() })]

    #[test]
    fn latency_is_that_of_a_simulated_queue(
        level in 0..9usize,
        dear_share in 0.02..0.4,
        dear_ns in 50e3..2e6,
        blocked_ns in 0.0..1e6,
        seed: u64,
    ) {
        let classes = vec![
            Class { share: 1.0 - dear_share, cpu_ns: 40e3, blocked_ns },
            Class { share: dear_share, cpu_ns: dear_ns, blocked_ns: 0.0 },
        ];
        let simulated = simulate(&classes, LEVELS[level], seed);
        let point = Traffic::of_classes(classes).point(level, UNCHANGED, None);
        for (share, projected) in [(0.5, point.p50_ns), (0.99, point.p99_ns)] {
            let truth = quantile(simulated.iter().copied(), share).unwrap();
            prop_assert!((projected.value / truth - 1.0).abs() < 0.1, "{projected:?} should be {truth}");
        }
    }
}

/// Each request takes 100 µs, of which a fifth is the probes'. It is blocked for 1 ms, and waits 3 ms for its
/// worker.
fn recording(requests: u64) -> Recording {
    let each = |ns| Histogram::from_iter((0..requests).map(|_| ns));
    let route = RouteWindow {
        requests,
        probe_ns: 20_000 * requests,
        waiting_ns: Some(3_000_000 * requests),
        cpu_ns: each(100_000),
        wall_ns: each(4_100_000),
        ..RouteWindow::default()
    };
    let window = Window { routes: [(RouteId(0), route)].into(), ..Window::default() };
    Recording { routes: vec!["/a".into()], windows: vec![window], ..Recording::default() }
}

#[test]
fn the_probes_and_the_recorded_queue_are_left_out_and_a_few_requests_give_nothing() {
    let quiet = &Traffic::of(&[&recording(2000)]).unwrap().as_recorded()[0];
    assert!((quiet.p50_ns.value / 1.08e6 - 1.0).abs() < 0.02, "{quiet:?}");
    assert!(Traffic::of(&[&recording(900)]).is_none());
}

#[test]
fn capacity_is_the_rate_at_which_p99_reaches_its_limit() {
    let traffic = Traffic::of_classes(vec![Class { share: 1.0, cpu_ns: 1e6, blocked_ns: 0.0 }]);
    let points: Vec<_> = (0..LEVELS.len()).map(|level| traffic.point(level, UNCHANGED, Some(10))).collect();
    let within = |limit_ns| {
        Capacity::of(&points, limit_ns, Some(100.0)).unwrap().requests_per_watt.unwrap().value.round()
    };
    assert_eq!([0.5e6, traffic.p99_when_busy_ns(), 1e12].map(within), [0.0, 85.0, 95.0]);
}
