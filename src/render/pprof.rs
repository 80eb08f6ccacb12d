//! Exports a profile in pprof's format, a gzipped protocol buffer. The structs mirror the messages of pprof's
//! `profile.proto`, with only the fields that cachelens writes. A name is an index into the string table.

use super::{flamegraph, printable};
use crate::analysis::Profile;
use crate::model::{Event, Frame, Interner};
use flate2::write::GzEncoder;
use prost::Message;
use std::io::{self, Write};

#[derive(Message)]
struct ProfileMessage {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<Pair>,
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
}

/// Stands for three messages that have the same encoding: `ValueType` (a type and its unit), `Label` (a key
/// and its value) and `Line` (a function's id and a line number).
#[derive(Clone, Message)]
struct Pair {
    #[prost(uint64, tag = "1")]
    first: u64,
    #[prost(uint64, tag = "2")]
    second: u64,
}

#[derive(Message)]
struct Sample {
    /// The ids of the stack's locations, leaf first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Pair>,
}

/// The profile's one mapping. It declares that functions are already named, so that pprof looks for no
/// binary.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Pair>,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

pub fn export(profile: &Profile) -> io::Result<Vec<u8>> {
    let mut strings = Interner::<String>::default();
    let mut function_ids = Interner::<_>::default();
    let mut intern = |text: &str| u64::from(strings.intern(printable(text)));
    // pprof requires the string table to start with the empty string.
    intern("");
    let name = if profile.event.name == Event::CPU_TIME { "cpu" } else { &profile.event.name };
    let unit = match flamegraph::unit(profile) {
        "ns" => "nanoseconds",
        "cycles" => "cycles",
        _ => "count",
    };
    let sample_types = [("samples", "count"), (name, unit)]
        .map(|(name, unit)| Pair { first: intern(name), second: intern(unit) });
    let mut samples = Vec::new();
    for trace in &profile.traces {
        // A truncated stack gets a root frame that says why it ends early.
        let cut = trace.cut.map(|cut| (format!("[cut: {}]", cut.name()), ""));
        let frames =
            trace.frames.iter().rev().map(|frame: &&Frame| (frame.label(), frame.module.as_str())).chain(cut);
        let locations = frames
            .map(|(name, module)| u64::from(function_ids.intern((intern(&name), intern(module)))) + 1)
            .collect();
        let labels = [("thread", Some(trace.thread)), ("route", trace.route)];
        let labels = labels
            .iter()
            .filter_map(|&(key, value)| Some(Pair { first: intern(key), second: intern(value?) }));
        samples.push(Sample {
            locations,
            values: vec![trace.samples, trace.weight],
            labels: labels.collect(),
        });
    }
    let functions: Vec<_> =
        (1..).zip(function_ids.take_new()).map(|(id, (name, file))| Function { id, name, file }).collect();
    let location = |function: &Function| Location {
        id: function.id,
        mapping: 1,
        lines: vec![Pair { first: function.id, second: 0 }],
    };
    let message = ProfileMessage {
        sample_types: sample_types.into(),
        samples,
        mappings: vec![Mapping { id: 1, has_functions: true }],
        locations: functions.iter().map(location).collect(),
        functions,
        strings: strings.take_new(),
    };
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(&message.encode_to_vec())?;
    gzip.finish()
}
