//! The processes under study, and the files that they run. Everything read from them is untrusted.

mod binary;
mod command;
pub mod luajit;
mod maps;
mod nginx;
pub mod process;
mod prologue;
pub mod referenced;
mod selection;
mod sites;
mod symbols;
pub mod unwind;

pub use binary::{Binaries, Binary};
pub use command::HeldCommand;
pub use maps::{AddressSpace, Mapping};
pub use selection::Selection;
pub use sites::{Route, Site, find_sites, is_marked};
pub use symbols::Symbols;
