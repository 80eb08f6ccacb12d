//! Works out what a request costs on each route, which is a class of requests such as a path prefix.

use super::functions::{self, HotFunction};
use super::interrupts::Interrupted;
use super::latency::{self, Bottleneck, Split};
use super::memory::{Accesses, Loads, Region};
use super::statistics::ratio;
use crate::cost::{Distribution, Failures, MeanRequest, Ratios};
use crate::model::{Blocker, CounterTotals, Event, Recording, RouteTotals, Totals};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CycleSource {
    Pmu,
    Tsc,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Cycles {
    /// The distribution of the cycles in one request.
    #[serde(flatten)]
    pub each: Distribution,
    pub source: CycleSource,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct RouteCost {
    pub route: String,
    /// The number of requests that were timed.
    pub requests: u64,
    /// Requests per second of probed time, on one host. It includes requests that were counted but not timed,
    /// because the period of probing was too short for them.
    pub request_rate: f64,
    #[serde(flatten)]
    pub failures: Failures,
    pub cpu_ns: Distribution,
    pub wall_ns: Distribution,
    /// The percentiles of `wall_ns`, from p50 to p99.99. Each is null unless ten requests lie beyond it.
    pub wall_percentiles: BTreeMap<&'static str, Option<f64>>,
    /// The mean time that a request lay in its socket's queue, before `wall_ns` began. It is null where that is
    /// not known.
    pub queue_ns: Option<f64>,
    /// The latency as a client sees it, less the network's part: the time in the queue and `wall_ns` together.
    pub client_ns: Option<Distribution>,
    /// The percentiles of `client_ns`, as `wall_percentiles` has them.
    pub client_percentiles: Option<BTreeMap<&'static str, Option<f64>>>,
    /// How the mean of `wall_ns` divides into running, waiting and being blocked.
    pub split: Option<Split>,
    /// The share of the blocked time that each cause has. It is null where causes were not told apart.
    pub blocked_on: Option<BTreeMap<Blocker, f64>>,
    pub bottleneck: Option<Bottleneck>,
    /// The functions with the most CPU time of their own.
    pub functions: Vec<HotFunction>,
    /// The part of the mean of `cpu_ns` that the probes cost.
    pub probe_ns: f64,
    /// The part of the mean of `cpu_ns` that went on interrupts and softirqs, as estimated from samples. It is null
    /// where those are too few, or the kernel's code has no names.
    pub interrupt_ns: Option<f64>,
    /// The part of the mean of `cpu_ns` that a hypervisor took, at the whole host's rate. It is null where that was
    /// not recorded.
    pub stolen_ns: Option<f64>,
    pub cycles: Option<Cycles>,
    /// Each counted event's value for a request. It is null where the event was not measured.
    pub counters: BTreeMap<String, Option<Distribution>>,
    /// The part of the mean of `cycles` and of each counter that the probes cause.
    pub probe_counts: BTreeMap<String, f64>,
    /// The cycles that each sampled load took, by the level that served it.
    pub mem_latency: Option<BTreeMap<String, Loads>>,
    /// The memory mappings that the route's sampled accesses fell in most often.
    pub regions: Vec<Region>,
    #[serde(flatten)]
    pub ratios: Ratios,
    /// The mean request, without the probes' share.
    #[serde(skip)]
    mean: MeanRequest,
}

impl RouteCost {
    /// Builds the figures that come from probes, and leaves empty those that come from samples. Returns
    /// `None` for a route that has no timed request.
    fn new(name: &str, route: &RouteTotals, totals: &Totals) -> Option<RouteCost> {
        let times = &route.times;
        let mean = totals.mean_request(&[(1.0, route)])?;
        let counted = |event: &str| Distribution::of(&route.counters.get(event)?.counts);
        let source = if totals.cycles_are_from_tsc() { CycleSource::Tsc } else { CycleSource::Pmu };
        let other_events = totals.counter_sources.keys().filter(|event| *event != Event::CYCLES);
        let from_probes = |(event, counter): (&String, &CounterTotals)| {
            Some((event.clone(), ratio(counter.from_probes, counter.counts.count() as f64)?))
        };
        let (split, client_ns) = (Split::of(times), times.client_latency());
        Some(RouteCost {
            route: name.into(),
            requests: times.requests,
            request_rate: totals.per_second(route.requests_begun())?,
            failures: route.failures()?,
            cpu_ns: Distribution::of(&times.cpu_ns)?,
            wall_ns: Distribution::of(&times.wall_ns)?,
            wall_percentiles: latency::percentiles(&times.wall_ns),
            queue_ns: client_ns.and_then(|each| ratio(times.queue_ns as f64, each.count() as f64)),
            client_ns: client_ns.and_then(Distribution::of),
            client_percentiles: client_ns.map(latency::percentiles),
            split,
            blocked_on: latency::blocked_shares(times),
            bottleneck: split
                .map(|split| Bottleneck::of(split, &mean.ratios, totals.quantities.runnable_share())),
            functions: Vec::new(),
            probe_ns: ratio(times.probe_ns as f64, times.cpu_ns.count() as f64)?,
            interrupt_ns: None,
            stolen_ns: totals.quantities.stolen_share().map(|share| share * mean.cpu_ns),
            cycles: counted(Event::CYCLES).map(|each| Cycles { each, source }),
            counters: other_events.map(|event| (event.clone(), counted(event))).collect(),
            probe_counts: route.counters.iter().filter_map(from_probes).collect(),
            mem_latency: None,
            regions: Vec::new(),
            ratios: mean.ratios.clone(),
            mean,
        })
    }

    /// The latency, with the time in the socket's queue where that is known.
    pub fn latency(&self) -> Distribution {
        self.client_ns.unwrap_or(self.wall_ns)
    }

    /// A percentile of `latency`, if enough requests lie beyond it.
    pub fn latency_ns(&self, percentile: &str) -> Option<f64> {
        self.client_percentiles.as_ref().unwrap_or(&self.wall_percentiles)[percentile]
    }

    /// The cause of the most blocked time.
    pub fn main_blocker(&self) -> Option<Blocker> {
        Some(*self.blocked_on.as_ref()?.iter().max_by(|a, b| a.1.total_cmp(b.1))?.0)
    }

    /// The mean CPU time without the probes' share.
    pub fn net_cpu_ns(&self) -> f64 {
        self.mean.cpu_ns
    }

    /// The mean of `cycles` or of a counter, without the probes' share.
    pub fn net(&self, event: &str) -> Option<f64> {
        self.mean.counts.get(event).copied()
    }
}

/// Each route's cost, with the routes that use the most CPU first. `totals` must be those of `recordings`.
pub fn by_route(recordings: &[&Recording], totals: &Totals) -> Vec<RouteCost> {
    let mut costs: Vec<_> =
        totals.routes.iter().filter_map(|(name, route)| RouteCost::new(name, route, totals)).collect();
    let mut accesses = Accesses::by(recordings, Recording::route_of);
    let mut hottest = functions::hottest(recordings);
    let interrupted = Interrupted::by_route(recordings);
    for cost in &mut costs {
        let share = interrupted.get(&Some(cost.route.as_str())).and_then(Interrupted::share);
        cost.interrupt_ns = share.map(|share| share * (cost.mean.cpu_ns - cost.stolen_ns.unwrap_or(0.0)));
        cost.functions = hottest.remove(cost.route.as_str()).unwrap_or_default();
        let accesses = accesses.remove(cost.route.as_str()).unwrap_or_default();
        cost.mem_latency = accesses.latencies.by_source();
        cost.regions = accesses.regions.top();
    }
    let cpu_rate = |cost: &RouteCost| cost.cpu_ns.mean * cost.request_rate;
    costs.sort_by(|a, b| cpu_rate(b).total_cmp(&cpu_rate(a)));
    costs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{EventId, RouteId};
    use crate::model::{EventUse, Histogram, Meta, RouteWindow, Window};

    fn pooled(recordings: &[&Recording]) -> RouteCost {
        by_route(recordings, &Totals::of_all(recordings)).remove(0)
    }

    fn recording(source: &str, cycles: &[u64]) -> Recording {
        let each: Histogram = cycles.iter().copied().collect();
        let counted = Event {
            source: Some(source.into()),
            per_probe_hit: Some(1.0),
            ..Event::new("cycles", EventUse::Counted)
        };
        let silent = Event {
            unavailable: Some(crate::model::Unsupported::because("silent")),
            ..Event::new("l3-misses", EventUse::Counted)
        };
        let requests = cycles.len() as u64;
        let counters = [(EventId(0), each.clone()), (EventId(1), Histogram::from_iter([0]))].into();
        let route = RouteWindow {
            requests,
            probe_ns: 4 * requests,
            wall_ns: each.clone(),
            cpu_ns: each,
            counters,
            ..RouteWindow::default()
        };
        Recording {
            meta: Meta { events: vec![counted, silent], probe_hit_ns: Some(2.0), ..Meta::default() },
            routes: vec!["/a".into()],
            windows: vec![Window {
                probed_ns: 500_000_000,
                routes: [(RouteId(0), route)].into(),
                ..Window::default()
            }],
            ..Recording::default()
        }
    }

    #[test]
    fn hosts_merge_by_histogram_and_rates_use_the_probed_time() {
        let found = &pooled(&[&recording("cpu-cycles", &[10, 10, 10]), &recording("cpu-cycles", &[50])]);
        assert_eq!(found.cpu_ns, Distribution { mean: 20.0, p50: 10.0, p99: 50.0 });
        assert_eq!((found.request_rate, found.net_cpu_ns(), found.net("cycles")), (4.0, 16.0, Some(18.0)));
    }

    /// A probe that is preempted between two histograms can leave a request in only one of them.
    #[test]
    fn the_probes_part_and_the_rest_add_up_when_a_request_has_only_its_wall_time() {
        let mut torn = recording("cpu-cycles", &[10, 30]);
        torn.windows[0].routes.values_mut().for_each(|route| {
            route.requests += 1;
            route.wall_ns = Histogram::from_iter([10, 20, 30]);
        });
        let found = pooled(&[&torn]);
        assert_eq!((found.cpu_ns.mean, found.probe_ns, found.net_cpu_ns()), (20.0, 4.0, 16.0));
    }

    #[test]
    fn tsc_cycles_never_join_pmu_cycles_and_a_silent_counter_is_null() {
        let found = &pooled(&[&recording(Event::TSC_SOURCE, &[10]), &recording("cpu-cycles", &[50])]);
        assert_eq!(
            found.cycles.map(|cycles| (cycles.each.mean, cycles.source)),
            Some((50.0, CycleSource::Pmu))
        );
        assert_eq!(found.counters["l3-misses"], None);
    }
}
