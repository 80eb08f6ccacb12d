//! Checks the calibrated cost of a uprobe's hit against the timer samples that land in the target's own
//! traps.
//!
//! Calibration has one thread. Up to Linux 6.12 each hit takes a lock of its whole process, so in a target
//! with many busy threads a hit can cost several times as much.

/// The number of samples that one check needs. Their count then has a standard error of a tenth.
const SAMPLES_FOR_CHECK: u32 = 100;
/// The cost is changed if the samples differ from it by more than this factor, which is three standard
/// errors.
const TOLERANCE: f64 = 1.3;

pub struct Contention {
    /// The cost of a hit, over the calibrated cost. Samples miss part of each trap, so it is never below 1.
    factor: f64,
    samples: u32,
    sampled_ns: f64,
    /// The total cost that hits had been charged at the last check.
    charged_before_ns: f64,
}

impl Default for Contention {
    fn default() -> Contention {
        Contention { factor: 1.0, samples: 0, sampled_ns: 0.0, charged_before_ns: 0.0 }
    }
}

impl Contention {
    pub fn add_sample_in_trap(&mut self, period_ns: u64) {
        self.samples += 1;
        self.sampled_ns += period_ns as f64;
    }

    /// `charged_ns` is the total cost that hits have been charged so far. If the samples disagree with it,
    /// returns the factor by which to multiply the present cost of a hit.
    pub fn correction(&mut self, charged_ns: f64) -> Option<f64> {
        if self.samples < SAMPLES_FOR_CHECK {
            return None;
        }
        let (before, error) = (self.factor, self.sampled_ns / (charged_ns - self.charged_before_ns));
        let is_wrong = error.is_finite() && !(1.0 / TOLERANCE..=TOLERANCE).contains(&error);
        let factor = if is_wrong { (before * error).max(1.0) } else { before };
        *self = Contention { factor, charged_before_ns: charged_ns, ..Contention::default() };
        (factor != before).then_some(factor / before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cost at which hits are charged after each of some seconds, given their true cost. It is calibrated
    /// as 1 µs.
    fn charged_costs(true_costs_ns: &[f64]) -> Vec<f64> {
        const HITS: f64 = 1e6;
        const PERIOD_NS: u64 = 2_000_000;
        let (mut contention, mut hit_ns, mut charged_ns) = (Contention::default(), 1000.0, 0.0);
        let second = |true_ns: &f64| {
            (0..(HITS * true_ns) as u64 / PERIOD_NS).for_each(|_| contention.add_sample_in_trap(PERIOD_NS));
            charged_ns += HITS * hit_ns;
            hit_ns *= contention.correction(charged_ns).unwrap_or(1.0);
            hit_ns
        };
        true_costs_ns.iter().map(second).collect()
    }

    #[test]
    fn the_cost_follows_contention_up_and_back_to_the_calibration() {
        assert_eq!(
            charged_costs(&[1200.0, 8000.0, 9000.0, 500.0, 500.0]),
            [1000.0, 8000.0, 8000.0, 1000.0, 1000.0]
        );
    }
}
