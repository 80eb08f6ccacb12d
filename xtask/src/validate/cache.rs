//! The eviction experiment, on workloads whose answer is planted.

use super::{Bench, number};
use crate::shell::command;
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server, Workload};
use serde_json::Value;

const RUNS: usize = 10;
const KIB: u32 = 1024;

/// The report's `sensitivity`.
pub fn experiment(bench: &Bench, pid: u32, time: &str, flags: &[&str]) -> Result<Value> {
    let usual = ["sensitivity", "--method", "evict", "--yes", "-d", time, "-p", &pid.to_string()];
    lab::output(bench.product.capture(&usual, &bench.file).args(flags))?;
    Ok(bench.product.read(&bench.file)?["sensitivity"].take())
}

/// Each run is of a new process.
fn experiments(bench: &Bench, planted: &str, flags: &[&str]) -> Result<Vec<Value>> {
    let workload = Workload::build("requests")?;
    let once = |_| {
        let target = workload.start(&planted.split(' ').collect::<Vec<_>>())?;
        let mut found = experiment(bench, target.pid(), "5s", &[&Workload::MARKERS, flags].concat())?;
        drop(target);
        if let Some(shape) = planted.strip_prefix("random ").filter(|_| found["finding"] == "sensitive") {
            let said = lab::output(command(&workload.path).arg("penalty").args(shape.split(' ')))?;
            found["own_penalty_ns"] = said.trim().parse::<f64>()?.into();
        }
        Ok(found)
    };
    (0..RUNS).map(once).collect()
}

fn size(run: &Value, end: &str) -> Option<f64> {
    run["working_set_bytes"][end].as_f64()
}

fn ratio_at(run: &Value, bytes: f64) -> Option<f64> {
    let point = |point: &Value| point["cache_bytes"].as_f64().zip(point["cost_ratio"]["value"].as_f64());
    let points: Vec<_> = run["curve"].as_array()?.iter().filter_map(point).collect();
    let &[(x0, y0), (x1, y1)] = points.windows(2).find(|pair| pair[1].0 >= bytes)? else { return None };
    Some(y0 + (y1 - y0) * (bytes - x0) / (x1 - x0))
}

pub fn working_set(bench: &mut Bench) -> Result<()> {
    const LOADS: f64 = 250.0;
    for kib in [256, 1024, 2048] {
        let (runs, bytes) =
            (experiments(bench, &format!("random {} {LOADS}", kib * KIB), &[])?, f64::from(kib * KIB));
        // Half of the loads miss, and each then costs what the workload found by flushing its own lines.
        let over_closed_form = |run: &Value| {
            let (miss_ns, warm_ns) =
                (run["own_penalty_ns"].as_f64()?, run["routes"][0]["warm_cpu_ns"].as_f64()?);
            Some(ratio_at(run, bytes / 2.0)? / (1.0 + 0.5 * LOADS * miss_ns / warm_ns))
        };
        let mut check = |what: &str, of: &dyn Fn(&Value) -> Option<f64>, allowed| {
            bench.verdicts.nine_in_ten(&format!("{kib} KiB at random, {what}"), runs.iter().map(of), allowed);
        };
        check("size over the truth", &|run| Some(size(run, "value")? / bytes), 0.8..=1.2);
        check("width of the interval", &|run| Some(size(run, "high")? / size(run, "low")?), 1.0..=2.5);
        check("slowdown at half over the closed form", &over_closed_form, 0.75..=1.25);
        println!(
            "     a request takes {:.1} µs",
            number(&runs[0], "/routes/0/warm_cpu_ns").unwrap_or(f64::NAN) / 1e3
        );
    }
    Ok(())
}

pub fn layouts(bench: &mut Bench) -> Result<()> {
    for (planted, kib) in [("scan 1048576", 1024), ("sparse 524288 250", 512)] {
        let (runs, bytes) = (experiments(bench, planted, &[])?, f64::from(kib * KIB));
        let holds = |run: &Value| {
            size(run, "low").zip(size(run, "high")).is_some_and(|(low, high)| (low..=high).contains(&bytes))
        };
        bench.verdicts.mostly(&format!("{planted}: the interval holds the truth"), runs.iter().map(holds));
        for measure in ["by_time", "by_survey", "by_pages"] {
            let sizes: Vec<_> =
                runs.iter().filter_map(|run| Some(run["sizes"][measure].as_f64()? / bytes)).collect();
            println!("     {measure}, over the truth: {sizes:.2?}");
        }
    }
    Ok(())
}

fn finding(bench: &mut Bench, planted: &str, wanted: &str) -> Result<Vec<Value>> {
    let runs = experiments(bench, planted, &[])?;
    bench.verdicts.mostly(&format!("{planted} is {wanted}"), runs.iter().map(|run| run["finding"] == wanted));
    Ok(runs)
}

pub fn arithmetic(bench: &mut Bench) -> Result<()> {
    finding(bench, "arithmetic 4", "insensitive")?;
    let ratios = finding(bench, "arithmetic 100", "insensitive")?
        .into_iter()
        .map(|run| run["cold_ratio"]["value"].as_f64());
    bench.verdicts.nine_in_ten("cold ratio of 100 µs of arithmetic", ratios, 0.9..=1.1);
    Ok(())
}

pub fn already_missing(bench: &mut Bench) -> Result<()> {
    let runs = finding(bench, "random 268435456 40", "already-missing")?;
    println!(
        "     shares of time on misses: {:.2?}",
        runs.iter().filter_map(|run| run["missing_share"].as_f64()).collect::<Vec<_>>()
    );
    Ok(())
}

pub fn functions(bench: &mut Bench) -> Result<()> {
    let leads = |run: &Value, name: &str| {
        run["functions"][0]["name"].as_str().is_some_and(|first| first.starts_with(name))
    };
    let runs = experiments(bench, "mixed 1048576 250", &[])?;
    bench.verdicts.mostly("the chase ranks first in C", runs.iter().map(|run| leads(run, "random_chase")));
    let in_lua = |_| {
        let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
        lab::get(server.address, "zone1.example", "/halves")?;
        let _load = Load::start(&server, &[("/halves", 4)], 60)?;
        Ok(leads(&experiment(bench, server.process.pid(), "5s", &[])?, "pointer_chase"))
    };
    let runs = (0..RUNS).map(in_lua).collect::<Result<Vec<_>>>()?;
    bench.verdicts.mostly("the chase ranks first in Lua under NGINX", runs);
    Ok(())
}

pub fn weak_evictor(bench: &mut Bench) -> Result<()> {
    let runs = experiments(bench, "random 1048576 250", &["--sweep", "512KiB"])?;
    bench
        .verdicts
        .mostly("a weak evictor is inconclusive", runs.iter().map(|run| run["status"] == "inconclusive"));
    let misled = runs.iter().filter(|run| run["finding"] == "insensitive").count();
    bench.verdicts.median("runs that it called insensitive", &[misled as f64], 0.0..=0.0);
    Ok(())
}
