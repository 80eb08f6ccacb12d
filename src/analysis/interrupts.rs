//! Estimates how much of a request's CPU time went on interrupts and softirqs, from the samples that landed
//! in them.
//!
//! Timing them would take two more BPF programs for each interrupt of the host. A timer can't sample code
//! that has masked interrupts, so a handler's own time shows only in the softirq or the code that follows it.

use super::blame::{Interruption, is_in_probe};
use super::statistics::ratio;
use crate::model::{FrameKind, Recording, Sample};
use std::collections::BTreeMap;

/// The fewest samples from which a share is taken. With 100, a share of a tenth has a standard error of three
/// points.
const MIN_SAMPLES: u64 = 100;
/// The largest share of the time that may be in unnamed kernel code, any of which could be an interrupt. It
/// is a round figure, which keeps the error from that cause within one point.
const MAX_UNNAMED_SHARE: f64 = 0.01;

/// Some samples' CPU time, with the parts that went on interrupts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Interrupted {
    samples: u64,
    all_ns: f64,
    /// The time in interrupts from a device or another CPU.
    from_outside_ns: f64,
    /// The time in softirqs that the thread's own call set off, as a send over loopback does.
    in_own_call_ns: f64,
    /// The time in kernel code that has no names, where an interrupt can't be recognised.
    unnamed_ns: f64,
}

impl Interrupted {
    fn add(&mut self, recording: &Recording, sample: &Sample) {
        let in_kernel = recording.frames_of(sample).filter(|frame| frame.kind == FrameKind::Kernel);
        let (names, ns) = (in_kernel.clone().filter_map(|frame| frame.name.as_deref()), sample.period as f64);
        self.samples += sample.count();
        self.all_ns += ns;
        match Interruption::of(names.clone()) {
            Some(Interruption::FromOutside) => self.from_outside_ns += ns,
            Some(Interruption::InOwnCall) => self.in_own_call_ns += ns,
            None if in_kernel.count() > 0 && names.count() == 0 => self.unnamed_ns += ns,
            None => {}
        }
    }

    /// Adds up the samples by a key. Those in our own probes are left out.
    fn grouped<'r, Key: Ord>(
        recordings: &[&'r Recording],
        key_of: impl Fn(&'r Recording, &Sample) -> Key,
    ) -> BTreeMap<Key, Interrupted> {
        let mut sums = BTreeMap::<_, Interrupted>::new();
        for &recording in recordings {
            for sample in
                recording.distinct_cpu_samples().iter().filter(|sample| !is_in_probe(recording, sample))
            {
                sums.entry(key_of(recording, sample)).or_default().add(recording, sample);
            }
        }
        sums
    }

    /// Adds up the samples of each route, and under `None` those of no route.
    pub fn by_route<'r>(recordings: &[&'r Recording]) -> BTreeMap<Option<&'r str>, Interrupted> {
        Interrupted::grouped(recordings, Recording::route_of)
    }

    /// Adds up the samples of all routes.
    pub fn of(recordings: &[&Recording]) -> Interrupted {
        Interrupted::grouped(recordings, |_, _| ()).remove(&()).unwrap_or_default()
    }

    /// Returns `None` if the samples are too few, or if too much of their time is in unnamed kernel code.
    fn share_of(&self, ns: f64) -> Option<f64> {
        ratio(ns, self.all_ns)
            .filter(|_| self.samples >= MIN_SAMPLES && self.unnamed_ns <= MAX_UNNAMED_SHARE * self.all_ns)
    }

    /// The share of the time that went on interrupts and softirqs of any cause.
    pub fn share(&self) -> Option<f64> {
        self.share_of(self.from_outside_ns + self.in_own_call_ns)
    }

    /// The share of the time that went on interrupts which the program had no part in.
    pub fn share_from_outside(&self) -> Option<f64> {
        self.share_of(self.from_outside_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::sampled;

    #[test]
    fn interrupts_are_told_from_a_calls_own_softirq_and_unnamed_code_gives_no_figure() {
        let shares = |stacks: &[(&str, usize)]| {
            let found = Interrupted::of(&[&sampled(stacks)]);
            (found.share(), found.share_from_outside())
        };
        let stacks = [
            ("app`serve;k`__sys_sendto;k`do_softirq;k`tcp_v4_rcv", 20),
            ("app`serve;k`__sys_sendto;k`asm_common_interrupt;k`handle_softirqs", 5),
            ("app`serve;k`__sys_sendto", 25),
            ("app`serve", 50),
        ];
        assert_eq!(shares(&stacks), (Some(0.25), Some(0.05)));
        assert_eq!(shares(&stacks[..3]), (None, None));
        assert_eq!(shares(&[("app`serve;k`", 20), ("app`serve", 80)]), (None, None));
    }
}
