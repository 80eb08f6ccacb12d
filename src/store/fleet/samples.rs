//! Converts a recording's stack samples into rows of the ClickHouse tables `samples` and `stacks`, which the
//! server can add up across recordings, and converts the summed rows back into samples.

use super::client::wide;
use super::stable_hash;
use super::sums::intern_route;
use crate::model::units::serde_name;
use crate::model::{
    Access, EventId, EventUse, Frame, FrameId, FrameKind, Interner, Recording, Sample, Stack, StackId,
    Truncation,
};
use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

/// The columns by which samples are grouped into rows. Where the samples have no value, a string is empty and
/// the latency is -1.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SampleKey {
    event: String,
    route: String,
    thread: String,
    /// The hash of the stack, which is its key in the table `stacks`.
    #[serde(deserialize_with = "wide")]
    stack: u64,
    /// What the LuaJIT VM was doing.
    lua: String,
    /// The level of cache or memory that served the sampled load.
    source: String,
    #[serde(deserialize_with = "wide")]
    latency: i64,
    /// The name of the mapping that holds the sampled data address.
    region: String,
}

impl SampleKey {
    pub const COLUMNS: &str = "event, route, thread, stack, lua, source, latency, region";
}

/// One row of the table `samples`: the number of samples with one key, and the sum of their periods. The
/// aliases are the names that a query gives to the sums.
#[derive(Serialize, Deserialize)]
pub struct SampleRow {
    #[serde(flatten)]
    kind: SampleKey,
    #[serde(alias = "all_samples", deserialize_with = "wide")]
    samples: u64,
    #[serde(alias = "all_periods")]
    period: f64,
}

/// One row of the table `stacks`.
#[derive(Serialize, Deserialize)]
pub struct StackRow {
    /// The hash of `frames`.
    #[serde(deserialize_with = "wide")]
    pub stack: u64,
    /// `StoredStack`, as JSON.
    #[serde(alias = "text")]
    pub frames: String,
}

/// A stack as the table stores it: why it is truncated, if it is, and each frame's kind, name, module and
/// offset. Tuples keep the JSON short.
type StoredStack = (Option<Truncation>, Vec<(FrameKind, Option<String>, String, Option<u64>)>);

fn from_serde_name<T: DeserializeOwned>(word: String) -> Option<T> {
    serde_json::from_value(word.into()).ok()
}

pub fn to_rows(recording: &Recording) -> (Vec<SampleRow>, Vec<StackRow>) {
    let text = |stack: &Stack| {
        let frames = stack.frames.iter().map(|&frame| recording.frames[frame].clone());
        let frames: StoredStack =
            (stack.cut, frames.map(|frame| (frame.kind, frame.name, frame.module, frame.offset)).collect());
        let frames = serde_json::to_string(&frames).unwrap_or_default();
        StackRow { stack: stable_hash(&frames), frames }
    };
    let mut stacks = recording.stacks.iter().map(text).collect::<Vec<_>>();
    let mut sums = BTreeMap::<_, (u64, f64)>::new();
    // Samples that hardware watchpoints took are left out. They belong to the cache miss curve, which is read
    // from the stored file and not from these rows.
    for sample in
        recording.samples.iter().filter(|sample| recording.event_of(sample).usage != EventUse::Experiment)
    {
        let access = sample.access.unwrap_or_default();
        let kind = SampleKey {
            event: recording.event_of(sample).name.clone(),
            route: recording.route_of(sample).unwrap_or_default().into(),
            thread: recording.threads[sample.thread as usize].clone(),
            stack: stacks[sample.stack.0 as usize].stack,
            lua: serde_name(sample.lua),
            source: serde_name(access.source),
            latency: access.latency.map_or(-1, Into::into),
            region: access.region.map_or(String::new(), |region| recording.regions[region as usize].clone()),
        };
        let (samples, period) = sums.entry(kind).or_default();
        *samples += sample.count();
        *period += sample.period as f64;
    }
    // The table keeps no source lines, so stacks that differ only in those share a row.
    stacks.sort_by_key(|row| row.stack);
    stacks.dedup_by_key(|row| row.stack);
    (sums.into_iter().map(|(kind, (samples, period))| SampleRow { kind, samples, period }).collect(), stacks)
}

/// Fills in the samples of `into`, which must already have its events. `stack_json` holds each stack's
/// frames, by the stack's hash.
pub fn restore(
    mut rows: Vec<SampleRow>,
    stack_json: &HashMap<u64, String>,
    into: &mut Recording,
) -> Result<()> {
    let mut frames = Interner::<Frame, FrameId>::default();
    let mut threads = Interner::default();
    let mut regions = Interner::default();
    let mut stacks = HashMap::new();
    rows.sort_by(|a, b| a.kind.cmp(&b.kind));
    for SampleRow { kind, samples, period } in rows {
        ensure!(
            period < i64::MAX as f64,
            "the samples add up to over 250 years; choose a shorter time, or fewer hosts with --where"
        );
        let event = into
            .meta
            .events
            .iter()
            .position(|event| event.name == kind.event && event.usage == EventUse::Sampled);
        let (Some(event), Some(text)) = (event, stack_json.get(&kind.stack)) else {
            anyhow::bail!("the tables changed during the query; run it again");
        };
        if let Entry::Vacant(entry) = stacks.entry(kind.stack) {
            let (cut, stored_frames): StoredStack =
                serde_json::from_str(text).context("a stack in the tables is damaged")?;
            let frame_ids = stored_frames.into_iter().map(|(kind, name, module, offset)| {
                frames.intern(Frame { kind, name, module, offset, file: None })
            });
            entry.insert(StackId(into.stacks.len() as u32));
            into.stacks.push(Stack::new(frame_ids, cut));
        }
        let region = Some(kind.region).filter(|name| !name.is_empty()).map(|name| regions.intern(name));
        let access = Access {
            address: None,
            latency: kind.latency.try_into().ok(),
            source: from_serde_name(kind.source),
            region,
        };
        into.samples.push(Sample {
            thread: threads.intern(kind.thread),
            route: (!kind.route.is_empty()).then(|| intern_route(&mut into.routes, &kind.route)),
            event: EventId(event as u32),
            period: period as u64,
            stack: stacks[&kind.stack],
            access: Some(access).filter(|access| *access != Access::default()),
            lua: from_serde_name(kind.lua),
            others: samples.saturating_sub(1),
            ..Sample::default()
        });
    }
    into.frames = frames.take_new();
    into.threads = threads.take_new();
    into.regions = regions.take_new();
    Ok(())
}
