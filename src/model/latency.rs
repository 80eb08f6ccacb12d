//! Holds figures for single requests and single worker threads, which the histograms of a route (a class of
//! requests) do not show. The probes are the uprobes that time each request.

use super::ids::{EventId, Pid, RouteId, Tid};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// One of a route's slowest requests in about a second of a recording.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowRequest {
    /// The request's start, since the recording began.
    pub start_ns: u64,
    pub route: RouteId,
    pub pid: Pid,
    pub tid: Tid,
    /// The HTTP status of the response, where the probes can read it.
    pub status: Option<u16>,
    pub wall_ns: u64,
    pub cpu_ns: Option<u64>,
    /// The CPU time that the probes added to the request.
    pub probe_ns: u64,
    /// The time for which the request was ready to run, and not running.
    pub waiting_ns: Option<u64>,
    /// The count of each counted event during the request.
    pub counters: BTreeMap<EventId, u64>,
}

/// Requests that were still in flight at the end of a burst, which is a short period with the probes
/// attached. The times are sums over those requests, up to the end of the burst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unfinished {
    pub requests: u64,
    pub wall_ns: u64,
    pub cpu_ns: u64,
}

/// The requests that ended on one thread in one L3 domain, in about a second of a recording.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerWindow {
    pub pid: Pid,
    pub tid: Tid,
    /// The id of the L3 domain, which is a set of CPUs that share an L3 cache.
    pub domain: Option<u32>,
    pub requests: u64,
    /// The requests' CPU time, without the probes' share.
    pub cpu_ns: u64,
    /// The thread's time on a CPU while it was probed, in requests or not.
    pub running_ns: u64,
    /// The thread's time waiting for a CPU while it was probed.
    pub runnable_ns: Option<u64>,
}
