//! Combines the program's miss curve with the cost of a miss, by Monte Carlo, so that every figure has an
//! interval.
//!
//! Each *draw* resamples the watched cache lines, and the evictions or resctrl cycles that timed a miss. A
//! figure's value comes from those draws as they are. Its interval comes from the same draws with a random
//! amount of each of the method's biases added. A ratio of two figures is taken within each draw, so common
//! errors cancel.

use super::biases::{
    Biases, EVICTION_BIAS, SMALL_SAMPLE_TOUCHES, STALL_BIAS, TIME_BIAS, log_uniform, log_uniform_around_one,
};
use super::domain::{Fill, Workers};
use super::evidence::{Evidence, Timing};
use super::footprint::Footprint;
use super::miss_cost::{self, LIKELY_MAX_MISS_TIME_SHARE, MAX_MISS_TIME_SHARE, MissCostSource};
use super::miss_curve::{Knee, MissCurve};
use super::parts::{Shares, Split};
use super::sample::Resampled;
use crate::analysis::cache::curve::CostCurve;
use crate::analysis::cache::recovery::{self, Progress};
use crate::analysis::statistics::{interval, median, ratio, resample};
use crate::model::{Estimate, LINE_BYTES};

/// The CPU time assumed for a request where none was measured, about that of a proxy's request. The model
/// takes the code to run again this often.
const ASSUMED_REQUEST_NS: f64 = 100e3;
/// A working set of this size fits in a thread's share of cache on Gen 13, which is 1.5 MiB.
pub const SURELY_SMALL_BYTES: f64 = 1024.0 * 1024.0;
/// The draws of the full model, which leave five beyond each end of a 95% interval. The number is a
/// judgement: more would steady the ends, and slow each report.
const DRAWS: usize = 200;
/// The draws of the quicker model, which is remade to steer a run as it goes. The number is a judgement,
/// which favours speed and leaves just one draw beyond each end of a 95% interval.
const NOISE_DRAWS: usize = 40;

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
    /// The draw's place in `Model::all`.
    pub index: usize,
    /// The miss curve of data and code together.
    pub curve: MissCurve,
    pub working_set: Knee,
    pub code_bytes: f64,
    /// The part of the working set that several workers use.
    pub shared_bytes: f64,
    /// The footprint (distinct bytes touched against CPU time) of `curve`, and its parts: each of
    /// `Parts::kinds`, and the code.
    pub whole: Split,
    pub kinds: Vec<Split>,
    pub code: Split,
    /// The working set of the data that watchpoints saw, over that data's footprint at the working set's
    /// time. It is above 1 where the working set lies beyond the measured footprint.
    extrapolation: f64,
    pub request_ns: f64,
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
    fn new(
        evidence: &Evidence,
        lines: &Resampled,
        shares: &Shares,
        timed: &ResampledTiming,
        biases: Biases,
    ) -> Draw {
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
        let run_by_each_request =
            |bytes: f64| Footprint::from_fn(data.footprint.steps(), |ns| bytes * (ns / request_ns).min(1.0));
        let overlooked = lines.overlooked.scaled(f64::from(biases.adds_overlooked));
        let curve =
            curve_of(data.footprint.plus(&run_by_each_request(code_bytes)).plus(&overlooked), code_bytes);
        let overlooked_bytes =
            overlooked.bytes_at(knee.ns).max(lines.overlooked_bytes * f64::from(biases.adds_overlooked));
        let working_set = Knee { bytes: knee.bytes + code_bytes + overlooked_bytes, ..knee };

        // The survey timed reads of sampled lines. Those that it found outside the cache are the ones that
        // this host misses, at the rate at which they are touched. That rate is read over half of the time
        // for which the host keeps a line.
        let reuse_ns = knee.ns.max(request_ns);
        let cached_bytes = (all.bytes_at(reuse_ns) - uncached.bytes_at(reuse_ns)).max(0.0) * biases.size;
        let kept_ns = data.footprint.ns_to(cached_bytes).max(request_ns) / 2.0;
        let [touched, missed] = [all, uncached].map(|footprint| footprint.bytes_at(kept_ns));
        let missed = (missed - biases.false_misses * (touched - missed).max(0.0)).max(0.0);
        let (missed, hit) = (biases.host_misses * missed, (touched - missed).max(0.0));
        let host_miss_rate =
            ratio(missed, missed + hit).unwrap_or(0.0) * touched / kept_ns / LINE_BYTES as f64;

        // Workers share their code, and not the kernel's data.
        let knows_sharing = evidence.parts.knows_sharing();
        let kernel_data_bytes = biases.kernel_data * evidence.kernel_code_bytes;
        let shared_code_bytes = if knows_sharing { code_bytes - kernel_data_bytes } else { 0.0 };
        let code = Split {
            private: run_by_each_request(code_bytes - shared_code_bytes),
            shared: run_by_each_request(shared_code_bytes),
        };
        let less_shared = if knows_sharing { biases.less_shared(evidence.parts.answers) } else { 0.0 };
        let kinds: Vec<_> =
            shares.split(&data.footprint).iter().map(|kind| kind.with_less_shared(less_shared)).collect();
        let shared = kinds.iter().fold(code.shared.clone(), |all, kind| all.plus(&kind.shared));
        let extrapolation = ratio(knee.bytes, data.footprint.bytes_at(knee.ns)).unwrap_or(1.0);

        let mut draw = Draw {
            index: 0,
            shared_bytes: shared_code_bytes
                + extrapolation * kinds.iter().map(|kind| kind.shared.bytes_at(knee.ns)).sum::<f64>(),
            whole: Split { private: curve.footprint.plus(&shared.scaled(-1.0)), shared },
            kinds,
            code,
            extrapolation,
            request_ns,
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

    /// The lines that a thread misses in each nanosecond of CPU time as recorded, with this cache to itself.
    pub fn miss_rate(&self, cache_bytes: f64) -> f64 {
        self.curve.at(cache_bytes * self.biases.usable_cache)
    }

    /// The state of a cache that one thread has to itself.
    pub fn fill_alone(&self, cache_bytes: f64) -> Fill {
        let even_bytes = cache_bytes * self.biases.usable_cache;
        let (miss_rate, ns) = (self.curve.at(even_bytes), self.curve.footprint.ns_to(even_bytes));
        Fill { miss_rate, shared_share: 0.0, ns, workers: 1.0, even_bytes, thread_bytes: cache_bytes }
    }

    /// Workers that each have this data, which is `whole` or a variation on it.
    pub fn workers_with<'d>(&'d self, data: &'d Split) -> Workers<'d> {
        Workers { data, curve: &self.curve, usable_share: self.biases.usable_cache }
    }

    /// The bytes of the working set that are of one of `kinds`.
    pub fn bytes_of(&self, kind: &Split) -> f64 {
        self.extrapolation * kind.bytes_at(self.working_set.ns)
    }

    /// The factor by which this draw scales the bandwidth that misses use.
    pub fn bandwidth_bias(&self) -> f64 {
        self.biases.bandwidth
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

    /// The cost with a cache in this state, relative to the recording. Within the sizes that resctrl timed,
    /// the measured ratio is used. Below the smallest of them, the modelled extra misses are added to it.
    pub fn cost_ratio(&self, fill: &Fill) -> f64 {
        let Fill { miss_rate: rate, thread_bytes: cache_bytes, .. } = *fill;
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
        Model::from_draws(evidence, &timed, DRAWS, Biases::draw)
    }

    /// A quicker model of the miss curve alone, whose intervals hold only what a longer run would narrow.
    pub fn of_noise(evidence: &Evidence) -> Model {
        Model::from_draws(evidence, &[], NOISE_DRAWS, |_, _| Biases { adds_overlooked: true, ..Biases::NONE })
    }

    fn from_draws(
        evidence: &Evidence,
        timed: &[ResampledTiming],
        draws: usize,
        biases: impl Fn(&mut fastrand::Rng, &mut fastrand::Rng) -> Biases,
    ) -> Model {
        let [mut random, mut of_host] = [1, 2].map(fastrand::Rng::with_seed);
        let mut timed = timed.iter().cycle();
        let pair = |index: usize| {
            let lines = evidence.sample.resample(&mut random);
            let timed = timed.next().unwrap_or(&ResampledTiming::Nothing);
            let shares = evidence.parts.resample(&mut of_host);
            let draw = |index, biases| Draw { index, ..Draw::new(evidence, &lines, &shares, timed, biases) };
            (draw(index, Biases::NONE), draw(draws + index, biases(&mut random, &mut of_host)))
        };
        let (noise_only, with_biases) = (0..draws).map(pair).unzip();
        Model { noise_only, with_biases }
    }

    pub fn all(&self) -> impl Iterator<Item = &Draw> {
        self.noise_only.iter().chain(&self.with_biases)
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
