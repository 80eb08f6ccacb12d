//! Memory whose lines form one random cycle, so that each load waits for the one before it.

use crate::host::clock::now_ns;
use memmap2::{Advice, MmapMut};
use std::hint::black_box;
use std::io;

pub const LINE: usize = 64;

/// Ordinary pages, as a proxy's heap has. Each is written, or all would be the kernel's one page of zeros.
pub fn small_pages(bytes: usize) -> io::Result<MmapMut> {
    let mut memory = MmapMut::map_anon(bytes)?;
    let _ = memory.advise(Advice::NoHugePage);
    memory
        .chunks_mut(4096)
        .zip(1u64..)
        .for_each(|(page, number)| page[..8].copy_from_slice(&number.to_ne_bytes()));
    Ok(memory)
}

pub struct Chase(MmapMut);

impl Chase {
    pub fn new(bytes: usize) -> io::Result<Chase> {
        let mut memory = small_pages(bytes)?;
        let mut order: Vec<usize> = (0..bytes).step_by(LINE).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        for (&from, to) in order.iter().zip(order.iter().cycle().skip(1)) {
            memory[from..from + 8].copy_from_slice(&to.to_ne_bytes());
        }
        Ok(Chase(memory))
    }

    pub fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    /// Returns where it stopped.
    pub fn follow(&self, from: usize, loads: usize) -> usize {
        let words = bytemuck::cast_slice::<u8, usize>(&self.0);
        black_box((0..loads).fold(black_box(from), |at, _| words[at / 8]))
    }

    /// Loads each line once, and returns the nanoseconds for a load.
    pub fn lap(&self) -> f32 {
        let (start, lines) = (now_ns(), self.0.len() / LINE);
        self.follow(0, lines);
        (now_ns() - start) as f32 / lines as f32
    }

    /// Takes every line out of every cache.
    pub fn flush(&self) {
        for line in self.0.chunks(LINE) {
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
