//! Some windows of a recording, added up, and their figures at a given mix of routes.

use crate::analysis::latency::{FEWEST_BEYOND, PERCENTILES};
use crate::analysis::statistics::ratio;
use crate::model::{Histogram, Recording, RouteWindow, Window};
use std::collections::BTreeMap;

pub const CPU: &str = "cpu_ns";
pub const THROUGHPUT: &str = "throughput";
pub const UTILISATION: &str = "utilisation";
pub const WATTS: &str = "watts";
/// Throughput over each of these has a name of its own.
pub const EFFICIENCIES: [(&str, &str); 2] = [("requests_per_cpu", UTILISATION), ("requests_per_watt", WATTS)];
pub const LATENCY: &str = "latency_";
/// A slice may borrow its side's figures for rare routes, up to this share of the mix.
const MOST_BORROWED: f64 = 0.2;

/// Each route's share of the requests.
pub type Mix<'r> = BTreeMap<&'r str, f64>;

#[derive(Clone, Default)]
pub struct Route<'r> {
    /// Timed or not.
    pub requests: f64,
    /// By metric: the sum without the probes' share, and the requests in it.
    sums: BTreeMap<&'r str, (f64, f64)>,
    wall_ns: Histogram,
}

impl Route<'_> {
    pub fn mean(&self, metric: &str) -> Option<f64> {
        self.sums.get(metric).and_then(|&(sum, count)| ratio(sum.max(0.0), count))
    }
}

#[derive(Clone, Default)]
pub struct Slice<'r> {
    pub routes: BTreeMap<&'r str, Route<'r>>,
    pub measured_ns: f64,
    /// The host's own figures, each as its sum over time and that time.
    host: BTreeMap<&'static str, (f64, f64)>,
}

fn add(to: &mut (f64, f64), more: (f64, f64)) {
    *to = (to.0 + more.0, to.1 + more.1);
}

impl<'r> Slice<'r> {
    pub fn of(recording: &'r Recording, windows: impl Iterator<Item = &'r Window> + Clone) -> Slice<'r> {
        let mut slice = Slice { measured_ns: Window::measured_ns(windows.clone()), ..Slice::default() };
        let mut merged = BTreeMap::<u32, RouteWindow>::new();
        for window in windows {
            window.routes.iter().for_each(|(&route, costs)| merged.entry(route).or_default().merge(costs));
            for (&route, late) in &window.unfinished {
                slice.routes.entry(&recording.routes[route as usize]).or_default().requests +=
                    late.requests as f64;
            }
            let (ns, conditions) = (window.duration_ns as f64, window.conditions);
            for (name, value) in
                [(UTILISATION, window.utilisation), (WATTS, conditions.watts), ("mhz", conditions.mhz)]
            {
                value
                    .into_iter()
                    .filter(|value| value.is_finite())
                    .for_each(|value| add(slice.host.entry(name).or_default(), (value * ns, ns)));
            }
        }
        for (route, costs) in merged {
            let (own, hits) = (
                slice.routes.entry(&recording.routes[route as usize]).or_default(),
                recording.meta.hits_each(&costs),
            );
            own.requests += costs.counted();
            own.wall_ns.merge(&costs.wall_ns);
            own.sums.insert(
                CPU,
                (costs.cpu_ns.sum() as f64 - costs.probe_ns as f64, costs.cpu_ns.count() as f64),
            );
            for (event, counts) in
                costs.counters.iter().map(|(&event, counts)| (&recording.meta.events[event as usize], counts))
            {
                let (count, caused) = (counts.count() as f64, event.per_probe_hit.unwrap_or(0.0) * hits);
                own.sums.extend(
                    event
                        .unavailable
                        .is_none()
                        .then_some((event.name.as_str(), (counts.sum() as f64 - caused * count, count))),
                );
            }
        }
        slice
    }

    pub fn pool<'s>(slices: impl Iterator<Item = &'s Slice<'r>>) -> Slice<'r>
    where
        'r: 's,
    {
        let mut all = Slice::default();
        for slice in slices {
            all.measured_ns += slice.measured_ns;
            slice.host.iter().for_each(|(name, &more)| add(all.host.entry(name).or_default(), more));
            for (name, more) in &slice.routes {
                let route = all.routes.entry(name).or_default();
                route.requests += more.requests;
                route.wall_ns.merge(&more.wall_ns);
                more.sums.iter().for_each(|(name, &more)| add(route.sums.entry(name).or_default(), more));
            }
        }
        all
    }

    pub fn requests(&self) -> f64 {
        self.routes.values().map(|route| route.requests).sum()
    }

    pub fn rate(&self) -> Option<f64> {
        ratio(1e9 * self.requests(), self.measured_ns)
    }

    pub fn host(&self, name: &str) -> Option<f64> {
        self.host.get(name).and_then(|&(sum, ns)| ratio(sum, ns))
    }

    pub fn timed(&self, route: &str) -> Option<&Route<'r>> {
        self.routes.get(route).filter(|found| found.mean(CPU).is_some())
    }

    /// Of the routes that `keep` accepts and that were timed here.
    pub fn mix(&self, keep: impl Fn(&str) -> bool) -> Mix<'r> {
        let kept = || self.routes.iter().filter(|(name, _)| keep(name) && self.timed(name).is_some());
        let all: f64 = kept().map(|(_, route)| route.requests).sum();
        kept().filter_map(|(&name, route)| Some((name, ratio(route.requests, all)?))).collect()
    }

    /// Each route of the mix with its share. One that is absent here comes from `side`.
    fn mixed<'s>(&'s self, mix: &Mix, side: &'s Slice<'r>) -> Option<Vec<(f64, &'s Route<'r>)>> {
        let borrowed: f64 =
            mix.iter().filter(|(name, _)| self.timed(name).is_none()).map(|(_, share)| share).sum();
        let routes = mix.iter().map(|(name, &share)| Some((share, self.timed(name).or(side.timed(name))?)));
        routes.collect::<Option<_>>().filter(|_| !mix.is_empty() && borrowed <= MOST_BORROWED)
    }

    /// CPU time and each counter, for a request.
    pub fn costs(&self, mix: &Mix, side: &Slice<'r>) -> Vec<(String, f64)> {
        let routes = self.mixed(mix, side).unwrap_or_default();
        let cost = |name: &&str| {
            Some((
                name.to_string(),
                routes.iter().map(|(share, route)| Some(share * route.mean(name)?)).sum::<Option<f64>>()?,
            ))
        };
        routes.iter().take(1).flat_map(|(_, route)| route.sums.keys()).filter_map(cost).collect()
    }

    pub fn latencies(&self, mix: &Mix, side: &Slice<'r>) -> Vec<(String, f64)> {
        let routes = self.mixed(mix, side).unwrap_or_default();
        let timed: f64 = mix.keys().filter_map(|name| Some(self.timed(name)?.wall_ns.count() as f64)).sum();
        let mut buckets = BTreeMap::<u64, f64>::new();
        for (share, route) in &routes {
            let each = share / route.wall_ns.count() as f64;
            route
                .wall_ns
                .buckets()
                .for_each(|(ns, count)| *buckets.entry(ns as u64).or_default() += each * count as f64);
        }
        let percentile = |&(name, beyond): &(&str, f64)| {
            let mut above = 0.0;
            let (&ns, share) = buckets.iter().rev().find(|(_, share)| {
                above += **share;
                above >= beyond
            })?;
            // Interpolated, or every run could give the same bucket and seem not to vary.
            let within = (above - beyond) / share - 0.5;
            (timed * beyond >= FEWEST_BEYOND)
                .then(|| (format!("{LATENCY}{name}"), ns as f64 + within * Histogram::width_at(ns)))
        };
        PERCENTILES.iter().filter_map(percentile).collect()
    }

    /// Requests count by the CPU time that they take, so that a cheaper mix does not read as more throughput.
    pub fn rates(&self, mix: &Mix, side: &Slice<'r>) -> Vec<(String, f64)> {
        let cpu = |mix: &Mix| {
            self.mixed(mix, side)?
                .iter()
                .map(|(share, route)| Some(share * route.mean(CPU)?))
                .sum::<Option<f64>>()
        };
        let heavier = cpu(&self.mix(|_| true)).zip(cpu(mix)).and_then(|(own, common)| ratio(own, common));
        let throughput = self.rate().zip(heavier).map(|(rate, heavier)| rate * heavier);
        let per = |(name, below)| {
            (
                name,
                throughput.zip(self.host(below)).and_then(|(rate, used)| {
                    ratio(rate, used * if below == UTILISATION { 100.0 } else { 1.0 })
                }),
            )
        };
        let own = self.host.keys().map(|&name| (name, self.host(name)));
        let all = [(THROUGHPUT, throughput)].into_iter().chain(EFFICIENCIES.map(per)).chain(own);
        all.filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}
