//! Finds a binary's functions by name.

use super::Binary;
use crate::model::suggestion;
use iced_x86::{Decoder, DecoderOptions};
use object::{Architecture, Object, ObjectSymbol, SymbolKind};
use std::collections::BTreeMap;

fn functions(binary: &Binary) -> Vec<(&str, u64, u64)> {
    let Some(elf) = binary.elf() else { return Vec::new() };
    let defined = elf
        .symbols()
        .chain(elf.dynamic_symbols())
        .filter(|s| s.kind() == SymbolKind::Text && s.is_definition());
    defined.filter_map(|symbol| Some((symbol.name().ok()?, symbol.address(), symbol.size()))).collect()
}

/// Every copy of the wanted functions, by ELF address, with the name that it was wanted by and its size.
pub fn copies_of<'w>(binary: &Binary, wanted: &'w [String]) -> BTreeMap<u64, (&'w str, u64)> {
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

/// A name that is the same for both of Rust's manglings, for each instance of a generic, and for a C compiler's clones.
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

pub struct Call {
    pub address: u64,
    /// The address that the call returns to.
    pub next: u64,
    /// The callee's address, or `None` for a call through a pointer.
    pub target: Option<u64>,
}

pub fn calls_in(binary: &Binary, function: u64, size: u64) -> Vec<Call> {
    let code = binary.read(function, size).unwrap_or_default();
    if binary.elf().is_some_and(|elf| elf.architecture() == Architecture::X86_64) {
        let calls = Decoder::with_ip(64, code, function, DecoderOptions::NONE)
            .into_iter()
            .filter(|at| at.is_call_near() || at.is_call_near_indirect());
        return calls
            .map(|at| Call {
                address: at.ip(),
                next: at.next_ip(),
                target: at.is_call_near().then(|| at.near_branch_target()),
            })
            .collect();
    }
    // `bl` has six fixed bits and then a signed distance in words. `blr` is fixed but for its register.
    let call = |(word, index): (u32, u64)| {
        let address = function.wrapping_add(4 * index);
        let target =
            (word >> 26 == 0b100101).then(|| address.wrapping_add_signed(((word as i32) << 6 >> 4).into()));
        (target.is_some() || word & !0x3e0 == 0xd63f_0000).then_some(Call {
            address,
            next: address.wrapping_add(4),
            target,
        })
    };
    code.chunks_exact(4).map(bytemuck::pod_read_unaligned).zip(0..).filter_map(call).collect()
}

pub fn missing(symbol: &str, binary: &Binary) -> String {
    let similar = functions(binary).into_iter().map(|function| plain_name(function.0));
    let hint = suggestion(symbol, similar.filter(|name| name.len().abs_diff(symbol.len()) <= 3))
        .unwrap_or("it may be inlined or stripped, so choose a function that `nm -C` lists".into());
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
