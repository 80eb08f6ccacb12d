//! What a second of a recording holds. The field names are the file format: add with `#[serde(default)]`, never rename.

use super::{
    Conditions, EventId, Histogram, L3Traffic, Loss, RouteId, SlowRequest, Unfinished, WorkerWindow,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// All that was counted in about one second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// The window's start, since the recording began.
    pub start_ns: u64,
    pub duration_ns: u64,
    /// The time for which requests were admitted, times the share of the workers that were probed.
    pub probed_ns: u64,
    /// The time spent waiting for the first traffic, which `probed_ns` leaves out.
    #[serde(default)]
    pub idle_ns: u64,
    pub probe_hits: u64,
    pub probe_ns: u64,
    /// The time in our sampling program, without the interrupts that ran it.
    pub sampling_ns: u64,
    /// The target's CPU time, by the scheduler's count.
    pub target_cpu_ns: Option<u64>,
    pub own_cpu_ns: Option<u64>,
    /// The busy share of all the host's CPUs.
    pub utilisation: Option<f64>,
    pub losses: BTreeMap<Loss, u64>,
    /// The samples lost.
    pub dropped_samples: BTreeMap<EventId, u64>,
    pub routes: BTreeMap<RouteId, RouteWindow>,
    /// The traffic of each L3 domain, by its id.
    pub l3: BTreeMap<u32, L3Traffic>,
    #[serde(default)]
    pub indirect: Option<Indirect>,
    #[serde(default)]
    pub slowest: Vec<SlowRequest>,
    /// The requests that outlasted their burst.
    #[serde(default)]
    pub unfinished: BTreeMap<RouteId, Unfinished>,
    #[serde(default)]
    pub workers: Vec<WorkerWindow>,
    #[serde(default)]
    pub conditions: Conditions,
}

impl Window {
    /// The window's utilisation in steps of 5%, from 0 to 19. No level straddles two bands.
    pub fn load_level(&self) -> Option<u8> {
        self.utilisation.map(|share| (share * 20.0).clamp(0.0, 19.0) as u8)
    }

    /// The requests that were timed, or were still in flight when their burst ended.
    pub fn requests_seen(&self) -> u64 {
        let timed = self.routes.values().map(|route| route.requests);
        timed.chain(self.unfinished.values().map(|route| route.requests)).sum()
    }

    /// Whether most paths were unreadable, as they are when an offset is wrong. The rest may then be wrong too.
    pub fn has_unreadable_routes(&self) -> bool {
        let unreadable = self.losses.get(&Loss::RouteUnreadable).copied().unwrap_or(0);
        unreadable >= 4
            && unreadable as f64 > 0.75 * self.routes.values().map(RouteWindow::counted).sum::<f64>()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteWindow {
    pub requests: u64,
    /// Further requests, which started in a burst too short for this route and were only counted.
    #[serde(default)]
    pub untimed: u64,
    /// What the probes cost, summed over the requests.
    pub probe_ns: u64,
    /// The sum over the requests, of the time for which they were ready and did not run.
    #[serde(default)]
    pub waiting_ns: Option<u64>,
    pub wall_ns: Histogram,
    pub cpu_ns: Histogram,
    /// Each counter's value for a request. A histogram holds only the requests that its counter
    /// ran for throughout.
    pub counters: BTreeMap<EventId, Histogram>,
}

impl RouteWindow {
    pub fn counted(&self) -> f64 {
        self.requests as f64 + self.untimed as f64
    }

    pub fn merge(&mut self, other: &RouteWindow) {
        let before = if self.requests == 0 { Some(0) } else { self.waiting_ns };
        self.waiting_ns = before.zip(other.waiting_ns).map(|(all, more)| all.saturating_add(more));
        self.requests = self.requests.saturating_add(other.requests);
        self.untimed = self.untimed.saturating_add(other.untimed);
        self.probe_ns = self.probe_ns.saturating_add(other.probe_ns);
        self.wall_ns.merge(&other.wall_ns);
        self.cpu_ns.merge(&other.cpu_ns);
        for (&event, histogram) in &other.counters {
            self.counters.entry(event).or_default().merge(histogram);
        }
    }
}

/// Costs that no clock of ours sees. Each is a count times what one was found to cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Indirect {
    pub interrupts_ns: u64,
    /// The time of our program that runs on every context switch of the host.
    pub switches_ns: u64,
    /// What attaching and detaching take from the target.
    pub attaching_ns: u64,
}
