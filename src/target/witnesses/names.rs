//! Compares the function names that we give to addresses with those that binutils' addr2line gives.

use super::Agreement;
use crate::target::symbol_file::SymbolFile;
use crate::target::{Binary, ElfAddress, debug_file};
use object::{Object, ObjectSymbol};
use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::rc::Rc;

/// The distance between the addresses that are looked up in each function. Chosen by judgement: a shorter
/// one gives addr2line more work, and a longer one skips more short inlined calls.
const STRIDE_BYTES: usize = 16;

/// A symbol's demangled name, without the version of its interface or the suffix of a clone or a cold part.
fn plain(symbol: &str) -> String {
    let symbol = symbol.split(" [clone").next().unwrap_or(symbol);
    let stem =
        if symbol.contains(['(', ':']) { symbol } else { symbol.split(['.', '@']).next().unwrap_or(symbol) };
    cpp_demangle::Symbol::new(stem).ok().and_then(|parsed| parsed.demangle().ok()).unwrap_or(stem.into())
}

/// What addr2line says of one address.
struct Answer {
    /// The function, and then those inlined into it.
    names: Vec<String>,
    has_line: bool,
}

fn ask_addr2line(path: &Path, addresses: &[u64]) -> Vec<Answer> {
    let mut input = tempfile::NamedTempFile::new().unwrap();
    input.write_all(String::from_iter(addresses.iter().map(|at| format!("{at:#x}\n"))).as_bytes()).unwrap();
    let mut addr2line = Command::new("addr2line");
    addr2line
        .args(["--addresses", "--functions", "--inlines", "-e"])
        .arg(path)
        .stdin(input.reopen().unwrap());
    let text = format!("\n{}", String::from_utf8(addr2line.output().unwrap().stdout).unwrap());
    // An answer is the address, and then a line with a function and one with a place for each frame.
    let answer = |text: &str| {
        let lines: Vec<_> = text.lines().skip(1).collect();
        Answer {
            names: lines.iter().step_by(2).rev().map(|name| plain(name)).collect(),
            has_line: !lines[1].ends_with(":?") && !lines[1].starts_with("??:0"),
        }
    };
    text.split("\n0x").skip(1).map(answer).collect()
}

/// The names of the symbols that cover each of the addresses, which must be in order.
fn covering_symbols(binary: &Binary, addresses: &[u64]) -> HashMap<u64, BTreeSet<String>> {
    let mut covering = HashMap::<u64, BTreeSet<String>>::new();
    for file in [binary].into_iter().chain(debug_file::find(binary, &[], "").map(Rc::as_ref)) {
        let elf = file.elf().unwrap();
        for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
            let (start, name) = (symbol.address(), plain(symbol.name().unwrap()));
            let from_start = &addresses[addresses.partition_point(|&address| address < start)..];
            for &address in from_start.iter().take_while(|&&address| address < start + symbol.size().max(1)) {
                covering.entry(address).or_default().insert(name.clone());
            }
        }
    }
    covering
}

pub fn compare(binary: &Rc<Binary>, path: &Path) -> Agreement {
    let functions = binary.unwind_table().functions.iter();
    let addresses: Vec<u64> =
        functions.flat_map(|range| (range.start.0..range.end.0).step_by(STRIDE_BYTES)).collect();
    let (symbols, covering) =
        (SymbolFile::open(binary, &[], "", false), covering_symbols(binary, &addresses));
    let answers = ask_addr2line(path, &addresses);
    assert_eq!(answers.len(), addresses.len());
    let mut agreement = Agreement::default();
    for (&address, Answer { names: mut theirs, has_line }) in addresses.iter().zip(answers) {
        let is_alias = |name: &String| covering.get(&address).is_some_and(|names| names.contains(name));
        // In stripped code addr2line gives the nearest earlier symbol, which is another function's.
        if theirs[0] == "??" || !has_line && !is_alias(&theirs[0]) {
            theirs.clear();
        }
        let ours = symbols.names_at(ElfAddress(address), false).unwrap_or_default();
        let ours: Vec<_> = ours.iter().map(|named| plain(&named.name)).collect();
        // A function can have several names, of which any in its symbol table is right.
        let agrees = ours == theirs || ours.first().is_some_and(is_alias) && ours.get(1..) == theirs.get(1..);
        agreement.note(agrees, || format!("{address:#x}: {ours:?}, and addr2line has {theirs:?}"));
    }
    agreement
}
