//! Names the Lua frames that BPF finds. Each comes with its chunk (its unit of source) and line. Its name is
//! read from the source file or from its caller's bytecode, and the calls that it inlined from its trace.
//!
//! The target's memory may have been reused since the sample. So what is read there is used only if the
//! function that BPF saw is still in its place, both before and after the reading.

use super::definition::{Callee, Chunks, Definition};
use super::memory::Memory;
use super::prototype::{INSTRUCTION_BYTES, Prototype};
use super::source;
use super::trace::{self, TracePosition};
use crate::model::{Frame, FrameId, FrameKind, Interner, Line, Pid};
use std::collections::HashMap;

/// A frame on Lua's stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Call {
    pub callee: Callee,
    /// The address of the bytecode instruction after the call, if Lua code made it.
    pub returns_to: Option<u64>,
    /// The address of the bytecode instruction that the function was running, if BPF could tell.
    pub running: Option<u64>,
}

/// A function that BPF saw, and the address of its bytecode at that time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sighting {
    pub function: Callee,
    pub bytecode: u64,
}

/// A function that a trace was running, and the address of the bytecode instruction that it was at.
#[derive(Clone, Copy)]
struct Inlined {
    function: Option<Callee>,
    instruction: u64,
}

/// The cached names of one process's Lua frames.
pub struct LuaNames {
    /// When these names began to be collected.
    pub since_ns: u64,
    pid: Pid,
    memory: Memory,
    /// The frames, by function, return address and caller.
    frames: HashMap<(Callee, Option<u64>, Option<Callee>), FrameId>,
    /// The source lines, by function and instruction.
    lines: HashMap<(Callee, u64), Option<Line>>,
    source_names: HashMap<Definition, Option<String>>,
    /// The functions that were running at each place in a trace, outermost first.
    inlined: HashMap<(Sighting, TracePosition), Vec<Inlined>>,
}

impl LuaNames {
    pub fn new(pid: Pid, since_ns: u64) -> LuaNames {
        LuaNames {
            since_ns,
            pid,
            memory: Memory::open(pid),
            frames: HashMap::new(),
            lines: HashMap::new(),
            source_names: HashMap::new(),
            inlined: HashMap::new(),
        }
    }

    /// Names a call as `function (chunk:line)`. `caller` is the function of the next frame on Lua's stack.
    pub fn frame(
        &mut self,
        call: Call,
        caller: Option<Callee>,
        chunks: &mut Chunks,
        frames: &mut Interner<Frame, FrameId>,
    ) -> FrameId {
        let key = (call.callee, call.returns_to, caller);
        if let Some(&known) = self.frames.get(&key) {
            return known;
        }
        let frame = match call.callee {
            Callee::Builtin(number) => {
                let name =
                    self.name_in_caller(call, caller, chunks).or(number.map(|number| format!("#{number}")));
                Frame::new(
                    FrameKind::Lua,
                    Some(format!("{} (builtin)", name.unwrap_or("?".into()))),
                    "builtin",
                )
            }
            Callee::Function(definition) => {
                let name = self.name_in_source(definition, chunks);
                let name = name.or_else(|| self.name_in_caller(call, caller, chunks)).unwrap_or("?".into());
                let chunk = chunks.name(definition.chunk);
                let module = source::short_name(chunk);
                let name = format!("{name} ({module}:{})", definition.line);
                let file = chunk.strip_prefix('@').map(Into::into);
                Frame { file, ..Frame::new(FrameKind::Lua, Some(name), &module) }
            }
        };
        *self.frames.entry(key).or_insert(frames.intern(frame))
    }

    /// The line that a call was running. An instruction that is not the function's own gives none.
    pub fn line(&mut self, call: Call, chunks: &mut Chunks) -> Option<Line> {
        let (Callee::Function(_), Some(instruction)) = (call.callee, call.running) else { return None };
        *self.lines.entry((call.callee, instruction)).or_insert_with(|| {
            let prototype = Prototype::containing(&self.memory, instruction)?;
            (chunks.identify(&prototype, &self.memory)? == call.callee).then_some(())?;
            prototype.line_of(instruction)
        })
    }

    fn name_in_source(&mut self, definition: Definition, chunks: &Chunks) -> Option<String> {
        if definition.is_main {
            return Some("main".into());
        }
        let read = || source::defined_name(self.pid, chunks.name(definition.chunk), definition.line);
        self.source_names.entry(definition).or_insert_with(read).clone()
    }

    /// The name by which the caller's bytecode refers to the function.
    fn name_in_caller(&self, call: Call, caller: Option<Callee>, chunks: &mut Chunks) -> Option<String> {
        let call_address = call.returns_to?.checked_sub(INSTRUCTION_BYTES)?;
        let prototype = Prototype::containing(&self.memory, call_address)?;
        let sighting = Sighting { function: caller?, bytecode: prototype.bytecode() };
        (chunks.identify(&prototype, &self.memory) == caller).then_some(())?;
        prototype.callee_name(&self.memory, call_address).filter(|_| self.is_in_place(sighting, chunks))
    }

    fn is_in_place(&self, sighting: Sighting, chunks: &mut Chunks) -> bool {
        let prototype = Prototype::at(&self.memory, sighting.bytecode);
        prototype.and_then(|found| chunks.identify(&found, &self.memory)) == Some(sighting.function)
    }

    /// Adds to `stack`, which is leaf first, the calls that a trace (a piece of JIT-compiled code) had
    /// inlined. They have no frames, so they are read from the trace's snapshot. `innermost` is the stack's
    /// innermost Lua function.
    pub fn add_inlined_calls(
        &mut self,
        stack: &mut Vec<Call>,
        innermost: Sighting,
        position: TracePosition,
        chunks: &mut Chunks,
    ) {
        let key = (innermost, position);
        if !self.inlined.contains_key(&key) {
            let Some(inlined) = self.read_inlined(innermost, position, chunks) else { return };
            self.inlined.insert(key, inlined);
        }
        let inlined = &self.inlined[&key];
        let mut calls = Vec::new();
        let mut returns_to = stack.first().and_then(|call| call.returns_to);
        for &Inlined { function, instruction } in inlined {
            calls.extend(function.map(|callee| Call { callee, returns_to, running: Some(instruction) }));
            returns_to = Some(instruction.wrapping_add(INSTRUCTION_BYTES));
        }
        // The outermost call replaces the stack's top frame: it is the same function, or its tail call.
        let replaced = inlined.first().is_some_and(|outermost| outermost.function.is_some());
        stack.splice(..usize::from(replaced), calls.into_iter().rev());
    }

    /// Returns `None` if the function that BPF saw has gone, so that the trace may be another VM's.
    fn read_inlined(
        &self,
        innermost: Sighting,
        position: TracePosition,
        chunks: &mut Chunks,
    ) -> Option<Vec<Inlined>> {
        self.is_in_place(innermost, chunks).then_some(())?;
        let addresses = trace::inlined_calls(&self.memory, position).unwrap_or_default();
        let identify = |(depth, &reached): (usize, &u64)| {
            // Every address but the last is a return address, so its call is one instruction earlier.
            let is_last = depth + 1 == addresses.len();
            let instruction = if is_last { reached } else { reached.wrapping_sub(INSTRUCTION_BYTES) };
            let prototype = Prototype::containing(&self.memory, instruction);
            Inlined {
                function: prototype.and_then(|found| chunks.identify(&found, &self.memory)),
                instruction,
            }
        };
        let inlined = addresses.iter().enumerate().map(identify).collect();
        self.is_in_place(innermost, chunks).then_some(inlined)
    }
}
