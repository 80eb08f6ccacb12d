//! `sensitivity --method watch` runs and gives a whole answer. `cargo xtask validate` checks its accuracy.

use crate::support::{Desk, find, number, until};
use anyhow::Result;
use lab::{Cpus, DebugRegisters, Hot, Kind, Load, Running, Server, Shape, Workload};
use serde_json::Value;

crate::scenarios! {
    it_needs_no_consent_and_gives_every_generation_a_figure: [Alone, Root, Watchpoints, Caches],
    each_route_gets_its_own_misses_in_both_proxies: [Alone, Root, Watchpoints, Pingora, Caches],
    every_busy_worker_lends_its_registers: [Alone, Root, Watchpoints, Nginx, Speed],
    kill_9_leaves_every_register_free: [Alone, Root, Watchpoints],
    with_the_registers_taken_it_says_so_and_falls_back: [Alone, Root, Watchpoints, Realtime],
    an_overhead_too_small_for_the_probes_is_refused: [],
}

const MIB: f64 = 1_048_576.0;

/// Starts a workload that reads one word of each line, which is the hardest kind of use for a watch to see.
fn scan() -> Result<Running> {
    Workload::build("requests")?.start(&["scan", "2097152"])
}

fn line_for(target: &Running, flags: &str) -> String {
    format!("sensitivity {flags} -p {} --force -o a.clens {}", target.pid(), Workload::MARKERS.join(" "))
}

fn watch(desk: &Desk, line: &str) -> Result<Value> {
    desk.run(&format!("{line} --method watch --max-overhead off"))?;
    Ok(desk.report("a.clens")?["sensitivity"].take())
}

fn it_needs_no_consent_and_gives_every_generation_a_figure(desk: &Desk) -> Result<()> {
    let target = scan()?;
    let found = watch(desk, &line_for(&target, "-d 15s"))?;
    assert!(found["method"] == "watch" && found["rounds"]["paused_ns"] == 0.0, "{found}");
    // The size is a count of lines, which no clock or neighbour can move this far.
    assert!((1.0..4.0).contains(&(number(&found["working_set_bytes"]["value"]) / MIB)), "{found}");
    assert!(found["cold_ratio"].is_null() && found["sizes"]["by_time"].is_null(), "{found}");
    assert!(found["watch"]["misses_are"] == "modelled" && found["watch"]["miss_cost_source"] == "latency");

    let curve = found["curve"].as_array().into_iter().flatten();
    let sizes: Vec<f64> = curve.map(|point| number(&point["cache_bytes"]) / MIB).collect();
    assert_eq!((sizes[0], sizes[sizes.len() - 1]), (0.25, 256.0));
    for generation in found["generations"].as_array().into_iter().flatten() {
        let has_figures =
            ["cost_ratio", "misses_per_request"].map(|key| number(&generation[key]["value"]) >= 0.0);
        assert!(generation["basis"] == "projected" && has_figures == [true; 2], "{generation}");
    }
    let over = &find(&found["generations"], "name", "gen13")?["over_predecessor"];
    assert!(over["name"] == "gen12" && number(&over["cost_ratio"]["high"]) > 1.0, "{over}");
    assert!(desk.folded("a.clens -e cache-sensitivity")?.share_under(&["main", "scan"]) > 0.5);
    assert!(desk.run("report --full a.clens")?.contains("modelled"));
    Ok(())
}

fn each_route_gets_its_own_misses_in_both_proxies(desk: &Desk) -> Result<()> {
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        Hot::new(Shape::Chase, 3.0).plant(&server)?;
        let _load = Load::start(&server, &[("/hot", 4), ("/ping", 4)], 120)?;
        let found = watch(desk, &format!("sensitivity -d 12s -p {} --force -o a.clens", server.pid()))?;
        let misses = |route| {
            let gen13 = find(&find(&found["routes"], "route", route)?["generations"], "name", "gen13")?;
            anyhow::Ok(number(&gen13["misses_per_request"]["value"]))
        };
        assert!(
            misses("/hot")? > 3.0 * misses("/ping")?,
            "{kind:?}: {} and {}",
            misses("/hot")?,
            misses("/ping")?
        );
    }
    Ok(())
}

fn every_busy_worker_lends_its_registers(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 3, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 48)], 120)?;
    let found = watch(desk, &format!("sensitivity -d 15s -p {} -o a.clens", server.pid()))?;
    assert_eq!(found["watch"]["threads"], 3, "{found}");
    Ok(())
}

fn kill_9_leaves_every_register_free(desk: &Desk) -> Result<()> {
    let target = scan()?;
    let free = || DebugRegisters::take(target.pid()).count();
    let before = free();
    let mut command = desk.command(&line_for(&target, "--method watch -d 100s"));
    let mut run = lab::Recorder::start(&mut command)?;
    run.freeze_when(|| free() < before)?;
    run.process.signal(libc::SIGKILL);
    until("the registers to be free", || free() == before)
}

fn with_the_registers_taken_it_says_so_and_falls_back(desk: &Desk) -> Result<()> {
    let target = scan()?;
    let _debugger = DebugRegisters::take(target.pid());
    desk.fails(&line_for(&target, "--method watch"), 4, &["debug registers", "debugger", "--yes"])?;

    let mut command = desk.command(&line_for(&target, "--method watch --yes -d 4s --max-latency 1m"));
    let said = lab::Recorder::start(&mut command)?.finish()?;
    assert!(said.contains("falls back") && said.contains("pauses the target"), "{said}");
    let found = desk.report("a.clens")?["sensitivity"].take();
    assert!(found["method"] == "evict" && found["watch"].is_null(), "{found}");
    assert!(
        found["status"] == "inconclusive" || found["caveats"].to_string().contains("far too small"),
        "{found}"
    );
    Ok(())
}

fn an_overhead_too_small_for_the_probes_is_refused(desk: &Desk) -> Result<()> {
    desk.fails("sensitivity --max-overhead 1% -o a.clens -- /bin/true", 2, &["--max-overhead", "at least 2%"])
}
