//! Reads the cost and the misses of all requests, or of one route's, off the model, for any cache.
//!
//! Every figure is computed in each Monte Carlo *draw* of the model. A `Fill` is the state of a full cache in
//! one draw, as one worker sees it. A *composed* cache is one that all the workers of an L3 domain fill
//! together.

use super::blame::RouteShares;
use super::domain::Fill;
use super::evidence::Evidence;
use super::miss_curve::{MAX_CACHE_BYTES, MIN_CACHE_BYTES};
use super::model::{Draw, Model};
use crate::analysis::cache::Point;
use crate::analysis::cache::projection::{Projected, Projector};
use crate::model::Estimate;
use crate::profiles::{Generation, Sharing};
use std::cmp::Ordering;
use std::collections::BTreeMap;

/// The reported curve's points for each doubling of cache size. The footprint has the same resolution in
/// time.
const CURVE_POINTS_IN_A_DOUBLING: f64 = 4.0;

/// Each generation's cache as its workers fill it together, by the generation's name and then by draw.
pub struct Composed<'p>(BTreeMap<&'p str, Vec<Fill>>);

impl<'p> Composed<'p> {
    pub fn of(model: &Model, generations: &'p [Generation]) -> Composed<'p> {
        let fills = |generation: &'p Generation| {
            let domain = generation.domain()?;
            Some((
                &*generation.name,
                model.all().map(|draw| draw.workers_with(&draw.whole).fill(&domain)).collect(),
            ))
        };
        Composed(generations.iter().filter_map(fills).collect())
    }
}

#[derive(Clone, Copy)]
enum Cache<'c> {
    /// A thread has this many bytes to itself.
    Alone(f64),
    /// The workers fill the cache together. There is one `Fill` for each draw.
    Composed(&'c [Fill]),
}

/// The figures for all requests, or for one route's.
#[derive(Clone, Copy)]
pub struct Scope<'m> {
    pub model: &'m Model,
    pub evidence: &'m Evidence<'m>,
    pub composed: &'m Composed<'m>,
    /// The route's index in `evidence.routes`, with every route's share of the misses. `None` means all
    /// requests.
    pub route: Option<(usize, &'m RouteShares)>,
    /// Whether the watchpoints saw too little to say at what size the misses end.
    pub size_is_vague: bool,
}

impl<'m> Scope<'m> {
    pub fn fills_on(&self, generation: &Generation) -> Option<&'m [Fill]> {
        self.composed.0.get(&*generation.name).map(Vec::as_slice)
    }

    fn cache_on(&self, generation: &Generation, sharing: Sharing) -> Option<Cache<'m>> {
        match sharing {
            Sharing::Measured if self.evidence.parts.knows_sharing() => {
                self.fills_on(generation).map(Cache::Composed)
            }
            _ => generation.cache_bytes(sharing).map(|bytes| Cache::Alone(bytes as f64)),
        }
    }

    /// The rate of this scope's misses, in a nanosecond of its own CPU time, over the whole program's.
    /// `share` gives a route's share of the misses.
    fn relative_rate(&self, share: impl Fn(&RouteShares, usize) -> f64) -> f64 {
        let Some(((index, shares), all_ns)) = self.route.zip(self.evidence.request_ns()) else { return 1.0 };
        let route = &self.evidence.routes[index];
        share(shares, index) / (route.share * route.cpu_ns / all_ns)
    }

    fn relative_rate_alone(&self, draw: &Draw, filled_ns: f64) -> f64 {
        self.relative_rate(|shares, route| {
            shares.all.at(route, filled_ns).moved_by(draw.route_share_errors())
        })
    }

    fn miss_rate(&self, draw: &Draw, cache: Cache) -> f64 {
        match cache {
            Cache::Alone(bytes) => {
                let fill = draw.fill_alone(bytes);
                fill.miss_rate * self.relative_rate_alone(draw, fill.ns)
            }
            Cache::Composed(fills) => {
                let Fill { miss_rate, shared_share, ns, workers, .. } = fills[draw.index];
                let share = |shares: &RouteShares, route| {
                    let [private, shared] =
                        [shares.private.at(route, ns), shares.shared.at(route, workers * ns)]
                            .map(|share| share.moved_by(draw.route_share_errors()));
                    (1.0 - shared_share) * private + shared_share * shared
                };
                miss_rate * self.relative_rate(share)
            }
        }
    }

    fn cost_ratio(&self, draw: &Draw, cache: Cache) -> f64 {
        match (self.route, cache) {
            (None, Cache::Alone(bytes)) => draw.cost_ratio(&draw.fill_alone(bytes)),
            (None, Cache::Composed(fills)) => draw.cost_ratio(&fills[draw.index]),
            (Some(_), _) => {
                let host_share = self.relative_rate_alone(draw, draw.curve.footprint.ns_to(draw.host_bytes));
                draw.cost_of(self.miss_rate(draw, cache) - draw.host_miss_rate * host_share)
            }
        }
    }

    /// Converts a rate for each nanosecond of CPU time into a count for each request.
    pub fn per_request(&self, rate: impl Fn(&Draw) -> f64) -> Option<Estimate> {
        let request_ns = self.warm_ns()?;
        Some(self.model.mean(|draw| rate(draw) * request_ns * draw.request_time_bias()))
    }

    fn point(&self, cache: Cache) -> Point {
        Point {
            cache_bytes: match cache {
                Cache::Alone(bytes) => bytes,
                Cache::Composed(fills) => {
                    self.model.mean(|draw| fills[draw.index].thread_bytes).value.round()
                }
            } as u64,
            cost_ratio: self.model.mean(|draw| self.cost_ratio(draw, cache)),
            misses_per_request: self.per_request(|draw| self.miss_rate(draw, cache)),
        }
    }

    /// The figures in a cache that the workers fill together, given one `Fill` for each draw.
    pub fn in_composed(&self, fills: &[Fill]) -> Point {
        self.point(Cache::Composed(fills))
    }

    pub fn curve(&self, stride: usize) -> Vec<Point> {
        let sizes =
            (0..).step_by(stride).map(|n| MIN_CACHE_BYTES * (n as f64 / CURVE_POINTS_IN_A_DOUBLING).exp2());
        sizes
            .take_while(|&bytes| bytes <= MAX_CACHE_BYTES)
            .map(|bytes| self.point(Cache::Alone(bytes)))
            .collect()
    }

    /// One cost over another, taken within each draw. `cache` says how the first one's cache compares with
    /// the other's.
    pub fn relative(
        &self,
        cost: impl Fn(&Draw) -> f64,
        base: impl Fn(&Draw) -> f64,
        cache: Ordering,
    ) -> Estimate {
        let Estimate { mut low, mut high, .. } = self.model.mean(|draw| cost(draw) / base(draw));
        // With a vague working set, every miss of the smaller cache may be gone in the larger one, however
        // few of the draws say so. The interval is widened to allow for that.
        let most_over_largest_cache = |cost: &dyn Fn(&Draw) -> f64| {
            self.model.mean(|draw| cost(draw) / self.cost_ratio(draw, Cache::Alone(MAX_CACHE_BYTES))).high
        };
        match cache {
            Ordering::Less if self.size_is_vague => high = high.max(most_over_largest_cache(&cost)),
            Ordering::Greater if self.size_is_vague => low = low.min(1.0 / most_over_largest_cache(&base)),
            _ => {}
        }
        Estimate::new(self.model.mean(cost).value / self.model.mean(base).value, low, high)
    }
}

impl Projector for Scope<'_> {
    fn on(&self, generation: &Generation, sharing: Sharing) -> Option<Projected> {
        let Point { cache_bytes, cost_ratio, misses_per_request } =
            self.point(self.cache_on(generation, sharing)?);
        Some(Projected { cache_bytes, cost_ratio: Some(cost_ratio), misses_per_request, reason: None })
    }

    fn relative_cost(
        &self,
        generation: &Generation,
        base: &Generation,
        sharing: Sharing,
    ) -> Option<Estimate> {
        let (cache, base_cache) = (self.cache_on(generation, sharing)?, self.cache_on(base, sharing)?);
        let order = generation.compare_cache(base, sharing);
        Some(self.relative(
            |draw| self.cost_ratio(draw, cache),
            |draw| self.cost_ratio(draw, base_cache),
            order,
        ))
    }

    fn warm_ns(&self) -> Option<f64> {
        self.route.map_or(self.evidence.request_ns(), |(index, _)| Some(self.evidence.routes[index].cpu_ns))
    }
}
