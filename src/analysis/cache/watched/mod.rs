//! Estimates cache sensitivity from hardware watchpoints: the program's miss curve, times the cost of a miss.
//!
//! A *watch* sets watchpoints on one sampled cache line and notes when a thread first *touches* it. The
//! touches give the *footprint*, the distinct bytes touched in a given CPU time, whose slope is the miss
//! rate. A *disturbance* (evictions, or resctrl's allocations) times what a miss costs. Each figure is
//! computed in many Monte Carlo *draws*, which give its interval. `docs/sensitivity.md` follows one example
//! through these steps.

mod blame;
mod evidence;
mod fit;
mod footprint;
mod miss_cost;
mod miss_curve;
mod missing_code;
mod model;
mod recapture;
mod sample;
mod steering;
mod stratum;
#[cfg(test)]
mod tests;
mod touch;
mod words;

pub use miss_cost::MissCostSource;
pub use steering::WatchProgress;

use super::doubt::Doubt;
use super::projection::{self, Projected, Projector};
use super::{
    DependentSample, Finding, FootprintPoint, Point, RouteSensitivity, Sensitivity, Status, WatchSummary,
    experiments, watchings,
};
use crate::model::units::bytes;
use crate::model::{Estimate, Method, Observation, Recording};
use crate::profiles::{Profiles, Sharing};
use blame::RouteShares;
use evidence::{Evidence, Timing};
use footprint::TIMES_NS;
use miss_curve::{MAX_CACHE_BYTES, MIN_CACHE_BYTES};
use model::{Draw, Model, SURELY_SMALL_BYTES};

/// The fewest watched lines that give an answer. The value is a judgement: with fewer, the bootstrap's
/// intervals are themselves unreliable.
const MIN_LINES: usize = 60;
/// The fewest touched lines that give an answer, unless the working set is surely small. A count of 20
/// already has a Poisson error of over a fifth.
const MIN_TOUCHED: usize = 20;
/// A working set of this size exceeds a thread's share of cache even on Gen 12, which is 6.5 MiB.
const SURELY_LARGE_BYTES: f64 = 8.0 * 1024.0 * 1024.0;
/// A working set is vague if its interval spans this factor, which is more than the whole range of a thread's
/// cache across the host generations.
const VAGUE_SIZE_FACTOR: f64 = SURELY_LARGE_BYTES / SURELY_SMALL_BYTES;
/// The reported curve's points for each doubling of cache size. The footprint has the same resolution in
/// time.
const CURVE_POINTS_IN_A_DOUBLING: f64 = 4.0;
/// A route's curve has one point in this many, since there can be a thousand routes.
const ROUTE_CURVE_STRIDE: usize = 2;

/// The figures for all requests, or for one route's.
struct Scope<'m> {
    model: &'m Model,
    evidence: &'m Evidence<'m>,
    /// The route's index in `evidence.routes`, with every route's share of the misses. `None` means all
    /// requests.
    route: Option<(usize, &'m RouteShares)>,
    /// Whether the watch saw too little to say at what size the misses end.
    size_is_vague: bool,
}

impl Scope<'_> {
    /// This route's miss rate over the whole program's, in a cache of this size. It is 1 for all requests.
    fn relative_miss_rate(&self, draw: &Draw, cache_bytes: f64) -> f64 {
        let Some(((index, shares), all_ns)) = self.route.zip(self.evidence.request_ns()) else { return 1.0 };
        let route = &self.evidence.routes[index];
        let filled_ns = draw.curve.footprint.ns_to(cache_bytes);
        shares.at(index, filled_ns).moved_by(draw.route_share_errors())
            / (route.share * route.cpu_ns / all_ns)
    }

    fn miss_rate(&self, draw: &Draw, cache_bytes: f64) -> f64 {
        draw.miss_rate(cache_bytes) * self.relative_miss_rate(draw, draw.usable_bytes(cache_bytes))
    }

    fn cost_ratio(&self, draw: &Draw, cache_bytes: f64) -> f64 {
        if self.route.is_none() {
            return draw.cost_ratio(cache_bytes);
        }
        draw.cost_of(
            self.miss_rate(draw, cache_bytes)
                - draw.host_miss_rate * self.relative_miss_rate(draw, draw.host_bytes),
        )
    }

    /// Converts a rate for each nanosecond of CPU time into a count for each request.
    fn per_request(&self, rate: impl Fn(&Draw) -> f64) -> Option<Estimate> {
        let request_ns = self.warm_ns()?;
        Some(self.model.mean(|draw| rate(draw) * request_ns * draw.request_time_bias()))
    }

    fn point(&self, cache_bytes: f64) -> Point {
        Point {
            cache_bytes: cache_bytes as u64,
            cost_ratio: self.model.mean(|draw| self.cost_ratio(draw, cache_bytes)),
            misses_per_request: self.per_request(|draw| self.miss_rate(draw, cache_bytes)),
        }
    }

    fn curve(&self, step: usize) -> Vec<Point> {
        let sizes =
            (0..).step_by(step).map(|n| MIN_CACHE_BYTES * (n as f64 / CURVE_POINTS_IN_A_DOUBLING).exp2());
        sizes.take_while(|&bytes| bytes <= MAX_CACHE_BYTES).map(|bytes| self.point(bytes)).collect()
    }
}

impl Projector for Scope<'_> {
    /// The curve is one thread's, so sharing only decides how much cache that thread has.
    fn at(&self, _: Sharing, cache_bytes: f64) -> Projected {
        let Point { cost_ratio, misses_per_request, .. } = self.point(cache_bytes);
        Projected { cost_ratio: Some(cost_ratio), misses_per_request, reason: None }
    }

    fn relative_cost(&self, cache_bytes: f64, base_bytes: f64) -> Option<Estimate> {
        let cost = |bytes| self.model.mean(|draw| self.cost_ratio(draw, bytes)).value;
        let paired =
            self.model.mean(|draw| self.cost_ratio(draw, cache_bytes) / self.cost_ratio(draw, base_bytes));
        let (mut low, mut high) = (paired.low, paired.high);
        // With a vague working set, every miss of the smaller cache may be gone in the larger one, however
        // few of the draws say so. The interval is widened to allow for that.
        let most_over_largest_cache = |bytes| {
            self.model.mean(|draw| self.cost_ratio(draw, bytes) / self.cost_ratio(draw, MAX_CACHE_BYTES)).high
        };
        if self.size_is_vague && cache_bytes < base_bytes {
            high = high.max(most_over_largest_cache(cache_bytes));
        } else if self.size_is_vague && cache_bytes > base_bytes {
            low = low.min(1.0 / most_over_largest_cache(base_bytes));
        }
        Some(Estimate::new(cost(cache_bytes) / cost(base_bytes), low, high))
    }

    fn warm_ns(&self) -> Option<f64> {
        self.route.map_or(self.evidence.request_ns(), |(index, _)| Some(self.evidence.routes[index].cpu_ns))
    }
}

/// Fills in `result` from recordings that were all watched.
pub(super) fn describe(result: &mut Sensitivity, recordings: &[&Recording], profiles: &Profiles) {
    let timing = Timing::of(recordings, &mut result.rounds);
    let has_steps =
        |recording: &&Recording| recording.observations.iter().any(|o| matches!(o, Observation::Step(_)));
    let disturbance = if recordings.iter().any(has_steps) { Method::Resctrl } else { Method::Evict };
    let doubt = result.rounds_doubt(disturbance).filter(|_| timing.is_none());
    if result.method != Method::Watch && doubt.is_some() {
        result.reason = doubt;
        return;
    }
    let lines: usize = recordings.iter().map(|recording| recording.watched.len()).sum();
    let Some(evidence) = Evidence::of(recordings, timing).filter(|_| lines >= MIN_LINES) else {
        result.reason = Some(Doubt::TooFewLines { watched: lines, needed: MIN_LINES });
        return;
    };
    let model = Model::of(&evidence);
    let working_set = model.median(|draw| draw.working_set.bytes);
    result.reason = size_doubt(&evidence, &model, working_set);
    if result.reason.is_some() {
        return;
    }
    add_figures(result, recordings, &evidence, &model, working_set, profiles);
    let was_disturbed = experiments(recordings).any(|experiment| experiment.latency.limit_ns.is_some());
    result.caveats = caveats(&evidence, &model, doubt.filter(|_| was_disturbed), profiles);
}

/// Why the watched lines give no size that can be relied on.
fn size_doubt(evidence: &Evidence, model: &Model, working_set: Estimate) -> Option<Doubt> {
    let touched = evidence.touched_lines();
    if touched < MIN_TOUCHED && !model.is_surely_small() {
        Some(Doubt::TooFewTouches { touched, watched: evidence.lines.len() })
    } else if working_set.low < SURELY_SMALL_BYTES && working_set.high > SURELY_LARGE_BYTES {
        Some(Doubt::SizeUnknown { working_set_bytes: working_set })
    } else if evidence.unlisted_bytes > working_set.value / 10.0 {
        Some(Doubt::UnlistedMemory { size_bytes: evidence.unlisted_bytes })
    } else {
        None
    }
}

fn add_figures(
    result: &mut Sensitivity,
    recordings: &[&Recording],
    evidence: &Evidence,
    model: &Model,
    working_set: Estimate,
    profiles: &Profiles,
) {
    result.status = Status::Measured;
    result.working_set_bytes = Some(working_set);
    // A single touch in a huge stratum can outweigh all the others, so touches count by their effective
    // number.
    let size_is_vague = working_set.high > VAGUE_SIZE_FACTOR * working_set.low
        || evidence.sample.effective_touches < MIN_TOUCHED as f64;
    let all = Scope { model, evidence, route: None, size_is_vague };
    let cold_ratios = evidence.timing.as_ref().map(Timing::cold_ratios).unwrap_or_default();
    result.cold_ratio = cold_ratios.get(&None).copied();
    result.curve = all.curve(1);
    result.generations = projection::project(&all, &profiles.generations);
    result.assumptions = projection::ASSUMPTIONS.into();

    let shares = RouteShares::of(recordings, evidence);
    for (index, route) in evidence.routes.iter().enumerate() {
        let scope = Scope { route: Some((index, &shares)).filter(|_| evidence.routes.len() > 1), ..all };
        result.routes.push(RouteSensitivity {
            route: route.name.clone(),
            share: route.share,
            warm_cpu_ns: route.cpu_ns,
            cold_ratio: cold_ratios.get(&Some(route.name.as_str())).copied(),
            curve: scope.curve(ROUTE_CURVE_STRIDE),
            generations: projection::project(&scope, &profiles.generations),
        });
    }
    if result.functions.is_empty() {
        result.functions = blame::functions(&blame::missed_touches(&evidence.touches, model));
    }

    let miss_ns = model.median(|draw| draw.miss_ns);
    let missing_share = model.median(|draw| 1.0 - draw.cost_of(-draw.host_miss_rate)).low;
    result.miss_penalty_ns = Some(miss_ns.value);
    result.missing_share = Some(missing_share);
    result.host_cache_bytes = Some(model.median(|draw| draw.host_bytes));
    result.threads = Some(1);
    result.finding = Finding::from_curve(result, missing_share);
    let steps = model.noise_only[0].curve.footprint.steps();
    let footprint_at = |step: usize| FootprintPoint {
        cpu_ns: TIMES_NS[step],
        requests: evidence.request_ns().map(|request_ns| TIMES_NS[step] / request_ns),
        bytes: model.mean(|draw| draw.curve.footprint.start_bytes(step + 1)),
    };
    result.watch = Some(WatchSummary {
        lines: evidence.lines.len(),
        touched_lines: evidence.touched_lines(),
        threads: watchings(recordings).map(|watching| watching.threads).max().unwrap_or(0),
        rested_ns: watchings(recordings).fold(0, |ns, watching| ns.saturating_add(watching.rested_ns)),
        resident_bytes: evidence.sample.resident_bytes(),
        code_bytes: model.median(|draw| draw.code_bytes),
        footprint: (0..steps).step_by(2).map(footprint_at).collect(),
        misses_are: "modelled",
        host_misses_per_request: all.per_request(|draw| draw.host_miss_rate),
        miss_cost_ns: miss_ns,
        miss_cost_source: model.source(),
    });
}

fn caveats(
    evidence: &Evidence,
    model: &Model,
    rounds_doubt: Option<Doubt>,
    profiles: &Profiles,
) -> Vec<String> {
    let mut caveats = Vec::new();
    if !steering::is_precise(evidence, &Model::of_noise(evidence), profiles) {
        caveats.push("A longer run would narrow these intervals; raise -d.".into());
    }
    if model.is_extrapolated() {
        let seen = bytes(model.mean(|draw| draw.curve.footprint.end_bytes()).value);
        caveats.push(format!(
            "It was still touching new lines after {seen}, when the longest watches ended. Beyond that the curve is extrapolated."
        ));
    }
    if evidence.timing.is_none() && model.source() == MissCostSource::Latency {
        caveats.push(match rounds_doubt {
            Some(why) => format!("The cost of a miss was not timed: {why}."),
            None => {
                "`--method auto` times the cost of a miss in this program, which narrows the costs.".into()
            }
        });
    }
    caveats
}

/// The stacks of the touches that would miss in a cache of half the working set. Each is weighted by the
/// nanoseconds of misses that it stands for in a second of CPU time.
pub(super) fn missed_samples<'r>(recordings: &[&'r Recording]) -> Vec<DependentSample<'r>> {
    let timing = Timing::of(recordings, &mut Default::default());
    let Some(evidence) = Evidence::of(recordings, timing) else { return Vec::new() };
    let missed = blame::missed_touches(&evidence.touches, &Model::of(&evidence));
    missed
        .into_iter()
        .map(|(touch, ns)| DependentSample { recording: touch.recording, sample: touch.sample, ns })
        .collect()
}
