//! Decodes the slow requests that BPF sends, and picks those to keep for each window (about a second of a
//! recording).

use super::programs::types::slow_record;
use crate::model::{EventId, Pid, RouteId, SlowRequest, Tid};
use std::cmp::Reverse;
use std::collections::HashMap;

/// The most requests kept for each route (class of requests). It must equal `SLOWEST_KEPT` in
/// `bpf/shared/limits.h`.
pub const KEPT_PER_ROUTE: usize = 3;
/// The most requests kept for a window, over all routes. More would cover more routes, but enlarge every
/// window in the file.
const KEPT_PER_WINDOW: usize = 24;

/// Decodes a slow request. `raw.values` holds its CPU time and then its count of each of `events`.
pub fn decode(
    raw: &slow_record,
    route: RouteId,
    started_ns: u64,
    events: &[EventId],
    has_run_delay: bool,
) -> SlowRequest {
    let value_if_known = |index: usize| (raw.unknown >> index & 1 == 0).then_some(raw.values[index]);
    SlowRequest {
        start_ns: raw.start_ns.saturating_sub(started_ns),
        route,
        pid: Pid(raw.pid),
        tid: Tid(raw.tid),
        status: (100..600).contains(&raw.status).then_some(raw.status as u16),
        wall_ns: raw.wall_ns,
        cpu_ns: value_if_known(0),
        probe_ns: raw.probe_ns.into(),
        waiting_ns: has_run_delay.then_some(raw.waiting_ns),
        counters: (1..)
            .zip(events)
            .filter_map(|(index, &event)| Some((event, value_if_known(index)?)))
            .collect(),
    }
}

/// Picks the requests to keep. Every route's slowest comes before any route's second slowest, so that one
/// slow route does not hide the rest.
pub fn choose(mut requests: Vec<SlowRequest>) -> Vec<SlowRequest> {
    requests.sort_by_key(|request| Reverse(request.wall_ns));
    let mut counts = HashMap::new();
    let rank = |request: SlowRequest| {
        (*counts.entry(request.route).and_modify(|count| *count += 1).or_insert(0), request)
    };
    let mut ranked: Vec<_> =
        requests.into_iter().map(rank).filter(|&(rank, _)| rank < KEPT_PER_ROUTE).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().take(KEPT_PER_WINDOW).map(|(_, request)| request).collect()
}
