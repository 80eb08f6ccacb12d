//! Builds the tables of strings, binaries, functions and locations that pprof and OpenTelemetry's format have in common.
//! Each entry is referred to by its index, and index 0 is an empty entry that stands for none.

use crate::analysis::Trace;
use crate::model::{Frame, FrameKind, Interner, Recording};
use crate::render::printable;
use prost::Message;

/// An executable, a library or a Lua chunk. Both fields are indices of strings.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Mapping {
    pub file: u32,
    pub build_id: u32,
}

/// Both fields are indices of strings.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: u32,
    pub file: u32,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Location {
    pub mapping: u32,
    /// For code with no name, its function's offset in the file.
    pub address: u64,
    pub line: Line,
    pub kind: Option<FrameKind>,
}

/// The message `Line`, which is the same in both formats.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Line {
    #[prost(uint32, tag = "1")]
    pub function: u32,
    /// The line's number, or 0 if that is not known.
    #[prost(uint32, tag = "2")]
    pub number: u32,
}

/// The message `ValueType`, which is the same in both formats. Both fields are indices of strings.
#[derive(Clone, Message)]
pub struct ValueType {
    #[prost(uint32, tag = "1")]
    name: u32,
    #[prost(uint32, tag = "2")]
    unit: u32,
}

pub struct Tables {
    pub strings: Interner<String>,
    pub mappings: Interner<Mapping>,
    pub functions: Interner<Function>,
    pub locations: Interner<Location>,
}

/// Makes a table that holds only its empty entry.
pub fn table<T: Clone + Default + Eq + std::hash::Hash>() -> Interner<T> {
    let mut table = Interner::default();
    table.intern(T::default());
    table
}

impl Default for Tables {
    fn default() -> Tables {
        Tables { strings: table(), mappings: table(), functions: table(), locations: table() }
    }
}

impl Tables {
    pub fn string(&mut self, text: &str) -> u32 {
        self.strings.intern(printable(text))
    }

    pub fn value_type(&mut self, name: &str, unit: &str) -> ValueType {
        ValueType { name: self.string(name), unit: self.string(unit) }
    }

    /// The mapping of a recording's module. It has no build id if the recording ran two builds under that name.
    pub fn mapping(&mut self, recording: &Recording, module: &str) -> u32 {
        let mut builds = recording.binaries.iter().filter(|binary| binary.name == module);
        let only = builds.next().filter(|_| builds.next().is_none());
        let build_id = only.map_or(0, |binary| self.string(&binary.build_id));
        let file = self.string(module);
        self.mappings.intern(Mapping { file, build_id })
    }

    fn line(&mut self, name: &str, file: &str, number: u32) -> Line {
        let function = Function { name: self.string(name), file: self.string(file) };
        Line { function: self.functions.intern(function), number }
    }

    /// The locations of the stack that a trace's samples share, leaf first. A truncated stack gets a root
    /// that says why it ends early.
    pub fn stack(&mut self, trace: &Trace) -> Vec<u32> {
        let mut locations = Vec::new();
        for (depth, frame) in trace.frames.iter().enumerate().rev() {
            let Frame { module, file, offset, kind, .. } = frame;
            let number = trace.lines.get(depth).copied().flatten().map_or(0, u32::from);
            let location = Location {
                mapping: self.mapping(trace.recording, module),
                address: offset.unwrap_or(0),
                line: self.line(&frame.label(), file.as_ref().unwrap_or(module), number),
                kind: Some(*kind),
            };
            locations.push(self.locations.intern(location));
        }
        if let Some(cut) = trace.cut {
            let line = self.line(&cut.label(), "", 0);
            locations.push(self.locations.intern(Location { line, ..Location::default() }));
        }
        locations
    }
}
