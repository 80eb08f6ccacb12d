//! Each route's CPU time under mixed traffic, against the scheduler's account of that route alone and unprobed.

use super::{Bench, number};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Recorder, Server, Turns};
use std::time::Duration;

/// Each route, with its connections.
const ROUTES: [(&str, u32); 4] = [("/ping", 16), ("/api", 4), ("/static", 4), ("/slow", 64)];
const PAIRS: usize = 10;
/// A shared host's speed drifts by tens of per cent within a second, so the two sides of a pair take many short turns.
const TURNS: usize = 20;
const TURN: Duration = Duration::from_millis(80);

pub fn nginx(bench: &mut Bench) -> Result<()> {
    compare(bench, Kind::Fl1)
}

pub fn pingora(bench: &mut Bench) -> Result<()> {
    compare(bench, Kind::Fl2)
}

fn compare(bench: &mut Bench, kind: Kind) -> Result<()> {
    let server = Server::start(kind, 1, Cpus::Last)?;
    Load::run(&server, &ROUTES, 2)?;
    let mut ratios = ROUTES.map(|_| Vec::new());
    let (mut mixing, mut totals) = (Vec::new(), Vec::new());
    for _ in 0..PAIRS {
        let mut alone =
            ROUTES.iter().map(|route| Turns::new(&server, &[*route])).collect::<Result<Vec<_>>>()?;
        let (mut probed, mut unprobed) = (Turns::new(&server, &ROUTES)?, Turns::new(&server, &ROUTES)?);
        let flags = ["record", "--budget", "off", "-F", "1", "-d", "5m", "-p", &server.pid()];
        // The recording starts on a proxy that is serving, as it would on a live host.
        let earlier_load = Load::start(&server, &[("/earlier", 1)], 60)?;
        let mut recorder = Recorder::start(&mut bench.product.capture(&flags, &bench.file))?;
        earlier_load.stop()?;
        for _ in 0..TURNS {
            probed.take(TURN);
            recorder.toggle_probes()?;
            alone.iter_mut().chain([&mut unprobed]).for_each(|load| load.take(TURN));
            recorder.toggle_probes()?;
        }
        recorder.stop()?;
        let (report, (mixed_ns, counts)) = (bench.product.read(&bench.file)?, unprobed.finish()?);
        let (mut apart_ns, mut charged_ns) = (0.0, 0.0);
        for (((name, _), alone), ratios) in ROUTES.into_iter().zip(alone).zip(&mut ratios) {
            let mut routes = report["routes"].as_array().into_iter().flatten();
            let measured = routes.find(|route| route["route"] == name).context("a route was not measured")?;
            let net_ns = number(measured, "/cpu_ns/mean")? - number(measured, "/probe_ns")?;
            let alone_ns = alone.finish().map(|(cpu_ns, totals)| cpu_ns / totals[name] as f64)?;
            eprintln!("{name:8} mixed {:6.1} µs, alone {:6.1} µs", net_ns / 1e3, alone_ns / 1e3);
            ratios.push(net_ns / alone_ns);
            apart_ns += alone_ns * counts[name] as f64;
            charged_ns += net_ns * counts[name] as f64;
        }
        mixing.push(mixed_ns / apart_ns);
        totals.push(charged_ns / mixed_ns);
    }
    for ((route, _), ratios) in ROUTES.iter().zip(&ratios) {
        bench.verdicts.median(&format!("{} {route}, mixed over alone", kind.name()), ratios, 0.9..=1.1);
    }
    bench.verdicts.median(
        &format!("{} charged over the scheduler's count for the same mix, unprobed", kind.name()),
        &totals,
        0.8..=1.2,
    );
    println!("     what mixing costs by itself, unprobed: {mixing:.2?}");
    Ok(())
}
