//! Defines call stacks and their frames, and the interner that lets a recording store each of them once.

use super::ids::{FrameId, InstructionId};
use super::units::serde_name;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::hash::Hash;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum FrameKind {
    Native,
    Kernel,
    Lua,
}

/// What the LuaJIT VM was doing when a sample was taken.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum LuaMode {
    /// The VM was running JIT-compiled code.
    Trace,
    Interpreter,
    /// The VM was in a C function that Lua had called.
    C,
    /// The VM was collecting garbage.
    Gc,
    /// The VM was compiling a trace, or exiting from one.
    Compiler,
}

/// A stack frame: a named function, or else an offset in a module.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub kind: FrameKind,
    pub name: Option<String>,
    pub module: String,
    /// The offset in the module's file, for a frame that has no name.
    pub offset: Option<u64>,
    /// The path of the source file, where debug data or the Lua VM gives one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

impl Frame {
    /// The module of the machine code that PCRE compiles regular expressions to.
    pub const REGEX: &str = "[regex]";

    /// Makes a frame that has no offset and no source file.
    pub fn new(kind: FrameKind, name: Option<String>, module: &str) -> Frame {
        Frame { kind, name, module: module.into(), offset: None, file: None }
    }

    /// A name that is the same in two builds. It leaves out an offset, and the line at which a named Lua
    /// function is defined.
    pub fn label_across_builds(&self) -> String {
        match (&self.name, self.kind) {
            (Some(name), FrameKind::Lua) if !name.starts_with('?') => {
                name.rsplit_once(':').map_or(name.clone(), |(before_line, _)| format!("{before_line})"))
            }
            (Some(name), _) => name.clone(),
            (None, _) => format!("[{}]", self.module.trim_matches(['[', ']'])),
        }
    }

    pub fn label(&self) -> String {
        match (&self.name, self.offset) {
            (Some(name), _) => name.clone(),
            (None, Some(offset)) => format!("{}+{offset:#x}", self.module),
            (None, None) => self.module.clone(),
        }
    }
}

/// Why unwinding stopped before it reached the thread's entry point. `Truncation::meaning` explains each
/// reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Truncation {
    UnknownCode,
    NoRule,
    UnsupportedRule,
    Unreadable,
    TooDeep,
    LuaUnreadable,
}

impl Truncation {
    /// The reason's name as a JSON key.
    pub fn name(self) -> String {
        serde_name(self)
    }

    /// The text of the frame that stands for the missing ones.
    pub fn label(self) -> String {
        format!("[cut: {}]", self.name())
    }

    /// The reason in words.
    pub fn meaning(self) -> &'static str {
        match self {
            Truncation::UnknownCode => "the code is generated, or was loaded moments before",
            Truncation::NoRule => "the code has no .eh_frame entry and keeps no frame pointer",
            Truncation::UnsupportedRule => "the code's .eh_frame entry is of a rare kind",
            Truncation::Unreadable => "the stack could not be read where the table pointed",
            Truncation::TooDeep => "they have over 384 native or 128 Lua frames",
            Truncation::LuaUnreadable => "LuaJIT was in the middle of changing its stack",
        }
    }
}

/// A line of a source file, counting from 1.
pub type Line = std::num::NonZeroU32;

/// A frame, with the line that it was running if that is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub frame: FrameId,
    pub line: Option<Line>,
    /// The instruction, where it had no debug data and some may be found later.
    pub instruction: Option<InstructionId>,
}

impl From<FrameId> for Place {
    fn from(frame: FrameId) -> Place {
        Place { frame, line: None, instruction: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    /// The frames, root first.
    pub frames: Vec<FrameId>,
    /// Why the stack is truncated, or `None` if it is complete.
    pub cut: Option<Truncation>,
    /// The line that each of `frames` was running. The list ends with the last line that is known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<Option<Line>>,
    /// The instruction of each of `frames` that had no debug data. The list ends with the last such frame.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instructions: Vec<Option<InstructionId>>,
}

/// Collects the values up to the last one that is present.
fn until_last_present<T>(values: impl Iterator<Item = Option<T>>) -> Vec<Option<T>> {
    let mut values: Vec<_> = values.collect();
    values.truncate(values.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    values
}

impl Stack {
    /// Makes a stack of these places, which are given root first.
    pub fn new(places: impl IntoIterator<Item = impl Into<Place>>, cut: Option<Truncation>) -> Stack {
        let places: Vec<Place> = places.into_iter().map(Into::into).collect();
        Stack {
            frames: places.iter().map(|place| place.frame).collect(),
            cut,
            lines: until_last_present(places.iter().map(|place| place.line)),
            instructions: until_last_present(places.iter().map(|place| place.instruction)),
        }
    }

    /// The stack's places, root first.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.frames.iter().enumerate().map(|(depth, &frame)| Place {
            frame,
            line: self.lines.get(depth).copied().flatten(),
            instruction: self.instructions.get(depth).copied().flatten(),
        })
    }
}

/// Gives each distinct value an id, counting from 0 in the order first seen.
pub struct Interner<T, Id = u32> {
    ids: HashMap<T, Id>,
    /// The values first seen since the last call of `take_new`.
    fresh: Vec<T>,
    /// The number of ids that have been given out.
    count: u32,
}

impl<T, Id> Default for Interner<T, Id> {
    fn default() -> Self {
        Interner { ids: HashMap::new(), fresh: Vec::new(), count: 0 }
    }
}

impl<T: Clone + Eq + Hash, Id: Copy + From<u32>> Interner<T, Id> {
    pub fn intern(&mut self, value: T) -> Id {
        let next = Id::from(self.count);
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.fresh.push(value.clone());
            self.count += 1;
            next
        })
    }

    pub fn get(&self, value: &T) -> Option<Id> {
        self.ids.get(value).copied()
    }

    /// Returns the value's id, if it has one. The value will get a new id if it is seen again.
    pub fn forget(&mut self, value: &T) -> Option<Id> {
        self.ids.remove(value)
    }

    /// Returns the values first seen since the last call, in order of id.
    pub fn take_new(&mut self) -> Vec<T> {
        std::mem::take(&mut self.fresh)
    }
}
