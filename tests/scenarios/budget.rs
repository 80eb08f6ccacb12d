//! What the governor does. `cargo xtask bench` and `cargo xtask validate` check its cost and its accuracy.

use crate::support::{Desk, find, number, route};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server, Workload};

crate::scenarios! {
    bursts_measure_a_share_and_wait_for_slow_requests: [Alone, Root, Pingora, Speed],
    the_first_burst_waits_for_traffic: [Alone, Root, Nginx, Speed],
    the_first_burst_probes_few_of_many_workers: [Alone, Root, Nginx, Speed],
    requests_that_outlast_a_burst_are_counted: [Alone, Root, Nginx],
    too_small_a_budget_says_so: [Alone, Root, Nginx],
    slowed_samples_still_add_up_to_the_cpu_time: [Alone, Root],
    a_budget_is_a_percentage: [],
}

fn bursts_measure_a_share_and_wait_for_slow_requests(desk: &Desk) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 2, Cpus::Any)?;
        let load = Load::start(&server, &[("/api", 8), ("/faults", 2), ("/slow", 16)], 120)?;
        desk.run(&format!(
            "record --budget 4% --count page-faults -d 5s -p {} --force -o a.clens",
            server.pid()
        ))?;
        let (client, report) = (load.stop()?, desk.report("a.clens")?);
        let (api, slow) = (route(&report, "/api")?, route(&report, "/slow")?);
        assert!((0.0..0.9).contains(&number(&report["measured_share"])), "{}", report["measured_share"]);
        assert!(
            number(&api["requests"]) < client["/api"] as f64 && number(&slow["wall_ns"]["p50"]) > 19e6,
            "{slow}"
        );
        assert_eq!(route(&report, "/faults")?["counters"]["page-faults"]["p50"], 37.0);
        let per_second = number(&api["requests"]) * 1e9
            / number(&report["duration_ns"])
            / number(&report["measured_share"]);
        // Quick bursts count requests that they do not time, so the rate has no upper bound in the timed
        // ones.
        assert!(1.001 * number(&api["request_rate"]) >= per_second && per_second > 0.0, "{api}");
        assert!(
            report["cpu"]["budget"]["share"] == 0.04 && number(&report["cpu"]["overhead"]) > 0.0,
            "{}",
            report["cpu"]
        );
        assert!(desk.run("report --full a.clens")?.contains("against a budget of 4%"));
    }
    Ok(())
}

fn the_first_burst_waits_for_traffic(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let recorder = desk.start(&format!("record -p {} -o a.clens", server.pid()))?;
    std::thread::sleep(std::time::Duration::from_millis(2200));
    for _ in 0..3 {
        lab::get(server.address, "zone1.example", "/ping")?;
    }
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert!(recorder.stop()?.contains("budget: 1%"));
    let report = desk.report("a.clens")?;
    let ping = route(&report, "/ping")?;
    assert_eq!(ping["requests"], 3);
    // The one burst waited through the idle time, so that counts as measured.
    let measured_ns = number(&report["duration_ns"]) * number(&report["measured_share"]);
    assert!(measured_ns > 2.2e9, "{measured_ns}");
    assert!((0.999..1.1).contains(&(number(&ping["request_rate"]) * measured_ns / 3e9)), "{ping}");
    assert!(number(&report["cpu"]["attaching_ns"]) > 0.0, "{}", report["cpu"]);
    Ok(())
}

fn the_first_burst_probes_few_of_many_workers(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 24, Cpus::Last)?;
    let load = Load::start(&server, &[("/ping", 200)], 120)?;
    desk.run(&format!("record -d 100ms -p {} -o a.clens", server.pid()))?;
    let report = desk.report("a.clens")?;
    let probed = report["workers"].as_array().into_iter().flatten().filter(|worker| worker["requests"] != 0);
    assert!((1..12).contains(&probed.count()), "{}", report["workers"]);

    // With no traffic to go by, whichever worker gets the one request must be probed.
    drop(load);
    let recorder = desk.start(&format!("record -p {} --force -o a.clens", server.pid()))?;
    std::thread::sleep(std::time::Duration::from_millis(2500));
    lab::get(server.address, "zone1.example", "/ping")?;
    std::thread::sleep(std::time::Duration::from_millis(100));
    recorder.stop()?;
    assert_eq!(route(&desk.report("a.clens")?, "/ping")?["requests"], 1);
    Ok(())
}

fn requests_that_outlast_a_burst_are_counted(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let recorder = desk.start(&format!("record --budget 100% -d 3s -p {} -o a.clens", server.pid()))?;
    let _load = Load::start(&server, &[("/stuck", 5)], 120)?;
    recorder.finish()?;
    let report = desk.report("a.clens")?;
    assert_eq!(find(&report["outlasted"], "route", "/stuck")?["requests"], 5);
    assert!(desk.run("report --full a.clens")?.contains("5 requests for /stuck outlasted"));
    Ok(())
}

fn too_small_a_budget_says_so(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/ping", 4)], 120)?;
    let said =
        desk.start(&format!("record --budget 0.001% -d 4500ms -p {} -o a.clens", server.pid()))?.finish()?;
    for text in [said, desk.run("report a.clens")?] {
        assert!(
            text.contains("the budget is too small") && text.contains("raise it with --budget"),
            "{text}"
        );
    }
    Ok(())
}

fn slowed_samples_still_add_up_to_the_cpu_time(desk: &Desk) -> Result<()> {
    let target = Workload::build("requests")?.start(&["arithmetic", "100"])?;
    desk.run(&format!("record --budget 0.001% -d 4s -p {} -o a.clens", target.pid()))?;
    let (report, sampled_ns) = (desk.report("a.clens")?, desk.folded("a.clens")?.weight(""));
    // At the full rate there would be 396, and with the first period for all they would add up to a third.
    assert!(number(&report["events"][0]["samples"]) < 200.0, "{}", report["events"]);
    assert!(
        (0.7..1.3).contains(&(sampled_ns / number(&report["cpu"]["target_ns"]))),
        "{sampled_ns} {}",
        report["cpu"]
    );
    Ok(())
}

fn a_budget_is_a_percentage(desk: &Desk) -> Result<()> {
    desk.fails("record --budget 0.01 -o a.clens -- /bin/true", 2, &["like 1%"])
}
