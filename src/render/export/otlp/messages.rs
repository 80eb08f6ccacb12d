//! Mirrors the messages of OpenTelemetry's `profiles/v1development`, with only the fields that cachelens writes. The
//! signal is in alpha, and these are its field numbers since version 1.10 of the protocol. A `u32` is an index into one of
//! the dictionary's tables, whose first entry is always an empty one.

use crate::render::export::tables::{Line, ValueType};
use prost::Message;

/// Both `ExportProfilesServiceRequest` and the `ProfilesData` of a file.
#[derive(Message)]
pub struct Request {
    #[prost(message, repeated, tag = "1")]
    pub resources: Vec<ResourceProfiles>,
    #[prost(message, required, tag = "2")]
    pub dictionary: Dictionary,
}

#[derive(Message)]
pub struct Dictionary {
    #[prost(message, repeated, tag = "1")]
    pub mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "2")]
    pub locations: Vec<Location>,
    #[prost(message, repeated, tag = "3")]
    pub functions: Vec<Function>,
    #[prost(message, repeated, tag = "4")]
    pub links: Vec<Link>,
    #[prost(string, repeated, tag = "5")]
    pub strings: Vec<String>,
    #[prost(message, repeated, tag = "6")]
    pub attributes: Vec<Attribute>,
    #[prost(message, repeated, tag = "7")]
    pub stacks: Vec<Stack>,
}

#[derive(Message)]
pub struct ResourceProfiles {
    #[prost(message, required, tag = "1")]
    pub resource: Resource,
    #[prost(message, required, tag = "2")]
    pub scope_profiles: ScopeProfiles,
}

#[derive(Message)]
pub struct Resource {
    #[prost(message, repeated, tag = "1")]
    pub attributes: Vec<KeyValue>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(message, required, tag = "2")]
    pub value: Text,
}

/// An `AnyValue` that holds a string.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Text {
    #[prost(string, required, tag = "1")]
    pub text: String,
}

#[derive(Message)]
pub struct ScopeProfiles {
    #[prost(message, required, tag = "1")]
    pub scope: Scope,
    #[prost(message, repeated, tag = "2")]
    pub profiles: Vec<Profile>,
}

#[derive(Message)]
pub struct Scope {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

#[derive(Message)]
pub struct Profile {
    #[prost(message, required, tag = "1")]
    pub sample_type: ValueType,
    #[prost(message, repeated, tag = "2")]
    pub samples: Vec<Sample>,
    #[prost(fixed64, tag = "3")]
    pub time_unix_nano: u64,
    #[prost(uint64, tag = "4")]
    pub duration_nano: u64,
    #[prost(message, optional, tag = "5")]
    pub period_type: Option<ValueType>,
    #[prost(uint64, optional, tag = "6")]
    pub period: Option<u64>,
}

#[derive(Message)]
pub struct Sample {
    #[prost(uint32, tag = "1")]
    pub stack: u32,
    #[prost(uint32, repeated, tag = "2")]
    pub attributes: Vec<u32>,
    #[prost(uint64, repeated, tag = "4")]
    pub values: Vec<u64>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Stack {
    /// The locations, leaf first.
    #[prost(uint32, repeated, tag = "1")]
    pub locations: Vec<u32>,
}

#[derive(Message)]
pub struct Mapping {
    #[prost(uint32, tag = "4")]
    pub file: u32,
    #[prost(uint32, repeated, tag = "5")]
    pub attributes: Vec<u32>,
}

#[derive(Message)]
pub struct Location {
    #[prost(uint32, tag = "1")]
    pub mapping: u32,
    #[prost(uint64, tag = "2")]
    pub address: u64,
    #[prost(message, repeated, tag = "3")]
    pub lines: Vec<Line>,
    #[prost(uint32, repeated, tag = "4")]
    pub attributes: Vec<u32>,
}

#[derive(Message)]
pub struct Function {
    #[prost(uint32, tag = "1")]
    pub name: u32,
    #[prost(uint32, tag = "3")]
    pub file: u32,
}

/// A link to a trace's span.
#[derive(Message)]
pub struct Link {
    #[prost(bytes = "vec", tag = "1")]
    pub trace_id: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub span_id: Vec<u8>,
}

/// The message `KeyValueAndUnit`.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Attribute {
    #[prost(uint32, tag = "1")]
    pub key: u32,
    #[prost(message, optional, tag = "2")]
    pub value: Option<Text>,
}
