//! `--route` rules, `--by-status`, and the cap on routes.

use crate::support::{Desk, counts, find, number};
use crate::traffic::secure;
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Recorder, Server};
use std::process::Command;

crate::scenarios! {
    rules_match_by_prefix_pattern_host_and_method: [Root, Pingora, H2load],
    statuses_divide_a_route: [Root, Pingora],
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
        std::thread::sleep(std::time::Duration::from_millis(200));
        recorder.stop()?;
        assert_eq!(counts(&desk.report("a.clens")?), Vec::from_iter(expected), "{kind:?}");
    }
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
        assert_eq!(crate::support::route(&report, "/api 4xx")?["errors_4xx"], 1.0, "{proxy}");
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
