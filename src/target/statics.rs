//! Finds the global variable at an address of a process.

use super::{AddressSpace, FileOffset, Mapping};
use crate::model::DataKind;
use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};

/// The static data at an address, if that lies in a segment of the program or of one of its libraries.
pub fn at(space: &AddressSpace, address: u64) -> Option<DataKind> {
    space.mappings.iter().find_map(|code| in_binary_of(code, address))
}

/// A binary's segments are loaded at fixed distances, so a mapping of its code says where its data is.
fn in_binary_of(code: &Mapping, address: u64) -> Option<DataKind> {
    let binary = code.binary.as_ref()?;
    let code_start = binary.address_of_mapping(FileOffset(code.offset), code.end - code.start)?;
    let in_file = address.wrapping_sub(code.start).wrapping_add(code_start.0);
    let holds = |start: u64, size: u64| in_file.wrapping_sub(start) < size;
    let elf = binary.elf().filter(|elf| elf.segments().any(|part| holds(part.address(), part.size())))?;
    let debug_file = binary.debug_file.get().and_then(|found| found.as_ref()?.elf());
    let mut symbols = debug_file.as_ref().unwrap_or(&elf).symbols().chain(elf.dynamic_symbols());
    let symbol =
        symbols.find(|found| found.kind() == SymbolKind::Data && holds(found.address(), found.size()));
    let symbol =
        symbol.and_then(|found| Some(addr2line::demangle_auto(found.name().ok()?.into(), None).into()));
    Some(DataKind::Static { module: binary.name.clone(), symbol })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Pid;
    use crate::target::Binaries;
    use std::sync::atomic::AtomicU64;

    static COUNTS: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];

    #[test]
    fn a_variable_with_no_bytes_in_the_file_is_named_and_the_heap_is_not() {
        let space = AddressSpace::read(Pid::own(), &mut Binaries::default()).unwrap();
        let name = at(&space, COUNTS[4000].as_ptr() as u64).unwrap().to_string();
        assert_eq!(name, "static cachelens::target::statics::tests::COUNTS");
        assert_eq!(at(&space, space.mappings.as_ptr() as u64), None);
    }
}
