//! The modelled misses of a request, against cachegrind's.

use super::cachegrind::{self, CACHES, Counts, Simulation};
use super::programs::{PROGRAMS, Program};
use super::{PROXIES, Planted, Run, WATCH};
use crate::checks::Bench;
use crate::packages;
use crate::shell::command;
use crate::validate::RUNS;
use anyhow::Result;
use lab::{Cpus, Hot, Kind, Load, Running, Setup, Shape};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

const SHAPES: [Hot; 3] =
    [Hot::new(Shape::Zipf, 12.0), Hot::new(Shape::Sparse, 12.0), Hot::new(Shape::Scan, 4.0)];
/// This many requests fill the largest simulated cache several times.
const WARMING_REQUESTS: u32 = 2_000;
/// A cache size is checked only if its misses are over this share of the misses at the worst size.
const TELLING: f64 = 0.1;

/// Our misses divided by cachegrind's, for each run at each cache size that is checked.
fn ratios(name: &str, runs: &[Run], simulated: &[f64]) -> Vec<Option<f64>> {
    let (most, mut ratios) = (simulated.iter().copied().fold(0.0, f64::max), Vec::new());
    for (cache, &truth) in CACHES.iter().zip(simulated) {
        let bytes = f64::from(cache.kib << 10);
        let ours: Vec<f64> =
            runs.iter().map(|run| run.curve_at(bytes, "misses_per_request", "value")).collect();
        println!("     {name}, in {} KiB: cachegrind {truth:.1}, ours {ours:.1?}", cache.kib);
        if truth > TELLING * most {
            ratios.extend(ours.iter().map(|misses| Some(misses / truth)));
        }
    }
    ratios
}

pub fn simulate_proxy(
    setup: &Setup,
    hot: Option<Hot>,
    route: &str,
    simulation: &Simulation,
    length: u32,
) -> Result<Counts> {
    let mut server =
        Setup { wrapper: [&setup.wrapper[..], &simulation.wrapper()].concat(), ..setup.clone() }.start()?;
    hot.map(|hot| hot.plant(&server)).transpose()?;
    let mut requests = 0;
    while requests < length * WARMING_REQUESTS {
        requests += Load::run(&server, &[(route, 8)], 2)?[route] as u32;
    }
    // At SIGINT, NGINX kills a worker that is slow to exit, and its counts are lost.
    server.process.signal(if setup.kind == Kind::Fl1 { libc::SIGQUIT } else { libc::SIGINT });
    server.process.wait(Duration::from_secs(60))?;
    Ok(Counts { misses: simulation.misses()?, requests: requests.into() })
}

pub fn proxies(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[&["valgrind"]])?;
    let mut all = Vec::new();
    for (kind, hot) in PROXIES.into_iter().flat_map(|kind| SHAPES.map(|hot| (kind, hot))) {
        let setup = Setup::new(kind, 1, Cpus::Any);
        let simulated = cachegrind::misses_per_request(|cache, length| {
            simulate_proxy(&setup, Some(hot), "/hot", cache, length)
        })?;
        let once = |turn: usize| Planted::start(kind, hot)?.run_saturated(bench, &turn.to_string(), WATCH);
        let runs = (0..RUNS).map(once).collect::<Result<Vec<_>>>()?;
        all.extend(ratios(&format!("{}, {hot}", kind.name()), &runs, &simulated));
    }
    bench.verdicts.nine_in_ten("the proxies' misses over cachegrind's", all, 0.75..=1.25);
    Ok(())
}

fn on_input(wrapper: &[String], program: &Program, input: &Path) -> Command {
    let mut words = wrapper.iter().map(String::as_str).chain(program.line.iter().copied());
    let mut run = command(words.next().unwrap_or_default());
    run.args(words).arg(input).stdout(Stdio::null());
    run
}

fn simulate_program(program: &Program, simulation: &Simulation, length: u32) -> Result<Counts> {
    let (input, requests) = (tempfile::NamedTempFile::new()?, length * program.warming_requests);
    program.write_input(input.path(), requests)?;
    lab::output(&mut on_input(&simulation.wrapper(), program, input.path()))?;
    Ok(Counts { misses: simulation.misses()?, requests: requests.into() })
}

pub fn programs(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[&["valgrind", "sqlite3", "xz-utils", "jq"]])?;
    let (input, mut all) = (tempfile::NamedTempFile::new_in(&bench.dir)?, Vec::new());
    for program in &PROGRAMS {
        let simulated =
            cachegrind::misses_per_request(|cache, length| simulate_program(program, cache, length))?;
        program.write_input(input.path(), program.lasting_requests)?;
        let (name, [start, end]) = (program.line[0], program.markers);
        let once = |turn| {
            let target =
                Running::start(&mut on_input(&[], program, input.path()), Cpus::Last, libc::SIGKILL)?;
            // The program builds its tables before it settles into its requests.
            std::thread::sleep(Duration::from_secs(1));
            let flags = [WATCH, &["--request-start", start, "--request-end", end]].concat();
            Run::of(bench, &format!("{name} {turn}"), target.pid(), &flags)
        };
        all.extend(ratios(name, &(0..RUNS).map(once).collect::<Result<Vec<_>>>()?, &simulated));
    }
    bench.verdicts.nine_in_ten("other programs' misses over cachegrind's", all, 0.75..=1.25);
    Ok(())
}
