//! Identifies a Lua function by where it is defined, which stays true after its VM has been closed. A chunk is
//! Lua's unit of loaded source, usually a file.

use super::memory::Memory;
use super::prototype::Prototype;
use std::collections::HashMap;

/// How many bits of a packed definition hold the line. It must equal `LINE_BITS` in `bpf/proxies/luajit.h`.
const LINE_BITS: u32 = 23;
/// Lines are clamped to this. LuaJIT gives the line 2^32 - 1 to the library functions that are written in Lua.
const LAST_LINE: u64 = (1 << LINE_BITS) - 1;

/// The index of a chunk's name in `Chunks`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ChunkId(usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Definition {
    pub chunk: ChunkId,
    pub line: u64,
    /// Whether the function is the body of the whole chunk.
    pub is_main: bool,
}

/// The function that a frame on Lua's stack is running.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Callee {
    Function(Definition),
    /// A function of the standard library. Those that are written in assembly have a number.
    Builtin(Option<u64>),
}

/// The names of the chunks of every process.
#[derive(Default)]
pub struct Chunks {
    names: Vec<String>,
    by_name: HashMap<String, ChunkId>,
    /// The chunks by the hash with which BPF refers to them.
    by_hash: HashMap<u32, ChunkId>,
}

impl Chunks {
    /// Takes note of a chunk that BPF has reported.
    pub fn learn(&mut self, hash: u32, name: &str) {
        let chunk = self.intern(name);
        self.by_hash.insert(hash, chunk);
    }

    pub fn name(&self, chunk: ChunkId) -> &str {
        &self.names[chunk.0]
    }

    /// Decodes the value of a sample's `TAG_LUA_FUNCTION` word, which `bpf/shared/records.h` describes.
    pub fn unpack(&mut self, word: u64) -> Callee {
        let known = self.by_hash.get(&((word >> (LINE_BITS + 1)) as u32)).copied();
        // A chunk is unknown only if its record did not fit in the ring buffer.
        let chunk = known.unwrap_or_else(|| self.intern("=?"));
        callee(Definition { chunk, line: word & LAST_LINE, is_main: word >> LINE_BITS & 1 == 1 })
    }

    /// Identifies a prototype that was read from the target, in the same way as BPF does.
    pub fn identify(&mut self, prototype: &Prototype, memory: &Memory) -> Option<Callee> {
        let name = prototype.chunk_name(memory)?;
        let chunk = self.intern(if name.starts_with(['@', '=']) { &name } else { "" });
        let line = prototype.first_line().min(LAST_LINE);
        Some(callee(Definition { chunk, line, is_main: prototype.is_main() }))
    }

    fn intern(&mut self, name: &str) -> ChunkId {
        *self.by_name.entry(name.into()).or_insert_with(|| {
            self.names.push(name.into());
            ChunkId(self.names.len() - 1)
        })
    }
}

fn callee(definition: Definition) -> Callee {
    if definition.line == LAST_LINE { Callee::Builtin(None) } else { Callee::Function(definition) }
}
