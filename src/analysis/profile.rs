//! Adds one event's samples up by stack, to make the profile that a flamegraph or an export shows.

use super::cache::cache_dependent_samples;
use crate::model::{
    Container, Event, EventUse, Frame, Line, Pid, Recording, Sample, Truncation, did_you_mean,
};
use anyhow::{Result, bail, ensure};
use std::collections::BTreeMap;

/// The conditions that a sample must meet to be in a profile.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The event, which is CPU time if none is named.
    pub event: Option<String>,
    pub route: Option<String>,
    pub weight: Option<Weight>,
    /// A thread's name or id.
    pub thread: Option<String>,
    pub pids: Vec<Pid>,
    /// The start of the time range, in nanoseconds since each recording began.
    pub from_ns: u64,
    /// The end of the time range, which is exclusive. `None` is the end of each recording.
    pub to_ns: Option<u64>,
}

impl Filter {
    pub fn covers(&self, time_ns: u64) -> bool {
        time_ns >= self.from_ns && self.to_ns.is_none_or(|to_ns| time_ns < to_ns)
    }

    /// Whether a request passes all the conditions but that on its thread.
    pub fn admits_request(&self, route: Option<&str>, pid: Pid, time_ns: u64) -> bool {
        self.route.as_deref().is_none_or(|wanted| route == Some(wanted))
            && (self.pids.is_empty() || self.pids.contains(&pid))
            && self.covers(time_ns)
    }

    pub fn admits(&self, recording: &Recording, sample: &Sample) -> bool {
        let is_thread = |wanted: &String| {
            *wanted == recording.threads[sample.thread as usize] || wanted.parse() == Ok(sample.tid)
        };
        self.admits_request(recording.route_of(sample), sample.pid, sample.time_ns)
            && self.thread.as_ref().is_none_or(is_thread)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Weight {
    /// The events that each sample stands for
    Period,
    /// The cycles that each sampled load waited
    Latency,
}

/// The samples that share a container, a thread name, a route and a stack.
#[derive(Debug)]
pub struct Trace<'r> {
    pub recording: &'r Recording,
    pub container: Option<&'r Container>,
    pub thread: &'r str,
    pub route: Option<&'r str>,
    /// The frames, root first.
    pub frames: Vec<&'r Frame>,
    /// The line that each frame was running. The list ends with the last line that is known.
    pub lines: &'r [Option<Line>],
    /// Why the stack ends before its thread's entry point, if it does.
    pub cut: Option<Truncation>,
    pub samples: u64,
    pub weight: u64,
}

#[derive(Debug)]
pub struct Profile<'r> {
    pub event: &'r Event,
    /// What the traces' weights measure.
    pub by: Weight,
    pub traces: Vec<Trace<'r>>,
}

impl<'r> Profile<'r> {
    /// Builds the profile of the samples that pass `filter`. If none does, the error says why.
    pub fn new(recordings: &[&'r Recording], filter: &Filter) -> Result<Profile<'r>> {
        let event = choose_event(recordings, filter.event.as_deref())?;
        let mut samples = recordings.iter().flat_map(|recording| {
            recording.samples.iter().filter(|sample| recording.event_of(sample).name == event.name)
        });
        let has_latencies =
            samples.any(|sample| sample.access.is_some_and(|access| access.latency.is_some()));
        let by = filter.weight.unwrap_or(if has_latencies && event.name.ends_with("latency") {
            Weight::Latency
        } else {
            Weight::Period
        });
        ensure!(
            has_latencies || by == Weight::Period,
            "{} samples have no latency; record with `-e mem-latency` on IBS or PEBS",
            event.name
        );
        let mut traces = Vec::new();
        // In the profile of a cache experiment, a sample weighs the part of its CPU time that depends on
        // cache.
        let cache_dependent = (event.usage == EventUse::Experiment).then(|| {
            cache_dependent_samples(recordings, |recording, sample| filter.admits(recording, sample))
        });
        for &recording in recordings {
            let wanted = |sample: &&Sample| {
                recording.event_of(sample).name == event.name && filter.admits(recording, sample)
            };
            let weight = |sample: &Sample| match by {
                Weight::Period => sample.period,
                Weight::Latency => sample
                    .access
                    .and_then(|access| access.latency)
                    .map_or(0, |cycles| sample.count().saturating_mul(cycles.into())),
            };
            traces.extend(match &cache_dependent {
                None => by_stack(
                    recording,
                    recording.samples.iter().filter(wanted).map(|sample| (sample, weight(sample))),
                ),
                Some(parts) => {
                    let in_recording = parts.iter().filter(|part| std::ptr::eq(part.recording, recording));
                    by_stack(
                        recording,
                        in_recording.map(|part| (part.sample, part.ns as u64)).filter(|&(_, ns)| ns > 0),
                    )
                }
            });
        }
        if let Some(route) = &filter.route {
            let known = || recordings.iter().flat_map(|recording| &recording.routes);
            ensure!(
                known().any(|name| name == route),
                "unknown route `{route}`; {}",
                did_you_mean(route, known())
            );
        }
        if let Some(thread) = filter.thread.as_ref().filter(|thread| thread.parse::<u32>().is_err()) {
            let known = || recordings.iter().flat_map(|recording| &recording.threads);
            ensure!(
                known().any(|name| name == thread),
                "unknown thread `{thread}`; {}",
                did_you_mean(thread, known())
            );
        }
        ensure!(
            cache_dependent.is_none() || !traces.is_empty(),
            "no function clearly gained time; run the experiment for longer, or filter less"
        );
        ensure!(
            !traces.is_empty(),
            "no {} sample matches; filter less, record for longer, or raise -F",
            event.name
        );
        let profile = Profile { event, by, traces };
        ensure!(
            profile.weight() < i64::MAX as f64,
            "the samples' periods add up to over 2^63; use fewer files"
        );
        Ok(profile)
    }

    /// The CPU time of the samples that `admits` accepts. Returns `None` if there are none.
    pub(super) fn of_cpu_time(
        recordings: &[&'r Recording],
        admits: impl Fn(&Recording, &Sample) -> bool,
    ) -> Option<Profile<'r>> {
        let traces = recordings.iter().flat_map(|&recording| {
            let admitted = recording.cpu_samples().filter(|sample| admits(recording, sample));
            by_stack(recording, admitted.map(|sample| (sample, sample.period)))
        });
        let event = choose_event(recordings, Some(Event::CPU_TIME)).ok()?;
        let profile = Profile { event, by: Weight::Period, traces: traces.collect() };
        (1.0..i64::MAX as f64).contains(&profile.weight()).then_some(profile)
    }

    pub fn samples(&self) -> u64 {
        self.traces.iter().map(|trace| trace.samples).sum()
    }

    pub fn weight(&self) -> f64 {
        self.traces.iter().map(|trace| trace.weight as f64).sum()
    }
}

fn by_stack<'r>(
    recording: &'r Recording,
    weighted: impl Iterator<Item = (&'r Sample, u64)>,
) -> Vec<Trace<'r>> {
    let mut traces = BTreeMap::new();
    for (sample, weight) in weighted {
        let trace = traces
            .entry((sample.stack, sample.thread, sample.route, sample.container))
            .or_insert_with(|| Trace {
                recording,
                container: recording.container_of(sample),
                lines: &recording.stacks[sample.stack].lines,
                thread: &recording.threads[sample.thread as usize],
                route: recording.route_of(sample),
                frames: recording.frames_of(sample).collect(),
                cut: recording.stacks[sample.stack].cut,
                samples: 0,
                weight: 0,
            });
        trace.samples += sample.count();
        trace.weight = trace.weight.saturating_add(weight);
    }
    traces.into_values().collect()
}

/// Finds the sampled event with this name. The default is CPU time.
fn choose_event<'r>(recordings: &[&'r Recording], name: Option<&str>) -> Result<&'r Event> {
    let events = || recordings.iter().flat_map(|recording| &recording.meta.events);
    let sampled = || events().filter(|event| matches!(event.usage, EventUse::Sampled | EventUse::Experiment));
    // A recording imported from another tool may lack CPU time. Its first event with samples is then the
    // default.
    let first_with_samples = recordings.iter().find_map(|recording| {
        Some(recording.meta.events[recording.samples.iter().map(|sample| sample.event).min()?].name.as_str())
    });
    let name = name
        .or(first_with_samples.filter(|_| sampled().all(|event| event.name != Event::CPU_TIME)))
        .unwrap_or(Event::CPU_TIME);
    if let Some(event) = sampled().find(|event| event.name == name && event.unavailable.is_none()) {
        return Ok(event);
    }
    if let Some(why) =
        events().filter(|event| event.name == name).find_map(|event| event.unavailable.as_ref())
    {
        bail!("{name} is unavailable in this recording: {why}; leave out -e to see CPU time");
    }
    ensure!(
        name != Event::CACHE_SENSITIVITY,
        "this is not the recording of an experiment; make one with `cachelens sensitivity`"
    );
    let working = sampled().filter(|event| event.unavailable.is_none()).map(|event| &event.name);
    bail!("{name} was not sampled; record with `-e {name}`, or {}", did_you_mean(name, working))
}
