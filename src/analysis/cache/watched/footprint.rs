//! Represents the footprint: the distinct bytes that a thread touches in a given amount of its CPU time, on
//! average. It is held on a logarithmic grid of times, whose intervals are called *steps*.

use std::sync::LazyLock;

/// The end of the first step. A watchpoint's trap takes several microseconds, so finer times would mean
/// little.
const FIRST_TIME_NS: f64 = 16e3;
/// Each step ends 19% later than the one before. A finer grid would slow the fit, for detail that a few
/// hundred touches can't show.
const STEPS_IN_A_DOUBLING: f64 = 4.0;
/// This many steps reach 2 s. A line is watched for at most 1 s of CPU time.
const STEPS: usize = 69;

/// The CPU time at which each step ends. Step 0 starts at time 0.
pub static TIMES_NS: LazyLock<[f64; STEPS]> =
    LazyLock::new(|| std::array::from_fn(|step| FIRST_TIME_NS * (step as f64 / STEPS_IN_A_DOUBLING).exp2()));

/// The step that holds this time, which is also the number of steps that have ended before it.
pub fn step_at(ns: f64) -> usize {
    TIMES_NS.partition_point(|&end_ns| end_ns < ns)
}

pub fn step_start_ns(step: usize) -> f64 {
    step.checked_sub(1).map_or(0.0, |before| TIMES_NS[before])
}

pub fn step_length_ns(step: usize) -> f64 {
    TIMES_NS[step] - step_start_ns(step)
}

/// The bytes touched by each of the first few `TIMES_NS`, joined by straight lines from 0. The curve is
/// concave.
#[derive(Clone, Debug, Default)]
pub struct Footprint(Vec<f64>);

impl Footprint {
    pub fn from_fn(steps: usize, bytes_at: impl Fn(f64) -> f64) -> Footprint {
        Footprint(TIMES_NS[..steps].iter().map(|&ns| bytes_at(ns)).collect())
    }

    /// Builds a footprint from the bytes that each step adds.
    pub fn from_growth(growth: impl Iterator<Item = f64>) -> Footprint {
        let add = |sum: &mut f64, bytes: f64| {
            *sum += bytes;
            Some(*sum)
        };
        Footprint(growth.scan(0.0, add).collect())
    }

    pub fn plus(&self, other: &Footprint) -> Footprint {
        Footprint(self.0.iter().zip(&other.0).map(|(own, more)| own + more).collect())
    }

    /// The footprint of some of this data. `share` gives its share of the bytes that each step adds.
    pub fn part(&self, share: impl Fn(usize) -> f64) -> Footprint {
        Footprint::from_growth(
            (0..self.steps()).map(|step| share(step) * (self.0[step] - self.start_bytes(step))),
        )
    }

    pub fn scaled(&self, factor: f64) -> Footprint {
        Footprint(self.0.iter().map(|bytes| bytes * factor).collect())
    }

    /// The footprint of a program that misses as often at first, and has this many times as much data.
    pub fn stretched(&self, factor: f64) -> Footprint {
        Footprint::from_fn(self.0.len(), |ns| factor * self.bytes_at(ns / factor))
    }

    pub fn steps(&self) -> usize {
        self.0.len()
    }

    pub fn end_ns(&self) -> f64 {
        step_start_ns(self.0.len())
    }

    pub fn end_bytes(&self) -> f64 {
        self.start_bytes(self.0.len())
    }

    pub fn start_bytes(&self, step: usize) -> f64 {
        step.checked_sub(1).map_or(0.0, |before| self.0[before])
    }

    /// How fast the footprint grows in a step, in bytes for each nanosecond.
    pub fn slope(&self, step: usize) -> f64 {
        ((self.0[step] - self.start_bytes(step)) / step_length_ns(step)).max(0.0)
    }

    pub fn last_slope(&self) -> f64 {
        self.slope(self.steps() - 1)
    }

    /// The bytes touched in this much CPU time. Beyond its last step, the footprint stays level.
    pub fn bytes_at(&self, ns: f64) -> f64 {
        match step_at(ns) {
            step if step < self.0.len() => {
                self.start_bytes(step) + self.slope(step) * (ns - step_start_ns(step))
            }
            _ => self.end_bytes(),
        }
    }

    /// The step in which the footprint grows past this size, if it ever does.
    pub fn step_past(&self, bytes: f64) -> Option<usize> {
        Some(self.0.partition_point(|&end_bytes| end_bytes <= bytes)).filter(|&step| step < self.0.len())
    }

    /// The CPU time that the footprint takes to grow past this size, or its end time if it never does.
    pub fn ns_to(&self, bytes: f64) -> f64 {
        let within = |step| step_start_ns(step) + (bytes - self.start_bytes(step)) / self.slope(step);
        self.step_past(bytes).map_or(self.end_ns(), within)
    }
}
