//! The agent, with a real Prometheus and a real ClickHouse.

use crate::fleet::{assert_same_report, init, rows};
use crate::support::{Desk, number, until, within};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Running, Server, Setup, Shard, free_address, unpacked};
use serde_json::Value;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

crate::scenarios! {
    prometheus_scrapes_it_and_each_query_has_data: [Alone, Root, Nginx, Prometheus, Watchpoints],
    it_follows_a_restart_and_keeps_under_its_cap: [Root, Nginx],
    it_spools_while_the_server_is_away_and_survives_kill_9: [Root, Nginx, ClickHouse],
}

fn metric(address: SocketAddr, name: &str) -> Option<f64> {
    let text = lab::get(address, "localhost", "/metrics").ok()?.body;
    text.lines()
        .find_map(|line| line.strip_prefix("cachelens_")?.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

fn shipped(name: &str) -> std::path::PathBuf {
    lab::repository().join("dist").join(name)
}

fn prometheus_scrapes_it_and_each_query_has_data(desk: &Desk) -> Result<()> {
    let (server, address, web) = (Server::start(Kind::Fl1, 1, Cpus::Any)?, free_address()?, free_address()?);
    let _load = Load::start(&server, &[("/api", 4), ("/a%22%5C", 1)], 120)?;
    let _agent = desk.start(&format!(
        "agent -p {} --dir kept --listen {address} --budget 60% --count page-faults --miss-curve --rotate 6s",
        server.pid()
    ))?;
    let config = format!(
        "global: {{scrape_interval: 500ms}}\nrule_files: ['{}']\nscrape_configs: [{{job_name: cachelens, static_configs: [{{targets: ['{address}']}}]}}]",
        shipped("alerts.yml").display()
    );
    desk.write("prometheus.yml", config)?;
    let mut prometheus = Command::new(unpacked("usr/bin/prometheus").context("no prometheus")?);
    prometheus.current_dir(desk.path("")).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={web}"),
    ]);
    let _prometheus = Running::start(prometheus.stderr(Stdio::null()), Cpus::Any, libc::SIGKILL)?;

    let promtool = || Command::new(unpacked("usr/bin/promtool").unwrap_or_default());
    lab::output(promtool().args(["check", "rules"]).arg(shipped("alerts.yml")))?;
    lab::output(promtool().args(["test", "rules"]).arg(lab::repository().join("tests/fixtures/alerts.yml")))?;
    let dashboard: Value = serde_json::from_str(&std::fs::read_to_string(shipped("dashboard.json"))?)?;
    let targets = dashboard["panels"]
        .as_array()
        .into_iter()
        .flatten()
        .flat_map(|panel| panel["targets"].as_array())
        .flatten();
    let queries: Vec<_> = targets.filter_map(|target| target["expr"].as_str()).collect();
    assert!(queries.len() > 8);
    within(Duration::from_secs(100), "a miss curve", || {
        metric(address, "miss_curve_conclusive") == Some(1.0)
    })?;
    for query in queries {
        let query =
            query.replace("$__rate_interval", "1m").replace("$instance", ".*").replace("$route", ".*");
        let has_data = || {
            let said = lab::output(promtool().args(["query", "instant", &format!("http://{web}"), &query]))
                .unwrap_or_default();
            said.lines().any(|line| line.contains("=>") && !line.contains("NaN"))
        };
        until(&query, has_data)?;
    }
    let served = metric(address, r#"working_set_bytes{estimate="value"}"#).context("no working set")?;
    let reported = desk.json("report --json kept")?["groups"][0]["sensitivity"]["working_set_bytes"].take();
    assert!(
        (number(&reported["low"])..=number(&reported["high"])).contains(&served),
        "{served} and {reported}"
    );
    desk.write("metrics", lab::get(address, "localhost", "/metrics")?.body)?;
    lab::output(promtool().args(["check", "metrics"]).stdin(std::fs::File::open(desk.path("metrics"))?))?;
    assert!(
        desk.read("metrics")?.contains(r#"route="/a\"\\""#)
            && !desk.read("metrics")?.contains("total{route=\"/api\",event=\"l3-misses\"} 0\n")
    );
    Ok(())
}

fn it_follows_a_restart_and_keeps_under_its_cap(desk: &Desk) -> Result<()> {
    // A name of its own, so that no other NGINX is profiled.
    let (name, address) = (format!("ngx{}", std::process::id()), free_address()?);
    std::fs::copy(Kind::Fl1.program().context("no nginx")?, desk.path(&name))?;
    let setup = Setup { program: Some(desk.path(&name)), ..Setup::new(Kind::Fl1, 1, Cpus::Any) };
    let server = setup.start()?;
    desk.write("kept/mine.clens", "not the agent's")?;
    let agent = desk.start(&format!(
        "agent --name {name} --dir kept --listen {address} --budget off -F 1999 --max-disk 64KiB --route-expiry 4s"
    ))?;
    desk.fails(
        &format!("agent --name {name} --dir kept --listen {}", free_address()?),
        2,
        &["another agent"],
    )?;
    let before = Load::run(&server, &[("/ping", 2)], 1)?["/ping"] as f64;
    drop(server);
    until("the proxy to be missed", || metric(address, "target_processes") == Some(0.0))?;
    let counted = metric(address, r#"requests_total{route="/ping"}"#).unwrap_or(0.0);
    assert!((0.5 * before..=before + 2.0).contains(&counted), "{counted} of {before}");

    let server = setup.start()?;
    let _load = Load::start(&server, &[("/api", 2)], 120)?;
    let files = || {
        desk.path("kept")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter(|file| file.file_name() != "mine.clens")
    };
    let first = files().map(|file| file.path()).min().context("no recording")?;
    until("the new proxy's requests", || metric(address, r#"requests_total{route="/api"}"#) > Some(0.0))?;
    until("the quiet route's series to end", || {
        metric(address, r#"requests_total{route="/ping"}"#).is_none()
    })?;
    until("the oldest file to go", || !first.exists())?;
    agent.stop()?;
    assert!(
        files().filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>() <= 64 << 10
            && desk.path("kept/mine.clens").exists()
    );
    for file in files() {
        let report = desk.report(&file.path().to_string_lossy())?;
        assert!(report["damage"].is_null() && report["sensitivity"].is_null());
    }
    Ok(())
}

fn it_spools_while_the_server_is_away_and_survives_kill_9(desk: &Desk) -> Result<()> {
    let (mut shards, server, address) =
        (Shard::cluster(2)?, Server::start(Kind::Fl1, 1, Cpus::Any)?, free_address()?);
    let (fleet, _load) = (init(desk, &shards, "cachelens")?, Load::start(&server, &[("/api", 2)], 120)?);
    let line = format!(
        "agent -p {} --dir kept --listen {address} --budget off -F 999 --rotate 1500ms {fleet}",
        server.pid()
    );
    shards[0].kill();
    let mut agent = desk.start(&line)?;
    until("a failed push", || {
        metric(address, "push_failures_total") > Some(0.0) && metric(address, "unsent_recordings") > Some(1.0)
    })?;
    shards[0].start()?;
    until("the first rows", || rows(&shards, "cachelens.stacks") > 0)?;
    agent.process.signal(libc::SIGKILL);
    drop(agent);

    let agent = desk.start(&line.replace("1500ms", "1h"))?;
    until("the spool to empty", || {
        desk.path("kept/unsent").read_dir().is_ok_and(|files| files.count() == 0)
    })?;
    let report = assert_same_report(desk, "kept", &fleet, "")?;
    assert!(report["recordings"].as_array().map(Vec::len) > Some(1));
    agent.stop().map(drop)
}
