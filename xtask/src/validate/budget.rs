//! What the default mode's bursts measure, against probing every request of the same traffic.

use super::{Bench, RUNS};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server};
use serde_json::Value;

const TRAFFIC: &[(&str, u32)] = &[("/api", 8), ("/static", 2), ("/ping", 2), ("/wait", 64)];

pub fn nginx(bench: &mut Bench) -> Result<()> {
    compare(bench, Kind::Fl1)
}

pub fn pingora(bench: &mut Bench) -> Result<()> {
    compare(bench, Kind::Fl2)
}

fn compare(bench: &mut Bench, kind: Kind) -> Result<()> {
    let server = Server::start(kind, 1, Cpus::Last)?;
    let _load = Load::start(&server, TRAFFIC, 600)?;
    let record = |budget: &str| {
        lab::output(
            &mut bench
                .product
                .capture(&["record", "--budget", budget, "-d", "30s", "-p", &server.pid()], &bench.file),
        )?;
        bench.product.read(&bench.file)
    };
    let pairs = (0..RUNS).map(|_| Ok([record("1%")?, record("off")?])).collect::<Result<Vec<_>>>()?;
    for key in ["/measured_share", "/cpu/overhead"] {
        println!(
            "     {key}: {:.4?}",
            pairs.iter().filter_map(|pair| pair[0].pointer(key)?.as_f64()).collect::<Vec<_>>()
        );
    }
    for (route, _) in TRAFFIC {
        for (what, pointer, tolerance) in
            [("rate", "/request_rate", 0.1), ("mean CPU", "/cpu_ns/mean", 0.1), ("p99", "/wall_ns/p99", 0.2)]
        {
            let read = |report: &Value| {
                report["routes"]
                    .as_array()?
                    .iter()
                    .find(|found| found["route"] == *route)?
                    .pointer(pointer)?
                    .as_f64()
            };
            // A route that the bursts missed counts as a ratio of 0.
            let ratios: Vec<_> = pairs
                .iter()
                .map(|[some, all]| read(some).zip(read(all)).map_or(0.0, |(some, all)| some / all))
                .collect();
            bench.verdicts.median(
                &format!("{} {route} {what}, bursts over all", kind.name()),
                &ratios,
                1.0 - tolerance..=1.0 + tolerance,
            );
        }
    }
    Ok(())
}
