//! Adds recordings up one at a time, so that a folder of any size can be analysed in flat memory.
//!
//! The sum is itself a recording. It has totals in place of one-second windows, and one sample for all those
//! that differ only in time, process, thread id, CPU, container, instruction or data address.

use super::profile::Filter;
use crate::cost;
use crate::model::{
    Access, BinaryBuild, Event, EventId, EventUse, Frame, FrameId, Interner, LuaMode, Merged, Meta,
    Recording, RouteId, Sample, Stack, StackId, Totals,
};
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// The most miss curves (misses against cache size) of ordinary recordings that are kept. Each is kept whole,
/// and this many leave little noise.
const MAX_CURVES: usize = 100;

#[derive(Default)]
pub struct Pool {
    sum: Option<Sum>,
    /// The recordings of cache experiments, which are kept whole because their analysis needs every trial.
    experiments: Vec<Recording>,
    /// Copies of the last ordinary recordings that also measured a miss curve, marked as experiments.
    curves: VecDeque<Recording>,
}

impl Pool {
    /// Adds a recording. Samples that `filter` does not admit may be dropped.
    pub fn add(&mut self, recording: &Recording, filter: &Filter) {
        match recording.meta.experiment {
            Some(_) => self.experiments.push(recording.clone()),
            None => self.sum.get_or_insert_with(|| Sum::new(&recording.meta)).add(recording, filter),
        }
        self.curves.extend(recording.curve_as_experiment());
        self.curves.drain(..self.curves.len().saturating_sub(MAX_CURVES));
    }

    /// The sum of the ordinary recordings, if there were any, then the experiments, and then `curves`.
    pub fn into_recordings(self) -> Vec<Recording> {
        self.sum.map(Sum::into_recording).into_iter().chain(self.experiments).chain(self.curves).collect()
    }
}

/// What two samples must share to be merged. The ids are those of the sum.
#[derive(PartialEq, Eq, Hash)]
struct SampleKey {
    event: EventId,
    stack: StackId,
    thread: u32,
    route: Option<RouteId>,
    access: Option<Access>,
    lua: Option<LuaMode>,
}

#[derive(Default)]
struct Sum {
    /// The first recording's metadata, with the events of all.
    meta: Meta,
    merged: Merged,
    totals: Totals,
    routes: Interner<String, RouteId>,
    threads: Interner<String>,
    regions: Interner<String>,
    binaries: Interner<BinaryBuild>,
    frames: Interner<Frame, FrameId>,
    stacks: Interner<Stack, StackId>,
    samples: Vec<Sample>,
    /// The index in `samples` of the sample with each key.
    positions: HashMap<SampleKey, usize>,
}

/// Interns a recording's table, and returns the new id of each of its entries.
fn renumber<T: Clone + Eq + Hash, Id: Copy + From<u32>>(table: &[T], into: &mut Interner<T, Id>) -> Vec<Id> {
    table.iter().map(|entry| into.intern(entry.clone())).collect()
}

impl Sum {
    fn new(first: &Meta) -> Sum {
        Sum {
            meta: Meta { watching: None, ..first.clone() },
            merged: Merged { served: Some(0.0), ..Merged::default() },
            ..Sum::default()
        }
    }

    fn event_id(&mut self, event: &Event) -> EventId {
        let is_same = |known: &Event| {
            (&known.name, known.usage, &known.source) == (&event.name, event.usage, &event.source)
                && known.unavailable.is_some() == event.unavailable.is_some()
        };
        let events = &mut self.meta.events;
        let index = events.iter().position(is_same).unwrap_or_else(|| {
            events.push(event.clone());
            events.len() - 1
        });
        EventId(index as u32)
    }

    fn add(&mut self, recording: &Recording, filter: &Filter) {
        self.merged.served = self.merged.served.zip(cost::served(recording)).map(|(sum, more)| sum + more);
        self.totals.merge(&Totals::of(recording));

        let events: Vec<_> = recording.meta.events.iter().map(|event| self.event_id(event)).collect();
        let routes = renumber(&recording.routes, &mut self.routes);
        let threads = renumber(&recording.threads, &mut self.threads);
        let regions = renumber(&recording.regions, &mut self.regions);
        renumber(&recording.binaries, &mut self.binaries);
        let frames = renumber(&recording.frames, &mut self.frames);
        let renumber_stack = |stack: &Stack| {
            let frames = stack.frames.iter().map(|frame| frames[frame.0 as usize]).collect();
            self.stacks.intern(Stack {
                frames,
                cut: stack.cut,
                lines: stack.lines.clone(),
                instructions: Vec::new(),
            })
        };
        let stacks: Vec<_> = recording.stacks.iter().map(renumber_stack).collect();
        let is_wanted = |sample: &&Sample| {
            recording.event_of(sample).usage != EventUse::Experiment && filter.admits(recording, sample)
        };
        for sample in recording.samples.iter().filter(is_wanted) {
            self.add_sample(Sample {
                event: events[sample.event.0 as usize],
                stack: stacks[sample.stack.0 as usize],
                thread: threads[sample.thread as usize],
                route: sample.route.map(|route| routes[route.0 as usize]),
                access: sample.access.map(|access| Access {
                    address: None,
                    region: access.region.map(|region| regions[region as usize]),
                    ..access
                }),
                container: None,
                ..*sample
            });
        }
    }

    /// A merged sample keeps the time and the process of its first part, so the same filter still admits it.
    fn add_sample(&mut self, sample: Sample) {
        let Sample { event, stack, thread, route, access, lua, .. } = sample;
        let key = SampleKey { event, stack, thread, route, access, lua };
        let position = *self.positions.entry(key).or_insert(self.samples.len());
        match self.samples.get_mut(position) {
            Some(merged) => merged.absorb(&sample),
            None => self.samples.push(sample),
        }
    }

    fn into_recording(mut self) -> Recording {
        Recording {
            meta: Meta { merged: Some(self.merged), ..self.meta },
            routes: self.routes.take_new(),
            threads: self.threads.take_new(),
            regions: self.regions.take_new(),
            binaries: self.binaries.take_new(),
            frames: self.frames.take_new(),
            stacks: self.stacks.take_new(),
            samples: self.samples,
            fleet_totals: Some([(None, self.totals)].into()),
            ..Recording::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{costs, functions};

    #[test]
    fn the_sum_gives_what_its_parts_give_and_grows_only_with_new_stacks() {
        let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        let mut files = crate::store::read_all(&[fixtures]).unwrap();
        files.iter_mut().for_each(|file| file.meta.experiment = None);
        let sum_of = |parts: &[&Recording]| {
            let mut pool = Pool::default();
            parts.iter().for_each(|part| pool.add(part, &Filter::default()));
            pool.into_recordings().remove(0)
        };
        let analyse = |parts: &[&Recording]| {
            serde_json::json!([functions::top(parts), costs::by_route(parts, &Totals::of_all(parts))])
        };
        let parts = Vec::from_iter(&files);
        let (once, thrice) = (sum_of(&parts), sum_of(&parts.repeat(3)));
        assert!(parts.len() > 1 && !once.samples.is_empty());
        assert_eq!(analyse(&[&thrice]), analyse(&parts.repeat(3)));
        assert_eq!((thrice.samples.len(), thrice.stacks.len()), (once.samples.len(), once.stacks.len()));
    }
}
