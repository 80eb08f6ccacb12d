//! The eviction experiment runs and gives a whole answer. `cargo xtask validate` checks its accuracy.

use crate::support::{Desk, find, number};
use anyhow::Result;
use lab::Workload;

crate::scenarios! {
    a_chase_gives_a_curve_that_falls_with_cache: [Root, Realtime],
    too_short_a_run_is_inconclusive: [Root, Realtime],
}

fn experiment(desk: &Desk, duration: &str) -> Result<serde_json::Value> {
    let workload = Workload::build("requests")?;
    let target = workload.start(&["chase", "262144", "2000"])?;
    let line = format!("sensitivity --method evict --yes -d {duration} -p {} -o a.clens", target.pid());
    let said = lab::Recorder::start(
        desk.command(&line).args(Workload::MARKERS).stdout(std::process::Stdio::null()),
    )?
    .finish()?;
    assert!(said.contains("pauses the target"), "{said}");
    Ok(desk.report("a.clens")?["sensitivity"].take())
}

fn a_chase_gives_a_curve_that_falls_with_cache(desk: &Desk) -> Result<()> {
    let found = experiment(desk, "6s")?;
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
    Ok(())
}

fn too_short_a_run_is_inconclusive(desk: &Desk) -> Result<()> {
    let found = experiment(desk, "200ms")?;
    assert!(
        found["status"] == "inconclusive" && found["cold_ratio"].is_null() && found["reason"].is_string(),
        "{found}"
    );
    Ok(())
}
