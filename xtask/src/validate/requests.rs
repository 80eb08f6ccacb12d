//! Each route's CPU time under mixed traffic, against the scheduler's account of that route alone and unprobed.

use super::{Bench, RUNS, number};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Server};

/// Each route, with its connections and its tolerance.
const ROUTES: [(&str, u32, f64); 4] =
    [("/ping", 16, 0.3), ("/api", 16, 0.2), ("/static", 16, 0.2), ("/slow", 128, 0.2)];

pub fn nginx(bench: &mut Bench) -> Result<()> {
    compare(bench, Kind::Fl1)
}

pub fn pingora(bench: &mut Bench) -> Result<()> {
    compare(bench, Kind::Fl2)
}

fn compare(bench: &mut Bench, kind: Kind) -> Result<()> {
    let server = Server::start(kind, 1, Cpus::Last)?;
    let mixed = ROUTES.map(|(route, connections, _)| (route, connections));
    Load::run(&server, &mixed, 2)?;
    let mut ratios = ROUTES.map(|_| Vec::new());
    let (mut mixing, mut totals) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        let load = Load::start(&server, &mixed, 30)?;
        lab::output(
            &mut bench
                .product
                .capture(&["record", "--budget", "off", "-d", "3s", "-p", &server.pid()], &bench.file),
        )?;
        drop(load);
        let report = bench.product.read(&bench.file)?;
        let before_ns = server.process.cpu_ns();
        let counts = Load::run(&server, &mixed, 2)?;
        let (mixed_ns, mut apart_ns, mut charged_ns) =
            ((server.process.cpu_ns() - before_ns) as f64, 0.0, 0.0);
        for (traffic, ratios) in mixed.iter().zip(&mut ratios) {
            let mut routes = report["routes"].as_array().into_iter().flatten();
            let measured =
                routes.find(|route| route["route"] == traffic.0).context("a route was not measured")?;
            let net_ns = number(measured, "/cpu_ns/mean")? - number(measured, "/probe_ns")?;
            let before_ns = server.process.cpu_ns();
            let requests = Load::run(&server, &[*traffic], 2)?[traffic.0];
            let alone_ns = (server.process.cpu_ns() - before_ns) as f64 / requests as f64;
            eprintln!("{:8} mixed {:6.1} µs, alone {:6.1} µs", traffic.0, net_ns / 1e3, alone_ns / 1e3);
            ratios.push(net_ns / alone_ns);
            apart_ns += alone_ns * counts[traffic.0] as f64;
            charged_ns += net_ns * counts[traffic.0] as f64;
        }
        mixing.push(mixed_ns / apart_ns);
        totals.push(charged_ns / mixed_ns);
    }
    for ((route, _, tolerance), ratios) in ROUTES.iter().zip(&ratios) {
        bench.judge(
            &format!("{} {route}, mixed over alone", kind.name()),
            ratios,
            1.0 - tolerance..=1.0 + tolerance,
        );
    }
    bench.judge(
        &format!("{} charged over the scheduler's count for the same mix, unprobed", kind.name()),
        &totals,
        0.8..=1.2,
    );
    println!("     what mixing costs by itself, unprobed: {mixing:.2?}");
    Ok(())
}
