//! Turns the kernel's samples into the recording's, and holds each until its route is known.

use super::records::RawSample;
use crate::decode::{self, Fields};
use crate::model::{Access, Batch, CpuId, Cut, Interner, Sample, Stack};
use crate::target::{AddressSpace, Symbols};
use std::collections::HashMap;

/// A thread that reaches no probe for this long is taken to be serving no request.
const LONGEST_WAIT_NS: u64 = 3_000_000_000;

#[derive(Default)]
pub struct Samples {
    cpu: CpuId,
    regions: Interner<String>,
    symbols: Symbols,
    stacks: Interner<Stack>,
    threads: Interner<String>,
    /// By thread: the span that it was sampled in, and those samples.
    waiting: HashMap<u32, (u32, Vec<Sample>)>,
    ready: Vec<Sample>,
}

impl Samples {
    pub fn new(cpu: CpuId) -> Samples {
        Samples { cpu, ..Samples::default() }
    }

    pub fn access(&self, raw: &RawSample) -> Option<Access> {
        let memory = &raw.head.memory;
        let ibs = memory.ibs.get(..memory.ibs_bytes as usize).filter(|ibs| !ibs.is_empty());
        decode::access(
            &Fields { address: memory.address, weight: memory.weight, data_source: memory.data_source, ibs },
            &self.cpu,
        )
    }

    pub fn add(&mut self, raw: &RawSample, space: &AddressSpace, started_ns: u64) {
        let head = &raw.head;
        let name = head.comm.split(|&byte| byte == 0).next().unwrap_or_default();
        let stack = self.stack(raw, space);
        let sample = Sample {
            time_ns: head.time_ns.saturating_sub(started_ns),
            pid: head.pid,
            tid: head.tid,
            thread: self.threads.intern(String::from_utf8_lossy(name).into()),
            cpu: Some(head.cpu),
            route: None,
            event: head.event,
            period: head.period,
            stack: self.stacks.intern(stack),
            access: self.access(raw).map(|access| Access {
                region: access.address.map(|address| self.regions.intern(space.region(address))),
                ..access
            }),
        };
        if head.span == 0 {
            return self.ready.push(sample);
        }
        let (span, held) = self.waiting.entry(head.tid).or_default();
        if std::mem::replace(span, head.span) != head.span {
            self.ready.append(held);
        }
        held.push(sample);
    }

    pub fn span_ended(&mut self, tid: u32, span: u32, route: Option<u32>) {
        if let Some((_, held)) = self.waiting.get_mut(&tid).filter(|waiting| waiting.0 == span) {
            self.ready.extend(held.drain(..).map(|sample| Sample { route, ..sample }));
        }
    }

    fn stack(&mut self, raw: &RawSample, space: &AddressSpace) -> Stack {
        let (kernel, user) = raw.frames.split_at((raw.head.kernel_frames as usize).min(raw.frames.len()));
        // A chain of frame pointers ends at the first address that is not code.
        let in_code =
            user.iter().take_while(|&&address| space.find(address).is_some_and(|m| m.executable)).count();
        // A return address belongs to the instruction after the call, which may be another function's.
        let call_site = |(depth, address): (usize, &u64)| address.wrapping_sub((depth > 0).into());
        let mut frames = Vec::new();
        for address in user.iter().take(in_code.max(1)).enumerate().rev().map(call_site) {
            self.symbols.push_user(space, address, &mut frames);
        }
        for address in kernel.iter().enumerate().rev().map(call_site) {
            self.symbols.push_kernel(address, &mut frames);
        }
        // Nothing in such a chain proves that it reached the thread's entry.
        Stack { frames, cut: Some(Cut::NoFramePointer) }
    }

    /// The samples that are settled at `now_ns`, with the tables that they need.
    pub fn take(&mut self, now_ns: u64) -> Batch {
        for (_, held) in self.waiting.values_mut() {
            let old = held.partition_point(|sample| sample.time_ns + LONGEST_WAIT_NS < now_ns);
            self.ready.extend(held.drain(..old));
        }
        self.waiting.retain(|_, (_, held)| !held.is_empty());
        Batch {
            threads: self.threads.take_fresh(),
            regions: self.regions.take_fresh(),
            frames: self.symbols.frames.take_fresh(),
            stacks: self.stacks.take_fresh(),
            samples: std::mem::take(&mut self.ready),
            ..Batch::default()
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
        let mut samples = Samples::new(CpuId { vendor: "AuthenticAMD".into(), family: 0x1a, model: 0x11 });
        for (span, (route, data2, cycles)) in
            (1..).zip([(0, 3, 400), (0, 3, 600), (0, 1, 50), (1, 0x13, 900)])
        {
            let mut head = types::sample_head { span, period: 1, ..Default::default() };
            let raw = decode::ibs::record(0x81bff, data2, cycles << 32 | 0x12_0081, 0xffff_8000_0000_0040);
            head.memory.ibs[..raw.len()].copy_from_slice(&raw);
            head.memory.ibs_bytes = raw.len() as u32;
            samples.add(&RawSample { head, frames: vec![0x1000] }, &AddressSpace::default(), 0);
            samples.span_ended(0, span, Some(route));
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
                routes: [(0, route.clone()), (1, route)].into(),
                ..Window::default()
            }],
            ..samples.take(u64::MAX)
        };
        let mut recording = Recording::default();
        recording.append(batch).unwrap();
        let files = [(Default::default(), recording)];
        let report = Report::new(&files, &Profiles::load(None).unwrap());
        let json = serde_json::to_value(&report.recordings[0]).unwrap();
        let mean = |route: usize, source| json["routes"][route]["mem_latency"][source]["mean"].as_f64();
        assert_eq!(
            [mean(0, "dram"), mean(0, "l3"), mean(1, "far-dram"), mean(1, "dram")],
            [Some(500.0), Some(50.0), Some(900.0), None]
        );
        let page = crate::render::html::report(&report, &[&files[0].1]).unwrap();
        assert!(page.contains("far-dram") && page.contains("mem-latency, by cycles waited: 4 samples"));
    }
}
