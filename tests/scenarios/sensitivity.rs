//! The eviction experiment runs and gives a whole answer. `cargo xtask validate` checks its accuracy.

use crate::support::{Desk, find, fixture, number};
use anyhow::Result;
use lab::{Cpus, DebugRegisters, Running, Workload};

crate::scenarios! {
    a_chase_gives_a_curve_that_falls_with_cache: [Alone, Root, Realtime, Watchpoints, Caches],
    too_short_a_run_or_too_weak_an_evictor_is_inconclusive: [Alone, Root, Realtime],
    passing_the_latency_limit_stops_the_experiment: [Alone, Root, Realtime],
    a_target_that_is_not_pinned_is_followed: [Alone, Root, Realtime, Caches],
    a_fill_counter_reaches_the_sizes_where_no_register_is_free: [Alone, Root, Realtime, Caches],
    auto_times_a_miss_with_few_pauses: [Alone, Root, Realtime, Watchpoints, Caches],
    a_recording_from_another_generation_is_shown_beside_the_projection: [Alone, Root, Realtime, Caches],
}

fn chase() -> Result<Running> {
    Workload::build("requests")?.start(&["chase", "262144", "2000"])
}

fn experiment(desk: &Desk, target: &Running, flags: &str) -> Result<serde_json::Value> {
    // An emulated guest's pauses are long.
    let limit = if flags.contains("--max-latency") { "" } else { "--max-latency 1m" };
    let line = format!(
        "sensitivity --method evict --yes --max-overhead off {flags} {limit} -p {} --force -o a.clens",
        target.pid()
    );
    let said = lab::Recorder::start(
        desk.command(&line).args(Workload::MARKERS).stdout(std::process::Stdio::null()),
    )?
    .finish()?;
    assert!(said.contains("pauses the target"), "{said}");
    Ok(desk.report("a.clens")?["sensitivity"].take())
}

fn a_chase_gives_a_curve_that_falls_with_cache(desk: &Desk) -> Result<()> {
    let found = experiment(desk, &chase()?, "-d 12s")?;
    assert!(found["status"] == "measured" && found["finding"] == "sensitive", "{found}");
    for estimate in [&found["cold_ratio"], &found["working_set_bytes"]] {
        assert!(["low", "value", "high"].map(|key| number(&estimate[key])).is_sorted(), "{estimate}");
    }
    let curve: Vec<_> = found["curve"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|at| number(&at["cost_ratio"]["value"]))
        .collect();
    assert!(
        curve.len() > 2 && curve.is_sorted_by(|a, b| a >= b) && curve[0] > curve[curve.len() - 1],
        "{curve:?}"
    );
    assert_eq!(find(&found["generations"], "name", "gen13")?["cache_bytes"], 1_572_864);
    assert!(
        found["watch"]["miss_cost_source"] == "evictions" && found["sizes"]["by_survey"].is_null(),
        "{found}"
    );
    assert_eq!(found["functions"][0]["name"], "chase");
    assert!(desk.folded("a.clens -e cache-sensitivity")?.share_under(&["main", "chase"]) > 0.5);

    let report = desk.json("report a.clens --json --what-if name=tiny,cores=8,l2=128KiB,l3=1MiB")?;
    let tiny = find(&report["groups"][0]["sensitivity"]["generations"], "name", "tiny")?;
    assert!(tiny["cache_bytes"] == 128 << 10 && tiny["threads"] == 16, "{tiny}");
    desk.fails("report a.clens --what-if name=gen13,cores=8,l2=1MB,l3=1MB", 2, &["already", "name="])
}

fn auto_times_a_miss_with_few_pauses(desk: &Desk) -> Result<()> {
    let (target, markers) = (chase()?, Workload::MARKERS.join(" "));
    desk.run(&format!("sensitivity --yes -d 15s --max-latency 1m -p {} -o a.clens {markers}", target.pid()))?;
    let report = desk.report("a.clens")?;
    let (found, rounds) = (&report["sensitivity"], &report["sensitivity"]["rounds"]);
    assert!(
        found["method"] == "watch" && found["status"] == "measured" && number(&rounds["paused_ns"]) > 0.0
    );
    // A round starts only while the pauses so far are within the limit.
    let paused_before_the_last_ns = number(&rounds["paused_ns"]) - number(&rounds["longest_pause_ns"]);
    assert!(paused_before_the_last_ns <= 0.01 * number(&report["duration_ns"]), "{rounds}");
    Ok(())
}

fn too_short_a_run_or_too_weak_an_evictor_is_inconclusive(desk: &Desk) -> Result<()> {
    for (flags, why) in [("-d 200ms", "longer"), ("-d 3s --sweep 4KiB", "canary")] {
        let found = experiment(desk, &chase()?, flags)?;
        assert!(
            found["status"] == "inconclusive" && found["cold_ratio"].is_null() && found["finding"].is_null(),
            "{found}"
        );
        assert!(found["reason"].to_string().contains(why), "{found}");
    }
    Ok(())
}

fn passing_the_latency_limit_stops_the_experiment(desk: &Desk) -> Result<()> {
    let target = chase()?;
    // No sweep of this size is as quick as the limit.
    let found = experiment(desk, &target, "-d 60s --sweep 1GiB --max-latency 10ms")?;
    assert!(found["reason"].to_string().contains("--max-latency"), "{found}");
    let rounds = &found["rounds"];
    assert!(found["latency"]["pause_was_cut"] == true && rounds["cut_short"] == 1, "{found}");
    assert_eq!(number(&rounds["paused_ns"]), number(&rounds["longest_pause_ns"]));
    let line = format!(
        "sensitivity --method evict -y --max-latency 1ns -p {} -o b.clens {}",
        target.pid(),
        Workload::MARKERS.join(" ")
    );
    desk.fails(&line, 2, &["nothing was disturbed", "raise --max-latency"])
}

fn a_target_that_is_not_pinned_is_followed(desk: &Desk) -> Result<()> {
    let workload = Workload::build("requests")?;
    let mut command = std::process::Command::new(&workload.path);
    command.args(["chase", "262144", "2000"]).stdout(std::process::Stdio::null());
    let found =
        experiment(desk, &Running::start(&mut command, Cpus::Any, libc::SIGKILL)?, "-d 12s --all-domains")?;
    assert!(found["finding"] == "sensitive" && found["rounds"]["moved"] == 0, "{found}");
    Ok(())
}

/// The stand-in PMU counts page faults as misses, and each request takes 37.
fn a_fill_counter_reaches_the_sizes_where_no_register_is_free(desk: &Desk) -> Result<()> {
    let target = Workload::build("requests")?.start(&["faults", "37"])?;
    let _debugger = DebugRegisters::take(target.pid());
    let found =
        experiment(desk, &target, &format!("-d 12s -e cpu-clock --profiles {}", fixture("profiles")))?;
    let requests = number(&found["sizes"]["by_fills"]) / 64.0 / 37.0;
    assert!(requests >= 1.0 && (2.0 * requests).fract() == 0.0, "{found}");
    Ok(())
}

fn a_recording_from_another_generation_is_shown_beside_the_projection(desk: &Desk) -> Result<()> {
    let workload = Workload::build("requests")?;
    experiment(desk, &workload.start(&["chase", "262144", "2000"])?, "-d 12s --generation gen12")?;
    let slower = workload.start(&["chase", "262144", "20000"])?;
    desk.run(&format!(
        "record --budget off -d 1s --generation gen13 -p {} -o b.clens {}",
        slower.pid(),
        Workload::MARKERS.join(" ")
    ))?;
    let report = desk.json("report --json a.clens b.clens")?;
    let (here, there) =
        (find(&report["groups"], "generation", "gen12")?, find(&report["groups"], "generation", "gen13")?);
    let there_ns = number(&there["routes"][0]["cpu_ns"]["mean"]) - number(&there["routes"][0]["probe_ns"]);
    let expected = there_ns / number(&here["sensitivity"]["routes"][0]["warm_cpu_ns"]);
    let measured = |name| {
        Ok::<_, anyhow::Error>(number(
            &find(&here["sensitivity"]["generations"], "name", name)?["measured_ratio"],
        ))
    };
    assert!((measured("gen13")? / expected - 1.0).abs() < 1e-9 && measured("gen11")?.is_nan(), "{here}");
    let text = desk.run("report --full a.clens b.clens")?;
    assert!(text.contains("A measured cost includes") && text.contains("+62%"), "{text}");
    Ok(())
}
