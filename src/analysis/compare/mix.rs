//! Computes a run's figures at a given mix (each route's share of the requests), so that a change in traffic
//! does not read as a change in cost. A side is all the runs of the baseline, or of the candidate.

use crate::cost::MeanRequest;
use crate::cost::metrics::{EFFICIENCIES, LATENCY_PREFIX, PERCENTILES, Percentile, THROUGHPUT};
use crate::model::units::ratio;
use crate::model::{Gauge, Histogram, RouteTotals, Totals, Unfinished};
use std::collections::BTreeMap;

/// A run that lacks some rare routes may borrow its side's pooled figures for them, up to this share of the
/// mix. Borrowed figures are the same in every run, so more would understate how runs vary.
const MAX_BORROWED_SHARE: f64 = 0.2;

/// Each route's share of the requests.
pub type Mix = BTreeMap<String, f64>;

/// Each metric's name with its value.
pub type Figures = Vec<(String, f64)>;

/// The route's totals, if some of its requests were timed.
fn timed<'t>(totals: &'t Totals, route: &str) -> Option<&'t RouteTotals> {
    totals.routes.get(route).filter(|found| found.net_cpu_ns().is_some())
}

fn times(route: &RouteTotals, with_queue: bool) -> &Histogram {
    route.times.client_latency().filter(|_| with_queue).unwrap_or(&route.times.wall_ns)
}

/// The mix of `totals`, over the routes that were timed both there and in `other`.
pub fn common_mix(totals: &Totals, other: &Totals) -> Mix {
    let common =
        || totals.routes.iter().filter(|(name, _)| timed(totals, name).and(timed(other, name)).is_some());
    let all: f64 = common().map(|(_, route)| route.requests_begun()).sum();
    common().filter_map(|(name, route)| Some((name.clone(), ratio(route.requests_begun(), all)?))).collect()
}

/// The mix that `totals` really served, over its timed routes.
pub fn own_mix(totals: &Totals) -> Mix {
    common_mix(totals, totals)
}

/// A run, or a part of one, with its routes weighed by a mix that need not be its own.
pub struct Reweighted<'t> {
    pub totals: &'t Totals,
    /// The pooled totals of the run's side, from which the run borrows the routes that it lacks.
    pub side: &'t Totals,
    pub mix: &'t Mix,
}

impl Reweighted<'_> {
    /// Each route of the mix with its share. It is empty if too much would be borrowed.
    fn routes(&self) -> Vec<(f64, &RouteTotals)> {
        let lacking = self.mix.iter().filter(|(name, _)| timed(self.totals, name).is_none());
        let borrowed: f64 = lacking.map(|(_, share)| share).sum();
        let route = |(name, &share): (&String, &f64)| {
            Some((share, timed(self.totals, name).or(timed(self.side, name))?))
        };
        let routes: Option<Vec<_>> = self.mix.iter().map(route).collect();
        routes.filter(|_| borrowed <= MAX_BORROWED_SHARE).unwrap_or_default()
    }

    pub fn mean_request(&self) -> Option<MeanRequest> {
        self.totals.mean_request(&self.routes())
    }

    /// The percentiles of latency. A request that was still in flight when probing paused ("outlasted")
    /// counts with the mean time that such requests had taken by then, which is a lower bound. `with_queue`
    /// adds the time in the socket's queue.
    pub fn latencies(&self, with_queue: bool) -> Figures {
        let observed =
            |route: &RouteTotals| times(route, with_queue).count() as f64 + route.outlasted.requests as f64;
        let requests: f64 = self.mix.keys().filter_map(|name| timed(self.totals, name)).map(observed).sum();
        let mut shares_by_ns = BTreeMap::<u64, f64>::new();
        for (share, route) in self.routes() {
            let Unfinished { requests: outlasted, wall_ns, .. } = route.outlasted;
            let outlasted_bucket = ratio(wall_ns as f64, outlasted as f64).map(|ns| (ns, outlasted));
            let share_of_each = share / observed(route);
            for (ns, count) in times(route, with_queue).buckets().chain(outlasted_bucket) {
                *shares_by_ns.entry(ns as u64).or_default() += share_of_each * count as f64;
            }
        }
        let value = |percentile: &Percentile| {
            let mut above = 0.0;
            let (&ns, share) = shares_by_ns.iter().rev().find(|(_, share)| {
                above += **share;
                above >= percentile.beyond
            })?;
            // Without interpolation, every run could give the same bucket and seem not to vary.
            let within_bucket = (above - percentile.beyond) / share - 0.5;
            Some((
                format!("{LATENCY_PREFIX}{}", percentile.name),
                ns as f64 + within_bucket * Histogram::width_at(ns),
            ))
        };
        PERCENTILES.iter().filter(|percentile| percentile.is_known_from(requests)).filter_map(value).collect()
    }

    /// The rate of answered requests at this mix that would take the CPU time that the run's requests took. A
    /// cheaper mix therefore does not read as more throughput.
    fn throughput(&self) -> Option<f64> {
        let as_served =
            Reweighted { totals: self.totals, side: self.side, mix: &own_mix(self.totals) }.mean_request()?;
        Some(
            self.totals.per_second(self.totals.requests_answered())?
                * ratio(as_served.cpu_ns, self.mean_request()?.cpu_ns)?,
        )
    }

    /// The figures of the host as a whole: its throughput, its gauges (utilisation, power and clock), and its
    /// throughput over utilisation and over power.
    pub fn host_figures(&self) -> Figures {
        let throughput = self.throughput();
        let mut figures = vec![(THROUGHPUT, throughput)];
        figures.extend(Gauge::ALL.map(|gauge| (gauge.name(), self.totals.gauge(gauge))));
        for efficiency in EFFICIENCIES {
            let used = self.totals.gauge(efficiency.gauge).map(|used| used * efficiency.scale);
            figures.push((efficiency.name, throughput.zip(used).and_then(|(rate, used)| ratio(rate, used))));
        }
        figures.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}
