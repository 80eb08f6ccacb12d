//! Reads the offsets of LuaJIT's fields from its interpreter's own instructions, since forks of LuaJIT move
//! fields and ship no debug data.

use crate::target::unwind::{Cfa, Row, SP, UnwindTable};
use crate::target::{Binary, ElfAddress};
use memchr::memmem;
use object::{Object, ObjectSymbol};
use std::ops::Range;

/// The size of the interpreter's native stack frame, which is `CFRAME_SIZE` in LuaJIT's `lj_frame.h`.
pub const INTERPRETER_FRAME_BYTES: i32 = 80;
/// The least code under one unwind rule that may be the interpreter. The limit only saves searching ordinary
/// functions, since the instruction patterns decide.
const MIN_INTERPRETER_BYTES: u64 = 8192;

/// Where the interpreter is, and the offsets of LuaJIT's fields from its global state.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// The addresses of the interpreter's code.
    pub interpreter: Range<ElfAddress>,
    /// The offset of the dispatch table, which the VM keeps a pointer to in r14.
    pub dispatch: u32,
    /// The offset of the field that says what the VM is doing.
    pub vmstate: u32,
    /// The offset of the pointer to the running `lua_State`.
    pub cur_l: u32,
    /// The offset of the Lua frame's base while compiled code runs.
    pub jit_base: u32,
    /// The offset of the table of traces, which a build with no compiler lacks.
    pub traces: Option<u32>,
}

/// Finds LuaJIT's layout in a binary. Returns `None` if the binary has no LuaJIT, and an error with the
/// reason if its Lua stacks can't be walked.
pub fn find(binary: &Binary, table: &UnwindTable) -> Option<Result<Layout, &'static str>> {
    // The interpreter is one long function with a single unwind rule.
    let is_long = |pair: &&[Row]| pair[1].address.since(pair[0].address) > MIN_INTERPRETER_BYTES;
    let interpreter_cfa = Cfa::Offset { base: SP, offset: INTERPRETER_FRAME_BYTES };
    let candidates = table.rows.windows(2).filter(is_long).filter(|pair| pair[0].rule.cfa == interpreter_cfa);
    let derived = candidates
        .map(|pair| pair[0].address..pair[1].address)
        .find_map(|range| layout_from_code(binary.read(range.start, range.end.since(range.start))?, range));
    derived.or_else(|| {
        let elf = binary.elf()?;
        let has_luajit = elf
            .dynamic_symbols()
            .chain(elf.symbols())
            .any(|symbol| symbol.is_definition() && symbol.name() == Ok("luaJIT_setmode"));
        has_luajit.then_some(Err("it is not an x86-64 GC64 build with .eh_frame for its interpreter"))
    })
}

/// The 32-bit operand between two byte patterns.
fn operand_between(code: &[u8], before: &[u8], after: &[u8]) -> Option<i32> {
    memmem::find_iter(code, before).find_map(|at| {
        let (value, rest) = code[at + before.len()..].split_first_chunk()?;
        rest.starts_with(after).then_some(i32::from_le_bytes(*value))
    })
}

/// Reads the offsets from the interpreter's instructions, which keep DISPATCH in r14 and the Lua state in
/// rbp. Returns `None` if the code is not LuaJIT's interpreter.
fn layout_from_code(code: &[u8], interpreter: Range<ElfAddress>) -> Option<Result<Layout, &'static str>> {
    // mov 0x10(%rbp), %r14; add $dispatch, %r14
    let dispatch = operand_between(code, b"\x4c\x8b\x75\x10\x49\x81\xc6", b"")?;
    let field = |before: &[u8], after: &[u8]| {
        u32::try_from(dispatch.checked_add(operand_between(code, before, after)?)?).ok()
    };
    // These instructions confirm the offsets that `bpf/proxies/luajit.h` takes as fixed: L->cframe, L->base,
    // L->maxstack, and the state's slot in the native frame.
    let fixed_offset_patterns: [&[u8]; 4] =
        [b"\x48\x89\x65\x50", b"\x48\x8b\x55\x20", b"\x48\x3b\x45\x30", b"\x48\x89\x7c\x24\x10"];
    let layout = || {
        Some(Layout {
            interpreter,
            dispatch: dispatch.try_into().ok()?,
            // movl $-1, vmstate(%r14)
            vmstate: field(b"\x41\xc7\x86", b"\xff\xff\xff\xff")?,
            // mov %rbp, cur_l(%r14); and then the store above
            cur_l: field(b"\x49\x89\xae", b"\x41\xc7\x86")?,
            // movq $0, jit_base(%r14)
            jit_base: field(b"\x49\xc7\x86", b"\0\0\0\0")?,
            // mov traces(%r14), %rcx; mov (%rcx,%rax,8), %rax; mov 0x58(%rax), %rax
            traces: field(b"\x49\x8b\x8e", b"\x48\x8b\x04\xc1\x48\x8b\x40\x58"),
        })
    };
    let has_fixed_offsets = fixed_offset_patterns.iter().all(|pattern| memmem::find(code, pattern).is_some());
    Some(
        layout()
            .filter(|_| has_fixed_offsets)
            .ok_or("its lua_State or its interpreter differs from LuaJIT 2.1's"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moved_globals_are_followed_and_a_moved_state_is_refused() {
        let code = |cframe: u8| {
            let mut code = b"\x4c\x8b\x75\x10\x49\x81\xc6\x00\x10\0\0\x49\x89\xae\x00\xf2\xff\xff\x41\xc7\x86\x00\xf1\xff\xff\xff\xff\xff\xff".to_vec();
            code.extend(b"\x49\xc7\x86\x08\xf2\xff\xff\0\0\0\0\x48\x8b\x55\x20\x48\x3b\x45\x30\x48\x89\x7c\x24\x10\x48\x89\x65");
            code.push(cframe);
            layout_from_code(&code, ElfAddress::range(0, 1)).unwrap()
        };
        assert_eq!(
            code(0x50),
            Ok(Layout {
                interpreter: ElfAddress::range(0, 1),
                dispatch: 4096,
                vmstate: 256,
                cur_l: 512,
                jit_base: 520,
                traces: None
            })
        );
        assert!(code(0x58).is_err());
    }
}
