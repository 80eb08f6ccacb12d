//! Single requests and single workers, which a route's histograms do not show.

use super::ids::{EventId, Pid, RouteId, Tid};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowRequest {
    /// The request's start, since the recording began.
    pub start_ns: u64,
    pub route: RouteId,
    pub pid: Pid,
    pub tid: Tid,
    pub status: Option<u16>,
    pub wall_ns: u64,
    pub cpu_ns: Option<u64>,
    pub probe_ns: u64,
    /// The time for which it was ready to run, and not running.
    pub waiting_ns: Option<u64>,
    /// What each counter counted for it.
    pub counters: BTreeMap<EventId, u64>,
}

/// Requests that a burst admitted and could not afford to wait for. The times are sums, up to that moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unfinished {
    pub requests: u64,
    pub wall_ns: u64,
    pub cpu_ns: u64,
}

/// The requests that ended on one thread in one L3 domain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerWindow {
    pub pid: Pid,
    pub tid: Tid,
    pub domain: Option<u32>,
    pub requests: u64,
    /// The requests' CPU time, without the probes' share.
    pub cpu_ns: u64,
    /// The thread's own time while it was probed, on a CPU and waiting for one.
    pub running_ns: u64,
    pub runnable_ns: Option<u64>,
}
