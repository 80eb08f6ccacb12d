//! Lays out where the CPU time goes, as parts that sum to 100%, and the code to blame for it. A culprit is a
//! function, counted with the library and kernel code that it calls.

use crate::analysis::{Bottleneck, CpuPart, Culprit, Group, Hotspot, RouteCost, Work};
use crate::model::Event;
use crate::model::units::{count, nanoseconds, percent};
use crate::render::document::{Block, Table};
use crate::render::words::{or_absent, shorten, whole_percent};

const BLAME_NOTE: &str = "Library and kernel time counts with the function that called for it.";

pub fn bottleneck_label(bottleneck: Bottleneck) -> &'static str {
    match bottleneck {
        Bottleneck::Computing => "computing",
        Bottleneck::MissingCache => "missing cache",
        Bottleneck::WaitingForCpu => "waiting for a CPU",
        Bottleneck::Queued => "queued in worker",
        Bottleneck::Blocked => "blocked",
    }
}

pub fn work_name(work: &Work) -> &str {
    match work {
        Work::Route(name) => name,
        Work::Handshakes => "TLS handshakes",
        Work::Streams => "TCP and UDP streams",
        Work::Quic => "QUIC packets",
        Work::Collection => "garbage collection",
        Work::Rest => "the rest",
    }
}

/// The first culprit, if its lead over the second is more than twice the sampling error.
pub fn clear_leader(culprits: &[Culprit]) -> Option<&Culprit> {
    let [first, second] = [0, 1].map(|rank| culprits.get(rank).map_or(0.0, |culprit| culprit.samples as f64));
    culprits.first().filter(|_| first - second > 2.0 * (first + second).sqrt())
}

/// Names a function in a sentence, with its callee if that has most of its time.
pub fn describe_culprit(culprit: &Culprit) -> String {
    let callee = culprit.hotspot.callee.as_ref().filter(|(_, share)| *share > 0.5);
    shorten(&culprit.name) + &callee.map_or(String::new(), |(name, _)| format!(", on {}", shorten(name)))
}

/// Rounds shares that sum to 1 to tenths of a per cent that sum to 100%. The largest takes up the difference.
pub fn percentages(shares: &[f64]) -> Vec<String> {
    let mut tenths: Vec<f64> = shares.iter().map(|share| (1000.0 * share).round()).collect();
    let excess = tenths.iter().sum::<f64>() - (1000.0 * shares.iter().sum::<f64>()).round();
    if let Some(largest) = tenths.iter_mut().max_by(|a, b| a.total_cmp(b)) {
        *largest -= excess;
    }
    tenths.into_iter().map(|tenths| percent(tenths / 1000.0)).collect()
}

/// The parts that get a row of their own, and the routes beyond the first `max_routes`.
pub fn split_parts(parts: &[CpuPart], max_routes: usize) -> (Vec<&CpuPart>, Vec<&CpuPart>) {
    let is_route = |part: &CpuPart| matches!(part.work, Work::Route(_));
    // A row for one other route might as well name it.
    let routes = parts.iter().filter(|part| is_route(part)).count();
    let mut room = if routes == max_routes.saturating_add(1) { routes } else { max_routes };
    parts.iter().partition(|part| {
        let has_row = !is_route(part) || room > 0;
        room -= usize::from(is_route(part) && has_row);
        has_row
    })
}

/// A route's p99 latency, if enough requests lie beyond it.
pub fn p99_ns(cost: &RouteCost) -> Option<f64> {
    cost.latency_ns("p99")
}

/// Tabulates the parts of the CPU time, with a request's cost for those that are routes. `whole` names a
/// first row that stands for all of them.
pub fn parts_table(group: &Group, max_routes: usize, whole: Option<&str>) -> Table {
    let has_misses = group.routes.iter().any(|cost| cost.net(Event::L3_MISSES).is_some());
    let head =
        ["share", "per s", "CPU each", "p99 latency"].into_iter().chain(has_misses.then_some("L3 misses"));
    let mut table = Table::new(&["spent on"], &Vec::from_iter(head)).and(&["mostly"]);
    let figures = |cost: &RouteCost| {
        let timed =
            [count(cost.request_rate), nanoseconds(cost.net_cpu_ns()), or_absent(p99_ns(cost), nanoseconds)];
        let misses = has_misses.then(|| or_absent(cost.net(Event::L3_MISSES), count));
        timed.into_iter().chain(misses).chain(cost.bottleneck.map(|found| bottleneck_label(found).into()))
    };
    if let Some(name) = whole {
        table.push([name.into(), percent(1.0)]);
    }
    let (shown, others) = split_parts(&group.breakdown.parts, max_routes);
    let others_share = others.iter().fold(0.0, |share, part| share + part.share);
    let mut shares =
        percentages(&Vec::from_iter(shown.iter().map(|part| part.share).chain([others_share]))).into_iter();
    for (part, share) in shown.iter().zip(&mut shares) {
        let cost =
            group.routes.iter().find(|cost| matches!(&part.work, Work::Route(name) if *name == cost.route));
        table.push(
            [work_name(&part.work).into(), share].into_iter().chain(cost.into_iter().flat_map(figures)),
        );
    }
    if !others.is_empty() {
        table.push([format!("{} other routes", others.len())].into_iter().chain(shares));
    }
    table
}

/// Returns `None` where nothing divides the CPU time, as with a program whose requests are not known.
pub fn parts_block(group: &Group, title: &str, max_routes: usize) -> Option<Block> {
    let is_divided = group.breakdown.parts.iter().any(|part| part.work != Work::Rest);
    is_divided.then(|| Block::of_table(title, parts_table(group, max_routes, None)))
}

/// Tabulates functions, each given as its name, its share and where its time goes. A column that would be
/// empty is left out.
pub fn blame_table<'c>(rows: impl Iterator<Item = (&'c str, String, &'c Hotspot)>) -> Table {
    let mut table = Table::new(&["function"], &["share"]).and(&["hottest line", "of which"]);
    for (name, share, Hotspot { line, callee }) in rows {
        let callee =
            callee.as_ref().map(|(name, share)| format!("{} {}", whole_percent(*share), shorten(name)));
        table.push([shorten(name), share, line.clone().unwrap_or_default(), callee.unwrap_or_default()]);
    }
    table.without_empty_columns()
}

pub fn culprit_table(culprits: &[Culprit], max_rows: usize) -> Table {
    blame_table(
        culprits.iter().take(max_rows).map(|found| (&*found.name, percent(found.share), &found.hotspot)),
    )
}

/// Tabulates the culprits, which were found in `samples` samples, or else says why none is named.
pub fn culprits_block(title: &str, culprits: &[Culprit], samples: u64, max_rows: usize) -> Block {
    let note = match culprits {
        [] => format!(
            "No function has enough of the {samples} samples to be named. Record for longer, or raise -F."
        ),
        _ => format!("From {samples} samples. {BLAME_NOTE}"),
    };
    Block::new(title, culprit_table(culprits, max_rows), &[note])
}

#[cfg(test)]
mod tests {
    #[test]
    fn rounded_shares_still_sum_to_the_whole() {
        assert_eq!(super::percentages(&[1.0 / 3.0; 3]), ["33.3%", "33.3%", "33.4%"]);
    }
}
