//! `host --measure`'s bandwidth, against likwid-bench.

use super::{Bench, RUNS};
use crate::packages;
use crate::shell::command;
use crate::verdicts::number;
use anyhow::{Context, Result};

/// Each of our benchmarks, and likwid's kernel with the same arrays and the same width of instruction.
const KERNELS: [(&str, &str); 2] = [("copy", "copy_sse"), ("triad", "stream_sse")];

pub fn compare(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[&["likwid"]])?;
    let mut ratios = KERNELS.map(|_| Vec::new());
    for _ in 0..RUNS {
        let ours = bench.product.measure_host()?;
        let group = format!("N:1GB:{}", number(&ours, "/memory/threads")?);
        for ((name, kernel), ratios) in KERNELS.iter().zip(&mut ratios) {
            let said = lab::output(command("likwid-bench").args(["-t", kernel, "-i", "10", "-W", &group]))?;
            let theirs: f64 = said
                .lines()
                .find_map(|line| line.strip_prefix("MByte/s:"))
                .context("likwid-bench gave no rate")?
                .trim()
                .parse()?;
            ratios.push(number(&ours, &format!("/memory/bandwidth/{name}/value"))? / 1e6 / theirs);
        }
    }
    KERNELS.iter().zip(ratios).for_each(|((name, _), ratios)| {
        bench.verdicts.median(&format!("{name} over likwid-bench"), &ratios, 0.85..=1.15)
    });
    Ok(())
}
