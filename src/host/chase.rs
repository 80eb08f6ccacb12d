//! Times loads from memory, mainly by pointer chasing: the cache lines of a buffer form one random cycle, so
//! that each load waits for the one before it. A lap is one trip round the cycle.

use crate::host::clock::now_ns;
use crate::model::MissTimes;
use memmap2::{Advice, MmapMut};
use std::hint::black_box;
use std::io;

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// Maps ordinary pages, as a proxy's heap has. Each is written, or all would share the kernel's zero page.
pub fn small_pages(bytes: usize) -> io::Result<MmapMut> {
    let mut memory = MmapMut::map_anon(bytes)?;
    let _ = memory.advise(Advice::NoHugePage);
    memory
        .chunks_mut(4096)
        .zip(1u64..)
        .for_each(|(page, number)| page[..8].copy_from_slice(&number.to_ne_bytes()));
    Ok(memory)
}

/// Maps untouched memory, in huge pages where the kernel allows, so that few loads wait for a page walk.
pub fn huge_pages(bytes: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes)?;
    let _ = memory.advise(Advice::HugePage);
    Ok(memory)
}

/// Makes dependent loads of random lines of `memory`, and returns the mean nanoseconds for a load.
pub fn random_loads(memory: &[u8], loads: u32) -> f32 {
    let lines = (memory.len() / LINE) as u64;
    let mut state = fastrand::u64(..);
    let start = now_ns();
    for _ in 0..loads {
        let line = ((state >> 32) * lines) >> 32;
        // This is a linear congruential generator. Adding the loaded byte makes the next address depend on
        // it.
        state = state
            .wrapping_mul(0x5851_f42d_4c95_7f2d)
            .wrapping_add(1 + 2 * u64::from(memory[line as usize * LINE]));
    }
    black_box(state);
    (now_ns() - start) as f32 / loads as f32
}

/// Loads one byte in every `step`, in order.
pub fn read_through(memory: &[u8], step: usize) {
    black_box(black_box(memory).iter().step_by(step).fold(0, |sum: u8, &byte| sum ^ byte));
}

/// Measures what a miss to memory adds to a load, by flushing lines of our own. It disturbs no other process.
pub fn miss_times() -> io::Result<MissTimes> {
    /// A buffer of this size fits in any L2 and any TLB, so the flush is all that differs between the two
    /// laps.
    const BYTES: usize = 128 << 10;
    /// Enough repeats for a steady lower quartile. More would delay the start of a run.
    const TRIES: usize = 41;
    /// One line in this many is used, so that a miss on one does not prefetch another. The value is a
    /// judgement: an odd one uses every cache set, and a larger one needs more TLB entries.
    const SPACING: usize = 5;
    let added_ns = |chase: &Chase, lap: fn(&Chase) -> f32| {
        let mut tries = [0.0; TRIES].map(|_: f32| {
            chase.flush();
            // The first lap misses every cache, and the second hits.
            lap(chase) - lap(chase)
        });
        tries.sort_by(f32::total_cmp);
        // The lower quartile is used, because whatever else the host does can only add to a miss.
        tries[TRIES / 4].max(0.0)
    };
    let dependent_ns = added_ns(&Chase::spread(BYTES / 2, SPACING)?, Chase::lap);
    Ok(MissTimes { dependent_ns, streamed_ns: added_ns(&Chase::new(BYTES)?, Chase::scan).min(dependent_ns) })
}

/// A buffer in which each line of the cycle holds the offset of the next.
pub struct Chase {
    memory: MmapMut,
    /// The distance in bytes between neighbouring lines that are part of the cycle.
    stride: usize,
}

impl Chase {
    pub fn new(bytes: usize) -> io::Result<Chase> {
        Chase::spread(bytes, 1)
    }

    /// Makes a cycle of `bytes` of lines, using one line in every `spacing`.
    pub fn spread(bytes: usize, spacing: usize) -> io::Result<Chase> {
        Ok(Chase::over(small_pages(bytes * spacing)?, spacing))
    }

    /// Builds a cycle in `memory`, using one line in every `spacing`.
    pub fn over(mut memory: MmapMut, spacing: usize) -> Chase {
        let stride = spacing * LINE;
        let mut order: Vec<usize> = (0..memory.len()).step_by(stride).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        for (&from, to) in order.iter().zip(order.iter().cycle().skip(1)) {
            memory[from..from + 8].copy_from_slice(&to.to_ne_bytes());
        }
        Chase { memory, stride }
    }

    /// The cache that the cycle's lines occupy, which leaves out the gaps between them.
    pub fn bytes(&self) -> u64 {
        (self.memory.len() / self.stride * LINE) as u64
    }

    pub fn is_sparse(&self) -> bool {
        self.stride > LINE
    }

    /// Makes this many loads from the offset `from`, and returns the offset at which it stopped.
    pub fn follow(&self, from: usize, loads: usize) -> usize {
        let words = bytemuck::cast_slice::<u8, usize>(&self.memory);
        black_box((0..loads).fold(black_box(from), |offset, _| words[offset / 8]))
    }

    /// Loads each line once, and returns the nanoseconds for a load.
    pub fn lap(&self) -> f32 {
        let (start, lines) = (now_ns(), self.memory.len() / self.stride);
        self.follow(0, lines);
        (now_ns() - start) as f32 / lines as f32
    }

    /// Loads each line once in order of address, and returns the nanoseconds for a load.
    fn scan(&self) -> f32 {
        let start = now_ns();
        read_through(&self.memory, self.stride);
        (now_ns() - start) as f32 / (self.memory.len() / self.stride) as f32
    }

    /// Takes every line out of every cache.
    pub fn flush(&self) {
        for line in self.memory.chunks(self.stride) {
            // SAFETY: the address is mapped, and flushing changes no data.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::x86_64::_mm_clflush(line.as_ptr());
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!("dc civac, {}", in(reg) line.as_ptr());
            }
        }
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }
}
