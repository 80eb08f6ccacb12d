//! Misses against cache size, from a footprint.
//!
//! An LRU cache holds what was touched most recently, so it misses whatever is new once the footprint has grown to its
//! size. Its miss rate is therefore the footprint's slope at that size (Xiang and others, "HOTL", ASPLOS 2013).

use super::footprint::{Footprint, step_start_ns};
use crate::model::{CodeLines, LINE_BYTES};

/// The ends of the curve. No server has less cache than the first for a thread.
pub const LEAST_CACHE_BYTES: f64 = 256.0 * 1024.0;
pub const PLENTY_BYTES: f64 = 256.0 * 1024.0 * 1024.0;
/// The working set is the least cache that leaves this share of the misses that cache can remove.
const LEFT: f64 = 0.05;

pub struct MissCurve {
    pub footprint: Footprint,
    /// A cache of this size holds all that the program has, and misses nothing.
    pub resident_bytes: f64,
    /// How misses fall between the footprint's end and that size, where nothing was measured. At 1 they fall in a
    /// straight line, as for random look-ups. Towards 0 they stay level, as for a scan, and above 1 they end sooner.
    pub tail_exponent: f64,
}

/// Where misses have all but ended.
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
                self.last_slope() * left.powf(self.tail_exponent)
            }
        };
        slope / LINE_BYTES as f64
    }

    fn last_slope(&self) -> f64 {
        self.footprint.slope(self.footprint.0.len() - 1)
    }

    /// The least cache at which misses have fallen all but `LEFT` of the way from `most` to their rate with plenty.
    fn knee_from(&self, most: f64) -> Knee {
        let (footprint, plenty) = (&self.footprint, self.at(PLENTY_BYTES));
        let level = (plenty + LEFT * (most - plenty).max(0.0)) * LINE_BYTES as f64;
        match (0..footprint.0.len()).find(|&step| footprint.slope(step) <= level) {
            Some(step) => Knee { bytes: footprint.start_bytes(step), ns: step_start_ns(step) },
            None => {
                let beyond_bytes = (self.resident_bytes - footprint.end_bytes()).max(0.0);
                let fallen = 1.0 - (level / self.last_slope()).powf(1.0 / self.tail_exponent);
                Knee { bytes: footprint.end_bytes() + fallen * beyond_bytes, ns: footprint.end_ns() }
            }
        }
    }

    /// The fall is counted from the least cache that a server has. A program that nearly fits in that has next to no
    /// fall left there, so its own is counted from half of its size, or from a request that finds the cache empty.
    pub fn working_set(&self, request_ns: f64) -> Knee {
        let cold = self.footprint.bytes_at(request_ns) / request_ns / LINE_BYTES as f64;
        let rough_bytes = self.knee_from(cold).bytes;
        self.knee_from(self.at(LEAST_CACHE_BYTES.min(rough_bytes / 2.0)).min(cold))
    }
}

/// The code that runs, with Chao's lower bound for the lines in which no sample landed (Chao, Biometrics 1987).
pub fn code_bytes(lines: CodeLines) -> f64 {
    let [seen, once, twice] = [lines.seen, lines.seen_once, lines.seen_twice].map(f64::from);
    (seen + once * (once - 1.0).max(0.0) / (2.0 * (twice + 1.0))) * LINE_BYTES as f64
}
