//! Each route's CPU time, under mixed traffic and by itself, against the scheduler's account of that route alone and
//! unprobed.

use super::{Bench, number};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Other, Recorder, Server, Setup, Turns};
use serde_json::Value;
use std::time::Duration;

/// Each route, with its connections.
const ROUTES: &[(&str, u32)] = &[("/ping", 16), ("/api", 4), ("/static", 4), ("/slow", 64)];
const PAIRS: usize = 10;
/// A shared host's speed drifts by tens of per cent within a second, so the two sides of a pair take many short turns.
const TURNS: usize = 20;
const TURN: Duration = Duration::from_millis(80);

pub fn nginx(bench: &mut Bench) -> Result<()> {
    compare(bench, "fl1", &Server::start(Kind::Fl1, 1, Cpus::Last)?, ROUTES, PAIRS)
}

pub fn pingora(bench: &mut Bench) -> Result<()> {
    compare(bench, "fl2", &Server::start(Kind::Fl2, 1, Cpus::Last)?, ROUTES, PAIRS)
}

/// Checks the servers that are followed with no symbols.
pub fn shipped(bench: &mut Bench) -> Result<()> {
    const FEWER_PAIRS: usize = 3;
    let program = bench.dir.join("stripped");
    lab::strip(&Kind::Fl2.program().context("the proxy is not built")?, &program)?;
    let server = Setup { program: Some(program), ..Setup::new(Kind::Fl2, 1, Cpus::Last) }.start()?;
    compare(bench, "stripped fl2", &server, &ROUTES[..2], FEWER_PAIRS)?;
    for other in [Other::Haproxy, Other::Varnish, Other::Caddy] {
        compare(
            bench,
            &format!("{other:?}"),
            &other.start(1, Cpus::Last)?,
            &[("/cheap", 8), ("/dear", 4)],
            FEWER_PAIRS,
        )?;
    }
    Ok(())
}

/// Checks each route with no other traffic on either side. Mixed routes take each other's cache, and this leaves that out.
pub fn unmixed(bench: &mut Bench) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        Load::run(&server, ROUTES, 2)?;
        let mut ratios = vec![Vec::new(); ROUTES.len()];
        for _ in 0..PAIRS {
            let (mut probed, mut unprobed) = (one_by_one(&server, ROUTES)?, one_by_one(&server, ROUTES)?);
            let report = record_turns(bench, &server, &mut probed, &mut unprobed)?;
            for ((&(name, _), alone), ratios) in ROUTES.iter().zip(unprobed).zip(&mut ratios) {
                ratios.push(recorded_ns(&report, name)? / scheduled_ns(alone, name)?);
            }
        }
        for ((route, _), ratios) in ROUTES.iter().zip(&ratios) {
            bench.verdicts.median(
                &format!("{} {route}, alone on both sides", kind.name()),
                ratios,
                0.9..=1.1,
            );
        }
    }
    Ok(())
}

/// A load for each route.
fn one_by_one<'s>(server: &'s Server, routes: &[(&str, u32)]) -> Result<Vec<Turns<'s>>> {
    routes.iter().map(|route| Turns::new(server, &[*route])).collect()
}

/// Gives each load its turns, with the probes in or out, and returns the report.
fn record_turns(
    bench: &Bench,
    server: &Server,
    probed: &mut [Turns],
    unprobed: &mut [Turns],
) -> Result<Value> {
    let flags = ["record", "--budget", "off", "-F", "1", "-d", "5m", "-p", &server.pid()];
    // The recording starts on a proxy that is serving, as it would on a live host.
    let earlier_load = Load::start(server, &[("/earlier", 1)], 60)?;
    let mut recorder = Recorder::start(&mut bench.product.capture(&flags, &bench.file))?;
    earlier_load.stop()?;
    for _ in 0..TURNS {
        probed.iter_mut().for_each(|load| load.take(TURN));
        recorder.toggle_probes()?;
        unprobed.iter_mut().for_each(|load| load.take(TURN));
        recorder.toggle_probes()?;
    }
    recorder.stop()?;
    bench.product.read(&bench.file)
}

/// A request's CPU time in the report, less the probes' cost.
fn recorded_ns(report: &Value, name: &str) -> Result<f64> {
    let mut routes = report["routes"].as_array().into_iter().flatten();
    let measured = routes.find(|route| route["route"] == name).context("a route was not measured")?;
    Ok(number(measured, "/cpu_ns/mean")? - number(measured, "/probe_ns")?)
}

/// A request's CPU time by the scheduler's count, under a load of that route alone.
fn scheduled_ns(alone: Turns, name: &str) -> Result<f64> {
    alone.finish().map(|(cpu_ns, totals)| cpu_ns / totals[name] as f64)
}

fn compare(
    bench: &mut Bench,
    title: &str,
    server: &Server,
    routes: &[(&str, u32)],
    pairs: usize,
) -> Result<()> {
    Load::run(server, routes, 2)?;
    let mut ratios = vec![Vec::new(); routes.len()];
    let (mut mixing, mut totals) = (Vec::new(), Vec::new());
    for _ in 0..pairs {
        let mut unprobed = one_by_one(server, routes)?;
        unprobed.push(Turns::new(server, routes)?);
        let report = record_turns(bench, server, &mut [Turns::new(server, routes)?], &mut unprobed)?;
        let (mixed_ns, counts) = unprobed.pop().context("no mixed load")?.finish()?;
        let (mut apart_ns, mut charged_ns) = (0.0, 0.0);
        for ((&(name, _), alone), ratios) in routes.iter().zip(unprobed).zip(&mut ratios) {
            let (net_ns, alone_ns) = (recorded_ns(&report, name)?, scheduled_ns(alone, name)?);
            eprintln!("{name:8} mixed {:6.1} µs, alone {:6.1} µs", net_ns / 1e3, alone_ns / 1e3);
            ratios.push(net_ns / alone_ns);
            apart_ns += alone_ns * counts[name] as f64;
            charged_ns += net_ns * counts[name] as f64;
        }
        mixing.push(mixed_ns / apart_ns);
        totals.push(charged_ns / mixed_ns);
    }
    for ((route, _), ratios) in routes.iter().zip(&ratios) {
        bench.verdicts.median(&format!("{title} {route}, mixed over alone"), ratios, 0.9..=1.1);
    }
    bench.verdicts.median(
        &format!("{title} charged over the scheduler's count for the same mix, unprobed"),
        &totals,
        0.8..=1.2,
    );
    println!("     what mixing costs by itself, unprobed: {mixing:.2?}");
    Ok(())
}
