//! Keeps a window's slowest requests.

use super::programs::types::slow_record;
use crate::model::{EventId, Pid, RouteId, SlowRequest, Tid};
use std::cmp::Reverse;
use std::collections::HashMap;

/// The requests kept for each route, which is `SLOWEST_KEPT` in `bpf/records.h`.
pub const FOR_EACH_ROUTE: usize = 3;
const IN_ALL: usize = 24;

/// `events` has the event of each meter after CPU time.
pub fn decode(
    raw: &slow_record,
    route: RouteId,
    started_ns: u64,
    events: &[EventId],
    knows_waiting: bool,
) -> SlowRequest {
    let meter = |index: usize| (raw.unknown >> index & 1 == 0).then_some(raw.values[index]);
    SlowRequest {
        start_ns: raw.start_ns.saturating_sub(started_ns),
        route,
        pid: Pid(raw.pid),
        tid: Tid(raw.tid),
        status: (100..600).contains(&raw.status).then_some(raw.status as u16),
        wall_ns: raw.wall_ns,
        cpu_ns: meter(0),
        probe_ns: raw.probe_ns.into(),
        waiting_ns: knows_waiting.then_some(raw.waiting_ns),
        counters: (1..).zip(events).filter_map(|(index, &event)| Some((event, meter(index)?))).collect(),
    }
}

/// Every route's slowest comes before any route's second, so that one slow route does not hide the rest.
pub fn choose(mut requests: Vec<SlowRequest>) -> Vec<SlowRequest> {
    requests.sort_by_key(|request| Reverse(request.wall_ns));
    let mut counts = HashMap::new();
    let rank = |request: SlowRequest| {
        (*counts.entry(request.route).and_modify(|count| *count += 1).or_insert(0), request)
    };
    let mut ranked: Vec<_> =
        requests.into_iter().map(rank).filter(|&(rank, _)| rank < FOR_EACH_ROUTE).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().take(IN_ALL).map(|(_, request)| request).collect()
}
