//! The projected cost, against real contention and against what two generations' caches must do.

use super::{AUTO, MIB, PROXIES, Planted, Run};
use crate::checks::Bench;
use crate::validate::RUNS;
use crate::verdicts::number;
use anyhow::Result;
use lab::{Hot, Kind, Shape, Turns};
use serde_json::Value;
use std::time::Duration;

/// There are as many tenants as a page has cache lines.
const TENANTS: f64 = 64.0;
/// One tenant's data must fit in a shared host's cache, or more tenants would add no misses.
const TENANT_MIB: f64 = 0.5;

/// The CPU time of a request with every tenant served in turn, over that with one.
fn measured_ratio(planted: &Planted) -> Result<f64> {
    const ONE_AND_ALL: [&[(&str, u32)]; 2] = [Hot::ROUTE, &[("/tenants", 8)]];
    let [one, all] = ONE_AND_ALL.map(|routes| Turns::new(&planted.server, routes));
    let mut turns = [one?, all?];
    for _ in 0..10 {
        turns.iter_mut().for_each(|side| side.take(Duration::from_millis(300)));
    }
    let each_ns = |side: Turns| side.finish().map(|(ns, totals)| ns / totals.values().sum::<u64>() as f64);
    let [one, all] = turns.map(each_ns);
    Ok(all? / one?)
}

/// Each tenant gets an equal part of the cache that this host really gives, beside what the proxy itself
/// needs.
///
/// The look-ups' tenants are interleaved line by line, so one tenant touches as many pages as all do, and the
/// TLB costs both sides the same. A scan takes one TLB miss for 64 lines, which is left in the measured side.
pub fn contention(bench: &mut Bench) -> Result<()> {
    let host_bytes = number(&bench.product.measure_host()?, "/memory/cache_bytes/value")?;
    let mut ratios = Vec::new();
    for shape in [Shape::Scattered, Shape::Scan] {
        for turn in 0..RUNS {
            let hot = Hot { shape, mib: TENANT_MIB, cold_mib: (TENANTS - 1.0) * TENANT_MIB };
            let planted = Planted::start(Kind::Fl2, hot)?;
            let run = planted.run_saturated(bench, &turn.to_string(), AUTO)?;
            let cache_bytes = host_bytes / TENANTS + run.size("value") - planted.bytes;
            let [predicted, low, high] =
                ["value", "low", "high"].map(|end| run.curve_at(cache_bytes, "cost_ratio", end));
            let measured = measured_ratio(&planted)?;
            println!(
                "     {shape:?} in {:.2} MiB: predicted {predicted:.2} ({low:.2} to {high:.2}) at {:.1} ns a miss, measured {measured:.2}",
                cache_bytes / MIB,
                run.number("/miss_penalty_ns"),
            );
            ratios.push(Some(predicted / measured));
        }
    }
    bench.verdicts.nine_in_ten("predicted cost of many tenants over measured", ratios, 0.8..=1.2);
    Ok(())
}

/// The value, and the two ends of its interval.
fn gen13_over_gen12(run: &Run) -> [f64; 3] {
    let is_it = |row: &&Value| row["name"] == "gen13" && row["sharing"] == "private";
    let row = run.found()["generations"].as_array().into_iter().flatten().find(is_it).unwrap_or(&Value::Null);
    ["value", "low", "high"]
        .map(|end| row["over_predecessor"]["cost_ratio"][end].as_f64().unwrap_or(f64::NAN))
}

/// Gen 13 is clearly dearer when the whole interval of the cost ratio is above this, and clearly not when it
/// is below.
const DEARER: f64 = 1.1;

pub fn generations(bench: &mut Bench) -> Result<()> {
    let (mut dearer, mut no_dearer, mut paused) = (Vec::new(), Vec::new(), Vec::new());
    for (kind, mib) in PROXIES.into_iter().flat_map(|kind| [(kind, 6.0), (kind, 0.5)]) {
        for turn in 0..RUNS {
            let planted = Planted::start(kind, Hot::new(Shape::Chase, mib))?;
            let run = planted.run_saturated(bench, &format!("auto {turn}"), AUTO)?;
            let [ratio, low, high] = gen13_over_gen12(&run);
            println!("     {}: {ratio:.2} ({low:.2} to {high:.2}), in {:.0} s", planted.name, run.seconds());
            if mib > 1.0 {
                dearer.push(low > DEARER)
            } else {
                no_dearer.push(high < DEARER)
            }
            paused.push(Some(100.0 * run.number("/rounds/paused_ns") / 1e9 / run.seconds()));
        }
    }
    bench.verdicts.mostly("6 MiB is clearly dearer on Gen 13 than on Gen 12", dearer);
    bench.verdicts.mostly("0.5 MiB is clearly not", no_dearer);
    bench.verdicts.nine_in_ten("per cent of the run that `auto` paused", paused, 0.0..=1.0);
    Ok(())
}
