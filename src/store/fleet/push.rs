//! Sends recordings to ClickHouse, so that each counts once however often it is sent and wherever a push
//! breaks off.

use super::{Fleet, Stamp, day, literal, samples, stable_hash, sums};
use crate::model::Recording;
use crate::store::{Writer, reader};
use anyhow::{Context, Result};
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};

/// The number of recordings that a push sent (`new`), and that it skipped because the server had them
/// (`known`).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pushed {
    pub new: usize,
    pub known: usize,
}

/// A row with the columns that all tables share: its day, its shard and the id of the push attempt.
#[derive(Serialize)]
struct Stamped<'s, T> {
    #[serde(flatten)]
    stamp: &'s Stamp,
    #[serde(flatten)]
    row: T,
}

/// A row of the table `recordings`.
#[derive(Serialize)]
struct RecordingRow<'r> {
    id: &'r str,
    started: u32,
    /// The recording's length in windows, each of which is about a second.
    windows: usize,
    host: &'r str,
    /// The proxy and the hardware, as JSON. Recordings of different kinds are never added together.
    kind: String,
    label_names: Vec<String>,
    label_values: Vec<String>,
    meta: String,
    /// The whole file in base64, if it has results that can't be added up: an experiment, a miss curve or those of
    /// `host --measure`. The string is empty for any other recording.
    whole: String,
}

/// The lines of JSON for each table.
#[derive(Default)]
struct Rows {
    stacks: Vec<u8>,
    samples: Vec<u8>,
    sums: Vec<u8>,
    recordings: Vec<u8>,
}

fn append<T: Serialize>(to: &mut Vec<u8>, stamp: &Stamp, rows: impl IntoIterator<Item = T>) -> Result<()> {
    rows.into_iter().try_for_each(|row| {
        serde_json::to_writer(&mut *to, &Stamped { stamp, row }).map(|()| to.push(b'\n'))
    })?;
    Ok(())
}

/// Encodes a recording as a file in base64, for the column `whole`.
fn pack(recording: &Recording) -> Result<String> {
    Ok(BASE64_STANDARD.encode(Writer::whole(recording.clone())?))
}

/// Decodes a recording from the column `whole`.
pub(super) fn unpack(text: &str) -> Result<Recording> {
    let recording =
        reader::parse(&BASE64_STANDARD.decode(text)?[..]).context("can't read a recording in the tables")?;
    Ok(Recording { file: recording.meta.id.clone(), ..recording })
}

fn recording_row(recording: &Recording, store_whole_file: bool) -> Result<RecordingRow<'_>> {
    let (meta, host) = (&recording.meta, &recording.meta.host);
    let program = meta.known_proxy().is_none().then_some(&meta.program);
    let hardware = host.generation.is_none().then_some((&host.cpu, &host.microarchitecture));
    let (label_names, label_values) = meta.all_labels().into_iter().unzip();
    Ok(RecordingRow {
        id: &meta.id,
        started: (meta.started_unix_ns / 1_000_000_000).try_into().unwrap_or(u32::MAX),
        windows: recording.windows.len(),
        host: &host.name,
        kind: serde_json::to_string(&(&meta.proxy, program, &host.generation, hardware))?,
        label_names,
        label_values,
        meta: serde_json::to_string(meta)?,
        whole: if store_whole_file { pack(recording)? } else { String::new() },
    })
}

impl Fleet {
    /// Makes one attempt to send the recordings. One that has grown since it was last sent replaces the
    /// shorter version.
    pub fn push(&self, recordings: &[Recording]) -> Result<Pushed> {
        #[derive(Deserialize)]
        struct Known {
            id: String,
            /// The most windows in any version of the recording that the server has.
            most: usize,
        }
        let sql_list = |items: HashSet<String>| Vec::from_iter(items).join(", ");
        let days = sql_list(
            recordings
                .iter()
                .map(|recording| format!("'{}'", day(recording.meta.started_unix_ns / 1_000_000_000)))
                .collect(),
        );
        let ids = sql_list(recordings.iter().map(|recording| literal(&recording.meta.id)).collect());
        let sql = format!(
            "SELECT id, max(windows) AS most FROM {} WHERE day IN ({days}) AND id IN ({ids}) GROUP BY id",
            self.table("recordings")
        );
        let known: HashMap<_, _> =
            self.client.select(&sql)?.into_iter().map(|known: Known| (known.id, known.most)).collect();

        let (mut rows, mut sent) = (Rows::default(), 0);
        for recording in recordings
            .iter()
            .filter(|recording| known.get(&recording.meta.id) < Some(&recording.windows.len()))
        {
            let meta = &recording.meta;
            let stamp = Stamp {
                day: day(meta.started_unix_ns / 1_000_000_000),
                shard: stable_hash(&meta.id) as u32,
                attempt: stable_hash(&crate::model::Meta::fresh().id),
            };
            let adds_up = meta.experiment.is_none() && meta.memory.is_none();
            let store_whole_file = !adds_up || meta.watching.is_some();
            if adds_up {
                let (samples, stacks) = samples::to_rows(recording);
                append(&mut rows.stacks, &stamp, stacks)?;
                append(&mut rows.samples, &stamp, samples)?;
                append(&mut rows.sums, &stamp, sums::to_rows(recording))?;
            }
            append(&mut rows.recordings, &stamp, [recording_row(recording, store_whole_file)?])?;
            sent += 1;
        }
        // A recording counts only once it is in `recordings`, so that table is filled last.
        let Rows { stacks, samples, sums, recordings: recording_rows } = rows;
        let tables =
            [("stacks", stacks), ("samples", samples), ("sums", sums), ("recordings", recording_rows)];
        // Each insert makes a data part on disk. A server with asynchronous inserts gathers those of many
        // hosts into one part, and answers once that is written.
        let can_gather = sent > 0
            && self.client.finds("SELECT name FROM system.settings WHERE name = 'wait_for_async_insert'")?;
        let settings = if can_gather { " SETTINGS async_insert = 1, wait_for_async_insert = 1" } else { "" };
        for (table, rows) in tables.iter().filter(|(_, rows)| !rows.is_empty()) {
            self.client
                .insert(&format!("INSERT INTO {}{settings} FORMAT JSONEachRow", self.table(table)), rows)?;
        }
        Ok(Pushed { new: sent, known: recordings.len() - sent })
    }
}
