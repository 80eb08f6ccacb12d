//! Inspects the target: the processes under study, and the files that they run. Everything read from them is
//! untrusted.

mod address;
mod binary;
mod command;
pub mod container;
pub mod dataflow;
pub mod debug_file;
pub mod functions;
pub mod heap;
mod listening;
mod maps;
mod memory;
mod plt;
pub mod process;
pub mod prologue;
pub mod references;
pub mod relocated;
pub mod resident;
mod selection;
mod shared_dwarf;
pub mod statics;
mod symbol_file;
mod symbols;
mod truncation;
pub mod unwind;
#[cfg(test)]
mod witnesses;

pub use address::{ElfAddress, FileOffset};
pub use binary::{Binaries, Binary};
pub use command::HeldCommand;
pub use container::{ContainerChoice, Containers};
pub use listening::listens_on_tcp;
pub use maps::{AddressSpace, Mapping};
pub use memory::Memory;
pub use selection::Selection;
pub use symbol_file::SymbolFile;
pub use symbols::Symbols;
