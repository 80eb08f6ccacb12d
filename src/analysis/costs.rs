//! What a request costs, by route.

use super::functions::{self, Hot};
use super::latency::{self, Bottleneck, Split};
use super::memory::{Accesses, Loads, Region};
use super::statistics::ratio;
use crate::model::{Event, EventUse, Histogram, Recording, RouteWindow, StallFormula};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Distribution {
    pub mean: f64,
    pub p50: f64,
    pub p99: f64,
}

impl Distribution {
    pub fn of(histogram: &Histogram) -> Option<Distribution> {
        Some(Distribution {
            mean: histogram.mean()?,
            p50: histogram.quantile(0.5)?,
            p99: histogram.quantile(0.99)?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CycleSource {
    Pmu,
    Tsc,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Cycles {
    #[serde(flatten)]
    pub each: Distribution,
    pub source: CycleSource,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct RouteCost {
    pub route: String,
    /// Those that were measured.
    pub requests: u64,
    /// Per second of probed time, on one host. It includes those that a burst counted and did not time.
    pub request_rate: f64,
    pub cpu_ns: Distribution,
    pub wall_ns: Distribution,
    /// Of `wall_ns`, from p50 to p99.99. Each is null unless ten requests lie beyond it.
    pub wall_percentiles: BTreeMap<&'static str, Option<f64>>,
    /// Of the mean of `wall_ns`.
    pub split: Option<Split>,
    pub bottleneck: Option<Bottleneck>,
    /// Those with the most CPU time of their own.
    pub functions: Vec<Hot>,
    /// The part of the mean of `cpu_ns` that the probes cost.
    pub probe_ns: f64,
    pub cycles: Option<Cycles>,
    /// Null where the event was not measured.
    pub counters: BTreeMap<String, Option<Distribution>>,
    /// The part of the mean of `cycles` and of each counter that the probes cause.
    pub probe_counts: BTreeMap<String, f64>,
    /// By where the load was served from, in cycles for each sampled load.
    pub mem_latency: Option<BTreeMap<String, Loads>>,
    pub regions: Vec<Region>,
    #[serde(flatten)]
    pub ratios: Ratios,
}

/// Each is null unless the events behind it were measured.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Ratios {
    pub ipc: Option<f64>,
    /// L3 misses for each thousand instructions.
    pub l3_mpki: Option<f64>,
    /// The share of cycles stalled on memory.
    pub memory_stalls: Option<f64>,
}

impl Ratios {
    pub fn new(count: impl Fn(&str) -> Option<f64>, stalls: Option<&StallFormula>) -> Ratios {
        let over = |top, bottom| ratio(count(top)?, count(bottom)?);
        Ratios {
            ipc: over(Event::INSTRUCTIONS, Event::CYCLES),
            l3_mpki: over(Event::L3_MISSES, Event::INSTRUCTIONS).map(|each| 1000.0 * each),
            memory_stalls: stalls.and_then(|formula| formula.share(&count)),
        }
    }
}

impl RouteCost {
    /// The mean CPU time without the probes' share.
    pub fn net_cpu_ns(&self) -> f64 {
        (self.cpu_ns.mean - self.probe_ns).max(0.0)
    }

    /// The mean of `cycles` or of a counter, without the probes' share.
    pub fn net(&self, event: &str) -> Option<f64> {
        let all = if event == Event::CYCLES { self.cycles?.each } else { (*self.counters.get(event)?)? };
        Some((all.mean - self.probe_counts.get(event).unwrap_or(&0.0)).max(0.0))
    }
}

#[derive(Default)]
struct Totals<'r> {
    times: RouteWindow,
    /// With the part of each sum that the probes caused.
    counters: BTreeMap<&'r str, (Histogram, f64)>,
}

/// Each counted name, with the one source that is used for it. TSC and PMU cycles are never added together.
fn sources<'r>(recordings: &[&'r Recording]) -> BTreeMap<&'r str, Option<&'r str>> {
    let mut chosen = BTreeMap::new();
    let events = recordings.iter().flat_map(|recording| &recording.meta.events);
    for event in events.filter(|event| event.usage == EventUse::Counted) {
        let source: &mut Option<&str> = chosen.entry(event.name.as_str()).or_default();
        if event.unavailable.is_none() && source.is_none_or(|source| source == Event::TSC_SOURCE) {
            *source = event.source.as_deref();
        }
    }
    chosen
}

/// The routes that use the most CPU come first.
pub fn by_route(recordings: &[&Recording]) -> Vec<RouteCost> {
    let sources = sources(recordings);
    let mut routes: BTreeMap<&str, Totals> = BTreeMap::new();
    for recording in recordings {
        let mut merged: BTreeMap<u32, RouteWindow> = BTreeMap::new();
        for (&route, costs) in recording.windows.iter().flat_map(|window| &window.routes) {
            merged.entry(route).or_default().merge(costs);
        }
        for (route, mut costs) in merged {
            let totals = routes.entry(&recording.routes[route as usize]).or_default();
            let hits = recording.meta.hits_each(&costs);
            for (event, histogram) in std::mem::take(&mut costs.counters) {
                let event = &recording.meta.events[event as usize];
                if event.unavailable.is_none()
                    && sources.get(event.name.as_str()) == Some(&event.source.as_deref())
                {
                    let (all, caused) = totals.counters.entry(&event.name).or_default();
                    all.merge(&histogram);
                    *caused += event.per_probe_hit.unwrap_or(0.0) * hits * histogram.count() as f64;
                }
            }
            totals.times.merge(&costs);
        }
    }
    let probed_s = recordings.iter().map(|recording| recording.measured_ns()).sum::<f64>() / 1e9;
    let mut costs: Vec<_> =
        routes.iter().filter_map(|(name, totals)| totals.cost(name, &sources, probed_s)).collect();
    let mut by_route = Accesses::by(recordings, Recording::route_of);
    let mut hottest = functions::hottest(recordings, Recording::route_of);
    let (runnable_share, outlasted) =
        (super::workers::runnable_share(recordings), latency::outlasted(recordings));
    for cost in &mut costs {
        cost.functions = hottest.remove(cost.route.as_str()).unwrap_or_default();
        let more = outlasted.iter().find(|more| more.route == cost.route);
        cost.request_rate += more.map_or(0.0, |more| more.requests as f64 / probed_s);
        let accesses = by_route.remove(cost.route.as_str()).unwrap_or_default();
        (cost.mem_latency, cost.regions) = (accesses.latencies.by_source(), accesses.regions.top());
        // The TSC ignores the core's clock, so it gives no IPC.
        let from_tsc = cost.cycles.is_some_and(|cycles| cycles.source == CycleSource::Tsc);
        let count = |event: &str| cost.net(event).filter(|_| !(from_tsc && event == Event::CYCLES));
        cost.ratios = Ratios::new(count, recordings[0].meta.memory_stalls.as_ref());
        cost.bottleneck = cost.split.map(|split| Bottleneck::of(split, cost.ratios, runnable_share));
    }
    let total = |cost: &RouteCost| cost.cpu_ns.mean * cost.request_rate;
    costs.sort_by(|a, b| total(b).total_cmp(&total(a)));
    costs
}

impl Totals<'_> {
    fn cost(&self, route: &str, sources: &BTreeMap<&str, Option<&str>>, probed_s: f64) -> Option<RouteCost> {
        let requests = self.times.requests;
        let counted = |name: &str| Distribution::of(&self.counters.get(name)?.0);
        let from_tsc = sources.get(Event::CYCLES) == Some(&Some(Event::TSC_SOURCE));
        let source = if from_tsc { CycleSource::Tsc } else { CycleSource::Pmu };
        let others = sources.keys().filter(|name| **name != Event::CYCLES);
        let caused = self
            .counters
            .iter()
            .map(|(name, (all, caused))| Some((name.to_string(), ratio(*caused, all.count() as f64)?)));
        Some(RouteCost {
            route: route.into(),
            requests,
            request_rate: ratio(self.times.counted(), probed_s)?,
            cpu_ns: Distribution::of(&self.times.cpu_ns)?,
            wall_ns: Distribution::of(&self.times.wall_ns)?,
            probe_ns: ratio(self.times.probe_ns as f64, requests as f64)?,
            cycles: counted(Event::CYCLES).map(|each| Cycles { each, source }),
            counters: others.map(|&name| (name.into(), counted(name))).collect(),
            probe_counts: caused.flatten().collect(),
            wall_percentiles: latency::percentiles(&self.times.wall_ns),
            split: Split::of(&self.times),
            bottleneck: None,
            functions: Vec::new(),
            mem_latency: None,
            regions: Vec::new(),
            ratios: Ratios::default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Meta, Window};

    fn recording(source: &str, cycles: &[u64]) -> Recording {
        let each: Histogram = cycles.iter().copied().collect();
        let counted = Event {
            source: Some(source.into()),
            per_probe_hit: Some(1.0),
            ..Event::new("cycles", EventUse::Counted)
        };
        let silent =
            Event { unavailable: Some("silent".into()), ..Event::new("l3-misses", EventUse::Counted) };
        let requests = cycles.len() as u64;
        let counters = [(0, each.clone()), (1, Histogram::from_iter([0]))].into();
        let route = RouteWindow {
            requests,
            probe_ns: 4 * requests,
            wall_ns: each.clone(),
            cpu_ns: each,
            counters,
            waiting_ns: None,
            untimed: 0,
        };
        Recording {
            meta: Meta { events: vec![counted, silent], probe_hit_ns: Some(2.0), ..Meta::default() },
            routes: vec!["/a".into()],
            windows: vec![Window {
                probed_ns: 500_000_000,
                routes: [(0, route)].into(),
                ..Window::default()
            }],
            ..Recording::default()
        }
    }

    #[test]
    fn hosts_merge_by_histogram_and_rates_use_the_probed_time() {
        let found = &by_route(&[&recording("cpu-cycles", &[10, 10, 10]), &recording("cpu-cycles", &[50])])[0];
        assert_eq!(found.cpu_ns, Distribution { mean: 20.0, p50: 10.0, p99: 50.0 });
        assert_eq!((found.request_rate, found.net_cpu_ns(), found.net("cycles")), (4.0, 16.0, Some(18.0)));
    }

    #[test]
    fn tsc_cycles_never_join_pmu_cycles_and_a_silent_counter_is_null() {
        let found = &by_route(&[&recording(Event::TSC_SOURCE, &[10]), &recording("cpu-cycles", &[50])])[0];
        assert_eq!(
            found.cycles.map(|cycles| (cycles.each.mean, cycles.source)),
            Some((50.0, CycleSource::Pmu))
        );
        assert_eq!(found.counters["l3-misses"], None);
    }
}
