//! Overhead, speed and memory.

mod coverage;
mod fleet;
mod folder;
mod footprint;
mod neighbours;
mod overhead;
mod stacks;

use crate::checks::{Bench, Check};
use crate::shell::{self, cargo};
use anyhow::Result;
use lab::Kind;

const PROXIES: [Kind; 2] = [Kind::Fl1, Kind::Fl2];
/// Each load lists its routes, with the connections that ask for each.
const CHEAPEST: &[(&str, u32)] = &[("/ping", 16)];
const TYPICAL: &[(&str, u32)] = &[("/api", 8)];
const MIXED: &[(&str, u32)] = &[("/api", 8), ("/static", 2), ("/ping", 1), ("/slow", 8)];

pub const CHECKS: &[Check] = &[
    ("stacks", stacks::compare),
    ("account", overhead::by_account),
    ("coverage", coverage::beside_first_release),
    ("overhead", overhead::by_twins),
    ("nginx-rivals", overhead::nginx_beside_rivals),
    ("pingora-rivals", overhead::pingora_beside_rivals),
    ("shipped", overhead::with_no_symbols),
    ("neighbour", neighbours::measure),
    ("workers", overhead::with_many_workers),
    ("workers-footprint", footprint::with_many_workers),
    ("startup", footprint::startup),
    ("memory", footprint::memory),
    ("folder", folder::measure),
    ("scale", scale),
    ("fleet", fleet::measure),
    ("hot-paths", |_| {
        shell::run(&mut cargo(&["bench", "--locked", "--features", "bench", "--bench", "hot_paths"]))
    }),
];

fn scale(bench: &mut Bench) -> Result<()> {
    let said = lab::output(&mut cargo(&["bench", "--locked", "--features", "bench", "--bench", "scale"]))?;
    let figures = |name: &str| {
        said.lines().filter_map(|line| line.strip_prefix(name)?.trim().parse().ok()).collect::<Vec<f64>>()
    };
    bench.verdicts.median(
        "cores to record 384 threads at a million requests a second",
        &figures("cores"),
        0.0..=0.1,
    );
    bench.verdicts.median("time to report ten times as much", &figures("growth"), 0.0..=12.0);
    Ok(())
}
