//! Takes the figures that have intervals of their own from each recording: those of `cachelens host --measure`, and
//! those of a miss curve, with its projections onto host generations.

use super::design::Observation;
use super::pair::{Pair, Role};
use super::recorded::{add_series, origins};
use super::{Key, Observations, Side};
use crate::analysis::{Memory, Sensitivity, answers};
use crate::cost::metrics::{PROJECTED_CPU_TIME, PROJECTED_MISSES, WORKING_SET};
use crate::model::units::key;
use crate::model::{Estimate, Recording};
use crate::profiles::{Generation, Policy, Profiles, Rule};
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

fn projections(found: &Sensitivity, generation: &Generation) -> Vec<(Key, Estimate)> {
    let Some(cost) = answers(&found.generations).find(|cost| cost.name == generation.name) else {
        return Vec::new();
    };
    // A bound is no figure to pass a build on.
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

fn results(recording: &Recording, generations: &[&Generation], profiles: &Profiles) -> Vec<(Key, Estimate)> {
    let mut results = Vec::new();
    if let Some(bench) = &recording.meta.memory {
        let figures = Memory::of(bench, &recording.meta.host).figures();
        results.extend(figures.into_iter().map(|(name, estimate)| (key_of(&name), estimate)));
    }
    if let Some(found) = Sensitivity::of(&[recording], profiles) {
        results.extend(found.cold_ratio.map(|ratio| (key_of("cold_ratio"), ratio)));
        results.extend(found.working_set_bytes.map(|size| (key_of(WORKING_SET), size)));
        results.extend(generations.iter().flat_map(|generation| projections(&found, generation)));
        for route in found.routes {
            let key = Key { route: Some(route.route), ..key_of("cold_ratio") };
            results.extend(route.cold_ratio.map(|ratio| (key, ratio)));
        }
    }
    results
}

/// Adds the results of memory benchmarks and miss curves. A run is paired only with a run of its own kind. Costs are
/// projected onto the generation with the most threads, and onto any that the policy names.
pub fn observe(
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
    let kinds: [fn(&&Recording) -> bool; 2] =
        [|run| run.meta.memory.is_some(), |run| run.meta.experiment.is_some() || run.meta.watching.is_some()];
    for is_of_kind in kinds {
        let recordings = sides.map(|side| side.recordings.iter().copied().filter(is_of_kind).collect());
        let origins = origins(&recordings);
        let mut found = Observations::new();
        for role in Role::BOTH {
            for (recording, origin) in recordings[role].iter().zip(&origins[role]) {
                for (key, Estimate { value, low, high }) in results(recording, &generations, profiles) {
                    // A 95% interval is about four standard errors wide.
                    let error = Some((high - low) / 4.0);
                    let observation = Observation { origin: origin.clone(), value, error };
                    found.entry(key).or_default().runs[role].push(observation);
                }
            }
        }
        add_series(found, recordings.map(Vec::len), into);
    }
    Ok(())
}
