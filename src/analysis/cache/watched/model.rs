//! Combines the program's miss curve with the cost of a miss, by Monte Carlo, so that every figure has an
//! interval.
//!
//! Each *draw* resamples the watched cache lines, and the evictions or resctrl cycles that timed a miss. A
//! figure's value comes from those draws as they are. Its interval comes from the same draws with a random
//! amount of each of the method's biases added. A ratio of two figures is taken within each draw, so common
//! errors cancel.
//!
//! The *footprint* is the distinct bytes that a thread touches in a given CPU time. The *survey* times reads
//! of sampled lines, to find which are in this host's cache. A bias range that names no source is a
//! judgement. The `nginx-sizes`, `proxy-misses` and `contention` checks of `cargo xtask validate` test the
//! resulting intervals.

use super::evidence::{Evidence, Timing};
use super::footprint::Footprint;
use super::miss_cost::{self, LIKELY_MAX_MISS_TIME_SHARE, MAX_MISS_TIME_SHARE, MissCostSource};
use super::miss_curve::{Knee, MissCurve};
use super::sample::Resampled;
use crate::analysis::cache::curve::CostCurve;
use crate::analysis::cache::recovery::{self, Progress};
use crate::analysis::statistics::{interval, median, ratio, resample, standard_normal};
use crate::model::{Estimate, LINE_BYTES};
use std::ops::Range;

/// The CPU time assumed for a request where none was measured, about that of a proxy's request. The model
/// takes the code to run again this often.
const ASSUMED_REQUEST_NS: f64 = 100e3;
/// A working set of this size fits in a thread's share of cache on Gen 13, which is 1.5 MiB.
pub const SURELY_SMALL_BYTES: f64 = 1024.0 * 1024.0;

/// Multiplies the data's size. The correction for a line's unwatched words errs by up to an eighth, which a
/// test in `words` checks, and prefetchers fill some lines that are never touched.
const SIZE_BIAS: Range<f64> = 0.89..1.18;
/// A bootstrap understates the error of a small sample. The extra error in the logarithm of a size has a
/// standard deviation of this number over the effective number of touches, and of 1 at most. The value comes
/// from the scatter of the known sizes that `cargo xtask validate` measures.
const SMALL_SAMPLE_TOUCHES: f64 = 10.0;
/// Multiplies the code's size, which is Chao's estimate from timer samples and so only a lower bound.
const CODE_BIAS: Range<f64> = 1.0..2.5;
/// The kernel's data can't be watched. It is taken to be up to this many times the kernel's code.
const MAX_KERNEL_DATA: f64 = 1.5;
/// The shapes of the miss curve beyond the footprint that was measured: from a scan whose misses stay level,
/// to misses that end almost at once.
const TAIL_EXPONENTS: Range<f64> = 0.1..100.0;
/// Multiplies a cache's size. A real cache acts as a smaller LRU one through conflicts, and as a slightly
/// larger one by resisting scans.
const USABLE_CACHE: Range<f64> = 0.8..1.1;
/// The survey catches this host's misses at only one point of the curve, and more often too few than too
/// many. This multiplies the odds of a miss, so that no draw has more misses than touches.
const HOST_MISS_BIAS: Range<f64> = 0.8..1.5;
/// The most lines that the survey wrongly finds outside the cache, for each that it finds inside, as when a
/// busy host slows a read. Such a host has given 0.15 for a chase that fits in its L2.
const MAX_FALSE_MISSES: f64 = 0.2;
/// Multiplies a measured time, which under probes and on a host whose speed drifts is good to about a fifth.
const TIME_BIAS: Range<f64> = 0.8..1.25;
/// Multiplies the cost of a miss from evictions, which is an average over all the evicted lines, code and
/// page tables among them. The lines that a smaller cache loses may be prefetched ones, which cost a third of
/// that average in the scan of `cargo xtask validate contention`.
const EVICTION_BIAS: Range<f64> = 0.3..TIME_BIAS.end;
/// Multiplies the cost of a miss from stall counts. They include waits for L2 and L3, so they read high.
const STALL_BIAS: Range<f64> = 0.4..1.1;

/// One draw's value for each systematic error of the method.
#[derive(Clone, Copy)]
struct Biases {
    size: f64,
    /// The error that the bootstrap leaves out of a small sample, in standard deviations.
    small_sample_error: f64,
    code: f64,
    kernel_data: f64,
    tail_exponent: f64,
    usable_cache: f64,
    host_misses: f64,
    /// The lines that the survey wrongly found outside the cache, for each that it found inside.
    false_misses: f64,
    request_time: f64,
    /// The quantile of the cost of a miss within its range, from 0 to 1. `None` gives the likeliest cost.
    miss_cost: Option<f64>,
    /// The error of each route's share of the misses, in standard errors.
    route_share: f64,
    /// Whether to add the data that could be in use although no watchpoint saw it touched.
    adds_overlooked: bool,
}

/// The value at this quantile of a log-uniform distribution over `range`.
fn log_uniform(range: &Range<f64>, quantile: f64) -> f64 {
    range.start * (range.end / range.start).powf(quantile)
}

/// Like `log_uniform`, but with the median at 1, so that a long tail on one side does not thin the other.
fn log_uniform_around_one(range: &Range<f64>, quantile: f64) -> f64 {
    if quantile < 0.5 {
        log_uniform(&(range.start..1.0), 2.0 * quantile)
    } else {
        log_uniform(&(1.0..range.end), 2.0 * quantile - 1.0)
    }
}

impl Biases {
    const NONE: Biases = Biases {
        size: 1.0,
        small_sample_error: 0.0,
        code: 1.0,
        kernel_data: 0.0,
        tail_exponent: 1.0,
        usable_cache: 1.0,
        host_misses: 1.0,
        false_misses: 0.0,
        request_time: 1.0,
        miss_cost: None,
        route_share: 0.0,
        adds_overlooked: false,
    };

    fn draw(random: &mut fastrand::Rng) -> Biases {
        let (size, small_sample_error) = (log_uniform(&SIZE_BIAS, random.f64()), standard_normal(random));
        let [code, kernel_data, tail, usable_cache, survey] = std::array::from_fn(|_| random.f64());
        Biases {
            size,
            small_sample_error,
            code: log_uniform(&CODE_BIAS, code),
            kernel_data: MAX_KERNEL_DATA * kernel_data,
            tail_exponent: log_uniform(&TAIL_EXPONENTS, tail),
            usable_cache: log_uniform(&USABLE_CACHE, usable_cache),
            host_misses: log_uniform(&HOST_MISS_BIAS, survey),
            // Only the half of the draws in which the survey reads highest have false misses.
            false_misses: MAX_FALSE_MISSES * (1.0 - 2.0 * survey).max(0.0),
            request_time: log_uniform(&TIME_BIAS, random.f64()),
            miss_cost: Some(random.f64()),
            route_share: standard_normal(random),
            adds_overlooked: true,
        }
    }
}

/// What one bootstrap resample of the evictions or resctrl cycles shows.
enum ResampledTiming {
    /// The running totals of requests and extra time after an eviction.
    Recovery(Vec<Progress>),
    /// The cost ratio at each of resctrl's allocations.
    Steps(CostCurve),
    Nothing,
}

/// One Monte Carlo draw: a miss curve and a cost of a miss, from one resample and one set of biases.
pub struct Draw {
    /// The miss curve of data and code together.
    pub curve: MissCurve,
    pub working_set: Knee,
    pub code_bytes: f64,
    /// The bytes of the program that this host kept in cache.
    pub host_bytes: f64,
    /// The lines that the program missed on this host in each nanosecond of CPU time.
    pub host_miss_rate: f64,
    /// The CPU time that one miss adds.
    pub miss_ns: f64,
    pub source: MissCostSource,
    /// The cost ratios that resctrl measured, if it was used.
    steps: Option<CostCurve>,
    biases: Biases,
}

impl Draw {
    fn new(evidence: &Evidence, lines: &Resampled, timed: &ResampledTiming, biases: Biases) -> Draw {
        let request_ns = evidence.request_ns().unwrap_or(ASSUMED_REQUEST_NS) * biases.request_time;
        let curve_of = |footprint, more_bytes: f64| MissCurve {
            footprint,
            resident_bytes: evidence.sample.resident_bytes() * biases.size + more_bytes,
            tail_exponent: biases.tail_exponent,
        };
        let stretch = (biases.small_sample_error
            * (SMALL_SAMPLE_TOUCHES / evidence.sample.effective_touches).min(1.0))
        .exp();
        let [all, uncached] = [&lines.all, &lines.uncached].map(|footprint| footprint.stretched(stretch));
        let data = curve_of(all.scaled(biases.size), 0.0);
        let knee = data.working_set();

        // Every request runs the code and touches the kernel's data again.
        let code_bytes = biases.code * evidence.user_code_bytes
            + (biases.code + biases.kernel_data) * evidence.kernel_code_bytes;
        let code = Footprint::from_fn(data.footprint.steps(), |ns| code_bytes * (ns / request_ns).min(1.0));
        let overlooked = lines.overlooked.scaled(f64::from(biases.adds_overlooked));
        let curve = curve_of(data.footprint.plus(&code).plus(&overlooked), code_bytes);
        let overlooked_bytes =
            overlooked.bytes_at(knee.ns).max(lines.overlooked_bytes * f64::from(biases.adds_overlooked));
        let working_set = Knee { bytes: knee.bytes + code_bytes + overlooked_bytes, ..knee };

        // The lines that the survey found outside the cache are the ones that this host misses, at the rate
        // at which they are touched. That rate is read over half of the time for which the host keeps a line.
        let reuse_ns = knee.ns.max(request_ns);
        let cached_bytes = (all.bytes_at(reuse_ns) - uncached.bytes_at(reuse_ns)).max(0.0) * biases.size;
        let kept_ns = data.footprint.ns_to(cached_bytes).max(request_ns) / 2.0;
        let [touched, missed] = [all, uncached].map(|footprint| footprint.bytes_at(kept_ns));
        let missed = (missed - biases.false_misses * (touched - missed).max(0.0)).max(0.0);
        let (missed, hit) = (biases.host_misses * missed, (touched - missed).max(0.0));
        let host_miss_rate =
            ratio(missed, missed + hit).unwrap_or(0.0) * touched / kept_ns / LINE_BYTES as f64;

        let mut draw = Draw {
            curve,
            working_set,
            code_bytes,
            host_bytes: cached_bytes + code_bytes,
            host_miss_rate,
            miss_ns: 0.0,
            source: MissCostSource::Latency,
            steps: None,
            biases,
        };
        draw.set_miss_cost(evidence, timed, request_ns);
        draw
    }

    /// Sets the cost of a miss from resctrl or evictions, or else stall counts, or else the host's latency.
    fn set_miss_cost(&mut self, evidence: &Evidence, timed: &ResampledTiming, request_ns: f64) {
        let (times, quantile) = (evidence.miss_times, self.biases.miss_cost);
        let least_ns = f64::from(times.streamed_ns);
        let most_ns = miss_cost::most_ns(times, evidence.missing_code, self.host_miss_rate);
        let cap_and_bias = |ns: f64, bias| {
            ns.min(most_ns) * quantile.map_or(1.0, |quantile| log_uniform_around_one(bias, quantile))
        };
        let measured = match timed {
            ResampledTiming::Recovery(progress) => {
                miss_cost::from_recovery(progress, &self.curve.footprint, self.host_miss_rate, request_ns)
                    .map(|ns| (cap_and_bias(ns, &EVICTION_BIAS), MissCostSource::Evictions))
            }
            ResampledTiming::Steps(steps) => {
                self.host_bytes = steps.knots.last().map_or(self.host_bytes, |full| full.bytes);
                self.host_miss_rate = self.curve.at(self.host_bytes);
                self.steps = Some(steps.clone());
                miss_cost::from_steps(steps, &self.curve)
                    .map(|ns| (cap_and_bias(ns, &TIME_BIAS), MissCostSource::Resctrl))
            }
            ResampledTiming::Nothing => evidence
                .stalled_share
                .and_then(|share| miss_cost::from_stalls(share, self.host_miss_rate, times))
                .map(|ns| (cap_and_bias(ns, &STALL_BIAS).max(least_ns), MissCostSource::Stalls)),
        };
        (self.miss_ns, self.source) = measured.unwrap_or_else(|| {
            let likeliest_ns =
                f64::from(times.dependent_ns).min(LIKELY_MAX_MISS_TIME_SHARE / self.host_miss_rate);
            let likeliest_ns = likeliest_ns.min(most_ns).max(least_ns);
            (
                quantile.map_or(likeliest_ns, |quantile| log_uniform(&(least_ns..most_ns), quantile)),
                MissCostSource::Latency,
            )
        });
    }

    /// The size of an ideal LRU cache that misses as often as a real cache of this size.
    pub fn usable_bytes(&self, cache_bytes: f64) -> f64 {
        cache_bytes * self.biases.usable_cache
    }

    /// Lines missed for each nanosecond of CPU time as recorded.
    pub fn miss_rate(&self, cache_bytes: f64) -> f64 {
        self.curve.at(self.usable_bytes(cache_bytes))
    }

    /// The factor by which this draw scales a request's measured CPU time.
    pub fn request_time_bias(&self) -> f64 {
        self.biases.request_time
    }

    /// The number of standard errors by which this draw moves a route's share of the misses.
    pub fn route_share_errors(&self) -> f64 {
        self.biases.route_share
    }

    /// The cost, relative to the recording, of work that misses `extra_rate` more lines in each nanosecond.
    pub fn cost_of(&self, extra_rate: f64) -> f64 {
        (1.0 + self.miss_ns * extra_rate).max(1.0 - MAX_MISS_TIME_SHARE)
    }

    /// The cost with a cache of this size, relative to the recording. Within the sizes that resctrl timed,
    /// the measured ratio is used. Below the smallest of them, the modelled extra misses are added to it.
    pub fn cost_ratio(&self, cache_bytes: f64) -> f64 {
        let rate = self.miss_rate(cache_bytes);
        match self.steps.as_ref().filter(|_| cache_bytes < self.host_bytes) {
            Some(steps) => {
                let below_steps = (rate - self.miss_rate(steps.knots[0].bytes)).max(0.0);
                steps.at(cache_bytes) + self.miss_ns * below_steps
            }
            None => self.cost_of(rate - self.host_miss_rate),
        }
    }
}

/// The draws from which every figure and its interval are taken.
pub struct Model {
    /// The draws with sampling noise alone.
    pub noise_only: Vec<Draw>,
    /// The same draws with the method's biases added.
    pub with_biases: Vec<Draw>,
}

impl Model {
    /// Makes the full model. The random numbers are seeded, so that a report is the same each time.
    pub fn of(evidence: &Evidence) -> Model {
        let timed: Vec<ResampledTiming> = match &evidence.timing {
            Some(Timing::Evictions(rounds)) => resample(rounds, |rounds| {
                Some(ResampledTiming::Recovery(
                    recovery::medians_by_position(rounds).iter().map(|medians| medians.end).collect(),
                ))
            }),
            Some(Timing::Resctrl(fits)) => fits
                .resampled
                .iter()
                .map(|fit| ResampledTiming::Steps(fit.all.curves.likeliest.clone()))
                .collect(),
            None => Vec::new(),
        };
        Model::from_draws(evidence, &timed, 200, Biases::draw)
    }

    /// A quicker model of the miss curve alone, whose intervals hold only what a longer run would narrow.
    pub fn of_noise(evidence: &Evidence) -> Model {
        Model::from_draws(evidence, &[], 40, |_| Biases { adds_overlooked: true, ..Biases::NONE })
    }

    fn from_draws(
        evidence: &Evidence,
        timed: &[ResampledTiming],
        draws: usize,
        biases: impl Fn(&mut fastrand::Rng) -> Biases,
    ) -> Model {
        let mut random = fastrand::Rng::with_seed(1);
        let mut timed = timed.iter().cycle();
        let pair = |_| {
            let lines = evidence.sample.resample(&mut random);
            let timed = timed.next().unwrap_or(&ResampledTiming::Nothing);
            let [noise_only, with_biases] =
                [Biases::NONE, biases(&mut random)].map(|biases| Draw::new(evidence, &lines, timed, biases));
            (noise_only, with_biases)
        };
        let (noise_only, with_biases) = (0..draws).map(pair).unzip();
        Model { noise_only, with_biases }
    }

    /// The median over the draws, for a figure whose draws can have a long tail, as a size's can.
    pub fn median(&self, figure: impl Fn(&Draw) -> f64) -> Estimate {
        interval(
            median(self.noise_only.iter().map(&figure)).unwrap_or(0.0),
            self.with_biases.iter().map(&figure),
        )
    }

    /// The mean over the draws, for a point on a curve. Each draw's curve is a staircase, and their mean is
    /// smooth.
    pub fn mean(&self, figure: impl Fn(&Draw) -> f64) -> Estimate {
        let value = self.noise_only.iter().map(&figure).sum::<f64>() / self.noise_only.len() as f64;
        interval(value, self.with_biases.iter().map(&figure))
    }

    /// Whether the program was still touching new lines when the longest watches ended.
    pub fn is_extrapolated(&self) -> bool {
        self.median(|draw| draw.working_set.ns - draw.curve.footprint.end_ns()).value >= 0.0
    }

    /// Whether the working set surely fits every generation. Such a program gives few touches however long it
    /// is watched.
    pub fn is_surely_small(&self) -> bool {
        self.median(|draw| draw.working_set.bytes).high <= SURELY_SMALL_BYTES
    }

    /// The measured source of the cost of a miss, if most draws could use one, or else `Latency`.
    pub fn source(&self) -> MissCostSource {
        let measured: Vec<_> =
            self.noise_only.iter().filter(|draw| draw.source != MissCostSource::Latency).collect();
        measured
            .first()
            .filter(|_| 2 * measured.len() > self.noise_only.len())
            .map_or(MissCostSource::Latency, |draw| draw.source)
    }
}
