//! Runs the named checks of `bench` or `validate`. They need a quiet machine, so CI does not run them.

use crate::product::Product;
use crate::shell::heading;
use crate::verdicts::Verdicts;
use anyhow::{Result, ensure};
use std::path::PathBuf;

pub type Check = (&'static str, fn(&mut Bench) -> Result<()>);

pub struct Bench {
    pub product: Product,
    /// The folder for the files that the checks write.
    pub dir: PathBuf,
    /// The path of the recording that the current check is making.
    pub file: PathBuf,
    pub verdicts: Verdicts,
}

/// The checks that have one of the chosen names, or all if none is chosen.
pub fn choose<F: Copy>(checks: &[(&'static str, F)], chosen: &[&str]) -> Result<Vec<(&'static str, F)>> {
    let names = Vec::from_iter(checks.iter().map(|&(name, _)| name));
    ensure!(chosen.iter().all(|name| names.contains(name)), "the checks are: {}", names.join(" "));
    Ok(checks.iter().copied().filter(|(name, _)| chosen.is_empty() || chosen.contains(name)).collect())
}

pub fn run(task: &str, checks: &[Check], chosen: &[&str]) -> Result<()> {
    let checks = choose(checks, chosen)?;
    ensure!(lab::is_root(), "this task signals and inspects the profiler, so run it as root");
    let (product, dir) = (Product::build()?, lab::target_dir().join(task));
    std::fs::create_dir_all(&dir)?;
    let mut bench = Bench { product, file: dir.join("last.clens"), dir, verdicts: Verdicts::default() };
    for (name, check) in checks {
        heading(name);
        check(&mut bench)?;
    }
    bench.verdicts.conclude()
}
