//! Turns the raw samples from BPF into the recording's samples, and holds each until its route is known.
//!
//! A route is a class of requests. A span is a thread's time from one request probe to the next. BPF learns
//! which request a span served only when the span ends, so a sample waits for the end of its span.

use super::records::RawSample;
use super::stacks::{Stacks, fingerprint, lua_mode};
use super::targets::Process;
use crate::decode::{self, Fields};
use crate::model::{
    Access, Batch, CpuId, EventId, Interner, Pid, RouteId, Sample, Stack, StackId, Tid, Witness,
};
use crate::target::process;
use std::collections::HashMap;

/// How long a sample waits for its span to end. A thread that reaches no probe for this long is taken to be
/// serving no request. A longer wait would hold more samples in memory.
const LONGEST_WAIT_NS: u64 = 3_000_000_000;
/// The most stacks that are remembered by their fingerprints, which take about 4 MB.
const MAX_FINGERPRINTS: usize = 200_000;

/// The off-CPU sample of a thread that has not run since, so that the length of its sleep is not yet known.
struct OpenSleep {
    sample: Sample,
    /// The number of the span in which the thread went to sleep, or 0 if it was in none.
    span: u32,
}

#[derive(Default)]
pub struct Samples {
    cpu: CpuId,
    /// The names of the memory regions that sampled data addresses fell in.
    regions: Interner<String>,
    pub names: Stacks,
    off_cpu_event: Option<EventId>,
    /// The off-CPU sample of each thread that has not run since.
    asleep: HashMap<Tid, OpenSleep>,
    stacks: Interner<Stack, StackId>,
    /// The stacks that have been named, by their fingerprints. Most samples repeat one.
    named_before: HashMap<u64, StackId>,
    threads: Interner<String>,
    /// The samples that await the end of their span, which gives their route, by thread and span.
    waiting: HashMap<(Tid, u32), Vec<Sample>>,
    ready: Vec<Sample>,
    /// A cross-check of the accounting: how often a sample's own route differed from its span's.
    pub witness: Witness,
}

impl Samples {
    pub fn new(cpu: CpuId, off_cpu_event: Option<EventId>) -> Samples {
        Samples { cpu, off_cpu_event, ..Samples::default() }
    }

    /// Decodes the memory access that an IBS or PEBS sample describes, if there is one.
    pub fn access(&self, raw: &RawSample) -> Option<Access> {
        let memory = &raw.head.memory;
        let ibs = memory.ibs.get(..memory.ibs_bytes as usize).filter(|ibs| !ibs.is_empty());
        decode::access(
            &Fields { address: memory.address, weight: memory.weight, data_source: memory.data_source, ibs },
            &self.cpu,
        )
    }

    /// Names a sample's stack, and adds the stack to the recording.
    pub fn add_stack(&mut self, raw: &RawSample, process: &Process) -> StackId {
        if self.named_before.len() >= MAX_FINGERPRINTS {
            self.named_before.clear();
        }
        let mut name = || self.stacks.intern(self.names.name(raw, process));
        match fingerprint(raw, process) {
            Some(fingerprint) => *self.named_before.entry(fingerprint).or_insert_with(name),
            None => name(),
        }
    }

    /// Queues a sample. `route` is the route that BPF found on the stack, if any, and
    /// `started_ns` is the start of the recording.
    pub fn add(
        &mut self,
        raw: &RawSample,
        access: Option<Access>,
        process: &Process,
        route: Option<RouteId>,
        started_ns: u64,
    ) {
        let (head, space) = (&raw.head, &process.space);
        let name = head.comm.split(|&byte| byte == 0).next().unwrap_or_default();
        let stack = self.add_stack(raw, process);
        let sample = Sample {
            time_ns: head.time_ns.saturating_sub(started_ns),
            pid: Pid(head.pid),
            tid: Tid(head.tid),
            thread: self.threads.intern(String::from_utf8_lossy(name).into()),
            cpu: Some(head.cpu),
            route,
            lua: lua_mode(raw, process),
            container: process.container,
            others: 0,
            event: EventId(head.event),
            period: head.period,
            stack,
            access: access.map(|access| Access {
                region: access.address.map(|address| self.regions.intern(space.region(address))),
                ..access
            }),
        };
        if Some(sample.event) == self.off_cpu_event {
            self.asleep.insert(sample.tid, OpenSleep { sample, span: head.span });
        } else {
            self.queue(sample, head.span);
        }
    }

    fn queue(&mut self, sample: Sample, span: u32) {
        if span == 0 {
            return self.ready.push(sample);
        }
        self.waiting.entry((sample.tid, span)).or_default().push(sample);
    }

    /// Completes a thread's off-CPU sample. One sleep in every `period` is sampled, so the sample's weight
    /// becomes the length of the sleep times the period.
    pub fn woke(&mut self, tid: Tid, time_ns: u64) {
        if let Some(OpenSleep { sample, span }) = self.asleep.remove(&tid) {
            let period = time_ns.saturating_sub(sample.time_ns).saturating_mul(sample.period);
            self.queue(Sample { period, ..sample }, span);
        }
    }

    /// Ends every sleep at the end of the recording. The samples of threads that have exited are left out.
    pub fn wake_all(&mut self, time_ns: u64) {
        let sleepers = self.asleep.values().map(|asleep| &asleep.sample);
        let alive = sleepers.filter(|sample| process::thread_stat(sample.pid, sample.tid).is_some());
        let threads: Vec<_> = alive.map(|sample| sample.tid).collect();
        threads.into_iter().for_each(|tid| self.woke(tid, time_ns));
    }

    /// Compares the routes that a span's samples found for themselves with the route that the span was charged to.
    /// Samples that found `exempt` are left out.
    pub fn check_span(&mut self, tid: Tid, span: u32, charged: Option<RouteId>, exempt: Option<RouteId>) {
        let held = self.waiting.get(&(tid, span)).into_iter().flatten();
        for sample in held.filter(|sample| sample.route.is_some() && sample.route != exempt) {
            self.witness.samples_compared += 1;
            self.witness.samples_differing += u64::from(sample.route != charged);
        }
    }

    pub fn span_ended(&mut self, tid: Tid, span: u32, route: Option<RouteId>) {
        let held = self.waiting.remove(&(tid, span)).unwrap_or_default();
        self.ready.extend(held.into_iter().map(|sample| Sample { route: route.or(sample.route), ..sample }));
    }

    /// Returns the samples whose span has ended or has timed out by `now_ns`, with the new names and stacks
    /// that they refer to.
    pub fn take(&mut self, now_ns: u64) -> Batch {
        for held in self.waiting.values_mut() {
            let timed_out = held.partition_point(|sample| sample.time_ns + LONGEST_WAIT_NS < now_ns);
            self.ready.extend(held.drain(..timed_out));
        }
        self.waiting.retain(|_, held| !held.is_empty());
        Batch {
            threads: self.threads.take_new(),
            regions: self.regions.take_new(),
            stacks: self.stacks.take_new(),
            samples: std::mem::take(&mut self.ready),
            ..self.names.symbols.take_new()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::programs::types;
    use super::*;
    use crate::analysis::Report;
    use crate::model::{Event, EventUse, Histogram, Meta, Recording, RouteWindow, Window};
    use crate::profiles::Profiles;

    #[test]
    fn ibs_records_reach_the_report_by_route_and_source() {
        let mut samples =
            Samples::new(CpuId { vendor: "AuthenticAMD".into(), family: 0x1a, model: 0x11 }, None);
        for (span, (route, data2, cycles)) in
            (1..).zip([(0, 3, 400), (0, 3, 600), (0, 1, 50), (1, 0x13, 900)])
        {
            let mut head = types::sample_head { span, period: 1, ..Default::default() };
            let raw = decode::ibs::record(0x81bff, data2, cycles << 32 | 0x12_0081, 0xffff_8000_0000_0040);
            head.memory.ibs[..raw.len()].copy_from_slice(&raw);
            head.memory.ibs_bytes = raw.len() as u32;
            let raw = RawSample { head, frames: vec![0x1000] };
            samples.add(&raw, samples.access(&raw), &Process::default(), None, 0);
            samples.span_ended(Tid(0), span, Some(RouteId(route)));
        }
        let one = Histogram::from_iter([1]);
        let route = RouteWindow { requests: 1, cpu_ns: one.clone(), wall_ns: one, ..RouteWindow::default() };
        let batch = Batch {
            meta: Some(Meta {
                events: vec![Event::new(Event::MEM_LATENCY, EventUse::Sampled)],
                ..Meta::default()
            }),
            routes: vec!["/a".into(), "/b".into()],
            windows: vec![Window {
                probed_ns: 1,
                routes: [(RouteId(0), route.clone()), (RouteId(1), route)].into(),
                ..Window::default()
            }],
            ..samples.take(u64::MAX)
        };
        let mut recording = Recording::default();
        recording.append(batch).unwrap();
        let files = [recording];
        let report = Report::new(&files, &Profiles::load(None).unwrap());
        let json = serde_json::to_value(&report.recordings[0]).unwrap();
        let mean = |route: usize, source| json["routes"][route]["mem_latency"][source]["mean"].as_f64();
        assert_eq!(
            [mean(0, "dram"), mean(0, "l3"), mean(1, "far-dram"), mean(1, "dram")],
            [Some(500.0), Some(50.0), Some(900.0), None]
        );
        let page = crate::render::report::html(&report).unwrap();
        assert!(page.contains("far-dram") && page.contains("mem-latency, by cycles waited: 4 samples"));
    }
}
