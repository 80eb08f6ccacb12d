//! Two shards of two replicas, with ZooKeeper.

use crate::fleet::{
    assert_holds_first_releases_files, assert_same_report, first_releases_tables, init, record_a_fleet,
    warnings,
};
use crate::support::{Desk, fixture, until};
use anyhow::Result;
use lab::{Shard, ZooKeeper};

crate::scenarios! {
    with_any_replica_stopped_the_totals_are_the_same: [Alone, Integrations, Root, Nginx, Namespaces, ClickHouse],
    the_first_releases_tables_are_migrated_with_each_row_once: [Alone, Integrations, ClickHouse],
    a_replica_that_is_behind_is_reported: [Alone, Integrations, ClickHouse],
}

const TABLES: [&str; 4] = ["recordings", "sums", "samples", "stacks"];

fn wait_for_replicas(servers: &[Shard], database: &str) -> Result<()> {
    let sync =
        |server: &Shard, table| server.ask(&format!("SYSTEM SYNC REPLICA {database}.{table}_local")).is_ok();
    until("the replicas", || servers.iter().all(|server| TABLES.iter().all(|table| sync(server, table))))
}

fn with_any_replica_stopped_the_totals_are_the_same(desk: &Desk) -> Result<()> {
    record_a_fleet(desk)?;
    let zookeeper = ZooKeeper::start()?;
    let mut servers = Shard::replicated(2, 2, Some(&zookeeper))?;
    desk.run(&format!("fleet push files {}", init(desk, &servers, "cachelens")?))?;
    wait_for_replicas(&servers, "cachelens")?;
    for stopped in 0..4 {
        servers[stopped].kill();
        for asked in servers.iter().enumerate().filter(|(index, _)| *index != stopped) {
            assert_same_report(desk, "files", &format!("--url {}", asked.1.url()), "")?;
        }
        if stopped < 3 {
            servers[stopped].start()?;
        }
    }
    // With a replica stopped, a push still works. With a whole shard stopped, a report fails and is not partial.
    let server = format!("--url {}", servers[0].url());
    desk.run(&format!("fleet push {} {server}", fixture("v1-fleet")))?;
    assert_holds_first_releases_files(desk, &server)?;
    servers[2].kill();
    desk.fails(&format!("fleet report {server}"), 4, &["Code: 279"])
}

fn the_first_releases_tables_are_migrated_with_each_row_once(desk: &Desk) -> Result<()> {
    let zookeeper = ZooKeeper::start()?;
    let mut servers = Shard::replicated(2, 2, Some(&zookeeper))?;
    let urls: String = servers.iter().map(|server| format!(" --url {}", server.url())).collect();
    // In `lab` each insert went to one replica of its shard, and in `mirrored` to both.
    for cluster in ["lab", "mirrored"] {
        for (index, server) in servers.iter().enumerate() {
            for sql in first_releases_tables(cluster)?.iter().filter(|sql| sql.starts_with("CREATE")) {
                server.ask(sql)?;
            }
            server.ask(&format!("INSERT INTO {cluster}.schema_version VALUES (1, '{cluster}')"))?;
            for (number, table) in TABLES.iter().enumerate() {
                let engine = format!("Distributed('{cluster}', '{cluster}', '{table}_local', shard)");
                server.ask(&format!(
                    "CREATE TABLE {cluster}.{table} AS {cluster}.{table}_local ENGINE = {engine}"
                ))?;
                let replica = format!("AND (intDiv(shard, 2) + {number}) % 2 = {}", index % 2);
                let share =
                    format!("shard % 2 = {} {}", index / 2, if cluster == "lab" { &replica } else { "" });
                if cluster == "lab" && number == 0 {
                    first_releases_tables("whole")?.iter().try_for_each(|sql| server.ask(sql).map(drop))?;
                }
                server.ask(&format!(
                    "INSERT INTO {cluster}.{table}_local SELECT * FROM whole.{table}_local WHERE {share}"
                ))?;
            }
        }
        let (first, last) = (format!("--database {cluster} --url {}", servers[0].url()), servers[3].url());
        assert!(warnings(desk, &format!("fleet outliers {first}"))?.contains("not replicated"));
        // A migration that broke off after one table was set aside, and that is then run on one server first.
        servers[1].ask(&format!("RENAME TABLE {cluster}.sums_local TO {cluster}.sums_unreplicated"))?;
        desk.run(&format!("fleet init --cluster {cluster} --database {cluster} --url {last}"))?;
        for _ in 0..2 {
            desk.run(&format!("fleet init --cluster {cluster} --database {cluster}{urls}"))?;
        }
        wait_for_replicas(&servers, cluster)?;
        assert!(!warnings(desk, &format!("fleet report {first}"))?.contains("warning"));
        for server in &servers {
            assert_eq!(server.ask(&format!("SHOW TABLES FROM {cluster}"))?.lines().count(), 9);
            assert_holds_first_releases_files(desk, &format!("--database {cluster} --url {}", server.url()))?;
        }
        // The cluster that writes to both replicas must not count a new push twice.
        desk.write("stacks.folded", "app;main 3\n")?;
        desk.run("import stacks.folded --label origin=new --force -o a.clens")?;
        desk.run(&format!("fleet push a.clens {first}")).and(wait_for_replicas(&servers, cluster))?;
        desk.run(&format!("fleet flamegraph --where origin=new {first} -o new.folded"))?;
        assert_eq!(desk.read("new.folded")?, "app;main 3\n");
    }
    servers[2].kill();
    assert_holds_first_releases_files(desk, &format!("--database lab --url {}", servers[1].url()))?;
    servers[0].ask("INSERT INTO lab.recordings_local (day, id) VALUES ('2021-03-04', 'old')")?;
    wait_for_replicas(&servers[..2], "lab")?;
    desk.run(&format!("fleet expire --keep 1d --database lab --url {}", servers[1].url()))?;
    until("the day to go", || {
        servers[0]
            .ask("SELECT count() FROM lab.recordings_local WHERE id = 'old'")
            .is_ok_and(|count| count == "0")
    })
}

fn a_replica_that_is_behind_is_reported(desk: &Desk) -> Result<()> {
    let zookeeper = ZooKeeper::start()?;
    let servers = Shard::replicated(1, 2, Some(&zookeeper))?;
    let server = init(desk, &servers, "cachelens")?;
    servers[1].ask("SYSTEM STOP FETCHES cachelens.sums_local")?;
    desk.run(&format!("fleet push {} {server}", fixture("v1-fleet")))?;
    servers[1].ask("SYSTEM SYNC REPLICA cachelens.recordings_local")?;
    let behind = desk.command(&format!("fleet outliers --url {}", servers[1].url())).output()?;
    assert!(
        String::from_utf8_lossy(&behind.stderr).contains("the costs of 6 recordings are left out"),
        "{behind:?}"
    );
    assert!(!warnings(desk, &format!("fleet outliers {server}"))?.contains("left out"));
    Ok(())
}
