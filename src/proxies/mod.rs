//! Holds what cachelens knows of particular programs, one folder each. Their BPF is in `bpf/proxies/`.
//!
//! A proxy's profile, a TOML file, says which functions to probe. This module turns the profile into sites:
//! the instructions to probe, each with its actions. What a profile can't say, because it changes from build
//! to build, is read from the binary by that program's implementation of `ProgramSupport`.

pub mod luajit;
mod marks;
pub mod nginx;
mod pingora;
mod search;
mod site;

pub use search::{find_sites, has_identifying_text};
pub use site::{Operand, OperandLocation, RequestFields, Route, Site, Status};

use crate::profiles::Probe;
use crate::target::{Binary, ElfAddress};
use anyhow::Result;
use std::rc::Rc;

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
    /// The sites of a probe that names something other than functions.
    fn non_function_sites(&self, _binary: &Rc<Binary>, _probe: &Probe) -> Result<Vec<Site>> {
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

    /// The offset from a thread's pointer to the id of the async task that the thread is running.
    fn task_id_offset(&self, _executable: &Binary) -> Option<i32> {
        None
    }

    /// The layout of the interpreter in a binary, or the reason why its stacks can't be walked.
    fn interpreter(&self, _binary: &Binary) -> Option<Result<luajit::Layout, String>> {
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

/// The sites for following requests at their socket calls, or `None` if the build needs all of `sites`.
pub fn socket_sites(sites: &[Site], traffic: Traffic) -> Option<Vec<Site>> {
    PROGRAMS.iter().find_map(|program| program.socket_sites(sites, traffic))
}

/// Where a program's threads keep the id of their running async task, or `None` if that is not known.
pub fn task_id_offset(executable: &Binary) -> Option<i32> {
    PROGRAMS.iter().find_map(|program| program.task_id_offset(executable))
}
