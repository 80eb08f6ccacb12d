//! Defines the shares of the requests that failed: by the class of their HTTP status, or for want of any
//! answer.

use super::Distribution;
use crate::model::units::ratio;
use crate::model::{RouteTotals, Totals, Unfinished};
use schemars::JsonSchema;
use serde::Serialize;

/// Requests that were still in flight when the probes were detached count as unanswered if they had waited,
/// on average, this many times their route's median. Requests that were merely in progress have waited for
/// about the median or less.
const OVERDUE_FACTOR: f64 = 10.0;
/// The median that is assumed for a route on which no request ended, so that a wait of a second is overdue.
/// The probes may be attached too briefly to see a request end on a route that is slow and healthy.
const ASSUMED_MEDIAN_NS: f64 = 100e6;

/// The shares of the requests that failed in each way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Failures {
    /// The share that got a 4xx status. It is null where statuses were not read.
    pub errors_4xx: Option<f64>,
    /// The share that got a 5xx status. It is null where statuses were not read.
    pub errors_5xx: Option<f64>,
    /// The share that was long overdue when probing paused or, where statuses were read, that was closed with
    /// no response.
    pub unanswered: f64,
}

impl Failures {
    /// The names of the shares as metrics.
    pub const NAMES: [&str; 3] = ["errors_4xx", "errors_5xx", "unanswered"];

    /// The name and value of each share that is known.
    pub fn metrics(self) -> impl Iterator<Item = (String, f64)> {
        let shares = [self.errors_4xx, self.errors_5xx, Some(self.unanswered)];
        Failures::NAMES.into_iter().zip(shares).filter_map(|(name, share)| Some((name.into(), share?)))
    }
}

impl RouteTotals {
    /// The requests in flight, if they have waited so much longer than this median that they count as unanswered.
    fn overdue_requests(&self, median_ns: f64) -> u64 {
        let Unfinished { requests, wall_ns, .. } = self.outlasted;
        if wall_ns as f64 >= OVERDUE_FACTOR * median_ns * requests as f64 { requests } else { 0 }
    }

    /// The requests that hung on a route of which none ended, judged by the route's latency in `healthy`.
    pub fn hung_requests(&self, healthy: &RouteTotals) -> u64 {
        let usual = Distribution::of(&healthy.times.wall_ns).filter(|_| self.times.requests == 0);
        usual.map_or(0, |usual| self.overdue_requests(usual.p50))
    }

    /// Returns `None` for a route whose requests were only counted, and not followed.
    pub fn failures(&self) -> Option<Failures> {
        let (ended, in_flight) = (self.times.requests as f64, self.outlasted.requests as f64);
        let median_ns = Distribution::of(&self.times.wall_ns).map_or(ASSUMED_MEDIAN_NS, |wall| wall.p50);
        let overdue_share = ratio(self.overdue_requests(median_ns) as f64, ended + in_flight)?;
        let statuses = self.times.statuses;
        // Requests that never ended have no status, but they have no error status either. A few statuses, as of
        // the plain requests among encrypted ones, say nothing of the rest.
        let share = |count: u64| match ended {
            0.0 => Some(0.0),
            _ if (statuses.read as f64) < ended / 2.0 => None,
            _ => Some(count as f64 / statuses.read as f64 * (1.0 - overdue_share)),
        };
        let known_unanswered = || ratio(statuses.no_response as f64, ended + in_flight);
        Some(Failures {
            errors_4xx: share(statuses.client_errors),
            errors_5xx: share(statuses.server_errors),
            unanswered: overdue_share + share(statuses.no_response).or_else(known_unanswered).unwrap_or(0.0),
        })
    }

    /// The number of requests that began in the probed time, less those that are known to have got a 5xx
    /// status or no answer.
    pub fn requests_answered(&self) -> f64 {
        let failed = self.failures().map_or(0.0, |found| found.errors_5xx.unwrap_or(0.0) + found.unanswered);
        self.requests_begun() * (1.0 - failed).max(0.0)
    }
}

impl Totals {
    pub fn requests_answered(&self) -> f64 {
        self.routes.values().map(RouteTotals::requests_answered).sum()
    }

    /// The failures of all routes together, each weighted by its number of requests.
    pub fn failures(&self) -> Option<Failures> {
        let routes =
            self.routes.values().filter_map(|route| Some((route.requests_begun(), route.failures()?)));
        let requests: f64 = routes.clone().map(|(requests, _)| requests).sum();
        let mean = |share: fn(Failures) -> Option<f64>| {
            ratio(
                routes
                    .clone()
                    .map(|(requests, found)| Some(requests * share(found)?))
                    .sum::<Option<f64>>()?,
                requests,
            )
        };
        Some(Failures {
            errors_4xx: mean(|found| found.errors_4xx),
            errors_5xx: mean(|found| found.errors_5xx),
            unanswered: mean(|found| Some(found.unanswered))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{RouteWindow, Statuses};

    /// A route on which 90 requests took 1,000 ns each, and ten more had waited for `waited_ns` each.
    fn route(statuses: Statuses, waited_ns: u64) -> RouteTotals {
        RouteTotals {
            times: RouteWindow {
                requests: 90,
                wall_ns: [1000; 90].into_iter().collect(),
                statuses,
                ..RouteWindow::default()
            },
            outlasted: Unfinished { requests: 10, wall_ns: 10 * waited_ns, cpu_ns: 0 },
            ..RouteTotals::default()
        }
    }

    #[test]
    fn server_errors_and_hung_requests_are_not_answers() {
        let route =
            route(Statuses { read: 90, client_errors: 5, server_errors: 20, no_response: 2 }, 1_000_000);
        let in_percent = route.failures().unwrap().metrics().map(|(_, share)| (100.0 * share).round());
        assert_eq!(
            (Vec::from_iter(in_percent), route.requests_answered().round()),
            (vec![5.0, 20.0, 12.0], 68.0)
        );
    }

    #[test]
    fn requests_in_progress_have_not_failed_and_unread_statuses_are_absent() {
        let expected = Failures { errors_4xx: None, errors_5xx: None, unanswered: 0.0 };
        assert_eq!(route(Statuses::default(), 900).failures(), Some(expected));
    }
}
