//! Takes the figures that have intervals of their own from each recording of the two sides, the baseline and
//! the candidate: those of `cachelens host --measure`, and those of a miss curve, with its projections onto
//! host generations.

use super::design::Observation;
use super::pair::{Pair, Role};
use super::recorded::{add_series, origins};
use super::{Key, Observations, Side};
use crate::analysis::{Memory, Sensitivity};
use crate::cost::metrics::{PROJECTED_CPU_TIME, PROJECTED_MISSES, WORKING_SET};
use crate::model::units::key;
use crate::model::{Estimate, Recording};
use crate::profiles::{Generation, Policy, Profiles, Rule, Sharing};
use anyhow::{Context, Result, ensure};

/// The generation that a rule's metric is projected onto, or `None` if the metric is no projection.
pub fn generation_of<'p>(rule: &Rule, profiles: &'p Profiles) -> Result<Option<&'p Generation>> {
    if ![PROJECTED_CPU_TIME, PROJECTED_MISSES].contains(&&*key(&rule.metric)) {
        ensure!(
            rule.generation.is_none(),
            "`generation` is only for {PROJECTED_CPU_TIME} and {PROJECTED_MISSES}; remove it from the rule for {}",
            rule.metric
        );
        return Ok(None);
    }
    let named = rule.generation.as_ref().map(|name| profiles.generation(name.trim())).transpose();
    Ok(named.with_context(|| format!("bad rule for {}", rule.metric))?.or(profiles.densest_generation()))
}

/// The `condition` of a figure that is projected onto a generation.
pub fn condition_on(generation: &Generation) -> String {
    format!("generation={}", generation.name)
}

fn key_of(name: &str) -> Key {
    Key { name: name.into(), ..Key::default() }
}

fn projections(found: &Sensitivity, generation: &Generation, sharing: Sharing) -> Vec<(Key, Estimate)> {
    let mut rows = found.generations.iter();
    let Some(cost) = rows.find(|cost| cost.name == generation.name && cost.sharing == sharing) else {
        return Vec::new();
    };
    // A cost that is only a bound has a `reason`. It is left out, so that no rule can pass on it.
    let rate = cost.requests_per_second.filter(|_| cost.reason.is_none());
    let cpu_ns = rate.map(|rate| rate.dividing(1e9 * f64::from(cost.threads)));
    let figure = |(name, estimate): (_, Option<Estimate>)| {
        Some((Key { condition: Some(condition_on(generation)), ..key_of(name) }, estimate?))
    };
    [(PROJECTED_CPU_TIME, cpu_ns), (PROJECTED_MISSES, cost.misses_per_request)]
        .into_iter()
        .filter_map(figure)
        .collect()
}

fn curve_results(found: &Sensitivity, generations: &[&Generation], sharing: Sharing) -> Vec<(Key, Estimate)> {
    let mut results = Vec::from_iter(found.cold_ratio.map(|ratio| (key_of("cold_ratio"), ratio)));
    results.extend(found.working_set_bytes.map(|size| (key_of(WORKING_SET), size)));
    results.extend(generations.iter().flat_map(|generation| projections(found, generation, sharing)));
    for route in &found.routes {
        let key = Key { route: Some(route.route.clone()), ..key_of("cold_ratio") };
        results.extend(route.cold_ratio.map(|ratio| (key, ratio)));
    }
    results
}

/// Adds the results of one kind of recording, so that a run is paired only with a run of its own kind.
fn add_results(
    recordings: &Pair<Vec<&Recording>>,
    results: &Pair<Vec<Vec<(Key, Estimate)>>>,
    into: &mut Observations,
) {
    let (origins, mut found) = (origins(recordings), Observations::new());
    for role in Role::BOTH {
        for (of_run, origin) in results[role].iter().zip(&origins[role]) {
            for (key, Estimate { value, low, high }) in of_run {
                // A 95% interval is about four standard errors wide.
                let observation =
                    Observation { origin: origin.clone(), value: *value, error: Some((high - low) / 4.0) };
                found.entry(key.clone()).or_default().runs[role].push(observation);
            }
        }
    }
    add_series(found, recordings.map(Vec::len), into);
}

pub fn observe_memory(sides: Pair<&Side>, into: &mut Observations) {
    let benchmarks = sides.map(|side| {
        side.recordings.iter().copied().filter(|run| run.meta.memory.is_some()).collect::<Vec<_>>()
    });
    let figures = |run: &&Recording| {
        let all = run.meta.memory.iter().flat_map(|bench| Memory::of(bench, &run.meta.host).figures());
        all.map(|(name, estimate)| (key_of(&name), estimate)).collect()
    };
    add_results(&benchmarks, &benchmarks.map(|side| side.iter().map(figures).collect()), into);
}

/// Costs are projected onto the generation with the most threads, and onto any that the policy names.
pub fn observe_curves(
    sides: Pair<&Side>,
    policy: Option<&Policy>,
    profiles: &Profiles,
    into: &mut Observations,
) -> Result<()> {
    let mut generations = Vec::from_iter(profiles.densest_generation());
    for rule in policy.iter().flat_map(|policy| &policy.rules) {
        let is_new = |named: &&Generation| generations.iter().all(|known| known.name != named.name);
        generations.extend(generation_of(rule, profiles)?.filter(is_new));
    }
    let (mut runs, mut curves) = (Pair::<Vec<_>>::default(), Pair::<Vec<_>>::default());
    for role in Role::BOTH {
        (runs[role], curves[role]) = sides[role]
            .recordings
            .iter()
            .filter_map(|&run| Some((run, Sensitivity::of(&[run], profiles)?)))
            .unzip();
    }
    // A run that did not measure sharing counts all its data as private. If there is one, every run is
    // compared on that assumption.
    let lacks_sharing = |found: &Sensitivity| !found.generations.is_empty() && found.shared_bytes.is_none();
    let sharing =
        if curves.iter().flatten().any(lacks_sharing) { Sharing::Private } else { Sharing::Measured };
    let results =
        curves.map(|side| side.iter().map(|found| curve_results(found, &generations, sharing)).collect());
    add_results(&runs, &results, into);
    Ok(())
}
