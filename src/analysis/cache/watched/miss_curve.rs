//! Misses against cache size, from a footprint.
//!
//! An LRU cache holds what was touched most recently, so it misses whatever is new once the footprint has grown to its
//! size. Its miss rate is therefore the footprint's slope at that size (Xiang and others, "HOTL", ASPLOS 2013).

use super::footprint::{Footprint, step_start_ns};
use crate::model::{CodeLines, LINE_BYTES};

/// The ends of the curve. No server has less cache than the first for a thread.
pub const LEAST_CACHE_BYTES: f64 = 256.0 * 1024.0;
pub const PLENTY_BYTES: f64 = 256.0 * 1024.0 * 1024.0;
/// In lines for each nanosecond: one miss in 20 µs, which is half a per cent of the time if each takes 100 ns.
pub const NEGLIGIBLE_RATE: f64 = 1.0 / 20e3;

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
        self.footprint.slope(self.footprint.steps() - 1)
    }

    /// The least cache with which the misses that more cache would remove are negligible.
    pub fn working_set(&self) -> Knee {
        let footprint = &self.footprint;
        let level = (self.at(PLENTY_BYTES) + NEGLIGIBLE_RATE) * LINE_BYTES as f64;
        match (0..footprint.steps()).find(|&step| footprint.slope(step) <= level) {
            Some(step) => Knee { bytes: footprint.start_bytes(step), ns: step_start_ns(step) },
            None => {
                let beyond_bytes = (self.resident_bytes - footprint.end_bytes()).max(0.0);
                let fallen = 1.0 - (level / self.last_slope()).powf(1.0 / self.tail_exponent);
                Knee { bytes: footprint.end_bytes() + fallen * beyond_bytes, ns: footprint.end_ns() }
            }
        }
    }
}

/// The code that runs, with Chao's lower bound for the lines in which no sample landed (Chao, Biometrics 1987).
pub fn code_bytes(lines: CodeLines) -> f64 {
    let [seen, once, twice] = [lines.seen, lines.seen_once, lines.seen_twice].map(f64::from);
    (seen + once * (once - 1.0).max(0.0) / (2.0 * (twice + 1.0))) * LINE_BYTES as f64
}
