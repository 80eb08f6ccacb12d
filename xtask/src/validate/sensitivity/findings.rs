//! What `--method evict` concludes, on workloads whose kind is planted.

use super::Run;
use crate::checks::Bench;
use crate::validate::RUNS;
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server, Workload};

const EVICT: &[&str] = &["--method", "evict", "--yes", "-d", "10s"];

/// Each run is of a new process.
fn experiments(bench: &Bench, planted: &str, flags: &[&str]) -> Result<Vec<Run>> {
    let workload = Workload::build("requests")?;
    let once = |turn| {
        let target = workload.start(&planted.split(' ').collect::<Vec<_>>())?;
        Run::of(
            bench,
            &format!("{planted} {turn}"),
            target.pid(),
            &[EVICT, &Workload::MARKERS, flags].concat(),
        )
    };
    (0..RUNS).map(once).collect()
}

fn finding(bench: &mut Bench, planted: &str, wanted: &str) -> Result<Vec<Run>> {
    let runs = experiments(bench, planted, &[])?;
    bench
        .verdicts
        .mostly(&format!("{planted} is {wanted}"), runs.iter().map(|run| run.found()["finding"] == wanted));
    Ok(runs)
}

pub fn arithmetic(bench: &mut Bench) -> Result<()> {
    finding(bench, "arithmetic 4", "insensitive")?;
    let runs = finding(bench, "arithmetic 100", "insensitive")?;
    let ratios = runs.iter().map(|run| Some(run.number("/cold_ratio/value")));
    bench.verdicts.nine_in_ten("cold ratio of 100 µs of arithmetic", ratios, 0.9..=1.1);
    Ok(())
}

pub fn already_missing(bench: &mut Bench) -> Result<()> {
    let runs = finding(bench, "random 268435456 40", "already-missing")?;
    let shares: Vec<f64> = runs.iter().map(|run| run.number("/missing_share")).collect();
    println!("     shares of time on misses: {shares:.2?}");
    Ok(())
}

pub fn functions(bench: &mut Bench) -> Result<()> {
    let leads = |run: &Run, name: &str| {
        run.found()["functions"][0]["name"].as_str().is_some_and(|first| first.starts_with(name))
    };
    let runs = experiments(bench, "mixed 1048576 250", &[])?;
    bench.verdicts.mostly("the chase ranks first in C", runs.iter().map(|run| leads(run, "random_chase")));
    let in_lua = |turn| {
        let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
        lab::get(server.address, "zone1.example", "/halves")?;
        let _load = Load::start(&server, &[("/halves", 4)], 60)?;
        Ok(leads(&Run::of(bench, &format!("halves {turn}"), server.process.pid(), EVICT)?, "pointer_chase"))
    };
    let runs = (0..RUNS).map(in_lua).collect::<Result<Vec<_>>>()?;
    bench.verdicts.mostly("the chase ranks first in Lua under NGINX", runs);
    Ok(())
}

pub fn weak_evictor(bench: &mut Bench) -> Result<()> {
    let runs = experiments(bench, "random 1048576 250", &["--sweep", "512KiB"])?;
    let inconclusive = runs.iter().map(|run| run.found()["status"] == "inconclusive");
    bench.verdicts.mostly("a weak evictor is inconclusive", inconclusive);
    let misled = runs.iter().filter(|run| run.found()["finding"] == "insensitive").count();
    bench.verdicts.count("runs that it called insensitive", misled, runs.len(), 0..=0);
    Ok(())
}
