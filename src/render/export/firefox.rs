//! Exports a timeline for the Firefox Profiler: each thread's samples, with markers for its slowest requests
//! and its stalls, in which one request held the thread while others waited.
//!
//! A sample's route is the root of its stack, so that the call tree divides by route.

use crate::analysis::Filter;
use crate::model::{Event, FrameKind, Pid, Recording, RouteId, Sample, Tid};
use crate::render::printable;
use anyhow::{Result, ensure};
use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CpuDelta, Frame, FrameFlags, FrameInfo, MarkerFieldFlags,
    MarkerFieldFormat, MarkerLocations, MarkerTiming, ProcessHandle, Profile, ReferenceTimestamp,
    SamplingInterval, StackHandle, StaticSchemaMarker, StaticSchemaMarkerField, StringHandle, ThreadHandle,
    Timestamp,
};
use std::collections::HashMap;
use std::time::Duration;

/// The marker of a slow request or of a stall.
struct Episode {
    name: StringHandle,
    route: StringHandle,
    detail: StringHandle,
}

const fn text_field(key: &'static str, label: &'static str) -> StaticSchemaMarkerField {
    StaticSchemaMarkerField {
        key,
        label,
        format: MarkerFieldFormat::String,
        flags: MarkerFieldFlags::SEARCHABLE,
    }
}

impl StaticSchemaMarker for Episode {
    const UNIQUE_MARKER_TYPE_NAME: &str = "Request";
    const LOCATIONS: MarkerLocations = MarkerLocations::MARKER_CHART
        .union(MarkerLocations::MARKER_TABLE)
        .union(MarkerLocations::TIMELINE_OVERVIEW);
    const CHART_LABEL: Option<&str> = Some("{marker.data.route}");
    const TABLE_LABEL: Option<&str> = Some("{marker.data.route}: {marker.data.detail}");
    const FIELDS: &[StaticSchemaMarkerField] =
        &[text_field("route", "Route"), text_field("detail", "Detail")];

    fn name(&self, _: &mut Profile) -> StringHandle {
        self.name
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, field_index: u32) -> StringHandle {
        [self.route, self.detail][field_index as usize]
    }

    fn number_field_value(&self, _: u32) -> f64 {
        unreachable!("every field is text")
    }
}

/// Adds one recording to the profile.
struct Timeline<'a> {
    profile: &'a mut Profile,
    recording: &'a Recording,
    categories: &'a HashMap<FrameKind, CategoryHandle>,
    /// The time from the start of the earliest recording to the start of this one.
    offset_ns: u64,
    processes: HashMap<Pid, ProcessHandle>,
    threads: HashMap<(Pid, Tid), ThreadHandle>,
}

impl Timeline<'_> {
    fn time(&self, since_start_ns: u64) -> Timestamp {
        Timestamp::from_nanos_since_reference(self.offset_ns.saturating_add(since_start_ns))
    }

    /// Finds the thread, or adds it with `name` if it is new.
    fn thread(&mut self, pid: Pid, tid: Tid, name: &str) -> ThreadHandle {
        let (start, program) = (self.time(0), printable(&self.recording.meta.program));
        let process =
            *self.processes.entry(pid).or_insert_with(|| self.profile.add_process(&program, pid.0, start));
        *self.threads.entry((pid, tid)).or_insert_with(|| {
            let thread = self.profile.add_thread(process, tid.0, start, tid == pid.main_thread());
            self.profile.set_thread_name(thread, &printable(name));
            self.profile.set_thread_show_markers_in_timeline(thread, true);
            thread
        })
    }

    fn stack(&mut self, thread: ThreadHandle, sample: &Sample) -> Option<StackHandle> {
        let recording = self.recording;
        let route = recording.route_of(sample).map(|route| format!("[route: {route}]"));
        let cut = recording.stacks[sample.stack].cut.map(|cut| cut.label());
        let roots = route.into_iter().chain(cut).map(|label| (label, CategoryHandle::OTHER));
        let frames = recording.frames_of(sample).map(|frame| (frame.label(), self.categories[&frame.kind]));
        let frames: Vec<_> = (roots.chain(frames))
            .map(|(label, category)| FrameInfo {
                frame: Frame::Label(self.profile.intern_string(&printable(&label))),
                category_pair: category.into(),
                flags: FrameFlags::empty(),
            })
            .collect();
        self.profile.intern_stack_frames(thread, frames.into_iter())
    }

    /// The format counts whole samples, so one that stands for several `unit`s of its event weighs that many.
    fn add_sample(&mut self, sample: &Sample, unit: u64) {
        let thread = self.thread(sample.pid, sample.tid, &self.recording.threads[sample.thread as usize]);
        let is_cpu_time = self.recording.event_of(sample).name == Event::CPU_TIME;
        let cpu_time = CpuDelta::from_nanos(if is_cpu_time { sample.period } else { 0 });
        let (stack, weight) =
            (self.stack(thread, sample), (sample.period as f64 / unit as f64).round() as i32);
        self.profile.add_sample(thread, self.time(sample.time_ns), stack, cpu_time, weight);
    }

    fn add_marker(&mut self, marker: Marker, filter: &Filter) {
        let Marker { name, pid, tid, route, start_ns, duration_ns, detail } = marker;
        let route = route.map(|route| self.recording.routes[route].as_str());
        // Only samples have a thread's name, so under a filter by name the thread must already have a sample.
        let is_shown = filter.thread.is_none() || self.threads.contains_key(&(pid, tid));
        if is_shown && filter.admits_request(route, pid, start_ns) {
            let thread = self.thread(pid, tid, &self.recording.meta.program);
            let timing =
                MarkerTiming::Interval(self.time(start_ns), self.time(start_ns.saturating_add(duration_ns)));
            let [name, route, detail] = [name, route.unwrap_or("no route"), &detail]
                .map(|text| self.profile.intern_string(&printable(text)));
            self.profile.add_marker(thread, timing, Episode { name, route, detail });
        }
    }
}

struct Marker {
    name: &'static str,
    pid: Pid,
    tid: Tid,
    route: Option<RouteId>,
    start_ns: u64,
    duration_ns: u64,
    detail: String,
}

fn markers(recording: &Recording) -> impl Iterator<Item = Marker> {
    let time = |ns: u64| crate::model::units::nanoseconds(ns as f64);
    let slowest = recording.windows.iter().flat_map(|window| &window.slowest).map(move |slow| {
        let status = slow.status.map(|status| format!("status {status}"));
        let cpu = slow.cpu_ns.map(|ns| format!("{} of CPU time", time(ns.saturating_sub(slow.probe_ns))));
        Marker {
            name: "Slow request",
            pid: slow.pid,
            tid: slow.tid,
            route: Some(slow.route),
            start_ns: slow.start_ns,
            duration_ns: slow.wall_ns,
            detail: Vec::from_iter(status.into_iter().chain(cpu)).join(", "),
        }
    });
    let stalls = recording.windows.iter().flat_map(|window| &window.stalls).map(move |stall| Marker {
        name: "Stall",
        pid: stall.pid,
        tid: stall.tid,
        route: stall.route,
        start_ns: stall.seen_ns,
        duration_ns: stall.held_ns(),
        detail: format!(
            "{} running and {} blocked, drawn from its first sample",
            time(stall.running_ns),
            time(stall.blocked_ns)
        ),
    });
    slowest.chain(stalls)
}

/// The JSON of the samples of `event` that pass `filter`.
pub fn export(recordings: &[Recording], event: &Event, filter: &Filter) -> Result<Vec<u8>> {
    ensure!(
        recordings.iter().all(|recording| recording.meta.merged.is_none()),
        "the fleet keeps no times of samples; make a timeline from a host's files, with `cachelens flamegraph`"
    );
    let samples_of = |recording: &'_ Recording| -> Vec<Sample> {
        let is_wanted = |sample: &&Sample| {
            recording.event_of(sample).name == event.name && filter.admits(recording, sample)
        };
        recording.samples.iter().filter(is_wanted).cloned().collect()
    };
    let samples: Vec<_> = recordings.iter().map(samples_of).collect();
    let unit = samples.iter().flatten().map(|sample| sample.period).min().unwrap_or(1).max(1);
    // The viewer takes the interval for the time that a sample of weight 1 stands for.
    let is_time = [Event::CPU_TIME, Event::OFF_CPU].contains(&event.name.as_str());
    let interval =
        if is_time { SamplingInterval::from_nanos(unit) } else { SamplingInterval::from_millis(1) };
    let first_ns = recordings.iter().map(|recording| recording.meta.started_unix_ns).min().unwrap_or(0);
    let title = format!("{} {}", recordings.first().map_or("", |first| &first.meta.program), event.name);
    let start = ReferenceTimestamp::from_duration_since_unix_epoch(Duration::from_nanos(first_ns));
    let mut profile = Profile::new(&printable(&title), start, interval);
    profile.set_symbolicated(true);
    let categories = HashMap::from([
        (FrameKind::Native, profile.add_category("Native", CategoryColor::Orange)),
        (FrameKind::Lua, profile.add_category("Lua", CategoryColor::Green)),
        (FrameKind::Kernel, profile.add_category("Kernel", CategoryColor::Blue)),
    ]);
    for (recording, samples) in recordings.iter().zip(&samples) {
        let (processes, threads) = Default::default();
        let offset_ns = recording.meta.started_unix_ns - first_ns;
        let mut timeline = Timeline {
            profile: &mut profile,
            recording,
            categories: &categories,
            offset_ns,
            processes,
            threads,
        };
        samples.iter().for_each(|sample| timeline.add_sample(sample, unit));
        markers(recording).for_each(|marker| timeline.add_marker(marker, filter));
    }
    Ok(serde_json::to_vec(&profile)?)
}
