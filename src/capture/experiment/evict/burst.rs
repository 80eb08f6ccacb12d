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
/// The laps of the canary before the sweep, which make it as hot as a proxy's hottest data. Each one
/// lengthens the pause.
const WARMING_LAPS: usize = 6;
/// Each burst also times loads in a buffer of one size, a rung, to find how much cache the host really gives.
/// The size starts here, at about that of an L2, and doubles with each burst until the loads miss.
const FIRST_RUNG_BYTES: usize = 512 << 10;

/// The times of one eviction, and what it measured of the host.
pub struct Burst {
    pub start_ns: u64,
    pub sweep_start_ns: u64,
    pub end_ns: u64,
    pub canary: Canary,
    pub rung: Rung,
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

    fn sweep(&self) {
        for block in self.memory[..self.sweep_bytes].chunks(BLOCK_BYTES) {
            (0..self.passes).for_each(|_| read_through(block, LINE));
        }
    }

    /// Times a sweep on the caller's own CPU and at its own priority, which pauses nothing.
    pub fn time_sweep_ns(&self) -> u64 {
        let start_ns = thread_cpu_ns();
        self.sweep();
        thread_cpu_ns() - start_ns
    }

    /// Evicts on all of `cpus` at once, with the canary on the first. Each CPU then runs `afterwards`, and
    /// the first CPU's result is returned.
    pub fn burst<T: Send>(
        &mut self,
        cpus: &[u32],
        afterwards: impl Fn(u32) -> T + Sync,
    ) -> Result<(Burst, T)> {
        self.canaries.rotate_left(1);
        let chase = &self.canaries[0];
        let barriers = [(); 3].map(|()| SpinBarrier::new(cpus.len()));
        let mut by_cpu = on_cpus(cpus, |cpu| {
            let (start_ns, has_canary) = (now_ns(), cpu == cpus[0]);
            let mut canary = Canary { bytes: chase.bytes(), sparse: chase.is_sparse(), ..Canary::default() };
            let mut rung = Rung { bytes: self.rung_bytes as u64, load_ns: 0.0 };
            barriers[0].wait();
            if has_canary {
                let memory = &self.memory[..self.rung_bytes];
                (0..3).for_each(|_| read_through(memory, LINE));
                rung.load_ns = random_loads(memory, 2000);
                chase.flush();
                canary.flushed = chase.lap();
                canary.hot = (0..WARMING_LAPS).map(|_| chase.lap()).fold(f32::MAX, f32::min);
            }
            barriers[1].wait();
            let sweep_start_ns = now_ns();
            self.sweep();
            if has_canary {
                let laps = [(); 5].map(|()| chase.lap());
                canary.evicted = laps[0];
                // The first three laps refill the cache, and the last two show what three warm laps would
                // take.
                canary.refill = laps[..3].iter().sum::<f32>() - 1.5 * (laps[3] + laps[4]);
            }
            let end_ns = now_ns();
            barriers[2].wait();
            (Burst { start_ns, sweep_start_ns, end_ns, canary, rung }, afterwards(cpu))
        })?;
        let end_ns = by_cpu.iter().map(|(burst, _)| burst.end_ns).max().unwrap_or(0);
        let (burst, result) = by_cpu.swap_remove(0);
        self.adapt(&burst);
        Ok((Burst { end_ns, ..burst }, result))
    }

    /// Adds a pass to the sweep if the canary keeps surviving, and doubles the rung's size until its loads
    /// miss.
    fn adapt(&mut self, burst: &Burst) {
        self.failures_in_a_row = if burst.canary.proves_eviction() { 0 } else { self.failures_in_a_row + 1 };
        if self.failures_in_a_row == 3 && PASSES_PER_BLOCK.contains(&(self.passes + 1)) {
            (self.passes, self.failures_in_a_row) = (self.passes + 1, 0);
        }
        let should_double =
            burst.rung.load_ns < burst.canary.flushed && 2 * self.rung_bytes <= self.sweep_bytes;
        self.rung_bytes = if should_double { 2 * self.rung_bytes } else { FIRST_RUNG_BYTES };
    }
}
