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
}

/// A function, or a place in a module that has no name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub kind: FrameKind,
    pub name: Option<String>,
    pub module: String,
    /// In the module's file. Only for a frame with no name.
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

/// Why a stack does not reach its thread's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cut {
    NoFramePointer,
}

impl Cut {
    /// The JSON key, and the reason in words.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Cut::NoFramePointer => ("no-frame-pointer", "the code keeps no frame pointer"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    /// Indices of frames, root first.
    pub frames: Vec<u32>,
    pub cut: Option<Cut>,
}

/// Numbers values in the order first seen, and hands each new one out once.
pub struct Interner<T> {
    ids: HashMap<T, u32>,
    fresh: Vec<T>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Interner { ids: HashMap::new(), fresh: Vec::new() }
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    pub fn intern(&mut self, value: T) -> u32 {
        let next = self.ids.len() as u32;
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.fresh.push(value.clone());
            next
        })
    }

    pub fn take_fresh(&mut self) -> Vec<T> {
        std::mem::take(&mut self.fresh)
    }
}
