//! Finds the instructions to probe, or sites, in a proxy's binaries. The proxy's profile names them by
//! function or by USDT mark.

use super::site::Site;
use super::{PROGRAMS, site_at};
use crate::profiles::{CallEdge, Probe, Proxy};
use crate::target::functions::{Call, Function, calls_in, copies_of, unknown_symbol_message};
use crate::target::references::{calls_of, users_of_text};
use crate::target::{Binary, ElfAddress};
use anyhow::{Result, bail};
use object::{Object, ObjectSection};
use std::rc::Rc;

pub struct FoundSites {
    pub sites: Vec<Site>,
    /// A message for each optional probe whose function is present but can't be used.
    pub notes: Vec<String>,
}

/// The error for a function that no binary has. Suggesting another name is slow, so that is left to `explain`.
#[derive(Debug)]
pub struct MissingFunction {
    symbol: String,
}

impl std::fmt::Display for MissingFunction {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "it has no function `{}`", self.symbol)
    }
}

/// Puts into words why `executable` lacks a proxy's sites.
pub fn explain(error: &anyhow::Error, executable: &Binary) -> String {
    let missing = error.downcast_ref::<MissingFunction>();
    missing
        .map_or_else(|| format!("{error:#}"), |missing| unknown_symbol_message(&missing.symbol, executable))
}

/// Finds the sites of each probe in the first of `binaries` that has any. `binaries[0]` is the executable.
pub fn find_sites(proxy: &Proxy, binaries: &[Rc<Binary>]) -> Result<FoundSites> {
    let (mut sites, mut notes) = (Vec::<Site>::new(), Vec::new());
    for probe in &proxy.probes {
        if probe.only_with.is_some()
            && binaries.iter().all(|binary| copies_of(binary, probe.only_with.as_slice()).is_empty())
        {
            continue;
        }
        let found = binaries
            .iter()
            .map(|binary| sites_in(binary, probe))
            .find(|found| !found.as_ref().is_ok_and(Vec::is_empty));
        let found = match (found, &probe.mark) {
            (Some(Err(error)), _) if probe.optional => {
                notes.push(format!("{error:#}"));
                continue;
            }
            (Some(found), _) => found?,
            (None, _) if probe.optional => continue,
            (None, Some(mark)) => bail!(
                "{} has no USDT mark {mark}; add the marks, or choose another --proxy",
                binaries[0].name
            ),
            (None, None) => {
                let symbol = probe.symbols.first().or(probe.user_of.as_ref()).cloned().unwrap_or_default();
                bail!(MissingFunction { symbol })
            }
        };
        for site in found {
            if let Some(other) = sites.iter().find(|other| other.is_at(&site)) {
                bail!(
                    "the linker folded `{}` and `{}` into one function; probe others",
                    other.symbol,
                    site.symbol
                );
            }
            sites.push(site);
        }
    }
    Ok(FoundSites { sites, notes })
}

/// Whether the binary's `.rodata` holds the text that identifies this proxy, which survives stripping.
pub fn has_identifying_text(proxy: &Proxy, binary: &Binary) -> bool {
    let rodata = binary.elf().and_then(|elf| elf.section_by_name(".rodata")?.data().ok());
    proxy
        .marker
        .as_ref()
        .zip(rodata)
        .is_some_and(|(text, data)| memchr::memmem::find(data, text.as_bytes()).is_some())
}

/// The sites of one probe in one binary: at each function's entry, at its calls to `at_call`, where its indirect calls
/// return, or in its callers. A site moves on to an instruction that the kernel can emulate where that is safe, because
/// any other must be single-stepped at each hit.
pub(super) fn sites_in(binary: &Rc<Binary>, probe: &Probe) -> Result<Vec<Site>> {
    let site = |symbol: &str, elf_address: ElfAddress| site_at(binary, probe, symbol, elf_address);
    let site_from = |symbol: &str, function: Function, address: ElfAddress| {
        let length = function.size.saturating_sub(address.since(function.address));
        site(symbol, address).map(|site| site.moved_to_emulated_instruction(address, length))
    };
    let mut sites = Vec::new();
    for program in PROGRAMS {
        sites.extend(program.further_sites(binary, probe)?);
    }
    if let Some((edge, symbol)) = probe.in_callers.zip(probe.symbols.first()) {
        for (caller, call) in calls_of(binary, &probe.symbols) {
            sites.push(site_from(
                symbol,
                caller,
                if edge == CallEdge::Before { call.address } else { call.next },
            )?);
        }
        return Ok(sites);
    }
    let unnamed = probe.user_of.iter().flat_map(|text| {
        users_of_text(binary, text).into_iter().map(|function| Function { name: text, ..function })
    });
    for function in copies_of(binary, &probe.symbols).into_values().chain(unnamed) {
        if let Some(callee) = &probe.at_call {
            let calls = calls_of(binary, std::slice::from_ref(callee));
            for (_, call) in calls.iter().filter(|(caller, _)| caller.address == function.address) {
                sites.push(site_from(function.name, function, call.address)?);
            }
        } else if probe.after_callbacks {
            for Call { next, .. } in
                calls_in(binary, function).into_iter().filter(|call| call.target.is_none())
            {
                sites.push(site_from(function.name, function, next)?);
            }
        } else {
            sites.push(site_from(function.name, function, function.address)?);
        }
    }
    Ok(sites)
}
