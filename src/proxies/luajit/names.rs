//! Names the Lua frames that BPF finds, by reading the target's memory once for each new address.

use super::memory::Memory;
use super::prototype::Prototype;
use super::source;
use crate::model::{Frame, FrameKind, Interner};
use std::collections::HashMap;

const MOST_TRACES: u64 = 65_536;

/// A frame on Lua's stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Callee {
    /// A Lua function, known by the address of its bytecode.
    Function(u64),
    Builtin(u64),
}

/// A callee, with the address of the instruction after its call if Lua called it.
pub type Call = (Callee, Option<u64>);

/// What is known of one process.
pub struct LuaNames {
    pid: u32,
    memory: Memory,
    frames: HashMap<Call, u32>,
    /// The calls that were inlined at each address of each trace.
    inlined: HashMap<(i32, u64), Vec<u64>>,
    /// The bytecode of the function around each instruction.
    owners: HashMap<u64, Option<u64>>,
}

impl LuaNames {
    pub fn new(pid: u32) -> LuaNames {
        let memory = Memory::open(pid);
        LuaNames { pid, memory, frames: HashMap::new(), inlined: HashMap::new(), owners: HashMap::new() }
    }

    pub fn frame(&mut self, call: Call, frames: &mut Interner<Frame>) -> u32 {
        *self.frames.entry(call).or_insert_with(|| {
            let called = || {
                let at = call.1?.checked_sub(4)?;
                Prototype::around(&self.memory, at)?.callee(&self.memory, at)
            };
            let described = |bytecode| {
                let function = Prototype::at(&self.memory, bytecode)?;
                // A stripped or built-in function has no chunk.
                let (chunk, line) =
                    (function.chunk(&self.memory).unwrap_or("=?".into()), function.first_line());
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
            let (name, module) = match call.0 {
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
        let places = self
            .inlined
            .entry((number, address))
            .or_insert_with(|| snapshot(&self.memory, traces, number, address).unwrap_or_default());
        let mut calls = Vec::new();
        let mut called_from = stack.first().and_then(|call| call.1);
        for (depth, &place) in places.iter().enumerate() {
            let inside = if depth + 1 < places.len() { place.wrapping_sub(4) } else { place };
            let owner = self
                .owners
                .entry(inside)
                .or_insert_with(|| Prototype::around(&self.memory, inside).map(|found| found.bytecode()));
            calls.extend(owner.map(|bytecode| (Callee::Function(bytecode), called_from)));
            called_from = Some(place);
        }
        // The outermost of them is the stack's own top frame, or the function that it tail-called.
        let replaced = usize::from(
            !stack.is_empty() && places.first().is_some_and(|&place| place != 0) && !calls.is_empty(),
        );
        stack.splice(..replaced, calls.into_iter().rev());
    }
}

/// The return address of each inlined call, outermost first and 0 where Lua did not make it, and then the
/// instruction at which the trace would resume.
fn snapshot(memory: &Memory, traces: u64, number: i32, address: u64) -> Option<Vec<u64>> {
    let table = memory.number(traces, 0, 8)?;
    let holding = |number: u64| {
        let trace = memory.number(table, 8 * number, 8).filter(|&trace| trace != 0)?;
        let offset = address.checked_sub(memory.number(trace, 88, 8)?)?;
        (offset < memory.number(trace, 84, 4)?).then_some((trace, offset))
    };
    // The garbage collector overwrites the running trace's number, so then every trace is searched.
    let any = || (1..memory.number(traces, 12, 4)?.min(MOST_TRACES)).find_map(holding);
    let (trace, offset) = u64::try_from(number).ok().and_then(holding).or_else(any)?;
    let snapshots = memory.read(memory.number(trace, 48, 8)?, 12 * memory.number(trace, 10, 2)?)?;
    let mut snapshots = snapshots.chunks_exact(12);
    let found = snapshots
        .clone()
        .rfind(|snapshot| u64::from(u16::from_le_bytes([snapshot[6], snapshot[7]])) <= offset)
        .or(snapshots.next())?;
    let (first, entries) = (u64::from(u32::from_le_bytes(*found.first_chunk()?)), u64::from(found[10]));
    let (map, instructions) = (memory.number(trace, 56, 8)?, memory.number(trace, 32, 8)?);
    let mut places = Vec::new();
    for index in first..first + entries {
        let entry = memory.number(map, 4 * index, 4)?;
        // A frame's link is a 64-bit constant, which follows the instruction that the entry names.
        if entry & 0x1_0000 != 0 && entry >> 24 > 1 {
            let link = memory.number(instructions, 8 * ((entry & 0xffff) + 1), 8)?;
            if link & 7 != 3 {
                places.push(if link & 3 == 0 { link } else { 0 });
            }
        }
    }
    places.push(memory.number(map, 4 * (first + entries), 8)? >> 8);
    Some(places)
}
