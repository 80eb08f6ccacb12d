//! Following Pingora's requests at its socket calls, which cachelens does once it has seen that the traffic allows it.

use crate::support::{Desk, assert_faults, counts, number, route};
use crate::traffic::{assert_counts, secure};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Protocol, Server, Setup, h2load};
use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

crate::scenarios! {
    plain_requests_are_exact_on_four_threads: [Alone, Root, Pingora, SocketHooks, Speed],
    tls_requests_are_exact_on_four_threads: [Alone, Root, Pingora, SocketHooks, H2load, Speed],
    every_kind_of_response_ends_its_request: [Alone, Root, Pingora, SocketHooks, Speed],
    new_kinds_of_traffic_bring_the_uprobes_back: [Alone, Root, Pingora, SocketHooks, H2load, Speed],
    the_first_burst_goes_on_with_the_new_uprobes: [Alone, Root, Pingora, SocketHooks, H2load, Speed],
    samples_find_their_route_between_bursts: [Alone, Root, Pingora, SocketHooks, Speed],
    a_body_never_names_a_route: [Alone, Root, Pingora, SocketHooks, Speed],
    a_task_is_blocked_on_what_it_awaits: [Alone, Root, Pingora, SocketHooks, Speed],
}

/// The route of the traffic that cachelens sees as it starts.
const BACKGROUND: &str = "/background";

/// The report on every request that `traffic` sends, to a proxy that was serving others as the recording began.
pub fn watch_live(
    desk: &Desk,
    server: &Server,
    protocol: Protocol,
    traffic: impl FnOnce() -> Result<()>,
) -> Result<Value> {
    let background = Load::over(protocol, server, &[(BACKGROUND, 1)], 120)?;
    let mut report = desk.watch(&server.pid(), "", || background.stop().and_then(|_| traffic()))?;
    report["routes"].as_array_mut().context("no routes")?.retain(|found| found["route"] != BACKGROUND);
    Ok(report)
}

fn request(method: &str, path: &str, more: &str) -> String {
    format!("{method} {path} HTTP/1.1\r\nHost: zone1.example\r\n{more}\r\n")
}

fn plain_requests_are_exact_on_four_threads(desk: &Desk) -> Result<()> {
    let routes = [("/api", 8), ("/faults", 8), ("/ping", 8), ("/split", 2)];
    let (server, mut client) = (Server::start(Kind::Fl2, 4, Cpus::Any)?, lab::Totals::new());
    Load::run(&server, &routes, 1)?;
    let report = watch_live(desk, &server, Protocol::Http1, || {
        Load::run(&server, &routes, 2).map(|all| client = all)
    })?;
    assert_eq!(report["accounting"], "sockets");
    assert_counts(&report, &routes, &client)?;
    assert_faults(&report, "/faults", 37.0).and(assert_faults(&report, "/ping", 0.0))?;
    let cpu_ns = |name| route(&report, name).map(|found| number(&found["cpu_ns"]["mean"]));
    // A yield in the midst of the dear route's work must not pass the rest of it to the cheap one.
    assert!(cpu_ns("/split")? > 15.0 * cpu_ns("/ping")?, "{}", report["routes"]);
    Ok(())
}

fn tls_requests_are_exact_on_four_threads(desk: &Desk) -> Result<()> {
    let server = Setup { workers: 4, ..secure(Kind::Fl2) }.start()?;
    let load = || h2load(server.secure.context("no TLS")?, "--h1 -c 20", &["/faults", "/ping", "/api"], 1000);
    load()?;
    let report = watch_live(desk, &server, Protocol::Http1OverTls, load)?;
    assert_eq!(report["accounting"], "sockets");
    assert_eq!(counts(&report), [("/api", 1000), ("/faults", 1000), ("/ping", 1000)]);
    assert_eq!(route(&report, "/api")?["unanswered"], 0.0);
    assert_faults(&report, "/faults", 37.0).and(assert_faults(&report, "/ping", 0.0))
}

/// Each connection stays open until the recording is over, so only the response can show that a request has ended.
fn every_kind_of_response_ends_its_request(desk: &Desk) -> Result<()> {
    let (server, mut open) = (Server::start(Kind::Fl2, 2, Cpus::Any)?, Vec::new());
    let report = watch_live(desk, &server, Protocol::Http1, || {
        let unchanged = "If-None-Match: *\r\n";
        for (text, last_line) in [
            (request("HEAD", "/head", ""), "\r\n"),
            (request("GET", "/unchanged", unchanged), "\r\n"),
            (request("GET", "/ping", "").replace("/ping", "http://zone1.example/ping"), "pong\n"),
            (request("POST", "/large", "Content-Length: 2\r\nExpect: 100-continue\r\n") + "xy", "0\r\n"),
            (request("PROPFIND", "/refused", ""), "</html>\r\n"),
        ] {
            let mut reader = BufReader::new(TcpStream::connect(server.address)?);
            reader.get_mut().write_all(text.as_bytes())?;
            let mut line = String::new();
            while line != last_line {
                line.clear();
                anyhow::ensure!(reader.read_line(&mut line)? > 0, "no answer to {text}");
            }
            open.push(reader);
        }
        let mut stream = TcpStream::connect(server.address)?;
        for part in request("GET", "/ping", "Connection: close\r\n").split_inclusive('\n') {
            stream.write_all(part.as_bytes())?;
            std::thread::sleep(Duration::from_millis(10));
        }
        stream.read_to_end(&mut Vec::new())?;
        drop(lab::get(server.address, "zone1.example", "/throws"));
        let mut aborted = TcpStream::connect(server.address)?;
        aborted.write_all(request("GET", "/stuck", "").as_bytes())?;
        std::thread::sleep(Duration::from_millis(50));
        Ok(())
    })?;
    let expected = [
        ("/head", 1),
        ("/large", 1),
        ("/ping", 2),
        ("/refused", 1),
        ("/stuck", 1),
        ("/throws", 1),
        ("/unchanged", 1),
    ];
    assert_eq!(counts(&report), expected, "{} {} {}", report["outlasted"], report["losses"], report["notes"]);
    assert_eq!(report["accounting"], "sockets");
    for (name, failure) in [("/refused", "errors_4xx"), ("/stuck", "unanswered"), ("/throws", "unanswered")] {
        assert_eq!(route(&report, name)?[failure], 1.0, "{name}");
    }
    // The origin sends its eight chunks a millisecond apart.
    assert!(number(&route(&report, "/large")?["wall_ns"]["mean"]) > 5e6, "{}", report["routes"]);
    Ok(())
}

fn new_kinds_of_traffic_bring_the_uprobes_back(desk: &Desk) -> Result<()> {
    let server = secure(Kind::Fl2).start()?;
    let address = server.secure.context("no TLS")?;
    for (protocol, accounting) in [("--h1", "sockets"), ("-m 4", "uprobes")] {
        let report = watch_live(desk, &server, Protocol::Http1, || {
            // The first round shows that there is TLS, and the second what is inside it.
            for _ in 0..2 {
                h2load(address, protocol, &["/static"], 4)?;
                std::thread::sleep(Duration::from_secs(1));
            }
            h2load(address, protocol, &["/ping"], 100)
        })?;
        assert_eq!(
            (&route(&report, "/ping")?["requests"], &report["accounting"]),
            (&100.into(), &accounting.into())
        );
        assert!(report["notes"].to_string().contains("some requests were missed"), "{}", report["notes"]);
    }
    Ok(())
}

/// An idle proxy earns no budget for a second burst.
fn the_first_burst_goes_on_with_the_new_uprobes(desk: &Desk) -> Result<()> {
    let server = secure(Kind::Fl2).start()?;
    let recorder = desk.start(&format!("record -p {} -o a.clens", server.pid()))?;
    for path in ["/static", "/ping"] {
        h2load(server.secure.context("no TLS")?, "--h1", &[path], 1)?;
        std::thread::sleep(Duration::from_secs(1));
    }
    recorder.stop()?;
    assert_eq!(route(&desk.report("a.clens")?, "/ping")?["requests"], 1);
    Ok(())
}

fn samples_find_their_route_between_bursts(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl2, 2, Cpus::Any)?;
    let _load = Load::start(&server, &[("/split", 4), ("/api", 4)], 120)?;
    let mut recorder = desk.start(&format!("record --budget 20% -F 499 -p {} -o a.clens", server.pid()))?;
    recorder.toggle_probes()?;
    std::thread::sleep(Duration::from_secs(2));
    recorder.stop()?;
    let [all, split, api] =
        ["", "--route /split", "--route /api"].map(|flag| desk.folded(&format!("a.clens {flag}")));
    assert!(split?.weight("three_parts") > 0.98 * all?.weight("three_parts"));
    let api = api?;
    assert!(api.weight("three_parts") == 0.0 && api.weight("score") > 0.0);
    Ok(())
}

fn a_body_never_names_a_route(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl2, 1, Cpus::Any)?;
    let background = Load::start(&server, &[(BACKGROUND, 1)], 120)?;
    let recorder = desk.start(&format!("record --budget off -F 9999 -p {} -o a.clens", server.pid()))?;
    background.stop()?;
    let (line, mut stream) = (request("GET", "/secret", ""), TcpStream::connect(server.address)?);
    let fields = format!("Content-Length: {}\r\nConnection: close\r\n", 500 * line.len());
    stream.set_nodelay(true)?;
    for part in [&request("POST", "/large", &fields)].into_iter().chain([&line; 500]) {
        stream.write_all(part.as_bytes())?;
        std::thread::sleep(Duration::from_micros(500));
    }
    stream.read_to_end(&mut Vec::new())?;
    recorder.stop()?;
    assert_eq!(route(&desk.report("a.clens")?, "/large")?["requests"], 1);
    assert!(
        desk.folded("a.clens --route /secret").is_err()
            && !desk.run("report --json a.clens")?.contains("secret")
    );
    Ok(())
}

fn a_task_is_blocked_on_what_it_awaits(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl2, 2, Cpus::Any)?;
    let report = watch_live(desk, &server, Protocol::Http1, || crate::waits::wait_for_each_cause(&server))?;
    crate::waits::assert_causes(&report)?;
    assert!(number(&report["peers"][0]["answers"]) >= 4.0, "{}", report["peers"]);
    Ok(())
}
