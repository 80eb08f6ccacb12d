//! Routes whose cost is known in advance, for checking the profiler.

use std::hint::black_box;
use std::time::Duration;

const PAGE: usize = 4096;

/// Pages that nothing has touched yet. The address is an integer so that the future stays `Send`.
struct FreshPages {
    base: usize,
    count: usize,
}

impl FreshPages {
    fn map(count: usize) -> FreshPages {
        let (prot, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping aliases nothing.
        let base = unsafe { libc::mmap(std::ptr::null_mut(), count * PAGE, prot, flags, -1, 0) };
        assert_ne!(base, libc::MAP_FAILED);
        FreshPages { base: base as usize, count }
    }

    #[inline(never)]
    fn touch(&self, pages: std::ops::Range<usize>) {
        assert!(pages.end <= self.count);
        for page in pages {
            // SAFETY: inside the mapping, by the assertion.
            unsafe { ((self.base + page * PAGE) as *mut u8).write_volatile(1) };
        }
    }
}

impl Drop for FreshPages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it exists.
        unsafe { libc::munmap(self.base as *mut _, self.count * PAGE) };
    }
}

/// Takes exactly 37 page faults: 20 before a wait and 17 after it.
pub async fn fault_around_a_wait() {
    let pages = FreshPages::map(37);
    pages.touch(0..20);
    tokio::time::sleep(Duration::from_millis(2)).await;
    pages.touch(20..37);
}

#[inline(always)]
fn churn(mut x: u64, rounds: u32) -> u64 {
    for _ in 0..black_box(rounds) {
        x = (x * 75 + 74) % 65537;
    }
    x
}

#[inline(never)]
fn three_parts(x: u64) -> u64 {
    churn(x, 150_000)
}

#[inline(never)]
fn one_part(x: u64) -> u64 {
    churn(x, 50_000)
}

/// Spends three quarters of its arithmetic in one function and, after yielding, a quarter in another.
pub async fn split() -> u64 {
    let x = three_parts(black_box(1));
    tokio::task::yield_now().await;
    one_part(x)
}

const STALL: Duration = Duration::from_millis(30);

fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to the local that it is given.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Keeps its thread running for 30 ms, however long other processes have its CPU meanwhile.
#[inline(never)]
pub fn rebuild_index() -> u64 {
    let (start, mut x) = (thread_cpu_time(), 1);
    while thread_cpu_time() - start < STALL {
        x = churn(x, 50_000);
    }
    x
}

/// Puts its thread to sleep for 30 ms, as a blocking client library would.
#[inline(never)]
pub fn look_up_slowly() -> u64 {
    std::thread::sleep(STALL);
    black_box(0)
}
