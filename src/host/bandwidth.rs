//! Measures memory bandwidth with the four kernels of the STREAM benchmark, on every CPU at once.

use super::chase::huge_pages;
use super::clock::now_ns;
use super::scheduling::pin_to;
use std::collections::BTreeMap;
use std::hint::black_box;
use std::io;
use std::sync::Barrier;

type Kernel = fn(&mut [f64], &[f64], &[f64]);

/// Each kernel has its name and the number of arrays that it uses. As in STREAM, the read that a store causes
/// is not counted.
const KERNELS: [(&str, usize, Kernel); 4] = [
    // Adding zero keeps the compiler from calling memcpy, whose stores bypass the cache.
    ("copy", 2, |to, a, _| apply(to, a, a, |a, _| a + 0.0)),
    ("scale", 2, |to, a, _| apply(to, a, a, |a, _| 3.0 * a)),
    ("add", 3, |to, a, b| apply(to, a, b, |a, b| a + b)),
    ("triad", 3, |to, a, b| apply(to, a, b, |a, b| a + 3.0 * b)),
];

fn apply(to: &mut [f64], a: &[f64], b: &[f64], step: impl Fn(f64, f64) -> f64) {
    to.iter_mut().zip(a.iter().zip(b)).for_each(|(to, (&a, &b))| *to = step(a, b));
    black_box(to);
}

/// Measures each kernel's bytes a second, `repeats` times. `array_bytes` is the size of one array, which the
/// CPUs divide between them.
pub fn measure(cpus: &[u32], array_bytes: usize, repeats: usize) -> io::Result<BTreeMap<String, Vec<f64>>> {
    let length = array_bytes / cpus.len() / 8;
    let barrier = Barrier::new(cpus.len());
    let buffers = cpus.iter().map(|_| huge_pages(3 * 8 * length)).collect::<io::Result<Vec<_>>>()?;
    let work = |cpu: u32, memory: &mut [u8]| {
        // A thread that fails here must still meet the others at each barrier.
        let pinned = pin_to(cpu);
        let numbers: &mut [f64] = bytemuck::cast_slice_mut(memory);
        numbers.fill(1.0);
        let (to, from) = numbers.split_at_mut(length);
        let time = |(_, _, kernel): &(&str, usize, Kernel)| {
            barrier.wait();
            let start = now_ns();
            kernel(to, &from[..length], &from[length..]);
            start..now_ns()
        };
        let intervals: Vec<_> = KERNELS.iter().cycle().take(repeats * KERNELS.len()).map(time).collect();
        pinned.map(|()| intervals)
    };
    let intervals = std::thread::scope(|scope| {
        let threads: Vec<_> = (cpus.iter().zip(buffers))
            .map(|(&cpu, mut memory)| scope.spawn(move || work(cpu, &mut memory)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("it does not panic"))
            .collect::<io::Result<Vec<_>>>()
    })?;
    let mut rates = BTreeMap::<String, Vec<f64>>::new();
    for (index, &(name, arrays, _)) in KERNELS.iter().cycle().take(repeats * KERNELS.len()).enumerate() {
        let start = intervals.iter().map(|of_thread| of_thread[index].start).min().unwrap_or(0);
        let end = intervals.iter().map(|of_thread| of_thread[index].end).max().unwrap_or(0);
        rates
            .entry(name.into())
            .or_default()
            .push((arrays * 8 * length * cpus.len()) as f64 * 1e9 / (end - start).max(1) as f64);
    }
    Ok(rates)
}
