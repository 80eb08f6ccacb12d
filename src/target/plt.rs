//! Finds the stubs of the procedure linkage table (PLT), through which code calls other libraries. The linker gives them
//! no symbols.

use super::Binary;
use super::address::ElfAddress;
use iced_x86::{Decoder, DecoderOptions};
use object::read::elf::{ElfFile64, ElfSection64};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use std::ops::Range;

/// The size of a stub, unless its section's header gives another.
const STUB_BYTES: u64 = 16;

const STUB_SECTIONS: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

/// The addresses of every stub. A stub jumps through a slot of the global offset table, whose relocation names the
/// function.
fn stubs(elf: &ElfFile64) -> Vec<Range<u64>> {
    let sections = STUB_SECTIONS.into_iter().filter_map(|name| elf.section_by_name(name));
    let stubs_in = |section: ElfSection64| {
        let size = Some(section.elf_section_header().sh_entsize.get(elf.endian())).filter(|&size| size > 0);
        let (size, length) = (size.unwrap_or(STUB_BYTES), section.data().map_or(0, |data| data.len() as u64));
        let starts = (section.address()..section.address().saturating_add(length)).step_by(size as usize);
        starts.map(move |start| start..start.saturating_add(size))
    };
    sections.flat_map(stubs_in).collect()
}

/// The address of the slot that a stub jumps through.
fn slot_of(binary: &Binary, stub: &Range<u64>) -> Option<u64> {
    let code = binary.read(ElfAddress(stub.start), stub.end - stub.start)?;
    if binary.is_x86() {
        let mut code = Decoder::with_ip(64, code, stub.start, DecoderOptions::NONE).into_iter();
        return Some(code.find(|instruction| instruction.is_jmp_near_indirect())?.ip_rel_memory_address());
    }
    // An arm64 stub starts with `adrp x16`, which gives the slot's page relative to the stub's, and `ldr
    // x17`, which gives the slot's offset within that page in 8-byte words.
    let [adrp, ldr]: [u32; 2] = bytemuck::pod_read_unaligned(code.get(..8)?);
    let pages = i64::from(((adrp >> 5 << 13) as i32 >> 11) | (adrp >> 29 & 3) as i32);
    let page = (stub.start & !0xfff).wrapping_add_signed(pages << 12);
    (adrp & 0x9f00_001f == 0x9000_0010).then_some(page.wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8))
}

/// The slot of each imported symbol, with its name.
fn slots<'e>(elf: &'e ElfFile64) -> impl Iterator<Item = (u64, &'e str)> {
    elf.dynamic_relocations().into_iter().flatten().filter_map(|(slot, relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        Some((slot, elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?.name().ok()?))
    })
}

/// The name of the stub at this address, such as `memcpy@plt`.
pub fn stub_name(binary: &Binary, ElfAddress(address): ElfAddress) -> Option<String> {
    let elf = binary.elf()?;
    name_by_slot(&elf, slot_of(binary, stubs(&elf).iter().find(|stub| stub.contains(&address))?)?)
}

fn name_by_slot(elf: &ElfFile64, slot: u64) -> Option<String> {
    slots(elf).find(|&(place, _)| place == slot).map(|(_, name)| format!("{name}@plt"))
}

/// The name of the import that is called by the x86-64 instruction whose last byte is at this address.
pub fn import_called_at(binary: &Binary, ElfAddress(last_byte): ElfAddress) -> Option<String> {
    let code = binary.read(ElfAddress(last_byte.checked_sub(5)?), 6).filter(|_| binary.is_x86())?;
    let (opcode, distance) = code.split_last_chunk()?;
    let target = last_byte.wrapping_add(1).wrapping_add_signed(i32::from_le_bytes(*distance).into());
    match opcode {
        [0xff, 0x15] => name_by_slot(&binary.elf()?, target),
        [_, 0xe8] => stub_name(binary, ElfAddress(target)),
        _ => None,
    }
}

/// The stubs and the slots through which the binary calls the imported functions that have these names.
pub fn ways_to_call(binary: &Binary, names: &[String]) -> Vec<ElfAddress> {
    let Some(elf) = binary.elf() else { return Vec::new() };
    let wanted = slots(&elf).filter(|(_, name)| names.iter().any(|wanted| wanted == name));
    let wanted: Vec<u64> = wanted.map(|(slot, _)| slot).collect();
    let is_wanted = |stub: &Range<u64>| slot_of(binary, stub).is_some_and(|slot| wanted.contains(&slot));
    let stubs = stubs(&elf).into_iter().filter(is_wanted).map(|stub| stub.start);
    stubs.chain(wanted.iter().copied()).map(ElfAddress).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_systems_program_has_a_stub_for_each_function_that_it_calls() {
        let binary = crate::target::Binaries::default().open("/bin/ls".as_ref(), "ls").unwrap();
        let elf = binary.elf().unwrap();
        let stubs =
            elf.sections().filter(|section| section.name().is_ok_and(|name| name.starts_with(".plt")));
        let addresses =
            stubs.flat_map(|section| (section.address()..section.address() + section.size()).step_by(8));
        let names: Vec<_> = addresses.filter_map(|address| stub_name(&binary, ElfAddress(address))).collect();
        assert!(names.iter().any(|name| name.starts_with("readdir") && name.ends_with("@plt")), "{names:?}");
    }
}
