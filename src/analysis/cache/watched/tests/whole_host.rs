//! Tests sharing, the ranking of data and the figures under load, on simulated workers that make random
//! look-ups in several parts of their data.

use super::*;
use crate::analysis::answers;
use crate::analysis::statistics::bisect;
use crate::model::{DataKind, Histogram, RouteWindow, Window};
use crate::profiles::WhatIf;

#[derive(Clone, Debug)]
struct Part {
    data: DataKind,
    mib: f64,
    look_ups: f64,
    is_shared: bool,
    words_in_use: usize,
}

fn part(data: DataKind, mib: f64, look_ups: f64, is_shared: bool) -> Part {
    Part { data, mib, look_ups, is_shared, words_in_use: 1 }
}

impl Part {
    fn period_ns(&self) -> f64 {
        self.mib * MIB / LINE_BYTES as f64 / self.look_ups * REQUEST_NS
    }

    /// The share of the part that is not touched while each of `workers` runs for `ns`.
    fn untouched(&self, workers: f64, ns: f64) -> f64 {
        (-ns * if self.is_shared { workers } else { 1.0 } / self.period_ns()).exp()
    }
}

/// The misses of a request in one LRU cache for all the workers, by Che's approximation.
fn misses(parts: &[Part], workers: f64, cache_mib: f64) -> f64 {
    let mib = |part: &Part, ns| {
        part.mib * if part.is_shared { 1.0 } else { workers } * (1.0 - part.untouched(workers, ns))
    };
    let ns = bisect(1.0..1e12, |ns| parts.iter().map(|part| mib(part, ns)).sum::<f64>() >= cache_mib);
    parts.iter().map(|part| part.look_ups * part.untouched(workers, ns)).sum()
}

/// A recording on a host that keeps all of the data in its cache.
fn watch(parts: &[Part], seed: u64) -> Recording {
    let (mut recording, mut random) = (POINTER_CHASE.watch(0, 1.0, 0), fastrand::Rng::with_seed(seed));
    let (all_mib, mut strata_bytes) = (parts.iter().map(|part| part.mib).sum::<f64>(), [0; Stratum::COUNT]);
    strata_bytes[Stratum::Cached as usize] = (all_mib * MIB) as u64;
    let watched_ns = 6.0 * parts.iter().map(Part::period_ns).fold(0.0, f64::max);
    let line = |_| {
        let mut left = random.f64() * all_mib;
        let mut passed = parts.iter().skip_while(|part| {
            left -= part.mib;
            left > 0.0
        });
        let part = passed.next().unwrap();
        let wait_ns = -part.period_ns() * (1.0 - random.f64()).ln();
        let words = random.choose_multiple(0..WORDS_IN_LINE, WATCHED_WORDS);
        let fired = words.iter().filter(|&&word| word < part.words_in_use && wait_ns < watched_ns);
        WatchedLine {
            touches_ns: fired.map(|_| wait_ns as u64).collect(),
            data: Some(part.data.clone()),
            is_shared: Some(part.is_shared),
            ..WatchedLine::untouched(Tid(1), Stratum::Cached, SURVEY_PASSES, strata_bytes, watched_ns as u64)
        }
    };
    recording.watched = (0..4000).map(line).collect();
    let each = Histogram::from_iter([REQUEST_NS as u64; 2000]);
    let route = RouteWindow { requests: 2000, cpu_ns: each.clone(), wall_ns: each, ..RouteWindow::default() };
    let routes = [(RouteId(0), route)].into();
    recording.windows =
        vec![Window { duration_ns: 1 << 30, probed_ns: 1 << 30, routes, ..Window::default() }];
    recording.routes = vec!["/a".into()];
    recording
}

fn analyse_with(recording: &Recording, what_if: &str) -> Sensitivity {
    let mut profiles = Profiles::load(None).unwrap();
    profiles.generations.push(WhatIf::parse(what_if).unwrap().host(&profiles).unwrap());
    Sensitivity::of(&[recording], &profiles).unwrap()
}

fn answer<'s>(found: &'s Sensitivity, name: &str) -> &'s GenerationCost {
    answers(&found.generations).find(|cost| cost.name == name).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, ..crate::testing::seeded() })]

    #[test]
    fn many_workers_miss_as_they_would_in_one_lru_cache(
        private_mib in 2.0..5.0,
        shared_mib in 2.0..12.0,
        shared_look_ups in 100.0..600.0,
        workers in prop::sample::select(vec![16.0, 32.0]),
        seed: u64,
    ) {
        let parts = [part(DataKind::LuaTables, private_mib, 300.0, false), part(DataKind::SharedMemory, shared_mib, shared_look_ups, true)];
        let found = analyse_with(&watch(&parts, seed), &format!("cores={workers},threads={workers},l2=1KB,l3=20MB"));
        for (size, mib) in [(found.private_bytes.unwrap(), private_mib), (found.shared_bytes.unwrap(), shared_mib)] {
            prop_assert!(is_near(size.value, mib * MIB, 0.2) && covers(size, mib * MIB), "{size:?}");
        }
        let (composed, truth) = (answer(&found, "what-if").misses_per_request.unwrap(), misses(&parts, workers, 20.0));
        prop_assert!(is_near(composed.value, truth, 0.15) && covers(composed, truth), "{composed:?} should be {truth}");
    }
}

#[test]
fn data_that_is_all_private_or_all_shared_gives_that_extreme() {
    for (sharing, mib) in [(Sharing::Private, 3.0), (Sharing::Shared, 50.0)] {
        let found = analyse(&watch(&[part(DataKind::LuaTables, mib, 300.0, sharing == Sharing::Shared)], 1));
        let extreme =
            found.generations.iter().find(|cost| cost.name == "gen13" && cost.sharing == sharing).unwrap();
        let [measured, extreme] =
            [answer(&found, "gen13"), extreme].map(|cost| cost.misses_per_request.unwrap().value);
        assert!(is_near(measured, extreme, 0.03), "{measured} should be {extreme}");
    }
}

#[test]
fn with_no_second_worker_sharing_is_absent_and_the_private_row_is_the_answer() {
    let mut recording = watch(&[part(DataKind::SharedMemory, 3.0, 300.0, true)], 2);
    recording.watched.iter_mut().for_each(|line| line.is_shared = None);
    let found = analyse(&recording);
    assert_eq!((found.private_bytes, found.shared_bytes, found.data[0].shared_share), (None, None, None));
    let gen13 = answer(&found, "gen13");
    assert!(gen13.sharing == Sharing::Private && !gen13.load.is_empty());
    assert!(is_near(
        found.data[0].misses_per_request.unwrap().value,
        gen13.misses_per_request.unwrap().value,
        0.01
    ));
}

#[test]
fn kinds_are_ranked_by_their_misses_and_halving_one_is_foretold() {
    let mut parts = [
        Part { words_in_use: 8, ..part(DataKind::LuaStrings, 1.5, 300.0, false) },
        part(DataKind::Zone("big".into()), 6.0, 600.0, true),
        part(DataKind::LuaTables, 3.0, 600.0, false),
    ];
    let found = analyse(&watch(&parts, 3));
    assert_eq!(
        Vec::from_iter(found.data.iter().map(|kind| &*kind.name).take(3)),
        ["Lua tables", "Lua strings", "shared zone big"]
    );
    for (kind, (mib, line_used)) in found.data.iter().zip([(3.0, 0.125), (1.5, 1.0), (6.0, 0.125)]) {
        assert!(
            is_near(kind.bytes.value, mib * MIB, 0.15) && is_near(kind.line_used.unwrap(), line_used, 0.1),
            "{kind:?}"
        );
    }
    parts[2].mib /= 2.0;
    let halved = analyse(&watch(&parts, 3));
    let [foretold, then] =
        [found.data[0].if_halved.misses_per_request, answer(&halved, "gen13").misses_per_request];
    assert!(is_near(foretold.unwrap().value, then.unwrap().value, 0.1), "{foretold:?} should be {then:?}");
}

#[test]
fn misses_grow_dearer_with_load_and_never_use_more_bandwidth_than_there_is() {
    let found = analyse_with(
        &watch(&[part(DataKind::LuaTables, 6.0, 600.0, false)], 4),
        "base=gen13,name=narrow,bandwidth=40GB/s",
    );
    for name in ["gen13", "narrow"] {
        let load = &answer(&found, name).load;
        assert!(load.windows(2).all(|pair| pair[0].cost_ratio.value < pair[1].cost_ratio.value), "{load:?}");
        assert!(load.iter().all(|point| point.bandwidth_share.unwrap() < 1.0), "{load:?}");
    }
    // A request moves 1.3 lines for each miss, and the host sustains three quarters of its peak.
    let narrow = answer(&found, "narrow");
    let most_per_second = 0.75 * 40e9 / (1.3 * 64.0 * narrow.misses_per_request.unwrap().value);
    assert!(
        is_near(narrow.load.last().unwrap().requests_per_second.unwrap().value, most_per_second, 0.1),
        "{narrow:?}"
    );
}
