//! Creates the ClickHouse tables, checks their version, and drops old data from them.

use super::{Client, day, literal};
use anyhow::{Result, bail, ensure};
use serde::Deserialize;

/// The version of the tables' layout, which the table `schema_version` records.
const VERSION: u32 = 1;
/// The columns that begin every table: the partition key, the sharding key, and the id of the push attempt.
const COMMON_COLUMNS: &str = "day Date, shard UInt32, attempt UInt64";

struct Table {
    name: &'static str,
    /// The columns that follow `COMMON_COLUMNS`.
    columns: &'static str,
    engine: &'static str,
    order: &'static str,
}

/// The tables of data. A push fills them from last to first, since a recording counts once it is in
/// `recordings`.
const TABLES: [Table; 4] = [
    Table {
        name: "recordings",
        columns: "id String, started DateTime, windows UInt32, host String, kind String, label_names Array(String), label_values Array(String), meta String, whole String",
        engine: "MergeTree",
        order: "id",
    },
    Table {
        name: "sums",
        columns: "level Int8, route String, name String, detail String, value Float64, weight Float64, buckets Array(UInt16), counts Array(UInt64)",
        engine: "MergeTree",
        order: "(name, route, level, attempt)",
    },
    Table {
        name: "samples",
        columns: "event String, route String, thread String, stack UInt64, lua String, source String, latency Int64, region String, samples UInt64, period Float64",
        engine: "MergeTree",
        order: "(event, route, stack, attempt)",
    },
    Table {
        name: "stacks",
        columns: "stack UInt64, frames String",
        engine: "ReplacingMergeTree",
        order: "stack",
    },
];

/// A connection to a database of many hosts' recordings, whose tables have the version that this release
/// uses.
#[derive(Clone)]
pub struct Fleet {
    pub(super) client: Client,
    database: String,
    is_sharded: bool,
}

/// A row of the table `schema_version`. `cluster` is empty on a single server.
#[derive(Deserialize)]
struct SchemaVersion {
    version: u32,
    cluster: String,
}

/// Returns `name` if it is safe to put in SQL unescaped. `what` says what it names, for the error.
fn checked_identifier<'n>(what: &str, name: &'n str) -> Result<&'n str> {
    let is_plain = !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-');
    ensure!(is_plain, "`{name}` can't be the name of the {what}; use letters, digits, `_` and `-`");
    Ok(name)
}

/// Reads the version of the database's tables, and fails if it is not `VERSION`.
fn schema_version(client: &Client, database: &str) -> Result<Option<SchemaVersion>> {
    let found: Option<SchemaVersion> = client
        .select(&format!(
            "SELECT version, cluster FROM `{database}`.schema_version ORDER BY version DESC LIMIT 1"
        ))?
        .pop();
    if let Some(SchemaVersion { version, .. }) = found.as_ref().filter(|found| found.version != VERSION) {
        bail!(
            "the tables in `{database}` have version {version}, and this cachelens uses {VERSION}; upgrade cachelens"
        );
    }
    Ok(found)
}

/// Creates the tables on one server. Running it again changes nothing that already exists.
pub fn init(client: &Client, database: &str, cluster: Option<&str>) -> Result<()> {
    let database = checked_identifier("database", database)?;
    let cluster = cluster.map(|name| checked_identifier("cluster", name)).transpose()?;
    if let Some(name) = cluster {
        let members: Vec<serde_json::Value> = client
            .select(&format!("SELECT shard_num FROM system.clusters WHERE cluster = {}", literal(name)))?;
        ensure!(
            !members.is_empty(),
            "{} knows no cluster `{name}`; define it under <remote_servers>",
            client.url()
        );
    }
    client.execute(&format!("CREATE DATABASE IF NOT EXISTS `{database}`"))?;
    client.execute(&format!("CREATE TABLE IF NOT EXISTS `{database}`.schema_version (version UInt32, cluster String) ENGINE = MergeTree ORDER BY version"))?;
    let existing = schema_version(client, database)?;
    let name = cluster.unwrap_or_default();
    if let Some(existing) = existing.as_ref().filter(|existing| existing.cluster != name) {
        bail!(
            "`{database}` was made {}; use the same, or another --database",
            if existing.cluster.is_empty() {
                "with no --cluster".into()
            } else {
                format!("with --cluster {}", existing.cluster)
            }
        );
    }
    for Table { name: table, columns, engine, order } in TABLES {
        let create = |suffix| {
            format!(
                "CREATE TABLE IF NOT EXISTS `{database}`.{table}{suffix} ({COMMON_COLUMNS}, {columns}) ENGINE ="
            )
        };
        client.execute(&format!("{} {engine} PARTITION BY day ORDER BY {order}", create("_local")))?;
        if cluster.is_some() {
            client.execute(&format!(
                "{} Distributed('{name}', '{database}', '{table}_local', shard)",
                create("")
            ))?;
        }
    }
    existing.map_or_else(
        || client.execute(&format!("INSERT INTO `{database}`.schema_version VALUES ({VERSION}, '{name}')")),
        |_| Ok(()),
    )
}

/// Drops one server's data from before the day of `unix_s`, and returns the number of days dropped.
pub fn expire(fleet: &Fleet, unix_s: u64) -> Result<usize> {
    #[derive(Deserialize)]
    struct Day {
        day: String,
    }
    let mut dropped = std::collections::BTreeSet::new();
    for table in TABLES.map(|table| fleet.local(table.name)) {
        for Day { day } in
            fleet.client.select(&format!("SELECT DISTINCT day FROM {table} WHERE day < '{}'", day(unix_s)))?
        {
            fleet.client.execute(&format!(
                "ALTER TABLE {table} DROP PARTITION '{}'",
                checked_identifier("day", &day)?
            ))?;
            dropped.insert(day);
        }
    }
    Ok(dropped.len())
}

impl Fleet {
    pub fn open(client: Client, database: &str) -> Result<Fleet> {
        let Some(found) = schema_version(&client, checked_identifier("database", database)?)? else {
            bail!("the tables in `{database}` are not all there; run `cachelens fleet init`");
        };
        Ok(Fleet { client, database: database.into(), is_sharded: !found.cluster.is_empty() })
    }

    /// The SQL name of the part of a table that is on whichever server runs the query.
    pub(super) fn local(&self, table: &str) -> String {
        format!("`{}`.{table}_local", self.database)
    }

    /// The SQL name of a whole table, across all shards.
    pub(super) fn table(&self, table: &str) -> String {
        if self.is_sharded { format!("`{}`.{table}", self.database) } else { self.local(table) }
    }
}
