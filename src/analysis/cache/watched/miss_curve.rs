//! Derives the miss rate at each cache size from the footprint, the distinct bytes touched in a given CPU
//! time.
//!
//! An LRU cache holds what was touched most recently, so once the footprint has grown to the cache's size,
//! each new line is a miss. The miss rate is therefore the footprint's slope at that size (Xiang and others,
//! "HOTL", ASPLOS 2013).

use super::footprint::{Footprint, step_start_ns};
use crate::model::{CodeLines, LINE_BYTES};

/// The smallest cache on the curve. No server gives a thread less.
pub const MIN_CACHE_BYTES: f64 = 256.0 * 1024.0;
/// The largest cache on the curve, which is far more than a thread's share on any host generation.
pub const MAX_CACHE_BYTES: f64 = 256.0 * 1024.0 * 1024.0;
/// The miss rate at which a working set ends, in lines for each nanosecond. One miss in 20 µs is half a per
/// cent of the time, if each takes 100 ns.
pub const NEGLIGIBLE_RATE: f64 = 1.0 / 20e3;

pub struct MissCurve {
    pub footprint: Footprint,
    /// The program's resident memory. A cache of this size misses nothing.
    pub resident_bytes: f64,
    /// How misses fall between the footprint's end and `resident_bytes`, where nothing was measured. At 1
    /// they fall in a straight line, as for random look-ups. Towards 0 they stay level, as for a scan, and
    /// above 1 they end sooner.
    pub tail_exponent: f64,
}

/// The working set: the point on the curve beyond which more cache removes a negligible number of misses.
#[derive(Clone, Copy)]
pub struct Knee {
    pub bytes: f64,
    /// The CPU time in which a thread touches that much, or the footprint's end if it takes longer.
    pub ns: f64,
}

impl MissCurve {
    /// Lines missed for each nanosecond of CPU time as recorded.
    pub fn at(&self, cache_bytes: f64) -> f64 {
        let slope = match self.footprint.step_past(cache_bytes) {
            Some(step) => self.footprint.slope(step),
            None if cache_bytes >= self.resident_bytes => 0.0,
            None => {
                let left =
                    (self.resident_bytes - cache_bytes) / (self.resident_bytes - self.footprint.end_bytes());
                self.footprint.last_slope() * left.powf(self.tail_exponent)
            }
        };
        slope / LINE_BYTES as f64
    }

    /// The least cache with which the misses that more cache would remove are negligible.
    pub fn working_set(&self) -> Knee {
        let footprint = &self.footprint;
        let level = (self.at(MAX_CACHE_BYTES) + NEGLIGIBLE_RATE) * LINE_BYTES as f64;
        match (0..footprint.steps()).find(|&step| footprint.slope(step) <= level) {
            Some(step) => Knee { bytes: footprint.start_bytes(step), ns: step_start_ns(step) },
            None => {
                let beyond_bytes = (self.resident_bytes - footprint.end_bytes()).max(0.0);
                let fallen = 1.0 - (level / self.footprint.last_slope()).powf(1.0 / self.tail_exponent);
                Knee { bytes: footprint.end_bytes() + fallen * beyond_bytes, ns: footprint.end_ns() }
            }
        }
    }
}

/// The size of the code that runs: the cache lines in which timer samples landed, plus Chao's lower bound for
/// the lines in which none did (Chao, Biometrics 1987).
pub fn code_bytes(lines: CodeLines) -> f64 {
    let [seen, once, twice] = [lines.seen, lines.seen_once, lines.seen_twice].map(f64::from);
    (seen + once * (once - 1.0).max(0.0) / (2.0 * (twice + 1.0))) * LINE_BYTES as f64
}
