//! The time that each function gains when cache is taken away, from stacks sampled with it and without.

use crate::analysis::leaf::leaf;
use crate::analysis::statistics::ratio;
use crate::model::{Estimate, EventUse, Frame, FrameKind, Observation, Recording, Sample};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::HashMap;

pub const MOST_FUNCTIONS: usize = 10;

#[derive(Debug, Serialize, JsonSchema)]
pub struct FunctionGain {
    pub name: String,
    pub kind: FrameKind,
    /// The function's own part of the time that depends on cache.
    pub share: Estimate,
}

#[derive(Clone, Copy, Default)]
struct Gain {
    /// The function's sampled time while cache was taken away.
    starved_ns: f64,
    /// That time, less what the same number of requests took with cache.
    ns: f64,
    variance: f64,
}

#[derive(Default)]
pub struct Gains<'r> {
    by_leaf: HashMap<&'r Frame, Gain>,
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
        // For each route, and for all together, this counts the requests served with cache and then those served
        // without.
        let (mut served, mut spells) = (HashMap::<Option<u32>, [f64; 2]>::new(), Vec::new());
        for observation in &recording.observations {
            let &Observation::Sampled { pid, starved, start_ns, end_ns, ref requests } = observation else {
                continue;
            };
            spells.push((start_ns, end_ns, pid, starved));
            for (key, &count) in
                requests.iter().flat_map(|(&route, count)| [(Some(route), count), (None, count)])
            {
                served.entry(key).or_default()[usize::from(starved)] += f64::from(count);
            }
        }
        spells.sort();
        let is_fast =
            |sample: &Sample| recording.meta.events[sample.event as usize].usage == EventUse::Experiment;
        for sample in recording.samples.iter().filter(|sample| is_fast(sample) && admits(recording, sample)) {
            let begun = &spells[..spells.partition_point(|spell| spell.0 <= sample.time_ns)];
            let spell = begun.last().filter(|spell| sample.time_ns < spell.1 && sample.pid == spell.2);
            let work = served.get(&sample.route).and_then(|&[fed, starved]| ratio(starved, fed));
            let (Some(&(.., starved)), Some(work), Some(leaf)) = (spell, work, leaf(recording, sample))
            else {
                continue;
            };
            let (gain, ns) = (
                self.by_leaf.entry(leaf).or_default(),
                sample.period as f64 * if starved { 1.0 } else { -work },
            );
            *gain = Gain {
                starved_ns: gain.starved_ns + ns.max(0.0),
                ns: gain.ns + ns,
                variance: gain.variance + ns * ns,
            };
            self.starved.extend(starved.then_some((recording, sample)));
        }
    }

    /// The kernel's share of the time that was sampled without cache.
    pub fn kernel_share(&self) -> Option<f64> {
        let time = |wanted: fn(FrameKind) -> bool| {
            self.by_leaf.iter().filter(|entry| wanted(entry.0.kind)).map(|entry| entry.1.starved_ns).sum()
        };
        ratio(time(|kind| kind == FrameKind::Kernel), time(|_| true))
    }

    /// The part of a function's time without cache that it would not have spent with it. A rarely sampled function
    /// gains by chance as often as it loses, so one standard error comes off.
    pub fn gained_share(&self, leaf: &Frame) -> f64 {
        let sure = |gain: &Gain| ratio((gain.ns - gain.variance.sqrt()).max(0.0), gain.starved_ns);
        self.by_leaf.get(leaf).and_then(sure).unwrap_or(0.0)
    }

    /// The functions whose gain is over twice its sampling error, largest first.
    pub fn top(&self) -> Vec<FunctionGain> {
        let mut clear: Vec<_> =
            self.by_leaf.iter().filter(|(_, gain)| gain.ns > 2.0 * gain.variance.sqrt()).collect();
        clear.sort_by(|a, b| b.1.ns.total_cmp(&a.1.ns).then_with(|| a.0.label().cmp(&b.0.label())));
        let net: f64 = self.by_leaf.values().map(|gain| gain.ns).sum();
        // Rounded, because the order of a hash map would otherwise show in the last digits.
        let all = net.max(clear.iter().map(|entry| entry.1.ns).sum()).round();
        let function = |(frame, gain): (&&Frame, &Gain)| {
            let share = |errors: f64| ((gain.ns + errors * gain.variance.sqrt()) / all).clamp(0.0, 1.0);
            FunctionGain {
                name: frame.label(),
                kind: frame.kind,
                share: Estimate::new(share(0.0), share(-2.0), share(2.0)),
            }
        };
        clear.into_iter().take(MOST_FUNCTIONS).map(function).collect()
    }
}
