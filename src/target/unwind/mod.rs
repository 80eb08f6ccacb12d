//! Reduces a binary's `.eh_frame` and `.debug_frame` to one small rule for each range of code, simple enough
//! for the stack walker in BPF to follow.

mod inferred;
pub(super) mod rule;

pub use rule::{Cfa, Place, Rule, SP};

use super::address::ElfAddress;
use gimli::{BaseAddresses, CieOrFde, DebugFrame, EhFrame, LittleEndian, UnwindContext, UnwindSection};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use rule::{Bytes, IS_ARM64};
use std::ops::Range;

/// A rule, which holds from its address to that of the next row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub address: ElfAddress,
    pub rule: Rule,
}

#[derive(Default)]
pub struct UnwindTable {
    /// The rows are in order of address.
    pub rows: Vec<Row>,
    /// Each function's addresses, in order.
    pub functions: Vec<Range<ElfAddress>>,
}

impl UnwindTable {
    /// Builds the table of `elf`, and leaves out the entries that do not parse. `debug_file` is its separate
    /// file of debug data, if it has one.
    pub fn build(elf: &ElfFile64, debug_file: Option<&ElfFile64>) -> UnwindTable {
        let (mut ranges, mut functions) = (Vec::new(), Vec::new());
        let vendor = if IS_ARM64 { gimli::Vendor::AArch64 } else { gimli::Vendor::Default };
        // Code that is built without unwind tables is described only in `.debug_frame`. Where both sections
        // describe a function, the one that is read later wins.
        let debug_frame = elf
            .section_by_name(".debug_frame")
            .or(debug_file.and_then(|file| file.section_by_name(".debug_frame")));
        if let Some(bytes) = debug_frame.and_then(|section| section.uncompressed_data().ok()) {
            let mut frames = DebugFrame::new(&bytes, LittleEndian);
            frames.set_vendor(vendor);
            read_entries(&frames, &BaseAddresses::default(), &mut ranges, &mut functions);
        }
        if let Some(section) = elf.section_by_name(".eh_frame") {
            let mut frames = EhFrame::new(section.data().unwrap_or_default(), LittleEndian);
            frames.set_vendor(vendor);
            let bases = BaseAddresses::default().set_eh_frame(section.address());
            read_entries(&frames, &bases, &mut ranges, &mut functions);
        }
        // lld writes no unwind entries for the PLT, and arm64's vDSO has none for its signal trampoline.
        let stubs = [".plt", ".plt.got", ".plt.sec", ".iplt"]
            .into_iter()
            .filter_map(|name| elf.section_by_name(name));
        let stubs = stubs.map(|section| {
            (
                ElfAddress::range(section.address(), section.address().saturating_add(section.size())),
                Rule::entry(),
            )
        });
        let trampoline = elf
            .dynamic_symbols()
            .find(|symbol| symbol.name() == Ok("__kernel_rt_sigreturn"))
            .filter(|_| IS_ARM64);
        let trampoline = trampoline.map(|symbol| {
            (
                ElfAddress::range(symbol.address().saturating_sub(4), symbol.address().saturating_add(9)),
                Rule::only(Cfa::Signal),
            )
        });
        // musl does not describe a program's entry point, which makes its one call within this many bytes.
        const ENTRY_BYTES: u64 = 23;
        let entry = ElfAddress::range(elf.entry(), elf.entry().saturating_add(ENTRY_BYTES));
        let entry = (elf.entry() != 0 && !IS_ARM64).then_some((entry, Rule::only(Cfa::Outermost)));
        for (range, rule) in stubs.chain(trampoline).chain(entry) {
            if !functions.iter().any(|function| function.start < range.end && range.start < function.end) {
                ranges.push((range, rule));
            }
        }
        functions.sort_by_key(|function| function.start);
        ranges.extend(rules_for_bare_code(elf, &functions));
        UnwindTable { rows: rows_from_ranges(ranges), functions }
    }

    pub fn first_address(&self) -> ElfAddress {
        self.rows.first().map(|row| row.address).unwrap_or_default()
    }

    pub fn function_at(&self, address: ElfAddress) -> Option<&Range<ElfAddress>> {
        let after = self.functions.partition_point(|function| function.start <= address);
        self.functions[..after].last().filter(|function| function.contains(&address))
    }
}

/// Infers the rules of a shared library that was built without them. `described` are its functions that have rules.
fn rules_for_bare_code(elf: &ElfFile64, described: &[Range<ElfAddress>]) -> Vec<(Range<ElfAddress>, Rule)> {
    let is_described = |address| {
        let after = described.partition_point(|function| function.start.0 <= address);
        described[..after].last().is_some_and(|function| address < function.end.0)
    };
    let functions =
        elf.dynamic_symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition());
    let entries: Vec<u64> = functions.map(|symbol| symbol.address()).collect();
    let is_mostly_bare = 2 * entries.iter().filter(|&&entry| is_described(entry)).count() < entries.len();
    let Some(text) = elf.section_by_name(".text").filter(|_| is_mostly_bare && !IS_ARM64) else {
        return Vec::new();
    };
    inferred::rules(text.data().unwrap_or_default(), text.address(), entries.into_iter(), is_described)
}

/// Adds each entry's rules to `ranges`, and its function's addresses to `functions`.
fn read_entries<'b, Section: UnwindSection<Bytes<'b>>>(
    frames: &Section,
    bases: &BaseAddresses,
    ranges: &mut Vec<(Range<ElfAddress>, Rule)>,
    functions: &mut Vec<Range<ElfAddress>>,
) {
    let mut context = UnwindContext::new();
    let mut entries = frames.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        // The linker leaves the entry of a function that it dropped at address 0.
        let parsed = partial.parse(Section::cie_from_offset).ok().filter(|fde| fde.initial_address() != 0);
        let Some(fde) = parsed else { continue };
        functions.push(ElfAddress::range(fde.initial_address(), fde.end_address()));
        let Ok(mut rows) = fde.rows(frames, bases, &mut context) else { continue };
        // A signal trampoline ends with its system call, during which the thread's address is the next one.
        let overhang = u64::from(fde.is_signal_trampoline());
        while let Ok(Some(row)) = rows.next_row() {
            let rule = Rule::of_row(row, &fde, frames);
            let end = row.end_address().saturating_add(overhang);
            ranges.push((ElfAddress::range(row.start_address(), end), rule));
        }
    }
}

/// Turns ranges of code into sorted rows, with `Cfa::Missing` in each gap. Where two ranges overlap, the one
/// that starts later wins.
fn rows_from_ranges(mut ranges: Vec<(Range<ElfAddress>, Rule)>) -> Vec<Row> {
    ranges.retain(|(range, _)| !range.is_empty());
    ranges.sort_by_key(|(range, _)| range.start);
    let mut rows: Vec<Row> = Vec::new();
    for (range, rule) in ranges {
        while rows.pop_if(|last| last.address >= range.start).is_some() {}
        rows.extend([Row { address: range.start, rule }, Row { address: range.end, rule: Rule::default() }]);
    }
    rows.dedup_by_key(|row| row.rule);
    rows
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// A target's binary is untrusted, so damage must cause no panic. Any small binary will do to start
        /// from.
        #[test]
        fn a_damaged_binary_gives_rows_that_rise(section in prop::sample::select(vec![".eh_frame", ""]), seed: u64) {
            let mut bytes = std::fs::read("/bin/true").unwrap();
            let found = object::File::parse(&*bytes).unwrap().section_by_name(section).and_then(|section| section.file_range());
            // With no section named, the damage goes to the headers, which are at both ends of the file.
            let (start, length) = found.filter(|range| range.1 > 0).map_or((bytes.len() - 2048, 3072), |range| (range.0 as usize, range.1 as usize));
            let (mut random, size) = (fastrand::Rng::with_seed(seed), bytes.len());
            (0..12).for_each(|_| bytes[(start + random.usize(..length)) % size] = [0, 0xff, random.u8(..)][random.usize(..3)]);
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            if let Some(binary) = crate::target::Binaries::default().open(file.path(), "damaged") {
                prop_assert!(binary.unwind_table().rows.is_sorted_by(|a, b| a.address < b.address));
                crate::proxies::interpreter_in(&binary);
                prop_assert!(crate::proxies::nginx::layout::variable_offset(&binary, "uri").is_none());
            }
        }

        /// The binary search in BPF relies on this order, whatever a file's entries claim.
        #[test]
        fn rows_rise_and_end_with_no_rule(ranges in prop::collection::vec((0..200u64, 0..40u64, 1..4i32), 0..20)) {
            let rule = |offset| Rule::only(Cfa::Offset { base: SP, offset });
            let rows = rows_from_ranges(ranges.iter().map(|&(start, length, offset)| (ElfAddress::range(start, start + length), rule(offset))).collect());
            prop_assert!(rows.is_sorted_by(|a, b| a.address < b.address));
            prop_assert!(rows.last().is_none_or(|last| last.rule == Rule::default()));
        }
    }
}
