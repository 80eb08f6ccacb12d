//! Workloads whose counts are known in advance. `doctor --self-test` runs them in a child, and records it.

use super::chase::{Chase, small_pages};
use memmap2::{Advice, MmapMut};
use std::hint::black_box;
use std::time::{Duration, Instant};

pub const LOADS: usize = 20_000;
pub const ROUNDS: u64 = 2_000_000;
pub const INSTRUCTIONS_PER_ROUND: u64 = 2;
pub const FAULTS: usize = 37;

macro_rules! markers {
    ($($constant:ident = $name:ident: $number:literal;)*) => {$(
        pub const $constant: &str = stringify!($name);

        /// `build.rs` exports it, so that a stripped binary keeps its name.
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
    // SAFETY: it changes one register and the flags.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("2: dec {0}", "jnz 2b", inout(reg) rounds => _, options(nomem, nostack));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("2: subs {0}, {0}, 1", "b.ne 2b", inout(reg) rounds => _, options(nomem, nostack));
    }
}

pub fn run(chase_bytes: usize, time: Duration) -> std::io::Result<()> {
    let (chase, mut at) = (Chase::new(chase_bytes)?, 0);
    // Building the chase left its end in cache.
    drop(small_pages(chase_bytes / 4)?);
    let start = Instant::now();
    while start.elapsed() < time {
        cachelens_chase();
        at = chase.follow(at, LOADS);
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
