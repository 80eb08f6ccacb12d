//! The sentences that open a report: what a request costs, and how that depends on cache.

use super::cache::private;
use super::latency::diagnosis;
use crate::analysis::{Basis, Finding, GenerationCost, Group, Sensitivity};
use crate::model::units::{bytes, nanoseconds, percent};
use crate::model::{Estimate, Method};
use crate::render::words::{shorten, times};

const NAMED_FUNCTIONS: usize = 3;

pub fn of(group: &Group) -> String {
    let title = &group.title;
    if group.routes.is_empty() && group.functions.is_empty() {
        return format!("{title} has no requests and no stacks.");
    }
    let Some(cpu_ns) = group.mean_cpu_ns() else {
        let watched = group.sensitivity.as_ref().filter(|found| found.watch.is_some());
        return format!(
            "{title} has stacks only: no request was measured{}",
            watched.map_or(".".into(), on_cache)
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
    cost + &on_cache(sensitivity)
}

/// What an experiment found. It goes on from the clause about the cost of a request.
fn on_cache(found: &Sensitivity) -> String {
    match (found.working_set_bytes, &found.watch, found.cold_ratio) {
        (Some(working_set), Some(_), _) => from_curve(found, working_set),
        (Some(working_set), None, Some(cold)) => {
            from_timing(found, working_set, cold)
                + " No watchpoints sized it, so its working set may be far larger."
        }
        _ => format!(
            ". Its cache sensitivity is inconclusive: {}.",
            found.reason.map(|doubt| doubt.to_string()).unwrap_or_default()
        ),
    }
}

/// The host with the most threads, which is where a fleet is heading.
fn densest(generations: &[GenerationCost]) -> Option<&GenerationCost> {
    private(generations).max_by_key(|cost| cost.threads)
}

fn blame(found: &Sensitivity, lead: &str) -> String {
    let names: Vec<_> =
        found.functions.iter().take(NAMED_FUNCTIONS).map(|function| shorten(&function.name)).collect();
    if names.is_empty() { String::new() } else { format!(" {lead} {}.", names.join(", ")) }
}

fn already_missing(found: &Sensitivity) -> String {
    let share = percent(found.missing_share.unwrap_or_default());
    format!(
        "is already missing cache: at least {share} of its time goes on misses. Touching less data would make it faster."
    )
}

fn from_curve(found: &Sensitivity, working_set: Estimate) -> String {
    let finding = match found.finding {
        Some(Finding::Insensitive) => " It hardly depends on cache.".into(),
        Some(Finding::AlreadyMissing) => format!(" It {}", already_missing(found)),
        Some(Finding::Sensitive) | None => String::new(),
    };
    let is_rough = found.has_rough_size();
    let forecast = densest(&found.generations).and_then(|host| {
        let (ratio, base) = match &host.over_predecessor {
            Some(over) => (over.cost_ratio, over.title.as_str()),
            None => (host.cost_ratio?, "this host"),
        };
        let is_range = is_rough && ratio.high - ratio.low >= 0.01;
        let cost =
            if is_range { format!("from {:.2}× to {:.2}×", ratio.low, ratio.high) } else { times(ratio) };
        let blame = if ratio.low > 1.0 { blame(found, "Most misses are in") } else { String::new() };
        Some(format!(
            " If each thread's hot data is its own, {} is projected to cost {cost} what {base} does.{blame}",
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

fn from_timing(found: &Sensitivity, working_set: Estimate, cold_ratio: Estimate) -> String {
    let starved = if found.method == Method::Evict { "with empty caches" } else { "with the least L3" };
    let cold = format!("{starved} a request costs {:.2} times as much", cold_ratio.value);
    match found.finding {
        Some(Finding::Sensitive) => {
            format!(
                ", and depends on cache: {cold}, and it reuses about {}.{}",
                bytes(working_set.value),
                forecast(found).unwrap_or_default()
            )
        }
        Some(Finding::Insensitive) if !found.is_flat_when_cold() => {
            format!(", and hardly depends on cache: it reuses at most {}.", bytes(working_set.high))
        }
        Some(Finding::Insensitive) => format!(", and hardly depends on cache: {cold}."),
        Some(Finding::AlreadyMissing) => format!(", and {}", already_missing(found)),
        None if found.method == Method::Resctrl && found.is_flat_when_cold() => {
            format!(". It needs no L3, or has already lost it: {cold}. `--method evict` tells which.")
        }
        None => format!(". The experiment was too noisy for a finding: {cold}. Run it for longer."),
    }
}

fn forecast(found: &Sensitivity) -> Option<String> {
    let route = found.routes.first()?;
    let host = densest(&route.generations).filter(|cost| cost.basis == Basis::Projected)?;
    let ratio = host.cost_ratio?;
    let blame = blame(found, "Without cache, the most time is gained in");
    Some(format!(
        " On {}'s share of cache, {} is projected to cost {:.2} to {:.2} times as much.{blame}",
        host.title, route.route, ratio.low, ratio.high
    ))
}
