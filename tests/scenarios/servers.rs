//! HTTP servers that cachelens knows nothing of, which it follows by their traffic.

use crate::support::{Desk, counts, find, number, route};
use crate::traffic::assert_counts;
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Kind, Load, Other, Protocol, Server};
use serde_json::Value;
use std::io::{Read, Write};
use std::net::TcpStream;

crate::scenarios! {
    haproxy_has_routes_with_no_flags: [Alone, Root, Nginx, H2load, OtherServers, SocketHooks],
    varnish_has_routes_with_no_flags: [Alone, Root, Nginx, H2load, OtherServers, SocketHooks],
    caddy_has_routes_with_no_flags: [Alone, Root, Nginx, H2load, OtherServers, SocketHooks],
    an_async_service_can_be_followed_by_its_traffic: [Alone, Root, Pingora, SocketHooks, Speed],
    http2_is_said_to_be_missing: [Alone, Root, Nginx, H2load, OtherServers, SocketHooks],
    a_server_of_something_else_keeps_stacks_only: [Alone, Root, Compiler, SocketHooks],
}

const ROUTES: [(&str, u32); 2] = [("/cheap", 8), ("/dear", 4)];

fn assert_dearer(report: &Value, dear: &str, cheap: &str) -> Result<()> {
    let cpu_ns =
        |name| route(report, name).map(|found| number(&found["cpu_ns"]["mean"]) - number(&found["probe_ns"]));
    let (dear_ns, cheap_ns) = (cpu_ns(dear)?, cpu_ns(cheap)?);
    ensure!(dear_ns > 2.0 * cheap_ns, "{dear} reads {dear_ns} ns, and {cheap} {cheap_ns}");
    Ok(())
}

fn has_routes(desk: &Desk, other: Other, program: &str) -> Result<()> {
    let server = other.start(2, Cpus::Any)?;
    for protocol in [Protocol::Http1].into_iter().chain(server.secure.map(|_| Protocol::Http1OverTls)) {
        let mut client = lab::Totals::new();
        let load = || Load::over(protocol, &server, &ROUTES, 2)?.finish().map(|all| client = all);
        let report = desk.watch(&server.pid(), "", load)?;
        assert_eq!(
            [&report["program"], &report["proxy"], &report["accounting"]],
            [program, "http", "traffic"]
        );
        assert_eq!(
            counts(&report).len(),
            ROUTES.len(),
            "{protocol:?}: {:?} {}",
            counts(&report),
            report["losses"]
        );
        let checked = assert_counts(&report, &ROUTES, &client).and(assert_dearer(&report, "/dear", "/cheap"));
        checked.with_context(|| format!("{protocol:?}"))?;
        ensure!(protocol != Protocol::Http1 || route(&report, "/cheap")?["errors_5xx"] == 0.0);
    }
    let _load = Load::start(&server, &ROUTES, 60)?;
    desk.run(&format!("record -d 3s --force -o a.clens -p {}", server.pid()))?;
    assert_dearer(&desk.report("a.clens")?, "/dear", "/cheap").context("by default")?;
    let text = desk.run("report a.clens")?;
    ensure!(text.starts_with(program) && text.contains("HTTP/1 traffic alone"), "{text}");
    Ok(())
}

fn haproxy_has_routes_with_no_flags(desk: &Desk) -> Result<()> {
    has_routes(desk, Other::Haproxy, "haproxy")
}

fn varnish_has_routes_with_no_flags(desk: &Desk) -> Result<()> {
    has_routes(desk, Other::Varnish, "varnishd")
}

fn caddy_has_routes_with_no_flags(desk: &Desk) -> Result<()> {
    has_routes(desk, Other::Caddy, "caddy")
}

fn an_async_service_can_be_followed_by_its_traffic(desk: &Desk) -> Result<()> {
    let (server, routes) =
        (Server::start(Kind::Fl2, 4, Cpus::Any)?, [("/ping", 4), ("/split", 4), ("/static", 4)]);
    let mut client = lab::Totals::new();
    let report =
        desk.watch(&server.pid(), "--proxy http", || Load::run(&server, &routes, 2).map(|all| client = all))?;
    assert_counts(&report, &routes, &client).and(assert_dearer(&report, "/split", "/static"))?;
    assert!(number(&report["peers"][0]["answers"]) >= 0.9 * client["/static"] as f64, "{}", report["peers"]);
    Ok(())
}

fn http2_is_said_to_be_missing(desk: &Desk) -> Result<()> {
    let server = Other::Haproxy.start(1, Cpus::Any)?;
    let doctor = desk.json(&format!("doctor --json -p {}", server.pid()))?;
    let status = |name| find(&doctor["checks"], "name", name).map(|check| &check["status"]);
    assert_eq!([status("target's TLS")?, status("target's HTTP/2")?], ["ok", "unavailable"]);
    let report = desk.watch(&server.pid(), "", || {
        lab::h2load(server.secure.context("no TLS")?, "-c 2 -m 4", &["/dear"], 200)?;
        lab::h2load(server.secure.context("no TLS")?, "--h1", &["/cheap"], 10)
    })?;
    assert_eq!(counts(&report), [("/cheap", 10)]);
    assert!(report["notes"].to_string().contains("HTTP/2 requests are not measured"), "{}", report["notes"]);
    Ok(())
}

fn a_server_of_something_else_keeps_stacks_only(desk: &Desk) -> Result<()> {
    let (echo, address) = (lab::Workload::build("echo")?, lab::free_address()?);
    let server = echo.start(&[&address.port().to_string()])?;
    let recorder = desk.start(&format!("record -F 999 -o a.clens -p {}", server.pid()))?;
    let mut stream = TcpStream::connect(address)?;
    for _ in 0..20_000 {
        stream.write_all(b"PING\r\n")?;
        stream.read_exact(&mut [0; 6])?;
    }
    recorder.stop()?;
    let report = desk.report("a.clens")?;
    assert!(report["proxy"].is_null() && counts(&report).is_empty() && report["reliable"].is_null());
    assert!(report["notes"].to_string().contains("stacks only"), "{}", report["notes"]);
    // The hooks came out long before the last of the 60,000 calls and sleeps.
    assert!(number(&report["cpu"]["probe_hits"]) < 40_000.0, "{}", report["cpu"]);
    Ok(())
}
