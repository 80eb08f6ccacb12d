//! Tests comparisons and their verdicts on synthetic recordings whose true ratio is known. Side 0 is the
//! baseline, and side 1 is the candidate. A band is a range of the host's CPU utilisation, and a burst is a
//! short period of probing.

use super::*;
use crate::analysis::statistics::standard_normal;
use crate::model::{
    Accounting, Damage, EventId, EventUse, Histogram, Meta, Recording, RouteId, RouteWindow, Unfinished,
    Window,
};
use proptest::prelude::*;

/// One second of a recording. `routes` gives each route's number of requests, and the nanoseconds that each
/// request takes.
fn window(utilisation: f64, routes: &[(u64, f64)]) -> Window {
    let route = |&(requests, ns): &(u64, f64)| {
        let each: Histogram = (0..requests).map(|_| ns as u64).collect();
        RouteWindow { requests, cpu_ns: each.clone(), wall_ns: each, ..RouteWindow::default() }
    };
    let (duration_ns, routes) = (1_000_000_000, (0..).map(RouteId).zip(routes.iter().map(route)).collect());
    Window {
        duration_ns,
        probed_ns: duration_ns,
        utilisation: Some(utilisation),
        routes,
        ..Window::default()
    }
}

/// A recording on the host with this number, which starts at `second`.
fn run(host: usize, second: usize, windows: Vec<Window>) -> Recording {
    let mut meta = Meta {
        id: format!("{host} {second}"),
        proxy: Some("nginx".into()),
        started_unix_ns: second as u64 * 1_000_000_000,
        ..Meta::default()
    };
    meta.host.name = host.to_string();
    Recording { meta, routes: vec!["/a".into(), "/b".into()], windows, ..Recording::default() }
}

fn compare(sides: &[Vec<Recording>; 2], policy: Option<&str>, profiles: &Profiles) -> Comparison {
    let [base, new] =
        sides.each_ref().map(|runs| Side { recordings: runs.iter().collect(), ..Side::default() });
    Comparison::new(&base, &[new], policy.map(|text| Policy::from_text(text).unwrap()).as_ref(), profiles)
        .unwrap()
}

/// The recorded metric with this name, for all routes together.
fn overall<'c>(found: &'c Comparison, name: &str, band: Option<Band>) -> Option<&'c Metric> {
    found
        .metrics
        .iter()
        .find(|metric| metric.key == Key { name: name.into(), band: band.clone(), ..Key::default() })
}

/// Adds one host's runs to `into`, for the sides in `order`. The host's speed wanders, trends, and is
/// correlated from second to second, and each run has an offset of its own.
fn simulate(
    random: &mut fastrand::Rng,
    host: usize,
    order: &[usize],
    true_ratio: f64,
    into: &mut [Vec<Recording>; 2],
) {
    let (mut drift, trend, mut noise) = (0.1 * standard_normal(random), 0.001 * standard_normal(random), 0.0);
    for (turn, &side) in order.iter().enumerate() {
        let offset = 0.02 * standard_normal(random);
        let mut second = |_| {
            drift += trend + 0.01 * standard_normal(random);
            noise = 0.8 * noise + 0.03 * standard_normal(random);
            window(0.5, &[(1, 1e5 * true_ratio.powi(side as i32) * (drift + offset + noise).exp())])
        };
        into[side].push(run(host, 5 * turn, (0..5).map(&mut second).collect()));
    }
}

#[test]
fn intervals_cover_the_truth_under_drifting_autocorrelated_noise() {
    const TRIALS: usize = 3000;
    let (mut random, profiles) = (fastrand::Rng::with_seed(7), Profiles::load(None).unwrap());
    let in_turns = [0, 1, 1, 0].repeat(3);
    let designs: [(Basis, Vec<&[usize]>); 4] = [
        (Basis::PairedRuns, vec![&in_turns]),
        (Basis::PairedHosts, [&[0, 1][..], &[1, 0]].repeat(3)),
        (Basis::Hosts, [&[0, 0][..], &[1, 1]].repeat(6)),
        (Basis::Hosts, [vec![&[0][..]; 8], vec![&[1]]].concat()),
    ];
    for (basis, hosts) in designs {
        let covers = |_: &usize| {
            let mut sides = Default::default();
            hosts
                .iter()
                .enumerate()
                .for_each(|(host, order)| simulate(&mut random, host, order, 1.1, &mut sides));
            let found = compare(&sides, None, &profiles);
            let cpu = overall(&found, "cpu_ns", None).unwrap();
            assert_eq!(cpu.basis, basis);
            cpu.ratio.low <= Some(1.1) && Some(1.1) <= cpu.ratio.high
        };
        let share = (0..TRIALS).filter(covers).count() as f64 / TRIALS as f64;
        println!("{basis:?} on {} hosts: {share:.3}", hosts.len());
        assert!((0.93..=0.97).contains(&share), "{basis:?}: {share}");
    }
}

/// Makes runs of one window each, in the order A B B A. `window` is given the side and the pair's number.
fn in_turns(pairs: usize, window: impl Fn(usize, usize) -> Window) -> [Vec<Recording>; 2] {
    [0, 1].map(|side| {
        (0..pairs).map(|pair| run(0, 2 * pair + (side + pair) % 2, vec![window(side, pair)])).collect()
    })
}

#[test]
fn labels_on_pairs_leave_them_in_order_of_time() {
    // The candidate drifts from pair to pair, which shows only if the pairs are taken in order.
    let drifting = in_turns(24, |side, pair| window(0.5, &[(100, 1e5 + 2e3 * (side * pair) as f64)]));
    let interval = |sides: &[Vec<Recording>; 2]| {
        let found = compare(sides, None, &Profiles::load(None).unwrap());
        overall(&found, "cpu_ns", None).map(|cpu| (cpu.basis, cpu.ratio.low, cpu.ratio.high)).unwrap()
    };
    // The second labels are in no order at all.
    for step in [1, 7] {
        let mut labelled = drifting.clone();
        for (pair, run) in labelled.iter_mut().flat_map(|side| side.iter_mut().enumerate()) {
            run.meta.labels.insert("pair".into(), (pair * step % 24).to_string());
        }
        assert_eq!(interval(&labelled), interval(&drifting), "{step}");
    }
}

#[test]
fn another_mix_of_routes_is_no_change() {
    let sides = in_turns(3, |side, _| window(0.5, &[([900, 100][side], 1e4), ([100, 180][side], 1e5)]));
    let found = compare(&sides, None, &Profiles::load(None).unwrap());
    for name in ["cpu_ns", "latency_p50", "throughput", "requests_per_cpu"] {
        assert!((overall(&found, name, None).unwrap().ratio.value - 1.0).abs() < 1e-6, "{name}");
    }
    assert!(
        found.candidates[0].warnings.iter().any(|caution| matches!(caution, Caution::DifferentMix { .. }))
    );
}

#[test]
fn time_in_the_queue_counts_only_where_both_sides_have_it() {
    let p99_ratio = |has_queue_times: [bool; 2]| {
        let sides = in_turns(3, |side, _| {
            let mut window = window(0.5, &[(2000, 1e6)]);
            for route in window.routes.values_mut().filter(|_| has_queue_times[side]) {
                route.client_ns = [[1_000_000, 40_000_000][side]; 2000].into_iter().collect();
            }
            window
        });
        let found = compare(&sides, None, &Profiles::load(None).unwrap());
        let is_warned =
            found.candidates[0].warnings.iter().any(|said| matches!(said, Caution::OnlySomeQueueTimes));
        (overall(&found, "latency_p99", None).unwrap().ratio.value.round(), is_warned)
    };
    assert_eq!([p99_ratio([true, true]), p99_ratio([false, true])], [(40.0, false), (1.0, true)]);
}

#[test]
fn a_change_of_accounting_widens_the_interval_however_many_runs_agree() {
    let mut sides = in_turns(20, |_, pair| window(0.5, &[(100, 1e5 + pair as f64)]));
    let verdict = |sides: &[Vec<Recording>; 2]| {
        compare(sides, Some("rule = [{ metric = 'cpu_ns', max = '+5%' }]"), &Profiles::load(None).unwrap())
            .verdict
    };
    assert_eq!(verdict(&sides), Some(Verdict::Pass));
    sides[1].iter_mut().for_each(|run| run.meta.accounting = Accounting::Sockets);
    assert_eq!(verdict(&sides), Some(Verdict::Inconclusive));
}

#[test]
fn time_that_is_stolen_from_one_side_is_no_regression_and_hides_none() {
    let verdict = |cpu_ns: [f64; 2], stolen_ns: [u64; 2]| {
        let sides = in_turns(20, |side, pair| Window {
            target_cpu_ns: Some(1000),
            stolen_ns: Some(stolen_ns[side]),
            ..window(0.5, &[(100, cpu_ns[side] + pair as f64)])
        });
        let policy = Some("rule = [{ metric = 'cpu_ns', max = '+5%' }]");
        compare(&sides, policy, &Profiles::load(None).unwrap()).verdict
    };
    assert_eq!(verdict([1e5, 1.2e5], [200, 200]), Some(Verdict::Fail));
    assert_eq!(verdict([1e5, 1.2e5], [0, 200]), Some(Verdict::Inconclusive));
    assert_eq!(verdict([1.2e5, 1.2e5], [200, 0]), Some(Verdict::Inconclusive));
}

#[test]
fn latency_is_judged_only_within_a_band() {
    let (profiles, policy) =
        (Profiles::load(None).unwrap(), "[[rule]]\nmetric = 'latency_p50'\nmax = '+10%'");
    let (calm, busy) = (window(0.2, &[(100, 1e4)]), window(0.8, &[(100, 9e4)]));
    let mut sides = in_turns(3, |side, _| [&calm, &busy][side].clone());
    let found = compare(&sides, Some(policy), &profiles);
    assert_eq!(found.verdict, Some(Verdict::Inconclusive));
    assert!(
        found.candidates[0].warnings.iter().any(|caution| matches!(caution, Caution::DifferentLoads { .. }))
    );

    sides[1].iter_mut().for_each(|run| run.windows.extend([calm.clone(), busy.clone()]));
    let found = compare(&sides, Some(policy), &profiles);
    assert!(overall(&found, "latency_p50", None).unwrap().ratio.value > 8.0);
    let by_band = |found: &Comparison| {
        let rulings = found.candidates[0].rules.iter();
        rulings
            .map(|ruling| (ruling.key.band.clone().unwrap().name, ruling.verdict.unwrap()))
            .collect::<Vec<_>>()
    };
    assert_eq!(by_band(&found), [("low".into(), Verdict::Pass), ("high".into(), Verdict::Inconclusive)]);

    let found = compare(&sides, Some(&format!("[bands]\nany = '15-85%'\n{policy}")), &profiles);
    assert_eq!(by_band(&found), [("any".into(), Verdict::Fail)]);
}

#[test]
fn what_is_missing_from_a_recording_keeps_it_from_passing() {
    let profiles = Profiles::load(None).unwrap();
    let judge = |keys: &str, spoil: &dyn Fn(&mut Vec<Recording>)| {
        let mut sides = in_turns(4, |_, _| window(0.5, &[(1960, 1e4), (40, 1e4)]));
        spoil(&mut sides[1]);
        let found = compare(
            &sides,
            Some(&format!("{keys}\n[[rule]]\nmetric = 'latency_p50'\nmax = '+15%'")),
            &profiles,
        );
        let deciding =
            found.candidates[0].rules.iter().find(|ruling| ruling.verdict == found.verdict).unwrap();
        (deciding.verdict.unwrap(), deciding.key.name.clone())
    };
    let lose_route = |runs: &mut Vec<Recording>| {
        runs.iter_mut().for_each(|run| drop(run.windows[0].routes.remove(&RouteId(1))));
    };
    let hang = |runs: &mut Vec<Recording>| {
        runs[0].windows[0].routes.clear();
        runs[0].windows[0]
            .unfinished
            .insert(RouteId(0), Unfinished { requests: 9, wall_ns: 9 << 30, cpu_ns: 0 });
    };
    assert_eq!(judge("", &|_| {}).0, Verdict::Pass);
    assert_eq!(
        judge("", &|runs| runs[0].damage = Some(Damage::CutShort)),
        (Verdict::Inconclusive, "files".into())
    );
    assert_eq!(judge("", &|runs| runs[0].windows[0].routes.clear()), (Verdict::Inconclusive, "runs".into()));
    assert_eq!(judge("", &hang), (Verdict::Fail, "runs".into()));
    assert_eq!(judge("", &lose_route), (Verdict::Inconclusive, "routes".into()));
    assert_eq!(judge("max_unshared = '3%'", &lose_route).0, Verdict::Pass);
    assert_eq!(
        judge("[[rule]]\nmetric = 'throughput'\nroute = '*'\nmin = '-5%'", &lose_route).0,
        Verdict::Fail
    );
}

/// One way of making a candidate worse, or of taking some of its data away.
#[derive(Clone, Copy, Debug)]
enum Harm {
    Slow,
    Hang,
    LoseRoute,
    LoseBand,
    LoseRequests,
    CutShort,
    LoseRun,
}

impl Harm {
    const ALL: [Harm; 7] = [
        Harm::Slow,
        Harm::Hang,
        Harm::LoseRoute,
        Harm::LoseBand,
        Harm::LoseRequests,
        Harm::CutShort,
        Harm::LoseRun,
    ];

    /// Harms one route or band, which is `part`, of one run.
    fn apply(self, run: &mut Recording, part: usize) {
        let route = RouteId(part as u32);
        match self {
            Harm::LoseBand => drop(run.windows.remove(part)),
            Harm::CutShort => (run.damage, _) = (Some(Damage::CutShort), run.windows.pop()),
            Harm::LoseRun => run.meta.proxy = None,
            _ => {}
        }
        for window in &mut run.windows {
            match self {
                Harm::Slow => {
                    let slow: Histogram = (0..window.routes[&route].requests).map(|_| 50_000).collect();
                    window
                        .routes
                        .entry(route)
                        .and_modify(|times| (times.cpu_ns, times.wall_ns) = (slow.clone(), slow));
                }
                Harm::Hang => {
                    let requests = window.routes.remove(&route).unwrap().requests;
                    window
                        .unfinished
                        .insert(route, Unfinished { requests, wall_ns: requests << 30, cpu_ns: 0 });
                }
                Harm::LoseRoute => drop(window.routes.remove(&route)),
                Harm::LoseRequests | Harm::LoseRun => window.routes.clear(),
                Harm::LoseBand | Harm::CutShort => {}
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn harming_a_failed_candidate_never_passes_it(
        (slow_route, slow_band) in (0..2usize, 0..2usize),
        (harm, part, harmed_runs) in (prop::sample::select(&Harm::ALL[..]), 0..2usize, 1..16usize),
        rule in prop::sample::select(&["'latency_p90'", "'latency_p50'\nroute = '*'", "'cpu_ns'", "'cpu_ns'\nroute = '*'"][..]),
    ) {
        let second = |side: usize, band: usize| {
            let ns = |route| if side == 1 && (route, band) == (slow_route, slow_band) { 3e4 } else { 1e4 };
            window([0.2, 0.8][band], &[(120, ns(0)), (60, ns(1))])
        };
        let mut sides = in_turns(4, |side, _| second(side, 0));
        for (side, runs) in sides.iter_mut().enumerate() {
            runs.iter_mut().for_each(|run| run.windows.push(second(side, 1)));
        }
        let (policy, profiles) = (format!("[[rule]]\nmax = '+15%'\nmetric = {rule}"), Profiles::load(None).unwrap());
        prop_assert_eq!(compare(&sides, Some(&policy), &profiles).verdict, Some(Verdict::Fail));

        let chosen = sides[1].iter_mut().enumerate().filter(|(index, _)| harmed_runs >> index & 1 == 1);
        chosen.for_each(|(_, run)| harm.apply(run, part));
        let found = compare(&sides, Some(&policy), &profiles);
        // A rule on the whole run can't tell a band that is gone from a quieter day, so there it is only
        // named.
        let names_the_band = matches!(harm, Harm::LoseBand)
            && found.candidates[0].warnings.iter().any(|caution| matches!(caution, Caution::DifferentLoads { .. }));
        prop_assert!(found.verdict != Some(Verdict::Pass) || names_the_band, "{:?}", found.candidates[0]);
    }
}

#[test]
fn a_rule_is_decided_only_by_its_whole_interval() {
    let profiles = Profiles::load(None).unwrap();
    let runs =
        |pairs| in_turns(pairs, |side, pair| window(0.5, &[(20, 1e4 * [1.0, [1.05, 1.15][pair % 2]][side])]));
    let judge = |pairs, rule: &str| {
        let found = compare(&runs(pairs), Some(&format!("[[rule]]\n{rule}")), &profiles);
        (found.verdict.unwrap(), found.candidates[0].rules[0].units_needed)
    };
    let cpu = |limit: &str| format!("metric = 'CPU-ns'\nroute = '*'\n{limit}");
    assert_eq!(judge(4, &cpu("max = '+30%'")).0, Verdict::Pass);
    assert_eq!(judge(4, &cpu("max = '0%'")).0, Verdict::Fail);
    assert_eq!(judge(4, &cpu("min = '+30%'")).0, Verdict::Fail);
    assert_eq!(judge(1, &cpu("max = '+30%'")), (Verdict::Inconclusive, Some(2)));
    let (verdict, needed) = judge(4, &cpu("max = '+13%'"));
    assert_eq!(
        (verdict, judge(needed.unwrap(), &cpu("max = '+13%'")).0),
        (Verdict::Inconclusive, Verdict::Pass)
    );

    let unmeasured = format!("{}\n[[rule]]\nmetric = 'l3-misses'\nmax = '+5%'", cpu("max = '+30%'"));
    assert_eq!(judge(4, &unmeasured).0, Verdict::Inconclusive);
    assert_eq!(judge(4, &format!("{unmeasured}\nrequired = false")).0, Verdict::Pass);
}

#[test]
fn tsc_cycles_are_never_compared_with_pmu_cycles() {
    let mut sides = in_turns(2, |_, _| window(0.5, &[(20, 1e4)]));
    let mut compared = |sources: [&str; 2]| {
        for (run, source) in sides
            .iter_mut()
            .zip(sources)
            .flat_map(|(runs, source)| runs.iter_mut().map(move |run| (run, source)))
        {
            run.meta.events =
                vec![Event { source: Some(source.into()), ..Event::new(Event::CYCLES, EventUse::Counted) }];
            run.windows[0]
                .routes
                .values_mut()
                .for_each(|route| route.counters = [(EventId(0), route.cpu_ns.clone())].into());
        }
        overall(&compare(&sides, None, &Profiles::load(None).unwrap()), Event::CYCLES, None).is_some()
    };
    assert!(compared([Event::TSC_SOURCE; 2]) && !compared([Event::TSC_SOURCE, "cpu-cycles"]));
}

#[test]
fn requests_that_outlast_their_burst_count_in_latency() {
    let stuck = Unfinished { requests: 100, wall_ns: 100 * 1_000_000_000, cpu_ns: 0 };
    let sides = in_turns(3, |side, _| {
        let unfinished = [(RouteId(0), stuck)].into_iter().take(side).collect();
        Window { unfinished, ..window(0.5, &[(2000, 1e4)]) }
    });
    let policy = "[[rule]]\nmetric = 'latency_p99'\nmax = '+20%'";
    let found = compare(&sides, Some(policy), &Profiles::load(None).unwrap());
    assert_eq!(found.verdict, Some(Verdict::Fail));
    assert!((overall(&found, "latency_p99", None).unwrap().candidate_value / 1e9 - 1.0).abs() < 0.02);
}

#[test]
fn a_route_that_hangs_through_short_bursts_fails_and_a_slow_one_does_not() {
    let verdict = |usual_ns: f64| {
        let stuck = Unfinished { requests: 5, wall_ns: 5 * 200_000_000, cpu_ns: 0 };
        let sides = in_turns(3, |side, _| match side {
            0 => window(0.5, &[(100, 1e6), (5, usual_ns)]),
            _ => Window { unfinished: [(RouteId(1), stuck)].into(), ..window(0.5, &[(100, 1e6)]) },
        });
        compare(&sides, Some("[[rule]]\nmetric = 'cpu_ns'\nmax = '+20%'"), &Profiles::load(None).unwrap())
            .verdict
    };
    assert_eq!([verdict(1e6), verdict(150e6)], [Some(Verdict::Fail), Some(Verdict::Inconclusive)]);
}

#[test]
fn a_policy_gates_on_ipc_and_on_misses_per_thousand_instructions() {
    let events = [Event::CYCLES, Event::INSTRUCTIONS, Event::L3_MISSES];
    let judge = |cycles_source: &str, rule: &str| {
        let mut sides = in_turns(3, |side, _| {
            let mut window = window(0.5, &[(20, 1e4)]);
            let counts: [u64; 3] = [[10_000, 20_000, 40], [16_000, 20_000, 100]][side];
            let counters = (0..).zip(counts.map(|count| Histogram::from_iter([count; 20])));
            window.routes.values_mut().for_each(|route| {
                route.counters = counters.clone().map(|(event, counts)| (EventId(event), counts)).collect()
            });
            window
        });
        for run in sides.iter_mut().flatten() {
            run.meta.events = events
                .map(|name| Event { source: Some(name.into()), ..Event::new(name, EventUse::Counted) })
                .into();
            run.meta.events[0].source = Some(cycles_source.into());
        }
        let found = compare(&sides, Some(&format!("[[rule]]\n{rule}")), &Profiles::load(None).unwrap());
        let ratio = found.candidates[0].rules[0].ratio.map(|ratio| (1000.0 * ratio.value).round() / 1000.0);
        (found.verdict.unwrap(), ratio)
    };
    assert_eq!(judge("cpu-cycles", "metric = 'IPC'\nmin = '-10%'"), (Verdict::Fail, Some(0.625)));
    assert_eq!(judge("cpu-cycles", "metric = 'l3-mpki'\nmax = '3x'"), (Verdict::Pass, Some(2.5)));
    assert_eq!(judge(Event::TSC_SOURCE, "metric = 'ipc'\nmin = '-10%'"), (Verdict::Inconclusive, None));
}
