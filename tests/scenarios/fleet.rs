//! The fleet's commands against real ClickHouse servers, held to what the same files give.

use crate::support::{Desk, Folded, fails, find, fixture, number, until};
use anyhow::{Result, ensure};
use lab::{Cpus, Kind, Load, Recorder, Running, Server, Shard};
use serde_json::Value;
use std::process::{Command, Stdio};
use std::time::Duration;

crate::scenarios! {
    two_shards_give_the_reports_of_files: [Root, Nginx, Namespaces, ClickHouse],
    a_current_clickhouse_gives_them_too: [Root, Nginx, Namespaces, CurrentClickHouse],
    hundreds_of_recordings_from_one_host_still_give_an_interval: [Root, Nginx, ClickHouse],
    a_kill_in_mid_push_loses_nothing_and_repeats_nothing: [ClickHouse],
    the_spool_waits_for_the_server_and_old_days_expire: [ClickHouse],
    tls_and_credentials_work_and_are_never_shown: [ClickHouse],
    the_first_releases_tables_open_whole_for_a_read_only_user: [ClickHouse],
    a_report_on_13_000_groups_fits_in_a_query: [ClickHouse],
    replicas_with_no_zookeeper_get_a_warning: [ClickHouse],
}

const NASTY: &str = r#"it's "a\b\'); DROP TABLE x--"#;

pub fn init(desk: &Desk, shards: &[Shard], database: &str) -> Result<String> {
    let urls: String = shards.iter().map(|shard| format!(" --url {}", shard.url())).collect();
    desk.run(&format!(
        "fleet init --database {database}{urls}{}",
        if shards.len() > 1 { " --cluster lab" } else { "" }
    ))?;
    Ok(format!("--database {database} --url {}", shards[0].url()))
}

/// Asserts that two reports are equal, apart from rounding and from which recordings each lists.
fn assert_same(path: &str, files: &Value, fleet: &Value) {
    match (files, fleet) {
        (Value::Number(_), Value::Number(_)) => assert!(
            (number(files) - number(fleet)).abs() <= 1e-6 * number(files).abs(),
            "{path}: {files} and {fleet}"
        ),
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).enumerate().for_each(|(at, (a, b))| assert_same(&format!("{path}/{at}"), a, b))
        }
        (Value::Object(a), Value::Object(b)) if a.len() == b.len() => a
            .iter()
            .filter(|(key, _)| !key.ends_with("recordings"))
            .for_each(|(key, a)| assert_same(&format!("{path}/{key}"), a, &fleet[key])),
        _ => assert_eq!(files, fleet, "{path}"),
    }
}

pub fn assert_same_report(desk: &Desk, files: &str, server: &str, flags: &str) -> Result<Value> {
    let ours = desk.json(&format!("report --json {files} {flags}"))?;
    assert_same("", &ours, &desk.json(&format!("fleet report --json {server} {flags}"))?);
    Ok(ours)
}

/// Two builds on three hosts, an experiment, an ordinary recording with a miss curve, and an import.
pub fn record_a_fleet(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2), ("/faults", 1), ("/slow", 2)], 120)?;
    std::fs::create_dir(desk.path("files"))?;
    for run in 0..6 {
        let budget = if run == 5 { "20%" } else { "off" };
        let line = format!(
            "record --budget {budget} -F 499 -e page-faults --count page-faults -d 1100ms --generation gen12 -p {} -o files/{run}.clens",
            server.pid()
        );
        let mut record =
            desk.after("unshare -u", &format!("hostname host{}", run / 2), &format!("{line} \"$@\""));
        let recorder = Recorder::start(record.args([
            "sh",
            "--label",
            &format!("build={}", ["old", NASTY][run % 2]),
            "--route",
            &format!("{NASTY}=/slow"),
        ]))?;
        recorder.finish()?;
    }
    std::fs::copy(fixture("v1-nginx.clens"), desk.path("files/experiment.clens"))?;
    std::fs::copy(fixture("v1-curve.clens"), desk.path("files/curve.clens"))?;
    desk.write("stacks.folded", "app;main;it's\\ \"quoted\" 3\n")?;
    desk.run("import stacks.folded -o files/import.clens").map(drop)
}

fn gives_the_reports_of_files(desk: &Desk, server: &str) -> Result<()> {
    record_a_fleet(desk)?;
    for _ in 0..2 {
        desk.run(&format!("fleet push files {server}"))?;
    }
    let report = assert_same_report(desk, "files", server, "")?;
    assert!(report["groups"].as_array().is_some_and(|groups| groups.iter().any(|group| group["hosts"] == 3)));
    let by_build = assert_same_report(desk, "files", server, "--by build")?;
    assert!(
        by_build["groups"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|group| group["label"] == NASTY && group["routes"].to_string().contains("DROP"))
    );

    let (old, new) =
        ("files/0.clens files/2.clens files/4.clens", "files/1.clens files/3.clens files/5.clens");
    let chosen = format!("{server} --since 1h --where generation=gen12");
    let [files, fleet] = [format!("compare {old} {new}"), format!("fleet compare {chosen}")]
        .map(|line| desk.json(&format!("{line} --by build --against old --json")));
    let (files, fleet) = (files?, fleet?);
    assert_same("metrics", &files["metrics"], &fleet["metrics"]);
    assert_same("functions", &files["candidates"][0]["functions"], &fleet["candidates"][0]["functions"]);

    desk.run(&format!("flamegraph {new} --route /api -o files.folded"))?;
    lab::output(
        desk.command(&format!("fleet flamegraph {chosen} --route /api -o fleet.folded --where"))
            .arg(format!("build={NASTY}")),
    )?;
    assert_eq!(desk.read("files.folded")?, desk.read("fleet.folded")?);
    assert_eq!(desk.json(&format!("fleet outliers --json {chosen}"))?["fleets"][0]["hosts"], 3);
    desk.fails(&format!("fleet report {server} --until 2020-01-01"), 2, &["no recording matches"])
}

fn two_shards_give_the_reports_of_files(desk: &Desk) -> Result<()> {
    let shards = Shard::cluster(2)?;
    gives_the_reports_of_files(desk, &init(desk, &shards, "cachelens")?)
}

fn a_current_clickhouse_gives_them_too(desk: &Desk) -> Result<()> {
    let server = format!("--url {}", lab::embedded_clickhouse(&desk.path("data"))?);
    desk.run(&format!("fleet init {server}"))?;
    gives_the_reports_of_files(desk, &server)?;
    desk.run(&format!("fleet expire --keep 1d {server}")).map(drop)
}

fn hundreds_of_recordings_from_one_host_still_give_an_interval(desk: &Desk) -> Result<()> {
    let (shards, proxy) = (Shard::cluster(1)?, Server::start(Kind::Fl1, 1, Cpus::Any)?);
    let (server, _load) = (init(desk, &shards, "cachelens")?, Load::start(&proxy, &[("/ping", 2)], 120)?);
    for build in ["old", "new"] {
        desk.run(&format!(
            "record --budget off -d 300ms --label build={build} -p {} -o {build}.clens",
            proxy.pid()
        ))?;
    }
    desk.run(&format!("fleet push old.clens new.clens {server}"))?;
    // Each recording gets 120 copies, a minute apart.
    let recording = "concat(id, toString(n)), started - 60 * n, windows, host, kind, label_names, label_values, meta, whole";
    let sum = "level, route, name, detail, value, weight, buckets, counts";
    for (table, columns) in [("cachelens.recordings_local", recording), ("cachelens.sums_local", sum)] {
        shards[0].ask(&format!(
            "INSERT INTO {table} SELECT day, shard, attempt + n + 1, {columns} FROM {table} ARRAY JOIN range(120) AS n"
        ))?;
    }
    let found = desk.json(&format!("fleet compare {server} --by build --against old --json"))?;
    let cpu = find(&found["metrics"], "name", "cpu_ns")?;
    assert!((20.0..=21.0).contains(&number(&cpu["units"])) && cpu["ratio"]["low"].is_number(), "{cpu}");
    Ok(())
}

/// Makes recordings that each have enough stacks to keep a push busy.
fn import_many(desk: &Desk, count: usize) -> Result<()> {
    std::fs::create_dir(desk.path("files"))?;
    for file in 0..count {
        desk.write(
            "stacks.folded",
            (0..2000)
                .map(|line| format!("app;main;f{line};g{} {}\n", line % 7, 1 + file + line))
                .collect::<String>(),
        )?;
        desk.run(&format!("import stacks.folded -o files/{file}.clens"))?;
    }
    Ok(())
}

pub fn rows(shards: &[Shard], table: &str) -> u64 {
    shards
        .iter()
        .filter_map(|shard| {
            shard.ask(&format!("SELECT count() FROM {table}_local")).ok()?.parse::<u64>().ok()
        })
        .sum()
}

fn a_kill_in_mid_push_loses_nothing_and_repeats_nothing(desk: &Desk) -> Result<()> {
    let mut shards = Shard::cluster(2)?;
    import_many(desk, 24)?;
    let mut repeated = 0;
    for (round, (table, victim)) in
        [("stacks", Some(0)), ("samples", Some(1)), ("samples", Some(0)), ("stacks", None), ("samples", None)]
            .into_iter()
            .enumerate()
    {
        let server = init(desk, &shards, &format!("round{round}"))?;
        let mut push = Running::start(
            desk.command(&format!("fleet push files {server}")).stderr(Stdio::null()),
            Cpus::Any,
            libc::SIGKILL,
        )?;
        until("the first rows", || rows(&shards, &format!("round{round}.{table}")) > 0)?;
        match victim {
            Some(shard) => {
                shards[shard].kill();
                shards[shard].start()?;
                ensure!(push.wait(Duration::from_secs(60))?.success(), "the push did not try again");
            }
            None => push.signal(libc::SIGKILL),
        }
        desk.run(&format!("fleet push files {server}"))?;
        desk.run(&format!("fleet flamegraph {server} -o fleet.folded"))?;
        desk.run("flamegraph files -o files.folded")?;
        ensure!(desk.read("fleet.folded")? == desk.read("files.folded")?, "round {round} differs");
        repeated += u32::from(rows(&shards, &format!("round{round}.samples")) > 24 * 2000);
        assert!(
            shards.chunks(1).all(|shard| rows(shard, &format!("round{round}.recordings")) > 0),
            "a shard has nothing"
        );
    }
    ensure!(repeated > 0, "no kill left rows behind, so nothing was tested");
    Ok(())
}

fn the_spool_waits_for_the_server_and_old_days_expire(desk: &Desk) -> Result<()> {
    let mut shards = Shard::cluster(1)?;
    desk.fails(&format!("fleet report --url {}", shards[0].url()), 2, &["fleet init"])?;
    let server = init(desk, &shards, "cachelens")?;
    import_many(desk, 2)?;
    shards[0].kill();
    desk.fails(&format!("fleet push files --retry-for 100ms {server}"), 4, &["can't reach"])?;
    desk.run(&format!("fleet push files --retry-for 100ms --spool spool {server}"))?;
    shards[0].start()?;
    desk.run(&format!("fleet push --spool spool {server}"))?;
    assert_same_report(desk, "files", &server, "")?;
    assert_eq!(desk.path("spool").read_dir()?.count(), 0);

    shards[0].ask("INSERT INTO cachelens.recordings_local (day, id) VALUES ('2021-03-04', 'old')")?;
    desk.run(&format!("fleet expire --keep 30d {server}"))?;
    assert_eq!(rows(&shards, "cachelens.recordings"), 2);
    shards[0].ask("INSERT INTO cachelens.schema_version VALUES (2, '')")?;
    desk.fails(&format!("fleet push files {server}"), 2, &["version 2", "upgrade"])
}

/// The statements that make the tables and the rows which the first release made from the files in `v1-fleet`.
pub fn first_releases_tables(database: &str) -> Result<Vec<String>> {
    let dump = lab::output(Command::new("gzip").arg("-dc").arg(fixture("v1-fleet/tables.sql.gz")))?;
    Ok(dump.lines().map(|sql| sql.replacen(" cachelens", &format!(" {database}"), 1)).collect())
}

/// Asserts that the server gives the report and the stacks of the files in `v1-fleet`.
pub fn assert_holds_first_releases_files(desk: &Desk, server: &str) -> Result<()> {
    let (files, server) = (fixture("v1-fleet"), format!("{server} --where origin=v1"));
    let ours = desk.json(&format!("report --json {files}"))?;
    assert_same("", &ours["groups"], &desk.json(&format!("fleet report --json {server}"))?["groups"]);
    desk.run(&format!("flamegraph {files} -o files.folded"))?;
    desk.run(&format!("fleet flamegraph {server} -o fleet.folded"))?;
    ensure!(desk.read("fleet.folded")? == desk.read("files.folded")?, "the stacks differ");
    Ok(())
}

fn the_first_releases_tables_open_whole_for_a_read_only_user(desk: &Desk) -> Result<()> {
    let shards = Shard::cluster(1)?;
    first_releases_tables("cachelens")?.iter().try_for_each(|sql| shards[0].ask(sql).map(drop))?;
    let server = format!("--url {}", shards[0].url());
    desk.write("reader", "reader:").and(desk.write("limited", "limited:"))?;
    assert_holds_first_releases_files(desk, &format!("{server} --credentials reader"))?;
    desk.run(&format!("fleet outliers {server} --credentials reader"))?;

    let push = format!("fleet push {} {server}", fixture("v1-nginx.clens"));
    desk.fails(&format!("{push} --credentials reader"), 2, &["Code: 164", "readonly mode"])?;
    desk.fails(&format!("fleet report {server} --credentials limited"), 2, &["Code: 158", "a shorter time"])?;
    desk.run(&format!("fleet init {server}")).and(desk.run(&push))?;
    assert_holds_first_releases_files(desk, &server)
}

/// A query that listed each group would pass the server's `max_query_size` at about 12,000.
fn a_report_on_13_000_groups_fits_in_a_query(desk: &Desk) -> Result<()> {
    let shards = Shard::cluster(1)?;
    let server = init(desk, &shards, "cachelens")?;
    desk.write("stacks.folded", "app;main 3\n")?;
    desk.run("import stacks.folded -o a.clens").and(desk.run(&format!("fleet push a.clens {server}")))?;
    for (table, columns) in [
        (
            "recordings",
            "toString(n), started, windows, host, toString(n), label_names, label_values, meta, whole",
        ),
        ("sums", "level, route, name, detail, value, weight, buckets, counts"),
        ("samples", "event, route, thread, stack, lua, source, latency, region, samples, period"),
    ] {
        let table = format!("cachelens.{table}_local");
        shards[0].ask(&format!(
            "INSERT INTO {table} SELECT day, shard, n, {columns} FROM {table} ARRAY JOIN range(12999) AS n"
        ))?;
    }
    desk.run(&format!("fleet flamegraph {server} -o all.folded"))?;
    assert_eq!(Folded::parse(&desk.read("all.folded")?)?.weight("main"), 3.0 * 13_000.0);
    Ok(())
}

/// What a command that must succeed writes to standard error.
pub fn warnings(desk: &Desk, line: &str) -> Result<String> {
    let done = desk.command(line).output()?;
    let said = String::from_utf8_lossy(&done.stderr).into_owned();
    ensure!(done.status.success(), "{line}: {said}");
    Ok(said)
}

fn replicas_with_no_zookeeper_get_a_warning(desk: &Desk) -> Result<()> {
    let replicas = Shard::replicated(1, 2, None)?;
    let server = format!("--url {}", replicas[0].url());
    let said =
        warnings(desk, &format!("fleet init --cluster mirrored {server} --url {}", replicas[1].url()))?;
    assert_eq!(said.matches("has no <zookeeper>").count(), 2, "{said}");
    desk.run(&format!("fleet push {} {server}", fixture("v1-fleet")))?;
    assert!(warnings(desk, &format!("fleet report {server}"))?.contains("may be left out"));
    Ok(())
}

fn tls_and_credentials_work_and_are_never_shown(desk: &Desk) -> Result<()> {
    let shards = Shard::cluster(1)?;
    let (url, trust) =
        (format!("https://{}", shards[0].secure), format!("--ca-file {}", shards[0].certificate().display()));
    desk.write("right", format!("\u{feff}pusher:{}\r\n", Shard::PASSWORD))?;
    desk.write("wrong", "pusher:hunter2\n")?;
    desk.run(&format!("fleet init --url {url} {trust} --credentials right"))?;
    let mut push = desk.command(&format!("fleet push {} --url {url} {trust}", fixture("v1-nginx.clens")));
    lab::output(push.env("CACHELENS_USER", "pusher").env("CACHELENS_PASSWORD", Shard::PASSWORD))?;
    assert_eq!(rows(&shards, "cachelens.recordings"), 1);
    for (flags, word) in [
        (format!("--url {url} {trust} --credentials wrong"), "refused the user"),
        (format!("--url {url} --credentials wrong"), "--ca-file"),
        (format!("--url https://pusher:hunter2@{}", shards[0].secure), "--credentials"),
        (format!("--url {url}/?password=hunter2"), "--credentials"),
        (format!("--url {url} --credentials pusher:hunter2"), "can't read"),
    ] {
        let mut command = desk.command(&format!("fleet report {flags}"));
        fails(&mut command, 2, &[word])?;
        assert!(!String::from_utf8_lossy(&command.output()?.stderr).contains("hunter2"), "{flags}");
    }
    Ok(())
}
