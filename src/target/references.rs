//! Finds the functions that call a given function or refer to a given address, even in a stripped binary.
//! They are found by their `.eh_frame` or `.debug_frame` entries, and so have no names.

use super::functions::{Call, Function, calls_in, copies_of};
use super::{Binary, ElfAddress, plt};
use object::{Object, ObjectKind, ObjectSection};

/// The functions whose code may hold one of these addresses, as the target of a call or as an operand. Only
/// x86-64 code is searched, so on arm64 every function is returned.
pub fn referrers(binary: &Binary, targets: &[ElfAddress]) -> Vec<Function<'static>> {
    /// The bytes that come before a 32-bit displacement from the next instruction: the opcode of a direct
    /// call, the ModRM byte of an indirect one, and the opcode of `lea`, which has a ModRM byte in between.
    const CALL: u8 = 0xe8;
    const INDIRECT_CALL: u8 = 0x15;
    const LEA: u8 = 0x8d;
    let has_fixed_addresses = binary.elf().is_some_and(|elf| elf.kind() == ObjectKind::Executable);
    let is_x86 = binary.is_x86();
    let refers = |function: &Function| {
        let code = binary.read(function.address, function.size).unwrap_or_default();
        let is_relative = |opcode_at: usize| {
            let at = opcode_at + if code[opcode_at] == LEA { 2 } else { 1 };
            let distance = code.get(at..at + 4).map(bytemuck::pod_read_unaligned::<i32>);
            let next = function.address.0.wrapping_add(at as u64 + 4);
            distance.is_some_and(|distance| {
                targets.contains(&ElfAddress(next.wrapping_add_signed(distance.into())))
            })
        };
        let is_absolute =
            |target: &ElfAddress| memchr::memmem::find(code, &(target.0 as u32).to_le_bytes()).is_some();
        !is_x86
            || memchr::memchr3_iter(CALL, INDIRECT_CALL, LEA, code).any(is_relative)
            || has_fixed_addresses && targets.iter().any(is_absolute)
    };
    if targets.is_empty() { Vec::new() } else { Function::all(binary).filter(refers).collect() }
}

/// Every call of the named functions, whether the binary defines them or imports them, with the function that makes it.
pub fn calls_of(binary: &Binary, names: &[String]) -> Vec<(Function<'static>, Call)> {
    let mut targets = plt::ways_to_call(binary, names);
    targets.extend(copies_of(binary, names).into_keys());
    let calls = |caller| calls_in(binary, caller).into_iter().map(move |call| (caller, call));
    let all = referrers(binary, &targets).into_iter().flat_map(calls);
    all.filter(|(_, call)| call.target.is_some_and(|target| targets.contains(&target))).collect()
}

/// The x86-64 functions that refer to this C string, such as a log message.
pub fn users_of_text(binary: &Binary, text: &str) -> Vec<Function<'static>> {
    let elf = binary.elf().filter(|_| binary.is_x86());
    let Some(section) = elf.as_ref().and_then(|elf| elf.section_by_name(".rodata")) else {
        return Vec::new();
    };
    let with_nul = [text.as_bytes(), b"\0"].concat();
    let offsets = memchr::memmem::find_iter(section.data().unwrap_or_default(), &with_nul);
    referrers(
        binary,
        &Vec::from_iter(offsets.map(|at| ElfAddress(section.address().wrapping_add(at as u64)))),
    )
}
