//! Gathers what a set of recordings holds for the model: lines, request costs, and the rounds of any disturbance.

use super::miss_curve::code_bytes;
use super::missing_code::MissingCode;
use super::sample::LineSample;
use super::touch::{self, Touch};
use crate::analysis::cache::curve::Fits;
use crate::analysis::cache::recovery::{self, Column, Recovery, Tally};
use crate::analysis::cache::rounds::Rounds;
use crate::analysis::cache::{allocation, watchings};
use crate::analysis::costs::{self, RouteCost};
use crate::analysis::statistics::{median, ratio, resample};
use crate::cost::metrics::MEMORY_STALLS;
use crate::model::{Estimate, Method, MissTimes, Recording, Totals, WatchedLine, Watching};
use std::collections::BTreeMap;

/// A route under this run's traffic, with nothing taken away.
pub struct Route {
    pub name: String,
    /// The route's share of all requests.
    pub share: f64,
    /// The CPU time of a request, without the probes' share.
    pub cpu_ns: f64,
}

/// The rounds of a disturbance, once there are enough of them.
pub enum Timing<'r> {
    Evictions(Vec<Recovery<'r>>),
    Resctrl(Fits<'r>),
}

pub struct Evidence<'r> {
    pub lines: Vec<&'r WatchedLine>,
    pub sample: LineSample,
    pub touches: Vec<Touch<'r>>,
    pub missing_code: Option<MissingCode>,
    pub miss_times: MissTimes,
    pub user_code_bytes: f64,
    pub kernel_code_bytes: f64,
    pub unlisted_bytes: f64,
    pub routes: Vec<Route>,
    pub timing: Option<Timing<'r>>,
    /// The share of the requests' cycles that stalled on memory, where a PMU counted that.
    pub stalled_share: Option<f64>,
}

impl<'r> Timing<'r> {
    /// Fills in `rounds` whether or not they are enough. Allocations are preferred, since they time a steady state.
    pub fn of(recordings: &[&'r Recording], rounds: &mut Rounds) -> Option<Timing<'r>> {
        let fits = allocation::measure(recordings, rounds).map(|measured| measured.fits);
        if let Some(fits) = fits.filter(|_| rounds.doubt(Method::Resctrl).is_none()) {
            return Some(Timing::Resctrl(fits));
        } else if recordings.iter().all(|recording| recording.rounds.is_empty()) {
            return None;
        }
        *rounds = Rounds::default();
        let timed = recovery::sort_rounds(recordings, rounds).timed;
        rounds.doubt(Method::Evict).is_none().then_some(Timing::Evictions(timed))
    }

    /// For all routes together under None, and for each that was seen soon enough after the cache was taken.
    pub fn cold_ratios(&self) -> BTreeMap<Option<&'r str>, Estimate> {
        match self {
            Timing::Resctrl(fits) => {
                let routes = fits.best.routes.keys().map(|&route| Some(route)).chain([None]);
                routes.filter_map(|route| Some((route, fits.cold_ratio(route)?))).collect()
            }
            Timing::Evictions(timed) => {
                let best = recovery::columns(&timed.iter().collect::<Vec<_>>());
                let resampled = resample(timed, |rounds| Some(recovery::columns(rounds)));
                let routes = best.iter().flat_map(|column| column.routes.keys()).map(|&route| Some(route));
                let estimate = |route| {
                    let of = |columns: &Vec<Column>| recovery::cold_ratio(columns, route);
                    let values = resampled.iter().filter_map(of);
                    Some((route, crate::analysis::statistics::interval(of(&best)?, values)))
                };
                routes.chain([None]).filter_map(estimate).collect()
            }
        }
    }

    /// The recording's own route costs include the requests that were disturbed, and these do not.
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
                    cpu_ns: tally.each_ns(),
                };
                warm.into_iter().map(route).collect()
            }
        }
    }
}

fn routes_of(costs: &[RouteCost]) -> Vec<Route> {
    let all: f64 = costs.iter().map(|cost| cost.request_rate).sum();
    let route = |cost: &RouteCost| {
        Some(Route {
            name: cost.route.clone(),
            share: ratio(cost.request_rate, all)?,
            cpu_ns: cost.net_cpu_ns(),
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
        let typical = |field: fn(&Watching) -> f64| median(watchings(recordings).map(field));
        let costs = costs::by_route(recordings, &Totals::of_all(recordings));
        let mut routes = timing.as_ref().map_or_else(|| routes_of(&costs), Timing::routes);
        routes.retain(|route| route.share > 0.0 && route.cpu_ns > 0.0);
        routes.sort_by(|a, b| (b.share * b.cpu_ns).total_cmp(&(a.share * a.cpu_ns)));
        let dependent_ns = typical(|watching| watching.miss_times.dependent_ns.into())?.max(1.0) as f32;
        let streamed_ns = typical(|watching| watching.miss_times.streamed_ns.into())? as f32;
        let sample = LineSample::of(&lines)?;
        let touches = touch::touches(recordings, &sample);
        Some(Evidence {
            missing_code: MissingCode::of(recordings, &touches),
            sample,
            touches,
            miss_times: MissTimes { dependent_ns, streamed_ns: streamed_ns.clamp(0.1, dependent_ns) },
            user_code_bytes: typical(|watching| code_bytes(watching.user_code))?,
            kernel_code_bytes: typical(|watching| code_bytes(watching.kernel_code))?,
            unlisted_bytes: typical(|watching| watching.unlisted_bytes as f64)?,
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
