//! Lays out what changed between the baseline and a candidate: the routes and the functions whose CPU time
//! for a request moved, and by how much.

use super::{format_change, with_interval};
use crate::analysis::compare::{Candidate, Cause, Metric};
use crate::cost::metrics::CPU_TIME;
use crate::model::units::nanoseconds;
use crate::render::document::{Block, Table};
use crate::render::words::shorten;

/// The most routes in the table, and the most functions that the summary names.
const MAX_ROUTES: usize = 5;
const MAX_NAMED_FUNCTIONS: usize = 2;

fn signed(ns: f64) -> String {
    format!("{}{}", if ns > 0.0 { "+" } else { "" }, nanoseconds(ns))
}

fn change_ns(metric: &Metric) -> f64 {
    metric.candidate_value - metric.baseline_value
}

/// Each route's CPU time, with the largest change first.
fn route_times<'m>(metrics: &[&'m Metric]) -> Vec<(&'m str, &'m Metric)> {
    let is_cpu_time =
        |metric: &&&Metric| metric.key.name == CPU_TIME && metric.key.band.is_none() && !metric.key.outside;
    let mut routes: Vec<_> = metrics
        .iter()
        .filter(is_cpu_time)
        .filter_map(|&metric| Some((metric.key.route.as_deref()?, metric)))
        .collect();
    routes.sort_by(|(_, a), (_, b)| change_ns(b).abs().total_cmp(&change_ns(a).abs()));
    routes
}

/// Names the route and the functions whose CPU time rose most, if a route's 95% interval shows a rise. Where
/// the runs are too short to give an interval, a rise counts if some function also rose. New functions are
/// named in preference to their callers.
pub fn summary(candidate: &Candidate, metrics: &[&Metric]) -> Option<String> {
    let dearer = candidate.causes.iter().filter(|cause| cause.change_ns.value > 0.0);
    let is_dearer = |metric: &Metric| match metric.ratio.low {
        Some(low) => low > 1.0,
        None => change_ns(metric) > 0.0 && dearer.clone().next().is_some(),
    };
    let (route, metric) = route_times(metrics).into_iter().find(|(_, metric)| is_dearer(metric))?;
    let new: Vec<_> = dearer.clone().filter(|cause| cause.is_new).take(MAX_NAMED_FUNCTIONS).collect();
    let lead_in = if new.is_empty() { "The function that grew most is" } else { "New code:" };
    let named = if new.is_empty() { dearer.take(1).collect() } else { new };
    let names =
        named.iter().map(|cause| format!("{}, at {}", shorten(&cause.name), signed(cause.change_ns.value)));
    let names = names.reduce(|all, next| format!("{all}, and {next}"));
    let functions = names.map_or(String::new(), |names| format!(" {lead_in} {names} for the mean request."));
    Some(format!("{} got dearer by {} a request.{functions}", shorten(route), nanoseconds(change_ns(metric))))
}

fn routes_block(metrics: &[&Metric]) -> Block {
    let mut table = Table::new(&["route"], &["baseline", "candidate", "change", "ratio (95% interval)"]);
    for (route, metric) in route_times(metrics).into_iter().take(MAX_ROUTES) {
        let [before, after] = [metric.baseline_value, metric.candidate_value].map(nanoseconds);
        table.push([
            shorten(route),
            before,
            after,
            signed(change_ns(metric)),
            with_interval(metric.ratio, format_change),
        ]);
    }
    Block::of_table("Routes that changed most, in CPU time for a request", table)
}

fn functions_block(causes: &[Cause]) -> Block {
    let mut table =
        Table::new(&["function"], &["baseline", "candidate", "change (95% interval)"]).and(&["hottest line"]);
    for cause in causes {
        table.push([
            shorten(&cause.name),
            if cause.is_new { "not seen".into() } else { nanoseconds(cause.baseline_ns) },
            nanoseconds(cause.candidate_ns),
            with_interval(cause.change_ns, signed),
            cause.hotspot.line.clone().unwrap_or_default(),
        ]);
        for callee in &cause.callees {
            table.push([
                format!("  ↳ {}", shorten(&callee.name)),
                String::new(),
                String::new(),
                signed(callee.change_ns),
            ]);
        }
    }
    let title = "Functions that changed, with their callees, in CPU time for the mean request";
    Block::of_table(title, table.without_empty_columns())
}

pub fn blocks(candidate: &Candidate, metrics: &[&Metric]) -> [Block; 2] {
    [routes_block(metrics), functions_block(&candidate.causes)]
}
