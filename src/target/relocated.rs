//! Reads the pointers in a binary's data as the dynamic linker will have left them, less the load address.

use super::{Binary, ElfAddress};
use object::{Object, ObjectSection};
use std::collections::HashMap;

pub struct Relocated<'b> {
    binary: &'b Binary,
    /// The words that relocations replace, by address. A program that is not position-independent has few.
    replaced: HashMap<u64, u64>,
}

impl<'b> Relocated<'b> {
    pub fn of(binary: &'b Binary) -> Relocated<'b> {
        let elf = binary.elf();
        let relocations = elf.iter().filter_map(|elf| elf.dynamic_relocations()).flatten();
        let replaced =
            relocations.map(|(address, relocation)| (address, relocation.addend() as u64)).collect();
        Relocated { binary, replaced }
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        let in_file = || Some(u64::from_le_bytes(self.binary.read(ElfAddress(address), 8)?.try_into().ok()?));
        self.replaced.get(&address).copied().or_else(in_file)
    }

    /// The first `N` words of a structure.
    pub fn words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let mut words = [0; N];
        for (word, index) in words.iter_mut().zip(0..) {
            *word = self.word(address.checked_add(8 * index)?)?;
        }
        Some(words)
    }

    /// The address of each word of a section.
    pub fn addresses_in(&self, section: &str) -> impl Iterator<Item = u64> + use<> {
        let range = self.binary.elf().and_then(|elf| {
            let section = elf.section_by_name(section)?;
            Some(section.address()..section.address().checked_add(section.data().ok()?.len() as u64)?)
        });
        range.unwrap_or_default().step_by(8)
    }
}
