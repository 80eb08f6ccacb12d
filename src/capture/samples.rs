//! Turns the kernel's samples into the recording's, and holds each until its route is known.

use super::records::RawSample;
use crate::model::{Batch, Cut, Interner, Sample, Stack};
use crate::target::{AddressSpace, Symbols};
use std::collections::HashMap;

/// A thread that reaches no probe for this long is taken to be serving no request.
const LONGEST_WAIT_NS: u64 = 3_000_000_000;

#[derive(Default)]
pub struct Samples {
    symbols: Symbols,
    stacks: Interner<Stack>,
    threads: Interner<String>,
    /// By thread: the span that it was sampled in, and those samples.
    waiting: HashMap<u32, (u32, Vec<Sample>)>,
    ready: Vec<Sample>,
}

impl Samples {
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
            frames: self.symbols.frames.take_fresh(),
            stacks: self.stacks.take_fresh(),
            samples: std::mem::take(&mut self.ready),
            ..Batch::default()
        }
    }
}
