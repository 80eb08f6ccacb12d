//! Defines call stacks and their frames, and the interner that lets a recording store each of them once.

use super::ids::FrameId;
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
}

impl Frame {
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

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    /// The frames, root first.
    pub frames: Vec<FrameId>,
    /// Why the stack is truncated, or `None` if it is complete.
    pub cut: Option<Truncation>,
}

/// Gives each distinct value an id, counting from 0 in the order first seen.
pub struct Interner<T, Id = u32> {
    ids: HashMap<T, Id>,
    /// The values first seen since the last call of `take_new`.
    fresh: Vec<T>,
}

impl<T, Id> Default for Interner<T, Id> {
    fn default() -> Self {
        Interner { ids: HashMap::new(), fresh: Vec::new() }
    }
}

impl<T: Clone + Eq + Hash, Id: Copy + From<u32>> Interner<T, Id> {
    pub fn intern(&mut self, value: T) -> Id {
        let next = Id::from(self.ids.len() as u32);
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.fresh.push(value.clone());
            next
        })
    }

    /// Returns the values first seen since the last call, in order of id.
    pub fn take_new(&mut self) -> Vec<T> {
        std::mem::take(&mut self.fresh)
    }
}
