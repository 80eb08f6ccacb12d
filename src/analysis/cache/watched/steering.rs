//! Tells a watch that is under way how long to watch each line, and when it has enough.

use super::evidence::{Evidence, Timing};
use super::miss_cost::MissCostSource;
use super::miss_curve::LEAST_CACHE_BYTES;
use super::model::Model;
use crate::analysis::cache::rounds::Rounds;
use crate::analysis::statistics::quantile;
use crate::model::{Estimate, Recording, Steering};
use crate::profiles::{Profiles, Sharing};

/// With fewer lines, the intervals themselves are too noisy to stop by.
const FEWEST_LINES: usize = 300;
/// With fewer touches, every resample can agree on a size that is far from the truth.
const FEWEST_TOUCHED: usize = 100;
/// From the low end of the working set's interval to the high end, without the biases that no run can remove.
const USEFUL_WIDTH: f64 = 1.25;
/// The misses on each generation must be known to within this share of themselves,
const USEFUL_SHARE: f64 = 0.25;
/// or this share of those with the least cache,
const USEFUL_SHARE_OF_MOST: f64 = 0.06;
/// or so closely that the doubt is under this share of the CPU time, were every miss waited for.
const NEGLIGIBLE_TIME: f64 = 0.02;

/// How far a watch has come.
#[derive(Default)]
pub struct WatchProgress {
    pub steering: Steering,
    /// Its interval leaves out the method's biases.
    pub working_set_bytes: Option<Estimate>,
}

/// Whether a longer run would make the curve much more useful for these generations.
pub(super) fn is_precise(evidence: &Evidence, noise: &Model, profiles: &Profiles) -> bool {
    let size = noise.median(|draw| draw.working_set.bytes);
    let most = noise.mean(|draw| draw.miss_rate(LEAST_CACHE_BYTES + draw.code_bytes)).value;
    let is_known = |cache_bytes: u64| {
        let rate = noise.mean(|draw| draw.miss_rate(cache_bytes as f64));
        let negligible = NEGLIGIBLE_TIME / f64::from(evidence.miss_times.dependent_ns);
        (rate.high - rate.low) / 2.0
            <= (USEFUL_SHARE * rate.value).max(USEFUL_SHARE_OF_MOST * most).max(negligible)
    };
    evidence.lines.len() >= FEWEST_LINES
        && size.high <= (USEFUL_WIDTH * size.low).max(LEAST_CACHE_BYTES)
        && profiles.generations.iter().filter_map(|host| host.cache_bytes(Sharing::Private)).all(is_known)
        // An extrapolated size is narrow only because the resident memory caps it.
        && !noise.is_extrapolated()
        && (evidence.touched_lines() >= FEWEST_TOUCHED || Model::of(evidence).is_surely_small())
}

impl WatchProgress {
    pub fn of(recording: &Recording, profiles: &Profiles) -> WatchProgress {
        let recordings = [recording];
        let has_rounds = Timing::of(&recordings, &mut Rounds::default()).is_some();
        let Some(evidence) = Evidence::of(&recordings, None) else {
            return WatchProgress::default();
        };
        let noise = Model::of_noise(&evidence);
        let steering = Steering {
            // Watches that are too short cost more than those that are too long.
            reuse_ns: quantile(noise.plain.iter().map(|draw| draw.working_set.ns), 0.75),
            is_precise: is_precise(&evidence, &noise, profiles),
            has_stalls: noise.source() == MissCostSource::Stalls,
            has_rounds,
        };
        WatchProgress { steering, working_set_bytes: Some(noise.median(|draw| draw.working_set.bytes)) }
    }
}
