//! What a recording holds. The field names are the file format: add with `#[serde(default)]`, never rename.

use super::{
    Access, Conditions, Experiment, Frame, Histogram, Host, L3Traffic, Loss, LuaMode, MemoryBench,
    Observation, Round, SlowRequest, Stack, StallFormula, Unfinished, WorkerWindow,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meta {
    pub id: String,
    pub started_unix_ns: u64,
    pub tool: String,
    pub host: Host,
    /// The name of the program recorded.
    pub program: String,
    pub proxy: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// Samples and windows refer to these by index.
    pub events: Vec<Event>,
    /// The calibrated cost of one probe hit.
    pub probe_hit_ns: Option<f64>,
    pub experiment: Option<Experiment>,
    pub memory_stalls: Option<StallFormula>,
    pub l3_latency_unit: Option<String>,
    /// The format that it was imported from.
    pub imported: Option<String>,
    pub notes: Vec<String>,
    #[serde(default)]
    pub budget: Option<Budget>,
    /// Our own CPU time before the first window: loading, calibrating, and reading the target's binaries.
    #[serde(default)]
    pub startup_cpu_ns: Option<u64>,
    /// A sample has a route only if its request was measured.
    #[serde(default)]
    pub routes_need_probes: bool,
    #[serde(default)]
    pub memory: Option<MemoryBench>,
    /// Never in a file.
    #[serde(skip)]
    pub merged: Option<Merged>,
}

/// What a recording stands for, when it is the sum of many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Merged {
    pub recordings: u64,
    pub hosts: usize,
    /// Requests, judged in each recording by the part that was probed.
    pub served: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    /// Of the target's CPU time.
    pub share: f64,
    /// False where the user chose the sampling and left the budget as it was.
    pub covers_sampling: bool,
}

/// Costs that no clock of ours sees: counts, times what one was found to cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Indirect {
    pub interrupts_ns: u64,
    /// Our program on every context switch of the host.
    pub switches_ns: u64,
    /// What attaching and detaching take from the target.
    pub attaching_ns: u64,
}

impl Meta {
    /// All that a recording can be grouped by. Its own labels win.
    pub fn all_labels(&self) -> BTreeMap<String, String> {
        let known = [
            ("host", Some(&self.host.name)),
            ("proxy", self.proxy.as_ref()),
            ("program", Some(&self.program)),
        ];
        let mut all = self.host.facts();
        all.extend(known.into_iter().filter_map(|(name, value)| Some((name.into(), value?.clone()))));
        all.extend(self.labels.iter().map(|(name, value)| (super::units::key(name), value.clone())));
        all
    }

    /// The probe hits in a mean request.
    pub fn hits_each(&self, costs: &RouteWindow) -> f64 {
        let hit_ns = self.probe_hit_ns.filter(|&ns| ns > 0.0 && costs.requests > 0);
        hit_ns.map_or(0.0, |hit_ns| costs.probe_ns as f64 / hit_ns / costs.requests as f64)
    }

    /// With a new id, starting now.
    pub fn fresh() -> Meta {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), now);
        let tool = concat!("cachelens ", env!("CARGO_PKG_VERSION")).into();
        Meta { id: format!("{now:016x}{random:016x}"), started_unix_ns: now, tool, ..Meta::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EventUse {
    Sampled,
    Counted,
    /// Counted for all processes together.
    HostWide,
    /// Sampled only in short spells of an experiment.
    Experiment,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub name: String,
    pub usage: EventUse,
    /// What was really opened, as perf spells it.
    pub source: Option<String>,
    /// Why nothing was measured.
    pub unavailable: Option<String>,
    pub caveats: Vec<String>,
    /// How much of a counted event one probe hit causes.
    pub per_probe_hit: Option<f64>,
}

impl Event {
    pub const CPU_TIME: &str = "cpu-clock";
    pub const OFF_CPU: &str = "off-cpu";
    pub const CYCLES: &str = "cycles";
    pub const INSTRUCTIONS: &str = "instructions";
    pub const L3_MISSES: &str = "l3-misses";
    pub const L3_FILLS: &str = "l3-fills";
    pub const CACHE_SENSITIVITY: &str = "cache-sensitivity";
    pub const MEM_LATENCY: &str = "mem-latency";
    pub const TSC_SOURCE: &str = "msr/tsc/";

    pub fn new(name: &str, usage: EventUse) -> Event {
        let (source, unavailable, per_probe_hit) = (None, None, None);
        Event { name: name.into(), usage, source, unavailable, caveats: Vec::new(), per_probe_hit }
    }
}

/// About one second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// Since the recording began.
    pub start_ns: u64,
    pub duration_ns: u64,
    /// The time for which requests were admitted, times the share of the workers that were probed.
    pub probed_ns: u64,
    /// Spent waiting for the first traffic, and left out of `probed_ns`.
    #[serde(default)]
    pub idle_ns: u64,
    pub probe_hits: u64,
    pub probe_ns: u64,
    /// In the sampling program, without the interrupt.
    pub sampling_ns: u64,
    /// By the scheduler's count.
    pub target_cpu_ns: Option<u64>,
    pub own_cpu_ns: Option<u64>,
    /// The busy share of all the host's CPUs.
    pub utilisation: Option<f64>,
    pub losses: BTreeMap<Loss, u64>,
    /// By event.
    pub dropped_samples: BTreeMap<u32, u64>,
    pub routes: BTreeMap<u32, RouteWindow>,
    /// By L3 domain.
    pub l3: BTreeMap<u32, L3Traffic>,
    #[serde(default)]
    pub indirect: Option<Indirect>,
    #[serde(default)]
    pub slowest: Vec<SlowRequest>,
    /// By route.
    #[serde(default)]
    pub unfinished: BTreeMap<u32, Unfinished>,
    #[serde(default)]
    pub workers: Vec<WorkerWindow>,
    #[serde(default)]
    pub conditions: Conditions,
}

impl Window {
    /// Its utilisation in steps of 5%, from 0 to 19. No level straddles two bands.
    pub fn load_level(&self) -> Option<u8> {
        self.utilisation.map(|share| (share * 20.0).clamp(0.0, 19.0) as u8)
    }

    /// Whether most paths were unreadable, as they are when an offset is wrong. The rest may then be wrong too.
    pub fn has_unreadable_routes(&self) -> bool {
        let unreadable = self.losses.get(&Loss::RouteUnreadable).copied().unwrap_or(0);
        unreadable >= 4
            && unreadable as f64 > 0.75 * self.routes.values().map(RouteWindow::counted).sum::<f64>()
    }

    /// The time that the measured requests stand for: the probed time, with its share of any wait for traffic.
    pub fn measured_ns<'w>(windows: impl Iterator<Item = &'w Window> + Clone) -> f64 {
        let total = |field: fn(&Window) -> u64| {
            windows.clone().fold(0.0, |total, window| total + field(window) as f64)
        };
        let (all, idle) = (total(|window| window.duration_ns), total(|window| window.idle_ns));
        total(|window| window.probed_ns) * if all > idle { all / (all - idle) } else { 1.0 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteWindow {
    pub requests: u64,
    /// More that started in a burst too short for this route, and were only counted.
    #[serde(default)]
    pub untimed: u64,
    /// The sum over the requests.
    pub probe_ns: u64,
    /// The sum over the requests, of the time for which they were ready and did not run.
    #[serde(default)]
    pub waiting_ns: Option<u64>,
    pub wall_ns: Histogram,
    pub cpu_ns: Histogram,
    /// By event. A histogram holds only the requests that its counter ran for throughout.
    pub counters: BTreeMap<u32, Histogram>,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// Since the recording began.
    pub time_ns: u64,
    pub pid: u32,
    pub tid: u32,
    /// Index of the thread's name.
    pub thread: u32,
    pub cpu: Option<u32>,
    pub route: Option<u32>,
    pub event: u32,
    pub period: u64,
    pub stack: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lua: Option<LuaMode>,
    /// The other samples that were merged into this one, whose periods it includes. Never in a file.
    #[serde(skip)]
    pub others: u64,
}

impl Sample {
    pub fn count(&self) -> u64 {
        self.others.saturating_add(1)
    }
}

/// One chunk of a file. Its tables continue those of the batches before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Batch {
    /// Replaces any earlier one.
    pub meta: Option<Meta>,
    pub routes: Vec<String>,
    pub threads: Vec<String>,
    pub regions: Vec<String>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<Stack>,
    pub windows: Vec<Window>,
    pub samples: Vec<Sample>,
    pub rounds: Vec<Round>,
    pub observations: Vec<Observation>,
    pub last: bool,
}

/// A file's batches, joined. Every index in it is in range.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recording {
    pub meta: Meta,
    pub routes: Vec<String>,
    pub threads: Vec<String>,
    pub regions: Vec<String>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<Stack>,
    pub windows: Vec<Window>,
    pub samples: Vec<Sample>,
    pub rounds: Vec<Round>,
    pub observations: Vec<Observation>,
    /// Why the end of the file is missing.
    pub damage: Option<String>,
}

impl Recording {
    /// Adds a batch, unless it refers to something that isn't there.
    pub fn append(&mut self, batch: Batch) -> Result<(), &'static str> {
        let events = batch.meta.as_ref().unwrap_or(&self.meta).events.len();
        let routes = self.routes.len() + batch.routes.len();
        let threads = self.threads.len() + batch.threads.len();
        let regions = self.regions.len() + batch.regions.len();
        let frames = self.frames.len() + batch.frames.len();
        let stacks = self.stacks.len() + batch.stacks.len();
        let below = |index: u32, limit: usize| (index as usize) < limit;

        let sample_ok = |s: &Sample| {
            below(s.stack, stacks)
                && below(s.event, events)
                && below(s.thread, threads)
                && s.access.and_then(|access| access.region).is_none_or(|region| below(region, regions))
                && s.route.is_none_or(|route| below(route, routes))
        };
        let route_ok = |(&route, costs): (&u32, &RouteWindow)| {
            below(route, routes) && costs.counters.keys().all(|&event| below(event, events))
        };
        let window_ok = |window: &Window| {
            let slow_ok = |slow: &SlowRequest| {
                below(slow.route, routes) && slow.counters.keys().all(|&event| below(event, events))
            };
            window.routes.iter().all(route_ok)
                && window.slowest.iter().all(slow_ok)
                && window.unfinished.keys().all(|&route| below(route, routes))
        };
        let stepped = batch.observations.iter().flat_map(|observation| match observation {
            Observation::Step(step) => &step.bins[..],
            _ => &[],
        });
        let evicted = batch.rounds.iter().flat_map(|round| round.interrupted.iter().chain(&round.recovery));
        let mut bins = evicted.chain(stepped);
        if events < self.meta.events.len()
            || !batch.stacks.iter().flat_map(|stack| &stack.frames).all(|&frame| below(frame, frames))
            || !batch.samples.iter().all(sample_ok)
            || !batch.windows.iter().all(window_ok)
            || !bins.all(|bin| below(bin.route, routes) && bin.requests > 0)
        {
            return Err("it refers to data that the file does not hold");
        }

        if let Some(meta) = batch.meta {
            self.meta = meta;
        }
        self.routes.extend(batch.routes);
        self.threads.extend(batch.threads);
        self.regions.extend(batch.regions);
        self.frames.extend(batch.frames);
        self.stacks.extend(batch.stacks);
        self.windows.extend(batch.windows);
        self.samples.extend(batch.samples);
        self.rounds.extend(batch.rounds);
        self.observations.extend(batch.observations);
        Ok(())
    }

    /// All of it, as the one chunk of a new file.
    pub fn into_batch(self) -> Batch {
        let Recording {
            meta,
            routes,
            threads,
            regions,
            frames,
            stacks,
            windows,
            samples,
            rounds,
            observations,
            ..
        } = self;
        Batch {
            meta: Some(meta),
            routes,
            threads,
            regions,
            frames,
            stacks,
            windows,
            samples,
            rounds,
            observations,
            last: true,
        }
    }

    pub fn measured_ns(&self) -> f64 {
        Window::measured_ns(self.windows.iter())
    }

    /// The requests in the whole recording, judged by those in the part that was probed.
    pub fn served(&self) -> Option<f64> {
        let measured: f64 =
            self.windows.iter().flat_map(|window| window.routes.values()).map(RouteWindow::counted).sum();
        let own = Some(self.measured_ns())
            .filter(|&ns| ns > 0.0)
            .map(|ns| measured * self.total(|window| window.duration_ns) / ns);
        self.meta.merged.map_or(own, |merged| merged.served)
    }

    pub fn route_of(&self, sample: &Sample) -> Option<&str> {
        sample.route.map(|route| self.routes[route as usize].as_str())
    }

    /// The sum of a field of the windows, as a float so that no file can overflow it.
    pub fn total(&self, field: impl Fn(&Window) -> u64) -> f64 {
        self.windows.iter().fold(0.0, |total, window| total + field(window) as f64)
    }
}
