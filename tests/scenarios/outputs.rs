//! What the reports say, and that stored recordings still open.

use crate::support::{Desk, find, fixture, number, route};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server};

crate::scenarios! {
    a_version_1_recording_opens_whole: [],
    a_watch_that_missed_a_large_set_is_inconclusive: [],
    a_vague_size_does_not_make_a_generation_safe: [],
    a_stored_watch_of_nginx_gives_its_planted_size: [],
    without_a_pmu_misses_are_unavailable_everywhere: [Root, Nginx, NoPmu],
    text_from_a_target_stays_text: [Root, Nginx],
}

fn a_version_1_recording_opens_whole(desk: &Desk) -> Result<()> {
    let file = fixture("v1-nginx.clens");
    let report = desk.report(&file)?;
    assert!(report["damage"].is_null());
    assert_eq!(route(&report, "/api")?["requests"], 7940);
    assert_eq!(find(&report["events"], "name", "cpu-clock")?["samples"], 124);
    assert!(desk.folded(&file)?.weight("ngx_http_") > 0.0);

    // These are the figures that the release which recorded it gave.
    let found = &report["sensitivity"];
    let size = ["low", "value", "high"].map(|end| number(&found["working_set_bytes"][end]).round());
    assert_eq!(found["status"], "measured");
    assert_eq!(size, [37_142.0, 183_378.0, 361_553.0]);
    assert!(
        (number(&found["cold_ratio"]["value"]) - 2.027_66).abs() < 1e-5 && found["finding"] == "sensitive"
    );
    assert!(
        found["watch"].is_null()
            && desk.run(&format!("report --full {file}"))?.contains("may be far too small")
    );
    Ok(())
}

/// NGINX has 6 MiB of Lua tables and 0.1 MiB of its own, of which the host kept under a third in cache.
fn a_stored_watch_of_nginx_gives_its_planted_size(desk: &Desk) -> Result<()> {
    let found = desk.report(&fixture("v1-watch.clens"))?["sensitivity"].take();
    let [low, high] = ["low", "high"].map(|end| number(&found["working_set_bytes"][end]) / 1_048_576.0);
    assert!((low..high).contains(&6.1) && high < 2.0 * low, "{found}");
    assert!(number(&found["host_cache_bytes"]["value"]) < 2.0 * 1_048_576.0, "{found}");
    let over = &find(&found["generations"], "name", "gen13")?["over_predecessor"];
    assert!(over["name"] == "gen12" && number(&over["cost_ratio"]["low"]) > 1.1, "{over}");
    assert_eq!(found["functions"][0]["name"], "chase (hot.lua:28)");
    Ok(())
}

/// Pingora reads 12 MiB that is spread through 60. The watch saw 148 touches, nearly all of the proxy's own
/// 0.3 MiB.
fn a_watch_that_missed_a_large_set_is_inconclusive(desk: &Desk) -> Result<()> {
    let found = desk.report(&fixture("v1-watch-sparse.clens"))?["sensitivity"].take();
    assert!(
        found["status"] == "inconclusive" && found["reason"].to_string().contains("anything from"),
        "{found}"
    );
    assert_eq!(found["generations"].as_array().map(Vec::len), Some(0));
    Ok(())
}

/// Pingora makes dependent look-ups in 6 MiB, which better runs put at about twice the cost on Gen 13 that it
/// has on Gen 12. Here a stray touch in its cold heap made the size read 98 MiB, which both generations would
/// miss alike.
fn a_vague_size_does_not_make_a_generation_safe(desk: &Desk) -> Result<()> {
    let file = fixture("v1-watch-vague.clens");
    let report = desk.report(&file)?;
    let ratio =
        &find(&report["sensitivity"]["generations"], "name", "gen13")?["over_predecessor"]["cost_ratio"];
    assert!(number(&ratio["high"]) > 1.8, "{ratio}");
    assert!(desk.run(&format!("report --full {file}"))?.contains("projected to cost from 1.00× to"));
    Ok(())
}

fn without_a_pmu_misses_are_unavailable_everywhere(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2)], 120)?;
    let said = desk
        .start(&format!("record -d 1s -e l3-misses --count l3-misses -p {} -o a.clens", server.pid()))?
        .finish()?;
    desk.run("report a.clens --html a.html")?;
    for text in [said, desk.run("report a.clens")?, desk.run("report --full a.clens")?, desk.read("a.html")?]
    {
        let lines = text.lines().filter(|line| line.contains("this host has no hardware PMU"));
        assert!(lines.clone().any(|line| line.contains("l3-misses")), "{text}");
        assert!(lines.count() == 1 || text.starts_with("<!DOCTYPE"), "{text}");
    }
    desk.fails("flamegraph a.clens -e l3-misses -o a.svg", 2, &["unavailable", "no hardware PMU"])?;
    assert_eq!(
        find(&desk.json("doctor --json")?["checks"], "name", "l3-misses (counted)")?["status"],
        "unavailable"
    );

    let report = desk.report("a.clens")?;
    let (event, api) = (find(&report["events"], "name", "l3-misses")?, route(&report, "/api")?);
    assert!(event["status"] == "unavailable" && event["reason"].is_string(), "{event}");
    assert_eq!(api["counters"].get("l3-misses"), Some(&serde_json::Value::Null));
    assert!(number(&api["cpu_ns"]["mean"]) > number(&api["probe_ns"]) && api["cycles"]["source"] != "pmu");
    Ok(())
}

fn text_from_a_target_stays_text(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let mut record = desk.command(&format!("record --budget off -p {} -o a.clens --label", server.pid()));
    let recorder = lab::Recorder::start(record.arg("note=<img src=x>\x1b[2J"))?;
    for _ in 0..3 {
        lab::get(server.address, "zone1.example", "/%3Cblink%3E%0a%ff%1b%5b2J")?;
    }
    recorder.stop()?;
    desk.run("report a.clens --html a.html")?;
    let (text, page) = (desk.run("report a.clens")?, desk.read("a.html")?);
    assert!(text.contains("<blink>") && !text.contains('\x1b'), "{text}");
    assert!(page.contains("&lt;blink&gt;") && !page.contains("<blink") && !page.contains("<img"));
    Ok(())
}
