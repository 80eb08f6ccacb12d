//! Evicts the target's data from its CPUs' caches, and checks that the eviction worked.
//!
//! A burst is one pause of the target. In it, each CPU sweeps (reads through) a buffer larger than the cache.
//! The check uses a canary: a pointer chase of our own that is hot before the sweep, and should miss after
//! it.

use super::seize::{SpinBarrier, on_cpus};
use crate::host::chase::{Chase, LINE, random_loads, read_through, small_pages};
use crate::host::clock::{now_ns, thread_cpu_ns};
use crate::host::scheduling::check_realtime;
use crate::model::{Canary, Rung};
use anyhow::Result;
use memmap2::MmapMut;
use std::io;
use std::iter::repeat_n;
use std::ops::Range;

/// Each canary's size in bytes, and the spacing of its lines. The canaries take turns, because the cost of a
/// miss depends on both.
const CANARIES: [(usize, usize); 5] =
    [(256 << 10, 1), (512 << 10, 1), (1 << 20, 1), (2 << 20, 1), (512 << 10, 5)];
/// The sweep goes block by block. A block is larger than a server's L2, so reading it again reaches L3.
const BLOCK_BYTES: usize = 4 << 20;
/// How many times each block is read, since some L3s protect hot lines from data that is read only once. The
/// count starts low, to keep the pause short, and rises while the canary survives.
const PASSES_PER_BLOCK: Range<usize> = 2..6;
/// A pass is added after this many bursts in a row fail to prove an eviction. The count is a judgement: a
/// pass is never taken back, so one noisy canary should not lengthen every later pause.
const FAILURES_BEFORE_EXTRA_PASS: u32 = 3;
/// The number of laps (one load of each line) of the canary before the sweep, which make it as hot as a
/// proxy's hottest data. Each one lengthens the pause.
const WARMING_LAPS: usize = 6;
/// Each burst also times loads in a buffer of one size, a rung, to find how much cache the host really gives.
/// The size starts here, at about that of an L2, and doubles with each burst until the loads miss.
const FIRST_RUNG_BYTES: usize = 512 << 10;
/// How many times the rung is read before it is timed, chosen by judgement. One read may not bring it into an
/// L3 that protects hot lines, and each lengthens the pause.
const RUNG_WARMING_READS: usize = 3;
/// The number of loads that time the rung, a round figure. Fewer would give a noisier mean, and more would
/// lengthen the pause.
const RUNG_LOADS: u32 = 2000;
/// The share of the longest allowed pause after which a burst starts no further step. The rest is for the
/// step in progress, which is one block or one lap and takes a few milliseconds at most.
const WORKING_SHARE_OF_PAUSE: f64 = 0.8;

/// The time after which a burst is abandoned. Each method returns `None`, and does no more, once it has
/// passed.
#[derive(Clone, Copy)]
struct Deadline {
    ns: u64,
}

impl Deadline {
    fn check(self) -> Option<()> {
        (now_ns() < self.ns).then_some(())
    }

    fn read_blocks(self, memory: &[u8], passes_per_block: usize) -> Option<()> {
        let mut passes = memory.chunks(BLOCK_BYTES).flat_map(|block| repeat_n(block, passes_per_block));
        passes.try_for_each(|block| self.check().map(|()| read_through(block, LINE)))
    }

    fn laps<const COUNT: usize>(self, chase: &Chase) -> Option<[f32; COUNT]> {
        let mut laps = [0.0; COUNT];
        laps.iter_mut().try_for_each(|lap| self.check().map(|()| *lap = chase.lap()))?;
        Some(laps)
    }
}

/// The times of one eviction, and what it measured of the host.
pub struct Burst {
    pub start_ns: u64,
    pub sweep_start_ns: u64,
    pub end_ns: u64,
    pub canary: Canary,
    pub rung: Rung,
    /// Whether the burst was abandoned so as not to pause the target for too long.
    pub was_cut: bool,
}

/// The buffers for evictions, and the settings that adapt from one burst to the next.
pub struct Evictor {
    /// The buffer that is swept. Its start also serves as the rung.
    memory: MmapMut,
    sweep_bytes: usize,
    passes: usize,
    /// The number of consecutive bursts whose canary did not prove an eviction.
    failures_in_a_row: u32,
    canaries: Vec<Chase>,
    rung_bytes: usize,
}

impl Evictor {
    pub fn new(sweep_bytes: usize) -> Result<Evictor> {
        check_realtime()?;
        let canaries = CANARIES.into_iter().map(|(bytes, spacing)| Chase::spread(bytes, spacing));
        Ok(Evictor {
            memory: small_pages(sweep_bytes.max(FIRST_RUNG_BYTES))?,
            sweep_bytes,
            passes: PASSES_PER_BLOCK.start,
            failures_in_a_row: 0,
            canaries: canaries.collect::<io::Result<_>>()?,
            rung_bytes: FIRST_RUNG_BYTES,
        })
    }

    pub fn sweep_bytes(&self) -> u64 {
        self.sweep_bytes as u64
    }

    fn sweep(&self, deadline: Deadline) -> Option<()> {
        deadline.read_blocks(&self.memory[..self.sweep_bytes], self.passes)
    }

    /// Times a sweep on the caller's own CPU and at its own priority, which pauses nothing.
    pub fn time_sweep_ns(&self) -> u64 {
        let start_ns = thread_cpu_ns();
        self.sweep(Deadline { ns: u64::MAX });
        thread_cpu_ns() - start_ns
    }

    /// Times the rung and the flushed canary, and then makes the canary hot.
    fn warm_canary(&self, canary: &mut Canary, rung: &mut Rung, deadline: Deadline) -> Option<()> {
        let (chase, memory) = (&self.canaries[0], &self.memory[..self.rung_bytes]);
        (0..RUNG_WARMING_READS).try_for_each(|_| deadline.read_blocks(memory, 1))?;
        rung.load_ns = random_loads(memory, RUNG_LOADS);
        chase.flush();
        [canary.flushed] = deadline.laps(chase)?;
        canary.hot = deadline.laps::<WARMING_LAPS>(chase)?.into_iter().fold(f32::MAX, f32::min);
        Some(())
    }

    /// Times the canary after the sweep.
    fn time_refill(&self, canary: &mut Canary, deadline: Deadline) -> Option<()> {
        let laps: [f32; 5] = deadline.laps(&self.canaries[0])?;
        canary.evicted = laps[0];
        // The first three laps refill the cache, and the last two show what three warm laps would take.
        canary.refill = laps[..3].iter().sum::<f32>() - 1.5 * (laps[3] + laps[4]);
        Some(())
    }

    /// Evicts on all of `cpus` at once, with the canary on the first, and gives up if that would take over
    /// `max_pause_ns`. Each CPU then runs `afterwards`, and the first CPU's result is returned.
    pub fn burst<T: Send>(
        &mut self,
        cpus: &[u32],
        max_pause_ns: u64,
        afterwards: impl Fn(u32) -> T + Sync,
    ) -> Result<(Burst, T)> {
        self.canaries.rotate_left(1);
        let chase = &self.canaries[0];
        let working_ns = (max_pause_ns as f64 * WORKING_SHARE_OF_PAUSE) as u64;
        let barriers = [(); 3].map(|()| SpinBarrier::new(cpus.len()));
        let mut by_cpu = on_cpus(cpus, |cpu| {
            let (start_ns, has_canary) = (now_ns(), cpu == cpus[0]);
            let deadline = Deadline { ns: start_ns.saturating_add(working_ns) };
            let mut canary = Canary { bytes: chase.bytes(), sparse: chase.is_sparse(), ..Canary::default() };
            let mut rung = Rung { bytes: self.rung_bytes as u64, load_ns: 0.0 };
            barriers[0].wait();
            let mut was_cut = has_canary && self.warm_canary(&mut canary, &mut rung, deadline).is_none();
            barriers[1].wait();
            let sweep_start_ns = now_ns();
            was_cut |= self.sweep(deadline).is_none();
            was_cut |= has_canary && self.time_refill(&mut canary, deadline).is_none();
            let end_ns = now_ns();
            barriers[2].wait();
            (Burst { start_ns, sweep_start_ns, end_ns, canary, rung, was_cut }, afterwards(cpu))
        })?;
        let was_cut = by_cpu.iter().any(|(burst, _)| burst.was_cut);
        let end_ns = by_cpu.iter().map(|(burst, _)| burst.end_ns).max().unwrap_or(0);
        let (burst, result) = by_cpu.swap_remove(0);
        self.adapt(&burst);
        Ok((Burst { end_ns, was_cut, ..burst }, result))
    }

    /// Adds a pass to the sweep if the canary keeps surviving, and doubles the rung's size until its loads
    /// miss.
    fn adapt(&mut self, burst: &Burst) {
        self.failures_in_a_row = if burst.canary.proves_eviction() { 0 } else { self.failures_in_a_row + 1 };
        if self.failures_in_a_row == FAILURES_BEFORE_EXTRA_PASS
            && PASSES_PER_BLOCK.contains(&(self.passes + 1))
        {
            (self.passes, self.failures_in_a_row) = (self.passes + 1, 0);
        }
        let should_double =
            burst.rung.load_ns < burst.canary.flushed && 2 * self.rung_bytes <= self.sweep_bytes;
        self.rung_bytes = if should_double { 2 * self.rung_bytes } else { FIRST_RUNG_BYTES };
    }
}
