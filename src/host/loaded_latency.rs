//! Measures the latency of a load from memory while every other CPU reads memory at a rising rate, which gives
//! the curve of latency against bandwidth.

use super::chase::{Chase, LINE, huge_pages, read_through};
use super::clock::now_ns;
use super::scheduling::pin_to;
use crate::model::LoadedLatency;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// The share of its time for which each other CPU reads, in per cent. A large host's memory is saturated well
/// before all of them read all the time, so the steps are closest at the low end.
const DUTY_PERCENTS: [usize; 12] = [0, 1, 2, 4, 7, 10, 15, 22, 33, 50, 70, 100];
/// A reader pauses after this many bytes, which take a few microseconds, so that its traffic is even.
const PIECE_BYTES: usize = 16 << 10;
/// The loads in one timing, which last some tens of milliseconds.
const LOADS: usize = 200_000;
/// The timings at each step, of which the median is kept.
const REPEATS: usize = 3;
/// The duty that tells the readers to end.
const STOP: usize = usize::MAX;

/// The bytes that one reader has read. The alignment keeps the readers from writing one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Progress(AtomicU64);

fn read_until_stopped(memory: &mut [u8], duty_percent: &AtomicUsize, progress: &Progress) {
    memory.fill(1);
    progress.0.store(1, Relaxed);
    for piece in memory.chunks(PIECE_BYTES).cycle() {
        match duty_percent.load(Relaxed) as u64 {
            0 => std::thread::sleep(Duration::from_millis(1)),
            duty @ 1..=100 => {
                let start_ns = now_ns();
                read_through(piece, LINE);
                progress.0.fetch_add(piece.len() as u64, Relaxed);
                let until_ns = start_ns + (now_ns() - start_ns) * 100 / duty;
                while now_ns() < until_ns {}
            }
            _ => return,
        }
    }
}

/// Times dependent loads in `chase_bytes` on the last of `cpus`, while the others read `read_bytes` between them.
/// The curve is empty if there is only one CPU.
pub fn measure(cpus: &[u32], chase_bytes: usize, read_bytes: usize) -> io::Result<Vec<LoadedLatency>> {
    let [readers @ .., timer] = cpus else { return Ok(Vec::new()) };
    if readers.is_empty() {
        return Ok(Vec::new());
    }
    let buffers =
        readers.iter().map(|_| huge_pages(read_bytes / readers.len())).collect::<io::Result<Vec<_>>>()?;
    let (duty_percent, progress) =
        (AtomicUsize::new(0), Vec::from_iter(readers.iter().map(|_| Progress::default())));
    let bytes_read = || progress.iter().map(|reader| reader.0.load(Relaxed)).sum::<u64>();
    let time_steps = || {
        pin_to(*timer)?;
        let (chase, mut offset) = (Chase::over(huge_pages(chase_bytes)?, 1), 0);
        while progress.iter().any(|reader| reader.0.load(Relaxed) == 0) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let step = |duty: usize| {
            duty_percent.store(duty, Relaxed);
            let mut points = [(); REPEATS].map(|()| {
                let (start_ns, bytes_before) = (now_ns(), bytes_read());
                offset = chase.follow(offset, LOADS);
                let (ns, bytes) =
                    ((now_ns() - start_ns) as f64, bytes_read() - bytes_before + (LOADS * LINE) as u64);
                LoadedLatency { bytes_per_second: 1e9 * bytes as f64 / ns, latency_ns: ns / LOADS as f64 }
            });
            points.sort_by(|a, b| a.latency_ns.total_cmp(&b.latency_ns));
            points[REPEATS / 2]
        };
        Ok(DUTY_PERCENTS.map(step).into())
    };
    std::thread::scope(|scope| {
        for ((&cpu, mut memory), progress) in readers.iter().zip(buffers).zip(&progress) {
            let duty_percent = &duty_percent;
            scope.spawn(move || {
                // A reader that can't be pinned still loads the memory, and its bytes are counted.
                let _ = pin_to(cpu);
                read_until_stopped(&mut memory, duty_percent, progress);
            });
        }
        let curve = scope.spawn(time_steps).join().expect("it does not panic");
        duty_percent.store(STOP, Relaxed);
        curve
    })
}
