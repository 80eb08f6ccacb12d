//! Lays out the parts of a report that come from `cachelens sensitivity`, which measures how a request's cost
//! depends on cache and projects that cost onto each generation (model of server).
//!
//! The experiment has two parts. The watch puts hardware watchpoints on sampled cache lines, to find the miss
//! curve. Rounds take cache away, by eviction or by resctrl, to time a miss. The cold ratio is a request's
//! CPU time with its cache taken away, over its usual CPU time.

use super::cpu::blame_table;
use super::hosts::{marked_title, newest};
use super::{data, load};
use crate::analysis::{Basis, GenerationCost, Group, MissCostSource, Sensitivity, WatchSummary, answers};
use crate::model::Method;
use crate::model::units::{bytes, count, nanoseconds, serde_name};
use crate::profiles::{Published, Sharing};
use crate::render::document::{Block, Table};
use crate::render::words::{ABSENT, elide, size, times, whole_percent, with_range};
use std::cmp::Reverse;
use std::collections::BTreeSet;

fn cost_cell(cost: &GenerationCost) -> String {
    match (cost.basis, cost.cost_ratio) {
        (Basis::Projected, Some(ratio)) => times(ratio),
        (Basis::Bound, Some(ratio)) => format!("at most {:.2}×", ratio.high),
        (_, None) => "below the curve".into(),
    }
}

pub fn blocks(sensitivity: &Sensitivity) -> Vec<Block> {
    let tables = [
        generations_block(sensitivity),
        load::generations_block(sensitivity),
        routes_block(sensitivity),
        data::full_block(sensitivity),
        data::contention_block(sensitivity),
        culprits_block(sensitivity, usize::MAX),
    ];
    let tables = tables.into_iter().filter(Block::has_rows);
    [Block::of_notes("Cache sensitivity", &experiment_notes(sensitivity))].into_iter().chain(tables).collect()
}

/// The overview of a lone group. Where sharing was not measured, its last column says how much that could help.
fn overview_of_one(hosts: &[&GenerationCost], costs: &[GenerationCost]) -> Table {
    let head = ["thread's cache", "over this host", "over its predecessor", "over host, if shared"];
    let mut table = Table::new(&["generation"], &head);
    for host in hosts {
        let if_shared = costs.iter().find(|cost| cost.name == host.name && cost.sharing == Sharing::Shared);
        let cells = [
            Some(bytes(host.cache_bytes as f64)),
            Some(cost_cell(host)),
            host.over_predecessor.as_ref().map(|over| times(over.cost_ratio)),
            if_shared.filter(|_| host.sharing == Sharing::Private).map(cost_cell),
        ];
        table.push_named(&marked_title(host), cells.map(Option::unwrap_or_default));
    }
    table
}

fn overview_note(hosts: &[&GenerationCost], all: &[&[GenerationCost]]) -> String {
    let measured =
        all.iter().filter(|costs| answers(costs).any(|cost| cost.sharing == Sharing::Measured)).count();
    let sharing = match measured {
        0 => "if threads share no data",
        _ if measured == all.len() => "with sharing as measured",
        _ => "with any sharing measured",
    };
    let footnote =
        if hosts.iter().any(|host| host.unconfirmed) { " * has an unconfirmed cache size." } else { "" };
    format!("Modelled, {sharing}. Ranges are 95% intervals.{footnote}")
}

/// A small table of the projected cost on each generation, with a column for each group. A lone group also
/// gets its cost over each predecessor.
pub fn generations_overview(all: &[Group], max_rows: usize) -> Vec<Block> {
    /// More columns than this would not fit a terminal.
    const MAX_GROUPS: usize = 3;
    let projections =
        all.iter().filter_map(|group| Some((group, &group.sensitivity.as_ref()?.generations[..])));
    let projections: Vec<_> = projections.filter(|(_, costs)| !costs.is_empty()).collect();
    let block = |groups: &[(&Group, &[GenerationCost])]| {
        let hosts = newest(groups[0].1, max_rows);
        let (title, table) = if all.len() == 1 {
            ("Projected CPU time of a request", overview_of_one(&hosts, groups[0].1))
        } else {
            let names = groups.iter().map(|(group, _)| elide(super::name(group, all), 70 / groups.len()));
            let mut table = Table::new(&["generation"], &Vec::from_iter(names));
            for host in &hosts {
                let cells =
                    groups.iter().map(|(_, costs)| answers(costs).find(|cost| cost.name == host.name));
                table.push_named(&marked_title(host), cells.map(|cost| cost.map(cost_cell)));
            }
            ("Projected CPU time of a request, over that as recorded", table)
        };
        let note = overview_note(&hosts, &Vec::from_iter(groups.iter().map(|(_, costs)| *costs)));
        Block::new(title, table.without_empty_columns(), &[note])
    };
    projections.chunks(MAX_GROUPS).map(block).collect()
}

fn rate_cell(cost: &GenerationCost) -> Option<String> {
    let rate = cost.requests_per_second?;
    Some(match cost.basis {
        Basis::Projected if count(rate.low) == count(rate.high) => count(rate.value),
        Basis::Projected => format!("{} to {}", count(rate.low), count(rate.high)),
        Basis::Bound => format!("at least {}", count(rate.low)),
    })
}

fn generations_block(sensitivity: &Sensitivity) -> Block {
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
    let has_values =
        |(_, cell): &(&str, Cell)| sensitivity.generations.iter().any(|cost| cell(cost).is_some());
    let (head, cells): (Vec<&str>, Vec<Cell>) = all_columns.into_iter().filter(has_values).unzip();
    let mut table = Table::new(&["generation", "hot data"], &head);
    let mut costs: Vec<_> = sensitivity.generations.iter().collect();
    costs.sort_by_key(|cost| {
        (cost.sharing != Sharing::Measured, cost.sharing == Sharing::Shared, Reverse(cost.threads))
    });
    for cost in costs {
        let figures = cells.iter().map(|cell| cell(cost).unwrap_or(ABSENT.into()));
        table.push([marked_title(cost), serde_name(cost.sharing)].into_iter().chain(figures));
    }
    let measured = sensitivity.generations.iter().any(|cost| cost.measured_ratio.is_some());
    let mut notes = vec!["Cache is one thread's L2 and L3, if its hot data is shared as measured, is its own, or is shared by all. * rests on an unconfirmed figure.".into()];
    notes.extend(sensitivity.watch.as_ref().map(|_| {
        "Cost is a request's CPU time over that on this host. Misses are for a request, and come from the miss curve: none was counted.".into()
    }));
    let reasons: BTreeSet<_> =
        sensitivity.generations.iter().filter_map(|cost| cost.reason.as_ref()).collect();
    notes.extend(reasons.into_iter().map(|why| format!("Where there is only a bound, {why}.")));
    notes.extend(measured.then(|| {
        "A measured cost includes the changes of clock and IPC, and a projected one does not.".into()
    }));
    notes.extend(sensitivity.assumptions.iter().map(|assumption| format!("{assumption}.")));
    Block::new("Projected cost on each generation", table, &notes)
}

/// Tabulates each route's projected cost on the generations with the most threads, one for each distinct size
/// of a thread's cache.
fn routes_block(sensitivity: &Sensitivity) -> Block {
    /// Each generation is a wide column, so more than this would not fit a terminal.
    const MAX_GENERATIONS: usize = 3;
    let mut hosts: Vec<_> =
        answers(&sensitivity.generations).filter(|cost| cost.basis == Basis::Projected).collect();
    hosts.sort_by_key(|cost| Reverse(cost.threads));
    let mut sizes = BTreeSet::new();
    hosts.retain(|cost| sizes.insert(cost.cache_bytes) && sizes.len() <= MAX_GENERATIONS);
    let cold_head = sensitivity.cold_ratio.map(|_| "cold");
    let head: Vec<&str> =
        ["CPU"].into_iter().chain(cold_head).chain(hosts.iter().map(|host| host.title.as_str())).collect();
    let mut table = Table::new(&["route"], &head);
    for route in &sensitivity.routes {
        let cost_on = |host: &&GenerationCost| {
            answers(&route.generations).find(|cost| cost.name == host.name).map(cost_cell)
        };
        let cold = cold_head.map(|_| route.cold_ratio.map(times));
        let cpu = [Some(nanoseconds(route.warm_cpu_ns))];
        table.push_named(&route.route, cpu.into_iter().chain(cold).chain(hosts.iter().map(cost_on)));
    }
    Block::new(
        "Projected cost of each route",
        table,
        &[
            "With data shared as in the overview, under this mix of routes. A route that was too rare in the experiment is left out.",
        ],
    )
}

pub fn culprits_block(sensitivity: &Sensitivity, max_rows: usize) -> Block {
    let functions = sensitivity.functions.iter().take(max_rows);
    let rows = functions.map(|found| (&*found.name, with_range(found.share, whole_percent), &found.hotspot));
    Block::of_table("Code to blame for the time that depends on cache", blame_table(rows))
}

fn watch_notes(watch: &WatchSummary) -> impl Iterator<Item = String> {
    let source = match watch.miss_cost_source {
        MissCostSource::Evictions => "by the time that evictions added",
        MissCostSource::Resctrl => "by the time that fewer ways of L3 added",
        MissCostSource::Stalls => "by the cycles stalled on memory",
        MissCostSource::Latency => "judged by this host's memory latency alone",
    };
    let throttling_note = (watch.rested_ns > 0).then(|| {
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
    .chain(throttling_note)
}

/// The sentences that give the experiment's results, how they were obtained, and their caveats.
fn experiment_notes(sensitivity: &Sensitivity) -> Vec<String> {
    let rounds = &sensitivity.rounds;
    let latency = &sensitivity.latency;
    let mut lines = Vec::new();
    if let Some(working_set) = sensitivity.working_set_bytes {
        let cold =
            sensitivity.cold_ratio.map_or(String::new(), |cold| format!("Cold ratio {}. ", times(cold)));
        lines.push(format!("{cold}Working set {}. Intervals are 95%.", size(working_set)));
    }
    lines.extend(sensitivity.private_bytes.zip(sensitivity.shared_bytes).map(|(private, shared)| {
        format!("A thread has {} of it to itself, and shares {}.", size(private), size(shared))
    }));
    lines.extend(sensitivity.watch.iter().flat_map(watch_notes));
    let sizes = [
        (sensitivity.sizes.by_time, "time"),
        (sensitivity.sizes.by_fills, "fill counts"),
        (sensitivity.sizes.by_survey, "survey"),
        (sensitivity.sizes.by_pages, "pages"),
    ];
    let sizes: Vec<_> =
        sizes.iter().filter_map(|(size, method)| Some(format!("{} by {method}", bytes((*size)?)))).collect();
    lines.extend((sizes.len() > 1).then(|| format!("The working set reads {}.", sizes.join(", "))));
    lines.extend(
        sensitivity
            .threads
            .filter(|&threads| threads > 1)
            .map(|threads| format!("Sizes are for {threads} threads together.")),
    );
    lines.extend(sensitivity.host_cache_bytes.map(|cache| match sensitivity.watch {
        Some(_) => format!("This host kept about {} of it in cache.", bytes(cache.value)),
        None => format!("This host gave the target up to {} of cache.", bytes(cache.value)),
    }));
    let unused_rounds = [
        (rounds.untimed, "sampled instead"),
        (rounds.not_evicted, "failed to evict"),
        (rounds.target_ran, "let the target run"),
        (rounds.moved, "lost the target to another domain"),
        (rounds.cut_short, "cut short"),
        (rounds.records_lost, "lost records"),
        (rounds.too_few_requests, "had too few requests"),
        (rounds.unsettled, "did not settle"),
    ];
    let unused_rounds: String = unused_rounds
        .iter()
        .filter(|(rounds_count, _)| *rounds_count > 0)
        .map(|(rounds_count, why)| format!(", {rounds_count} {why}"))
        .collect();
    if rounds.paused_ns > 0.0 || sensitivity.method == Method::Evict {
        lines.push(format!("Evictions: {} used{unused_rounds}.", rounds.used));
    } else if rounds.used > 0 || !unused_rounds.is_empty() || sensitivity.method == Method::Resctrl {
        lines.push(format!("Cycles through the allocations: {} used{unused_rounds}.", rounds.used));
    }
    lines.extend(describe_disturbance(sensitivity));
    lines.extend(latency.reached_limit().then(|| "The experiment stopped early, at --max-latency.".into()));
    lines.into_iter().chain(sensitivity.caveats.iter().cloned()).collect()
}

/// States how long the experiment paused the profiled program, and what that did to its p99 latency.
pub fn describe_disturbance(sensitivity: &Sensitivity) -> Option<String> {
    let (rounds, latency) = (&sensitivity.rounds, &sensitivity.latency);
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

/// Tabulates the figures that others have published for each generation, with their sources.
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
        let figure_on =
            |host: &&String| figures.iter().find(|entry| entry.title == **host && entry.figure == *name);
        table.push_named(name, hosts.iter().map(|host| figure_on(host).map(|entry| entry.value.clone())));
    }
    let sources: BTreeSet<_> = figures.iter().map(|figure| format!("From {}.", figure.source)).collect();
    let notes: Vec<_> = sources
        .into_iter()
        .chain(["These are of other programs on real hosts. Nothing here is fitted to them.".into()])
        .collect();
    (!figures.is_empty()).then(|| Block::new("Published figures", table, &notes))
}
