//! A Lua function's prototype, copied from the target, and the names that its bytecode gives its callees.

use super::memory::{Field, Memory, OBJECT_TYPE};

/// The fields of `GCproto`, in LuaJIT's `lj_obj.h`. The bytecode follows its header.
const HEADER_BYTES: u64 = 104;
const INSTRUCTION_COUNT: Field = Field::new(12, 4);
const CONSTANTS: Field = Field::new(32, 8);
const BLOCK_BYTES: Field = Field::new(56, 4);
const CHUNK_NAME: Field = Field::new(64, 8);
const FIRST_LINE: Field = Field::new(72, 4);
const UPVALUE_NAMES: Field = Field::new(88, 8);
const LOCAL_NAMES: Field = Field::new(96, 8);
const TYPE_PROTOTYPE: u64 = 7;
const MOST_BYTES: u64 = 1 << 20;

/// An instruction is an opcode from `lj_bc.h`, and then the operands A, C and B. Operand D is C and B together.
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
        let size = BLOCK_BYTES.of(&header).filter(|size| (HEADER_BYTES..MOST_BYTES).contains(size))?;
        Some(Prototype { address, bytes: memory.read(address, size)? })
    }

    /// Reads the prototype that holds an instruction, by looking back for a function's header.
    pub fn around(memory: &Memory, instruction: u64) -> Option<Prototype> {
        let mut end = instruction.checked_add(4)?;
        // It looks back a page at a time, through 256 KiB at most.
        for _ in 0..64 {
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
    fn behind(&self, field: Field) -> Option<&[u8]> {
        self.bytes.get(usize::try_from(field.of(&self.bytes)?.checked_sub(self.address)?).ok()?..)
    }

    pub fn bytecode(&self) -> u64 {
        self.address + HEADER_BYTES
    }

    pub fn first_line(&self) -> u64 {
        FIRST_LINE.of(&self.bytes).unwrap_or(0)
    }

    pub fn chunk(&self, memory: &Memory) -> Option<String> {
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

    /// A string constant. Those that are objects lie before the place that `CONSTANTS` points to, last first.
    fn constant(&self, memory: &Memory, index: u64) -> Option<String> {
        let offset = CONSTANTS.of(&self.bytes)?.checked_sub(self.address)?.checked_sub(8 * (index + 1))?;
        memory.string(Field::new(offset, 8).of(&self.bytes)?)
    }

    /// The local variable in a slot. Each has a name, or a number below 7, and then its start and its length.
    fn local(&self, position: u64, mut slot: u8) -> Option<String> {
        let (mut rest, mut start) = (self.behind(LOCAL_NAMES)?, 0u64);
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
                let Some(later) = slot.checked_sub(1) else {
                    return (length > 0).then(|| String::from_utf8_lossy(name).into());
                };
                slot = later;
            }
        }
    }

    /// What the call instruction at this address calls its callee, as a Lua traceback would.
    pub fn callee(&self, memory: &Memory, call: u64) -> Option<String> {
        let mut position = self.position(call)?;
        let [op, mut slot, ..] = self.instruction(position).filter(|code| OP_CALLS.contains(&code[0]))?;
        slot = slot.checked_sub(if op == OP_ITERC { 3 } else { 0 })?;
        loop {
            if let Some(name) = self.local(position, slot) {
                return Some(name);
            }
            // Below 18 are comparisons, and from 46 to 50 and from 60 on, A is not a result.
            let writes = |&at: &u64| {
                self.instruction(at).is_some_and(|[op, a, ..]| {
                    a == slot && matches!(op, 18..=45 | 51..=54 | 56..=59 | 65 | 66)
                })
            };
            position = (1..position).rev().find(writes)?;
            let [op, _, c, b] = self.instruction(position)?;
            let d = u64::from(u16::from_le_bytes([c, b]));
            match op {
                OP_MOV => slot = c,
                OP_GGET => return self.constant(memory, d),
                OP_TGETS => return self.constant(memory, c.into()),
                OP_UGET => {
                    return Some(
                        String::from_utf8_lossy(
                            self.behind(UPVALUE_NAMES)?.split(|&byte| byte == 0).nth(d as usize)?,
                        )
                        .into(),
                    );
                }
                _ => return None,
            }
        }
    }
}
