//! Analyses a watchpoint experiment while it runs, to tell it how long to watch each cache line and when to
//! stop.
//!
//! The thresholds are judgements that trade the length of a run against the width of its intervals.

use super::evidence::{Evidence, Timing};
use super::miss_cost::MissCostSource;
use super::miss_curve::MIN_CACHE_BYTES;
use super::model::{Model, SURELY_SMALL_BYTES};
use crate::analysis::cache::rounds::Rounds;
use crate::analysis::statistics::quantile;
use crate::model::{Estimate, Recording, Steering};
use crate::profiles::{Profiles, Sharing};

/// A run goes on until this many lines were watched. With fewer, the intervals are too noisy to stop by.
const MIN_LINES: usize = 300;
/// A run goes on until this many lines were touched, unless the working set is surely small. With fewer,
/// every resample can agree on a size that is far from the truth.
const MIN_TOUCHED: usize = 100;
/// The working set is precise once the high end of its interval is within this factor of the low end. That
/// interval leaves out the biases that no run can remove.
const PRECISE_SIZE_FACTOR: f64 = 1.25;
/// The split into private and shared data is precise once its margin of error is within this share of the
/// smaller part.
const PRECISE_SHARE_OF_PART: f64 = 0.15;
/// The split is also precise once its margin is within this share of the working set.
const PRECISE_SHARE_OF_WHOLE: f64 = 0.04;
/// A host generation's miss rate is precise once its margin of error is within this share of the rate.
const PRECISE_SHARE_OF_RATE: f64 = 0.15;
/// A miss rate is also precise once its margin is within this share of the rate with the smallest cache.
const PRECISE_SHARE_OF_PEAK: f64 = 0.06;
/// A miss rate is also precise once its margin is worth under this share of the CPU time, at full latency.
const NEGLIGIBLE_TIME_SHARE: f64 = 0.02;

/// The result so far of a watchpoint experiment that is still running.
#[derive(Default)]
pub struct WatchProgress {
    pub steering: Steering,
    /// The working set so far. Its interval leaves out the method's biases.
    pub working_set_bytes: Option<Estimate>,
}

/// Whether the curve is precise enough at each generation's cache size that a longer run would add little.
pub(super) fn is_precise(evidence: &Evidence, noise: &Model, profiles: &Profiles) -> bool {
    let size = noise.median(|draw| draw.working_set.bytes);
    let peak_rate = noise.mean(|draw| draw.miss_rate(MIN_CACHE_BYTES + draw.code_bytes)).value;
    let is_known = |cache_bytes: u64| {
        let rate = noise.mean(|draw| draw.miss_rate(cache_bytes as f64));
        let negligible = NEGLIGIBLE_TIME_SHARE / f64::from(evidence.miss_times.dependent_ns);
        (rate.high - rate.low) / 2.0
            <= (PRECISE_SHARE_OF_RATE * rate.value).max(PRECISE_SHARE_OF_PEAK * peak_rate).max(negligible)
    };
    let shared = noise.median(|draw| draw.shared_bytes / draw.working_set.bytes.max(1.0));
    let shared_margin =
        (PRECISE_SHARE_OF_PART * shared.value.min(1.0 - shared.value)).max(PRECISE_SHARE_OF_WHOLE);
    evidence.lines.len() >= MIN_LINES
        && ((shared.high - shared.low) / 2.0 <= shared_margin || size.high <= SURELY_SMALL_BYTES)
        && size.high <= (PRECISE_SIZE_FACTOR * size.low).max(MIN_CACHE_BYTES)
        && profiles.generations.iter().filter_map(|host| host.cache_bytes(Sharing::Private)).all(is_known)
        // An extrapolated size is narrow only because the resident memory caps it.
        && !noise.is_extrapolated()
        && (evidence.touched_lines() >= MIN_TOUCHED || Model::of(evidence).is_surely_small())
}

impl WatchProgress {
    pub fn of(recording: &Recording, profiles: &Profiles) -> WatchProgress {
        let copy = recording.curve_as_experiment();
        let recordings = [copy.as_ref().unwrap_or(recording)];
        let has_rounds = Timing::of(&recordings, &mut Rounds::default()).is_some();
        let Some(evidence) = Evidence::of(&recordings, None) else {
            return WatchProgress::default();
        };
        let noise = Model::of_noise(&evidence);
        let steering = Steering {
            // The upper quartile is used, because watching too briefly loses more than watching too long.
            reuse_ns: quantile(noise.noise_only.iter().map(|draw| draw.working_set.ns), 0.75),
            is_precise: is_precise(&evidence, &noise, profiles),
            has_stalls: noise.source() == MissCostSource::Stalls,
            has_rounds,
        };
        WatchProgress { steering, working_set_bytes: Some(noise.median(|draw| draw.working_set.bytes)) }
    }
}
