//! Works out how much of a request's cost depends on cache, and projects that cost onto each host generation.
//!
//! An experiment does one or both of two things. It *watches* sampled cache lines with hardware watchpoints,
//! which gives the program's miss curve (see `watched`). Or it takes cache away, by evicting it or by
//! narrowing the L3 allocation with resctrl, and times the requests. `unwatched` serves recordings that have
//! only such timings. A *cost ratio* is a request's CPU time over its usual CPU time on the recorded host.

mod allocation;
mod curve;
mod doubt;
pub(super) mod gains;
mod projection;
mod recovery;
mod rounds;
mod unwatched;
mod watched;

pub use projection::{Basis, GenerationCost, answers};
pub use watched::{ContendedLine, DataCost, MissCostSource, Target, WatchProgress};

use crate::analysis::blame::Blame;
use crate::analysis::load::Traffic;
use crate::model::{Estimate, Experiment, Latency, Method, Recording, Sample, WatchMeasurements};
use crate::profiles::Profiles;
use doubt::Doubt;
use gains::{FunctionGain, Gains};
use rounds::Rounds;
use schemars::JsonSchema;
use serde::Serialize;

/// A working set up to this size is negligible. It is about the size of an L1 cache, and the probes
/// themselves touch about as much.
const TRIVIAL_BYTES: f64 = 64.0 * 1024.0;
/// A program that spends this share of its time on misses, with no cache taken away, can be reported as
/// `AlreadyMissing`. This threshold and the next three define the findings, and are judgements.
const MISSING_SHARE: f64 = 0.2;
/// The cost ratio without cache from which a program is sensitive.
const SENSITIVE_RATIO: f64 = 1.15;
/// The ratio's whole interval must also be above this, so that noise alone can't make a program sensitive.
const SENSITIVE_LOWER_BOUND: f64 = 1.05;
/// A program is insensitive if the whole interval of its cost ratio without cache is below this.
const INSENSITIVE_RATIO: f64 = 1.25;
/// A working set whose interval spans more than this factor is quoted as a range, since one value would
/// mislead.
const ROUGH_SIZE_FACTOR: f64 = 2.0;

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
        if starved.value >= SENSITIVE_RATIO && starved.low > SENSITIVE_LOWER_BOUND {
            Some(Finding::Sensitive)
        } else {
            (starved.high < INSENSITIVE_RATIO).then_some(Finding::Insensitive)
        }
    }

    /// Judges a miss curve from watched lines. A program that already spends much of its time on misses is
    /// still `Sensitive` if less cache would raise its cost further.
    fn from_curve(found: &Sensitivity, missing_share: f64) -> Option<Finding> {
        let smallest_cache_ratio = found.curve.first()?.cost_ratio;
        let largest_cache_ratio = found.curve.last()?.cost_ratio;
        let by_curve = Finding::from_ratio(smallest_cache_ratio);
        if missing_share >= MISSING_SHARE && by_curve != Some(Finding::Sensitive) {
            Some(Finding::AlreadyMissing)
        } else if by_curve == Some(Finding::Insensitive) && found.working_set_bytes?.high <= TRIVIAL_BYTES {
            by_curve
        } else if [by_curve, found.cold_ratio.and_then(Finding::from_ratio)]
            .contains(&Some(Finding::Sensitive))
        {
            Some(Finding::Sensitive)
        } else {
            // A curve can also be flat because the program misses at every size up to this host's. So a
            // program is insensitive only if the largest cache would surely save it little.
            by_curve.filter(|_| largest_cache_ratio.low > 1.0 - MISSING_SHARE)
        }
    }
}

/// What a request costs with one amount of cache.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Point {
    pub cache_bytes: u64,
    pub cost_ratio: Estimate,
    /// The cache misses of one request. They are modelled, never counted.
    pub misses_per_request: Option<Estimate>,
}

/// One point of the footprint: the distinct bytes that a thread touches in `cpu_ns` of CPU time, on average.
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
    /// The number of cache lines that were watched.
    pub lines: usize,
    pub touched_lines: usize,
    /// The most threads that were watched at once.
    pub threads: u32,
    /// The time for which no watchpoints were set, to stay within `--max-overhead`.
    pub rested_ns: u64,
    /// The memory of one process that the lines were drawn from.
    pub resident_bytes: f64,
    /// The part of the working set that is code. Its interval also covers the kernel's data.
    pub code_bytes: Estimate,
    pub footprint: Vec<FootprintPoint>,
    /// Always `modelled`: every count of misses under `sensitivity` comes from the footprint, and none from a
    /// PMU.
    pub misses_are: &'static str,
    /// The modelled misses with the cache that this host gave.
    pub host_misses_per_request: Option<Estimate>,
    /// The CPU time that one miss adds.
    pub miss_cost_ns: Estimate,
    pub miss_cost_source: MissCostSource,
}

/// Separate estimates of the working set, in bytes, for an eviction experiment that watched no lines.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Sizes {
    /// The size inferred from the extra time taken to refill the cache. It is too small for prefetched data.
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
    /// A request's CPU time with no cache taken away, less the cost of the probes.
    pub warm_cpu_ns: f64,
    /// A request's cost just after an eviction over its usual cost. It is null unless the route was seen soon
    /// after one.
    pub cold_ratio: Option<Estimate>,
    /// The route's cost against cache. It is empty unless lines were watched.
    pub curve: Vec<Point>,
    pub generations: Vec<GenerationCost>,
}

/// The result of a cache experiment: the working set, cost against cache size, and each generation's cost.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Sensitivity {
    pub status: Status,
    /// Why the result is inconclusive.
    #[schemars(with = "Option<String>")]
    pub reason: Option<Doubt>,
    pub method: Method,
    pub finding: Option<Finding>,
    /// A request's cost just after an eviction, or with resctrl's fewest ways, over its usual cost. It is
    /// null unless cache was taken away.
    pub cold_ratio: Option<Estimate>,
    pub working_set_bytes: Option<Estimate>,
    /// The part of the working set that one thread alone reuses. It is null unless two busy workers were watched.
    pub private_bytes: Option<Estimate>,
    /// The part of the working set of which several threads reuse one copy.
    pub shared_bytes: Option<Estimate>,
    /// The generation with the most threads, for which `data` is ranked. It is null unless lines were watched.
    pub target: Option<Target>,
    /// The kinds of data, with those that cause the most misses on `target` first.
    pub data: Vec<DataCost>,
    /// The lines that several workers write, with those that take the most time first.
    pub contended_lines: Vec<ContendedLine>,
    /// What the watchpoints found. It is null unless lines were watched.
    pub watch: Option<WatchSummary>,
    pub sizes: Sizes,
    /// The cache that this host really gave, however much it advertises. For a watched program it is the part
    /// of its data that stayed in cache.
    pub host_cache_bytes: Option<Estimate>,
    /// The number of threads whose data the sizes add together.
    pub threads: Option<u32>,
    /// A lower bound on the share of a request's time that goes on misses when no cache is taken away.
    pub missing_share: Option<f64>,
    pub curve: Vec<Point>,
    pub generations: Vec<GenerationCost>,
    pub assumptions: Vec<&'static str>,
    /// The results for each route, with the routes that use the most CPU first.
    pub routes: Vec<RouteSensitivity>,
    /// The functions that slow down the most without cache, largest share first.
    pub functions: Vec<FunctionGain>,
    /// The CPU time that one miss adds.
    pub miss_penalty_ns: Option<f64>,
    pub rounds: Rounds,
    /// The p99 request latency before and during the experiment, from the recording where it was worst.
    pub latency: Latency,
    pub caveats: Vec<String>,
}

/// A stack sample, weighted by cache-dependent CPU time.
pub(super) struct DependentSample<'r> {
    pub recording: &'r Recording,
    pub sample: &'r Sample,
    /// The cache-dependent CPU time that the sample stands for.
    pub ns: f64,
}

/// Weighs the samples that `admits` accepts by the time that their function gained while cache was taken
/// away. If no function clearly gained and lines were watched, the weights come from modelled misses.
pub(super) fn cache_dependent_samples<'r>(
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
        let share = Blame::of(recording, sample).map_or(0.0, |blame| gains.gained_share(blame.function));
        DependentSample { recording, sample, ns: share * sample.period as f64 }
    };
    gains.starved.iter().map(gained).collect()
}

fn experiments<'r>(recordings: &[&'r Recording]) -> impl Iterator<Item = &'r Experiment> {
    recordings.iter().filter_map(|recording| recording.meta.experiment.as_ref())
}

/// The host measurements and totals of each recording that used watchpoints.
fn watchings<'r>(recordings: &[&'r Recording]) -> impl Iterator<Item = &'r WatchMeasurements> {
    experiments(recordings).filter_map(|experiment| experiment.watching.as_ref())
}

impl Sensitivity {
    /// Pools the recordings of the best kind of experiment present: watched lines, or else resctrl, or else
    /// eviction. Returns `None` if there was no experiment.
    pub fn of(all: &[&Recording], profiles: &Profiles) -> Option<Sensitivity> {
        let copies: Vec<Recording> =
            all.iter().filter_map(|recording| recording.curve_as_experiment()).collect();
        let recordings = Vec::from_iter(all.iter().copied().chain(&copies));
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
            private_bytes: None,
            shared_bytes: None,
            target: None,
            data: Vec::new(),
            contended_lines: Vec::new(),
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
                .max_by_key(|found| (found.reached_limit(), found.worst_ns))?
                .clone(),
            caveats: Vec::new(),
        };
        match first.watching {
            Some(_) => watched::describe(&mut result, &recordings, Traffic::of(all).as_ref(), profiles),
            None => unwatched::describe(&mut result, &recordings, gains.kernel_share(), profiles),
        }
        if result.status == Status::Inconclusive {
            result.functions.clear();
        }
        Some(result)
    }

    /// Why the evictions or resctrl cycles are not enough for an answer, or `None` if they are enough.
    fn rounds_doubt(&self, method: Method) -> Option<Doubt> {
        let doubt = self.rounds.doubt(method)?;
        Some(if self.latency.reached_limit() { Doubt::ReachedLatencyLimit } else { doubt })
    }

    /// Whether a request surely costs little more with its cache taken away.
    pub fn is_flat_when_cold(&self) -> bool {
        self.cold_ratio.is_some_and(|cold| cold.high < INSENSITIVE_RATIO)
    }

    /// Whether the working set is too uncertain for its likeliest value to be quoted alone.
    pub fn has_rough_size(&self) -> bool {
        self.working_set_bytes.is_some_and(|size| size.high > ROUGH_SIZE_FACTOR * size.low)
    }
}
