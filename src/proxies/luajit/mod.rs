//! Names the Lua frames in samples of LuaJIT. `bpf/proxies/luajit.h` walks the Lua stack and sends
//! where each function is defined. This module finds the functions' names, and the calls that were inlined.

mod definition;
mod layout;
mod memory;
mod names;
mod objects;
mod prototype;
mod source;
mod trace;

pub use definition::Callee;
pub use layout::{INTERPRETER_FRAME_BYTES, Layout};

use super::ProgramSupport;
use crate::model::{DataKind, Frame, FrameId, FrameKind, Interner, LuaMode, Pid, Place};
use crate::target::heap::Block;
use crate::target::{Binary, Memory};
use definition::Chunks;
use names::{Call, LuaNames, Sighting};
use prototype::INSTRUCTION_BYTES;
use std::collections::HashMap;
use trace::TracePosition;

/// How long a process's names are cached. Lua's garbage collector reuses addresses, so a longer life risks
/// wrong names, and a shorter one costs more reads of the target's memory.
const NAME_CACHE_LIFE_NS: u64 = 10_000_000_000;

pub struct LuaJit;

impl ProgramSupport for LuaJit {
    fn interpreter(&self, binary: &Binary) -> Option<Result<Layout, String>> {
        let explain = |why| format!("{} has native stacks only, with no Lua frames: {why}", binary.name);
        layout::find(binary, binary.unwind_table()).map(|found| found.map_err(explain))
    }

    fn kind_of_block(&self, block: &Block, memory: &Memory) -> Option<DataKind> {
        objects::kind_of(block, memory)
    }
}

/// What the VM was doing, from the `vmstate` of its global state. A state of 0 or more is a trace's number.
pub fn mode(vmstate: i32) -> LuaMode {
    match vmstate {
        0.. => LuaMode::Trace,
        -1 => LuaMode::Interpreter,
        -2 => LuaMode::C,
        -3 => LuaMode::Gc,
        _ => LuaMode::Compiler,
    }
}

/// What BPF found of one call from native code into the VM.
#[derive(Default)]
pub struct VmEntry {
    /// The Lua frames, innermost first.
    calls: Vec<Call>,
    /// The address after the bytecode instruction that the next function to be pushed is running.
    pub next_instruction: Option<u64>,
    /// The address in compiled code, if a trace was running.
    pub compiled_address: Option<u64>,
    /// The address of the innermost Lua function's bytecode, if a trace was running.
    pub innermost_bytecode: Option<u64>,
}

impl VmEntry {
    /// Adds the next frame outwards.
    pub fn push_call(&mut self, callee: Callee) {
        let running = self.next_instruction.take().and_then(|next| next.checked_sub(INSTRUCTION_BYTES));
        self.calls.push(Call { callee, returns_to: None, running });
    }

    /// Sets the bytecode address to which the last frame pushed returns.
    pub fn set_return_address(&mut self, address: u64) {
        self.next_instruction = Some(address);
        if let Some(call) = self.calls.last_mut() {
            call.returns_to = Some(address);
        }
    }

    fn innermost_function(&self) -> Option<Sighting> {
        let call = self.calls.iter().find(|call| !matches!(call.callee, Callee::Builtin(Some(_))))?;
        Some(Sighting { function: call.callee, bytecode: self.innermost_bytecode? })
    }

    fn trace_position(&self, vm: &Vm) -> Option<TracePosition> {
        let traces = vm.global_state.wrapping_add(vm.layout?.traces?.into());
        Some(TracePosition { traces, number: vm.vmstate, address: self.compiled_address? })
    }
}

/// The VM of one process, at the moment of a sample.
pub struct Vm<'l> {
    pub pid: Pid,
    pub time_ns: u64,
    pub layout: Option<&'l Layout>,
    /// The address of LuaJIT's `global_State` in the process.
    pub global_state: u64,
    /// The running trace's number, or a negative code for what else the VM was doing.
    pub vmstate: i32,
}

/// Names the Lua frames of every process.
#[derive(Default)]
pub struct FrameNamer {
    pub chunks: Chunks,
    processes: HashMap<Pid, LuaNames>,
}

impl FrameNamer {
    /// Drops what is known of a process that has exited, or runs another program.
    pub fn forget(&mut self, pid: Pid) {
        self.processes.remove(&pid);
    }

    /// The frames that stand in for the VM's own native frame, leaf first.
    pub fn frames(
        &mut self,
        vm: &Vm,
        mut entry: VmEntry,
        interner: &mut Interner<Frame, FrameId>,
    ) -> Vec<Place> {
        let fresh = || LuaNames::new(vm.pid, vm.time_ns);
        let names = self.processes.entry(vm.pid).or_insert_with(fresh);
        if vm.time_ns > names.since_ns + NAME_CACHE_LIFE_NS {
            *names = fresh();
        }
        if let Some((innermost, position)) = entry.innermost_function().zip(entry.trace_position(vm)) {
            names.add_inlined_calls(&mut entry.calls, innermost, position, &mut self.chunks);
        }
        if entry.calls.is_empty() {
            return vec![interner.intern(Frame::new(FrameKind::Native, None, "[LuaJIT VM]")).into()];
        }
        let callers = entry.calls.iter().skip(1).map(|call| Some(call.callee)).chain([None]);
        let place = |(&call, caller)| Place {
            frame: names.frame(call, caller, &mut self.chunks, interner),
            line: names.line(call, &mut self.chunks),
            instruction: None,
        };
        entry.calls.iter().zip(callers).map(place).collect()
    }
}
