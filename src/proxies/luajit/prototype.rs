//! Reads a Lua function's prototype (its bytecode, constants and debug data) from the target, and finds the
//! names by which the bytecode refers to the functions that it calls.

use super::memory::{Field, LuaMemory, Memory, OBJECT_TYPE};
use crate::model::Line;

/// The fields of `GCproto`, in LuaJIT's `lj_obj.h`. The bytecode follows its header.
const HEADER_BYTES: u64 = 104;
const INSTRUCTION_COUNT: Field = Field::new(12, 4);
const CONSTANTS: Field = Field::new(32, 8);
const BLOCK_BYTES: Field = Field::new(56, 4);
const CHUNK_NAME: Field = Field::new(64, 8);
const FIRST_LINE: Field = Field::new(72, 4);
const LINE_COUNT: Field = Field::new(76, 4);
const LINES: Field = Field::new(80, 8);
const UPVALUE_NAMES: Field = Field::new(88, 8);
const LOCAL_NAMES: Field = Field::new(96, 8);
/// The `OBJECT_TYPE` of a prototype, which is `~LJ_TPROTO`.
const TYPE_PROTOTYPE: u64 = 7;
/// A prototype that claims to be larger is taken for a misread, which bounds what one lookup copies.
const MAX_PROTOTYPE_BYTES: u64 = 1 << 20;
/// The most 4 KiB pages that are searched back from an instruction for its function's header. A round figure,
/// which covers about 65,000 instructions and bounds the reads that a wrong address costs.
const MAX_SEARCHED_PAGES: i32 = 64;

/// An instruction is an opcode from `lj_bc.h`, and then the one-byte operands A, C and B. Operand D is C and
/// B together.
pub const INSTRUCTION_BYTES: u64 = 4;
const OP_MOV: u8 = 18;
const OP_UGET: u8 = 45;
const OP_GGET: u8 = 54;
const OP_TGETS: u8 = 57;
const OP_CALLS: std::ops::RangeInclusive<u8> = 65..=OP_ITERC;
const OP_ITERC: u8 = 69;
const OP_FUNCTION_HEADERS: std::ops::RangeInclusive<u8> = 89..=94;

/// A copy of the one block in which LuaJIT keeps a function's header, bytecode, constants and debug data.
pub struct Prototype {
    address: u64,
    bytes: Vec<u8>,
}

impl Prototype {
    /// Reads the prototype whose first instruction is at this address.
    pub fn at(memory: &Memory, bytecode: u64) -> Option<Prototype> {
        let address = bytecode.checked_sub(HEADER_BYTES)?;
        let header = memory
            .read(address, HEADER_BYTES)
            .filter(|header| OBJECT_TYPE.of(header) == Some(TYPE_PROTOTYPE))?;
        let size =
            BLOCK_BYTES.of(&header).filter(|size| (HEADER_BYTES..MAX_PROTOTYPE_BYTES).contains(size))?;
        Some(Prototype { address, bytes: memory.read(address, size)? })
    }

    /// Reads the prototype that holds an instruction, by looking back for a function's header.
    pub fn containing(memory: &Memory, instruction: u64) -> Option<Prototype> {
        let mut end = instruction.checked_add(4)?;
        for _ in 0..MAX_SEARCHED_PAGES {
            let start = end.checked_sub(1)? & !0xfff;
            let page = memory.read(start, end - start)?;
            let headers = page
                .chunks_exact(4)
                .enumerate()
                .rev()
                .filter(|(_, code)| OP_FUNCTION_HEADERS.contains(&code[0]));
            if let Some(found) =
                headers.take(1).find_map(|(index, _)| Prototype::at(memory, start + 4 * index as u64))
            {
                return found.position(instruction).map(|_| found);
            }
            end = start;
        }
        None
    }

    /// The block's bytes from where the pointer at `field` points, to its end.
    fn bytes_from(&self, field: Field) -> Option<&[u8]> {
        self.bytes.get(usize::try_from(field.of(&self.bytes)?.checked_sub(self.address)?).ok()?..)
    }

    pub fn bytecode(&self) -> u64 {
        self.address + HEADER_BYTES
    }

    pub fn first_line(&self) -> u64 {
        FIRST_LINE.of(&self.bytes).unwrap_or(0)
    }

    /// Whether this is the body of a whole file, which starts at line 0. Stripped bytecode has no lines at
    /// all, so all of its functions seem to start there.
    pub fn is_main(&self) -> bool {
        self.first_line() == 0 && LINE_COUNT.of(&self.bytes) > Some(0)
    }

    /// The source line of the instruction at this address. Each instruction but the function's header has its
    /// distance from the first line, in as few bytes as hold the number of lines.
    pub fn line_of(&self, instruction: u64) -> Option<Line> {
        let width = match LINE_COUNT.of(&self.bytes)? {
            0..256 => 1,
            256..65_536 => 2,
            _ => 4,
        };
        let index = self.position(instruction)?.checked_sub(1)?;
        let distance = Field::new(width * index, width).of(self.bytes_from(LINES)?)?;
        Line::new(u32::try_from(self.first_line() + distance).ok()?)
    }

    /// The name of the chunk, the unit of source that defines the function. It is usually `@` and a path.
    pub fn chunk_name(&self, memory: &Memory) -> Option<String> {
        memory.string(CHUNK_NAME.of(&self.bytes)?)
    }

    /// The number of the instruction at this address, if it is one of this function's.
    fn position(&self, instruction: u64) -> Option<u64> {
        Some(instruction.checked_sub(self.bytecode())? / INSTRUCTION_BYTES)
            .filter(|&position| Some(position) < INSTRUCTION_COUNT.of(&self.bytes))
    }

    fn instruction(&self, position: u64) -> Option<[u8; 4]> {
        Some(
            (Field::new(HEADER_BYTES + INSTRUCTION_BYTES * position, INSTRUCTION_BYTES).of(&self.bytes)?
                as u32)
                .to_le_bytes(),
        )
    }

    /// Reads a string constant. Garbage-collected constants lie before the place that `CONSTANTS` points to,
    /// in reverse order.
    fn string_constant(&self, memory: &Memory, index: u64) -> Option<String> {
        let offset = CONSTANTS.of(&self.bytes)?.checked_sub(self.address)?.checked_sub(8 * (index + 1))?;
        memory.string(Field::new(offset, 8).of(&self.bytes)?)
    }

    /// The name of the local variable that is in a stack slot at an instruction. In the debug data each
    /// variable has a name, or a byte below 7 if it is internal, and then the start and length of its scope.
    fn local_name(&self, position: u64, mut slot: u8) -> Option<String> {
        let (mut rest, mut start) = (self.bytes_from(LOCAL_NAMES)?, 0u64);
        loop {
            let length = match *rest.first()? {
                0 => return None,
                1..7 => 0,
                _ => memchr::memchr(0, rest)?,
            };
            let name = &rest[..length];
            let mut numbers = gimli::EndianSlice::new(&rest[length + 1..], gimli::LittleEndian);
            start = start
                .checked_add(gimli::Reader::read_uleb128(&mut numbers).ok()?)
                .filter(|&start| start <= position)?;
            let end = start.saturating_add(gimli::Reader::read_uleb128(&mut numbers).ok()?);
            rest = numbers.slice();
            if position < end {
                let Some(slots_left) = slot.checked_sub(1) else {
                    return (length > 0).then(|| String::from_utf8_lossy(name).into());
                };
                slot = slots_left;
            }
        }
    }

    /// The name of the function that the call instruction at this address calls, found as a Lua traceback
    /// finds it: by looking back for the instruction that loaded the function's stack slot.
    pub fn callee_name(&self, memory: &Memory, call: u64) -> Option<String> {
        let mut position = self.position(call)?;
        let [op, mut slot, ..] = self.instruction(position).filter(|code| OP_CALLS.contains(&code[0]))?;
        slot = slot.checked_sub(if op == OP_ITERC { 3 } else { 0 })?;
        loop {
            if let Some(name) = self.local_name(position, slot) {
                return Some(name);
            }
            // The listed opcodes write their result to slot A. Those below 18 are comparisons and tests, and
            // the gaps are instructions that store to upvalues, globals or tables.
            let writes_slot = |&at: &u64| {
                self.instruction(at).is_some_and(|[op, operand_a, ..]| {
                    operand_a == slot && matches!(op, 18..=45 | 51..=54 | 56..=59 | 65 | 66)
                })
            };
            position = (1..position).rev().find(writes_slot)?;
            let [op, _, operand_c, operand_b] = self.instruction(position)?;
            let operand_d = u64::from(u16::from_le_bytes([operand_c, operand_b]));
            match op {
                OP_MOV => slot = operand_c,
                OP_GGET => return self.string_constant(memory, operand_d),
                OP_TGETS => return self.string_constant(memory, operand_c.into()),
                OP_UGET => {
                    return Some(
                        String::from_utf8_lossy(
                            self.bytes_from(UPVALUE_NAMES)?
                                .split(|&byte| byte == 0)
                                .nth(operand_d as usize)?,
                        )
                        .into(),
                    );
                }
                _ => return None,
            }
        }
    }
}
