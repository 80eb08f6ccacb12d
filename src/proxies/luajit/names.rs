//! Names the Lua frames that BPF finds, by reading the target's memory once for each new address.

use super::memory::Memory;
use super::prototype::{INSTRUCTION_BYTES, Prototype};
use super::{source, trace};
use crate::model::{Frame, FrameId, FrameKind, Interner, Pid};
use std::collections::HashMap;

/// The function that a frame on Lua's stack is running.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Callee {
    /// A Lua function, known by the address of its bytecode.
    Function(u64),
    /// A function of the standard library that is written in assembly, known by its number.
    Builtin(u64),
}

/// A frame on Lua's stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Call {
    pub callee: Callee,
    /// The address of the bytecode instruction after the call, if Lua code made it.
    pub returns_to: Option<u64>,
}

/// The cached names of one process's Lua frames.
pub struct LuaNames {
    /// When these names began to be collected.
    pub since_ns: u64,
    pid: Pid,
    memory: Memory,
    frames: HashMap<Call, FrameId>,
    /// The bytecode addresses of the inlined calls, by trace number and address in compiled code.
    inlined: HashMap<(i32, u64), Vec<u64>>,
    /// For each bytecode instruction's address, where the bytecode of the enclosing function starts.
    enclosing_functions: HashMap<u64, Option<u64>>,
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
            enclosing_functions: HashMap::new(),
        }
    }

    /// Names a call as `function (chunk:line)`, where a chunk is a unit of Lua source, usually a file.
    pub fn frame(&mut self, call: Call, frames: &mut Interner<Frame, FrameId>) -> FrameId {
        *self.frames.entry(call).or_insert_with(|| {
            // The fallback is the name by which the caller's bytecode refers to the function.
            let name_in_caller = || {
                let call_address = call.returns_to?.checked_sub(INSTRUCTION_BYTES)?;
                Prototype::containing(&self.memory, call_address)?.callee_name(&self.memory, call_address)
            };
            let name_and_chunk = |bytecode| {
                let function = Prototype::at(&self.memory, bytecode)?;
                // A stripped or built-in function has no chunk.
                let chunk = function.chunk_name(&self.memory).unwrap_or("=?".into());
                let line = function.first_line();
                let name = if function.is_main() {
                    Some("main".into())
                } else {
                    source::defined_name(self.pid, &chunk, line)
                };
                Some((
                    format!(
                        "{} ({}:{line})",
                        name.or_else(name_in_caller).unwrap_or("?".into()),
                        source::short_name(&chunk)
                    ),
                    source::short_name(&chunk),
                ))
            };
            let (name, module) = match call.callee {
                Callee::Builtin(number) => (
                    Some(format!("{} (builtin)", name_in_caller().unwrap_or(format!("#{number}")))),
                    "builtin".into(),
                ),
                Callee::Function(bytecode) => name_and_chunk(bytecode)
                    .map_or((None, "[lua]".into()), |(name, chunk)| (Some(name), chunk)),
            };
            frames.intern(Frame { kind: FrameKind::Lua, name, module, offset: None })
        })
    }

    /// Adds to `stack`, which is leaf first, the calls that a trace (a piece of JIT-compiled code) had
    /// inlined at `address`. They have no frames, so they are read from the trace's snapshot. `traces` is the
    /// address of the pointer to the table of traces.
    pub fn add_inlined_calls(&mut self, stack: &mut Vec<Call>, traces: u64, trace_number: i32, address: u64) {
        let bytecode_addresses = self.inlined.entry((trace_number, address)).or_insert_with(|| {
            trace::inlined_calls(&self.memory, traces, trace_number, address).unwrap_or_default()
        });
        let mut calls = Vec::new();
        let mut called_from = stack.first().and_then(|call| call.returns_to);
        for (depth, &bytecode_address) in bytecode_addresses.iter().enumerate() {
            // Every address but the last is a return address, so its call is one instruction earlier.
            let instruction = if depth + 1 < bytecode_addresses.len() {
                bytecode_address.wrapping_sub(INSTRUCTION_BYTES)
            } else {
                bytecode_address
            };
            let enclosing_function = self.enclosing_functions.entry(instruction).or_insert_with(|| {
                Prototype::containing(&self.memory, instruction).map(|found| found.bytecode())
            });
            calls.extend(
                enclosing_function
                    .map(|bytecode| Call { callee: Callee::Function(bytecode), returns_to: called_from }),
            );
            called_from = Some(bytecode_address);
        }
        // The outermost call replaces the stack's top frame: it is the same function, or its tail call.
        let replaced = usize::from(
            !stack.is_empty()
                && bytecode_addresses.first().is_some_and(|&bytecode_address| bytecode_address != 0)
                && !calls.is_empty(),
        );
        stack.splice(..replaced, calls.into_iter().rev());
    }
}
