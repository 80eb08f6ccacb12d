//! Holds what cachelens knows of particular programs, one folder each. Their BPF is in `bpf/proxies/`.
//!
//! A proxy's profile, a TOML file, says which functions to probe. This module turns the profile into sites:
//! the instructions to probe, each with its actions. What a profile can't say, because it changes from build
//! to build, is read from the binary by that program's implementation of `ProgramSupport`.

mod build;
pub mod luajit;
mod marks;
pub mod nginx;
mod pingora;
mod search;
mod site;
mod tls;

pub use build::{Build, Means, Method, recognise};
pub use search::explain;
pub use site::{Operand, OperandLocation, PT_REGS_ORDER, RequestFields, Route, Site, Status};

use crate::model::DataKind;
use crate::profiles::{Probe, Proxy};
use crate::target::heap::Block;
use crate::target::{Binary, ElfAddress, Mapping, Memory};
use anyhow::Result;
use std::rc::Rc;

/// How BPF tells which request a socket call is for: not at all, by NGINX's structures, by the running async
/// task (`Polls` also probes each run of a task), or by the socket alone. The order is that of
/// `enum follower` in `bpf/shared/settings.h`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Follower {
    #[default]
    Nothing,
    Nginx,
    Tasks,
    Polls,
    Connections,
}

/// What can be found of a proxy's async tasks in a binary with no symbols.
#[derive(Default)]
struct TaskSites {
    /// The offset from a thread's pointer to the id of the task that the thread is running.
    id_offset: Option<i32>,
    /// The sites that show each poll of any task, and the life of each HTTP/2 stream.
    for_requests: Vec<Site>,
    /// The sites that show the life of each subrequest.
    for_subrequests: Vec<Site>,
    /// Whether the tasks of HTTP/2's streams were found.
    has_streams: bool,
}

/// How much the socket calls of a proxy with async tasks show of its requests. Each kind needs more uprobes than the
/// one before it, and the order is that of `enum traffic` in `bpf/shared/settings.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    /// HTTP/1 that can be read as it passes.
    Plain,
    /// HTTP/1 that can't be, as under TLS.
    Opaque,
    /// Requests that make no socket calls of their own, as HTTP/2's do.
    Hidden,
}

const PROGRAMS: [&dyn ProgramSupport; 4] = [&nginx::Nginx, &pingora::Pingora, &luajit::LuaJit, &marks::Marks];

/// The support for one particular program. Every implementation is asked about every probe and binary, and
/// ignores those that are not its own.
trait ProgramSupport {
    /// The sites of a probe that are not in the functions that it names, such as marks and inlined copies.
    fn further_sites(&self, _binary: &Rc<Binary>, _probe: &Probe) -> Result<Vec<Site>> {
        Ok(Vec::new())
    }

    /// Fills in where this build keeps a request's route (its class, read from its path) and HTTP status.
    fn fill_in_offsets(&self, _site: &mut Site, _probe: &Probe) -> Result<()> {
        Ok(())
    }

    /// The few sites that are needed to follow requests at their socket calls, in place of all the `sites` of a
    /// profile. Returns `None` if this build can't be followed that way.
    fn socket_sites(&self, _sites: &[Site], _traffic: Traffic) -> Option<Vec<Site>> {
        None
    }

    /// What the executable's async tasks show, if the profile says that it has them.
    fn task_sites(&self, _proxy: &Proxy, _executable: &Rc<Binary>) -> Option<TaskSites> {
        None
    }

    /// The sites at which a proxy with async tasks begins to parse an HTTP/1 request, found with no symbols.
    fn parser_sites(&self, _executable: &Rc<Binary>) -> Vec<Site> {
        Vec::new()
    }

    /// Whether BPF has code that is specific to this executable for following its socket calls.
    fn has_own_follower(&self, _executable: &Binary) -> bool {
        false
    }

    /// The layout of the interpreter in a binary, or the reason why its stacks can't be walked.
    fn interpreter(&self, _binary: &Binary) -> Option<Result<luajit::Layout, String>> {
        None
    }

    /// What a block of the heap holds, if it is one of this program's own structures.
    fn kind_of_block(&self, _block: &Block, _memory: &Memory) -> Option<DataKind> {
        None
    }

    /// What a mapping of shared memory holds, if it is one of this program's own.
    fn kind_of_shared_memory(&self, _mapping: &Mapping, _memory: &Memory) -> Option<DataKind> {
        None
    }
}

/// Makes the site at an address, and lets each known program add the offsets that it reads from the binary.
fn site_at(binary: &Rc<Binary>, probe: &Probe, symbol: &str, elf_address: ElfAddress) -> Result<Site> {
    let mut site = Site::new(binary, probe, symbol, elf_address)?;
    PROGRAMS.iter().try_for_each(|program| program.fill_in_offsets(&mut site, probe))?;
    Ok(site)
}

/// The layout of the interpreter in a binary, or `None` if it has none that we know.
pub fn interpreter_in(binary: &Binary) -> Option<Result<luajit::Layout, String>> {
    PROGRAMS.iter().find_map(|program| program.interpreter(binary))
}

/// What a block of the heap holds, as nearly as can be told.
pub fn kind_of_block(block: &Block, memory: &Memory) -> DataKind {
    let known = PROGRAMS.iter().find_map(|program| program.kind_of_block(block, memory));
    known.unwrap_or(DataKind::Heap { most_bytes: Some(block.size_class()) })
}

/// What a mapping of shared memory holds, as nearly as can be told.
pub fn kind_of_shared_memory(mapping: &Mapping, memory: &Memory) -> DataKind {
    let known = PROGRAMS.iter().find_map(|program| program.kind_of_shared_memory(mapping, memory));
    known.unwrap_or(DataKind::SharedMemory)
}

/// Whether an executable needs `Follower::Nginx`, and none of the others.
pub fn has_own_follower(executable: &Binary) -> bool {
    PROGRAMS.iter().any(|program| program.has_own_follower(executable))
}
