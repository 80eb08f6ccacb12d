//! Finds the CPU time that each function gains when cache is taken away, by comparing stacks that were
//! sampled with and without cache.

use crate::analysis::blame::{Blame, Hotspot, MIN_SAMPLES, Tally, leaf};
use crate::analysis::statistics::ratio;
use crate::model::{Estimate, EventUse, Frame, FrameKind, Observation, Pid, Recording, RouteId, Sample};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};

/// The most functions that a report lists. Ten keep the table short, and a flamegraph shows the rest.
pub const MAX_FUNCTIONS: usize = 10;

/// A function whose CPU time depends on cache.
#[derive(Debug, Serialize, JsonSchema)]
pub struct FunctionGain {
    pub name: String,
    pub kind: FrameKind,
    /// The function's share of all the time that depends on cache. It includes the library and kernel code
    /// that the function calls.
    pub share: Estimate,
    #[serde(skip)]
    pub hotspot: Hotspot,
}

/// What tells one function from another: its name and its kind.
pub(super) fn identity(frame: &Frame) -> (String, FrameKind) {
    (frame.label(), frame.kind)
}

#[derive(Default)]
struct Gain {
    /// The function's sampled time while cache was taken away.
    starved: Tally,
    /// The gain: the time in `starved`, less the function's time for the same number of requests with cache.
    ns: f64,
    /// The sampling variance of the gain, with the samples taken as Poisson counts.
    variance: f64,
}

/// An interval in which one process's stacks were sampled at the experiment's high rate.
struct SampledInterval {
    start_ns: u64,
    end_ns: u64,
    pid: Pid,
    /// Whether the process's cache had been taken away.
    starved: bool,
}

/// The number of requests that were served during the sampled intervals.
#[derive(Default)]
struct Served {
    with_cache: f64,
    without_cache: f64,
}

/// The time that each function gained.
#[derive(Default)]
pub struct Gains<'r> {
    by_function: BTreeMap<(String, FrameKind), Gain>,
    /// The samples taken without cache.
    pub starved: Vec<(&'r Recording, &'r Sample)>,
}

impl<'r> Gains<'r> {
    pub fn of(recordings: &[&'r Recording], admits: impl Fn(&Recording, &Sample) -> bool) -> Gains<'r> {
        let mut gains = Gains::default();
        recordings.iter().for_each(|recording| gains.add(recording, &admits));
        gains
    }

    fn add(&mut self, recording: &'r Recording, admits: impl Fn(&Recording, &Sample) -> bool) {
        // The key `None` stands for all routes together.
        let mut served = HashMap::<Option<RouteId>, Served>::new();
        let mut intervals = Vec::new();
        for observation in &recording.observations {
            let &Observation::Sampled { pid, starved, start_ns, end_ns, ref requests } = observation else {
                continue;
            };
            intervals.push(SampledInterval { start_ns, end_ns, pid, starved });
            for (key, &count) in
                requests.iter().flat_map(|(&route, count)| [(Some(route), count), (None, count)])
            {
                let served = served.entry(key).or_default();
                *if starved { &mut served.without_cache } else { &mut served.with_cache } += f64::from(count);
            }
        }
        intervals.sort_by_key(|interval| interval.start_ns);
        let is_experiment_sample = |sample: &Sample| recording.event_of(sample).usage == EventUse::Experiment;
        for sample in recording
            .samples
            .iter()
            .filter(|sample| is_experiment_sample(sample) && admits(recording, sample))
        {
            let begun =
                &intervals[..intervals.partition_point(|interval| interval.start_ns <= sample.time_ns)];
            let interval = begun
                .last()
                .filter(|interval| sample.time_ns < interval.end_ns && sample.pid == interval.pid);
            let scale =
                served.get(&sample.route).and_then(|served| ratio(served.without_cache, served.with_cache));
            let (Some(interval), Some(scale), Some(blame)) = (interval, scale, Blame::of(recording, sample))
            else {
                continue;
            };
            // Time with cache counts against the gain, scaled to the number of requests that were served
            // without.
            let ns = sample.period as f64 * if interval.starved { 1.0 } else { -scale };
            let gain = self.by_function.entry(identity(blame.function)).or_default();
            gain.ns += ns;
            gain.variance += ns * ns;
            if interval.starved {
                gain.starved.add(&blame, ns, 1);
                self.starved.push((recording, sample));
            }
        }
    }

    /// The kernel's share of the time that was sampled without cache.
    pub fn kernel_share(&self) -> Option<f64> {
        let time = |wanted: fn(&Frame) -> bool| {
            let samples =
                self.starved.iter().filter(|(recording, sample)| leaf(recording, sample).is_some_and(wanted));
            samples.fold(0.0, |ns, (_, sample)| ns + sample.period as f64)
        };
        ratio(time(|leaf| leaf.kind == FrameKind::Kernel), time(|_| true))
    }

    /// The share of a function's time without cache that it would not have spent with cache. One standard
    /// error is subtracted, so that a rarely sampled function is not credited with a chance gain.
    pub fn gained_share(&self, function: &Frame) -> f64 {
        let lower_share = |gain: &Gain| ratio((gain.ns - gain.variance.sqrt()).max(0.0), gain.starved.weight);
        self.by_function.get(&identity(function)).and_then(lower_share).unwrap_or(0.0)
    }

    /// The functions whose gain is over twice its sampling error, largest first.
    pub fn top(&self) -> Vec<FunctionGain> {
        let is_clear =
            |gain: &Gain| gain.starved.samples >= MIN_SAMPLES && gain.ns > 2.0 * gain.variance.sqrt();
        let mut significant: Vec<_> = self.by_function.iter().filter(|(_, gain)| is_clear(gain)).collect();
        significant.sort_by(|(_, a), (_, b)| b.ns.total_cmp(&a.ns));
        let net: f64 = self.by_function.values().map(|gain| gain.ns).sum();
        let total_ns = net.max(significant.iter().map(|(_, gain)| gain.ns).sum());
        let function = |((name, kind), gain): (&(String, FrameKind), &Gain)| {
            let share = |errors: f64| ((gain.ns + errors * gain.variance.sqrt()) / total_ns).clamp(0.0, 1.0);
            FunctionGain {
                name: name.clone(),
                kind: *kind,
                hotspot: gain.starved.hotspot(),
                share: Estimate::new(share(0.0), share(-2.0), share(2.0)),
            }
        };
        significant.into_iter().take(MAX_FUNCTIONS).map(function).collect()
    }
}
