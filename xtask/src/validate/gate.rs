//! How often the gate is right on the lab.
//!
//! Each run starts three fresh proxies on one CPU: a baseline, its twin, and one with a planted regression.

use super::Bench;
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Recorder, Server, Setup};
use serde_json::Value;

const TRIALS: usize = 20;
const RUNS: usize = 6;
const TRAFFIC: &[(&str, u32)] = &[("/api", 4)];
const PLANTED: f64 = 1.35;

fn start(regressions: &[u32]) -> Result<Vec<Server>> {
    regressions
        .iter()
        .map(|&regression| Setup { regression, ..Setup::new(Kind::Fl1, 1, Cpus::Last) }.start())
        .collect()
}

fn load(servers: &[Server], seconds: u64) -> Result<Vec<Load>> {
    servers.iter().map(|server| Load::start(server, TRAFFIC, seconds)).collect()
}

/// The cost ratio of a planted regression, by the scheduler's CPU time and wrk's counts, with no profiler.
fn witnessed_ratio(regression: u32) -> Result<f64> {
    let servers = start(&[0, 0, regression])?;
    load(&servers, 1)?.into_iter().try_for_each(|load| load.finish().map(drop))?;
    let before: Vec<u64> = servers.iter().map(|server| server.process.cpu_ns()).collect();
    let totals = load(&servers, 2)?.into_iter().map(Load::finish).collect::<Result<Vec<_>>>()?;
    let each = |at: usize| (servers[at].process.cpu_ns() - before[at]) as f64 / totals[at]["/api"] as f64;
    Ok(2.0 * each(2) / (each(0) + each(1)))
}

pub fn trials(bench: &mut Bench) -> Result<()> {
    let mut regression = 4000;
    let witness =
        |regression, runs| (0..runs).map(|_| witnessed_ratio(regression)).collect::<Result<Vec<_>>>();
    for runs in [3, 12] {
        let mean = witness(regression, runs)?.iter().sum::<f64>() / f64::from(runs);
        regression = (f64::from(regression) * (PLANTED - 1.0) / (mean - 1.0).max(0.05)) as u32;
    }
    let witnessed = witness(regression, 9)?;
    bench.verdicts.median("the planted regression, by the scheduler", &witnessed, 1.3..=1.4);
    let dir = bench.file.with_file_name("gate");
    std::fs::create_dir_all(&dir)?;
    std::fs::write(dir.join("policy.toml"), "[[rule]]\nmetric = \"cpu_ns\"\nmax = \"+15%\"\n")?;
    let results = (0..TRIALS).map(|_| trial(bench, &dir, regression)).collect::<Result<Vec<_>>>()?;
    let count = |side: usize, verdict: &str| {
        results.iter().filter(|found| found["candidates"][side]["verdict"] == verdict).count()
    };
    let named = results.iter().filter(|found| {
        found["candidates"][1]["functions"][0]["name"].to_string().contains("planted_regression")
    });
    bench.verdicts.count("a build against itself passes", count(0, "pass"), TRIALS, 19..=20);
    bench.verdicts.count("a build against itself fails", count(0, "fail"), TRIALS, 0..=1);
    bench.verdicts.count("the regression fails", count(1, "fail"), TRIALS, 18..=20);
    bench.verdicts.count("its function is named first", named.count(), TRIALS, 18..=20);
    Ok(())
}

fn trial(bench: &Bench, dir: &std::path::Path, regression: u32) -> Result<Value> {
    for run in 0..RUNS {
        let servers = start(&[0, 0, regression])?;
        let _loads = load(&servers, 120)?;
        let record = |(side, server): (usize, &Server)| {
            let flags = [
                "record",
                "--budget",
                "off",
                "-F",
                "199",
                "--label",
                &format!("build={side}"),
                "-p",
                &server.pid(),
            ];
            let mut command = bench.product.capture(&flags, &dir.join(format!("{side}-{run}.clens")));
            move || Recorder::start(command.args(["-d", "1s"]))?.finish()
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                servers.iter().enumerate().map(|server| scope.spawn(record(server))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic").map(drop))
        })?;
    }
    let done = bench
        .product
        .as_user(&["compare", "--json", "--by", "build", "--policy"])
        .arg(dir.join("policy.toml"))
        .arg(dir)
        .output()?;
    let found: Value = serde_json::from_slice(&done.stdout).context("compare gave no JSON")?;
    println!(
        "     {} {}",
        found["candidates"][0]["rules"][0]["ratio"], found["candidates"][1]["rules"][0]["ratio"]
    );
    Ok(found)
}
