//! Tells which kind of Lua object a block of LuaJIT's heap is.
//!
//! A garbage-collected object starts with a pointer to the next one, and has its type at offset 9. The other
//! blocks are mostly arrays of tagged values: the parts of tables, and stacks.

use super::memory::{OBJECT_TYPE, STRING_LENGTH, TYPE_STRING};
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
/// In a block of this size or less, a string's header and the padding may take over half.
const SMALL_BLOCK_BYTES: u64 = 96;

pub fn kind_of(block: &Block, memory: &Memory) -> Option<DataKind> {
    // LuaJIT's allocator keeps Doug Lea's format of block header, unlike glibc's.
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
    // A string's header has a random id, and may point to no next string, so it can look like a table's values.
    let fills_block = STRING_LENGTH.of(bytemuck::cast_slice(&words))?.abs_diff(block_bytes) < block_bytes / 2;
    Some(match type_from(0)? {
        TYPE_STRING if is_pointer(words[0]) && (fills_block || block_bytes <= SMALL_BLOCK_BYTES) => {
            DataKind::LuaStrings
        }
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
        TYPE_UPVALUE | TYPE_FUNCTION => DataKind::LuaFunctions,
        TYPE_THREAD => DataKind::LuaCoroutines,
        TYPE_PROTOTYPE => DataKind::LuaBytecode,
        TYPE_TRACE => DataKind::LuaTraces,
        TYPE_CDATA | TYPE_USERDATA => DataKind::LuaCdata,
        TYPE_TABLE => DataKind::LuaTables,
        // The number 0 is stored as all zero bits, with no tag, so this is taken for an array of zeros.
        _ if words == [0; 3] => DataKind::LuaTables,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Pid;

    #[test]
    fn a_block_is_named_from_its_first_words() {
        let (nil, next, string_header) = (u64::MAX, 0x7f00_1234_5670, 0x9abc_def0_0000_0402);
        for (words, bytes, kind) in [
            ([next, string_header, 5 << 32], 40, DataKind::LuaStrings),
            ([0, string_header, 1 << 52], (1 << 20) + 4000, DataKind::LuaStrings),
            ([nil, 1.5f64.to_bits(), nil], 4000, DataKind::LuaTables),
            ([0, 1.5f64.to_bits(), 0], 4000, DataKind::LuaTables),
            ([next, 0x0b02, next], 72, DataKind::LuaTables),
            ([next, 0x0702, next], 400, DataKind::LuaBytecode),
            ([next, 0, next], 8200, DataKind::LuaStrings),
        ] {
            let start = std::hint::black_box(&words).as_ptr() as u64;
            let block = Block { addresses: start..start + bytes, format: Format::Lea };
            assert_eq!(kind_of(&block, &Memory::open(Pid::own())), Some(kind), "{words:x?}");
        }
    }
}
