//! Tells which kind of Lua object a block of LuaJIT's heap is.
//!
//! A garbage-collected object starts with a pointer to the next one, and has its type in the byte after next. The
//! other blocks are mostly arrays of tagged values: the parts of tables, and stacks.

use super::memory::{OBJECT_TYPE, TYPE_STRING};
use crate::model::DataKind;
use crate::target::Memory;
use crate::target::heap::{Block, Format};

/// A tagged value has its type, inverted, above this many bits of pointer.
const POINTER_BITS: u32 = 47;
/// The other values of `OBJECT_TYPE`, from LuaJIT's `lj_obj.h`.
const TYPE_UPVALUE: u64 = 5;
const TYPE_THREAD: u64 = 6;
const TYPE_PROTOTYPE: u64 = 7;
const TYPE_FUNCTION: u64 = 8;
const TYPE_TRACE: u64 = 9;
const TYPE_CDATA: u64 = 10;
const TYPE_TABLE: u64 = 11;
const TYPE_USERDATA: u64 = 12;
/// The table that interns strings is an array of pointers, of at least this size and a power of two.
const MIN_STRING_TABLE_BYTES: u64 = 2048;

pub fn kind_of(block: &Block, memory: &Memory) -> Option<DataKind> {
    (block.format == Format::Lea).then_some(())?;
    let (words, block_bytes): ([u64; 3], _) = (memory.words(block.addresses.start)?, block.bytes());
    let is_pointer = |word: u64| word >> POINTER_BITS == 0;
    let type_from = |word: usize| OBJECT_TYPE.of(bytemuck::cast_slice(&words[word..]));
    // Cdata of a variable size has a word before its header, with the header's offset and the data's length.
    let is_variable_cdata = type_from(1) == Some(TYPE_CDATA)
        && is_pointer(words[1])
        && words[0] as u16 == 8
        && (block_bytes / 4..block_bytes).contains(&(words[0] >> 32));
    let is_array_of_pointers = words.iter().all(|&word| is_pointer(word) && word % 8 < 2) && words != [0; 3];
    Some(match type_from(0)? {
        _ if is_variable_cdata => DataKind::LuaCdata,
        // A stack starts with its own coroutine.
        _ if !words[0] >> POINTER_BITS == TYPE_THREAD => DataKind::LuaCoroutines,
        _ if !is_pointer(words[0]) || !is_pointer(words[1]) && words[0] == 0 => DataKind::LuaTables,
        _ if is_array_of_pointers
            && block_bytes >= MIN_STRING_TABLE_BYTES
            && block.size_class() <= block_bytes =>
        {
            DataKind::LuaStrings
        }
        TYPE_STRING => DataKind::LuaStrings,
        TYPE_UPVALUE | TYPE_FUNCTION => DataKind::LuaFunctions,
        TYPE_THREAD => DataKind::LuaCoroutines,
        TYPE_PROTOTYPE => DataKind::LuaBytecode,
        TYPE_TRACE => DataKind::LuaTraces,
        TYPE_CDATA | TYPE_USERDATA => DataKind::LuaCdata,
        TYPE_TABLE => DataKind::LuaTables,
        // The number 0 has no tag.
        _ if words == [0; 3] => DataKind::LuaTables,
        _ => return None,
    })
}
