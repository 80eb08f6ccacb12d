//! Tests the timing-only analysis on simulated eviction and resctrl experiments, whose answers are known in
//! closed form.

use super::*;
use crate::analysis::{Basis, GenerationCost};
use crate::model::{Bin, Canary, Experiment, Footprint, Round, RouteId, Rung, Step};
use crate::profiles::Sharing;
use proptest::prelude::*;

const MIB: f64 = 1_048_576.0;
const HIT_NS: f64 = 5.0;
const MISS_NS: f64 = 100.0;
const HOST_CACHE: f64 = 8.0 * MIB;

/// A simulated program, each of whose requests makes `loads` uniform random loads over `bytes`.
#[derive(Clone, Copy)]
struct Program {
    bytes: f64,
    loads: f64,
    /// The share of a miss's time that shows. Prefetching hides the rest.
    exposed_share: f64,
    /// The bytes of touched pages for each byte that is used.
    page_spread: f64,
    /// Whether a PMU counts the lines that are fetched.
    counted: bool,
}

const POINTER_CHASE: Program =
    Program { bytes: MIB, loads: 2000.0, exposed_share: 1.0, page_spread: 1.0, counted: false };

impl Program {
    /// The distinct bytes that this many requests touch.
    fn touched(&self, requests: f64) -> f64 {
        self.bytes * (1.0 - (-requests * self.loads * 64.0 / self.bytes).exp())
    }

    fn round(&self, index: usize, random: &mut fastrand::Rng) -> Round {
        let drift = 0.8 + 0.4 * random.f64();
        let mut request = |position: u16| {
            let fetched = (self.touched(f64::from(position) + 1.0) - self.touched(position.into())) / 64.0;
            let cpu_ns = (HIT_NS * self.loads * drift + self.exposed_share * MISS_NS * fetched)
                * (0.98 + 0.04 * random.f64());
            let fills = self.counted.then_some(fetched as u64);
            Bin {
                position,
                route: RouteId(0),
                requests: 1,
                cpu_ns: cpu_ns as u64 + 900,
                probe_ns: 900,
                fills,
            }
        };
        let bytes = 512 << 10 << (index % 6);
        Round {
            burst_ns: 1,
            rejected: None,
            canary: Canary {
                bytes: 1 << 20,
                hot: 5.0,
                evicted: 105.0,
                flushed: 100.0,
                refill: 100.0,
                sparse: index.is_multiple_of(5),
            },
            interrupted: Vec::new(),
            recovery: (0..120).map(&mut request).collect(),
            untimed: false,
            threads: 1,
            rung: Some(Rung { bytes, load_ns: if bytes as f64 > HOST_CACHE { 100.0 } else { 69.9 } }),
        }
    }

    fn record(&self, rounds: usize, surveyed: bool) -> Recording {
        let (mut recording, mut random) = (blank(Method::Evict), fastrand::Rng::with_seed(self.bytes as u64));
        recording.rounds = (0..rounds).map(|index| self.round(index, &mut random)).collect();
        let series = |scale: f64| {
            Vec::from([0, 2, 8, 26, 80, 242].map(|requests| Footprint {
                requests,
                bytes: (scale * self.touched(requests.into())) as u64,
            }))
        };
        let all = Footprint { requests: 1, bytes: (self.page_spread * self.bytes) as u64 };
        recording.observations.push(Observation::Pages { pause_ns: 1, counts: vec![all] });
        recording
            .observations
            .extend([0.98, 1.0, 1.02].map(series).map(Observation::Survey).into_iter().filter(|_| surveyed));
        recording
    }
}

fn blank(method: Method) -> Recording {
    let mut recording = Recording { routes: vec!["/a".into(), "/b".into()], ..Recording::default() };
    recording.meta.experiment = Some(Experiment::new(method));
    recording
}

fn analyse(recording: &Recording) -> Sensitivity {
    Sensitivity::of(&[recording], &Profiles::load(None).unwrap()).unwrap()
}

fn generation_cost<'g>(
    generations: &'g [GenerationCost],
    name: &str,
    sharing: Sharing,
) -> &'g GenerationCost {
    generations.iter().find(|cost| cost.name == name && cost.sharing == sharing).unwrap()
}

fn covers(estimate: Option<Estimate>, truth: f64) -> bool {
    estimate.is_some_and(|estimate| (estimate.low..=estimate.high).contains(&truth))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, ..crate::testing::seeded() })]

    #[test]
    fn random_loads_give_their_size_and_the_closed_form(mib in 2.0..4.0, share in 0.15..0.3) {
        let program = Program { bytes: mib * MIB, loads: mib * MIB / 64.0 * share, ..POINTER_CHASE };
        let found = analyse(&program.record(12, true));
        prop_assert!((found.working_set_bytes.unwrap().value / program.bytes - 1.0).abs() < 0.03);
        let gen13 = generation_cost(&found.generations, "gen13", Sharing::Private);
        let truth = 1.0 + (1.0 - 1.5 / mib) * MISS_NS / HIT_NS;
        prop_assert!(gen13.basis == Basis::Projected && covers(gen13.cost_ratio, truth), "{gen13:?}");
        prop_assert!(covers(gen13.requests_per_second, 384e9 / (HIT_NS * program.loads * truth)));
    }
}

#[test]
fn prefetched_data_is_sized_by_a_counter_or_a_survey_and_bounded_by_pages() {
    let hidden = Program { exposed_share: 0.1, page_spread: 8.0, ..POINTER_CHASE };
    let size = |program: Program, surveyed| analyse(&program.record(12, surveyed)).working_set_bytes.unwrap();
    let (paged, surveyed, counted) =
        (size(hidden, false), size(hidden, true), size(Program { counted: true, ..hidden }, false));
    assert!([paged, surveyed, counted].into_iter().all(|size| covers(Some(size), MIB)));
    assert!(paged.value < 0.2 * MIB && paged.high >= 8.0 * MIB && surveyed.high < 1.5 * MIB);
    assert!((surveyed.value / MIB - 1.0).abs() < 0.1 && counted.low > 0.8 * MIB);
}

#[test]
fn nothing_is_projected_above_the_cache_that_the_host_gave() {
    let found = analyse(&POINTER_CHASE.record(12, true));
    assert!(found.finding == Some(Finding::Sensitive) && covers(found.host_cache_bytes, HOST_CACHE));
    assert!(found.curve.is_sorted_by(|a, b| a.cost_ratio.value >= b.cost_ratio.value));
    for cost in &found.generations {
        assert_eq!(cost.basis == Basis::Bound, cost.cache_bytes as f64 > HOST_CACHE, "{cost:?}");
    }
}

#[test]
fn the_same_flat_recovery_is_insensitive_or_already_missing_by_what_it_touches() {
    for (bytes, finding) in [(MIB, Finding::Insensitive), (256.0 * MIB, Finding::AlreadyMissing)] {
        let mut recording = Program { bytes, ..POINTER_CHASE }.record(12, true);
        recording
            .rounds
            .iter_mut()
            .flat_map(|round| &mut round.recovery)
            .for_each(|bin| bin.cpu_ns = 200_000);
        assert_eq!(analyse(&recording).finding, Some(finding));
    }
}

#[test]
fn failed_evictions_and_short_runs_are_inconclusive() {
    let mut weak = POINTER_CHASE.record(40, true);
    weak.rounds[10..]
        .iter_mut()
        .zip([9.0, f32::NAN].into_iter().cycle())
        .for_each(|(round, ns)| round.canary.evicted = ns);
    for (found, why) in [(analyse(&weak), "canary"), (analyse(&POINTER_CHASE.record(3, true)), "longer")] {
        assert_eq!((found.status, found.finding, found.cold_ratio), (Status::Inconclusive, None, None));
        assert!(found.reason.unwrap().to_string().contains(why));
    }
}

/// Analyses a resctrl experiment in which `/a` costs `slowdown` times as much below 4 MiB of L3, and `/b`
/// never changes. The mix of routes and the host's speed both drift.
fn analyse_resctrl(slowdown: f64, occupied_mib: u64, threads_per_core: u32) -> Sensitivity {
    let mut recording = blank(Method::Resctrl);
    let host = &mut recording.meta.host;
    (host.l2_bytes, host.cores, host.threads) = (Some(1 << 20), Some(16), Some(16 * threads_per_core));
    for (cycle, mib) in (1..6).flat_map(|cycle| [0, 2, 4, 32].map(|mib| (cycle, mib))) {
        let bin = |route, requests: u32, ratio: f64| {
            let cpu_ns = (f64::from(requests * (9 + cycle)) * 1000.0 * ratio) as u64;
            Bin { position: 0, route, requests, cpu_ns, probe_ns: 0, fills: None }
        };
        recording.observations.push(Observation::Step(Step {
            cycle,
            allowed_bytes: mib << 20,
            full_bytes: 32 << 20,
            occupied_bytes: Some(mib.min(occupied_mib) << 20),
            settled: true,
            threads: 1,
            bins: vec![
                bin(RouteId(0), 68 + mib as u32, if mib < 4 { slowdown } else { 1.0 }),
                bin(RouteId(1), 100, 1.0),
            ],
        }));
    }
    analyse(&recording)
}

#[test]
fn steps_give_each_route_its_own_cost_at_an_equal_mix() {
    let found = analyse_resctrl(3.0, 8, 1);
    let gen13 =
        |generations| generation_cost(generations, "gen13", Sharing::Private).cost_ratio.unwrap().value;
    let of = |route| gen13(&found.routes.iter().find(|found| found.route == route).unwrap().generations);
    assert_eq!([gen13(&found.generations), of("/a"), of("/b")], [2.0, 3.0, 1.0]);
    assert_eq!(found.working_set_bytes, Some(Estimate::new(5.0 * MIB, 3.0 * MIB, 5.0 * MIB)));
}

#[test]
fn a_worker_among_many_says_nothing_of_more_cache_than_it_held() {
    let found = analyse_resctrl(1.0, 2, 2);
    assert_eq!((found.finding, found.host_cache_bytes.map(|cache| cache.value)), (None, Some(2.5 * MIB)));
    let gen12 = generation_cost(&found.generations, "gen12", Sharing::Private);
    assert!(gen12.basis == Basis::Bound && gen12.cost_ratio.unwrap().low < 0.5, "{gen12:?}");
}

#[test]
fn a_host_projected_onto_itself_costs_the_same() {
    // A thread of Gen 13 has half of a core's L2, and holds 1 MiB of its domain.
    let found = analyse_resctrl(3.0, 1, 2);
    let gen13 = generation_cost(&found.generations, "gen13", Sharing::Private);
    assert_eq!((gen13.basis, gen13.cost_ratio.unwrap().value), (Basis::Projected, 1.0));
}
