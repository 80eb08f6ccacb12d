//! Finds the calls that a trace, a piece of JIT-compiled code, has inlined. They are read from the trace's
//! snapshots, which describe Lua's stack at each exit. The layouts are those of LuaJIT's `lj_jit.h`.

use super::memory::{Field, LuaMemory, Memory};

/// The fields of the table of traces, in `jit_State`.
const TRACES: Field = Field::new(0, 8);
const TRACE_COUNT: Field = Field::new(12, 4);
/// LuaJIT keeps a trace's number in 16 bits.
const MAX_TRACES: u64 = 65_536;

/// The fields of `GCtrace`.
const SNAPSHOT_COUNT: Field = Field::new(10, 2);
const IR_INSTRUCTIONS: Field = Field::new(32, 8);
const SNAPSHOTS: Field = Field::new(48, 8);
const SNAPSHOT_MAP: Field = Field::new(56, 8);
const CODE_BYTES: Field = Field::new(84, 4);
const CODE: Field = Field::new(88, 8);

/// The fields of `SnapShot`, which says what Lua's stack would hold if the trace exited at some place.
const SNAPSHOT_BYTES: u64 = 12;
const FIRST_ENTRY: Field = Field::new(0, 4);
const CODE_OFFSET: Field = Field::new(6, 2);
const ENTRY_COUNT: Field = Field::new(10, 1);

/// An entry of the snapshot map has a stack slot in its top byte, then flags, and then the number of an
/// instruction in the trace's intermediate representation (IR).
const ENTRY_BYTES: u64 = 4;
const ENTRY_IS_FRAME: u64 = 0x1_0000;

/// Where in JIT-compiled code a sample was taken.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TracePosition {
    /// The address of the pointer to the VM's table of traces.
    pub traces: u64,
    /// The running trace's number, or a negative value if that is not known.
    pub number: i32,
    /// The address of the machine code.
    pub address: u64,
}

/// Returns bytecode addresses for a place in machine code: the return address of each inlined call, outermost
/// first and 0 where Lua did not make the call, and then the instruction at which the interpreter would
/// resume.
pub fn inlined_calls(memory: &Memory, position: TracePosition) -> Option<Vec<u64>> {
    let TracePosition { traces, number, address } = position;
    let table = memory.field(traces, TRACES)?;
    let offset_in_trace = |number: u64| {
        let trace = memory.field(table, Field::new(8 * number, 8)).filter(|&trace| trace != 0)?;
        let offset = address.checked_sub(memory.field(trace, CODE)?)?;
        (offset < memory.field(trace, CODE_BYTES)?).then_some((trace, offset))
    };
    // The garbage collector overwrites the running trace's number, so then every trace is searched.
    let search_all_traces =
        || (1..memory.field(traces, TRACE_COUNT)?.min(MAX_TRACES)).find_map(offset_in_trace);
    let (trace, offset) = u64::try_from(number).ok().and_then(offset_in_trace).or_else(search_all_traces)?;

    let snapshots = memory
        .read(memory.field(trace, SNAPSHOTS)?, SNAPSHOT_BYTES * memory.field(trace, SNAPSHOT_COUNT)?)?;
    let mut snapshots = snapshots.chunks_exact(SNAPSHOT_BYTES as usize);
    let snapshot =
        snapshots.clone().rfind(|snapshot| CODE_OFFSET.of(snapshot) <= Some(offset)).or(snapshots.next())?;
    let first = FIRST_ENTRY.of(snapshot)?;
    let entries = first..first + ENTRY_COUNT.of(snapshot)?;
    let map = memory.field(trace, SNAPSHOT_MAP)?;
    let instructions = memory.field(trace, IR_INSTRUCTIONS)?;

    let mut bytecode_addresses = Vec::new();
    for index in entries.clone() {
        let entry = memory.field(map, Field::new(ENTRY_BYTES * index, ENTRY_BYTES))?;
        let (slot, instruction) = (entry >> 24, entry & 0xffff);
        // The first two slots are the frame that the trace began in.
        if entry & ENTRY_IS_FRAME != 0 && slot > 1 {
            // A frame's link is a 64-bit constant, which follows the IR instruction that the entry names. Its
            // low bits give the kind of frame: 0 for a call from Lua, and 3 for the extra frame of a variadic
            // function.
            let link = memory.field(instructions, Field::new(8 * (instruction + 1), 8))?;
            if link & 7 != 3 {
                bytecode_addresses.push(if link & 3 == 0 { link } else { 0 });
            }
        }
    }
    // After the entries comes the instruction's address, above one byte for the base slot.
    bytecode_addresses.push(memory.field(map, Field::new(ENTRY_BYTES * entries.end, 8))? >> 8);
    Some(bytecode_addresses)
}
