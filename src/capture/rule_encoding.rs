//! Converts an unwind rule into the `struct rule` that `bpf/unwind.h` follows.

use super::programs::types::{self, place_kind, rule_kind};
use crate::proxies::luajit::INTERPRETER_FRAME_BYTES;
use crate::target::unwind::{Cfa, Place, Rule, SP};
use gimli::Register;

/// The register's position, in words, in the kernel's `struct pt_regs`. It is `None` for a register that is
/// not saved there, such as a vector register.
fn position(Register(dwarf_number): Register) -> Option<u8> {
    /// The positions of rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, and r8 to r15, which is DWARF's order.
    const X86_POSITIONS: [u8; 16] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0];
    if cfg!(target_arch = "aarch64") {
        (dwarf_number <= SP.0).then_some(dwarf_number as u8)
    } else {
        X86_POSITIONS.get(usize::from(dwarf_number)).copied()
    }
}

fn encode_place(place: Place) -> Option<types::place> {
    let (kind, operand) = match place {
        Place::Unchanged => (place_kind::PLACE_UNCHANGED, 0),
        Place::AtCfa(offset) => (place_kind::PLACE_AT_CFA, offset),
        Place::AtBp(offset) => (place_kind::PLACE_AT_BP, offset),
        Place::InRegister(register) => (place_kind::PLACE_IN_REGISTER, position(register)?.into()),
    };
    Some(types::place { kind: kind.0, operand })
}

pub fn encode(rule: Rule) -> types::rule {
    try_encode(rule)
        .unwrap_or(types::rule { kind: rule_kind::RULE_UNSUPPORTED.0 as u8, ..Default::default() })
}

fn try_encode(rule: Rule) -> Option<types::rule> {
    let places = types::rule {
        bp: encode_place(rule.bp).unwrap_or_default(),
        bx: encode_place(rule.bx).unwrap_or_default(),
        return_address: encode_place(rule.return_address)?,
        ..Default::default()
    };
    let of_kind = |kind: rule_kind| types::rule { kind: kind.0 as u8, ..places };
    let from_register = |kind, base, cfa| Some(types::rule { base: position(base)?, cfa, ..of_kind(kind) });
    Some(match rule.cfa {
        Cfa::Missing => of_kind(rule_kind::RULE_MISSING),
        Cfa::Unsupported => return None,
        Cfa::Outermost => of_kind(rule_kind::RULE_OUTERMOST),
        Cfa::Plt => of_kind(rule_kind::RULE_PLT),
        Cfa::Signal => of_kind(rule_kind::RULE_SIGNAL),
        Cfa::LuaVm => from_register(rule_kind::RULE_LUA_VM, SP, INTERPRETER_FRAME_BYTES)?,
        Cfa::Offset { base, offset } => from_register(rule_kind::RULE_OFFSET, base, offset)?,
        Cfa::Loaded { base, offset, index, addend } => types::rule {
            index: index.map_or(Some(0), |index| position(index.register))?,
            scale: index.map_or(0, |index| index.scale),
            addend,
            ..from_register(rule_kind::RULE_LOADED, base, offset)?
        },
    })
}
