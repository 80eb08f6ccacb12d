//! Finds a binary's functions by name, and the calls that they make.

use super::Binary;
use super::address::ElfAddress;
use crate::model::suggestion;
use cpp_demangle::DemangleOptions;
use iced_x86::{Decoder, DecoderOptions, Instruction};
use object::{Object, ObjectSymbol, SymbolKind};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Function<'n> {
    pub name: &'n str,
    pub address: ElfAddress,
    pub size: u64,
}

impl Function<'static> {
    fn spanning(range: &Range<ElfAddress>) -> Function<'static> {
        Function { name: "", address: range.start, size: range.end.since(range.start) }
    }

    /// Every function that has an unwind entry. They have no names.
    pub fn all(binary: &Binary) -> impl Iterator<Item = Function<'static>> {
        binary.unwind_table().functions.iter().map(Function::spanning)
    }

    /// The function whose unwind entry covers this address. It has no name.
    pub fn at(binary: &Binary, address: ElfAddress) -> Option<Function<'static>> {
        binary.unwind_table().function_at(address).map(Function::spanning)
    }
}

/// The instructions of an x86-64 function. A function of any other machine has none.
pub fn instructions<'b>(
    binary: &'b Binary,
    function: Function,
) -> impl Iterator<Item = Instruction> + use<'b> {
    let code = binary.read(function.address, function.size).filter(|_| binary.is_x86());
    Decoder::with_ip(64, code.unwrap_or_default(), function.address.0, DecoderOptions::NONE).into_iter()
}

/// The functions that have symbols, in the binary itself or in its debug file if that has been found.
fn functions(binary: &Binary) -> Vec<Function<'_>> {
    let debug_file = binary.debug_file.get().and_then(Option::as_deref);
    [binary].into_iter().chain(debug_file).flat_map(functions_in_file).collect()
}

fn functions_in_file(binary: &Binary) -> Vec<Function<'_>> {
    let Some(elf) = binary.elf() else { return Vec::new() };
    let defined = elf
        .symbols()
        .chain(elf.dynamic_symbols())
        .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition());
    defined
        .filter_map(|symbol| {
            Some(Function {
                name: symbol.name().ok()?,
                address: ElfAddress(symbol.address()),
                size: symbol.size(),
            })
        })
        .collect()
}

/// Every copy of the wanted functions, such as generic instances and compiler clones, by address. Each
/// carries its name as spelled in `wanted`.
pub fn copies_of<'w>(binary: &Binary, wanted: &'w [String]) -> BTreeMap<ElfAddress, Function<'w>> {
    let mut copies = BTreeMap::new();
    let functions = functions(binary);
    for name in wanted {
        let plain = plain_name(name);
        // Demangling every symbol of a large binary is slow. The manglings of Rust and C++ keep identifiers
        // as they are, so only the symbols that contain the last one are demangled.
        let without_parameters = plain.rsplit_once('(').map_or(plain.as_str(), |(head, _)| head);
        let last_word = without_parameters.rsplit("::").find(|word| !word.starts_with('{')).unwrap_or(name);
        let is_wanted =
            |symbol: &str| plain_name(symbol) == plain || cpp_names(symbol).any(|cpp| cpp == *name);
        for &Function { name: symbol, address, size } in &functions {
            if symbol == name || symbol.contains(last_word) && is_wanted(symbol) {
                copies.insert(address, Function { name, address, size });
            }
        }
    }
    copies
}

/// A C++ function's name as `nm -C` lists it, and then without its parameters. A clone has the same names,
/// but a function's cold part has none, since it is not where the function is entered.
fn cpp_names(symbol: &str) -> impl Iterator<Item = String> {
    let (mangled, suffix) = symbol.split_once('.').unwrap_or((symbol, ""));
    let parsed = cpp_demangle::Symbol::new(mangled).ok().filter(|_| !suffix.contains("cold"));
    let forms = [DemangleOptions::new(), DemangleOptions::new().no_params().no_return_type()];
    forms.into_iter().filter_map(move |options| parsed.as_ref()?.demangle_with_options(&options).ok())
}

/// A name that is the same for both of Rust's manglings, for each instance of a generic, and for a C
/// compiler's clones.
fn plain_name(symbol: &str) -> String {
    let demangled = format!("{:#}", rustc_demangle::demangle(symbol));
    let without_suffix = [".isra", ".constprop", ".llvm", ".lto_priv"]
        .iter()
        .fold(demangled.as_str(), |name, suffix| name.split_once(suffix).map_or(name, |(head, _)| head));
    let (mut plain, mut depth) = (String::new(), 0);
    for c in without_suffix.strip_prefix('<').unwrap_or(without_suffix).chars() {
        match c {
            '<' => depth += 1,
            '>' => depth = (depth - 1).max(0),
            _ if depth == 0 => plain.push(c),
            _ => {}
        }
    }
    plain.trim_end_matches("::").into()
}

/// A call instruction.
pub struct Call {
    pub address: ElfAddress,
    /// The address that the call returns to.
    pub next: ElfAddress,
    /// The callee's address or, for a RIP-relative indirect call, that of the slot which holds it. It is
    /// `None` for any other indirect call.
    pub target: Option<ElfAddress>,
}

/// The call instructions in a function.
pub fn calls_in(binary: &Binary, function: Function) -> Vec<Call> {
    let code = binary.read(function.address, function.size).unwrap_or_default();
    let ElfAddress(start) = function.address;
    if binary.is_x86() {
        let calls = instructions(binary, function)
            .filter(|instruction| instruction.is_call_near() || instruction.is_call_near_indirect());
        return calls
            .map(|instruction| Call {
                address: ElfAddress(instruction.ip()),
                next: ElfAddress(instruction.next_ip()),
                target: (instruction.is_call_near().then(|| instruction.near_branch_target()))
                    .or(instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address()))
                    .map(ElfAddress),
            })
            .collect();
    }
    // On arm64, `bl` has six fixed bits and then a signed distance in words. `blr` is fixed but for its
    // register.
    let call = |(word, index): (u32, u64)| {
        let address = start.wrapping_add(4 * index);
        let target =
            (word >> 26 == 0b100101).then(|| address.wrapping_add_signed(((word as i32) << 6 >> 4).into()));
        (target.is_some() || word & !0x3e0 == 0xd63f_0000).then_some(Call {
            address: ElfAddress(address),
            next: ElfAddress(address.wrapping_add(4)),
            target: target.map(ElfAddress),
        })
    };
    code.chunks_exact(4).map(bytemuck::pod_read_unaligned).zip(0..).filter_map(call).collect()
}

/// The error for a function that the binary lacks, with the nearest name that it has.
pub fn unknown_symbol_message(symbol: &str, binary: &Binary) -> String {
    let similar = functions(binary)
        .into_iter()
        .flat_map(|function| cpp_names(function.name).chain([plain_name(function.name)]));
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
