//! Accuracy, against planted answers and outside witnesses. It needs a quiet machine, so CI does not run it.

mod cache;
mod cachegrind;
mod requests;

use crate::product::Product;
use crate::shell::heading;
use crate::verdicts::{Verdicts, number};
use anyhow::{Result, ensure};
use std::path::PathBuf;

const RUNS: usize = 5;

type Check = fn(&mut Bench) -> Result<()>;
const CHECKS: &[(&str, Check)] = &[
    ("nginx-cpu", requests::nginx),
    ("pingora-cpu", requests::pingora),
    ("working-set", cache::working_set),
    ("layouts", cache::layouts),
    ("arithmetic", cache::arithmetic),
    ("already-missing", cache::already_missing),
    ("functions", cache::functions),
    ("weak-evictor", cache::weak_evictor),
    ("cachegrind", cachegrind::compare),
];

pub struct Bench {
    product: Product,
    /// For the recording in hand.
    file: PathBuf,
    verdicts: Verdicts,
}

pub fn run(chosen: &[&str]) -> Result<()> {
    let names: Vec<_> = CHECKS.iter().map(|check| check.0).collect();
    ensure!(chosen.iter().all(|name| names.contains(name)), "the checks are: {}", names.join(" "));
    ensure!(lab::is_root(), "this task signals the profiler, so run it as root");
    let product = Product::build()?;
    std::fs::create_dir_all(lab::target_dir().join("validate"))?;
    let mut bench =
        Bench { product, file: lab::target_dir().join("validate/last.clens"), verdicts: Verdicts::default() };
    for (name, check) in CHECKS.iter().filter(|check| chosen.is_empty() || chosen.contains(&check.0)) {
        heading(name);
        check(&mut bench)?;
    }
    bench.verdicts.conclude()
}
