//! Lists the method's systematic errors, and draws a random amount of each.
//!
//! A *draw* is one Monte Carlo trial. The *footprint* is the distinct bytes that a thread touches in a given
//! CPU time. The *survey* times reads of sampled lines, to find which are in this host's cache. A range that
//! names no source is a judgement. The `nginx-sizes`, `proxy-misses`, `contention` and `sharing` checks of
//! `cargo xtask validate` test the resulting intervals.

use crate::analysis::statistics::standard_normal;
use std::ops::Range;

/// Multiplies the data's size. The correction for a line's unwatched words errs by up to an eighth, which a
/// test in `words` checks, and prefetchers fill some lines that are never touched.
const SIZE_BIAS: Range<f64> = 0.89..1.18;
/// A bootstrap understates the error of a small sample. The extra error in the logarithm of a size has a
/// standard deviation of this number over the effective number of touches, and of 1 at most. The value comes
/// from the scatter of the known sizes that `cargo xtask validate` measures.
pub const SMALL_SAMPLE_TOUCHES: f64 = 10.0;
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
/// busy host slows a read. Such a host has given 0.15 for a pointer chase that fits in its L2.
const MAX_FALSE_MISSES: f64 = 0.2;
/// Multiplies a measured time, which under probes and on a host whose speed drifts is good to about a fifth.
pub const TIME_BIAS: Range<f64> = 0.8..1.25;
/// Multiplies the cost of a miss from evictions, which is an average over all the evicted lines, code and
/// page tables among them. The lines that a smaller cache loses may be prefetched ones, which cost a third of
/// that average in the scan of `cargo xtask validate contention`.
pub const EVICTION_BIAS: Range<f64> = 0.3..TIME_BIAS.end;
/// Multiplies the cost of a miss from stall counts. They include waits for L2 and L3, so they read high.
pub const STALL_BIAS: Range<f64> = 0.4..1.1;
/// The largest share of the private, or of the shared, data that is mistaken for the other. A second worker
/// may not touch a shared word while it is watched, and what a connection only reads looks shared if its task
/// moves between threads.
const MAX_MISJUDGED_SHARING: f64 = 0.05;
/// Multiplies the bandwidth that misses use. Fewer or more lines may be written back, and prefetchers, the
/// network and other programs add to it.
const BANDWIDTH_BIAS: Range<f64> = 0.75..2.0;

/// One draw's value for each systematic error of the method.
#[derive(Clone, Copy)]
pub struct Biases {
    pub size: f64,
    /// The error that the bootstrap leaves out of a small sample, in standard deviations.
    pub small_sample_error: f64,
    pub code: f64,
    pub kernel_data: f64,
    pub tail_exponent: f64,
    pub usable_cache: f64,
    pub host_misses: f64,
    /// The lines that the survey wrongly found outside the cache, for each that it found inside.
    pub false_misses: f64,
    pub request_time: f64,
    /// The quantile of the cost of a miss within its range, from 0 to 1. `None` gives the likeliest cost.
    pub miss_cost: Option<f64>,
    /// The error of each route's share of the misses, in standard errors.
    pub route_share: f64,
    /// Whether to add the data that could be in use although no watchpoint saw it touched.
    pub adds_overlooked: bool,
    /// How far the shared data is overstated, from -1 to 1 of the most that it could be.
    pub sharing: f64,
    pub bandwidth: f64,
}

/// The value at this quantile of a log-uniform distribution over `range`.
pub fn log_uniform(range: &Range<f64>, quantile: f64) -> f64 {
    range.start * (range.end / range.start).powf(quantile)
}

/// Like `log_uniform`, but with the median at 1, so that a long tail on one side does not thin the other.
pub fn log_uniform_around_one(range: &Range<f64>, quantile: f64) -> f64 {
    if quantile < 0.5 {
        log_uniform(&(range.start..1.0), 2.0 * quantile)
    } else {
        log_uniform(&(1.0..range.end), 2.0 * quantile - 1.0)
    }
}

impl Biases {
    pub const NONE: Biases = Biases {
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
        sharing: 0.0,
        bandwidth: 1.0,
    };

    /// The errors in sharing and in bandwidth come from `host_random`, a separate generator, so that drawing
    /// them does not change the figures of a lone thread.
    pub fn draw(random: &mut fastrand::Rng, host_random: &mut fastrand::Rng) -> Biases {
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
            sharing: 2.0 * host_random.f64() - 1.0,
            bandwidth: log_uniform_around_one(&BANDWIDTH_BIAS, host_random.f64()),
        }
    }

    /// The share of the shared data that this draw makes private, or if negative the other way round.
    /// `known_lines` is the effective number of lines whose sharing is known. By the rule of three, a part
    /// that none of n lines was in may still be 3/n of the whole.
    pub fn less_shared(&self, known_lines: f64) -> f64 {
        self.sharing * (MAX_MISJUDGED_SHARING + 3.0 / known_lines).min(1.0)
    }
}
