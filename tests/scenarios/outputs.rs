//! What the reports say, and that stored recordings still open.

use crate::support::{Desk, find, fixture, number, route};
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server};

crate::scenarios! {
    a_version_1_recording_opens_whole: [],
    without_a_pmu_misses_are_unavailable_everywhere: [Root, Nginx, NoPmu],
    text_from_a_target_stays_text: [Root, Nginx],
}

fn a_version_1_recording_opens_whole(desk: &Desk) -> Result<()> {
    let file = fixture("v1-nginx.clens");
    let report = desk.report(&file)?;
    assert!(report["damage"].is_null());
    assert_eq!(route(&report, "/api")?["requests"], 7940);
    assert_eq!(find(&report["events"], "name", "cpu-clock")?["samples"], 124);
    assert_eq!(report["sensitivity"]["status"], "measured");
    assert!(desk.folded(&file)?.weight("ngx_http_") > 0.0);
    Ok(())
}

fn without_a_pmu_misses_are_unavailable_everywhere(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2)], 120)?;
    let said = desk
        .start(&format!("record -d 1s -e l3-misses --count l3-misses -p {} -o a.clens", server.pid()))?
        .finish()?;
    desk.run("report a.clens --html a.html")?;
    for text in [said, desk.run("report a.clens")?, desk.read("a.html")?] {
        assert!(text.contains("l3-misses is unavailable: this host has no hardware PMU"), "{text}");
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
