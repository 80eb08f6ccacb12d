//! Names the Lua frames that BPF finds, by reading the target's memory once for each new address.

use super::memory::Memory;
use super::prototype::{INSTRUCTION_BYTES, Prototype};
use super::{source, trace};
use crate::model::{Frame, FrameId, FrameKind, Interner, Pid};
use std::collections::HashMap;

/// A frame on Lua's stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Callee {
    /// A Lua function, known by the address of its bytecode.
    Function(u64),
    /// A function of the standard library that is written in assembly, known by its number.
    Builtin(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Call {
    pub callee: Callee,
    /// The address of the bytecode instruction after the call, if Lua code made it.
    pub returns_to: Option<u64>,
}

/// What is known of one process.
pub struct LuaNames {
    /// When these names began to be collected.
    pub since_ns: u64,
    pid: Pid,
    memory: Memory,
    frames: HashMap<Call, FrameId>,
    /// The calls that were inlined at each address of each trace.
    inlined: HashMap<(i32, u64), Vec<u64>>,
    /// The bytecode of the function around each instruction.
    owners: HashMap<u64, Option<u64>>,
}

impl LuaNames {
    pub fn new(pid: Pid, since_ns: u64) -> LuaNames {
        let memory = Memory::open(pid);
        LuaNames {
            since_ns,
            pid,
            memory,
            frames: HashMap::new(),
            inlined: HashMap::new(),
            owners: HashMap::new(),
        }
    }

    pub fn frame(&mut self, call: Call, frames: &mut Interner<Frame, FrameId>) -> FrameId {
        *self.frames.entry(call).or_insert_with(|| {
            // This is the name that the caller's bytecode knows it by.
            let called = || {
                let at = call.returns_to?.checked_sub(INSTRUCTION_BYTES)?;
                Prototype::around(&self.memory, at)?.callee(&self.memory, at)
            };
            let described = |bytecode| {
                let function = Prototype::at(&self.memory, bytecode)?;
                // A stripped or built-in function has no chunk.
                let chunk = function.chunk(&self.memory).unwrap_or("=?".into());
                let line = function.first_line();
                let name = if line == 0 {
                    Some("main".into())
                } else {
                    source::defined_name(self.pid, &chunk, line)
                };
                Some((
                    format!(
                        "{} ({}:{line})",
                        name.or_else(called).unwrap_or("?".into()),
                        source::short_name(&chunk)
                    ),
                    source::short_name(&chunk),
                ))
            };
            let (name, module) = match call.callee {
                Callee::Builtin(number) => (
                    Some(format!("{} (builtin)", called().unwrap_or(format!("#{number}")))),
                    "builtin".into(),
                ),
                Callee::Function(bytecode) => {
                    described(bytecode).map_or((None, "[lua]".into()), |(name, chunk)| (Some(name), chunk))
                }
            };
            frames.intern(Frame { kind: FrameKind::Lua, name, module, offset: None })
        })
    }

    /// Compiled code keeps no frames for the calls that it inlined, so they are added from its snapshot.
    /// `stack` is leaf first. `traces` is the address of the pointer to the table of traces.
    pub fn expand(&mut self, stack: &mut Vec<Call>, traces: u64, number: i32, address: u64) {
        let places = self.inlined.entry((number, address)).or_insert_with(|| {
            trace::inlined_calls(&self.memory, traces, number, address).unwrap_or_default()
        });
        let mut calls = Vec::new();
        let mut called_from = stack.first().and_then(|call| call.returns_to);
        for (depth, &place) in places.iter().enumerate() {
            let inside = if depth + 1 < places.len() { place.wrapping_sub(INSTRUCTION_BYTES) } else { place };
            let owner = self
                .owners
                .entry(inside)
                .or_insert_with(|| Prototype::around(&self.memory, inside).map(|found| found.bytecode()));
            calls.extend(
                owner.map(|bytecode| Call { callee: Callee::Function(bytecode), returns_to: called_from }),
            );
            called_from = Some(place);
        }
        // The outermost of them is the stack's own top frame, or the function that it tail-called.
        let replaced = usize::from(
            !stack.is_empty() && places.first().is_some_and(|&place| place != 0) && !calls.is_empty(),
        );
        stack.splice(..replaced, calls.into_iter().rev());
    }
}
