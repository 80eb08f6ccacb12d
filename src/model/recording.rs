//! What a recording holds. The field names are the file format: add with `#[serde(default)]`, never rename.

use super::{
    Access, Damage, Event, EventId, Frame, FrameId, LuaMode, Meta, Observation, Pid, Round, RouteId,
    RouteWindow, SlowRequest, Stack, StackId, Tid, TotalsByLoad, WatchedLine, Window,
};
use serde::{Deserialize, Serialize};
use std::ops::{Index, IndexMut};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The sample's time, since the recording began.
    pub time_ns: u64,
    pub pid: Pid,
    pub tid: Tid,
    /// The index of the thread's name.
    pub thread: u32,
    pub cpu: Option<u32>,
    pub route: Option<RouteId>,
    pub event: EventId,
    pub period: u64,
    pub stack: StackId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lua: Option<LuaMode>,
    /// The number of other samples that were merged into this one, whose periods it includes. It is never in a file.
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
    /// A description here replaces any earlier one.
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub watched: Vec<WatchedLine>,
    pub last: bool,
}

impl Batch {
    /// Adds what an experiment has put in `found`.
    pub fn with_findings(self, found: Batch) -> Batch {
        Batch { rounds: found.rounds, observations: found.observations, watched: found.watched, ..self }
    }
}

/// Lets each of a recording's tables be indexed by its own kind of id.
macro_rules! tables {
    ($($id:ty => $table:ty),*) => {$(
        impl Index<$id> for $table {
            type Output = <$table as Index<usize>>::Output;

            fn index(&self, id: $id) -> &Self::Output {
                &self[id.0 as usize]
            }
        }

        impl IndexMut<$id> for $table {
            fn index_mut(&mut self, id: $id) -> &mut Self::Output {
                &mut self[id.0 as usize]
            }
        }
    )*};
}

tables!(RouteId => Vec<String>, RouteId => [String], EventId => Vec<Event>, EventId => [Event]);
tables!(StackId => Vec<Stack>, FrameId => Vec<Frame>);

/// A file's batches, joined. Every index in it is in range.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recording {
    /// The path that it was read from, or what a report should call it.
    pub file: String,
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
    pub watched: Vec<WatchedLine>,
    /// Why the end of the file is missing.
    pub damage: Option<Damage>,
    /// Where a fleet's server has added many recordings up, these take the place of the windows.
    pub fleet_totals: Option<TotalsByLoad>,
}

impl Recording {
    /// Adds a batch, unless it refers to something that isn't there.
    pub fn append(&mut self, batch: Batch) -> Result<(), Damage> {
        let events = batch.meta.as_ref().unwrap_or(&self.meta).events.len();
        let routes = self.routes.len() + batch.routes.len();
        let threads = self.threads.len() + batch.threads.len();
        let regions = self.regions.len() + batch.regions.len();
        let frames = self.frames.len() + batch.frames.len();
        let stacks = self.stacks.len() + batch.stacks.len();
        let below = |index: u32, limit: usize| (index as usize) < limit;

        let sample_ok = |s: &Sample| {
            below(s.stack.0, stacks)
                && below(s.event.0, events)
                && below(s.thread, threads)
                && s.access.and_then(|access| access.region).is_none_or(|region| below(region, regions))
                && s.route.is_none_or(|route| below(route.0, routes))
        };
        let route_ok = |(&route, costs): (&RouteId, &RouteWindow)| {
            below(route.0, routes) && costs.counters.keys().all(|&event| below(event.0, events))
        };
        let window_ok = |window: &Window| {
            let slow_ok = |slow: &SlowRequest| {
                below(slow.route.0, routes) && slow.counters.keys().all(|&event| below(event.0, events))
            };
            window.routes.iter().all(route_ok)
                && window.slowest.iter().all(slow_ok)
                && window.unfinished.keys().all(|&route| below(route.0, routes))
        };
        let stepped = batch.observations.iter().flat_map(|observation| match observation {
            Observation::Step(step) => &step.bins[..],
            _ => &[],
        });
        let evicted = batch.rounds.iter().flat_map(|round| round.interrupted.iter().chain(&round.recovery));
        let mut bins = evicted.chain(stepped);
        if events < self.meta.events.len()
            || !batch.stacks.iter().flat_map(|stack| &stack.frames).all(|&frame| below(frame.0, frames))
            || !batch.samples.iter().all(sample_ok)
            || !batch.windows.iter().all(window_ok)
            || !batch.watched.iter().all(WatchedLine::is_sound)
            || !bins.all(|bin| below(bin.route.0, routes) && bin.requests > 0)
        {
            return Err(Damage::DanglingIndex);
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
        self.watched.extend(batch.watched);
        Ok(())
    }

    /// Makes it a recording of its own that begins with its first window, after earlier ones have been dropped.
    pub fn restart_at_first_window(&mut self) {
        let from_ns = self.windows.first().map_or(0, |window| window.start_ns);
        self.samples.iter_mut().for_each(|sample| sample.time_ns -= from_ns);
        for window in &mut self.windows {
            window.start_ns -= from_ns;
            window.slowest.iter_mut().for_each(|slow| slow.start_ns = slow.start_ns.saturating_sub(from_ns));
        }
        self.meta.id = Meta::fresh().id;
        self.meta.started_unix_ns += from_ns;
    }

    /// All of it, as the one chunk of a new file.
    pub fn into_batch(self) -> Batch {
        Batch {
            meta: Some(self.meta),
            routes: self.routes,
            threads: self.threads,
            regions: self.regions,
            frames: self.frames,
            stacks: self.stacks,
            windows: self.windows,
            samples: self.samples,
            rounds: self.rounds,
            observations: self.observations,
            watched: self.watched,
            last: true,
        }
    }

    pub fn event_of(&self, sample: &Sample) -> &Event {
        &self.meta.events[sample.event]
    }

    /// The samples of CPU time, without those of other events.
    pub fn cpu_samples(&self) -> impl Iterator<Item = &Sample> + Clone {
        self.samples.iter().filter(|sample| self.event_of(sample).name == Event::CPU_TIME)
    }

    /// The frames of the sample's stack, root first.
    pub fn frames_of(&self, sample: &Sample) -> impl DoubleEndedIterator<Item = &Frame> + Clone + use<'_> {
        self.stacks[sample.stack].frames.iter().map(|&frame| &self.frames[frame])
    }

    pub fn route_of(&self, sample: &Sample) -> Option<&str> {
        sample.route.map(|route| self.routes[route].as_str())
    }

    /// The sum of a field of the windows, as a float so that no file can overflow it.
    pub fn total(&self, field: impl Fn(&Window) -> u64) -> f64 {
        self.windows.iter().fold(0.0, |total, window| total + field(window) as f64)
    }
}
