//! Gives a type to each of the two ways to name a place in a binary. An address in a running process is a
//! plain `u64`.
//!
//! `Mapping::file_offset` converts a running process's address to a `FileOffset`, and `Binary::address_of`
//! converts that to an `ElfAddress`.

/// A place in a binary's file, which is how uprobes and mappings name code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileOffset(pub u64);

/// An address as the linker gave it, which is how symbols, unwind tables and the binary's own pointers name
/// things.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ElfAddress(pub u64);

impl ElfAddress {
    /// The bytes from `start` to this address. The subtraction wraps, since a binary's tables may hold
    /// anything.
    pub fn since(self, start: ElfAddress) -> u64 {
        self.0.wrapping_sub(start.0)
    }

    pub fn range(start: u64, end: u64) -> std::ops::Range<ElfAddress> {
        ElfAddress(start)..ElfAddress(end)
    }
}
