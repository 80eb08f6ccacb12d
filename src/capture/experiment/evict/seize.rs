//! Takes CPUs from the target for a few milliseconds, by running a real-time thread on each.

use crate::host::clock::now_ns;
use crate::host::scheduling::{pin_to, refused, take_realtime_priority};
use anyhow::Result;
use std::hint::spin_loop;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, thread};

/// The longest that a thread spins at a barrier. Without a limit, one thread that failed to arrive would
/// leave the others holding their CPUs at real-time priority for ever.
const MAX_SPIN_NS: u64 = 100_000_000;

/// A single-use barrier at which threads spin, so that the target can't run on their CPUs meanwhile.
pub struct SpinBarrier(AtomicUsize);

impl SpinBarrier {
    pub fn new(threads: usize) -> SpinBarrier {
        SpinBarrier(AtomicUsize::new(threads))
    }

    /// Waits until every thread has arrived, or the time limit has passed.
    pub fn wait(&self) {
        self.0.fetch_sub(1, SeqCst);
        let deadline = now_ns() + MAX_SPIN_NS;
        while self.0.load(SeqCst) > 0 && now_ns() < deadline {
            spin_loop();
        }
    }
}

/// Runs `work` on each of `cpus` at once, at real-time priority. The results are in the same order.
pub fn on_cpus<T: Send>(cpus: &[u32], work: impl Fn(u32) -> T + Sync) -> Result<Vec<T>> {
    let all_started = Barrier::new(cpus.len());
    let run = |cpu: u32| {
        let pinned = pin_to(cpu);
        // A real-time thread that began to spin now could keep its siblings from being started.
        all_started.wait();
        pinned.and_then(|()| take_realtime_priority()).map(|()| work(cpu))
    };
    let results: io::Result<Vec<T>> = thread::scope(|scope| {
        let threads: Vec<_> = cpus.iter().map(|&cpu| scope.spawn(move || run(cpu))).collect();
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect()
    });
    Ok(results.map_err(refused)?)
}
