//! Defines the ClickHouse tables, checks their version, and drops old data from them.

use super::{Client, day};
use anyhow::{Result, bail, ensure};
use serde::Deserialize;

/// The version of the tables' layout, which the table `schema_version` records.
pub(super) const VERSION: u32 = 1;
/// The columns that begin every table: the partition key, the sharding key, and an id that is new for each
/// attempt to push (upload) a recording.
const COMMON_COLUMNS: &str = "day Date, shard UInt32, attempt UInt64";

pub(super) struct Table {
    pub name: &'static str,
    /// The columns that follow `COMMON_COLUMNS`.
    columns: &'static str,
    engine: &'static str,
    order: &'static str,
    /// The column whose value says which rows were inserted together, or are the same row.
    pub identity: &'static str,
}

impl Table {
    /// The SQL that makes a table with these columns, up to its engine.
    pub fn create(&self, name: &str) -> String {
        format!("CREATE TABLE IF NOT EXISTS {name} ({COMMON_COLUMNS}, {}) ENGINE =", self.columns)
    }

    /// The SQL that makes a table of this kind on one server. `replica` is the arguments of a replicated engine.
    pub fn create_stored(&self, name: &str, replica: Option<&str>) -> String {
        let Table { engine, order, .. } = self;
        let engine =
            replica.map_or(engine.to_string(), |arguments| format!("Replicated{engine}({arguments})"));
        format!("{} {engine} PARTITION BY day ORDER BY {order}", self.create(name))
    }
}

/// The tables of data. A push fills them from last to first, since a recording counts once it is in
/// `recordings`.
pub(super) const TABLES: [Table; 4] = [
    Table {
        name: "recordings",
        columns: "id String, started DateTime, windows UInt32, host String, kind String, label_names Array(String), label_values Array(String), meta String, whole String",
        engine: "MergeTree",
        order: "id",
        identity: "attempt",
    },
    Table {
        name: "sums",
        columns: "level Int8, route String, name String, detail String, value Float64, weight Float64, buckets Array(UInt16), counts Array(UInt64)",
        engine: "MergeTree",
        order: "(name, route, level, attempt)",
        identity: "attempt",
    },
    Table {
        name: "samples",
        columns: "event String, route String, thread String, stack UInt64, lua String, source String, latency Int64, region String, samples UInt64, period Float64",
        engine: "MergeTree",
        order: "(event, route, stack, attempt)",
        identity: "attempt",
    },
    Table {
        name: "stacks",
        columns: "stack UInt64, frames String",
        engine: "ReplacingMergeTree",
        order: "stack",
        identity: "stack",
    },
];

/// A connection to a database of many hosts' recordings, whose tables have the version that this release
/// uses.
#[derive(Clone)]
pub struct Fleet {
    pub(super) client: Client,
    pub(super) database: String,
    /// The name of the cluster that the tables span, or `None` on a single server.
    pub(super) cluster: Option<String>,
}

/// A row of the table `schema_version`. `cluster` is empty on a single server.
#[derive(Deserialize)]
pub(super) struct SchemaVersion {
    version: u32,
    pub cluster: String,
}

/// Returns `name` if it is safe to put in SQL unescaped. `what` says what it names, for the error.
pub(super) fn checked_identifier<'n>(what: &str, name: &'n str) -> Result<&'n str> {
    let is_plain = !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-');
    ensure!(is_plain, "`{name}` can't be the name of the {what}; use letters, digits, `_` and `-`");
    Ok(name)
}

/// Reads the version of the database's tables, and fails if it is not `VERSION`.
pub(super) fn schema_version(client: &Client, database: &str) -> Result<Option<SchemaVersion>> {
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

/// Drops one server's data from before the day of `unix_s`, and returns the number of days dropped.
pub fn expire(fleet: &Fleet, unix_s: u64) -> Result<usize> {
    let mut dropped = std::collections::BTreeSet::new();
    for table in TABLES.map(|table| fleet.local(table.name)) {
        for old in fleet.days_in(&table)?.into_iter().filter(|found| *found < day(unix_s)) {
            fleet.client.execute(&format!("ALTER TABLE {table} DROP PARTITION '{old}'"))?;
            dropped.insert(old);
        }
    }
    Ok(dropped.len())
}

impl Fleet {
    pub fn open(client: Client, database: &str) -> Result<Fleet> {
        let Some(found) = schema_version(&client, checked_identifier("database", database)?)? else {
            bail!("the tables in `{database}` are not all there; run `cachelens fleet init`");
        };
        Ok(Fleet {
            client,
            database: database.into(),
            cluster: Some(found.cluster).filter(|name| !name.is_empty()),
        })
    }

    /// The days, which are the partitions, that have rows in the table with this SQL name.
    pub(super) fn days_in(&self, table: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Row {
            day: String,
        }
        let rows: Vec<Row> = self.client.select(&format!("SELECT DISTINCT day FROM {table}"))?;
        rows.iter().map(|row| checked_identifier("day", &row.day).map(Into::into)).collect()
    }

    /// The SQL name of a table in the database.
    pub(super) fn qualified(&self, table: &str) -> String {
        format!("`{}`.{table}", self.database)
    }

    /// The SQL name of the part of a table that is on whichever server runs the query.
    pub(super) fn local(&self, table: &str) -> String {
        self.qualified(&format!("{table}_local"))
    }

    /// The SQL name of a whole table, across all shards.
    pub(super) fn table(&self, table: &str) -> String {
        if self.cluster.is_some() { self.qualified(table) } else { self.local(table) }
    }
}
