//! Takes CPUs from the target for a few milliseconds, and fills their caches with other data.

use crate::host::chase::{Chase, LINE, small_pages};
use crate::host::clock::now_ns;
use crate::host::scheduling::{check_realtime, pin_to, refused, take_realtime_priority};
use crate::model::Canary;
use anyhow::Result;
use memmap2::MmapMut;
use std::hint::{black_box, spin_loop};
use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::{io, thread};

/// They take turns. Data that overflows L2 can miss more than once before it settles, so no one size fits all.
const CANARY_BYTES: [usize; 4] = [256 << 10, 512 << 10, 1 << 20, 2 << 20];
/// Larger than any L2. Some L3s protect hot lines from data that is read only once, so each block is read twice.
const BLOCK_BYTES: usize = 4 << 20;
/// Enough to make the canary as hot as a proxy's hottest data.
const WARMING_LAPS: usize = 6;
/// No real-time thread spins for longer, whatever becomes of the others.
const LONGEST_WAIT_NS: u64 = 100_000_000;

pub struct Burst {
    pub start_ns: u64,
    pub sweep_start_ns: u64,
    pub end_ns: u64,
    pub canary: Canary,
}

pub struct Evictor {
    sweep: MmapMut,
    canaries: Vec<Chase>,
}

/// Holds threads on their CPUs until all have come.
struct Gate(AtomicUsize);

impl Gate {
    fn pass(&self) {
        self.0.fetch_sub(1, SeqCst);
        let deadline = now_ns() + LONGEST_WAIT_NS;
        while self.0.load(SeqCst) > 0 && now_ns() < deadline {
            spin_loop();
        }
    }
}

impl Evictor {
    pub fn new(sweep_bytes: usize) -> Result<Evictor> {
        check_realtime()?;
        Ok(Evictor {
            sweep: small_pages(sweep_bytes)?,
            canaries: CANARY_BYTES.into_iter().map(Chase::new).collect::<io::Result<_>>()?,
        })
    }

    pub fn sweep_bytes(&self) -> u64 {
        self.sweep.len() as u64
    }

    /// Evicts on all of `cpus` at once, with the canary on the first. Clears `evicting` as it lets go of them.
    pub fn burst(&mut self, cpus: &[u32], evicting: &AtomicU32) -> Result<Burst> {
        self.canaries.rotate_left(1);
        let chase = &self.canaries[0];
        let gates = [(); 3].map(|()| Gate(AtomicUsize::new(cpus.len())));
        let all_started = Barrier::new(cpus.len());
        let work = |cpu: u32| -> io::Result<Burst> {
            let pinned = pin_to(cpu);
            // A real-time thread that began to spin now could keep its siblings from being started.
            all_started.wait();
            let seized = pinned.and_then(|()| take_realtime_priority());
            let (start_ns, first, mut canary) =
                (now_ns(), cpu == cpus[0], Canary { bytes: chase.bytes(), ..Canary::default() });
            gates[0].pass();
            if first {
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
                canary.refill = laps[..3].iter().sum::<f32>() - 1.5 * (laps[3] + laps[4]);
            }
            let end_ns = now_ns();
            gates[2].pass();
            evicting.store(0, SeqCst);
            seized.map(|()| Burst { start_ns, sweep_start_ns, end_ns, canary })
        };
        let mut bursts = thread::scope(|scope| {
            let threads: Vec<_> = cpus
                .iter()
                .map(|&cpu| {
                    scope.spawn({
                        let work = &work;
                        move || work(cpu)
                    })
                })
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("it does not panic"))
                .collect::<io::Result<Vec<_>>>()
        })
        .map_err(refused)?;
        let end_ns = bursts.iter().map(|burst| burst.end_ns).max().unwrap_or(0);
        Ok(Burst { end_ns, ..bursts.swap_remove(0) })
    }

    fn sweep(&self) {
        for block in self.sweep.chunks(BLOCK_BYTES) {
            for _ in 0..2 {
                black_box(black_box(block).iter().step_by(LINE).fold(0, |sum: u8, &byte| sum ^ byte));
            }
        }
    }
}
