//! The eviction experiment, on workloads whose answer is planted.

use super::{Bench, RUNS, number};
use anyhow::Result;
use lab::Workload;
use serde_json::Value;

const MIB: f64 = 1_048_576.0;

/// The `sensitivity` of each run, each in a process of its own.
fn experiments(bench: &Bench, args: &[&str]) -> Result<Vec<Value>> {
    let workload = Workload::build("requests")?;
    let once = |_| {
        let target = workload.start(args)?;
        let flags =
            ["sensitivity", "--method", "evict", "--yes", "-d", "5s", "-p", &target.pid().to_string()];
        lab::output(bench.product.capture(&flags, &bench.file).args(Workload::MARKERS))?;
        Ok(bench.product.read(&bench.file)?["sensitivity"].take())
    };
    (0..RUNS).map(once).collect()
}

fn each(runs: &[Value], pointer: &str, unit: f64) -> Result<Vec<f64>> {
    runs.iter().map(|run| Ok(number(run, pointer)? / unit)).collect()
}

pub fn working_set(bench: &mut Bench) -> Result<()> {
    let runs = experiments(bench, &["chase", "1048576", "2000"])?;
    bench.verdicts.median(
        "working set of a 1 MiB chase, in MiB",
        &each(&runs, "/working_set_bytes/value", MIB)?,
        0.8..=1.2,
    );
    Ok(())
}

pub fn arithmetic(bench: &mut Bench) -> Result<()> {
    let runs = experiments(bench, &["arithmetic", "100"])?;
    bench.verdicts.median(
        "cold ratio of 100 µs of arithmetic",
        &each(&runs, "/cold_ratio/value", 1.0)?,
        0.9..=1.1,
    );
    Ok(())
}
