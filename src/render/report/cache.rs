//! The parts of a report that come from a cache experiment.

use crate::analysis::{Basis, GenerationCost, MissCostSource, Sensitivity, WatchSummary};
use crate::model::Method;
use crate::model::units::{bytes, count, nanoseconds, percent};
use crate::profiles::{Published, Sharing};
use crate::render::document::{Block, Table};
use crate::render::words::{ABSENT, shorten, size, times, with_range};
use std::cmp::Reverse;
use std::collections::BTreeSet;

pub(super) fn private(generations: &[GenerationCost]) -> impl Iterator<Item = &GenerationCost> {
    generations.iter().filter(|cost| cost.sharing == Sharing::Private)
}

fn cost_cell(cost: &GenerationCost) -> String {
    match (cost.basis, cost.cost_ratio) {
        (Basis::Projected, Some(ratio)) => times(ratio),
        (Basis::Bound, Some(ratio)) => format!("at most {:.2}×", ratio.high),
        (_, None) => "below the curve".into(),
    }
}

pub fn blocks(found: &Sensitivity) -> Vec<Block> {
    let tables = [generations(found), routes(found), functions(found)];
    let tables = tables.into_iter().filter(Block::has_rows);
    [Block::of_notes("Cache sensitivity", &experiment(found))].into_iter().chain(tables).collect()
}

fn rate_cell(cost: &GenerationCost) -> Option<String> {
    let rate = cost.requests_per_second?;
    Some(match cost.basis {
        Basis::Projected if count(rate.low) == count(rate.high) => count(rate.value),
        Basis::Projected => format!("{} to {}", count(rate.low), count(rate.high)),
        Basis::Bound => format!("at least {}", count(rate.low)),
    })
}

fn generations(found: &Sensitivity) -> Block {
    type Cell = fn(&GenerationCost) -> Option<String>;
    let all_columns: [(&str, Cell); 6] = [
        ("cache", |cost| Some(bytes(cost.cache_bytes as f64))),
        ("cost", |cost| Some(cost_cell(cost))),
        ("modelled misses", |cost| {
            Some(with_range(cost.misses_per_request?, |misses| count(misses.round())))
        }),
        ("over its predecessor", |cost| cost.over_predecessor.as_ref().map(|over| times(over.cost_ratio))),
        ("requests per s", rate_cell),
        ("measured", |cost| cost.measured_ratio.map(|ratio| format!("{ratio:.2}×"))),
    ];
    let has_values = |(_, cell): &(&str, Cell)| found.generations.iter().any(|cost| cell(cost).is_some());
    let (head, cells): (Vec<&str>, Vec<Cell>) = all_columns.into_iter().filter(has_values).unzip();
    let mut table = Table::new(&["generation", "hot data"], &head);
    let mut costs: Vec<_> = found.generations.iter().collect();
    costs.sort_by_key(|cost| (cost.sharing != Sharing::Private, Reverse(cost.threads)));
    for cost in costs {
        let title = format!("{}{}", cost.title, if cost.unconfirmed { " *" } else { "" });
        let sharing = if cost.sharing == Sharing::Private { "private" } else { "shared" };
        let figures = cells.iter().map(|cell| cell(cost).unwrap_or(ABSENT.into()));
        table.push([title, sharing.into()].into_iter().chain(figures));
    }
    let measured = found.generations.iter().any(|cost| cost.measured_ratio.is_some());
    let mut notes = vec!["Cache is one thread's L2 and L3, if its hot data is its own or shared by all. * rests on an unconfirmed figure.".into()];
    notes.extend(found.watch.as_ref().map(|_| {
        "Cost is a request's CPU time over that on this host. Misses are for a request, and come from the miss curve: none was counted.".into()
    }));
    let reasons: BTreeSet<_> = found.generations.iter().filter_map(|cost| cost.reason.as_ref()).collect();
    notes.extend(reasons.into_iter().map(|why| format!("Where there is only a bound, {why}.")));
    notes.extend(measured.then(|| {
        "A measured cost includes the changes of clock and IPC, and a projected one does not.".into()
    }));
    notes.extend(found.assumptions.iter().map(|assumption| format!("{assumption}.")));
    Block::new("Projected cost on each generation", table, &notes)
}

/// Each route's cost on the densest generations, one for each amount of private cache.
fn routes(found: &Sensitivity) -> Block {
    const MOST_HOSTS: usize = 3;
    let mut hosts: Vec<_> =
        private(&found.generations).filter(|cost| cost.basis == Basis::Projected).collect();
    hosts.sort_by_key(|cost| Reverse(cost.threads));
    let mut sizes = BTreeSet::new();
    hosts.retain(|cost| sizes.insert(cost.cache_bytes) && sizes.len() <= MOST_HOSTS);
    let cold_head = found.cold_ratio.map(|_| "cold");
    let head: Vec<&str> =
        ["CPU"].into_iter().chain(cold_head).chain(hosts.iter().map(|host| host.title.as_str())).collect();
    let mut table = Table::new(&["route"], &head);
    for route in &found.routes {
        let on = |host: &&GenerationCost| {
            private(&route.generations).find(|cost| cost.name == host.name).map(cost_cell)
        };
        let cold = cold_head.map(|_| route.cold_ratio.map(times));
        let cpu = [Some(nanoseconds(route.warm_cpu_ns))];
        table.push_named(&route.route, cpu.into_iter().chain(cold).chain(hosts.iter().map(on)));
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
        "Code whose time depends on cache",
        table,
        &["`cachelens flamegraph -e cache-sensitivity` draws these with their callers."],
    )
}

fn watch(watch: &WatchSummary) -> impl Iterator<Item = String> {
    let source = match watch.miss_cost_source {
        MissCostSource::Evictions => "by the time that evictions added",
        MissCostSource::Resctrl => "by the time that fewer ways of L3 added",
        MissCostSource::Stalls => "by the cycles stalled on memory",
        MissCostSource::Latency => "judged by this host's memory latency alone",
    };
    let rested = (watch.rested_ns > 0).then(|| {
        format!(
            "The watch rested for {}, to stay within --max-overhead.",
            nanoseconds(watch.rested_ns as f64)
        )
    });
    [
        format!(
            "{} lines of {} resident were watched, and {} were touched. Threads watched: {}. Sizes are for one thread, with about {} of code.",
            watch.lines,
            bytes(watch.resident_bytes),
            watch.touched_lines,
            watch.threads,
            bytes(watch.code_bytes.value)
        ),
        format!("A miss costs {}, {source}.", with_range(watch.miss_cost_ns, nanoseconds)),
    ]
    .into_iter()
    .chain(rested)
}

fn experiment(found: &Sensitivity) -> Vec<String> {
    let rounds = &found.rounds;
    let latency = &found.latency;
    let mut lines = Vec::new();
    if let Some(working_set) = found.working_set_bytes {
        let cold = found.cold_ratio.map_or(String::new(), |cold| format!("Cold ratio {}. ", times(cold)));
        lines.push(format!("{cold}Working set {}. Intervals are 95%.", size(working_set)));
    }
    lines.extend(found.watch.iter().flat_map(watch));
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
    lines.extend(found.host_cache_bytes.map(|cache| match found.watch {
        Some(_) => format!("This host kept about {} of it in cache.", bytes(cache.value)),
        None => format!("This host gave the target up to {} of cache.", bytes(cache.value)),
    }));
    let others = [
        (rounds.untimed, "sampled instead"),
        (rounds.not_evicted, "failed to evict"),
        (rounds.target_ran, "let the target run"),
        (rounds.moved, "lost the target to another domain"),
        (rounds.records_lost, "lost records"),
        (rounds.too_few_requests, "had too few requests"),
        (rounds.unsettled, "did not settle"),
    ];
    let others: String =
        others.iter().filter(|(n, _)| *n > 0).map(|(n, why)| format!(", {n} {why}")).collect();
    if rounds.paused_ns > 0.0 || found.method == Method::Evict {
        lines.push(format!("Evictions: {} used{others}.", rounds.used));
    } else if rounds.used > 0 || !others.is_empty() || found.method == Method::Resctrl {
        lines.push(format!("Cycles through the allocations: {} used{others}.", rounds.used));
    }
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
        table.push_named(name, hosts.iter().map(|host| on(host).map(|found| found.value.clone())));
    }
    let sources: BTreeSet<_> = figures.iter().map(|figure| format!("From {}.", figure.source)).collect();
    let notes: Vec<_> = sources
        .into_iter()
        .chain(["These are of other programs on real hosts. Nothing here is fitted to them.".into()])
        .collect();
    (!figures.is_empty()).then(|| Block::new("Published figures", table, &notes))
}
