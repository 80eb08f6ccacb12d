//! Reads LuaJIT's structures from a target's memory.

pub use crate::target::Memory;

/// The type of a garbage-collected object, in its header.
pub const OBJECT_TYPE: Field = Field::new(9, 1);
/// The `OBJECT_TYPE` of a string, which is `~LJ_TSTR` in LuaJIT's `lj_obj.h`.
pub const TYPE_STRING: u64 = 4;
/// A `GCstr` has its length in its header, and its text after that.
pub const STRING_LENGTH: Field = Field::new(20, 4);
const STRING_HEADER_BYTES: u64 = 24;
/// The most that is read of a string. Names and paths are short, but a chunk's name can be its whole source.
/// BPF's `lua_chunk_record` holds as many, so that both cut a long name alike.
const MAX_STRING_BYTES: u64 = 503;

/// A little-endian number of up to eight bytes, in one of LuaJIT's structures.
#[derive(Clone, Copy)]
pub struct Field {
    offset: u64,
    bytes: u64,
}

impl Field {
    pub const fn new(offset: u64, bytes: u64) -> Field {
        Field { offset, bytes }
    }

    /// Reads the field from a copy of its structure.
    pub fn of(self, structure: &[u8]) -> Option<u64> {
        let bytes = structure.get(usize::try_from(self.offset).ok()?..)?.get(..self.bytes as usize)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }
}

/// Reads LuaJIT's own kinds of value.
pub trait LuaMemory {
    /// Reads a field of the structure at this address.
    fn field(&self, address: u64, field: Field) -> Option<u64>;

    /// The text of the `GCstr` at this address. A long one is cut.
    fn string(&self, address: u64) -> Option<String>;
}

impl LuaMemory for Memory {
    fn field(&self, address: u64, field: Field) -> Option<u64> {
        Field::new(0, field.bytes).of(&self.read(address.checked_add(field.offset)?, field.bytes)?)
    }

    fn string(&self, address: u64) -> Option<String> {
        let length = self
            .field(address, STRING_LENGTH)
            .filter(|_| self.field(address, OBJECT_TYPE) == Some(TYPE_STRING))?;
        Some(
            String::from_utf8_lossy(&self.read(address + STRING_HEADER_BYTES, length.min(MAX_STRING_BYTES))?)
                .into(),
        )
    }
}
