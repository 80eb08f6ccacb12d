//! Gathers the model's inputs from a set of recordings: the cache lines that had watchpoints, the cost of
//! each route, and the timings of any *disturbance*, which is a series of evictions or of resctrl
//! allocations.

use super::miss_curve::code_bytes;
use super::missing_code::MissingCode;
use super::parts::Parts;
use super::sample::LineSample;
use super::touch::{self, Touch};
use crate::analysis::cache::curve::Fits;
use crate::analysis::cache::recovery::{self, PositionMedians, Recovery, Tally};
use crate::analysis::cache::rounds::Rounds;
use crate::analysis::cache::{allocation, watchings};
use crate::analysis::costs::{self, RouteCost};
use crate::analysis::statistics::{median, ratio, resample};
use crate::cost::metrics::MEMORY_STALLS;
use crate::model::{Estimate, Method, MissTimes, Recording, Totals, WatchMeasurements, WatchedLine};
use std::collections::BTreeMap;

/// A route under this run's traffic, with no cache taken away.
pub struct Route {
    pub name: String,
    /// The route's share of all requests.
    pub share: f64,
    /// The CPU time of a request, less the cost of the probes.
    pub cpu_ns: f64,
}

/// The timings of a disturbance that had enough usable evictions or resctrl cycles.
pub enum Timing<'r> {
    Evictions(Vec<Recovery<'r>>),
    Resctrl(Fits<'r>),
}

pub struct Evidence<'r> {
    pub lines: Vec<&'r WatchedLine>,
    /// The same lines as a stratified sample, which estimates the bytes touched in a given time.
    pub sample: LineSample,
    /// The first touches for which a stack was recorded.
    pub touches: Vec<Touch<'r>>,
    /// The touched lines, by their kind of data and by their sharing.
    pub parts: Parts<'r>,
    /// The mean number of CPUs that the target kept busy.
    pub busy_cpus: f64,
    /// The functions that miss on this host, whose CPU time caps the cost of a miss.
    pub missing_code: Option<MissingCode>,
    pub miss_times: MissTimes,
    pub user_code_bytes: f64,
    pub kernel_code_bytes: f64,
    /// The resident memory in mappings too large and sparse to sample.
    pub unlisted_bytes: f64,
    /// The routes, with those that use the most CPU first.
    pub routes: Vec<Route>,
    pub timing: Option<Timing<'r>>,
    /// The share of the requests' cycles that stalled on memory, where a PMU counted that.
    pub stalled_share: Option<f64>,
}

impl<'r> Timing<'r> {
    /// Counts the outcomes in `rounds`, and returns `None` if too few were usable. resctrl is preferred to
    /// evictions, since it times a steady state.
    pub fn of(recordings: &[&'r Recording], rounds: &mut Rounds) -> Option<Timing<'r>> {
        let fits = allocation::measure(recordings, rounds).map(|measured| measured.fits);
        if let Some(fits) = fits.filter(|_| rounds.doubt(Method::Resctrl).is_none()) {
            return Some(Timing::Resctrl(fits));
        } else if recordings.iter().all(|recording| recording.rounds.is_empty()) {
            return None;
        }
        *rounds = Rounds::default();
        let timed = recovery::classify_rounds(recordings, rounds).timed;
        rounds.doubt(Method::Evict).is_none().then_some(Timing::Evictions(timed))
    }

    /// The cost with cache taken away over the usual cost, for each route that was timed then. The key `None`
    /// stands for all routes together.
    pub fn cold_ratios(&self) -> BTreeMap<Option<&'r str>, Estimate> {
        match self {
            Timing::Resctrl(fits) => {
                let routes = fits.best.routes.keys().map(|&route| Some(route)).chain([None]);
                routes.filter_map(|route| Some((route, fits.cold_ratio(route)?))).collect()
            }
            Timing::Evictions(timed) => {
                let best = recovery::medians_by_position(&timed.iter().collect::<Vec<_>>());
                let resampled = resample(timed, |rounds| Some(recovery::medians_by_position(rounds)));
                let routes = best.iter().flat_map(|medians| medians.routes.keys()).map(|&route| Some(route));
                let estimate = |route| {
                    let of = |positions: &Vec<PositionMedians>| recovery::cold_ratio(positions, route);
                    let values = resampled.iter().filter_map(of);
                    Some((route, crate::analysis::statistics::interval(of(&best)?, values)))
                };
                routes.chain([None]).filter_map(estimate).collect()
            }
        }
    }

    /// Each route's cost from undisturbed requests only. The recording's own totals include disturbed ones.
    fn routes(&self) -> Vec<Route> {
        match self {
            Timing::Resctrl(fits) => {
                let routes = fits.best.routes.iter();
                routes
                    .map(|(&name, found)| Route {
                        name: name.into(),
                        share: found.share,
                        cpu_ns: found.warm_ns,
                    })
                    .collect()
            }
            Timing::Evictions(timed) => {
                let mut warm = BTreeMap::<&str, Tally>::new();
                for (name, tally) in timed.iter().flat_map(|round| &round.warm) {
                    let sum = warm.entry(name).or_default();
                    sum.requests += tally.requests;
                    sum.cost_ns += tally.cost_ns;
                }
                let all: f64 = warm.values().map(|tally| tally.requests).sum();
                let route = |(name, tally): (&str, Tally)| Route {
                    name: name.into(),
                    share: tally.requests / all,
                    cpu_ns: tally.mean_ns(),
                };
                warm.into_iter().map(route).collect()
            }
        }
    }
}

/// `slowdown` is the share of the requests' time that watchpoints added.
fn routes_of(costs: &[RouteCost], slowdown: f64) -> Vec<Route> {
    let all: f64 = costs.iter().map(|cost| cost.request_rate).sum();
    let route = |cost: &RouteCost| {
        Some(Route {
            name: cost.route.clone(),
            share: ratio(cost.request_rate, all)?,
            cpu_ns: (1.0 - slowdown) * cost.net_cpu_ns(),
        })
    };
    costs.iter().filter_map(route).collect()
}

fn stalled_share(costs: &[RouteCost]) -> Option<f64> {
    let counted = || costs.iter().filter_map(|cost| Some((cost.ratios.get(&MEMORY_STALLS)?, cost)));
    let time = |cost: &RouteCost| cost.request_rate * cost.net_cpu_ns();
    ratio(
        counted().map(|(share, cost)| share * time(cost)).sum(),
        counted().map(|(_, cost)| time(cost)).sum(),
    )
}

impl<'r> Evidence<'r> {
    /// Returns `None` if too few lines were watched for any footprint.
    pub fn of(recordings: &[&'r Recording], timing: Option<Timing<'r>>) -> Option<Evidence<'r>> {
        let lines: Vec<&WatchedLine> = recordings.iter().flat_map(|recording| &recording.watched).collect();
        let median_of = |field: fn(&WatchMeasurements) -> f64| median(watchings(recordings).map(field));
        let totals = Totals::of_all(recordings);
        let costs = costs::by_route(recordings, &totals);
        let slowdown = median_of(|watching| watching.slowdown.clamp(0.0, 1.0).into())?;
        let mut routes = timing.as_ref().map_or_else(|| routes_of(&costs, slowdown), Timing::routes);
        routes.retain(|route| route.share > 0.0 && route.cpu_ns > 0.0);
        routes.sort_by(|a, b| (b.share * b.cpu_ns).total_cmp(&(a.share * a.cpu_ns)));
        let dependent_ns = median_of(|watching| watching.miss_times.dependent_ns.into())?.max(1.0) as f32;
        let streamed_ns = median_of(|watching| watching.miss_times.streamed_ns.into())? as f32;
        let sample = LineSample::of(&lines)?;
        let touches = touch::touches(recordings, &sample);
        Some(Evidence {
            missing_code: MissingCode::of(recordings, &touches),
            parts: Parts::of(&lines, &sample, &touches),
            busy_cpus: totals
                .quantities
                .target_alone_ns()
                .and_then(|ns| ratio(ns, totals.duration_ns()))
                .unwrap_or(0.0),
            sample,
            touches,
            miss_times: MissTimes { dependent_ns, streamed_ns: streamed_ns.clamp(0.1, dependent_ns) },
            user_code_bytes: median_of(|watching| code_bytes(watching.user_code))?,
            kernel_code_bytes: median_of(|watching| code_bytes(watching.kernel_code))?,
            unlisted_bytes: median_of(|watching| watching.unlisted_bytes as f64)?,
            stalled_share: stalled_share(&costs),
            lines,
            routes,
            timing,
        })
    }

    /// The mean CPU time of a request, if any was measured.
    pub fn request_ns(&self) -> Option<f64> {
        Some(self.routes.iter().map(|route| route.share * route.cpu_ns).sum()).filter(|&ns| ns > 0.0)
    }

    pub fn touched_lines(&self) -> usize {
        self.lines.iter().filter(|line| !line.touches_ns.is_empty()).count()
    }
}
