//! Traffic as it really comes, against the client's counts and planted page faults.

use crate::support::{Desk, assert_faults, counts, number, route};
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Kind, Load, Server, Setup, h2load};
use serde_json::Value;
use std::io::Write;

crate::scenarios! {
    nginx_is_exact_over_tls_and_http2: [Root, Nginx, H2load],
    pingora_is_exact_over_tls_and_http2: [Root, Pingora, H2load],
    handshakes_are_connection_work: [Alone, Root, Pingora, H2load],
    lua_detours_are_charged_to_their_request_and_timers_to_none: [Root, Nginx, H2load],
    pipelined_large_and_aborted_requests_count_once: [Alone, Root, Pingora, H2load],
    unwinding_through_the_probes_harms_no_worker: [Root, Pingora],
}

pub fn secure(kind: Kind) -> Setup {
    Setup { tls: Some(lab::Key::Ecdsa), ..Setup::new(kind, 2, Cpus::Any) }
}

/// Checks every request of a plain load against wrk's counts and the planted faults, and returns the report.
pub fn exact_under_wrk(desk: &Desk, server: &Server, flags: &str) -> Result<Value> {
    let (report, client) = counted_under_wrk(desk, server, flags)?;
    // A request that wrk abandons as it stops may never reach its faults.
    let (planted, answered) = (route(&report, "/faults")?, client["/faults"] as f64);
    let (faults, requests) = (&planted["counters"]["page-faults"], number(&planted["requests"]));
    let all = (number(&faults["mean"]) * requests).round();
    ensure!(
        faults["p50"] == 37.0 && (37.0 * answered..37.5 * requests).contains(&all),
        "{faults} for {answered} of {requests}"
    );
    assert_faults(&report, "/ping", 0.0)?;
    Ok(report)
}

/// Checks the counts of a plain load, and returns the report with wrk's own counts.
pub fn counted_under_wrk(desk: &Desk, server: &Server, flags: &str) -> Result<(Value, lab::Totals)> {
    let (routes, mut client) = ([("/api", 8), ("/faults", 8), ("/ping", 8)], lab::Totals::new());
    Load::run(server, &routes, 1)?;
    let report =
        desk.watch(&server.pid(), flags, || Load::run(server, &routes, 2).map(|all| client = all))?;
    assert_counts(&report, &routes, &client)?;
    Ok((report, client))
}

/// wrk leaves out the requests that are in flight when it stops, of which each connection has one.
pub fn assert_counts(report: &Value, routes: &[(&str, u32)], client: &lab::Totals) -> Result<()> {
    for &(name, connections) in routes {
        let extra = number(&route(report, name)?["requests"]) - client[name] as f64;
        ensure!(
            (0.0..=connections.into()).contains(&extra),
            "{name}: {extra} over {client:?}, {}",
            report["losses"]
        );
    }
    ensure!(report["reliable"] == true, "{}", report["discrepancies"]);
    Ok(())
}

pub fn exact_over_tls_and_http2(desk: &Desk, setup: Setup, flags: &str, proxy: &str) -> Result<()> {
    let server = setup.start()?;
    let address = server.secure.context("no TLS")?;
    for protocol in ["--h1 -c 20", "-c 2 -m 100"] {
        let load = || h2load(address, protocol, &["/faults", "/ping", "/api/v1/item1?key=secret"], 1000);
        load()?;
        let report = desk.watch(&server.pid(), flags, load)?;
        assert_eq!(
            (report["proxy"].as_str(), counts(&report)),
            (Some(proxy), vec![("/api", 1000), ("/faults", 1000), ("/ping", 1000)]),
            "{protocol}"
        );
        assert_faults(&report, "/faults", 37.0)
            .and(assert_faults(&report, "/ping", 0.0))
            .context(protocol)?;
        // At NGINX's sockets, HTTP/2's shared work is charged to the stream that sets it off.
        let leaves_shared_work = !protocol.contains("--h1") && report["accounting"] == "uprobes";
        assert!(!leaves_shared_work || number(&report["cpu"]["unattributed_ns"]) > 0.0, "{}", report["cpu"]);
        assert!(!report.to_string().contains("secret"));
        let api = route(&report, "/api")?;
        // Tasks show a status only through a TLS library, and never over HTTP/2.
        let has_no_errors =
            api["errors_5xx"] == 0.0 || report["accounting"] == "tasks" && api["errors_5xx"].is_null();
        assert!(has_no_errors && api["unanswered"] == 0.0, "{protocol}: {api}");
        assert_eq!(report["reliable"], true, "{protocol}: {}", report["discrepancies"]);
    }
    Ok(())
}

fn nginx_is_exact_over_tls_and_http2(desk: &Desk) -> Result<()> {
    exact_over_tls_and_http2(desk, secure(Kind::Fl1), "", "nginx")
}

fn pingora_is_exact_over_tls_and_http2(desk: &Desk) -> Result<()> {
    exact_over_tls_and_http2(desk, secure(Kind::Fl2), "", "pingora")
}

fn handshakes_are_connection_work(desk: &Desk) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = secure(kind).start()?;
        let one_each = || {
            (0..4).try_for_each(|_| h2load(server.secure.context("no TLS")?, "--h1 -c 100", &["/ping"], 100))
        };
        let report = desk.watch(&server.pid(), "-F 1999", one_each)?;
        let cpu = &report["cpu"];
        assert_eq!(counts(&report), [("/ping", 400)]);
        assert!(
            number(&cpu["handshake_share"]) > 0.3
                && number(&cpu["requests_ns"]) < 0.3 * number(&cpu["target_ns"]),
            "{kind:?}: {cpu}"
        );
        assert!(desk.run("report --full a.clens")?.contains("connection work"));
    }
    Ok(())
}

fn lua_detours_are_charged_to_their_request_and_timers_to_none(desk: &Desk) -> Result<()> {
    let server = secure(Kind::Fl1).start()?;
    let planted =
        [("/faults", 37.0), ("/redirect", 37.0), ("/socket", 37.0), ("/sub", 37.0), ("/timer", 0.0)];
    let load = || h2load(server.secure.context("no TLS")?, "--h1 -c 10", &planted.map(|route| route.0), 500);
    (0..2).try_for_each(|_| load())?;
    let report = desk.watch(&server.pid(), "", load)?;
    assert_eq!(counts(&report), planted.map(|route| (route.0, 500)));
    for (name, planted) in planted {
        // Lua's heap adds a few faults. A slice that went to the wrong request would move 17 or 20.
        let faults = &route(&report, name)?["counters"]["page-faults"];
        assert!(
            faults["p50"] == planted
                && number(&faults["mean"]) >= planted
                && number(&faults["p99"]) < planted + 17.0,
            "{name}: {faults}"
        );
    }
    Ok(())
}

fn pipelined_large_and_aborted_requests_count_once(desk: &Desk) -> Result<()> {
    desk.write("body", vec![b'x'; 2 << 20])?;
    for kind in [Kind::Fl1, Kind::Fl2] {
        let (server, mut answered) = (secure(kind).start()?, 0);
        let request =
            |path: &str, more: &str| format!("GET {path} HTTP/1.1\r\nHost: zone1.example\r\n{more}\r\n");
        let report = desk.watch(&server.pid(), "", || {
            for protocol in ["--h1", "-m 2"] {
                h2load(
                    server.secure.context("no TLS")?,
                    &format!("{protocol} -d {}", desk.path("body").display()),
                    &["/large"],
                    3,
                )?;
            }
            // Pingora answers only the first of a pipeline, unless it is told otherwise.
            answered = lab::exchange(
                server.address,
                &(request("/ping", "").repeat(9) + &request("/ping", "Connection: close\r\n")),
            )?
            .matches("pong")
            .count();
            for _ in 0..5 {
                let mut stream = std::net::TcpStream::connect(server.address)?;
                stream.write_all(request("/stuck", "").as_bytes())?;
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            Ok(())
        })?;
        assert_eq!(
            counts(&report),
            [("/large", 6), ("/ping", answered as u64), ("/stuck", 5)],
            "{kind:?} {} {}",
            report["losses"],
            server.log()
        );
        assert!(kind == Kind::Fl2 || answered == 10);
        assert!(
            number(&route(&report, "/large")?["cpu_ns"]["p50"])
                > 5.0 * number(&route(&report, "/ping")?["cpu_ns"]["p50"])
        );
    }
    Ok(())
}

fn unwinding_through_the_probes_harms_no_worker(desk: &Desk) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 2, Cpus::Any)?;
        let before = server.process.family();
        let report = desk.watch(&server.pid(), "", || {
            // A panic closes the connection with no response.
            (0..20).for_each(|_| drop(lab::get(server.address, "zone1.example", "/throws")));
            lab::get(server.address, "zone1.example", "/ping").map(drop)
        })?;
        assert_eq!(
            (counts(&report), server.process.family()),
            (vec![("/ping", 1), ("/throws", 20)], before),
            "{kind:?}"
        );
        assert_eq!(route(&report, "/throws")?["unanswered"], if kind == Kind::Fl2 { 1.0 } else { 0.0 });
    }
    Ok(())
}
