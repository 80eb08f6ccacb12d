//! Creates the ClickHouse tables on each server.

use super::replication::{self, Replication};
use super::schema::{TABLES, VERSION, checked_identifier, schema_version};
use super::{Client, Fleet, literal};
use anyhow::{Result, bail, ensure};

impl Fleet {
    /// Makes the database and its table `schema_version`. Returns whether that table already had a row.
    fn create_database(&self) -> Result<bool> {
        let (Fleet { client, database, .. }, cluster) = (self, self.cluster.as_deref().unwrap_or_default());
        ensure!(
            cluster.is_empty()
                || client.finds(&format!(
                    "SELECT shard_num FROM system.clusters WHERE cluster = {}",
                    literal(cluster)
                ))?,
            "{} knows no cluster `{cluster}`; define it under <remote_servers>",
            client.url()
        );
        client.execute(&format!("CREATE DATABASE IF NOT EXISTS `{database}`"))?;
        client.execute(&format!(
            "CREATE TABLE IF NOT EXISTS {} (version UInt32, cluster String) ENGINE = MergeTree ORDER BY version",
            self.qualified("schema_version")
        ))?;
        match schema_version(client, database)?.map(|existing| existing.cluster) {
            None => Ok(false),
            Some(existing) if existing == cluster => Ok(true),
            Some(existing) if existing.is_empty() => {
                bail!("`{database}` was made with no --cluster; use the same, or another --database")
            }
            Some(existing) => {
                bail!("`{database}` was made with --cluster {existing}; use the same, or another --database")
            }
        }
    }

    /// Makes this server's tables, which are replicated if the cluster has replicas. Returns a warning if the
    /// server's configuration prevents that replication.
    fn create_tables(&self) -> Result<Option<String>> {
        let has_version = self.create_database()?;
        let has_replicas = self.replication()? != Replication::NotNeeded;
        let obstacle = if has_replicas { self.obstacle_to_replication()? } else { None };
        let cluster = self.cluster.as_deref().unwrap_or_default();
        for table in &TABLES {
            if has_replicas && obstacle.is_none() {
                self.create_replicated(table)?;
            } else {
                self.client.execute(&table.create_stored(&self.local(table.name), None))?;
            }
            if self.cluster.is_some() {
                let engine =
                    format!("Distributed('{cluster}', '{}', '{}_local', shard)", self.database, table.name);
                self.client.execute(&format!("{} {engine}", table.create(&self.table(table.name))))?;
            }
        }
        if !has_version {
            let versions = self.qualified("schema_version");
            self.client.execute(&format!("INSERT INTO {versions} VALUES ({VERSION}, '{cluster}')"))?;
        }
        Ok(obstacle
            .map(|obstacle| format!("{} {obstacle}, so its tables are not replicated", self.client.url())))
    }
}

/// Creates the tables on each server, and moves the rows of any that were not replicated and should be. It can be run
/// again at any point. Returns warnings.
pub fn init(clients: Vec<Client>, database: &str, cluster: Option<&str>) -> Result<Vec<String>> {
    let database = checked_identifier("database", database)?;
    let cluster = cluster.map(|name| checked_identifier("cluster", name)).transpose()?;
    let server = |client| Fleet { client, database: database.into(), cluster: cluster.map(Into::into) };
    let servers: Vec<Fleet> = clients.into_iter().map(server).collect();
    let warnings =
        servers.iter().filter_map(|server| server.create_tables().transpose()).collect::<Result<_>>()?;
    replication::move_rows(&servers).map(|()| warnings)
}
