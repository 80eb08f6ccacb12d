//! Ranks functions by their share of each sampled event.
//!
//! A sample's weight is its period: the number of events that it stands for. A function's "own" weight is
//! what perf calls self, and leaves out its callees.

use super::blame::leaf;
use super::memory::{Latencies, Loads, Region, Regions};
use super::statistics::ratio;
use crate::cost::metrics::EventCounts;
use crate::cost::{self, Ratios};
use crate::model::{Event, EventUse, Frame, FrameKind, Recording};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The most functions that are listed for each event. The limit only keeps the table readable.
const MAX_FUNCTIONS_PER_EVENT: usize = 15;

#[derive(Debug, Serialize, JsonSchema)]
pub struct FunctionCost {
    pub name: String,
    pub kind: FrameKind,
    /// The function's share of each sampled event.
    pub events: BTreeMap<String, Share>,
    /// Ratios such as IPC, from the function's own samples. Each needs its events to have been sampled.
    #[serde(flatten)]
    pub ratios: Ratios,
    /// The L3 misses in the function itself, divided by all requests served.
    pub l3_misses_per_request: Option<f64>,
    /// The latency of the function's sampled loads, by the level of cache or memory that served them.
    pub mem_latency: Option<BTreeMap<String, Loads>>,
    /// The memory mappings that the function's sampled accesses fell in most often.
    pub regions: Vec<Region>,
}

/// A function's share of an event's whole weight.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Share {
    /// The share in the function itself, without its callees.
    #[serde(rename = "self")]
    pub own: f64,
    /// The share in the function and in all that it calls.
    pub total: f64,
}

/// A function's identity. Frames with the same name and kind are one function, even in different modules.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Function {
    name: String,
    kind: FrameKind,
}

impl Function {
    fn of(frame: &Frame) -> Function {
        Function { name: frame.label(), kind: frame.kind }
    }
}

/// One function's samples, added up.
#[derive(Default)]
struct FunctionSums<'r> {
    /// The sums of the samples' periods, by event.
    weights: BTreeMap<&'r str, Share>,
    latencies: Latencies,
    regions: Regions<'r>,
}

type Functions<'r> = HashMap<Function, FunctionSums<'r>>;

/// Adds the recording's samples to each function's sums, and to each event's total in `event_totals`.
fn add_samples<'r>(
    recording: &'r Recording,
    functions: &mut Functions<'r>,
    event_totals: &mut BTreeMap<&'r str, f64>,
) {
    // Each distinct stack is walked once, through the first sample that has it.
    let mut weights = HashMap::new();
    for sample in
        recording.samples.iter().filter(|sample| recording.event_of(sample).usage == EventUse::Sampled)
    {
        let (_, weight) = weights.entry((sample.event, sample.stack)).or_insert((sample, 0.0));
        *weight += sample.period as f64;
        if let Some(leaf) = recording.frames_of(sample).next_back().filter(|_| sample.access.is_some()) {
            let sums = functions.entry(Function::of(leaf)).or_default();
            sums.latencies.add(sample);
            sums.regions.add(recording, sample);
        }
    }
    for (sample, weight) in weights.into_values() {
        let event = recording.event_of(sample).name.as_str();
        *event_totals.entry(event).or_default() += weight;
        let leaf = recording.frames_of(sample).next_back().map(Function::of);
        // A recursive function counts once.
        for function in recording.frames_of(sample).map(Function::of).collect::<BTreeSet<_>>() {
            let own = if leaf.as_ref() == Some(&function) { weight } else { 0.0 };
            let share = functions.entry(function).or_default().weights.entry(event).or_default();
            *share = Share { own: share.own + own, total: share.total + weight };
        }
    }
}

/// The functions with the most weight of their own in any event. Those of the first event come first,
/// heaviest first, and each later event adds those that are not yet listed.
pub fn top(recordings: &[&Recording]) -> Vec<FunctionCost> {
    let (mut functions, mut event_totals) = (Functions::new(), BTreeMap::new());
    recordings.iter().for_each(|recording| add_samples(recording, &mut functions, &mut event_totals));
    let events = recordings.iter().flat_map(|recording| &recording.meta.events);
    let mut chosen = Vec::new();
    for event in events.filter(|event| event_totals.contains_key(event.name.as_str())) {
        let own =
            |sums: &FunctionSums| sums.weights.get(event.name.as_str()).map_or(0.0, |weight| weight.own);
        let mut ranked: Vec<_> = functions.iter().filter(|(_, sums)| own(sums) > 0.0).collect();
        ranked.sort_by(|(a, a_sums), (b, b_sums)| own(b_sums).total_cmp(&own(a_sums)).then(a.cmp(b)));
        for (function, _) in ranked.into_iter().take(MAX_FUNCTIONS_PER_EVENT) {
            if !chosen.contains(&function) {
                chosen.push(function);
            }
        }
    }
    let requests = recordings.iter().map(|recording| cost::served(recording)).sum::<Option<f64>>();
    let cost = |function: &Function| {
        let sums = &functions[function];
        let own = |event: &str| {
            event_totals.get(event).map(|_| sums.weights.get(event).map_or(0.0, |weight| weight.own))
        };
        let share = |(&event, &event_total): (&&str, &f64)| {
            let weight = sums.weights.get(event).copied().unwrap_or_default();
            Some((
                event.to_owned(),
                Share { own: ratio(weight.own, event_total)?, total: ratio(weight.total, event_total)? },
            ))
        };
        FunctionCost {
            name: function.name.clone(),
            kind: function.kind,
            events: event_totals.iter().filter_map(share).collect(),
            ratios: Ratios::of(&EventCounts {
                count: &own,
                stall_formula: recordings[0].meta.memory_stalls.as_ref(),
            }),
            l3_misses_per_request: own(Event::L3_MISSES)
                .zip(requests)
                .and_then(|(misses, requests)| ratio(misses, requests)),
            mem_latency: sums.latencies.by_source(),
            regions: sums.regions.top(),
        }
    };
    chosen.into_iter().map(cost).collect()
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct HotFunction {
    pub name: String,
    /// The function's own share of the CPU time that was sampled.
    pub share: f64,
    pub samples: u64,
}

#[derive(Default)]
struct OwnTime {
    ns: f64,
    samples: u64,
}

/// Lists, for each route, the functions with the most CPU time of their own. Samples in cachelens's probes are
/// left out.
pub fn hottest<'r>(recordings: &[&'r Recording]) -> BTreeMap<&'r str, Vec<HotFunction>> {
    /// The length of each list, which is short because every route has one.
    const MAX_FUNCTIONS_PER_ROUTE: usize = 8;
    let mut weights = BTreeMap::<&str, BTreeMap<Function, OwnTime>>::new();
    for &recording in recordings {
        for sample in recording.distinct_cpu_samples() {
            if let Some((route, leaf)) = recording.route_of(&sample).zip(leaf(recording, &sample)) {
                let weight = weights.entry(route).or_default().entry(Function::of(leaf)).or_default();
                weight.ns += sample.period as f64;
                weight.samples += sample.count();
            }
        }
    }
    let rank = |weights: BTreeMap<Function, OwnTime>| {
        let all: f64 = weights.values().map(|weight| weight.ns).sum();
        let mut ranked: Vec<_> = weights.into_iter().collect();
        ranked.sort_by(|(_, a), (_, b)| b.ns.total_cmp(&a.ns));
        let hot = |(function, OwnTime { ns, samples }): (Function, OwnTime)| {
            Some(HotFunction { name: function.name, share: ratio(ns, all)?, samples })
        };
        ranked.into_iter().take(MAX_FUNCTIONS_PER_ROUTE).filter_map(hot).collect()
    };
    weights.into_iter().map(|(route, weights)| (route, rank(weights))).collect()
}
