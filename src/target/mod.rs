//! The processes under study, and the files that they run. Everything read from them is untrusted.

mod binary;
mod command;
mod functions;
pub mod luajit;
mod maps;
pub mod marks;
mod nginx;
mod pingora;
pub mod process;
mod prologue;
pub mod resident;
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
