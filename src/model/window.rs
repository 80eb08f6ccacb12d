//! Defines a window, which holds the counts of about one second of a recording.
//!
//! Uprobes (the probes) time the target's requests. To limit overhead, they may be attached only for short
//! periods, called bursts. A route is a class of requests, usually named by the first segment of the path.
//!
//! The field names are the file format: add a field with `#[serde(default)]`, and never rename one.

use super::{
    Blocker, Conditions, EventId, Histogram, L3Traffic, Loss, PeerWaits, RouteId, SlowRequest, Stall,
    Unfinished, Witness, WorkerWindow,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// All that was counted in about one second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// The window's start, since the recording began.
    pub start_ns: u64,
    pub duration_ns: u64,
    /// The time in which new requests were accepted for measurement, multiplied by the share of the workers
    /// that were probed.
    pub probed_ns: u64,
    /// The time spent waiting for the first traffic, which `probed_ns` leaves out.
    #[serde(default)]
    pub idle_ns: u64,
    pub probe_hits: u64,
    /// The estimated CPU time of all the probe hits.
    pub probe_ns: u64,
    /// The time in the BPF sampling program, without the interrupts that ran it.
    pub sampling_ns: u64,
    /// The target's CPU time, by the scheduler's count.
    pub target_cpu_ns: Option<u64>,
    /// The time that a hypervisor took from the target's running threads, at the whole host's rate.
    #[serde(default)]
    pub stolen_ns: Option<u64>,
    /// The CPU time of the cachelens process.
    pub own_cpu_ns: Option<u64>,
    /// The busy share of all the host's CPUs.
    pub utilisation: Option<f64>,
    pub losses: BTreeMap<Loss, u64>,
    /// The number of samples lost, by event.
    pub dropped_samples: BTreeMap<EventId, u64>,
    pub routes: BTreeMap<RouteId, RouteWindow>,
    /// The traffic of each L3 cache, by the id of its domain (the CPUs that share it).
    pub l3: BTreeMap<u32, L3Traffic>,
    #[serde(default)]
    pub indirect: Option<EstimatedOverhead>,
    /// The slowest few requests of each route.
    #[serde(default)]
    pub slowest: Vec<SlowRequest>,
    /// The requests that were still in flight when their burst ended. Without bursts, these are the requests
    /// that had waited for long when the probes were detached. Requests that died with their process are
    /// among them too.
    #[serde(default)]
    pub unfinished: BTreeMap<RouteId, Unfinished>,
    #[serde(default)]
    pub workers: Vec<WorkerWindow>,
    #[serde(default)]
    pub conditions: Conditions,
    /// The times that one request held its worker for so long that the others waited.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stalls: Vec<Stall>,
    /// The waits for each upstream server, by its address.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub peers: BTreeMap<String, PeerWaits>,
    /// Independent counts against which the accounting of requests is checked, or `None` if none were taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub witness: Option<Witness>,
    /// Whether an experiment took cache from the target in this window.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disturbed: bool,
}

impl Window {
    /// The window's CPU utilisation in steps of 5%, from 0 to 19. No step straddles the 30% and 60%
    /// boundaries between the bands in which latency is compared.
    pub fn load_level(&self) -> Option<u8> {
        self.utilisation.map(|share| (share * 20.0).clamp(0.0, 19.0) as u8)
    }

    /// The requests that were timed, or were still in flight when their burst ended.
    pub fn requests_seen(&self) -> u64 {
        let timed = self.routes.values().map(|route| route.requests);
        timed.chain(self.unfinished.values().map(|route| route.requests)).sum()
    }

    /// Whether most requests' paths were unreadable, as happens when the proxy's profile has a wrong struct
    /// offset. The paths that were read may then be wrong too. The thresholds are a judgement, set so that a
    /// few malformed requests do not raise the alarm.
    pub fn has_unreadable_routes(&self) -> bool {
        let unreadable = self.losses.get(&Loss::RouteUnreadable).copied().unwrap_or(0);
        unreadable >= 4
            && unreadable as f64 > 0.75 * self.routes.values().map(RouteWindow::counted).sum::<f64>()
    }
}

/// The costs of one route's requests in one window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteWindow {
    /// The number of requests that were timed.
    pub requests: u64,
    /// Further requests, which started in a burst too short for this route and were only counted.
    #[serde(default)]
    pub untimed: u64,
    /// What the probes cost, summed over the requests.
    pub probe_ns: u64,
    /// The time for which the requests were ready to run and not running, summed over them.
    #[serde(default)]
    pub waiting_ns: Option<u64>,
    pub wall_ns: Histogram,
    pub cpu_ns: Histogram,
    /// The count per request of each counted event. A histogram holds only the requests for which its counter
    /// ran throughout.
    pub counters: BTreeMap<EventId, Histogram>,
    #[serde(default)]
    pub statuses: Statuses,
    /// The time from a request's arrival at its socket to its end. It holds only the requests whose arrival is
    /// known.
    #[serde(default)]
    pub client_ns: Histogram,
    /// The time for which the requests in `client_ns` lay in their socket's queue, summed over them.
    #[serde(default)]
    pub queue_ns: u64,
    /// The time for which the requests were blocked, by its cause. It is empty where causes were not told apart.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub blocked_ns: BTreeMap<Blocker, u64>,
}

/// How the requests ended whose HTTP status could be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Statuses {
    /// The number of requests whose status was read, good or bad.
    pub read: u64,
    /// The number with a 4xx status.
    pub client_errors: u64,
    /// The number with a 5xx status.
    pub server_errors: u64,
    /// The number whose connection the client or the proxy closed before there was a response.
    pub no_response: u64,
}

impl Statuses {
    fn merge(&mut self, other: Statuses) {
        self.read = self.read.saturating_add(other.read);
        self.client_errors = self.client_errors.saturating_add(other.client_errors);
        self.server_errors = self.server_errors.saturating_add(other.server_errors);
        self.no_response = self.no_response.saturating_add(other.no_response);
    }
}

impl RouteWindow {
    /// The number of requests, timed or not.
    pub fn counted(&self) -> f64 {
        self.requests as f64 + self.untimed as f64
    }

    /// The latencies with the time in the socket's queue, if that is known for nearly all the requests. A few
    /// always lack it, such as those that were read just before the probes went live.
    pub fn client_latency(&self) -> Option<&Histogram> {
        // A round figure: with much less known, the rest could have quite different percentiles.
        const MIN_SHARE_KNOWN: f64 = 0.9;
        let known = self.client_ns.count();
        (known > 0 && known as f64 >= MIN_SHARE_KNOWN * self.requests as f64).then_some(&self.client_ns)
    }

    pub fn merge(&mut self, other: &RouteWindow) {
        let waiting_so_far = if self.requests == 0 { Some(0) } else { self.waiting_ns };
        self.waiting_ns = waiting_so_far.zip(other.waiting_ns).map(|(all, more)| all.saturating_add(more));
        self.requests = self.requests.saturating_add(other.requests);
        self.untimed = self.untimed.saturating_add(other.untimed);
        self.probe_ns = self.probe_ns.saturating_add(other.probe_ns);
        self.statuses.merge(other.statuses);
        self.wall_ns.merge(&other.wall_ns);
        self.cpu_ns.merge(&other.cpu_ns);
        self.client_ns.merge(&other.client_ns);
        self.queue_ns = self.queue_ns.saturating_add(other.queue_ns);
        for (&blocker, &ns) in &other.blocked_ns {
            let total = self.blocked_ns.entry(blocker).or_default();
            *total = total.saturating_add(ns);
        }
        for (&event, histogram) in &other.counters {
            self.counters.entry(event).or_default().merge(histogram);
        }
    }
}

/// Overheads of cachelens that it can't time directly, and so estimates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EstimatedOverhead {
    /// The time of the interrupts that drive sampling: their number, times a calibrated cost.
    pub interrupts_ns: u64,
    /// The time of the BPF programs that run, while requests are probed, on every context switch of the host and
    /// on other threads' socket calls.
    pub switches_ns: u64,
    /// The time of the BPF programs that watch for stalls, on every context switch of the host, and for an async
    /// runtime on every TCP read.
    #[serde(default)]
    pub stall_watch_ns: u64,
    /// The CPU time that attaching and detaching the probes takes from the target.
    pub attaching_ns: u64,
}
