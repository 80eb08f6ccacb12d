//! Opens the per-CPU perf counters that BPF charges to requests, and multiplexes them.
//!
//! BPF numbers the quantities that it charges as meters: meter 0 is CPU time, and the counters follow. If the
//! PMU is too small for all groups, we rotate them ourselves after each window (about a second), so that BPF
//! always knows which are counting.

use super::hooks::Hooks;
use super::perf::{self, Attr, CounterValue, PerfEvent};
use super::plan::Plan;
use super::programs::{LoadOptions, Programs};
use crate::model::{Event, EventId, EventUse, Unsupported};
use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags};
use std::io;
use std::sync::atomic::Ordering::SeqCst;

struct OpenGroup {
    /// For each CPU, the group's leader and then its other events.
    events: Vec<Vec<PerfEvent>>,
    /// The id of each member's event in the recording.
    event_indices: Vec<EventId>,
    /// Whether the group uses the core PMU.
    on_core: bool,
    /// A bit for the meter of each member.
    meters: u32,
    is_multiplexed: bool,
    /// The most CPUs on which the group has been found without its hardware counters.
    displaced_on: usize,
}

pub struct Counters {
    groups: Vec<OpenGroup>,
    /// The position, among the multiplexed groups, of the group that is counting.
    turn: usize,
}

/// Returns the sizes and choices with which the BPF programs must be loaded for this plan.
pub fn load_options(plan: &Plan, routes: u32, unwind_rows: u32, hooks: Hooks, shards: u32) -> LoadOptions {
    let rotating = plan.counters().zip(1..).filter(|((group, _), _)| group.is_multiplexed);
    LoadOptions {
        meters: 1 + plan.counters().count() as u32,
        rotating_meters: rotating.map(|(_, meter)| 1 << meter).sum(),
        routes,
        unwind_rows,
        hooks,
        shards,
        cache_work: plan.cache_work,
        off_cpu_event: plan
            .samplers
            .iter()
            .map(|sampler| sampler.event)
            .find(|&event| plan.events[event].name == Event::OFF_CPU),
        experiment_event: Event::with_ids(&plan.events)
            .find_map(|(index, event)| (event.usage == EventUse::Experiment).then_some(index)),
    }
}

pub fn open_group(attrs: &[Attr], cpu: u32) -> io::Result<Vec<PerfEvent>> {
    let mut events = Vec::new();
    for &attr in attrs {
        events.push(PerfEvent::open(attr, cpu, events.first())?);
    }
    Ok(events)
}

impl Counters {
    pub fn open(plan: &Plan, programs: &Programs, cpus: &[u32]) -> Result<Counters> {
        let mut counters = Counters { groups: Vec::new(), turn: 0 };
        let mut first_meter = 1;
        for group in &plan.groups {
            let mut events = Vec::new();
            for &cpu in cpus {
                let opened = open_group(&group.attrs(), cpu);
                let opened =
                    opened.map_err(|e| perf::explain(&e).within(&format!("can't count on CPU {cpu}")))?;
                for (event, meter) in opened.iter().zip(first_meter..) {
                    let slot: u32 = (meter - 1) * programs.cpus + cpu;
                    programs.skeleton.maps.cl_counters.update(
                        &slot.to_ne_bytes(),
                        &event.fd().to_ne_bytes(),
                        MapFlags::ANY,
                    )?;
                }
                opened[0].set_enabled(!group.is_multiplexed);
                events.push(opened);
            }
            counters.groups.push(OpenGroup {
                events,
                event_indices: group.counters.iter().map(|counter| counter.event).collect(),
                on_core: group.counters[0].encoding.on_core,
                meters: ((1 << group.counters.len()) - 1) << first_meter,
                is_multiplexed: group.is_multiplexed,
                displaced_on: 0,
            });
            first_meter += group.counters.len() as u32;
        }
        counters.enable_current_group(programs);
        Ok(counters)
    }

    /// The number of windows in one rotation through the multiplexed groups, which is at least 1.
    pub fn turns(&self) -> usize {
        self.groups.iter().filter(|group| group.is_multiplexed).count().max(1)
    }

    /// Gives the hardware to the next multiplexed group, and restarts any other group that lost its counters.
    /// Call this between windows.
    pub fn rotate(&mut self, programs: &Programs) {
        for group in self.groups.iter_mut().filter(|group| group.on_core) {
            let displaced: Vec<_> = group.events.iter().filter(|events| events[0].read().is_none()).collect();
            group.displaced_on = group.displaced_on.max(displaced.len());
            // A displaced group stays in its error state until it is enabled again.
            displaced.iter().filter(|_| !group.is_multiplexed).for_each(|events| events[0].set_enabled(true));
        }
        if self.turns() > 1 {
            self.turn = (self.turn + 1) % self.turns();
            self.enable_current_group(programs);
        }
    }

    /// Enables the multiplexed group whose turn it is, and disables the others. BPF must not subtract
    /// readings from either side of a stop or a start, so it is told of the change both before and after.
    fn enable_current_group(&self, programs: &Programs) {
        let publish_active = |meters| {
            programs.active_meters().store(meters, SeqCst);
            programs.rotation().fetch_add(1, SeqCst);
        };
        let switch = |group: &OpenGroup, on| group.events.iter().for_each(|events| events[0].set_enabled(on));
        let (rotating, resident): (Vec<_>, Vec<_>) =
            self.groups.iter().partition(|group| group.is_multiplexed);
        let resident_meters = resident.iter().fold(1, |meters, group| meters | group.meters);
        publish_active(resident_meters);
        rotating.iter().for_each(|group| switch(group, false));
        if let Some(next) = rotating.get(self.turn) {
            switch(next, true);
            publish_active(resident_meters | next.meters);
        }
    }

    /// Marks the hardware counters that did not work as unavailable, so that their zeros are never shown, and
    /// adds a caveat to those that counted for only part of the time.
    pub fn note_event_faults(&self, events: &mut [Event]) {
        for group in self.groups.iter().filter(|group| group.on_core) {
            for (member, &id) in group.event_indices.iter().enumerate() {
                let readings: Vec<_> =
                    group.events.iter().filter_map(|events| events[member].read()).collect();
                let event = &mut events[id];
                let turns = if group.is_multiplexed { self.turns() } else { 1 };
                match diagnose(&readings, group.displaced_on, turns) {
                    Ok(caveat) => event.caveats.extend(caveat),
                    Err(why) => event.unavailable = Some(why),
                }
            }
        }
    }
}

/// Returns why a counter counted nothing, or else a caveat if it counted for only part of the time.
fn diagnose(
    readings: &[CounterValue],
    displaced_on: usize,
    turns: usize,
) -> Result<Option<String>, Unsupported> {
    match (readings.iter().any(|reading| reading.value > 0), displaced_on) {
        (false, 0) => Err(perf::pmu_is_silent()),
        (false, _) => Err(perf::counters_are_taken()),
        (true, 0) => Ok((turns > 1).then(|| format!("multiplexed: counted in one window out of {turns}"))),
        (true, cpus) => {
            Ok(Some(format!("its counter was taken for a time on {cpus} CPUs; those spans are left out")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_was_silent_taken_or_multiplexed_says_so() {
        let reading = |value| [CounterValue { value, ..CounterValue::default() }];
        assert!(diagnose(&reading(0), 0, 1).unwrap_err().cause.contains("counted nothing"));
        assert!(diagnose(&[], 2, 1).unwrap_err().cause.contains("taken"));
        assert!(diagnose(&reading(5), 1, 1).unwrap().unwrap().contains("left out"));
        assert!(diagnose(&reading(5), 0, 2).unwrap().unwrap().contains("multiplexed"));
        assert_eq!(diagnose(&reading(5), 0, 1), Ok(None));
    }
}
