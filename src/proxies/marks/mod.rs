//! Supports any program that has USDT marks (static probes), which its binary lists in `.note.stapsdt`. Each
//! copy of a mark becomes a site, an instruction to probe.

use super::site::{Operand, OperandLocation, Site};
use super::{ProgramSupport, site_at};
use crate::profiles::Probe;
use crate::target::{Binary, ElfAddress};
use anyhow::{Context, Result, ensure};
use object::elf::SectionHeader64;
use object::read::elf::SectionHeader;
use object::{Architecture, Endianness, Object, ObjectSection, SectionKind};
use std::rc::Rc;

/// The registers in the order of the kernel's `struct pt_regs`. Each row has one register's names, widest
/// first. The empty rows are slots that no argument can be in.
const X86_REGISTERS: [&str; 20] = [
    "r15 r15d r15w r15b",
    "r14 r14d r14w r14b",
    "r13 r13d r13w r13b",
    "r12 r12d r12w r12b",
    "rbp ebp bp bpl",
    "rbx ebx bx bl",
    "r11 r11d r11w r11b",
    "r10 r10d r10w r10b",
    "r9 r9d r9w r9b",
    "r8 r8d r8w r8b",
    "rax eax ax al",
    "rcx ecx cx cl",
    "rdx edx dx dl",
    "rsi esi si sil",
    "rdi edi di dil",
    "",
    "",
    "",
    "",
    "rsp esp sp spl",
];

pub struct Marks;

impl ProgramSupport for Marks {
    fn further_sites(&self, binary: &Rc<Binary>, probe: &Probe) -> Result<Vec<Site>> {
        let Some(mark) = &probe.mark else { return Ok(Vec::new()) };
        let site = |(elf_address, operands): (ElfAddress, Vec<Operand>)| {
            let site = site_at(binary, probe, mark, elf_address)?;
            let (given, needed) = (operands.len(), site.argument_count());
            ensure!(needed <= given, "the mark {mark} has {given} arguments, and needs {needed}");
            Ok(Site { operands: Some(operands), ..site })
        };
        find_mark(binary, mark)?.into_iter().map(site).collect()
    }
}

/// The address and the arguments of each copy of the mark `provider:name`.
fn find_mark(binary: &Binary, wanted: &str) -> Result<Vec<(ElfAddress, Vec<Operand>)>> {
    let Some(elf) = binary.elf() else { return Ok(Vec::new()) };
    let Some(section) = elf.section_by_name(".note.stapsdt") else { return Ok(Vec::new()) };
    let header: &SectionHeader64<Endianness> = section.elf_section_header();
    let mut copies = Vec::new();
    for note in
        header.notes(elf.endian(), elf.data()).ok().flatten().into_iter().flatten().map_while(Result::ok)
    {
        // A note has three 8-byte addresses, and then three strings that each end with a 0.
        let Some((addresses, text)) = note.desc().split_at_checked(24) else { continue };
        let [address, base, semaphore]: [u64; 3] = bytemuck::pod_read_unaligned(addresses);
        let text = String::from_utf8_lossy(text);
        let [provider, name, arguments, ..] = text.split('\0').collect::<Vec<_>>()[..] else { continue };
        if wanted.split_once(':') == Some((provider, name)) {
            ensure!(
                semaphore == 0,
                "the mark {wanted} has a semaphore, and cachelens writes nothing to a target; build it without one"
            );
            let operands = parse_operands(arguments, elf.architecture() == Architecture::Aarch64);
            let operands = operands.with_context(|| {
                format!(
                    "can't read `{arguments}`, the arguments of the mark {wanted}; pass it local variables"
                )
            })?;
            // Prelinking moves the code and `.stapsdt.base` together, and leaves the note as it was.
            let prelink_shift = elf
                .section_by_name(".stapsdt.base")
                .map_or(0, |section| section.address().wrapping_sub(base));
            let address = address.wrapping_add(prelink_shift);
            // The note of a function that the linker dropped stays, with an address near 0.
            let is_code = elf.sections().any(|code| {
                code.kind() == SectionKind::Text && address.wrapping_sub(code.address()) < code.size()
            });
            copies.extend(is_code.then_some((ElfAddress(address), operands)));
        }
    }
    Ok(copies)
}

/// Parses a mark's arguments, which look like `8@%rdi -4@16(%rsp) 4@$200` on x86-64 and `8@x0 -4@[sp, 16]
/// 4@200` on arm64.
fn parse_operands(text: &str, is_arm64: bool) -> Option<Vec<Operand>> {
    let register = |name: &str| match is_arm64 {
        true if name == "sp" => Some(31),
        true => name.strip_prefix(['x', 'w'])?.parse().ok().filter(|&number| number < 31),
        false => X86_REGISTERS
            .iter()
            .position(|names| names.split_whitespace().any(|known| name.strip_prefix('%') == Some(known)))
            .map(|index| index as u16),
    };
    let number =
        |text: &str| if text.is_empty() { Some(0) } else { text.trim_start_matches(['$', '#']).parse().ok() };
    let operand = |text: &str| {
        let (size, place) = text.split_once('@').unwrap_or(("8", text));
        let in_brackets = place
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .map(|inside| inside.split_once(',').unwrap_or((inside, "")));
        let in_memory = in_brackets.or(place
            .strip_suffix(')')
            .and_then(|rest| rest.split_once('('))
            .map(|(offset, base)| (base, offset)));
        let place = match in_memory {
            Some((base, offset)) => OperandLocation::Memory(register(base)?, number(offset)?),
            None => register(place)
                .map(OperandLocation::Register)
                .or(number(place).map(OperandLocation::Constant))?,
        };
        Some(Operand {
            bytes: size.trim_start_matches('-').parse().ok().filter(|bytes| [1, 2, 4, 8].contains(bytes))?,
            place,
        })
    };
    text.replace(", ", ",").split_whitespace().map(operand).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_architectures_spellings_are_read_and_others_refused() {
        let places = |text, is_arm64| {
            Some(
                parse_operands(text, is_arm64)?
                    .iter()
                    .map(|found| (found.bytes, found.place))
                    .collect::<Vec<_>>(),
            )
        };
        assert_eq!(
            places("8@%rdi -4@-16(%rsp) 2@$200", false),
            Some(vec![
                (8, OperandLocation::Register(14)),
                (4, OperandLocation::Memory(19, -16)),
                (2, OperandLocation::Constant(200))
            ])
        );
        assert_eq!(
            places("8@x3 -4@[sp, 16] 4@200", true),
            Some(vec![
                (8, OperandLocation::Register(3)),
                (4, OperandLocation::Memory(31, 16)),
                (4, OperandLocation::Constant(200))
            ])
        );
        assert_eq!(
            [places("8@name(%rip)", false), places("8@(%rax,%rbx,8)", false), places("3@%rax", false)],
            [None, None, None]
        );
    }
}
