//! Simulates what BPF would send in one second on a large host, and runs it through the code that a real
//! recording uses. The benchmarks use it to time user space without such a host.

use super::ledger::{Row, SharedHistogram, SharedSums, take_rows};
use super::programs::types;
use super::records::{Plain, Record, parse};
use super::samples::Samples;
use super::slowest;
use super::targets::Process;
use crate::model::{
    Batch, Event, EventId, EventUse, Histogram, Meta, Pid, RouteId, Tid, Window, WorkerWindow,
};
use crate::target::{AddressSpace, Binaries};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The hardware threads of the largest CPU in `profiles/hosts`.
const THREADS: u32 = 384;
/// The requests in each second, over all threads.
const REQUESTS: u32 = 1_000_000;
/// The samples in each second, at the default rate of 99 Hz.
const SAMPLES_PER_THREAD: u32 = 99;
const ROUTES: u32 = 64;
/// The number of copies of the histograms that this CPU gets, which is one for each L3 domain.
const SHARDS: u32 = 12;
const COUNTERS: [EventId; 6] = [EventId(1), EventId(2), EventId(3), EventId(4), EventId(5), EventId(6)];
/// The number of histograms for each route (class of requests): the fixed ones, CPU time and the counters.
const COLUMNS: usize = types::column::COLUMN_METERS.0 as usize + 1 + COUNTERS.len();
/// The number of distinct call paths. Each has `DEPTH` frames, and a leaf that is anywhere in a function.
const CALL_PATHS: usize = 4000;
const DEPTH: usize = 30;

pub struct Replay {
    samples: Samples,
    process: Process,
    /// Each call path's addresses. They are in our own code, which stands in for the proxy's.
    paths: Vec<Vec<u64>>,
    /// The bytes of each record in the simulated ring buffer.
    ring: Vec<Vec<u8>>,
    histograms: Vec<SharedHistogram>,
    /// The number of seconds simulated so far.
    second: u64,
    random: fastrand::Rng,
}

impl Default for Replay {
    fn default() -> Replay {
        let space =
            AddressSpace::read(Pid::own(), &mut Binaries::default()).expect("we can read our own maps");
        let code = space.find(parse as *const () as u64).expect("this is code");
        let mut random = fastrand::Rng::with_seed(1);
        let addresses: Vec<u64> = (0..3000).map(|_| random.u64(code.start..code.end - 256)).collect();
        let paths = (0..CALL_PATHS)
            .map(|_| (0..DEPTH).map(|_| addresses[random.usize(..addresses.len())]).collect())
            .collect();
        let empty = |_| SharedHistogram {
            sum: AtomicU64::new(0),
            buckets: [const { AtomicU32::new(0) }; Histogram::BUCKETS],
        };
        let histograms = (0..(SHARDS * ROUTES) as usize * COLUMNS).map(empty).collect();
        let mut process = Process::default();
        process.space = space;
        Replay {
            samples: Samples::default(),
            process,
            paths,
            ring: Vec::new(),
            histograms,
            second: 0,
            random,
        }
    }
}

impl Replay {
    /// Fills the ring and the histograms as the kernel would in a second, with every request probed.
    pub fn fill(&mut self) {
        use types::record_kind as Kind;
        let random = &mut self.random;
        for histogram in &self.histograms {
            histogram.sum.store(u64::from(REQUESTS / SHARDS / ROUTES) * 50_000, Relaxed);
            for _ in 0..REQUESTS / SHARDS / ROUTES {
                histogram.buckets[300 + random.usize(..100) + random.usize(..100)].fetch_add(1, Relaxed);
            }
        }
        self.ring.clear();
        for (span, tid) in (1..=SAMPLES_PER_THREAD).flat_map(|span| (1..=THREADS).map(move |tid| (span, tid)))
        {
            let time_ns = self.second * 1_000_000_000 + u64::from(span) * 10_000_000;
            let head = types::sample_head {
                kind: Kind::RECORD_SAMPLE.0,
                outcome: types::outcome::OUTCOME_COMPLETE.0,
                time_ns,
                tid,
                cpu: tid - 1,
                span,
                period: 10_101_010,
                route: -1,
                ..Default::default()
            };
            let mut frames = self.paths[random.usize(..CALL_PATHS) >> random.usize(..6)].clone();
            frames[0] += 8 * random.u64(..8);
            self.ring.push([head.as_bytes(), bytemuck::cast_slice(&frames)].concat());
            let ended = types::span_record {
                kind: Kind::RECORD_SPAN.0,
                tid,
                span,
                route: random.i32(0..ROUTES as i32),
            };
            self.ring.push(ended.as_bytes().into());
        }
        for route in (0..ROUTES).flat_map(|route| [route; 30]) {
            let slow = types::slow_record {
                kind: Kind::RECORD_SLOW.0,
                route,
                wall_ns: random.u64(..1 << 30),
                ..Default::default()
            };
            self.ring.push(slow.as_bytes().into());
        }
    }

    /// Parses the records in the ring, and returns their number.
    pub fn decode(&self) -> usize {
        self.ring.iter().filter_map(|bytes| std::hint::black_box(parse(bytes))).count()
    }

    /// Symbolises the samples, and keeps the slowest requests.
    pub fn receive(&mut self) -> (Batch, Window) {
        let mut slow = Vec::new();
        for record in self.ring.iter().filter_map(|bytes| parse(bytes)) {
            match record {
                Record::Sample(raw) => {
                    self.samples.add(&raw, self.samples.access(&raw), &self.process, None, 0);
                }
                Record::Span(span) => {
                    self.samples.span_ended(Tid(span.tid), span.span, Some(RouteId(span.route as u32)))
                }
                Record::Slow(raw) => slow.push(slowest::decode(&raw, RouteId(raw.route), 0, &COUNTERS, true)),
                _ => {}
            }
        }
        (self.samples.take(u64::MAX), Window { slowest: slowest::choose(slow), ..Window::default() })
    }

    /// Drains the histograms into `window`.
    pub fn merge(&self, window: &mut Window) {
        let sums = SharedSums::default();
        for route in 0..ROUTES {
            let copies = self.histograms.chunks(COLUMNS).skip(route as usize).step_by(ROUTES as usize);
            let rows: Vec<_> = copies.map(|histograms| Row { sums: &sums, histograms }).collect();
            window.routes.insert(RouteId(route), take_rows(&rows, &COUNTERS, true));
        }
    }

    /// Does all that user space does for a second's data, up to the writing.
    pub fn batch(&mut self) -> Batch {
        let (mut batch, mut window) = self.receive();
        self.merge(&mut window);
        window.start_ns = self.second * 1_000_000_000;
        window.duration_ns = 1_000_000_000;
        window.probed_ns = 1_000_000_000;
        let worker = |tid| WorkerWindow {
            pid: Pid(0),
            tid: Tid(tid),
            domain: Some(tid / 32),
            requests: 2600,
            cpu_ns: 1,
            running_ns: 1,
            runnable_ns: Some(0),
        };
        window.workers = (1..=THREADS).map(worker).collect();
        if self.second == 0 {
            let counted = COUNTERS.map(|number| Event::new(&format!("counter-{number}"), EventUse::Counted));
            let events =
                [Event::new(Event::CPU_TIME, EventUse::Sampled)].into_iter().chain(counted).collect();
            batch.meta = Some(Meta { events, proxy: Some("simulated".into()), ..Meta::fresh() });
            batch.routes = (0..ROUTES).map(|route| format!("/route{route}")).collect();
        }
        self.second += 1;
        Batch { windows: vec![window], ..batch }
    }
}
