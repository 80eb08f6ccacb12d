//! Finds the instructions to probe, or sites, in a proxy's binaries. The proxy's profile names them by
//! function or by USDT mark.

use super::site::Site;
use super::{PROGRAMS, site_at};
use crate::profiles::{Probe, Proxy};
use crate::target::functions::{Call, calls_in, copies_of, unknown_symbol_message};
use crate::target::{Binary, ElfAddress};
use anyhow::{Result, bail};
use object::{Object, ObjectSection};
use std::rc::Rc;

pub struct FoundSites {
    pub sites: Vec<Site>,
    /// A message for each optional probe whose function is present but can't be used.
    pub notes: Vec<String>,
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
            (None, None) => bail!(unknown_symbol_message(&probe.symbols[0], &binaries[0])),
        };
        for site in found {
            let same_instruction =
                |other: &&Site| other.binary.id == site.binary.id && other.file_offset == site.file_offset;
            if let Some(other) = sites.iter().find(same_instruction) {
                bail!(
                    "the linker folded `{}` and `{}` into one function; probe others",
                    other.symbol,
                    site.symbol
                );
            }
            sites.push(site);
        }
    }
    sites.sort_by_key(|site| site.binary.id);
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

/// The sites of one probe in one binary: at each function's entry, at its calls to `at_call`, or, with
/// `after_callbacks`, where its indirect calls return. A site moves on to an instruction that the kernel can
/// emulate where that is safe, because any other must be single-stepped at each hit.
pub(super) fn sites_in(binary: &Rc<Binary>, probe: &Probe) -> Result<Vec<Site>> {
    let site = |symbol: &str, elf_address: ElfAddress| site_at(binary, probe, symbol, elf_address);
    let mut sites = Vec::new();
    for program in PROGRAMS {
        sites.extend(program.non_function_sites(binary, probe)?);
    }
    for (address, function) in copies_of(binary, &probe.symbols) {
        let (symbol, size) = (function.name, function.size);
        let calls = || calls_in(binary, function);
        if let Some(callee) = &probe.at_call {
            let targets = copies_of(binary, std::slice::from_ref(callee));
            for call in calls()
                .into_iter()
                .filter(|call| call.target.is_some_and(|target| targets.contains_key(&target)))
            {
                sites.push(site(symbol, call.address)?);
            }
        } else if probe.after_callbacks {
            for Call { next, .. } in calls().into_iter().filter(|call| call.target.is_none()) {
                sites.push(
                    site(symbol, next)?
                        .moved_to_emulated_instruction(next, size.saturating_sub(next.since(address))),
                );
            }
        } else {
            sites.push(site(symbol, address)?.moved_to_emulated_instruction(address, size));
        }
    }
    Ok(sites)
}
