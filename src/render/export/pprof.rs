//! Exports a profile in pprof's format, a gzipped protocol buffer. The structs mirror the messages of pprof's
//! `profile.proto`, with only the fields that cachelens writes. A name is an index into the string table.

use super::Measure;
use super::tables::{Line, Tables, ValueType};
use crate::analysis::{Profile, TimeRange};
use prost::Message;
use std::io;

#[derive(Message)]
struct ProfileMessage {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, optional, tag = "12")]
    period: Option<u64>,
}

#[derive(Message)]
struct Sample {
    /// The ids of the stack's locations, leaf first.
    #[prost(uint32, repeated, tag = "1")]
    locations: Vec<u32>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint32, tag = "1")]
    key: u32,
    #[prost(uint32, tag = "2")]
    value: u32,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(uint32, tag = "5")]
    file: u32,
    #[prost(uint32, tag = "6")]
    build_id: u32,
    /// Each mapping declares that its functions are named already, so that pprof looks for no binary.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(uint32, tag = "2")]
    mapping: u32,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Function {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(uint32, tag = "2")]
    name: u32,
    #[prost(uint32, tag = "4")]
    file: u32,
}

/// A table's entries with their indices, which are pprof's ids. pprof has no entry for the id 0.
fn with_ids<T>(entries: Vec<T>) -> impl Iterator<Item = (u32, T)> {
    (0..).zip(entries).skip(1)
}

pub fn export(profile: &Profile, time: TimeRange) -> io::Result<Vec<u8>> {
    let (mut tables, measure) = (Tables::default(), Measure::of(profile));
    // pprof takes the first mapping for the program.
    if let Some(first) = profile.traces.first() {
        tables.mapping(first.recording, &first.recording.meta.program);
    }
    let mut samples = Vec::new();
    for trace in &profile.traces {
        let labels = [("thread", Some(trace.thread)), ("route", trace.route)];
        let labels = labels.iter().filter_map(|&(key, value)| Some((key, value?)));
        samples.push(Sample {
            locations: tables.stack(trace),
            values: vec![trace.samples, trace.weight],
            labels: labels
                .map(|(key, value)| Label { key: tables.string(key), value: tables.string(value) })
                .collect(),
        });
    }
    let weight_type = tables.value_type(measure.name, measure.unit);
    let message = ProfileMessage {
        sample_types: vec![tables.value_type("samples", "count"), weight_type.clone()],
        samples,
        mappings: with_ids(tables.mappings.take_new())
            .map(|(id, entry)| Mapping {
                id,
                file: entry.file,
                build_id: entry.build_id,
                has_functions: true,
            })
            .collect(),
        locations: with_ids(tables.locations.take_new())
            .map(|(id, entry)| Location {
                id,
                mapping: entry.mapping,
                address: entry.address,
                lines: vec![entry.line],
            })
            .collect(),
        functions: with_ids(tables.functions.take_new())
            .map(|(id, entry)| Function { id, name: entry.name, file: entry.file })
            .collect(),
        strings: tables.strings.take_new(),
        time_nanos: time.start_unix_ns,
        duration_nanos: time.duration_ns,
        period_type: measure.period.map(|_| weight_type),
        period: measure.period,
    };
    super::gzip(&message.encode_to_vec())
}
