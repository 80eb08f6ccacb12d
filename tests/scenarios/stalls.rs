//! Planted stalls, which must all be listed although few requests are probed.

use crate::support::{Desk, number};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server};
use serde_json::Value;
use std::time::Duration;

crate::scenarios! {
    every_stall_of_nginx_is_listed: [Alone, Root, Nginx, X86],
    every_stall_of_pingora_is_listed: [Alone, Root, Pingora, X86],
    a_timers_stall_has_a_stack_and_no_route: [Alone, Root, Nginx, X86],
    idle_threads_have_no_stalls: [Alone, Root, Pingora, X86, Speed],
    a_crowd_of_quick_requests_is_no_stall: [Alone, Root, Pingora, X86, Speed],
}

fn stalls_in<'r>(report: &'r Value, function: &str) -> Vec<&'r Value> {
    let all = report["stalls"].as_array().into_iter().flatten();
    all.filter(|stall| stall["stack"].to_string().contains(function)).collect()
}

/// Plants ten stalls that run and ten that block, amid other traffic.
fn twenty_stalls(desk: &Desk, kind: Kind) -> Result<()> {
    let server = Server::start(kind, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/api", 4)], 600)?;
    // What the watch costs depends on the machine, and a budget of 1% gives it up where it is dear.
    let recorder = desk.start(&format!("record --budget 10% -d 10m -p {} -o a.clens", server.pid()))?;
    for path in ["/stall", "/block"].repeat(10) {
        std::thread::sleep(Duration::from_millis(70));
        lab::get(server.address, "zone1.example", path)?;
    }
    std::thread::sleep(Duration::from_millis(100));
    recorder.stop()?;
    let report = desk.report("a.clens")?;
    for (function, route, part) in
        [("rebuild_index", "/stall", "running_ns"), ("look_up_slowly", "/block", "blocked_ns")]
    {
        let stalls = stalls_in(&report, function);
        assert_eq!(stalls.len(), 10, "{function}: {}", report["stalls"]);
        for stall in stalls {
            assert!(number(&stall[part]) > 0.8 * number(&stall["held_ns"]), "{stall}");
            assert!(number(&stall["requests_delayed"]) > 0.0 && stall["route"] == route, "{stall}");
        }
    }
    assert!(desk.run("report --full a.clens")?.contains("Longest stalls"));
    assert!(number(&report["stall_count"]) >= 20.0, "{}", report["notes"]);
    Ok(())
}

fn every_stall_of_nginx_is_listed(desk: &Desk) -> Result<()> {
    twenty_stalls(desk, Kind::Fl1)
}

fn every_stall_of_pingora_is_listed(desk: &Desk) -> Result<()> {
    twenty_stalls(desk, Kind::Fl2)
}

fn a_timers_stall_has_a_stack_and_no_route(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    lab::get(server.address, "zone1.example", "/start-timer")?;
    let _load = Load::start(&server, &[("/api", 4)], 120)?;
    let said = desk.run(&format!("record -d 2500ms -p {} -o a.clens", server.pid()))?;
    let report = desk.report("a.clens")?;
    let stalls = stalls_in(&report, "rebuild_index");
    assert!(stalls.len() >= 3 && stalls.iter().all(|stall| stall["route"].is_null()), "{}", report["stalls"]);
    assert!(lab::is_emulated() || said.starts_with("Work with no known route holds workers"), "{said}");
    let top = desk.run(&format!("top -d 2500ms -p {}", server.pid()))?;
    assert!(top.contains("in rebuild_index"), "{top}");
    Ok(())
}

/// All but one of a runtime's idle threads sleep on a lock, as a blocked request might.
fn idle_threads_have_no_stalls(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl2, 8, Cpus::Any)?;
    let _load = Load::with_pause(&server, &[("/api", 16)], 120, Some(50))?;
    desk.run(&format!("record --budget 20% -d 2s -p {} -o a.clens", server.pid()))?;
    let report = desk.report("a.clens")?;
    assert!(number(&report["stall_count"]) <= 2.0, "{}", report["stalls"]);
    Ok(())
}

/// With this many connections, one round of the event loop takes far longer than a stall.
fn a_crowd_of_quick_requests_is_no_stall(desk: &Desk) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        Load::run(&server, &[("/api", 200)], 1)?;
        let _load = Load::start(&server, &[("/api", 200)], 120)?;
        desk.run(&format!("record -d 2s -p {} --force -o a.clens", server.pid()))?;
        let report = desk.report("a.clens")?;
        // A shared machine may really hold a worker once or twice, where mistaking the rounds would give dozens.
        assert!(number(&report["stall_count"]) <= 2.0, "{kind:?}: {}", report["stalls"]);
    }
    Ok(())
}
