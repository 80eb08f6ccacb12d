//! Fills the caches of the target's CPUs with other data, and checks on data of our own that this worked.

use super::seize::{SpinBarrier, on_cpus};
use crate::host::chase::{Chase, LINE, random_loads, read_through, small_pages};
use crate::host::clock::{now_ns, thread_cpu_ns};
use crate::host::scheduling::check_realtime;
use crate::model::{Canary, Rung};
use anyhow::Result;
use memmap2::MmapMut;
use std::io;
use std::ops::Range;

/// A canary is a pointer chase of our own, whose latency shows whether an eviction worked. Each has a size in bytes and
/// a spacing in lines. They take turns, because the cost of a line depends on both.
const CANARIES: [(usize, usize); 5] =
    [(256 << 10, 1), (512 << 10, 1), (1 << 20, 1), (2 << 20, 1), (512 << 10, 5)];
/// A block is larger than any L2. Some L3s protect hot lines from data that is read only once, so each block is read
/// several times.
const BLOCK_BYTES: usize = 4 << 20;
const PASSES: Range<usize> = 2..6;
/// This many laps make the canary as hot as a proxy's hottest data.
const WARMING_LAPS: usize = 6;
/// Each eviction also times loads in one buffer, a rung, whose size doubles from this until the loads miss.
const FIRST_RUNG_BYTES: usize = 512 << 10;

/// One eviction, with what it measured of the host.
pub struct Burst {
    pub start_ns: u64,
    pub sweep_start_ns: u64,
    pub end_ns: u64,
    pub canary: Canary,
    pub rung: Rung,
}

pub struct Evictor {
    memory: MmapMut,
    sweep_bytes: usize,
    passes: usize,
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
            passes: PASSES.start,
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

    /// Evicts on all of `cpus` at once, with the canary on the first. Each CPU then runs `release`.
    pub fn burst<T: Send>(&mut self, cpus: &[u32], release: impl Fn(u32) -> T + Sync) -> Result<(Burst, T)> {
        self.canaries.rotate_left(1);
        let chase = &self.canaries[0];
        let gates = [(); 3].map(|()| SpinBarrier::new(cpus.len()));
        let mut done = on_cpus(cpus, |cpu| {
            let (start_ns, first) = (now_ns(), cpu == cpus[0]);
            let mut canary = Canary { bytes: chase.bytes(), sparse: chase.is_sparse(), ..Canary::default() };
            let mut rung = Rung { bytes: self.rung_bytes as u64, load_ns: 0.0 };
            gates[0].pass();
            if first {
                let memory = &self.memory[..self.rung_bytes];
                (0..3).for_each(|_| read_through(memory, LINE));
                rung.load_ns = random_loads(memory, 2000);
                chase.flush();
                canary.flushed = chase.lap();
                canary.hot = (0..WARMING_LAPS).map(|_| chase.lap()).fold(f32::MAX, f32::min);
            }
            gates[1].pass();
            let sweep_start_ns = now_ns();
            self.sweep();
            if first {
                let laps = [(); 5].map(|()| chase.lap());
                canary.evicted = laps[0];
                // The first three laps refill the cache, and the last two show what three warm laps would take.
                canary.refill = laps[..3].iter().sum::<f32>() - 1.5 * (laps[3] + laps[4]);
            }
            let end_ns = now_ns();
            gates[2].pass();
            (Burst { start_ns, sweep_start_ns, end_ns, canary, rung }, release(cpu))
        })?;
        let end_ns = done.iter().map(|(burst, _)| burst.end_ns).max().unwrap_or(0);
        let (burst, released) = done.swap_remove(0);
        self.adapt(&burst);
        Ok((Burst { end_ns, ..burst }, released))
    }

    /// Sweeps harder while the canary survives, and doubles the rung's size until its loads miss.
    fn adapt(&mut self, burst: &Burst) {
        self.failures_in_a_row = if burst.canary.proves_eviction() { 0 } else { self.failures_in_a_row + 1 };
        if self.failures_in_a_row == 3 && PASSES.contains(&(self.passes + 1)) {
            (self.passes, self.failures_in_a_row) = (self.passes + 1, 0);
        }
        let climbs = burst.rung.load_ns < burst.canary.flushed && 2 * self.rung_bytes <= self.sweep_bytes;
        self.rung_bytes = if climbs { 2 * self.rung_bytes } else { FIRST_RUNG_BYTES };
    }
}
