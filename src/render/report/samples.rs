//! Lays out the parts of a report that come from samples and counters: counter ratios, load latency, memory
//! regions, L3 domains (the CPUs that share an L3), top functions and time in LuaJIT.

use crate::analysis::{FunctionCost, Group, Loads, Report};
use crate::cost::Ratios;
use crate::cost::metrics::RATIOS;
use crate::model::LuaMode;
use crate::model::units::{count, percent};
use crate::render::document::{Block, Table};
use crate::render::words::{ABSENT, file_name, or_absent, shorten};
use std::collections::BTreeMap;

/// Returns the tables that have at least one row.
pub fn blocks(group: &Group, report: &Report) -> Vec<Block> {
    let all = [
        counter_ratios(group),
        load_latency(group),
        memory_regions(group),
        l3_domains(group, report),
        functions(&group.functions),
        luajit_modes(group, report),
    ];
    all.into_iter().filter(Block::has_rows).collect()
}

fn counter_ratios(group: &Group) -> Block {
    let metrics = Ratios::measured_in(group.routes.iter().map(|route| &route.ratios));
    let mut table = Table::new(&["route"], &metrics.iter().map(|metric| metric.heading).collect::<Vec<_>>());
    for route in group.routes.iter().filter(|_| !metrics.is_empty()) {
        table.push_named(&route.route, metrics.iter().map(|metric| route.ratios.format(metric)));
    }
    Block::new("Use of the core", table, &["MPKI is misses for each thousand instructions."])
}

fn load_latency(group: &Group) -> Block {
    let mut table = Table::new(&["route", "served from"], &["samples", "share", "mean", "p50", "p99"]);
    let routes = group.routes.iter().map(|route| (route.route.as_str(), &route.mem_latency));
    for (name, sources) in [("(all)", &group.mem_latency)].into_iter().chain(routes) {
        let mut sources: Vec<_> = sources.iter().flatten().collect();
        sources.sort_by(|(_, a), (_, b)| a.latency.p50.total_cmp(&b.latency.p50));
        for (source, Loads { latency, samples, share }) in sources {
            let cycles = [latency.mean, latency.p50, latency.p99].map(count);
            table.push(
                [name.into(), source.clone(), samples.to_string(), percent(*share)].into_iter().chain(cycles),
            );
        }
    }
    Block::new(
        "Load latency, in cycles",
        table,
        &["These are the loads that the hardware sampled, not all loads."],
    )
}

fn memory_regions(group: &Group) -> Block {
    let mut table = Table::new(&["event", "memory"], &["samples", "share"]);
    for region in &group.regions {
        table.push([
            region.event.clone(),
            region.region.clone(),
            region.samples.to_string(),
            percent(region.share),
        ]);
    }
    Block::of_table("Which memory", table)
}

fn l3_domains(group: &Group, report: &Report) -> Block {
    let mut table = Table::new(&["host", "domain"], &["miss rate", "misses per s", "miss latency"]);
    for recording in report.cost_recordings(group) {
        for l3 in &recording.l3_domains {
            let latency = l3.miss_latency.map_or(ABSENT.into(), |mean| {
                format!("{} {}", count(mean), l3.latency_unit.as_deref().unwrap_or_default())
            });
            table.push([
                recording.host.name.clone(),
                l3.domain.to_string(),
                or_absent(l3.miss_rate, percent),
                or_absent(l3.misses_per_second, count),
                latency,
            ]);
        }
    }
    Block::new("L3 domains", table, &["These count every process on the domain."])
}

fn luajit_modes(group: &Group, report: &Report) -> Block {
    let mut table = Table::new(&["recording"], &["traces", "interpreter", "C", "collector", "compiler"]);
    for recording in report.cost_recordings(group) {
        let Some(shares) = &recording.lua else { continue };
        let modes = [LuaMode::Trace, LuaMode::Interpreter, LuaMode::C, LuaMode::Gc, LuaMode::Compiler];
        table.push_named(
            file_name(&recording.file),
            modes.map(|mode| percent(*shares.get(&mode).unwrap_or(&0.0))),
        );
    }
    Block::new(
        "Time in LuaJIT",
        table,
        &["Shares of all CPU time. A helper counts with the trace or the interpreter that called it."],
    )
}

/// The mean load latency in cycles over all data sources, each weighted by its share of the loads.
fn mean_latency(sources: &BTreeMap<String, Loads>) -> f64 {
    sources.values().map(|loads| loads.share * loads.latency.mean).sum()
}

fn functions(functions: &[FunctionCost]) -> Block {
    type Cell = Box<dyn Fn(&FunctionCost) -> Option<String>>;
    let mut columns: Vec<(&str, Cell)> = Vec::new();
    for metric in RATIOS {
        columns.push((metric.heading, Box::new(move |function| function.ratios.format(metric))));
    }
    columns.push(("L3 misses a request", Box::new(|function| function.l3_misses_per_request.map(count))));
    columns.push((
        "load cycles",
        Box::new(|function| function.mem_latency.as_ref().map(mean_latency).map(count)),
    ));
    columns.retain(|(_, cell)| functions.iter().any(|function| cell(function).is_some()));

    let events = functions.iter().take(1).flat_map(|function| function.events.keys());
    let mut head: Vec<String> = events.flat_map(|event| [format!("{event} self"), "total".into()]).collect();
    head.extend(columns.iter().map(|(heading, _)| heading.to_string()));
    let mut table = Table::new(&["function"], &head);
    for function in functions {
        let shares = function.events.values().flat_map(|share| [percent(share.own), percent(share.total)]);
        let rest = columns.iter().map(|(_, cell)| cell(function));
        table.push_named(&shorten(&function.name), shares.map(Some).chain(rest));
    }
    Block::of_table("Innermost functions, by event", table)
}
