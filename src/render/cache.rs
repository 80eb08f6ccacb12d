//! The parts of a report that come from a cache experiment.

use super::Table;
use super::samples::shorten;
use super::sentences::{size, times};
use super::view::{ABSENT, Block};
use crate::analysis::{Basis, Finding, GenerationCost, Sensitivity};
use crate::model::Method;
use crate::model::units::{bytes, count, nanoseconds, percent};
use crate::profiles::{Published, Sharing};
use std::cmp::Reverse;
use std::collections::BTreeSet;

const NAMED_FUNCTIONS: usize = 3;

fn private(generations: &[GenerationCost]) -> impl Iterator<Item = &GenerationCost> {
    generations.iter().filter(|cost| cost.sharing == Sharing::Private)
}

/// The host with the most threads, which is where a fleet is heading.
fn densest(generations: &[GenerationCost]) -> Option<&GenerationCost> {
    private(generations).max_by_key(|cost| cost.threads)
}

fn cost_cell(cost: &GenerationCost) -> String {
    match (cost.basis, cost.cost_ratio) {
        (Basis::Projected, Some(ratio)) => times(ratio),
        (Basis::Bound, Some(ratio)) => format!("at most {:.2}×", ratio.high),
        (_, None) => "below the curve".into(),
    }
}

/// What follows the cost of a request, in the report's opening.
pub fn finding(found: &Sensitivity) -> String {
    let Some((cold, working_set)) = found.cold_ratio.zip(found.working_set_bytes) else {
        return format!(
            ". Its cache sensitivity is inconclusive: {}.",
            found.reason.as_deref().unwrap_or_default()
        );
    };
    let starved = if found.method == Method::Evict { "with empty caches" } else { "with the least L3" };
    let cold = format!("{starved} a request costs {:.2} times as much", cold.value);
    match found.finding {
        Some(Finding::Sensitive) => {
            format!(
                ", and depends on cache: {cold}, and it reuses about {}.{}",
                bytes(working_set.value),
                forecast(found).unwrap_or_default()
            )
        }
        Some(Finding::Insensitive) if found.cold_ratio.is_some_and(|cold| cold.high >= 1.25) => {
            format!(", and hardly depends on cache: it reuses at most {}.", bytes(working_set.high))
        }
        Some(Finding::Insensitive) => format!(", and hardly depends on cache: {cold}."),
        Some(Finding::AlreadyMissing) => format!(
            ", and is already missing cache: at least {} of that time goes on misses. Touching less data would make it faster.",
            percent(found.missing_share.unwrap_or_default())
        ),
        None if found.method == Method::Resctrl && found.cold_ratio.is_some_and(|cold| cold.high < 1.25) => {
            format!(". It needs no L3, or has already lost it: {cold}. `--method evict` tells which.")
        }
        None => format!(". The experiment was too noisy for a finding: {cold}. Run it for longer."),
    }
}

fn forecast(found: &Sensitivity) -> Option<String> {
    let route = found.routes.first()?;
    let host = densest(&route.generations).filter(|cost| cost.basis == Basis::Projected)?;
    let ratio = host.cost_ratio?;
    let names: Vec<_> =
        found.functions.iter().take(NAMED_FUNCTIONS).map(|function| shorten(&function.name)).collect();
    let blame = if names.is_empty() {
        String::new()
    } else {
        format!(" Without cache, the most time is gained in {}.", names.join(", "))
    };
    Some(format!(
        " On {}'s share of cache, {} is projected to cost {:.2} to {:.2} times as much.{blame}",
        host.title, route.route, ratio.low, ratio.high
    ))
}

pub fn blocks(found: &Sensitivity) -> Vec<Block> {
    let tables = [generations(found), routes(found), functions(found)];
    let tables = tables.into_iter().filter(|block| block.table.is_some());
    [Block::new("Cache sensitivity", Table::default(), &experiment(found))]
        .into_iter()
        .chain(tables)
        .collect()
}

fn generations(found: &Sensitivity) -> Block {
    let measured = found.generations.iter().any(|cost| cost.measured_ratio.is_some());
    let head =
        ["private cache", "cost", "requests per s", "shared cache", "cost", "requests per s", "measured"];
    let mut table = Table::new(&["generation"], &head[..6 + usize::from(measured)]);
    let mut pairs: Vec<_> = found.generations.chunk_by(|a, b| a.name == b.name).collect();
    pairs.sort_by_key(|pair| Reverse(pair[0].threads));
    for pair in pairs {
        let mut cells = vec![format!("{}{}", pair[0].title, if pair[0].unconfirmed { " *" } else { "" })];
        for sharing in [Sharing::Private, Sharing::Shared] {
            let cost = pair.iter().find(|cost| cost.sharing == sharing);
            let rate =
                cost.and_then(|cost| Some((cost.basis, cost.requests_per_second?))).map(|(basis, rate)| {
                    match basis {
                        Basis::Projected if count(rate.low) == count(rate.high) => count(rate.value),
                        Basis::Projected => format!("{} to {}", count(rate.low), count(rate.high)),
                        Basis::Bound => format!("at least {}", count(rate.low)),
                    }
                });
            let own = [cost.map(|cost| bytes(cost.cache_bytes as f64)), cost.map(cost_cell), rate];
            cells.extend(own.map(|cell| cell.unwrap_or(ABSENT.into())));
        }
        cells.extend(
            measured.then(|| pair[0].measured_ratio.map_or(ABSENT.into(), |ratio| format!("{ratio:.2}×"))),
        );
        table.push(cells);
    }
    let mut notes = vec!["Cache is one thread's L2 and L3, if its hot data is its own or shared by all. * rests on an unconfirmed figure.".into()];
    let reasons: BTreeSet<_> = found.generations.iter().filter_map(|cost| cost.reason.as_ref()).collect();
    notes.extend(reasons.into_iter().map(|why| format!("Where there is only a bound, {why}.")));
    notes.extend(measured.then(|| {
        "A measured cost includes the changes of clock and IPC, and a projected one does not.".into()
    }));
    notes.extend(found.assumptions.iter().map(|assumption| format!("{assumption}.")));
    Block::new("Projected cost on each generation", table, &notes)
}

/// On each amount of private cache that is a projection, smallest first.
fn routes(found: &Sensitivity) -> Block {
    const MOST_HOSTS: usize = 3;
    let mut hosts: Vec<_> =
        private(&found.generations).filter(|cost| cost.basis == Basis::Projected).collect();
    hosts.sort_by_key(|cost| Reverse(cost.threads));
    let mut sizes = BTreeSet::new();
    hosts.retain(|cost| sizes.insert(cost.cache_bytes) && sizes.len() <= MOST_HOSTS);
    let head: Vec<&str> =
        ["CPU", "cold"].into_iter().chain(hosts.iter().map(|host| host.title.as_str())).collect();
    let mut table = Table::new(&["route"], &head);
    for route in &found.routes {
        let on = |host: &&GenerationCost| {
            private(&route.generations).find(|cost| cost.name == host.name).map_or(ABSENT.into(), cost_cell)
        };
        table.push(
            [route.route.clone(), nanoseconds(route.warm_cpu_ns), times(route.cold_ratio)]
                .into_iter()
                .chain(hosts.iter().map(on)),
        );
    }
    Block::new(
        "Projected cost of each route",
        table,
        &[
            "For private data, under this mix of routes. A route that was too rare in the experiment is left out.",
        ],
    )
}

fn functions(found: &Sensitivity) -> Block {
    let mut table = Table::new(&["function"], &["share", "from", "to"]);
    for function in &found.functions {
        let share = function.share;
        table.push([shorten(&function.name), percent(share.value), percent(share.low), percent(share.high)]);
    }
    Block::new(
        "Time gained without cache",
        table,
        &["`cachelens flamegraph -e cache-sensitivity` draws these with their callers."],
    )
}

fn experiment(found: &Sensitivity) -> Vec<String> {
    let (rounds, latency, mut lines) = (&found.rounds, &found.latency, Vec::new());
    if let Some((cold, working_set)) = found.cold_ratio.zip(found.working_set_bytes) {
        lines.push(format!(
            "Cold ratio {}. Working set {}. Intervals are 95%.",
            times(cold),
            size(working_set)
        ));
    }
    let sizes = [
        (found.sizes.by_time, "time"),
        (found.sizes.by_fills, "fill counts"),
        (found.sizes.by_survey, "survey"),
        (found.sizes.by_pages, "pages"),
    ];
    let sizes: Vec<_> =
        sizes.iter().filter_map(|(size, by)| Some(format!("{} by {by}", bytes((*size)?)))).collect();
    lines.extend((sizes.len() > 1).then(|| format!("The working set reads {}.", sizes.join(", "))));
    lines.extend(
        found
            .threads
            .filter(|&threads| threads > 1)
            .map(|threads| format!("Sizes are for {threads} threads together.")),
    );
    lines.extend(
        found
            .host_cache_bytes
            .map(|cache| format!("This host gave the target up to {} of cache.", bytes(cache.value))),
    );
    let others = [
        (rounds.untimed, "surveyed or sampled"),
        (rounds.not_evicted, "failed to evict"),
        (rounds.target_ran, "let the target run"),
        (rounds.moved, "lost the target to another domain"),
        (rounds.records_lost, "lost records"),
        (rounds.too_few_requests, "had too few requests"),
        (rounds.unsettled, "did not settle"),
    ];
    let others: String =
        others.iter().filter(|(n, _)| *n > 0).map(|(n, why)| format!(", {n} {why}")).collect();
    lines.push(match found.method {
        Method::Evict => format!("Evictions: {} used{others}.", rounds.used),
        Method::Resctrl => format!("Cycles through the allocations: {} used{others}.", rounds.used),
    });
    lines.extend(disturbance(found));
    lines.extend(
        latency.passed_limit().then(|| "That passed --max-latency, so the experiment stopped early.".into()),
    );
    lines.into_iter().chain(found.caveats.iter().cloned()).collect()
}

pub fn disturbance(found: &Sensitivity) -> Option<String> {
    let (rounds, latency) = (&found.rounds, &found.latency);
    let paused = (rounds.paused_ns > 0.0).then(|| {
        format!(
            "The target was paused for {} in all, and for {} at most.",
            nanoseconds(rounds.paused_ns),
            nanoseconds(rounds.longest_pause_ns as f64)
        )
    });
    let slowed = latency.before_ns.zip(latency.worst_ns).map(|(before, worst)| {
        format!(
            "Its p99 latency, apart from time blocked, was {} before, and reached {}.",
            nanoseconds(before as f64),
            nanoseconds(worst as f64)
        )
    });
    [paused, slowed].into_iter().flatten().reduce(|a, b| format!("{a} {b}"))
}

pub fn published(figures: &[Published]) -> Option<Block> {
    let (mut hosts, mut names) = (Vec::new(), BTreeSet::new());
    for figure in figures {
        names.insert(&figure.figure);
        if !hosts.contains(&&figure.title) {
            hosts.push(&figure.title);
        }
    }
    let mut table = Table::new(&["figure"], &hosts);
    for name in names {
        let on = |host: &&String| figures.iter().find(|found| found.title == **host && found.figure == *name);
        table.push(
            [name.clone()]
                .into_iter()
                .chain(hosts.iter().map(|host| on(host).map_or(ABSENT.into(), |found| found.value.clone()))),
        );
    }
    let sources: BTreeSet<_> = figures.iter().map(|figure| format!("From {}.", figure.source)).collect();
    let notes: Vec<_> = sources
        .into_iter()
        .chain(["These are of other programs on real hosts. Nothing here is fitted to them.".into()])
        .collect();
    (!figures.is_empty()).then(|| Block::new("Published figures", table, &notes))
}
