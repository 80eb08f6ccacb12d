//! Tests the watchpoint analysis on simulated programs, whose answers are known in closed form.
//!
//! A *watch* notes when one sampled cache line is first touched. The *survey* times several reads of each
//! line beforehand, and sorts the lines into *strata* by their *hits*, the reads that found the line in
//! cache.

mod whole_host;

use super::*;
use crate::analysis::GenerationCost;
use crate::model::{
    Bin, Canary, Event, EventId, EventUse, Experiment, Frame, FrameId, FrameKind, LINE_BYTES, MissTimes,
    Round, RouteId, SURVEY_PASSES, Sample, Stack, StackId, Stratum, Tid, WATCHED_WORDS, WORDS_IN_LINE,
    WatchMeasurements, WatchedLine,
};
use crate::profiles::Sharing;
use proptest::prelude::*;
use statrs::distribution::{Binomial, Discrete};

const MIB: f64 = 1_048_576.0;
const REQUEST_NS: f64 = 50e3;
const LOADS: f64 = 300.0;
const DEPENDENT_NS: f32 = 100.0;

/// A thread whose requests each touch `LOADS` of its hot lines.
#[derive(Clone, Copy, Debug)]
struct Program {
    hot_bytes: f64,
    cold_bytes: f64,
    /// Whether the hot lines are visited in a cycle. Otherwise they are visited at random.
    scans: bool,
    words_in_use: usize,
    /// The chance that a hot line is in this host's cache at any moment.
    cached_chance: f64,
}

const POINTER_CHASE: Program = Program {
    hot_bytes: 6.0 * MIB,
    cold_bytes: 12.0 * MIB,
    scans: false,
    words_in_use: 1,
    cached_chance: 0.9,
};

impl Program {
    /// The mean time between visits to a hot line.
    fn period_ns(&self) -> f64 {
        self.hot_bytes / LINE_BYTES as f64 / LOADS * REQUEST_NS
    }

    fn misses_per_request(&self, cache_bytes: f64) -> f64 {
        let left = (1.0 - cache_bytes / self.hot_bytes).max(0.0);
        LOADS * if self.scans { left.ceil() } else { left }
    }

    /// The hot bytes that the survey would put in each stratum, by their number of hits.
    fn hot_groups(&self) -> Vec<(Stratum, u8, f64)> {
        let later = Binomial::new(self.cached_chance, (SURVEY_PASSES - 1).into()).unwrap();
        let groups = |hits: u8| {
            let stratum = [Stratum::Cold, Stratum::Stray].get(usize::from(hits)).copied();
            let bytes = self.hot_bytes * later.pmf(hits.into());
            [
                (Stratum::Cached, hits + 1, bytes * self.cached_chance),
                (stratum.unwrap_or(Stratum::OftenCached), hits, bytes * (1.0 - self.cached_chance)),
            ]
        };
        (0..SURVEY_PASSES).flat_map(groups).collect()
    }

    /// Simulates the watch of one line. A fifth of the lines come from the cold stratum, and the rest are
    /// hot.
    fn line(
        &self,
        watched_ns: f64,
        groups: &[(Stratum, u8, f64)],
        random: &mut fastrand::Rng,
    ) -> WatchedLine {
        let mut strata_bytes = [0; Stratum::COUNT];
        groups.iter().for_each(|&(stratum, _, bytes)| strata_bytes[stratum as usize] += bytes as u64);
        let unfound_bytes = strata_bytes[Stratum::Cold as usize] as f64;
        strata_bytes[Stratum::Cold as usize] += self.cold_bytes as u64;
        let mut left = random.f64() * (self.hot_bytes - unfound_bytes);
        let found = groups.iter().filter(|group| group.0 != Stratum::Cold).find(|group| {
            left -= group.2;
            left < 0.0
        });
        let (stratum, hits, is_hot) = match found.filter(|_| random.f64() > 0.2) {
            Some(&(stratum, hits, _)) => (stratum, hits, true),
            None => (Stratum::Cold, 0, random.f64() * (self.cold_bytes + unfound_bytes) < unfound_bytes),
        };
        let wait_ns = self.period_ns() * if self.scans { random.f64() } else { -(1.0 - random.f64()).ln() };
        let watched_words = random.choose_multiple(0..WORDS_IN_LINE, WATCHED_WORDS);
        let fired =
            watched_words.iter().filter(|&&word| word < self.words_in_use && is_hot && wait_ns < watched_ns);
        let touches_ns = fired.map(|_| wait_ns as u64).collect();
        WatchedLine {
            touches_ns,
            ..WatchedLine::untouched(Tid(1), stratum, hits, strata_bytes, watched_ns as u64)
        }
    }

    /// Simulates a recording of this many lines. The longest watches last for `periods` times `period_ns`.
    fn watch(&self, lines: usize, periods: f64, seed: u64) -> Recording {
        let (mut recording, mut random) = (Recording::default(), fastrand::Rng::with_seed(seed));
        let (groups, miss_times) =
            (self.hot_groups(), MissTimes { dependent_ns: DEPENDENT_NS, streamed_ns: 3.0 });
        let line = |index: usize| {
            let watched_ns = self.period_ns() * periods * [1.0, 0.5, 0.1][index % 3];
            self.line(watched_ns, &groups, &mut random)
        };
        recording.watched = (0..lines).map(line).collect();
        let watching = Some(WatchMeasurements { miss_times, threads: 1, ..WatchMeasurements::default() });
        recording.meta.experiment = Some(Experiment { watching, ..Experiment::new(Method::Watch) });
        recording
    }

    /// Adds evictions, after which each miss that the host would not have had costs `miss_ns`.
    fn evict(&self, mut recording: Recording, miss_ns: f64) -> Recording {
        let request = |position: u16| {
            let refilled_bytes = match (f64::from(position) + 1.0) * REQUEST_NS / self.period_ns() {
                periods if self.scans => periods * self.hot_bytes,
                periods => -(-periods).exp_m1() * self.hot_bytes,
            };
            let extra =
                (self.misses_per_request(refilled_bytes) - LOADS * (1.0 - self.cached_chance)).max(0.0);
            let cpu_ns = (REQUEST_NS + extra * miss_ns) as u64;
            Bin { position, route: RouteId(0), requests: 1, cpu_ns, probe_ns: 0, fills: None }
        };
        let round = Round {
            burst_ns: 1,
            rejected: None,
            canary: Canary {
                bytes: 1 << 20,
                hot: 5.0,
                evicted: 105.0,
                flushed: 100.0,
                refill: 100.0,
                sparse: false,
            },
            interrupted: Vec::new(),
            recovery: (0..(8.0 * self.period_ns() / REQUEST_NS) as u16).map(request).collect(),
            untimed: false,
            threads: 1,
            rung: None,
        };
        (recording.routes, recording.rounds) = (vec!["/a".into()], vec![round; 8]);
        recording
    }
}

/// Gives every touch the stack of one function, and that function this share of the CPU samples.
fn profiled(mut recording: Recording, share: f64) -> Recording {
    const SAMPLES: u64 = 4000;
    let frame = |name: &str| Frame::new(FrameKind::Native, Some(name.into()), "a");
    recording.frames = vec![frame("look_up"), frame("parse")];
    recording.stacks = [0, 1].map(|frame| Stack::new([FrameId(frame)], None)).into();
    recording.meta.events = vec![
        Event::new(Event::CPU_TIME, EventUse::Sampled),
        Event::new(Event::CACHE_SENSITIVITY, EventUse::Experiment),
    ];
    let sample = |time_ns, event, stack| Sample {
        time_ns,
        tid: Tid(1),
        event: EventId(event),
        stack: StackId(stack),
        period: 1,
        ..Sample::default()
    };
    let ticks = (0..SAMPLES).map(|tick| sample(tick, 0, u32::from(tick as f64 >= share * SAMPLES as f64)));
    recording.samples = ticks.collect();
    for (line, time_ns) in recording.watched.iter_mut().zip(SAMPLES..) {
        line.sample_ns = Some(time_ns);
        recording.samples.push(sample(time_ns, 1, 0));
    }
    recording
}

fn analyse(recording: &Recording) -> Sensitivity {
    Sensitivity::of(&[recording], &Profiles::load(None).unwrap()).unwrap()
}

fn private_cost<'s>(found: &'s Sensitivity, name: &str) -> &'s GenerationCost {
    found.generations.iter().find(|cost| cost.name == name && cost.sharing == Sharing::Private).unwrap()
}

fn covers(estimate: Estimate, truth: f64) -> bool {
    (estimate.low..=estimate.high).contains(&truth)
}

fn is_near(value: f64, truth: f64, error: f64) -> bool {
    (value / truth - 1.0).abs() < error
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, ..crate::testing::seeded() })]

    #[test]
    fn the_size_is_the_programs_whatever_the_host_keeps(
        mib in 1.0..40.0,
        cached_chance in 0.1..1.0,
        words_in_use in 1..=WORDS_IN_LINE,
        scans: bool,
        seed: u64,
    ) {
        let program = Program { hot_bytes: mib * MIB, cold_bytes: 50.0 * mib * MIB, scans, words_in_use, cached_chance };
        let size = analyse(&program.watch(3000, 5.0, seed)).working_set_bytes.unwrap();
        prop_assert!(is_near(size.value, program.hot_bytes, 0.12) && covers(size, program.hot_bytes), "{size:?}");
    }
}

#[test]
fn random_look_ups_miss_along_a_line_and_a_scan_falls_off_a_cliff() {
    for scans in [false, true] {
        let program = Program { hot_bytes: 2.0 * MIB, scans, ..POINTER_CHASE };
        let found = analyse(&program.evict(program.watch(3000, 5.0, 1), 50.0));
        for point in &found.curve {
            let (misses, filled) =
                (point.misses_per_request.unwrap(), point.cache_bytes as f64 / program.hot_bytes);
            let truth = program.misses_per_request(point.cache_bytes as f64);
            let is_right = (misses.value - truth).abs() < 0.1 * LOADS
                && covers(misses, truth.max(misses.value.min(3.0)));
            assert!(is_right || (0.8..1.25).contains(&filled), "{point:?} should be {truth}");
        }
    }
}

#[test]
fn evictions_give_the_cost_of_a_miss_even_where_prefetching_hides_most_of_it() {
    for (scans, miss_ns) in [(false, 90.0), (true, 4.0)] {
        let program = Program { hot_bytes: 2.0 * MIB, scans, ..POINTER_CHASE };
        let found = analyse(&program.evict(program.watch(3000, 5.0, 2), miss_ns));
        let watch = found.watch.as_ref().unwrap();
        assert_eq!(watch.miss_cost_source, MissCostSource::Evictions);
        assert!(is_near(watch.miss_cost_ns.value, miss_ns, 0.15), "{watch:?}");
    }
}

#[test]
fn a_generation_with_more_cache_than_this_host_is_cheaper() {
    let program = Program { hot_bytes: 4.0 * MIB, cached_chance: 0.75, ..POINTER_CHASE };
    let found = analyse(&program.evict(program.watch(3000, 5.0, 3), 90.0));
    let cost =
        |cache_bytes| 1.0 + (program.misses_per_request(cache_bytes) - 0.25 * LOADS) * 90.0 / REQUEST_NS;
    let (gen12, gen13) = (private_cost(&found, "gen12"), private_cost(&found, "gen13"));
    for generation in [gen12, gen13] {
        let (ratio, truth) = (generation.cost_ratio.unwrap(), cost(generation.cache_bytes as f64));
        assert!(
            is_near(ratio.value, truth, 0.06) && covers(ratio, truth),
            "{generation:?} should be {truth}"
        );
    }
    let over = gen13.over_predecessor.as_ref().unwrap();
    let truth = cost(gen13.cache_bytes as f64) / cost(gen12.cache_bytes as f64);
    assert!(over.name == "gen12" && covers(over.cost_ratio, truth) && over.cost_ratio.low > 1.1, "{over:?}");
}

#[test]
fn a_survey_that_misses_some_cached_lines_promises_no_gain_from_more_cache() {
    let kept = Program { hot_bytes: 0.5 * MIB, cached_chance: 1.0, ..POINTER_CHASE };
    let as_surveyed = Program { cached_chance: 0.9, ..kept };
    let found = analyse(&kept.evict(as_surveyed.watch(3000, 5.0, 4), 90.0));
    let ratio = private_cost(&found, "gen12").cost_ratio.unwrap();
    assert!(covers(ratio, 1.0) && found.missing_share == Some(0.0), "{ratio:?}");
}

#[test]
fn without_a_timed_miss_the_cost_runs_from_a_prefetched_one_to_a_page_walk() {
    let found = analyse(&POINTER_CHASE.watch(900, 5.0, 4));
    let watch = found.watch.as_ref().unwrap();
    assert_eq!(
        (watch.miss_cost_source, watch.miss_cost_ns.value),
        (MissCostSource::Latency, DEPENDENT_NS.into())
    );
    assert!(watch.miss_cost_ns.low < 5.0 && watch.miss_cost_ns.high > 150.0, "{watch:?}");
    assert!(found.curve[0].misses_per_request.is_none() && found.cold_ratio.is_none());
}

#[test]
fn misses_take_no_more_time_than_the_code_that_makes_them() {
    let program = Program { cached_chance: 0.2, ..POINTER_CHASE };
    let saved_with_plenty = |recording| 1.0 - analyse(&recording).curve.last().unwrap().cost_ratio.value;
    let watched = program.watch(1500, 5.0, 6);
    assert!(saved_with_plenty(watched.clone()) > 0.4);
    let saved = saved_with_plenty(profiled(watched, 0.25));
    assert!(is_near(saved, 0.25, 0.1), "{saved}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..crate::testing::seeded() })]

    /// A damaged file may hold any number, and the analysis must still give a finite or inconclusive result.
    #[test]
    fn extreme_numbers_give_a_report(
        every in prop::sample::select(vec![1, 3, 100]),
        field in 0..6,
        number in prop::sample::select(vec![0, 1, u32::MAX.into(), u64::MAX]),
    ) {
        let mut recording = profiled(POINTER_CHASE.watch(200, 5.0, 7), 0.5);
        let watching = recording.meta.experiment.as_mut().unwrap().watching.as_mut().unwrap();
        for line in recording.watched.iter_mut().step_by(every) {
            match field {
                0 => line.watched_ns = number,
                1 => line.strata_bytes.fill(number),
                2 => line.touches_ns.fill(number),
                3 => line.hits = number as u8,
                4 => watching.miss_times.dependent_ns = number as f32,
                _ => watching.user_code.seen_once = number as u32,
            }
        }
        let found = analyse(&recording);
        prop_assert_eq!(found.status == Status::Inconclusive, found.reason.is_some());
        prop_assert!(found.curve.iter().all(|point| point.cost_ratio.value.is_finite()), "{:?}", found.curve);
    }
}

/// The wrong answer would be a small size with a narrow interval, which calls a small cache safe.
#[test]
fn watches_that_end_too_soon_do_not_give_a_small_size() {
    for seed in 0..8 {
        let found = analyse(&POINTER_CHASE.watch(1500, 0.3, seed));
        assert!(
            found.working_set_bytes.is_none_or(|size| size.high > POINTER_CHASE.hot_bytes),
            "{:?}",
            found.working_set_bytes
        );
    }
}

#[test]
fn with_few_touches_the_interval_still_holds_the_size() {
    let program = Program { cached_chance: 0.1, ..POINTER_CHASE };
    let sizes = (0..20).filter_map(|seed| analyse(&program.watch(100, 6.0, seed)).working_set_bytes);
    let held: Vec<bool> = sizes.map(|size| covers(size, program.hot_bytes)).collect();
    assert!(held.len() >= 15 && held.iter().filter(|&&covers| !covers).count() <= 1, "{held:?}");
}

#[test]
fn a_survey_that_finds_nothing_leaves_a_large_heap_in_doubt() {
    let blind = Program { cold_bytes: 2000.0 * MIB, cached_chance: 0.0, ..POINTER_CHASE };
    for (recording, why) in
        [(blind.watch(600, 5.0, 5), "were touched"), (POINTER_CHASE.watch(30, 5.0, 5), "are needed")]
    {
        let found = analyse(&recording);
        assert!(found.status == Status::Inconclusive && found.generations.is_empty());
        assert!(found.reason.unwrap().to_string().contains(why), "{:?}", found.reason);
    }
}

#[test]
fn a_watch_goes_on_while_its_size_is_extrapolated() {
    let profiles = Profiles::load(None).unwrap();
    let scan = Program { hot_bytes: 64.0 * MIB, cold_bytes: MIB, scans: true, ..POINTER_CHASE };
    let stops = |periods| WatchProgress::of(&scan.watch(17_000, periods, 1), &profiles).steering.is_precise;
    assert_eq!([stops(0.3), stops(4.0)], [false, true]);
}
