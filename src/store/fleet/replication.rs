//! Replicates the tables where a cluster has replicas, and migrates those that were made without.
//!
//! A migration renames each old table, and puts a replicated one with the same columns in its place, so agents of any
//! release go on pushing. It then copies whatever the new table lacks. The replicas' old tables may have held the same rows
//! or different ones, depending on the cluster's `internal_replication`, and either way each row is kept once.

use super::schema::{TABLES, Table};
use super::{Fleet, literal};
use anyhow::Result;
use serde::Deserialize;
use std::collections::HashMap;

#[derive(PartialEq)]
pub(super) enum Replication {
    /// No shard has a second replica.
    NotNeeded,
    Working,
    /// The tables on this server are not replicated, or their migration is unfinished.
    Lacking,
}

/// The name that a table has while its rows are being moved.
fn unreplicated(table: &Table) -> String {
    format!("{}_unreplicated", table.name)
}

/// ClickHouse Cloud turns every table into a shared one, which needs no replication.
fn is_replicated(engine: &str) -> bool {
    engine.starts_with("Replicated") || engine.starts_with("Shared")
}

impl Fleet {
    /// The engine of each table in a database on this server, by the table's name.
    fn engines(&self, database: &str) -> Result<HashMap<String, String>> {
        #[derive(Deserialize)]
        struct Row {
            name: String,
            engine: String,
        }
        let rows: Vec<Row> = self
            .client
            .select(&format!("SELECT name, engine FROM system.tables WHERE database = '{database}'"))?;
        Ok(rows.into_iter().map(|row| (row.name, row.engine)).collect())
    }

    pub(super) fn replication(&self) -> Result<Replication> {
        let Some(cluster) = &self.cluster else { return Ok(Replication::NotNeeded) };
        let second_replicas = format!(
            "SELECT shard_num FROM system.clusters WHERE replica_num > 1 AND cluster = {}",
            literal(cluster)
        );
        if !self.client.finds(&second_replicas)? {
            return Ok(Replication::NotNeeded);
        }
        let engines = self.engines(&self.database)?;
        let is_done = |table: &Table| {
            engines.get(&format!("{}_local", table.name)).is_some_and(|engine| is_replicated(engine))
                && !engines.contains_key(&unreplicated(table))
        };
        Ok(if TABLES.iter().all(is_done) { Replication::Working } else { Replication::Lacking })
    }

    /// What this server's configuration lacks for replicated tables. The check fails if ZooKeeper is
    /// configured but can't be reached.
    pub(super) fn obstacle_to_replication(&self) -> Result<Option<&'static str>> {
        if !self.engines("system")?.contains_key("zookeeper") {
            return Ok(Some("has no <zookeeper>"));
        }
        self.client.finds("SELECT name FROM system.zookeeper WHERE path = '/'")?;
        let has_macro =
            |name| self.client.finds(&format!("SELECT macro FROM system.macros WHERE macro = '{name}'"));
        Ok((!has_macro("shard")? || !has_macro("replica")?)
            .then_some("has no <shard> and <replica> under <macros>"))
    }

    /// Makes a replicated table, after setting aside one that is not.
    pub(super) fn create_replicated(&self, table: &Table) -> Result<()> {
        let (local, cluster) = (self.local(table.name), self.cluster.as_deref().unwrap_or_default());
        let engines = self.engines(&self.database)?;
        if engines.get(&format!("{}_local", table.name)).is_some_and(|engine| !is_replicated(engine)) {
            self.client
                .execute(&format!("RENAME TABLE {local} TO {}", self.qualified(&unreplicated(table))))?;
        }
        let replica = format!(
            "'/clickhouse/tables/{cluster}/{{shard}}/{}/{}', '{{replica}}'",
            self.database, table.name
        );
        self.client.execute(&table.create_stored(&local, Some(&replica)))
    }

    /// Copies the rows of the old table that the replicated one lacks. A day's rows are gathered in a staging
    /// table and attached at once, so that an interrupted copy never leaves only some of one push's rows.
    fn copy_missing_rows(&self, table: &Table) -> Result<()> {
        let (old, new) = (self.qualified(&unreplicated(table)), self.local(table.name));
        let (staging, identity) = (self.qualified(&format!("{}_staging", table.name)), table.identity);
        self.client.execute(&format!("SYSTEM SYNC REPLICA {new}"))?;
        for day in self.days_in(&old)? {
            let present = format!("SELECT {identity} FROM {new} WHERE day = '{day}'");
            for sql in [
                format!("DROP TABLE IF EXISTS {staging}"),
                table.create_stored(&staging, None),
                format!(
                    "INSERT INTO {staging} SELECT * FROM {old} WHERE day = '{day}' AND {identity} NOT IN ({present})"
                ),
            ] {
                self.client.execute(&sql)?;
            }
            if !self.days_in(&staging)?.is_empty() {
                self.client.execute(&format!("ALTER TABLE {new} ATTACH PARTITION '{day}' FROM {staging}"))?;
            }
        }
        self.client.execute(&format!("DROP TABLE IF EXISTS {staging}"))
    }
}

/// Finishes the migration of every table that `create_replicated` has renamed. As in a push (an agent's
/// upload), `recordings` is filled last. The old tables are dropped only once all are copied, since while one
/// remains a query warns that its answer may be incomplete.
pub(super) fn move_rows(servers: &[Fleet]) -> Result<()> {
    let mut moved = Vec::new();
    for table in TABLES.iter().rev() {
        for server in servers {
            if server.engines(&server.database)?.contains_key(&unreplicated(table)) {
                server.copy_missing_rows(table)?;
                moved.push((server, table));
            }
        }
    }
    for (server, table) in &moved {
        server.client.execute(&format!("SYSTEM SYNC REPLICA {}", server.local(table.name)))?;
    }
    moved.iter().try_for_each(|(server, table)| {
        server.client.execute(&format!("DROP TABLE IF EXISTS {}", server.qualified(&unreplicated(table))))
    })
}
