//! How much of a request's cost depends on cache, and what that means for each host generation.

mod allocation;
mod curve;
mod doubt;
pub(super) mod gains;
mod projection;
mod recovery;
mod rounds;
mod unwatched;
mod watched;

pub use projection::{Basis, GenerationCost};
pub use watched::{MissCostSource, WatchProgress};

use crate::analysis::leaf::leaf;
use crate::model::{Estimate, Experiment, Latency, Method, Recording, Sample, Watching};
use crate::profiles::Profiles;
use doubt::Doubt;
use gains::{FunctionGain, Gains};
use rounds::Rounds;
use schemars::JsonSchema;
use serde::Serialize;

/// Data this small stays in L1 on any host, and our own probes bring about as much with them.
const TRIVIAL_BYTES: f64 = 64.0 * 1024.0;
/// The least share of a request's time on misses at which it has already lost its cache.
const MISSING_SHARE: f64 = 0.2;
/// A program is sensitive if it costs this many times as much with no cache, and its whole interval is above
/// `CLEARLY_DEARER`.
const SENSITIVE_RATIO: f64 = 1.15;
const CLEARLY_DEARER: f64 = 1.05;
/// A program is insensitive if the whole interval of that cost ratio is below this.
const INSENSITIVE_RATIO: f64 = 1.25;
/// A size is rough if its interval spans more than this factor.
const ROUGH_SIZE: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Measured,
    Inconclusive,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Finding {
    Sensitive,
    Insensitive,
    AlreadyMissing,
}

impl Finding {
    /// Judges the cost ratio with no cache, or with the least cache that was measured.
    fn from_ratio(starved: Estimate) -> Option<Finding> {
        if starved.value >= SENSITIVE_RATIO && starved.low > CLEARLY_DEARER {
            Some(Finding::Sensitive)
        } else {
            (starved.high < INSENSITIVE_RATIO).then_some(Finding::Insensitive)
        }
    }

    /// A program that misses already is still sensitive if less cache would make it dearer yet.
    fn from_curve(found: &Sensitivity, missing_share: f64) -> Option<Finding> {
        let least = found.curve.first()?.cost_ratio;
        let most = found.curve.last()?.cost_ratio;
        let by_curve = Finding::from_ratio(least);
        if missing_share >= MISSING_SHARE && by_curve != Some(Finding::Sensitive) {
            Some(Finding::AlreadyMissing)
        } else if by_curve == Some(Finding::Insensitive) && found.working_set_bytes?.high <= TRIVIAL_BYTES {
            by_curve
        } else if [by_curve, found.cold_ratio.and_then(Finding::from_ratio)]
            .contains(&Some(Finding::Sensitive))
        {
            Some(Finding::Sensitive)
        } else {
            // With a wide interval on the cost of a miss, it may be flat only because it misses everything here.
            by_curve.filter(|_| most.low > 1.0 - MISSING_SHARE)
        }
    }
}

/// What a request costs with one amount of cache.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Point {
    pub cache_bytes: u64,
    pub cost_ratio: Estimate,
    /// These misses are modelled, never counted.
    pub misses_per_request: Option<Estimate>,
}

/// What one thread touches in some of its CPU time, on average.
#[derive(Debug, Serialize, JsonSchema)]
pub struct FootprintPoint {
    pub cpu_ns: f64,
    /// The requests that the thread serves in that time.
    pub requests: Option<f64>,
    pub bytes: Estimate,
}

/// What the watchpoints found.
#[derive(Debug, Serialize, JsonSchema)]
pub struct WatchSummary {
    pub lines: usize,
    pub touched_lines: usize,
    /// The most threads that were watched at once.
    pub threads: u32,
    /// The time for which the watch rested, to stay within `--max-overhead`.
    pub rested_ns: u64,
    /// The memory of one process that the lines were drawn from.
    pub resident_bytes: f64,
    /// The part of the working set that is code. Its interval also covers the kernel's data.
    pub code_bytes: Estimate,
    pub footprint: Vec<FootprintPoint>,
    /// Always `modelled`: every count of misses under `sensitivity` comes from the footprint, and none from a PMU.
    pub misses_are: &'static str,
    /// The modelled misses with the cache that this host gave.
    pub host_misses_per_request: Option<Estimate>,
    /// The CPU time that one miss adds.
    pub miss_cost_ns: Estimate,
    pub miss_cost_source: MissCostSource,
}

/// The working set in bytes, by each measure that a recording with no watched lines had.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Sizes {
    /// The size inferred from the time of refilling. It is too small for prefetched data.
    pub by_time: Option<f64>,
    /// The size from a counter of lines fetched from beyond L3.
    pub by_fills: Option<f64>,
    /// The size from timing reads of sampled lines. It leaves out the kernel's data.
    pub by_survey: Option<f64>,
    /// The size of the pages touched. It leaves out the kernel's data, and is too large for sparse data.
    pub by_pages: Option<f64>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct RouteSensitivity {
    pub route: String,
    /// The route's share of all requests.
    pub share: f64,
    /// A request's CPU time with the cache that it had, without the probes' share.
    pub warm_cpu_ns: f64,
    /// A request's cost just after an eviction over its usual cost. It is null unless the route was seen soon after
    /// one.
    pub cold_ratio: Option<Estimate>,
    /// The route's cost against cache. It is empty unless lines were watched.
    pub curve: Vec<Point>,
    pub generations: Vec<GenerationCost>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Sensitivity {
    pub status: Status,
    /// Why the result is inconclusive.
    #[schemars(with = "Option<String>")]
    pub reason: Option<Doubt>,
    pub method: Method,
    pub finding: Option<Finding>,
    /// A request's cost just after an eviction, or with resctrl's fewest ways, over its usual cost. It is null unless
    /// cache was taken away.
    pub cold_ratio: Option<Estimate>,
    pub working_set_bytes: Option<Estimate>,
    /// This is null unless lines were watched.
    pub watch: Option<WatchSummary>,
    pub sizes: Sizes,
    /// The cache that this host really gave, however much it advertises. For a watched program it is the part of its
    /// data that stayed in cache.
    pub host_cache_bytes: Option<Estimate>,
    /// The number of threads whose data the sizes add together.
    pub threads: Option<u32>,
    /// The least share of a request's time that goes on misses when no cache is taken away.
    pub missing_share: Option<f64>,
    pub curve: Vec<Point>,
    pub generations: Vec<GenerationCost>,
    pub assumptions: Vec<&'static str>,
    /// The routes that use the most CPU come first.
    pub routes: Vec<RouteSensitivity>,
    /// The functions that gain the most time without cache come first.
    pub functions: Vec<FunctionGain>,
    pub miss_penalty_ns: Option<f64>,
    pub rounds: Rounds,
    /// The latency of the recording that was disturbed the most.
    pub latency: Latency,
    pub caveats: Vec<String>,
}

/// A sample, with the CPU time that it stands for and that depends on cache.
pub(super) struct DependentSample<'r> {
    pub recording: &'r Recording,
    pub sample: &'r Sample,
    pub ns: f64,
}

/// Weighs samples by the time that their stacks gained while cache was taken away, where that was sampled, or else by
/// modelled misses.
pub(super) fn dependent_samples<'r>(
    recordings: &[&'r Recording],
    admits: impl Fn(&Recording, &Sample) -> bool,
) -> Vec<DependentSample<'r>> {
    let gains = Gains::of(recordings, &admits);
    if gains.top().is_empty() && recordings.iter().any(|recording| !recording.watched.is_empty()) {
        let mut missed = watched::missed_samples(recordings);
        missed.retain(|missed| admits(missed.recording, missed.sample));
        return missed;
    }
    let gained = |&(recording, sample): &(&'r Recording, &'r Sample)| {
        let share = leaf(recording, sample).map_or(0.0, |leaf| gains.gained_share(leaf));
        DependentSample { recording, sample, ns: share * sample.period as f64 }
    };
    gains.starved.iter().map(gained).collect()
}

fn experiments<'r>(recordings: &[&'r Recording]) -> impl Iterator<Item = &'r Experiment> {
    recordings.iter().filter_map(|recording| recording.meta.experiment.as_ref())
}

fn watchings<'r>(recordings: &[&'r Recording]) -> impl Iterator<Item = &'r Watching> {
    experiments(recordings).filter_map(|experiment| experiment.watching.as_ref())
}

impl Sensitivity {
    /// Pools the best kind of experiment that there is: watched ones, or else those by resctrl, or else those by
    /// eviction. None if there was no experiment.
    pub fn of(recordings: &[&Recording], profiles: &Profiles) -> Option<Sensitivity> {
        let rank = |recording: &Recording| {
            let experiment = recording.meta.experiment.as_ref()?;
            let is_watched = experiment.watching.is_some();
            Some((is_watched, !is_watched && experiment.method == Method::Resctrl))
        };
        let best = recordings.iter().filter_map(|recording| rank(recording)).max()?;
        let recordings: Vec<_> = recordings.iter().copied().filter(|r| rank(r) == Some(best)).collect();
        let first = experiments(&recordings).next()?;
        let is_one_method = experiments(&recordings).all(|experiment| experiment.method == first.method);
        let gains = Gains::of(&recordings, |_, _| true);
        let mut result = Sensitivity {
            status: Status::Inconclusive,
            reason: None,
            method: if is_one_method { first.method } else { Method::Watch },
            finding: None,
            cold_ratio: None,
            working_set_bytes: None,
            watch: None,
            sizes: Sizes::default(),
            host_cache_bytes: None,
            threads: None,
            missing_share: None,
            curve: Vec::new(),
            generations: Vec::new(),
            assumptions: Vec::new(),
            routes: Vec::new(),
            functions: gains.top(),
            miss_penalty_ns: None,
            rounds: Rounds::default(),
            latency: experiments(&recordings)
                .map(|found| &found.latency)
                .max_by_key(|found| found.worst_ns)?
                .clone(),
            caveats: Vec::new(),
        };
        match first.watching {
            Some(_) => watched::describe(&mut result, &recordings, profiles),
            None => unwatched::describe(&mut result, &recordings, gains.kernel_share(), profiles),
        }
        if result.status == Status::Inconclusive {
            result.functions.clear();
        }
        Some(result)
    }

    /// Why the rounds of this method prove nothing.
    fn rounds_doubt(&self, method: Method) -> Option<Doubt> {
        let doubt = self.rounds.doubt(method)?;
        Some(if self.latency.passed_limit() { Doubt::PassedLatencyLimit } else { doubt })
    }

    /// Whether a request surely costs little more with its cache taken away.
    pub fn is_flat_when_cold(&self) -> bool {
        self.cold_ratio.is_some_and(|cold| cold.high < INSENSITIVE_RATIO)
    }

    /// Whether the working set is too uncertain for its likeliest value to be quoted alone.
    pub fn has_rough_size(&self) -> bool {
        self.working_set_bytes.is_some_and(|size| size.high > ROUGH_SIZE * size.low)
    }
}
