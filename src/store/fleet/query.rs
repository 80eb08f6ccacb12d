//! Has ClickHouse add recordings up, and returns each sum as a recording that has totals in place of
//! per-second data.
//!
//! A unit is a set of recordings that are added up into one. The recordings of experiments and memory
//! benchmarks can't be added up, so they are stored and fetched as whole files. A side is one of the groups
//! that a comparison sets against each other.

use super::client::{summed_map, wide};
use super::replication::Replication;
use super::samples::{self, SampleKey, SampleRow, StackRow};
use super::sums::{self, Sum};
use super::{Fleet, day, literal, push};
use crate::model::units::key;
use crate::model::{Merged, Meta, Recording};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, HashMap};

/// The most whole files that a query fetches, newest first. This limit and the next three are judgements that
/// trade detail against the size of the server's answer.
const MAX_WHOLE_FILES: usize = 100;
/// The most recordings that a comparison treats as a unit each.
const MAX_SEPARATE_RUNS: u64 = 200;
/// The number of equal periods into which a side's recordings are added up, when a comparison has over
/// `MAX_SEPARATE_RUNS` recordings and only one host on each side.
const PERIODS_PER_SIDE: u64 = 20;
/// The most units on each side of a comparison whose stack samples are fetched.
const MAX_UNITS_WITH_STACKS: usize = 32;
/// The most units that a query names. This many take a sixth of ClickHouse's default `max_query_size`.
const MAX_NAMED_UNITS: usize = 2048;

/// Which recordings a query covers, and how they are grouped.
#[derive(Clone, Default)]
pub struct Selection {
    /// The earliest start of a recording, in Unix seconds.
    pub since: Option<u64>,
    /// The time before which a recording must have started, in Unix seconds.
    pub until: Option<u64>,
    /// The labels that a recording must have, as names and values. A label that is named twice may have
    /// either value.
    pub labels: Vec<(String, String)>,
    /// The label whose values divide the recordings into groups.
    pub by: Option<String>,
}

/// How finely a query divides recordings into units. Recordings that differ in their proxy, their server
/// generation or the label `Selection::by` are never added together.
#[derive(Clone, Copy, PartialEq)]
pub enum Grain {
    /// The recordings are divided no further.
    Groups,
    /// Each run, host or period is a unit, as a comparison needs for its confidence intervals.
    Units,
    /// Each host is a unit, and only its requests' CPU time is fetched.
    HostCosts,
}

/// The answer to a query.
pub struct Fetched {
    pub recordings: Vec<Recording>,
    /// Why the answer may lack some of what was pushed.
    pub shortfall: Option<String>,
}

/// A summary of the recordings in one unit.
#[derive(Deserialize)]
struct Unit {
    /// The unit's id, which is a hash of what its recordings have in common.
    #[serde(deserialize_with = "wide")]
    unit: u64,
    /// The number of the unit's recordings that are added up, which leaves out experiments and memory benchmarks.
    #[serde(deserialize_with = "wide")]
    summed: u64,
    /// The number of those that have a window (about a second of totals), and so rows in the table `sums`.
    #[serde(deserialize_with = "wide")]
    with_sums: u64,
    #[serde(deserialize_with = "wide")]
    hosts: usize,
    /// The metadata of the unit's newest recording, as JSON.
    newest: String,
    /// The seconds from the start of the unit's first recording to the start of its last.
    #[serde(deserialize_with = "wide")]
    span_s: u64,
}

/// A row of a query's result, with the id of the unit that it belongs to.
#[derive(Deserialize)]
struct InUnit<T> {
    #[serde(deserialize_with = "wide")]
    unit: u64,
    #[serde(flatten)]
    row: T,
}

/// The SQL for a label's value.
fn label(name: &str) -> String {
    format!("label_values[indexOf(label_names, {})]", literal(&key(name)))
}

/// The SQL fragments that restrict any table to the selected recordings, and give each row its unit.
struct Query<'f> {
    fleet: &'f Fleet,
    /// The condition on the partition key, `day`.
    day_filter: String,
    /// A join that keeps one push attempt for each recording, the most complete, and adds the column `unit`.
    /// The join runs on each shard, against that shard's own rows.
    join_clause: String,
}

impl<'f> Query<'f> {
    /// Builds the query. `unit_key` is an SQL expression whose values divide units further, beside the column
    /// `kind` (the proxy and the hardware) and the label `by`.
    fn new(fleet: &'f Fleet, selection: &Selection, unit_key: &str) -> Query<'f> {
        let since = selection.since.unwrap_or(0);
        let until = selection.until.unwrap_or(u64::MAX).min(u32::MAX.into());
        // The bounds keep both dates well inside the range of ClickHouse's `Date` type.
        let day_filter =
            format!("day >= '{}' AND day <= '{}'", day(since.max(86_400)), day(until.min(4_000_000_000)));
        let mut values = BTreeMap::<_, Vec<_>>::new();
        selection
            .labels
            .iter()
            .for_each(|(name, value)| values.entry(label(name)).or_default().push(literal(value)));
        let labels: String =
            values.iter().map(|(label, values)| format!(" AND {label} IN ({})", values.join(", "))).collect();
        let by = selection.by.as_deref().map_or("''".into(), label);
        let join_clause = format!(
            "ALL INNER JOIN (SELECT best AS attempt, unit FROM (SELECT argMax(attempt, (windows, attempt)) AS best, any(cityHash64(kind, {by}, {unit_key})) AS unit \
             FROM {} WHERE {day_filter} AND toUInt32(started) >= {since} AND toUInt32(started) < {until}{labels} GROUP BY id)) AS chosen USING attempt",
            fleet.local("recordings")
        );
        Query { fleet, day_filter, join_clause }
    }

    fn select<T: DeserializeOwned>(&self, columns: &str, table: &str, clauses: &str) -> Result<Vec<T>> {
        self.fleet.client.select(&format!(
            "SELECT {columns} FROM {} {} WHERE {} {clauses}",
            self.fleet.table(table),
            self.join_clause,
            self.day_filter
        ))
    }

    fn units(&self) -> Result<Vec<Unit>> {
        // An ordinary recording is added up even if it is also stored whole, for its miss curve.
        let adds_up = r#"position(meta, '"experiment":{') = 0 AND position(meta, '"memory":{') = 0"#;
        let columns = format!(
            "unit, countIf({adds_up}) AS summed, countIf({adds_up} AND windows > 0) AS with_sums, uniqExact(host) AS hosts, \
             argMax(meta, ({adds_up}, started, id)) AS newest, \
             toUInt64(max(toUInt32(started)) - min(toUInt32(started))) AS span_s"
        );
        self.select(&columns, "recordings", "GROUP BY unit")
    }

    /// The summed rows of the table `sums`, by unit.
    fn sums(&self, grain: Grain) -> Result<HashMap<u64, Vec<Sum>>> {
        #[derive(Deserialize)]
        struct Row {
            #[serde(deserialize_with = "wide")]
            unit: u64,
            level: i8,
            route: String,
            name: String,
            detail: String,
            total: f64,
            over: f64,
            #[serde(default, deserialize_with = "summed_map")]
            histogram: (Vec<u16>, Vec<u64>),
        }
        let (histogram, filter_clause) = match grain {
            Grain::HostCosts => ("", format!("AND name IN ({})", sums::COST_ROW_NAMES)),
            _ => (", sumMap(buckets, counts) AS histogram", String::new()),
        };
        let keys = "unit, level, route, name, detail";
        let mut all = HashMap::<_, Vec<_>>::new();
        for row in self.select(
            &format!("{keys}, sum(value) AS total, sum(weight) AS `over`{histogram}"),
            "sums",
            &format!("{filter_clause} GROUP BY {keys}"),
        )? {
            let Row { unit, level, route, name, detail, total, over, histogram: (buckets, counts) } = row;
            all.entry(unit).or_default().push(Sum {
                level,
                route,
                name,
                detail,
                value: total,
                weight: over,
                buckets,
                counts,
            });
        }
        Ok(all)
    }

    /// The number of the units' recordings whose sums are not on the replicas that answer. Each table is replicated on
    /// its own, so a replica may have a recording's other rows before those.
    fn count_unarrived(&self, units: &[Unit]) -> Result<u64> {
        #[derive(Deserialize)]
        struct Row {
            #[serde(deserialize_with = "wide")]
            arrived: u64,
        }
        let rows: Vec<Row> = self.select("uniqExact(attempt) AS arrived", "sums", "AND name = 'duration'")?;
        let expected: u64 = units.iter().map(|unit| unit.with_sums).sum();
        Ok(expected.saturating_sub(rows.first().map_or(0, |row| row.arrived)))
    }

    /// Fetches the stack samples of each unit, and adds them to the recording that is paired with the unit's
    /// id.
    fn add_samples(&self, recordings: &mut [(u64, &mut Recording)]) -> Result<()> {
        let units: Vec<_> = recordings.iter().map(|(unit, _)| unit.to_string()).collect();
        // Only a report has more units than the limit, and it wants the samples of all.
        let is_listed = units.len() <= MAX_NAMED_UNITS;
        let filter_clause =
            if is_listed { format!("AND unit IN ({})", units.join(", ")) } else { String::new() };
        let keys = format!("unit, {}", SampleKey::COLUMNS);
        let mut rows = HashMap::<_, Vec<SampleRow>>::new();
        for InUnit { unit, row } in self.select(
            &format!("{keys}, sum(samples) AS all_samples, sum(period) AS all_periods"),
            "samples",
            &format!("{filter_clause} GROUP BY {keys}"),
        )? {
            rows.entry(unit).or_default().push(row);
        }
        let used_stacks = format!(
            "SELECT stack FROM {} {} WHERE {} {filter_clause}",
            self.fleet.local("samples"),
            self.join_clause,
            self.day_filter
        );
        let sql = format!(
            "SELECT stack, any(frames) AS text FROM {} WHERE {} AND stack IN ({used_stacks}) GROUP BY stack",
            self.fleet.table("stacks"),
            self.day_filter
        );
        let texts = self
            .fleet
            .client
            .select(&sql)?
            .into_iter()
            .map(|text: StackRow| (text.stack, text.frames))
            .collect();
        recordings.iter_mut().try_for_each(|(unit, recording)| {
            samples::restore(rows.remove(unit).unwrap_or_default(), &texts, recording)
        })
    }

    /// The recordings that are stored whole, oldest first.
    fn whole_recordings(&self) -> Result<Vec<Recording>> {
        #[derive(Deserialize)]
        struct Row {
            whole: String,
        }
        let rows: Vec<Row> = self.select(
            "whole",
            "recordings",
            &format!("AND whole != '' ORDER BY started DESC, id DESC LIMIT {}", MAX_WHOLE_FILES + 1),
        )?;
        let mut recordings = rows
            .iter()
            .take(MAX_WHOLE_FILES)
            .rev()
            // The costs of an ordinary recording are in the sums already, so only its miss curve is wanted.
            .map(|row| push::unpack(&row.whole).map(|whole| whole.curve_as_experiment().unwrap_or(whole)))
            .collect::<Result<Vec<_>>>()?;
        if let Some(first) = recordings.first_mut().filter(|_| rows.len() > MAX_WHOLE_FILES) {
            first.meta.notes.push(format!(
                "only the newest {MAX_WHOLE_FILES} experiments are used; choose a shorter time for the others"
            ));
        }
        Ok(recordings)
    }
}

/// An empty recording for a unit. Its metadata is that of the unit's newest recording, without the labels and
/// settings that may differ between the unit's hosts.
fn merged_recording(unit: &Unit, by: Option<&str>) -> Result<Recording> {
    let mut meta: Meta = serde_json::from_str(&unit.newest)
        .context("a recording in the tables is from a later cachelens; upgrade")?;
    if unit.hosts > 1 {
        meta.labels = meta
            .all_labels()
            .into_iter()
            .filter(|(name, _)| name == "simulated" || by.is_some_and(|by| key(by) == *name))
            .collect();
        meta.host.name = format!("{} hosts", unit.hosts);
        meta.host.settings = BTreeMap::new();
    }
    if unit.summed > 1 {
        meta.labels.extend(by.and_then(|by| meta.all_labels().remove_entry(&key(by))));
        meta.containers.clear();
    }
    meta.watching = None;
    meta.merged = Some(Merged {
        recordings: unit.summed,
        hosts: unit.hosts,
        served: None,
        earlier_ns: unit.span_s.saturating_mul(1_000_000_000),
    });
    Ok(Recording { file: format!("{} recordings", unit.summed), meta, ..Recording::default() })
}

/// The SQL expression whose values tell a comparison's units apart. A confidence interval needs several units
/// on each side.
fn comparison_unit_key(sides: &[Unit]) -> String {
    if sides.iter().map(|side| side.summed).sum::<u64>() <= MAX_SEPARATE_RUNS {
        "id".into()
    } else if sides.iter().any(|side| side.hosts > 1) {
        "host".into()
    } else {
        let period_s = 1 + sides.iter().map(|side| side.span_s).max().unwrap_or(0) / PERIODS_PER_SIDE;
        format!("intDiv(toUInt32(started), {period_s})")
    }
}

impl Fleet {
    /// Returns one recording for each unit of the selection, and any that are stored whole, oldest first.
    pub fn fetch(&self, selection: &Selection, grain: Grain) -> Result<Fetched> {
        let mut query = Query::new(self, selection, if grain == Grain::HostCosts { "host" } else { "''" });
        let mut units = query.units()?;
        ensure!(
            !units.is_empty(),
            "no recording matches; check --since, --until and --where, or send some with `cachelens fleet push`"
        );
        if grain == Grain::Units {
            query = Query::new(self, selection, &comparison_unit_key(&units));
            units = query.units()?;
        }
        let shortfall = match self.replication()? {
            Replication::NotNeeded => None,
            Replication::Lacking => Some(
                "the cluster has replicas and these tables are not replicated, so recordings may be left out; run `cachelens fleet init` on every server".into(),
            ),
            Replication::Working => Some(query.count_unarrived(&units)?).filter(|&count| count > 0).map(|count| {
                format!("the costs of {count} recordings are left out, because a replica has yet to fetch them; ask again")
            }),
        };
        let (mut sums, by) = (query.sums(grain)?, selection.by.as_deref());
        let restore = |unit: &Unit| {
            let mut recording = merged_recording(unit, by)?;
            sums::restore(sums.remove(&unit.unit).unwrap_or_default(), &mut recording)?;
            Ok((unit.unit, recording))
        };
        let mut recordings =
            units.iter().filter(|unit| unit.summed > 0).map(restore).collect::<Result<Vec<_>>>()?;
        // A unit's id is a hash, so in this order the first units of each side are an unbiased sample.
        recordings.sort_by_key(|&(unit, _)| unit);
        let mut units_by_side = HashMap::new();
        let mut with_stacks: Vec<_> =
            recordings.iter_mut().map(|(unit, recording)| (*unit, recording)).collect();
        with_stacks.retain(|(_, recording)| {
            let count = units_by_side
                .entry(by.and_then(|by| recording.meta.all_labels().remove(&key(by))))
                .or_insert(0);
            *count += 1;
            grain == Grain::Groups || grain == Grain::Units && *count <= MAX_UNITS_WITH_STACKS
        });
        if !with_stacks.is_empty() {
            query.add_samples(&mut with_stacks)?;
        }
        let mut all: Vec<_> = recordings.into_iter().map(|(_, recording)| recording).collect();
        all.extend(if grain == Grain::HostCosts { Vec::new() } else { query.whole_recordings()? });
        all.sort_by_key(|recording| recording.meta.started_unix_ns);
        all.iter_mut().for_each(|recording| recording.meta.notes.extend(shortfall.clone()));
        Ok(Fetched { recordings: all, shortfall })
    }
}
