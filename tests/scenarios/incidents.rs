//! Three planted incidents, which `top` and the report must each tell apart.

use crate::support::{Desk, find, number, route};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server, Workload};
use serde_json::Value;

crate::scenarios! {
    a_slow_origin_is_blocked: [Alone, Root, Pingora, TwoCpus],
    a_hog_on_the_workers_cpu_is_waiting_for_a_cpu: [Alone, Root, Pingora, TwoCpus],
    a_hot_lua_loop_is_computing_in_its_function: [Alone, Root, Nginx, TwoCpus],
}

/// What `top` last said of the slowest route, and the report, both in the default mode.
fn look(desk: &Desk, server: &Server) -> Result<(String, Value)> {
    let text = desk.run(&format!("top -d 3500ms -p {}", server.pid()))?;
    desk.run(&format!("record -d 3s -p {} --force -o a.clens", server.pid()))?;
    let diagnosis =
        text.lines().rfind(|line| line.contains(" takes ") || line.contains("outlasted")).unwrap_or(&text);
    Ok((diagnosis.trim().into(), desk.report("a.clens")?))
}

fn a_slow_origin_is_blocked(desk: &Desk) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let _load = Load::start(&server, &[("/api", 4), ("/slow", 32)], 120)?;
        let (said, _) = look(desk, &server)?;
        assert!(said.starts_with("/slow takes") && said.contains("blocked on the origin"), "{said}");
        assert_eq!(route(&desk.report("a.clens")?, "/slow")?["bottleneck"], "blocked");

        desk.run(&format!(
            "record --budget off --count page-faults -d 2500ms -p {} --force -o a.clens",
            server.pid()
        ))?;
        let report = desk.report("a.clens")?;
        let slow = find(&report["slowest"], "route", "/slow")?;
        let parts = ["running_ns", "waiting_ns", "blocked_ns"].map(|part| number(&slow["split"][part]));
        assert!(parts.iter().sum::<f64>() == number(&slow["wall_ns"]) && parts[2] > 10e6, "{slow}");
        assert!(slow["counters"]["page-faults"].is_u64(), "{slow}");
        assert_eq!(slow["status"].as_u64(), cfg!(target_arch = "x86_64").then_some(200));
        let (api, cells) =
            (route(&report, "/api")?, report["heatmap"]["requests"].as_array().into_iter().flatten());
        let all = number(&api["requests"]) + number(&route(&report, "/slow")?["requests"]);
        assert_eq!(cells.filter_map(Value::as_array).flatten().map(number).sum::<f64>(), all);
        assert!(
            api["wall_percentiles"]["p90"].is_number() && api["wall_percentiles"]["p99.99"].is_null(),
            "{api}"
        );
        assert!(desk.run("report --full a.clens")?.contains("Latency over time"));
    }
    Ok(())
}

fn a_hog_on_the_workers_cpu_is_waiting_for_a_cpu(desk: &Desk) -> Result<()> {
    let workload = Workload::build("requests")?;
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let _hog = workload.start(&["arithmetic", "1000"])?;
        let _load = Load::start(&server, &[("/api", 16)], 120)?;
        let (said, report) = look(desk, &server)?;
        assert!(said.starts_with("/api takes") && said.contains("waiting for a CPU"), "{said}");
        assert_eq!(route(&report, "/api")?["bottleneck"], "waiting-for-cpu", "{}", report["workers"]);
    }
    Ok(())
}

fn a_hot_lua_loop_is_computing_in_its_function(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/ping", 2), ("/loop", 2)], 120)?;
    let (said, report) = look(desk, &server)?;
    assert!(
        said.starts_with("/loop takes")
            && said.contains("computing")
            && said.contains("hot_loop (planted.lua"),
        "{said}"
    );
    let found = route(&report, "/loop")?;
    assert!(
        found["bottleneck"] == "computing" && found["functions"][0]["name"].to_string().contains("hot_loop"),
        "{found}"
    );
    Ok(())
}
