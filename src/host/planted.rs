//! Runs workloads whose event counts are known in advance. `doctor --self-test` runs them in a child process,
//! records it, and compares the counts.
//!
//! Each workload runs between calls of two marker functions, which the self-test probes as the start and the
//! end of a request.

use super::chase::{Chase, small_pages};
use memmap2::{Advice, MmapMut};
use std::hint::black_box;
use std::time::{Duration, Instant};

/// The dependent loads in one run of the pointer chase. A round figure, large enough that the misses of the
/// markers' probes are lost among the chase's own.
pub const LOADS: usize = 20_000;
/// The iterations in one run of the counting loop. A round figure, large enough that the markers' probes fit
/// within the 2% by which the self-test lets the count of instructions differ.
pub const ROUNDS: u64 = 2_000_000;
/// Each iteration of the counting loop is a decrement and a branch.
pub const INSTRUCTIONS_PER_ROUND: u64 = 2;
/// The fresh pages that one run of the page-fault workload touches. The number is arbitrary.
pub const FAULTS: usize = 37;

/// Defines each marker function, and a constant with its symbol's name. Each body has its own number, so that
/// the compiler can't merge the functions.
macro_rules! markers {
    ($($constant:ident = $name:ident: $number:literal;)*) => {$(
        pub const $constant: &str = stringify!($name);

        /// `build.rs` exports this marker, so that a stripped binary keeps its name.
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $name() {
            black_box($number);
            black_box(std::process::id as fn() -> u32)();
        }
    )*};
}

markers! {
    CHASE = cachelens_chase: 1;
    LOOP = cachelens_loop: 2;
    TOUCH = cachelens_touch: 3;
    END = cachelens_end: 4;
}

#[inline(never)]
fn count_down(rounds: u64) {
    // SAFETY: the loop changes only one register and the flags.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("2: dec {0}", "jnz 2b", inout(reg) rounds => _, options(nomem, nostack));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("2: subs {0}, {0}, 1", "b.ne 2b", inout(reg) rounds => _, options(nomem, nostack));
    }
}

/// Repeats the three workloads for `duration`.
pub fn run(chase_bytes: usize, duration: Duration) -> std::io::Result<()> {
    let (chase, mut offset) = (Chase::new(chase_bytes)?, 0);
    // Building the chase left part of it in cache. Filling another buffer is meant to evict that part. A
    // quarter is a judgement: the self-test's chase aims at eight times the L3, which makes this twice.
    drop(small_pages(chase_bytes / 4)?);
    let start = Instant::now();
    while start.elapsed() < duration {
        cachelens_chase();
        offset = chase.follow(offset, LOADS);
        cachelens_end();

        cachelens_loop();
        count_down(ROUNDS);
        cachelens_end();

        let page = rustix::param::page_size();
        let mut fresh = MmapMut::map_anon(FAULTS * page)?;
        let _ = fresh.advise(Advice::NoHugePage);
        cachelens_touch();
        black_box(&mut fresh[..]).iter_mut().step_by(page).for_each(|byte| *byte = 1);
        cachelens_end();
    }
    Ok(())
}
