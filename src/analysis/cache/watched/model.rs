//! Joins what the program touches with what a miss costs, many times over, so that every figure has an interval.
//!
//! Each draw resamples the lines and the rounds. A figure's value comes from those draws as they are. Its interval
//! comes from the same draws with a random amount of each of the method's biases added. A ratio of two figures is
//! taken within each draw, so the errors that they have in common cancel.

use super::evidence::{Evidence, Timing};
use super::footprint::Footprint;
use super::miss_cost::{self, LIKELY_MOST_OF_TIME, MOST_OF_TIME, MissCostSource};
use super::miss_curve::{Knee, MissCurve};
use super::sample::Resampled;
use crate::analysis::cache::curve::Line;
use crate::analysis::cache::recovery::{self, Progress};
use crate::analysis::statistics::{interval, median, ratio, resample, standard_normal};
use crate::model::{Estimate, LINE_BYTES};
use std::ops::Range;

/// For a program with no known requests, code is taken to be run again this often.
const USUAL_REQUEST_NS: f64 = 100e3;
/// A working set of this size fits in a thread's share of cache on every generation.
pub const SURELY_SMALL_BYTES: f64 = 1024.0 * 1024.0;

/// Unwatched words move a size by up to an eighth, and prefetchers fill some lines that are never touched.
const SIZE_BIAS: Range<f64> = 0.89..1.18;
/// A bootstrap understates the error of a small sample, by an amount that falls as one over its size. With this many
/// touches the rest is a factor of e, going by the scatter of the sizes that `cargo xtask validate` plants.
const THIN_TOUCHES: f64 = 10.0;
/// Chao's estimate of the code is a lower bound.
const CODE_BIAS: Range<f64> = 1.0..2.5;
/// The kernel's data can't be watched. It is taken to be up to this many times the kernel's code.
const MOST_KERNEL_DATA: f64 = 1.5;
/// From a scan that never ends, to misses that end just past the longest watch.
const TAIL_EXPONENTS: Range<f64> = 0.1..100.0;
/// A real cache acts as a smaller LRU one through conflicts, and as a slightly larger one by resisting scans.
const USABLE_CACHE: Range<f64> = 0.8..1.1;
/// The survey catches this host's misses at only one point of the curve, and more often too few than too many. This
/// multiplies the odds of a miss, so that no draw has more misses than touches.
const HOST_MISS_BIAS: Range<f64> = 0.8..1.5;
/// A time that was measured under probes, on a host whose speed drifts, is good to about a fifth.
const TIME_BIAS: Range<f64> = 0.8..1.25;
/// An eviction prices the average line that it took, code and page tables among them. The lines that a smaller cache
/// loses may be prefetched ones, which cost a third of that in the scan of `cargo xtask validate contention`.
const EVICTION_BIAS: Range<f64> = 0.3..TIME_BIAS.end;
/// Stall counts include the waits for L2 and L3, so they give too high a cost.
const STALL_BIAS: Range<f64> = 0.4..1.1;

/// One value for each thing that the method does not know.
#[derive(Clone, Copy)]
struct Biases {
    size: f64,
    /// The error that the bootstrap leaves out of a small sample, in standard deviations.
    thinness: f64,
    code: f64,
    kernel_data: f64,
    tail_exponent: f64,
    usable_cache: f64,
    host_misses: f64,
    request_time: f64,
    /// From 0 to 1, where in its range of doubt the cost of a miss lies. None for its likeliest value.
    miss_cost: Option<f64>,
    /// The error of each route's share of the misses, in standard errors.
    route_share: f64,
    adds_overlooked: bool,
}

/// Spaced evenly in the logarithm, as `place` goes from 0 to 1.
fn within(range: &Range<f64>, place: f64) -> f64 {
    range.start * (range.end / range.start).powf(place)
}

/// The same, but with half of the places on each side of 1, so that a long tail on one side does not thin the other.
fn around_one(range: &Range<f64>, place: f64) -> f64 {
    if place < 0.5 {
        within(&(range.start..1.0), 2.0 * place)
    } else {
        within(&(1.0..range.end), 2.0 * place - 1.0)
    }
}

impl Biases {
    const NONE: Biases = Biases {
        size: 1.0,
        thinness: 0.0,
        code: 1.0,
        kernel_data: 0.0,
        tail_exponent: 1.0,
        usable_cache: 1.0,
        host_misses: 1.0,
        request_time: 1.0,
        miss_cost: None,
        route_share: 0.0,
        adds_overlooked: false,
    };

    fn draw(random: &mut fastrand::Rng) -> Biases {
        Biases {
            size: within(&SIZE_BIAS, random.f64()),
            thinness: standard_normal(random),
            code: within(&CODE_BIAS, random.f64()),
            kernel_data: MOST_KERNEL_DATA * random.f64(),
            tail_exponent: within(&TAIL_EXPONENTS, random.f64()),
            usable_cache: within(&USABLE_CACHE, random.f64()),
            host_misses: within(&HOST_MISS_BIAS, random.f64()),
            request_time: within(&TIME_BIAS, random.f64()),
            miss_cost: Some(random.f64()),
            route_share: standard_normal(random),
            adds_overlooked: true,
        }
    }
}

/// What one resample of a disturbance's rounds shows.
enum Timed {
    Recovery(Vec<Progress>),
    /// Cost against cache.
    Steps(Line),
    Nothing,
}

/// One self-consistent answer.
pub struct Draw {
    /// The miss curve of data and code together.
    pub curve: MissCurve,
    pub working_set: Knee,
    pub code_bytes: f64,
    /// What this host kept of the program, and the lines that it missed in each nanosecond.
    pub host_bytes: f64,
    pub host_rate: f64,
    pub miss_ns: f64,
    pub source: MissCostSource,
    steps: Option<Line>,
    biases: Biases,
}

impl Draw {
    fn new(evidence: &Evidence, lines: &Resampled, timed: &Timed, biases: Biases) -> Draw {
        let request_ns = evidence.request_ns().unwrap_or(USUAL_REQUEST_NS) * biases.request_time;
        let curve_of = |footprint, more_bytes: f64| MissCurve {
            footprint,
            resident_bytes: evidence.sample.resident_bytes() * biases.size + more_bytes,
            tail_exponent: biases.tail_exponent,
        };
        let stretch = (biases.thinness * (THIN_TOUCHES / evidence.sample.effective_touches).min(1.0)).exp();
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

        // The lines that the survey found outside the cache are the ones that this host misses, at the rate at which
        // they are touched. That rate is read over half of the time for which the host keeps a line.
        let reuse_ns = knee.ns.max(request_ns);
        let cached_bytes = (all.bytes_at(reuse_ns) - uncached.bytes_at(reuse_ns)).max(0.0) * biases.size;
        let kept_ns = data.footprint.ns_to(cached_bytes).max(request_ns) / 2.0;
        let [touched, missed] = [all, uncached].map(|footprint| footprint.bytes_at(kept_ns));
        let (missed, hit) = (biases.host_misses * missed, (touched - missed).max(0.0));
        let host_rate = ratio(missed, missed + hit).unwrap_or(0.0) * touched / kept_ns / LINE_BYTES as f64;

        let mut draw = Draw {
            curve,
            working_set,
            code_bytes,
            host_bytes: cached_bytes + code_bytes,
            host_rate,
            miss_ns: 0.0,
            source: MissCostSource::Latency,
            steps: None,
            biases,
        };
        draw.price_a_miss(evidence, timed, request_ns);
        draw
    }

    fn price_a_miss(&mut self, evidence: &Evidence, timed: &Timed, request_ns: f64) {
        let (times, place) = (evidence.miss_times, self.biases.miss_cost);
        let least_ns = f64::from(times.streamed_ns);
        let most_ns = miss_cost::most_ns(times, evidence.missing_code, self.host_rate);
        let doubted = |ns: f64, bias| ns.min(most_ns) * place.map_or(1.0, |place| around_one(bias, place));
        let measured = match timed {
            Timed::Recovery(progress) => {
                miss_cost::from_recovery(progress, &self.curve.footprint, self.host_rate, request_ns)
                    .map(|ns| (doubted(ns, &EVICTION_BIAS), MissCostSource::Evictions))
            }
            Timed::Steps(steps) => {
                self.host_bytes = steps.knots.last().map_or(self.host_bytes, |full| full.bytes);
                self.host_rate = self.curve.at(self.host_bytes);
                self.steps = Some(steps.clone());
                miss_cost::from_steps(steps, &self.curve)
                    .map(|ns| (doubted(ns, &TIME_BIAS), MissCostSource::Resctrl))
            }
            Timed::Nothing => evidence
                .stalled_share
                .and_then(|share| miss_cost::from_stalls(share, self.host_rate, times))
                .map(|ns| (doubted(ns, &STALL_BIAS).max(least_ns), MissCostSource::Stalls)),
        };
        (self.miss_ns, self.source) = measured.unwrap_or_else(|| {
            let likeliest_ns = f64::from(times.dependent_ns).min(LIKELY_MOST_OF_TIME / self.host_rate);
            let likeliest_ns = likeliest_ns.min(most_ns).max(least_ns);
            (place.map_or(likeliest_ns, |place| within(&(least_ns..most_ns), place)), MissCostSource::Latency)
        });
    }

    /// The cache that an LRU model needs, to miss as a real one of this size does.
    pub fn usable_bytes(&self, cache_bytes: f64) -> f64 {
        cache_bytes * self.biases.usable_cache
    }

    /// Lines missed for each nanosecond of CPU time as recorded.
    pub fn miss_rate(&self, cache_bytes: f64) -> f64 {
        self.curve.at(self.usable_bytes(cache_bytes))
    }

    /// What a measured CPU time of a request is multiplied by.
    pub fn request_time_bias(&self) -> f64 {
        self.biases.request_time
    }

    /// By how many standard errors a route's share of the misses is moved.
    pub fn route_share_errors(&self) -> f64 {
        self.biases.route_share
    }

    /// The cost ratio of work that misses this many more lines in each nanosecond than it did here.
    pub fn cost_of(&self, extra_rate: f64) -> f64 {
        (1.0 + self.miss_ns * extra_rate).max(1.0 - MOST_OF_TIME)
    }

    /// Where resctrl timed a size, its time stands. Below the least that it gave, the model goes on from there.
    pub fn cost_ratio(&self, cache_bytes: f64) -> f64 {
        let rate = self.miss_rate(cache_bytes);
        match self.steps.as_ref().filter(|_| cache_bytes < self.host_bytes) {
            Some(steps) => {
                let below_steps = (rate - self.miss_rate(steps.knots[0].bytes)).max(0.0);
                steps.at(cache_bytes) + self.miss_ns * below_steps
            }
            None => self.cost_of(rate - self.host_rate),
        }
    }
}

pub struct Model {
    /// The draws with sampling noise alone.
    pub plain: Vec<Draw>,
    /// The same draws with the method's biases added.
    pub doubted: Vec<Draw>,
}

impl Model {
    /// Seeded, so that a report is the same each time.
    pub fn of(evidence: &Evidence) -> Model {
        let timed: Vec<Timed> = match &evidence.timing {
            Some(Timing::Evictions(rounds)) => resample(rounds, |rounds| {
                Some(Timed::Recovery(recovery::columns(rounds).iter().map(|column| column.end).collect()))
            }),
            Some(Timing::Resctrl(fits)) => {
                fits.resampled.iter().map(|fit| Timed::Steps(fit.all.lines.likeliest.clone())).collect()
            }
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
        timed: &[Timed],
        draws: usize,
        biases: impl Fn(&mut fastrand::Rng) -> Biases,
    ) -> Model {
        let mut random = fastrand::Rng::with_seed(1);
        let mut timed = timed.iter().cycle();
        let pair = |_| {
            let lines = evidence.sample.resample(&mut random);
            let timed = timed.next().unwrap_or(&Timed::Nothing);
            let [plain, doubted] =
                [Biases::NONE, biases(&mut random)].map(|biases| Draw::new(evidence, &lines, timed, biases));
            (plain, doubted)
        };
        let (plain, doubted) = (0..draws).map(pair).unzip();
        Model { plain, doubted }
    }

    /// The median over the draws, for a figure whose draws can have a long tail, as a size's can.
    pub fn median(&self, figure: impl Fn(&Draw) -> f64) -> Estimate {
        interval(median(self.plain.iter().map(&figure)).unwrap_or(0.0), self.doubted.iter().map(&figure))
    }

    /// For a point on a curve. Each draw's curve is a staircase, and their mean is smooth.
    pub fn mean(&self, figure: impl Fn(&Draw) -> f64) -> Estimate {
        let value = self.plain.iter().map(&figure).sum::<f64>() / self.plain.len() as f64;
        interval(value, self.doubted.iter().map(&figure))
    }

    /// Whether the program was still touching new lines when the longest watches ended.
    pub fn is_extrapolated(&self) -> bool {
        self.median(|draw| draw.working_set.ns - draw.curve.footprint.end_ns()).value >= 0.0
    }

    /// Whether the working set surely fits every generation. Such a program gives few touches however long it is watched.
    pub fn is_surely_small(&self) -> bool {
        self.median(|draw| draw.working_set.bytes).high <= SURELY_SMALL_BYTES
    }

    /// The source that most draws could use.
    pub fn source(&self) -> MissCostSource {
        let measured: Vec<_> =
            self.plain.iter().filter(|draw| draw.source != MissCostSource::Latency).collect();
        measured
            .first()
            .filter(|_| 2 * measured.len() > self.plain.len())
            .map_or(MissCostSource::Latency, |draw| draw.source)
    }
}
