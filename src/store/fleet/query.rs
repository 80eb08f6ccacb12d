//! Has the server add recordings up, and returns each sum as a recording with totals in place of windows.

use super::samples::{self, Kind, Samples, StackText};
use super::sums::{self, Sum};
use super::{Fleet, day, literal, push};
use crate::model::units::key;
use crate::model::{Merged, Meta, Recording};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, HashMap};

/// The newest this many recordings of experiments are fetched.
const MOST_WHOLE: usize = 100;
/// A comparison of up to this many recordings keeps them apart.
const MOST_RUNS: u64 = 200;
/// With more, and one host a side, a side's recordings are added up in about this many periods of equal length.
const PERIODS: u64 = 20;
/// On each side of a comparison, this many runs or hosts give their stacks.
const MOST_WITH_STACKS: usize = 32;

#[derive(Clone, Default)]
pub struct Selection {
    /// The range of times at which a recording began, in seconds since 1970.
    pub since: Option<u64>,
    pub until: Option<u64>,
    /// A label that is named twice may have either value.
    pub labels: Vec<(String, String)>,
    pub by: Option<String>,
}

/// What a query keeps apart, beside the proxy, the generation and the label `by`.
#[derive(Clone, Copy, PartialEq)]
pub enum Grain {
    Groups,
    /// Runs or hosts.
    Units,
    /// Hosts, with only their requests' CPU time.
    HostCosts,
}

/// A set of recordings that the server adds up into one. It is known by a hash of what they have in common.
#[derive(Deserialize)]
struct Unit {
    unit: u64,
    /// The number of its recordings that add up, which experiments do not.
    summed: u64,
    hosts: usize,
    /// The description of its newest recording, as JSON.
    newest: String,
    /// The seconds from the start of its first recording to the start of its last.
    span_s: u64,
}

#[derive(Deserialize)]
struct InUnit<T> {
    unit: u64,
    #[serde(flatten)]
    row: T,
}

/// The SQL for a label's value.
fn label(name: &str) -> String {
    format!("label_values[indexOf(label_names, {})]", literal(&key(name)))
}

/// One selection, whose recordings are each given a unit.
struct Query<'f> {
    fleet: &'f Fleet,
    days: String,
    /// The attempt that counts for each recording, and its unit. It runs on each shard, beside that shard's rows.
    chosen: String,
}

impl<'f> Query<'f> {
    /// `apart` is the SQL for what else keeps units apart, beside their kind and the label `by`.
    fn new(fleet: &'f Fleet, selection: &Selection, apart: &str) -> Query<'f> {
        let since = selection.since.unwrap_or(0);
        let until = selection.until.unwrap_or(u64::MAX).min(u32::MAX.into());
        let days =
            format!("day >= '{}' AND day <= '{}'", day(since.max(86_400)), day(until.min(4_000_000_000)));
        let mut values = BTreeMap::<_, Vec<_>>::new();
        selection
            .labels
            .iter()
            .for_each(|(name, value)| values.entry(label(name)).or_default().push(literal(value)));
        let labels: String =
            values.iter().map(|(label, values)| format!(" AND {label} IN ({})", values.join(", "))).collect();
        let by = selection.by.as_deref().map_or("''".into(), label);
        let chosen = format!(
            "ALL INNER JOIN (SELECT best AS attempt, unit FROM (SELECT argMax(attempt, (windows, attempt)) AS best, any(cityHash64(kind, {by}, {apart})) AS unit \
             FROM {} WHERE {days} AND toUInt32(started) >= {since} AND toUInt32(started) < {until}{labels} GROUP BY id)) AS chosen USING attempt",
            fleet.local("recordings")
        );
        Query { fleet, days, chosen }
    }

    fn select<T: DeserializeOwned>(&self, columns: &str, table: &str, rest: &str) -> Result<Vec<T>> {
        self.fleet.client.select(&format!(
            "SELECT {columns} FROM {} {} WHERE {} {rest}",
            self.fleet.table(table),
            self.chosen,
            self.days
        ))
    }

    fn units(&self) -> Result<Vec<Unit>> {
        let columns = "unit, countIf(whole = '') AS summed, uniqExact(host) AS hosts, argMax(meta, (whole = '', started, id)) AS newest, \
             toUInt64(max(toUInt32(started)) - min(toUInt32(started))) AS span_s";
        self.select(columns, "recordings", "GROUP BY unit")
    }

    fn sums(&self, grain: Grain) -> Result<HashMap<u64, Vec<Sum>>> {
        #[derive(Deserialize)]
        struct Row {
            unit: u64,
            level: i8,
            route: String,
            name: String,
            detail: String,
            total: f64,
            over: f64,
            #[serde(default)]
            histogram: (Vec<u16>, Vec<u64>),
        }
        let (histogram, only) = match grain {
            Grain::HostCosts => ("", format!("AND name IN ({})", sums::COST_NAMES)),
            _ => (", sumMap(buckets, counts) AS histogram", String::new()),
        };
        let keys = "unit, level, route, name, detail";
        let mut all = HashMap::<_, Vec<_>>::new();
        for row in self.select(
            &format!("{keys}, sum(value) AS total, sum(weight) AS `over`{histogram}"),
            "sums",
            &format!("{only} GROUP BY {keys}"),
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

    fn add_samples(&self, recordings: &mut [(u64, &mut Recording)]) -> Result<()> {
        let units: Vec<_> = recordings.iter().map(|(unit, _)| unit.to_string()).collect();
        let only = format!("AND unit IN ({})", units.join(", "));
        let keys = format!("unit, {}", Kind::COLUMNS);
        let mut rows = HashMap::<_, Vec<Samples>>::new();
        for InUnit { unit, row } in self.select(
            &format!("{keys}, sum(samples) AS all_samples, sum(period) AS all_periods"),
            "samples",
            &format!("{only} GROUP BY {keys}"),
        )? {
            rows.entry(unit).or_default().push(row);
        }
        let used = format!(
            "SELECT stack FROM {} {} WHERE {} {only}",
            self.fleet.local("samples"),
            self.chosen,
            self.days
        );
        let sql = format!(
            "SELECT stack, any(frames) AS text FROM {} WHERE {} AND stack IN ({used}) GROUP BY stack",
            self.fleet.table("stacks"),
            self.days
        );
        let texts = self
            .fleet
            .client
            .select(&sql)?
            .into_iter()
            .map(|text: StackText| (text.stack, text.frames))
            .collect();
        recordings.iter_mut().try_for_each(|(unit, recording)| {
            samples::restore(rows.remove(unit).unwrap_or_default(), &texts, recording)
        })
    }

    /// The recordings that are stored whole, oldest first.
    fn whole(&self) -> Result<Vec<Recording>> {
        #[derive(Deserialize)]
        struct Row {
            whole: String,
        }
        let rows: Vec<Row> = self.select(
            "whole",
            "recordings",
            &format!("AND whole != '' ORDER BY started DESC, id DESC LIMIT {}", MOST_WHOLE + 1),
        )?;
        let mut recordings = rows
            .iter()
            .take(MOST_WHOLE)
            .rev()
            .map(|row| push::unpack(&row.whole))
            .collect::<Result<Vec<_>>>()?;
        if let Some(first) = recordings.first_mut().filter(|_| rows.len() > MOST_WHOLE) {
            first.meta.notes.push(format!(
                "only the newest {MOST_WHOLE} experiments are used; choose a shorter time for the others"
            ));
        }
        Ok(recordings)
    }
}

/// The newest recording's description, without what need not hold for the others.
fn merged(unit: &Unit, by: Option<&str>) -> Result<Recording> {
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
    meta.merged = Some(Merged { recordings: unit.summed, hosts: unit.hosts, served: None });
    Ok(Recording { file: format!("{} recordings", unit.summed), meta, ..Recording::default() })
}

/// The SQL whose values tell a comparison's units apart. An interval needs several units on a side.
fn units_of_comparison(sides: &[Unit]) -> String {
    if sides.iter().map(|side| side.summed).sum::<u64>() <= MOST_RUNS {
        "id".into()
    } else if sides.iter().any(|side| side.hosts > 1) {
        "host".into()
    } else {
        let period_s = 1 + sides.iter().map(|side| side.span_s).max().unwrap_or(0) / PERIODS;
        format!("intDiv(toUInt32(started), {period_s})")
    }
}

impl Fleet {
    pub fn fetch(&self, selection: &Selection, grain: Grain) -> Result<Vec<Recording>> {
        let mut query = Query::new(self, selection, if grain == Grain::HostCosts { "host" } else { "''" });
        let mut units = query.units()?;
        ensure!(
            !units.is_empty(),
            "no recording matches; check --since, --until and --where, or send some with `cachelens fleet push`"
        );
        if grain == Grain::Units {
            query = Query::new(self, selection, &units_of_comparison(&units));
            units = query.units()?;
        }
        let (mut sums, by) = (query.sums(grain)?, selection.by.as_deref());
        let restore = |unit: &Unit| {
            let mut recording = merged(unit, by)?;
            sums::restore(sums.remove(&unit.unit).unwrap_or_default(), &mut recording)?;
            Ok((unit.unit, recording))
        };
        let mut recordings =
            units.iter().filter(|unit| unit.summed > 0).map(restore).collect::<Result<Vec<_>>>()?;
        // In the order of their hashes, the first of each side are a fair choice.
        recordings.sort_by_key(|&(unit, _)| unit);
        let mut seen = HashMap::new();
        let mut wanted: Vec<_> = recordings.iter_mut().map(|(unit, recording)| (*unit, recording)).collect();
        wanted.retain(|(_, recording)| {
            let count =
                seen.entry(by.and_then(|by| recording.meta.all_labels().remove(&key(by)))).or_insert(0);
            *count += 1;
            grain == Grain::Groups || grain == Grain::Units && *count <= MOST_WITH_STACKS
        });
        if !wanted.is_empty() {
            query.add_samples(&mut wanted)?;
        }
        let mut all: Vec<_> = recordings.into_iter().map(|(_, recording)| recording).collect();
        all.extend(if grain == Grain::HostCosts { Vec::new() } else { query.whole()? });
        all.sort_by_key(|recording| recording.meta.started_unix_ns);
        Ok(all)
    }
}
