//! Accuracy, against planted answers and outside witnesses. It needs a quiet machine, so CI does not run it.

mod cache;
mod requests;

use crate::product::Product;
use crate::shell::heading;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::ops::RangeInclusive;
use std::path::PathBuf;

const RUNS: usize = 5;

type Check = fn(&mut Bench) -> Result<()>;
const CHECKS: &[(&str, Check)] = &[
    ("nginx-cpu", requests::nginx),
    ("pingora-cpu", requests::pingora),
    ("working-set", cache::working_set),
    ("arithmetic", cache::arithmetic),
];

pub struct Bench {
    product: Product,
    /// For the recording in hand.
    file: PathBuf,
    missed: Vec<String>,
}

impl Bench {
    /// Holds the median of `runs` to `allowed`.
    fn judge(&mut self, name: &str, runs: &[f64], allowed: RangeInclusive<f64>) {
        let mut sorted = runs.to_vec();
        sorted.sort_by(f64::total_cmp);
        let (low, median, high) = (sorted[0], sorted[sorted.len() / 2], sorted[sorted.len() - 1]);
        let verdict = if allowed.contains(&median) { "ok" } else { "MISS" };
        println!(
            "{verdict:4} {name}: {median:.3} (runs {low:.3} to {high:.3}; allowed {:.2} to {:.2})",
            allowed.start(),
            allowed.end()
        );
        if !allowed.contains(&median) {
            self.missed.push(name.into());
        }
    }
}

fn number(value: &Value, pointer: &str) -> Result<f64> {
    value.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("no {pointer} in {value}"))
}

pub fn run(chosen: &[&str]) -> Result<()> {
    let names: Vec<_> = CHECKS.iter().map(|check| check.0).collect();
    ensure!(chosen.iter().all(|name| names.contains(name)), "the checks are: {}", names.join(" "));
    ensure!(lab::is_root(), "this task signals the profiler, so run it as root");
    let product = Product::build()?;
    std::fs::create_dir_all(lab::target_dir().join("validate"))?;
    let mut bench =
        Bench { product, file: lab::target_dir().join("validate/last.clens"), missed: Vec::new() };
    for (name, check) in CHECKS.iter().filter(|check| chosen.is_empty() || chosen.contains(&check.0)) {
        heading(name);
        check(&mut bench)?;
    }
    ensure!(bench.missed.is_empty(), "outside their limits: {}", bench.missed.join("; "));
    Ok(())
}
