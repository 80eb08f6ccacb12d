//! Names the stubs of the procedure linkage table (PLT), through which x86-64 code calls other libraries. The
//! linker gives them no symbols.

use super::Binary;
use super::address::ElfAddress;
use iced_x86::{Decoder, DecoderOptions};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

/// The size of a stub, unless its section's header gives another.
const STUB_BYTES: u64 = 16;

/// The name of the stub at this address, such as `memcpy@plt`. A stub jumps through a slot of the global
/// offset table, and the slot's relocation names the function.
pub fn stub_name(binary: &Binary, ElfAddress(address): ElfAddress) -> Option<String> {
    let elf = binary.elf().filter(|_| binary.is_x86())?;
    let mut sections =
        [".plt", ".plt.sec", ".plt.got"].into_iter().filter_map(|name| elf.section_by_name(name));
    let section = sections.find(|section| address.wrapping_sub(section.address()) < section.size())?;
    let size = Some(section.elf_section_header().sh_entsize.get(elf.endian())).filter(|&size| size > 0);
    let size = size.unwrap_or(STUB_BYTES);
    let start = address - (address - section.address()) % size;
    let mut code =
        Decoder::with_ip(64, binary.read(ElfAddress(start), size)?, start, DecoderOptions::NONE).into_iter();
    let slot = code.find(|instruction| instruction.is_jmp_near_indirect())?.ip_rel_memory_address();
    let (_, relocation) = elf.dynamic_relocations()?.find(|&(place, _)| place == slot)?;
    let RelocationTarget::Symbol(index) = relocation.target() else { return None };
    Some(format!("{}@plt", elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?.name().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(not(target_arch = "x86_64"), ignore = "only x86-64's stubs are named")]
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
