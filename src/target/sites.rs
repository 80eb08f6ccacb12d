//! Turns a proxy's profile into places in its binaries.

use super::functions::{Call, calls_in, copies_of, missing};
use super::marks::{self, Operand};
use super::{Binary, nginx, pingora, prologue};
use crate::profiles::{Action, Key, Probe, Proxy, RouteSource, StatusSource};
use anyhow::{Context, Result, bail, ensure};
use object::{Architecture, Object, ObjectSection};
use std::rc::Rc;

#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    Named(String),
    CountedString { offset: u32, others: nginx::Fields },
    RequestLine,
    UriSlices([u32; 2]),
    Arguments,
}

#[derive(Clone)]
pub struct Site {
    pub binary: Rc<Binary>,
    pub file_offset: u64,
    pub symbol: String,
    pub single_stepped: bool,
    pub actions: Vec<Action>,
    pub key: Key,
    /// Only where a request starts.
    pub route: Option<Route>,
    /// Never `Nginx`, which has become an offset.
    pub status: Option<StatusSource>,
    /// Only for a mark.
    pub operands: Option<Vec<Operand>>,
}

/// Each probe goes in the first of `binaries` that has its function. The first of all is the executable.
///
/// An optional probe that is there and can't be used gives a note.
pub fn find_sites(proxy: &Proxy, binaries: &[Rc<Binary>]) -> Result<(Vec<Site>, Vec<String>)> {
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
            (None, None) => bail!(missing(&probe.symbols[0], &binaries[0])),
        };
        for site in found {
            let same =
                |other: &&Site| other.binary.id == site.binary.id && other.file_offset == site.file_offset;
            if let Some(other) = sites.iter().find(same) {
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
    Ok((sites, notes))
}

/// Whether the binary is this proxy, whatever symbols it has kept.
pub fn is_marked(proxy: &Proxy, binary: &Binary) -> bool {
    let constants = binary.elf().and_then(|elf| elf.section_by_name(".rodata")?.data().ok());
    proxy
        .marker
        .as_ref()
        .zip(constants)
        .is_some_and(|(text, data)| memchr::memmem::find(data, text.as_bytes()).is_some())
}

fn route_in(binary: &Binary, probe: &Probe, symbol: &str) -> Result<Option<Route>> {
    let name = &binary.name;
    Ok(Some(match &probe.route {
        _ if !probe.actions.contains(&Action::Start) && probe.actions != [Action::Accept] => return Ok(None),
        RouteSource::Symbol => Route::Named(symbol.into()),
        RouteSource::RequestLine => Route::RequestLine,
        RouteSource::Arguments => Route::Arguments,
        RouteSource::PingoraHeader => Route::UriSlices(pingora::uri_slices(binary).with_context(|| {
            format!("HTTP/2 requests are not measured, because {name} does not show where it keeps their paths; add the USDT marks")
        })?),
        RouteSource::NginxVariable(variable) => {
            let offset = nginx::variable_offset(binary, variable).with_context(|| {
                format!("can't find where {name} keeps ${variable}; give its offset in a proxy profile, as route = {{ arg0-string = OFFSET }}")
            })?;
            Route::CountedString { offset, others: nginx::Fields::of(binary) }
        }
        &RouteSource::Arg0String(offset) => {
            let known: Vec<u32> = ["uri", "request_uri"].iter().filter_map(|variable| nginx::variable_offset(binary, variable)).collect();
            ensure!(known.is_empty() || known.contains(&offset), "the profile puts the path at offset {offset}, and {name}'s own code puts it at {}; correct the profile", known[0]);
            Route::CountedString { offset, others: nginx::Fields::of(binary) }
        }
    }))
}

fn sites_in(binary: &Rc<Binary>, probe: &Probe) -> Result<Vec<Site>> {
    let site = |symbol: &str, address: u64| -> Result<Site> {
        Ok(Site {
            binary: binary.clone(),
            file_offset: binary
                .offset_of(address)
                .with_context(|| format!("`{symbol}` lies outside {}", binary.name))?,
            symbol: symbol.into(),
            single_stepped: false,
            actions: probe.actions.clone(),
            key: probe.key,
            route: route_in(binary, probe, symbol)?,
            status: match probe.status {
                Some(StatusSource::Nginx) => nginx::status_offset(binary).map(StatusSource::Arg0Field),
                other => other,
            },
            operands: None,
        })
    };
    let mut sites = Vec::new();
    if let Some(mark) = &probe.mark {
        for (address, operands) in marks::find(binary, mark)? {
            let site = site(mark, address)?;
            ensure!(
                site.arguments() <= operands.len(),
                "the mark {mark} has {} arguments, and needs {}",
                operands.len(),
                site.arguments()
            );
            sites.push(Site { operands: Some(operands), ..site });
        }
    }
    for (address, (symbol, size)) in copies_of(binary, &probe.symbols) {
        let calls = || calls_in(binary, address, size);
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
                        .moved_to_cheap_instruction(next, size.saturating_sub(next.wrapping_sub(address))),
                );
            }
        } else {
            sites.push(site(symbol, address)?.moved_to_cheap_instruction(address, size));
        }
    }
    Ok(sites)
}

impl Site {
    /// How many of the first arguments it reads.
    fn arguments(&self) -> usize {
        match (&self.route, self.key, self.status) {
            (Some(Route::RequestLine), ..) => 4,
            (Some(Route::Arguments), ..) => 3,
            (_, Key::Arg1, _) | (.., Some(StatusSource::Arg1)) => 2,
            (None | Some(Route::Named(_)), Key::Current | Key::Suspended | Key::Thread, None) => 0,
            _ => 1,
        }
    }

    fn moved_to_cheap_instruction(self, address: u64, size: u64) -> Site {
        let x86 = self.binary.elf().is_some_and(|elf| elf.architecture() == Architecture::X86_64);
        let code = self.binary.read(address, size).filter(|_| x86);
        let emulated = code.and_then(|code| {
            prologue::emulated_site(code, self.arguments(), self.actions == [Action::Suspend])
        });
        Site {
            file_offset: self.file_offset + emulated.unwrap_or(0),
            single_stepped: x86 && emulated.is_none(),
            ..self
        }
    }
}
