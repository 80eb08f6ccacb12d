//! Sharing, the names of data, contention and load, on planted data in both proxies. `cargo xtask validate` checks
//! their accuracy.

use crate::support::{Desk, find, fixture, number};
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Data, Kind, Load, Part, Setup};
use serde_json::Value;

crate::scenarios! {
    nginx_workers_share_their_zone_and_not_their_tables: [Alone, Root, Watchpoints, Nginx, Caches],
    pingora_threads_share_their_blocks: [Alone, Root, Watchpoints, Pingora, Caches],
    a_counter_that_workers_contend_for_is_named: [Alone, Root, Watchpoints, X86, Nginx, Pingora],
    ordinary_recordings_take_the_curve_and_merge_it: [Alone, Root, Watchpoints, Nginx, Caches],
    what_ifs_change_what_a_generation_serves: [],
    a_policy_gates_on_the_projected_cost: [],
}

const MIB: f64 = 1_048_576.0;
/// Two NGINX workers, each with 2 MiB of Lua tables, that read 2 MiB of a shared zone.
const TWO_WORKERS: &str = "v1-sharing.clens";

/// Watches for some seconds and checks what was found. A short watch sees few touches, and one in a cold stratum can
/// stand for megabytes. So a failed check is made again with a further recording pooled in, which cures only noise.
fn watch(
    desk: &Desk,
    (kind, parts): (Kind, &[Part]),
    seconds: u32,
    check: impl Fn(&Value) -> Result<()>,
) -> Result<()> {
    const MOST_RECORDINGS: u32 = 3;
    let server = Setup::with_mix(kind, 2, Cpus::Last, parts).start()?;
    let _load = Load::start(&server, Part::ROUTE, 240)?;
    let (folder, pid) = (kind.name(), server.pid());
    std::fs::create_dir(desk.path(folder))?;
    let pool_another = |run: u32| {
        let flags = format!("--method watch --max-overhead off -d {seconds}s -p {pid}");
        desk.run(&format!("sensitivity {flags} -o {folder}/{run}.clens"))?;
        anyhow::Ok(desk.json(&format!("report --json {folder}"))?["groups"][0]["sensitivity"].take())
    };
    for run in 1..MOST_RECORDINGS {
        if check(&pool_another(run)?).is_ok() {
            return Ok(());
        }
    }
    check(&pool_another(MOST_RECORDINGS)?)
}

/// The largest kind of data whose name has these words.
fn kind<'v>(found: &'v Value, words: &str) -> Result<&'v Value> {
    let named = found["data"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|kind| kind["name"].to_string().contains(words));
    named
        .max_by_key(|kind| number(&kind["bytes"]["value"]) as u64)
        .with_context(|| format!("no {words} in {}", found["data"]))
}

fn row<'v>(found: &'v Value, name: &str, sharing: &str) -> Result<&'v Value> {
    let mut rows = found["generations"].as_array().into_iter().flatten();
    rows.find(|row| row["name"] == name && row["sharing"] == sharing)
        .with_context(|| format!("no {sharing} row for {name}"))
}

fn assert_kind(kind: &Value, function: &str, is_shared: bool) -> Result<()> {
    let is_sized = (0.6..6.0).contains(&(number(&kind["bytes"]["value"]) / MIB));
    let has_sharing = (number(&kind["shared_share"]) - f64::from(is_shared)).abs() < 0.3;
    ensure!(is_sized && has_sharing && kind["functions"][0].to_string().contains(function), "{kind}");
    Ok(())
}

fn assert_contended(found: &Value, name: &str, function: &str, is_false_sharing: bool) -> Result<()> {
    let line = find(&found["contended_lines"], "name", name)?;
    ensure!(
        line["functions"].to_string().contains(function) && line["is_false_sharing"] == is_false_sharing,
        "{line}"
    );
    Ok(())
}

fn nginx_workers_share_their_zone_and_not_their_tables(desk: &Desk) -> Result<()> {
    let parts = [Data::Tables, Data::Shared, Data::Forked].map(|data| Part::new(data, 2.0, 400));
    watch(desk, (Kind::Fl1, &parts), 14, |found| {
        assert_kind(kind(found, "Lua tables")?, "read_tables", false)?;
        assert_kind(kind(found, "shared zone planted")?, "read_array", true)?;
        assert_kind(kind(found, "Lua cdata")?, "read_array", true)?;
        ensure!(found["data"][0]["name"] == "Lua tables", "{}", found["data"]);
        let [private, measured, shared] = ["private", "measured", "shared"]
            .map(|sharing| row(found, "gen13", sharing).map(|row| number(&row["cost_ratio"]["value"])));
        ensure!([shared?, measured?, private?].is_sorted(), "{}", found["generations"]);
        Ok(())
    })
}

fn pingora_threads_share_their_blocks(desk: &Desk) -> Result<()> {
    let parts = [Data::Private, Data::Blocks].map(|data| Part::new(data, 2.0, 800));
    watch(desk, (Kind::Fl2, &parts), 14, |found| {
        assert_kind(kind(found, "up to 2 MiB")?, "read_array", false)?;
        assert_kind(kind(found, "up to 4 KiB")?, "read_blocks", true)
    })
}

/// The workers share a CPU here, so a write is cheap. The requests do little else, so that the line takes many times
/// the least share of the CPU time that is reported.
fn a_counter_that_workers_contend_for_is_named(desk: &Desk) -> Result<()> {
    let [counter, neighbours] = [Data::Counter, Data::Neighbours].map(|data| Part::new(data, 0.0, 5000));
    watch(desk, (Kind::Fl1, &[counter]), 4, |found| {
        assert_contended(found, "shared zone planted", "count_in_zone", false)
    })?;
    watch(desk, (Kind::Fl2, &[counter, neighbours]), 4, |found| {
        assert_contended(found, "static fl2::mix::COUNTER", "count", false)?;
        assert_contended(found, "static fl2::mix::NEIGHBOURS", "count", true)
    })
}

fn ordinary_recordings_take_the_curve_and_merge_it(desk: &Desk) -> Result<()> {
    let server = Setup::with_mix(Kind::Fl1, 1, Cpus::Last, &[Part::new(Data::Tables, 2.0, 600)]).start()?;
    let _load = Load::start(&server, Part::ROUTE, 120)?;
    let flags = format!("--miss-curve --budget 40% -p {}", server.pid());
    desk.run(&format!("record {flags} -d 7s -o a.clens"))?;
    let agent = desk.start(&format!("agent {flags} --dir kept --listen 127.0.0.1:0"))?;
    std::thread::sleep(std::time::Duration::from_secs(7));
    agent.stop()?;

    let report = desk.json("report --json a.clens kept")?;
    let (group, parts) = (&report["groups"][0], report["recordings"].as_array().context("no recordings")?);
    let sum = |pointer| parts.iter().filter_map(|part| part.pointer(pointer)?.as_f64()).sum::<f64>();
    assert!(
        parts.len() == 2
            && parts.iter().all(|part| part["accounting"].is_string() && part["sensitivity"].is_object())
    );
    assert_eq!(number(&group["routes"][0]["requests"]), sum("/routes/0/requests"));
    assert!(
        number(&group["sensitivity"]["watch"]["lines"]) >= sum("/sensitivity/watch/lines"),
        "{}",
        group["sensitivity"]
    );
    assert_eq!(group["sensitivity"]["data"][0]["name"], "Lua tables");
    let weight = |files| desk.folded(files).map(|folded| folded.weight(""));
    assert_eq!(weight("a.clens kept")?, weight("a.clens")? + weight("kept")?);
    assert!(desk.folded("a.clens kept -e cache-sensitivity")?.share("read_tables") > 0.5);
    Ok(())
}

fn what_ifs_change_what_a_generation_serves(desk: &Desk) -> Result<()> {
    let changes = ["smt=off", "cache-lost=50%", "ipc=1.5", "bandwidth=20GB/s"];
    let what_ifs = changes.map(|change| format!("--what-if base=gen13,{change}")).join(" ");
    let found = desk.report(&format!("{} {what_ifs}", fixture(TWO_WORKERS)))?["sensitivity"].take();
    let cost = |name: &str| {
        let load = row(&found, name, "measured")?["load"].as_array().context("no load")?;
        anyhow::Ok(number(
            &load.iter().find(|point| point["utilisation"] == 0.85).context("no 85%")?["cost_ratio"]["value"],
        ))
    };
    let usual = cost("gen13")?;
    let [smt_off, cache_lost, faster, starved] = changes.map(|change| cost(&format!("Gen 13 {change}")));
    assert!(
        smt_off? < usual && cache_lost? > usual && faster? < usual && starved? > 1.5 * usual,
        "{}",
        found["generations"]
    );

    let within = |limit: &str| {
        let found = desk.report(&format!("{} --latency-limit {limit}", fixture(TWO_WORKERS)))?;
        anyhow::Ok(number(
            &row(&found["sensitivity"], "gen13", "measured")?["capacity"]["requests_per_second"]["value"],
        ))
    };
    assert!(within("1us")? == 0.0 && within("1s")? > 1e6);
    desk.fails(
        &format!("report {} --what-if base=gen13,domains=99", fixture(TWO_WORKERS)),
        2,
        &["over the 12"],
    )?;
    desk.fails(&format!("report {0} --memory {0}", fixture(TWO_WORKERS)), 2, &["--generation"])
}

fn a_policy_gates_on_the_projected_cost(desk: &Desk) -> Result<()> {
    let compare = format!(
        "compare --baseline {} --candidate {} --policy p.toml",
        fixture("v1-watch.clens"),
        fixture(TWO_WORKERS)
    );
    let rule = |metric: &str, generation: &str| {
        format!("[[rule]]\nmetric = '{metric}'\ngeneration = '{generation}'\nmax = '2x'\n")
    };
    desk.write("p.toml", rule("Projected CPU ns", "Gen12"))?;
    let judged: Value = serde_json::from_slice(&desk.command(&format!("{compare} --json")).output()?.stdout)?;
    let ruling = find(&judged["candidates"][0]["rules"], "name", "projected_cpu_ns")?;
    assert!(ruling["condition"] == "generation=gen12" && number(&ruling["ratio"]["value"]) > 0.0, "{ruling}");
    // One run a side is too few to pass.
    assert_eq!(judged["verdict"], "inconclusive");
    for (policy, why) in
        [(rule("projected_misses", "gen31"), "unknown generation"), (rule("cpu_ns", "gen13"), "only for")]
    {
        desk.write("p.toml", policy)?;
        desk.fails(&compare, 2, &[why])?;
    }
    Ok(())
}
