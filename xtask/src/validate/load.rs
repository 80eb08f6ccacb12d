//! The latency that a recording at one load projects for another, against a client that sends at random times and
//! against a simulation of the queue.

use super::number;
use crate::checks::Bench;
use anyhow::{Context, Result};
use lab::{Cpus, Data, Kind, Part, Recorder, Server, Setup};
use serde_json::Value;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

const PAIRS: usize = 7;
const SECONDS: u64 = 6;
/// One request in four is for this, which takes some hundreds of microseconds. The rest are for `/ping`.
const DEAR: Part = Part::new(Data::Private, 0.1, 60_000);
const DEAR_SHARE: f64 = 0.25;
const CONNECTIONS: usize = 200;

fn p99(mut latencies_ns: Vec<f64>) -> f64 {
    latencies_ns.sort_by(f64::total_cmp);
    latencies_ns[latencies_ns.len() * 99 / 100]
}

fn random_gap(mean: f64, random: &mut fastrand::Rng) -> f64 {
    -mean * (1.0 - random.f64()).ln()
}

/// Sends requests at random times, whether or not earlier ones have been answered. Returns the latency of each from
/// when it was due. The client spins, since a sleep would be late by as much as a request takes.
fn send_at_random(server: &Server, mean_gap_ns: f64, seconds: u64) -> Result<Vec<f64>> {
    let connect = |_| {
        let connection = TcpStream::connect(server.address)?;
        connection.set_nonblocking(true).and(connection.set_nodelay(true)).and(Ok(connection))
    };
    let mut idle = (0..CONNECTIONS).map(connect).collect::<std::io::Result<Vec<_>>>()?;
    let (mut waiting, mut latencies_ns, mut response) =
        (Vec::<(TcpStream, f64)>::new(), Vec::new(), [0; 1024]);
    let (start, mut due_ns, mut random) = (Instant::now(), 0.0, fastrand::Rng::new());
    let now_ns = || start.elapsed().as_nanos() as f64;
    while start.elapsed() < Duration::from_secs(seconds) {
        if let Some(mut connection) = idle.pop_if(|_| now_ns() >= due_ns) {
            let path = if random.f64() < DEAR_SHARE { "/mix" } else { "/ping" };
            connection.write_all(format!("GET {path} HTTP/1.1\r\nHost: lab\r\n\r\n").as_bytes())?;
            waiting.push((connection, due_ns));
            due_ns += random_gap(mean_gap_ns, &mut random);
        }
        // Every response ends with a line of its body, and its head with an empty one.
        let is_answered = |(connection, _): &mut (TcpStream, f64)| {
            connection
                .read(&mut response)
                .is_ok_and(|length| length > 0 && !response[..length].ends_with(b"\r\n"))
        };
        for (connection, sent_ns) in waiting.extract_if(.., is_answered) {
            latencies_ns.push(now_ns() - sent_ns);
            idle.push(connection);
        }
    }
    Ok(latencies_ns)
}

/// One route's share of the requests, and its CPU time without the probes' share.
struct Route {
    share: f64,
    mean_ns: f64,
    /// The standard deviation of the logarithm of that time, from its p50 and its p99.
    spread: f64,
}

fn routes_of(group: &Value) -> Result<Vec<Route>> {
    /// The 99th percentile of the standard normal distribution.
    const Z_99: f64 = 2.326;
    let routes = group["routes"].as_array().context("no routes")?;
    let all: f64 = routes.iter().filter_map(|route| route["requests"].as_f64()).sum();
    let route = |route: &Value| {
        Ok(Route {
            share: number(route, "/requests")? / all,
            mean_ns: number(route, "/cpu_ns/mean")? - number(route, "/probe_ns")?,
            spread: (number(route, "/cpu_ns/p99")? / number(route, "/cpu_ns/p50")?).ln() / Z_99,
        })
    };
    routes.iter().map(route).collect()
}

fn mean_cpu_ns(routes: &[Route]) -> f64 {
    routes.iter().map(|route| route.share * route.mean_ns).sum()
}

/// The p99 of one worker's queue by Lindley's recursion, with log-normal times for each of two routes.
fn simulated_p99_ns(routes: &[Route], utilisation: f64) -> f64 {
    let (mut random, mut wait_ns) = (fastrand::Rng::with_seed(1), 0.0);
    let request = |_| {
        let route = &routes[usize::from(random.f64() >= routes[0].share)];
        let normal =
            (2.0 * random_gap(1.0, &mut random)).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        let latency_ns = wait_ns + route.mean_ns * (route.spread * normal - route.spread.powi(2) / 2.0).exp();
        wait_ns = f64::max(latency_ns - random_gap(mean_cpu_ns(routes) / utilisation, &mut random), 0.0);
        latency_ns
    };
    p99((0..4_000_000).map(request).collect())
}

fn projected_p99_ns(group: &Value, utilisation: f64) -> Result<f64> {
    let mut points = group["load"].as_array().into_iter().flatten();
    number(
        points.find(|point| point["utilisation"] == utilisation).context("no projection")?,
        "/p99_ns/value",
    )
}

/// Records under a load with this mean gap between requests, and returns the report's group.
fn record(bench: &Bench, server: &Server, mean_gap_ns: f64) -> Result<Value> {
    let recorder = Recorder::start(
        &mut bench.product.capture(&["record", "--budget", "off", "-p", &server.pid()], &bench.file),
    )?;
    send_at_random(server, mean_gap_ns, SECONDS)?;
    recorder.stop()?;
    let said = lab::output(bench.product.as_user(&["report", "--json"]).arg(&bench.file))?;
    Ok(serde_json::from_str::<Value>(&said)?["groups"][0].take())
}

pub fn check(bench: &mut Bench) -> Result<()> {
    let mut against_simulation = Vec::new();
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Setup::with_mix(kind, 1, Cpus::Last, &[DEAR]).start()?;
        let (mut cpu_ns, mut against_client) =
            (mean_cpu_ns(&routes_of(&record(bench, &server, 1e6)?)?), Vec::new());
        for _ in 0..PAIRS {
            let group = record(bench, &server, cpu_ns / 0.3)?;
            let routes = routes_of(&group)?;
            cpu_ns = mean_cpu_ns(&routes);
            against_client
                .push(projected_p99_ns(&group, 0.6)? / p99(send_at_random(&server, cpu_ns / 0.6, SECONDS)?));
            against_simulation.push(Some(projected_p99_ns(&group, 0.85)? / simulated_p99_ns(&routes, 0.85)));
        }
        bench.verdicts.median(
            &format!("{}, projected p99 at 60% over the client's", kind.name()),
            &against_client,
            0.7..=1.3,
        );
    }
    bench.verdicts.nine_in_ten("projected p99 at 85% over a simulation's", against_simulation, 0.9..=1.1);
    Ok(())
}
