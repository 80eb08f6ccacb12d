//! `--route` rules, the flags that group requests, and the cap on routes.

use crate::support::{Desk, counts, find, number, route};
use crate::traffic::secure;
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Recorder, Server};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

crate::scenarios! {
    rules_match_by_prefix_pattern_host_and_method: [Root, Pingora, H2load],
    statuses_divide_a_route: [Root, Pingora],
    flags_group_by_host_method_depth_and_placeholder: [Root, Pingora],
    a_dear_tenant_among_a_thousand_is_the_first_row: [Alone, Root, Nginx, Speed],
    a_dear_route_takes_the_row_of_a_cheap_one: [Alone, Root, Nginx, Speed],
    a_million_distinct_paths_leave_room_for_a_busy_route: [Root, Compiler],
}

fn rules_match_by_prefix_pattern_host_and_method(desk: &Desk) -> Result<()> {
    let rules =
        ["writes=delete /api", "/api/*/items", "scripts=/static/*.js", "partner=*2.example", "/api/v2"];
    let requests = [
        ("DELETE", "zone1.example", "/api/v2", "writes"),
        ("GET", "zone1.example", "/api/v9/items/7?a=b", "/api/*/items"),
        ("GET", "zone1.example", "/api/v9/x/items", "/api"),
        ("GET", "zone1.example", "/api/v2?a=/items", "/api/v2"),
        ("GET", "zone1.example", "/api/v22", "/api"),
        ("GET", "zone1.example", "/static/a.min.js", "scripts"),
        ("GET", "zone1.example", "/static/a.json", "/static"),
        ("GET", "Zone12.Example:8080", "/api/v2", "partner"),
        ("GET", "zone2.example.org", "/ping", "/ping"),
    ];
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = secure(kind).start()?;
        let mut record = desk.command(&format!("record --budget off --force -o a.clens -p {}", server.pid()));
        let recorder = Recorder::start(record.args(rules.iter().flat_map(|rule| ["--route", rule])))?;
        let mut expected = std::collections::BTreeMap::from([("scripts", 3)]);
        for ((method, host, path, name), padding) in requests.into_iter().zip([0, 700, 95].repeat(3)) {
            lab::exchange(
                server.address,
                &format!(
                    "{method} {path} HTTP/1.1\r\nX-Host: {}\r\nhOST: {host}\r\nConnection: close\r\n\r\n",
                    "2".repeat(padding)
                ),
            )?;
            *expected.entry(name).or_default() += 1;
        }
        lab::h2load(server.secure.context("no TLS")?, "", &["/static/b.js"], 3)?;
        std::thread::sleep(Duration::from_millis(200));
        recorder.stop()?;
        assert_eq!(counts(&desk.report("a.clens")?), Vec::from_iter(expected), "{kind:?}");
    }
    Ok(())
}

fn flags_group_by_host_method_depth_and_placeholder(desk: &Desk) -> Result<()> {
    let requests = [
        "GET /api/users/7/posts?key=secret HTTP/1.1\r\nHost: Zone1.example:80\r\nCookie: secret\r\nConnection: close\r\n\r\n",
        "POST /api/users/8 HTTP/1.1\r\nHost: zone2.example\r\nContent-Length: 6\r\nConnection: close\r\n\r\nsecret",
        "POST /ping HTTP/1.0\r\nContent-Length: 14\r\n\r\n\nhost: secret\n",
    ];
    let groupings = [
        ("--depth 2", vec![("/api/users", 2), ("/ping", 1)]),
        ("--by-method", vec![("GET /api", 1), ("POST /api", 1), ("POST /ping", 1)]),
        ("--by-host", vec![("(unnamed)", 1), ("zone1.example", 1), ("zone2.example", 1)]),
        (
            "--by-host --by-method --depth 1 --route /api/users/:id/posts",
            vec![
                ("GET zone1.example/api/users/:id/posts", 1),
                ("POST /ping", 1),
                ("POST zone2.example/api", 1),
            ],
        ),
    ];
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 1, Cpus::Any)?;
        for (flags, expected) in &groupings {
            let send = || requests.iter().try_for_each(|text| lab::exchange(server.address, text).map(drop));
            let report = desk.watch(&server.pid(), flags, send)?;
            assert_eq!(&counts(&report), expected, "{kind:?}");
            let text = report.to_string();
            assert!(
                !text.contains("secret") && text.contains("zone2") == flags.contains("--by-host"),
                "{kind:?} {flags}"
            );
        }
    }
    Ok(())
}

/// Asks for each host's path in turn, on one connection.
fn ask_each(server: &Server, requests: impl Iterator<Item = (String, &'static str)>) -> Result<()> {
    let mut reader = BufReader::new(TcpStream::connect(server.address)?);
    for (host, path) in requests {
        reader.get_mut().write_all(format!("HEAD {path} HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())?;
        reader.by_ref().lines().map_while(Result::ok).find(String::is_empty).context("no answer")?;
    }
    Ok(())
}

/// Every tenant sends as many requests, and the dear one is the last to be seen.
fn a_dear_tenant_among_a_thousand_is_the_first_row(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let request =
        |tenant| (format!("tenant{tenant}.example"), if tenant == 999 { "/split" } else { "/ping" });
    let report = desk.watch(&server.pid(), "--by-host", || {
        ask_each(&server, (0..1000).cycle().take(30_000).map(request))
    })?;
    let text = desk.run("report a.clens")?;
    let first_row = text.lines().find(|line| line.starts_with("  ") && line.contains(".example"));
    assert!(first_row.is_some_and(|row| row.contains("tenant999.example")), "{text}");
    assert!(number(&route(&report, "tenant999.example")?["requests"]) >= 25.0, "{:?}", counts(&report));
    assert!(
        counts(&report).len() <= 65
            && counts(&report).iter().map(|(_, requests)| requests).sum::<u64>() == 30_000
    );
    Ok(())
}

fn a_dear_route_takes_the_row_of_a_cheap_one(desk: &Desk) -> Result<()> {
    let (server, mut sent) = (Server::start(Kind::Fl1, 1, Cpus::Any)?, 0);
    let report = desk.watch(&server.pid(), "--by-host --by-status --max-routes 8", || {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(4) {
            let late =
                (start.elapsed() > Duration::from_millis(300)).then(|| ("late.example".into(), "/split"));
            let round =
                Vec::from_iter((0..8).map(|tenant| (format!("early{tenant}.example"), "/ping")).chain(late));
            sent += round.len() as u64;
            ask_each(&server, round.into_iter())?;
        }
        Ok(())
    })?;
    let rows = counts(&report);
    assert!(rows.iter().any(|(name, _)| *name == "late.example 2xx") && rows.len() <= 5, "{rows:?}");
    assert_eq!(rows.iter().map(|(_, requests)| requests).sum::<u64>(), sent);
    Ok(())
}

fn statuses_divide_a_route(desk: &Desk) -> Result<()> {
    for (kind, proxy) in [(Kind::Fl1, "nginx"), (Kind::Fl2, "pingora"), (Kind::Fl2, "usdt")] {
        let server = Server::start(kind, 1, Cpus::Any)?;
        let hosts = ["zone1.example", "stranger.example", "zone2.example"];
        let report = desk.watch(&server.pid(), &format!("--by-status --proxy {proxy}"), || {
            hosts.iter().try_for_each(|host| lab::get(server.address, host, "/api/x").map(drop))
        })?;
        assert_eq!(counts(&report), [("/api 2xx", 2), ("/api 4xx", 1)], "{proxy}");
        assert_eq!(route(&report, "/api 4xx")?["errors_4xx"], 1.0, "{proxy}");
    }
    let target = lab::Workload::build("requests")?.start(&["arithmetic", "100"])?;
    let line =
        format!("record --by-status {} -p {} -o b.clens", lab::Workload::MARKERS.join(" "), target.pid());
    desk.fails(&line, 2, &["statuses", "--proxy usdt"])?;
    Ok(())
}

fn a_million_distinct_paths_leave_room_for_a_busy_route(desk: &Desk) -> Result<()> {
    let source = "#include <stdio.h>\n#include <sys/sdt.h>\nint main(void) { char path[16]; for (long i = 1; i <= 1000000; i++) {
        long length = sprintf(path, i > 999000 ? \"/busy\" : \"/%ld\", i);
        DTRACE_PROBE3(cachelens, begin, i, &path[0], length); DTRACE_PROBE2(cachelens, end, i, 200); } }";
    desk.write("paths.c", source)?;
    lab::output(Command::new("clang").current_dir(desk.path("")).args(["-O2", "paths.c", "-o", "paths"]))?;
    desk.run("record --budget off --max-routes 16 -o a.clens -- ./paths")?;
    let report = desk.report("a.clens")?;
    // The first 12 paths get a route each. The busy one gets its own from its eighth request.
    let (counts, others) = (counts(&report), 999_000 - 12 + 7);
    assert_eq!((counts.len(), counts[0], counts[13]), (14, ("(other)", others), ("/busy", 993)));
    assert_eq!(number(&find(&report["losses"], "name", "route-table-full")?["count"]), others as f64);
    assert!(desk.path("a.clens").metadata()?.len() < 1 << 20);
    Ok(())
}
