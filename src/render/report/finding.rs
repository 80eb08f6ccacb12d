//! Writes the sentences that open a report: what a request costs, and how that depends on cache.
//!
//! The working set comes from the watch (hardware watchpoints on sampled cache lines) if one ran, and
//! otherwise from timing requests after their cache was taken away.

use super::cache::with_private_data;
use super::latency::diagnosis;
use crate::analysis::{Basis, Finding, GenerationCost, Group, Sensitivity};
use crate::model::units::{bytes, nanoseconds, percent};
use crate::model::{Estimate, Method};
use crate::render::words::{shorten, times};

/// The most functions that one sentence names. The report's table of functions has more.
const MAX_NAMED_FUNCTIONS: usize = 3;

/// Summarises one group of recordings in a few sentences.
pub fn summarise(group: &Group) -> String {
    let title = &group.title;
    if group.routes.is_empty() && group.functions.is_empty() {
        return format!("{title} has no requests and no stacks.");
    }
    let Some(cpu_ns) = group.mean_cpu_ns() else {
        let watched = group.sensitivity.as_ref().filter(|sensitivity| sensitivity.watch.is_some());
        return format!(
            "{title} has stacks only: no request was measured{}",
            watched.map_or(".".into(), cache_clause)
        );
    };
    let cost = format!("{title} spends {} of CPU on the average request", nanoseconds(cpu_ns));
    let Some(sensitivity) = &group.sensitivity else {
        let slowest = group.routes.iter().max_by(|a, b| a.wall_ns.mean.total_cmp(&b.wall_ns.mean));
        let why = slowest.and_then(diagnosis).map_or(String::new(), |why| format!(" {why}"));
        return format!(
            "{cost}.{why} Run `cachelens sensitivity` to learn how much of its CPU time depends on cache."
        );
    };
    cost + &cache_clause(sensitivity)
}

/// States what the cache experiment found. The text starts with punctuation, because it continues the
/// sentence about a request's cost.
fn cache_clause(sensitivity: &Sensitivity) -> String {
    match (sensitivity.working_set_bytes, &sensitivity.watch, sensitivity.cold_ratio) {
        (Some(working_set), Some(_), _) => clause_from_watch(sensitivity, working_set),
        (Some(working_set), None, Some(cold)) => {
            clause_from_timing(sensitivity, working_set, cold)
                + " No watchpoints sized it, so its working set may be far larger."
        }
        _ => format!(
            ". Its cache sensitivity is inconclusive: {}.",
            sensitivity.reason.map(|doubt| doubt.to_string()).unwrap_or_default()
        ),
    }
}

/// The projection for the server generation with the most threads, taken to be the one that a fleet moves to.
fn densest_generation(generations: &[GenerationCost]) -> Option<&GenerationCost> {
    with_private_data(generations).max_by_key(|cost| cost.threads)
}

/// Makes a sentence of `lead_in` and the most cache-sensitive functions, or nothing if there are none.
fn list_hotspots(sensitivity: &Sensitivity, lead_in: &str) -> String {
    let names: Vec<_> = sensitivity
        .functions
        .iter()
        .take(MAX_NAMED_FUNCTIONS)
        .map(|function| shorten(&function.name))
        .collect();
    if names.is_empty() { String::new() } else { format!(" {lead_in} {}.", names.join(", ")) }
}

fn already_missing_clause(sensitivity: &Sensitivity) -> String {
    let share = percent(sensitivity.missing_share.unwrap_or_default());
    format!(
        "is already missing cache: at least {share} of its time goes on misses. Touching less data would make it faster."
    )
}

fn clause_from_watch(sensitivity: &Sensitivity, working_set: Estimate) -> String {
    let finding = match sensitivity.finding {
        Some(Finding::Insensitive) => " It hardly depends on cache.".into(),
        Some(Finding::AlreadyMissing) => format!(" It {}", already_missing_clause(sensitivity)),
        Some(Finding::Sensitive) | None => String::new(),
    };
    let is_rough = sensitivity.has_rough_size();
    let forecast = densest_generation(&sensitivity.generations).and_then(|host| {
        let (ratio, base) = match &host.over_predecessor {
            Some(over) => (over.cost_ratio, over.title.as_str()),
            None => (host.cost_ratio?, "this host"),
        };
        let is_range = is_rough && ratio.high - ratio.low >= 0.01;
        let cost =
            if is_range { format!("from {:.2}× to {:.2}×", ratio.low, ratio.high) } else { times(ratio) };
        let hotspots =
            if ratio.low > 1.0 { list_hotspots(sensitivity, "Most misses are in") } else { String::new() };
        Some(format!(
            " If each thread's hot data is its own, {} is projected to cost {cost} what {base} does.{hotspots}",
            host.title
        ))
    });
    let size = if is_rough {
        format!("between {} and {}", bytes(working_set.low), bytes(working_set.high))
    } else {
        format!("about {}", bytes(working_set.value))
    };
    format!(", and each thread reuses {size}.{finding}{}", forecast.unwrap_or_default())
}

fn clause_from_timing(sensitivity: &Sensitivity, working_set: Estimate, cold_ratio: Estimate) -> String {
    let condition =
        if sensitivity.method == Method::Evict { "with empty caches" } else { "with the least L3" };
    let cold_cost = format!("{condition} a request costs {:.2} times as much", cold_ratio.value);
    match sensitivity.finding {
        Some(Finding::Sensitive) => {
            format!(
                ", and depends on cache: {cold_cost}, and it reuses about {}.{}",
                bytes(working_set.value),
                route_forecast(sensitivity).unwrap_or_default()
            )
        }
        Some(Finding::Insensitive) if !sensitivity.is_flat_when_cold() => {
            format!(", and hardly depends on cache: it reuses at most {}.", bytes(working_set.high))
        }
        Some(Finding::Insensitive) => format!(", and hardly depends on cache: {cold_cost}."),
        Some(Finding::AlreadyMissing) => format!(", and {}", already_missing_clause(sensitivity)),
        None if sensitivity.method == Method::Resctrl && sensitivity.is_flat_when_cold() => {
            format!(". It needs no L3, or has already lost it: {cold_cost}. `--method evict` tells which.")
        }
        None => format!(". The experiment was too noisy for a finding: {cold_cost}. Run it for longer."),
    }
}

/// States the projected cost of the route that uses the most CPU, on the generation with the most threads.
fn route_forecast(sensitivity: &Sensitivity) -> Option<String> {
    let route = sensitivity.routes.first()?;
    let host = densest_generation(&route.generations).filter(|cost| cost.basis == Basis::Projected)?;
    let ratio = host.cost_ratio?;
    let hotspots = list_hotspots(sensitivity, "Without cache, the most time is gained in");
    Some(format!(
        " On {}'s share of cache, {} is projected to cost {:.2} to {:.2} times as much.{hotspots}",
        host.title, route.route, ratio.low, ratio.high
    ))
}
