//! Estimates cache sensitivity from hardware watchpoints: the program's miss curve, times the cost of a miss.
//!
//! A *watch* sets watchpoints on one sampled cache line and notes when a thread first *touches* it. The
//! touches give the *footprint*, the distinct bytes touched in a given CPU time, whose slope is the miss
//! rate. A *disturbance* (evictions, or resctrl's allocations) times what a miss costs. Each figure is
//! computed in many Monte Carlo *draws*, which give its interval. `docs/sensitivity.md` follows one example
//! through these steps.

mod biases;
mod blame;
mod contention;
mod data;
mod domain;
mod evidence;
mod fit;
mod footprint;
mod miss_cost;
mod miss_curve;
mod missing_code;
mod model;
mod parts;
mod recapture;
mod sample;
mod scope;
mod steering;
mod stratum;
#[cfg(test)]
mod tests;
mod touch;
mod under_load;
mod words;

pub use contention::ContendedLine;
pub use data::{DataCost, Target};
pub use miss_cost::MissCostSource;
pub use steering::WatchProgress;

use super::doubt::Doubt;
use super::projection;
use super::{
    DependentSample, Finding, FootprintPoint, RouteSensitivity, Sensitivity, Status, WatchSummary,
    experiments, watchings,
};
use crate::analysis::load::Traffic;
use crate::model::units::bytes;
use crate::model::{Estimate, Method, Observation, Recording};
use crate::profiles::{Generation, Profiles};
use blame::RouteShares;
use evidence::{Evidence, Timing};
use footprint::TIMES_NS;
use model::{Model, SURELY_SMALL_BYTES};
use scope::{Composed, Scope};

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
/// A working set is in doubt unless it is this many times the memory that could not be sampled. It is a round
/// figure, at which that memory could add at most a tenth to the size.
const MIN_SIZE_OVER_UNLISTED: f64 = 10.0;
/// A route's curve has one point in this many, since there can be a thousand routes.
const ROUTE_CURVE_STRIDE: usize = 2;

/// Fills in `result` from recordings that were all watched. `traffic` is for the projections under load.
pub(super) fn describe(
    result: &mut Sensitivity,
    recordings: &[&Recording],
    traffic: Option<&Traffic>,
    profiles: &Profiles,
) {
    result.contended_lines = contention::lines(recordings);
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
    // A single touch in a huge stratum can outweigh all the others, so touches count by their effective
    // number.
    let size_is_vague = working_set.high > VAGUE_SIZE_FACTOR * working_set.low
        || evidence.sample.effective_touches < MIN_TOUCHED as f64;
    let composed = &Composed::of(&model, &profiles.generations);
    let all = Scope { model: &model, evidence: &evidence, composed, route: None, size_is_vague };
    result.status = Status::Measured;
    result.working_set_bytes = Some(working_set);
    add_figures(result, recordings, all, profiles);
    if let Some(traffic) = traffic {
        let recorded =
            recordings[0].meta.host.generation.as_ref().and_then(|name| profiles.generation(name).ok());
        under_load::add_to(&mut result.generations, &all, traffic, recorded, profiles);
    }
    let was_disturbed = experiments(recordings).any(|experiment| experiment.latency.limit_ns.is_some());
    result.caveats = caveats(&evidence, &model, doubt.filter(|_| was_disturbed), profiles);
    result.caveats.extend((traffic.is_none() && evidence.request_ns().is_some()).then(|| {
        "Too few undisturbed requests were timed to project latency; add a recording from `cachelens record`.".into()
    }));
}

/// Why the watched lines give no size that can be relied on.
fn size_doubt(evidence: &Evidence, model: &Model, working_set: Estimate) -> Option<Doubt> {
    let touched = evidence.touched_lines();
    if touched < MIN_TOUCHED && !model.is_surely_small() {
        Some(Doubt::TooFewTouches { touched, watched: evidence.lines.len() })
    } else if working_set.low < SURELY_SMALL_BYTES && working_set.high > SURELY_LARGE_BYTES {
        Some(Doubt::SizeUnknown { working_set_bytes: working_set })
    } else if evidence.unlisted_bytes > working_set.value / MIN_SIZE_OVER_UNLISTED {
        Some(Doubt::UnlistedMemory { size_bytes: evidence.unlisted_bytes })
    } else {
        None
    }
}

fn add_figures(result: &mut Sensitivity, recordings: &[&Recording], all: Scope, profiles: &Profiles) {
    let Scope { model, evidence, .. } = all;
    let cold_ratios = evidence.timing.as_ref().map(Timing::cold_ratios).unwrap_or_default();
    result.cold_ratio = cold_ratios.get(&None).copied();
    result.curve = all.curve(1);
    result.generations = projection::project(&all, &profiles.generations);
    result.assumptions = projection::ASSUMPTIONS.into();
    if evidence.parts.knows_sharing() {
        result.private_bytes = Some(model.median(|draw| draw.working_set.bytes - draw.shared_bytes));
        result.shared_bytes = Some(model.median(|draw| draw.shared_bytes));
    }
    if let Some((target, data)) = data::rank(&all, profiles) {
        (result.target, result.data) = (Some(target), data);
    }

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
    if !evidence.parts.knows_sharing() && evidence.parts.kinds.iter().any(|kind| kind.data.is_some()) {
        caveats.push(
            "Sharing was not measured, which takes two busy workers, so all data counts as private.".into(),
        );
    }
    let runs_alone = |host: &Generation| host.domain().is_some_and(|domain| domain.workers_per_core < 2.0);
    if profiles.generations.iter().any(|host| host.is_what_if && host.speed.is_none() && runs_alone(host)) {
        caveats.push(
            "A thread that has a core to itself runs faster, which is not modelled; give that as ipc=."
                .into(),
        );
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
