//! Defines a recording, and the batches in which it is written. A window is about one second of counts, and a
//! route is a class of requests, usually named by the first segment of the path.
//!
//! The field names are the file format: add a field with `#[serde(default)]`, and never rename one.

use super::{
    Access, BinaryBuild, BinaryId, Container, ContainerId, Damage, Event, EventId, Experiment, Frame,
    FrameId, Instruction, InstructionId, LuaMode, Meta, Method, Observation, Pid, Round, RouteId,
    RouteWindow, SlowRequest, Stack, StackId, Stall, Tid, TotalsByLoad, WatchedLine, Window,
};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::ops::{Index, IndexMut};

/// The route of the requests that have none of their own.
pub const OTHER_ROUTE: &str = "(other)";
/// What a sample has in place of a route when it lands in work for a connection that is proxied as bare TCP or UDP.
pub const STREAM_ROUTE: &str = "(stream)";

/// One stack sample of one event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The sample's time, since the recording began.
    pub time_ns: u64,
    pub pid: Pid,
    pub tid: Tid,
    /// The index of the thread's name in the recording's `threads`.
    pub thread: u32,
    pub cpu: Option<u32>,
    /// The route of the request that the thread was serving, if that is known.
    pub route: Option<RouteId>,
    pub event: EventId,
    /// The amount of the event that this sample stands for, as in perf.
    pub period: u64,
    pub stack: StackId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lua: Option<LuaMode>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<ContainerId>,
    /// The number of other samples that were merged into this one, whose periods `period` includes. This
    /// field is never written to a file.
    #[serde(skip)]
    pub others: u64,
}

impl Sample {
    /// The number of samples that this one stands for, itself included.
    pub fn count(&self) -> u64 {
        self.others.saturating_add(1)
    }

    /// Makes this sample stand for `other` too.
    pub fn absorb(&mut self, other: &Sample) {
        self.period = self.period.saturating_add(other.period);
        self.others = self.others.saturating_add(other.count());
    }
}

/// The contents of one chunk of a file. Each list holds only what is new, and its indices continue from those
/// of earlier batches.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Batch {
    /// The recording's metadata, which replaces that of any earlier batch.
    pub meta: Option<Meta>,
    pub routes: Vec<String>,
    /// The routes that gave up their place in the full route table to costlier ones. All their counts become
    /// part of `(other)`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retired_routes: Vec<RouteId>,
    /// The names of threads.
    pub threads: Vec<String>,
    /// The names of the memory mappings that sampled data addresses fall in.
    pub regions: Vec<String>,
    /// The binaries that stacks ran through, of those that have a build id.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub binaries: Vec<BinaryBuild>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub instructions: Vec<Instruction>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<Stack>,
    pub windows: Vec<Window>,
    pub samples: Vec<Sample>,
    /// The cache evictions of a sensitivity experiment, each with the requests that followed it.
    pub rounds: Vec<Round>,
    pub observations: Vec<Observation>,
    /// The cache lines that an experiment observed with hardware watchpoints.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub watched: Vec<WatchedLine>,
    /// Whether this batch ends the recording. A file without such a batch was cut short.
    pub last: bool,
}

impl Batch {
    /// Returns this batch with the experiment results of `findings` in place of its own.
    pub fn with_findings(mut self, findings: Batch) -> Batch {
        let is_disturbed = !findings.rounds.is_empty() || !findings.observations.is_empty();
        self.windows.iter_mut().for_each(|window| window.is_disturbed = is_disturbed);
        Batch {
            rounds: findings.rounds,
            observations: findings.observations,
            watched: findings.watched,
            ..self
        }
    }
}

/// Lets each of a recording's tables be indexed by its own kind of id.
macro_rules! index_by_id {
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

index_by_id!(RouteId => Vec<String>, RouteId => [String], EventId => Vec<Event>, EventId => [Event]);
index_by_id!(StackId => Vec<Stack>, FrameId => Vec<Frame>);
index_by_id!(BinaryId => Vec<BinaryBuild>, InstructionId => Vec<Instruction>);

/// All of a file's batches joined together, with every index checked to be in range. The lists have the same
/// meanings as those of `Batch`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recording {
    /// The path that the recording was read from, or else a name for reports to use.
    pub file: String,
    pub meta: Meta,
    pub routes: Vec<String>,
    pub threads: Vec<String>,
    pub regions: Vec<String>,
    pub binaries: Vec<BinaryBuild>,
    pub instructions: Vec<Instruction>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<Stack>,
    pub windows: Vec<Window>,
    pub samples: Vec<Sample>,
    pub rounds: Vec<Round>,
    pub observations: Vec<Observation>,
    pub watched: Vec<WatchedLine>,
    /// Why the end of the file is missing.
    pub damage: Option<Damage>,
    /// Totals that take the place of `windows`, when many recordings have been added up into this one.
    pub fleet_totals: Option<TotalsByLoad>,
}

impl Recording {
    /// Adds a batch, or fails without a change if the batch has an index out of range or an impossible value.
    pub fn append(&mut self, batch: Batch) -> Result<(), Damage> {
        let events = batch.meta.as_ref().unwrap_or(&self.meta).events.len();
        let routes = self.routes.len() + batch.routes.len();
        let threads = self.threads.len() + batch.threads.len();
        let regions = self.regions.len() + batch.regions.len();
        let binaries = self.binaries.len() + batch.binaries.len();
        let instructions = self.instructions.len() + batch.instructions.len();
        let frames = self.frames.len() + batch.frames.len();
        let stacks = self.stacks.len() + batch.stacks.len();
        let in_range = |index: u32, limit: usize| (index as usize) < limit;

        let stack_ok = |stack: &Stack| {
            stack.frames.iter().all(|frame| in_range(frame.0, frames))
                && stack.instructions.iter().flatten().all(|id| in_range(id.0, instructions))
        };
        let sample_ok = |sample: &Sample| {
            in_range(sample.stack.0, stacks)
                && in_range(sample.event.0, events)
                && in_range(sample.thread, threads)
                && sample
                    .access
                    .and_then(|access| access.region)
                    .is_none_or(|region| in_range(region, regions))
                && sample.route.is_none_or(|route| in_range(route.0, routes))
        };
        let route_ok = |(&route, costs): (&RouteId, &RouteWindow)| {
            in_range(route.0, routes) && costs.counters.keys().all(|&event| in_range(event.0, events))
        };
        let window_ok = |window: &Window| {
            let slow_ok = |slow: &SlowRequest| {
                in_range(slow.route.0, routes) && slow.counters.keys().all(|&event| in_range(event.0, events))
            };
            let stall_ok = |stall: &Stall| {
                stall.route.is_none_or(|route| in_range(route.0, routes))
                    && stall.stacks.iter().all(|part| in_range(part.stack.0, stacks))
            };
            window.routes.iter().all(route_ok)
                && window.stalls.iter().all(stall_ok)
                && window.slowest.iter().all(slow_ok)
                && window.unfinished.keys().all(|&route| in_range(route.0, routes))
        };
        let step_bins = batch.observations.iter().flat_map(|observation| match observation {
            Observation::Step(step) => &step.bins[..],
            _ => &[],
        });
        let round_bins =
            batch.rounds.iter().flat_map(|round| round.interrupted.iter().chain(&round.recovery));
        let mut bins = round_bins.chain(step_bins);
        if events < self.meta.events.len()
            || !batch.binaries.iter().all(BinaryBuild::is_sound)
            || !batch.instructions.iter().all(|instruction| in_range(instruction.binary.0, binaries))
            || !batch.stacks.iter().all(stack_ok)
            || !batch.samples.iter().all(sample_ok)
            || !batch.windows.iter().all(window_ok)
            || !batch.retired_routes.iter().all(|route| in_range(route.0, routes))
            || !batch.watched.iter().all(WatchedLine::is_sound)
            || !bins.all(|bin| in_range(bin.route.0, routes) && bin.requests > 0)
        {
            return Err(Damage::DanglingIndex);
        }

        if let Some(meta) = batch.meta {
            self.meta = meta;
        }
        self.routes.extend(batch.routes);
        batch.retired_routes.iter().for_each(|&route| self.routes[route] = OTHER_ROUTE.into());
        self.threads.extend(batch.threads);
        self.regions.extend(batch.regions);
        self.binaries.extend(batch.binaries);
        self.instructions.extend(batch.instructions);
        self.frames.extend(batch.frames);
        self.stacks.extend(batch.stacks);
        self.windows.extend(batch.windows);
        self.samples.extend(batch.samples);
        self.rounds.extend(batch.rounds);
        self.observations.extend(batch.observations);
        self.watched.extend(batch.watched);
        Ok(())
    }

    /// Gives the recording a new id, and shifts its times so that its first window starts at 0. Call this
    /// after dropping earlier windows and their samples.
    pub fn restart_at_first_window(&mut self) {
        let from_ns = self.windows.first().map_or(0, |window| window.start_ns);
        self.samples.iter_mut().for_each(|sample| sample.time_ns -= from_ns);
        for window in &mut self.windows {
            window.start_ns -= from_ns;
            window.slowest.iter_mut().for_each(|slow| slow.start_ns = slow.start_ns.saturating_sub(from_ns));
            window.stalls.iter_mut().for_each(|stall| stall.seen_ns = stall.seen_ns.saturating_sub(from_ns));
        }
        self.meta.id = Meta::fresh().id;
        self.meta.started_unix_ns += from_ns;
        self.meta.routes_without_probes_until_ns =
            self.meta.routes_without_probes_until_ns.saturating_sub(from_ns);
    }

    /// Converts the whole recording into one batch, to be the only chunk of a new file.
    pub fn into_batch(self) -> Batch {
        Batch {
            meta: Some(self.meta),
            routes: self.routes,
            retired_routes: Vec::new(),
            threads: self.threads,
            regions: self.regions,
            binaries: self.binaries,
            instructions: self.instructions,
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

    /// If this ordinary recording also measured the miss curve with watchpoints, returns a copy that is
    /// labelled as an experiment.
    pub fn curve_as_experiment(&self) -> Option<Recording> {
        let watching = Some(self.meta.watching.clone()?);
        let experiment = Some(Experiment { watching, is_copy: true, ..Experiment::new(Method::Watch) });
        Some(Recording { meta: Meta { experiment, watching: None, ..self.meta.clone() }, ..self.clone() })
    }

    /// Whether `curve_as_experiment` made this recording.
    pub fn is_copy(&self) -> bool {
        self.meta.experiment.as_ref().is_some_and(|experiment| experiment.is_copy)
    }

    pub fn event_of(&self, sample: &Sample) -> &Event {
        &self.meta.events[sample.event]
    }

    /// The samples of CPU time, without those of other events.
    pub fn cpu_samples(&self) -> impl Iterator<Item = &Sample> + Clone {
        self.samples.iter().filter(|sample| self.event_of(sample).name == Event::CPU_TIME)
    }

    /// The samples of CPU time, with those that share a stack, a route and a mode of the Lua VM merged.
    pub fn distinct_cpu_samples(&self) -> Vec<Sample> {
        let mut positions = HashMap::new();
        let mut merged: Vec<Sample> = Vec::new();
        for sample in self.cpu_samples() {
            let position = *positions.entry((sample.stack, sample.route, sample.lua)).or_insert(merged.len());
            match merged.get_mut(position) {
                Some(first) => first.absorb(sample),
                None => merged.push(sample.clone()),
            }
        }
        merged
    }

    /// The frames of the sample's stack, root first.
    pub fn frames_of(&self, sample: &Sample) -> impl DoubleEndedIterator<Item = &Frame> + Clone + use<'_> {
        self.stacks[sample.stack].frames.iter().map(|&frame| &self.frames[frame])
    }

    pub fn container_of(&self, sample: &Sample) -> Option<&Container> {
        self.meta.containers.get(sample.container?.0 as usize)
    }

    pub fn route_of(&self, sample: &Sample) -> Option<&str> {
        sample.route.map(|route| self.routes[route].as_str())
    }

    /// The sum of a field of the windows, as a float so that no file can overflow it.
    pub fn total(&self, field: impl Fn(&Window) -> u64) -> f64 {
        self.windows.iter().fold(0.0, |total, window| total + field(window) as f64)
    }
}
