//! Checks that the default mode lists planted stalls, that latency under stalls is an open-loop client's, and that
//! the gate fails a build that stalls.

use super::broken_builds::verdict;
use super::{Bench, number, open_loop};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Recorder, Server};
use serde_json::Value;
use std::time::Duration;

const RUNS: usize = 3;
/// The stalls raise the host's utilisation into another band, so the rule covers the whole run.
const POLICY: &str = "rule = [{ metric = 'latency_p99', band = 'all', max = '+100%' }]";

/// Records one run into the folder `build`, and returns the recorded p99 of `/api` over the client's.
fn record(bench: &Bench, build: &str, budget: &str, run: usize) -> Result<f64> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    lab::get(server.address, "zone1.example", if build == "healthy" { "/ping" } else { "/start-timer" })?;
    let file = bench.dir.join(format!("stalls/{build}/{run}.clens"));
    std::fs::create_dir_all(file.parent().context("no folder")?)?;
    let flags = ["record", "--budget", budget, "-d", "5s", "-p", &server.pid()];
    let mut latencies =
        open_loop::run_during(server.address, Recorder::start(&mut bench.product.capture(&flags, &file))?)?;
    latencies.sort();
    let of_client = latencies.get(latencies.len() * 99 / 100).context("nothing was answered")?;
    Ok(number(&bench.product.read(&file)?, "/routes/0/client_ns/p99")? / of_client.as_nanos() as f64)
}

/// Plants twenty stalls of 30 ms amid other traffic, half of them in a system call.
pub fn listed(bench: &mut Bench) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let _load = Load::start(&server, &[("/api", 8)], 60)?;
        let recorder = Recorder::start(
            &mut bench.product.capture(&["record", "-d", "12s", "-p", &server.pid()], &bench.file),
        )?;
        for path in ["/stall", "/block"].repeat(10) {
            std::thread::sleep(Duration::from_millis(500));
            lab::get(server.address, "zone1.example", path)?;
        }
        recorder.finish()?;
        let report = bench.product.read(&bench.file)?;
        let stalls = report["stalls"].as_array().context("no list of stalls")?;
        let is_planted = |stall: &&Value| {
            ["rebuild_index", "look_up_slowly"].iter().any(|name| stall["stack"].to_string().contains(name))
        };
        let (planted, name) = (Vec::from_iter(stalls.iter().filter(is_planted)), kind.name());
        println!(
            "     {name}: {} listed, at a cost of {:.4}",
            stalls.len(),
            number(&report, "/cpu/overhead")?
        );
        bench.verdicts.count(&format!("{name}, listed with their stack"), planted.len(), 20, 20..=20);
        let with_route = planted.iter().filter(|stall| stall["route"].is_string()).count();
        bench.verdicts.count(&format!("{name}, listed with their route"), with_route, 20, 20..=20);
        let held_ms = planted.iter().map(|stall| Some(stall["held_ns"].as_f64()? / 1e6));
        bench.verdicts.nine_in_ten(&format!("{name}, milliseconds held"), held_ms, 24.0..=36.0);
    }
    Ok(())
}

pub fn latency(bench: &mut Bench) -> Result<()> {
    let mut ratios = Vec::new();
    for run in 0..RUNS {
        record(bench, "healthy", "off", run)?;
        ratios.push(record(bench, "stalling", "off", run)?);
        // A default recording may time too few requests to have a p99 at all.
        let _ = record(bench, "stalling-by-default", "1%", run);
    }
    bench.verdicts.median("p99 under a timer's stalls, recorded over the client's", &ratios, 0.8..=1.2);
    let dir = bench.dir.join("stalls");
    std::fs::write(dir.join("policy.toml"), POLICY)?;
    for (build, allowed) in [("stalling", &["fail"][..]), ("stalling-by-default", &["fail", "inconclusive"])]
    {
        let found = verdict(bench, &dir, &["--baseline", "healthy", "--candidate", build])?;
        bench.verdicts.mostly(&format!("{build}: {found}"), [allowed.contains(&found.as_str())]);
    }
    Ok(())
}
