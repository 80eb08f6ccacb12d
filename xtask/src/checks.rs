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

pub fn run(task: &str, checks: &[Check], chosen: &[&str]) -> Result<()> {
    let names: Vec<_> = checks.iter().map(|check| check.0).collect();
    ensure!(chosen.iter().all(|name| names.contains(name)), "the checks are: {}", names.join(" "));
    ensure!(lab::is_root(), "this task signals and inspects the profiler, so run it as root");
    let (product, dir) = (Product::build()?, lab::target_dir().join(task));
    std::fs::create_dir_all(&dir)?;
    let mut bench = Bench { product, file: dir.join("last.clens"), dir, verdicts: Verdicts::default() };
    for (name, check) in checks.iter().filter(|check| chosen.is_empty() || chosen.contains(&check.0)) {
        heading(name);
        check(&mut bench)?;
    }
    bench.verdicts.conclude()
}
