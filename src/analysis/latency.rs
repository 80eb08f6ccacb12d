//! Shows where requests spend their time: its split, the bottleneck, the slowest requests, and a heatmap.

use super::statistics::ratio;
use crate::cost::Ratios;
use crate::cost::metrics::{L3_MPKI, MEMORY_STALLS, PERCENTILES, Percentile};
use crate::model::{
    Blocker, EventId, Histogram, Pid, Recording, RouteTotals, RouteWindow, SlowRequest, Tid, Totals, Window,
};
use schemars::JsonSchema;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

/// The most slow requests that are listed for a route, so that one slow route does not fill the list.
const MAX_SLOW_PER_ROUTE: usize = 5;
/// The most columns of the heatmap. A longer recording puts several of its one-second windows in each.
const MAX_HEATMAP_COLUMNS: usize = 60;
/// A route is memory-bound if this share of its cycles stall on memory. The value is a judgement: a lower one
/// would blame the cache for routes that mostly compute.
const MEMORY_BOUND_STALL_SHARE: f64 = 0.4;
/// Where stalls were not counted, a route is memory-bound at this many L3 misses per thousand instructions.
/// The value is a rule of thumb.
const MEMORY_BOUND_MPKI: f64 = 10.0;
/// Workers are short of CPU if they wait for one during this share of their running and runnable time. The
/// value is a judgement: a lower one would blame other threads for ordinary preemption.
const CPU_STARVED_SHARE: f64 = 0.25;
/// A shortage of CPU is a route's bottleneck only if the route runs for at most this many times as long as it
/// waits. The value is a judgement: a much higher one would blame other threads for a route that hardly
/// waits.
const MAX_RUNNING_OVER_WAITING: f64 = 2.0;

/// Three parts of a request's time, in nanoseconds, which add up to the time from its start to its end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Split {
    /// The request was running on a CPU.
    pub running_ns: f64,
    /// The request was ready to run, while its thread had no CPU or served other requests.
    pub waiting_ns: f64,
    /// The request was waiting for the origin, the client, a timer or a lock.
    pub blocked_ns: f64,
}

impl Split {
    fn new(wall_ns: f64, cpu_ns: f64, waiting_ns: f64) -> Split {
        let running_ns = cpu_ns.min(wall_ns);
        let waiting_ns = waiting_ns.min(wall_ns - running_ns);
        Split { running_ns, waiting_ns, blocked_ns: wall_ns - running_ns - waiting_ns }
    }

    /// The split of a route's mean request. Returns `None` if its waiting time was not measured.
    pub fn of(route: &RouteWindow) -> Option<Split> {
        let waiting_ns = ratio(route.waiting_ns? as f64, route.requests as f64)?;
        Some(Split::new(route.wall_ns.mean()?, route.cpu_ns.mean()?, waiting_ns))
    }

    /// The shares of the time spent running, waiting and blocked, in that order.
    pub fn shares(&self) -> [f64; 3] {
        let parts = [self.running_ns, self.waiting_ns, self.blocked_ns];
        parts.map(|part| ratio(part, parts.iter().sum()).unwrap_or(0.0))
    }
}

/// The share of a route's blocked time that each cause has, if causes were told apart.
pub fn blocked_shares(route: &RouteWindow) -> Option<BTreeMap<Blocker, f64>> {
    let all_ns: f64 = route.blocked_ns.values().map(|&ns| ns as f64).sum();
    let share = |blocker| {
        Some((blocker, ratio(route.blocked_ns.get(&blocker).map_or(0.0, |&ns| ns as f64), all_ns)?))
    };
    Blocker::ALL.into_iter().map(share).collect()
}

/// What a route spends most of its time on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Bottleneck {
    /// The request is running. Without a PMU this includes cache misses.
    Computing,
    /// The request is running, and often stalled on memory.
    MissingCache,
    /// Other threads have the CPU that the request's worker needs.
    WaitingForCpu,
    /// The request's worker is busy with other requests.
    Queued,
    /// The request is waiting for the origin, the client, a timer or a lock.
    Blocked,
}

impl Bottleneck {
    /// `runnable_share` is the share of the workers' running and runnable time spent waiting for a CPU.
    pub fn of(split: Split, ratios: &Ratios, runnable_share: Option<f64>) -> Bottleneck {
        let is_memory_bound = ratios
            .get(&MEMORY_STALLS)
            .map(|share| share >= MEMORY_BOUND_STALL_SHARE)
            .or(ratios.get(&L3_MPKI).map(|mpki| mpki >= MEMORY_BOUND_MPKI));
        if split.blocked_ns >= split.running_ns.max(split.waiting_ns) {
            Bottleneck::Blocked
        } else if runnable_share >= Some(CPU_STARVED_SHARE)
            && MAX_RUNNING_OVER_WAITING * split.waiting_ns >= split.running_ns
        {
            Bottleneck::WaitingForCpu
        } else if split.waiting_ns > split.running_ns {
            Bottleneck::Queued
        } else if is_memory_bound == Some(true) {
            Bottleneck::MissingCache
        } else {
            Bottleneck::Computing
        }
    }
}

/// Each reported percentile by its name, or `None` where too few requests lie beyond it.
pub fn percentiles(times: &Histogram) -> BTreeMap<&'static str, Option<f64>> {
    let value = |percentile: &Percentile| {
        times.quantile(1.0 - percentile.beyond).filter(|_| percentile.is_known_from(times.count() as f64))
    };
    PERCENTILES.iter().map(|percentile| (percentile.name, value(percentile))).collect()
}

/// One of a route's slowest requests.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Slow {
    pub route: String,
    /// The request's start, since the recording began.
    pub start_ns: u64,
    pub pid: Pid,
    pub tid: Tid,
    pub status: Option<u16>,
    pub wall_ns: u64,
    /// The request's CPU time, probes included.
    pub cpu_ns: Option<u64>,
    pub split: Option<Split>,
    pub counters: BTreeMap<String, u64>,
}

/// Each route's slowest requests, slowest first.
pub fn slowest(recording: &Recording) -> Vec<Slow> {
    let mut all: Vec<&SlowRequest> = recording.windows.iter().flat_map(|window| &window.slowest).collect();
    all.sort_by_key(|request| Reverse(request.wall_ns));
    let mut counts = HashMap::new();
    all.retain(|request| {
        *counts.entry(request.route).and_modify(|count| *count += 1).or_insert(1) <= MAX_SLOW_PER_ROUTE
    });
    let counter = |(&event, &count): (&EventId, &u64)| {
        let event = &recording.meta.events[event];
        event.unavailable.is_none().then(|| (event.name.clone(), count))
    };
    let slow = |request: &SlowRequest| Slow {
        route: recording.routes[request.route].clone(),
        start_ns: request.start_ns,
        pid: request.pid,
        tid: request.tid,
        status: request.status,
        wall_ns: request.wall_ns,
        cpu_ns: request.cpu_ns,
        split: request
            .cpu_ns
            .zip(request.waiting_ns)
            .map(|(cpu, waiting)| Split::new(request.wall_ns as f64, cpu as f64, waiting as f64)),
        counters: request.counters.iter().filter_map(counter).collect(),
    };
    all.into_iter().map(slow).collect()
}

/// A route's requests that were still in flight at the end of their burst (a short period of probing). They
/// count in the route's rate, and not in its times.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Outlasted {
    pub route: String,
    pub requests: u64,
    /// The mean time that the requests had taken by the end of the burst.
    pub wall_ns: f64,
    pub cpu_ns: f64,
    /// The rate of all the route's requests. It is shown for a route that has no timed request.
    #[serde(skip)]
    pub request_rate: Option<f64>,
}

pub fn outlasted(totals: &Totals) -> Vec<Outlasted> {
    let of_route = |(name, route): (&String, &RouteTotals)| {
        let requests = route.outlasted.requests;
        Some(Outlasted {
            route: name.clone(),
            requests,
            wall_ns: ratio(route.outlasted.wall_ns as f64, requests as f64)?,
            cpu_ns: ratio(route.outlasted.cpu_ns as f64, requests as f64)?,
            request_rate: totals.per_second(route.requests_begun()),
        })
    };
    totals.routes.iter().filter_map(of_route).collect()
}

/// Measured requests, by when they ended and how long they took.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Heatmap {
    /// The start of each column, since the recording began.
    pub start_ns: Vec<u64>,
    /// The lower bound of each row's latency. A row ends at twice its lower bound.
    pub wall_ns: Vec<u64>,
    /// The counts by column and then by row. A column in which nothing was measured is null.
    pub requests: Vec<Option<Vec<u64>>>,
}

pub fn heatmap(recording: &Recording) -> Option<Heatmap> {
    // A request's row is the logarithm of its time to base 2.
    let count_by_row = |windows: &[Window]| {
        let mut rows = [0u64; 64];
        let routes = windows.iter().flat_map(|window| window.routes.values());
        for (ns, count) in routes.flat_map(|route| route.wall_ns.buckets()) {
            let row = &mut rows[(ns as u64).max(1).ilog2() as usize];
            *row = row.saturating_add(count);
        }
        windows.iter().any(|window| window.probed_ns > 0 || !window.routes.is_empty()).then_some(rows)
    };
    let windows_by_column =
        recording.windows.chunks(recording.windows.len().div_ceil(MAX_HEATMAP_COLUMNS).max(1));
    let columns: Vec<_> = windows_by_column.clone().map(count_by_row).collect();
    let used_rows = || (0..64).filter(|&row| columns.iter().flatten().any(|rows| rows[row] > 0));
    let rows = used_rows().next()?..=used_rows().next_back()?;
    Some(Heatmap {
        start_ns: windows_by_column.map(|windows| windows[0].start_ns).collect(),
        requests: columns.iter().map(|&column| Some(column?[rows.clone()].to_vec())).collect(),
        wall_ns: rows.map(|row| 1 << row).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cost::metrics::EventCounts;
    use crate::model::RouteId;
    use crate::model::StallFormula;

    #[test]
    fn a_percentile_needs_ten_requests_beyond_it() {
        let found = percentiles(&(0..10_000).map(|n| n % 50).collect());
        assert_eq!([found["p50"], found["p99.9"], found["p99.99"]], [Some(24.0), Some(49.0), None]);
    }

    #[test]
    fn each_cause_of_slowness_has_its_own_name() {
        let formula = StallFormula { multiply: vec!["stalls".into()], divide: Vec::new(), slots: None };
        let [stalled, uncounted] = [Some(&formula), None].map(|stall_formula| {
            Ratios::of(&EventCounts { count: &|event| (event == "stalls").then_some(0.6), stall_formula })
        });
        let name = |cpu, waiting, ratios: &Ratios, runnable| {
            Bottleneck::of(Split::new(100.0, cpu, waiting), ratios, Some(runnable))
        };
        assert_eq!(name(5.0, 30.0, &stalled, 0.5), Bottleneck::Blocked);
        assert_eq!(name(50.0, 45.0, &stalled, 0.5), Bottleneck::WaitingForCpu);
        assert_eq!(name(20.0, 70.0, &stalled, 0.0), Bottleneck::Queued);
        assert_eq!(name(120.0, 0.0, &stalled, 0.0), Bottleneck::MissingCache);
        assert_eq!(name(90.0, 0.0, &uncounted, 0.0), Bottleneck::Computing);
    }

    #[test]
    fn a_heatmap_tells_no_requests_from_not_measured() {
        let route =
            RouteWindow { wall_ns: [1100, 1200, 5000].into_iter().collect(), ..RouteWindow::default() };
        let probed = Window { probed_ns: 1, ..Window::default() };
        let windows = vec![
            Window { routes: [(RouteId(0), route)].into(), ..probed.clone() },
            Window::default(),
            probed,
        ];
        let found = heatmap(&Recording { windows, ..Recording::default() }).unwrap();
        assert_eq!(
            (found.wall_ns, found.requests),
            (vec![1024, 2048, 4096], vec![Some(vec![2, 0, 1]), None, Some(vec![0; 3])])
        );
    }
}
