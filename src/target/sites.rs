//! Turns a proxy's profile into places in its binaries.

use super::{Binary, nginx, prologue};
use crate::model::did_you_mean;
use crate::profiles::{Action, Key, Probe, Proxy, RouteSource, StatusSource};
use anyhow::{Context, Result, bail};
use object::{Architecture, Object, ObjectSymbol, SymbolKind};
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    Named(String),
    CountedString { offset: u32 },
    RequestLine,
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
    pub status_offset: Option<u32>,
}

/// Each probe goes in the first of `binaries` that has its function. The first of all is the executable.
pub fn find_sites(proxy: &Proxy, binaries: &[Rc<Binary>]) -> Result<Vec<Site>> {
    let mut sites: Vec<Site> = Vec::new();
    for probe in &proxy.probes {
        let mut copies = binaries.iter().map(|binary| (binary, copies_of(binary, &probe.symbols)));
        let Some((binary, copies)) = copies.find(|(_, copies)| !copies.is_empty()) else {
            if probe.optional {
                continue;
            }
            bail!(missing(&probe.symbols[0], &binaries[0]));
        };
        for (address, (symbol, size)) in copies {
            let site = site_in(binary, probe, symbol, address, size)?;
            let same = |other: &&Site| other.binary.id == binary.id && other.file_offset == site.file_offset;
            if let Some(other) = sites.iter().find(same) {
                bail!("the linker folded `{}` and `{symbol}` into one function; probe others", other.symbol);
            }
            sites.push(site);
        }
    }
    Ok(sites)
}

/// Whether the binary is this proxy, whatever symbols it has kept.
pub fn is_marked(proxy: &Proxy, binary: &Binary) -> bool {
    use object::ObjectSection;
    let constants = binary.elf().and_then(|elf| elf.section_by_name(".rodata")?.data().ok());
    proxy
        .marker
        .as_ref()
        .zip(constants)
        .is_some_and(|(text, data)| memchr::memmem::find(data, text.as_bytes()).is_some())
}

fn site_in(binary: &Rc<Binary>, probe: &Probe, symbol: &str, address: u64, size: u64) -> Result<Site> {
    let route = match &probe.route {
        _ if !probe.actions.contains(&Action::Start) => None,
        RouteSource::Symbol => Some(Route::Named(symbol.into())),
        RouteSource::RequestLine => Some(Route::RequestLine),
        RouteSource::NginxVariable(name) => {
            let offset = nginx::variable_offset(binary, name);
            let offset = offset.with_context(|| format!("can't find where {} keeps ${name}", binary.name))?;
            Some(Route::CountedString { offset })
        }
    };
    let status_offset = probe.status.and_then(|source| match source {
        StatusSource::Nginx => nginx::status_offset(binary),
        StatusSource::Arg0Field(offset) => Some(offset),
    });
    let arguments = match (&route, probe.key) {
        (Some(Route::RequestLine), _) => 4,
        (Some(Route::CountedString { .. }), _) | (_, Key::Arg0 | Key::Arg0Field(_)) => 1,
        _ => status_offset.is_some().into(),
    };
    let x86 = binary.elf().is_some_and(|elf| elf.architecture() == Architecture::X86_64);
    let emulated = binary
        .read(address, size)
        .filter(|_| x86)
        .and_then(|code| prologue::emulated_site(code, arguments, probe.actions == [Action::Suspend]));
    let entry =
        binary.offset_of(address).with_context(|| format!("`{symbol}` lies outside {}", binary.name))?;
    Ok(Site {
        binary: binary.clone(),
        file_offset: entry + emulated.unwrap_or(0),
        symbol: symbol.into(),
        single_stepped: x86 && emulated.is_none(),
        actions: probe.actions.clone(),
        key: probe.key,
        route,
        status_offset,
    })
}

fn functions(binary: &Binary) -> Vec<(&str, u64, u64)> {
    let Some(elf) = binary.elf() else { return Vec::new() };
    let defined = elf
        .symbols()
        .chain(elf.dynamic_symbols())
        .filter(|s| s.kind() == SymbolKind::Text && s.is_definition());
    defined.filter_map(|symbol| Some((symbol.name().ok()?, symbol.address(), symbol.size()))).collect()
}

/// The name as wanted and the size, by address.
fn copies_of<'w>(binary: &Binary, wanted: &'w [String]) -> BTreeMap<u64, (&'w str, u64)> {
    let mut copies = BTreeMap::new();
    let functions = functions(binary);
    for name in wanted {
        let plain = plain_name(name);
        // Demangling every symbol of a large binary is slow, and each mangling keeps the words as they are.
        let last_word = plain.rsplit("::").find(|word| !word.starts_with('{')).unwrap_or(name);
        for &(symbol, address, size) in &functions {
            if symbol == name || symbol.contains(last_word) && plain_name(symbol) == plain {
                copies.insert(address, (name.as_str(), size));
            }
        }
    }
    copies
}

/// The same for both of Rust's manglings, for each instance of a generic, and for a C compiler's clones.
fn plain_name(symbol: &str) -> String {
    let demangled = format!("{:#}", rustc_demangle::demangle(symbol));
    let whole = [".isra", ".constprop", ".llvm", ".lto_priv"]
        .iter()
        .fold(demangled.as_str(), |name, suffix| name.split_once(suffix).map_or(name, |(head, _)| head));
    let (mut plain, mut depth) = (String::new(), 0);
    for c in whole.strip_prefix('<').unwrap_or(whole).chars() {
        match c {
            '<' => depth += 1,
            '>' => depth = (depth - 1).max(0),
            _ if depth == 0 => plain.push(c),
            _ => {}
        }
    }
    plain.trim_end_matches("::").into()
}

fn missing(symbol: &str, binary: &Binary) -> String {
    let similar = functions(binary).into_iter().map(|function| plain_name(function.0));
    let near = did_you_mean(symbol, similar.filter(|name| name.len().abs_diff(symbol.len()) <= 3));
    let hint = if near.ends_with('?') {
        near
    } else {
        "it may be inlined or stripped, so choose a function that `nm -C` lists".into()
    };
    format!("unknown symbol: {} has no function `{symbol}`; {hint}", binary.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_function_has_one_plain_name() {
        for symbol in [
            "_ZN8httparse7Request5parse17h0123456789abcdefE",
            "_RNvMCs1234_8httparseNtB2_7Request5parse",
            "<httparse::Request<'h>>::parse",
            "httparse::Request::parse::<Vec<u8>>",
        ] {
            assert_eq!(plain_name(symbol), "httparse::Request::parse", "{symbol}");
        }
        assert_eq!(plain_name("handle.constprop.0.isra.0"), "handle");
        assert_ne!(plain_name("handle.cold"), "handle");
    }
}
