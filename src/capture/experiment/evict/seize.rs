//! Takes CPUs from the target for a few milliseconds.

use crate::host::clock::now_ns;
use crate::host::scheduling::{pin_to, refused, take_realtime_priority};
use anyhow::Result;
use std::hint::spin_loop;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, thread};

/// No real-time thread spins for longer, whatever becomes of the others.
const LONGEST_WAIT_NS: u64 = 100_000_000;

/// A spinning barrier, which holds threads on their CPUs until all have come.
pub struct SpinBarrier(AtomicUsize);

impl SpinBarrier {
    pub fn new(threads: usize) -> SpinBarrier {
        SpinBarrier(AtomicUsize::new(threads))
    }

    pub fn pass(&self) {
        self.0.fetch_sub(1, SeqCst);
        let deadline = now_ns() + LONGEST_WAIT_NS;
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
    let done: io::Result<Vec<T>> = thread::scope(|scope| {
        let threads: Vec<_> = cpus.iter().map(|&cpu| scope.spawn(move || run(cpu))).collect();
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect()
    });
    Ok(done.map_err(refused)?)
}
