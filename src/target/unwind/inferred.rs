//! Works out the unwind rules of x86-64 code that has no call frame information, as musl's has none.
//!
//! Each path is followed from a function's entry, counting what it pushes and reserves. A path ends where the count
//! would be a guess, so code that only a jump table reaches stays without a rule.

use super::rule::{BP, Cfa, Place, Rule, SP};
use crate::target::ElfAddress;
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register,
};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// What a function has done to the stack so far.
#[derive(Clone, Copy)]
struct Frame {
    /// The distance from the stack pointer up to the canonical frame address (CFA), unless that is not constant.
    depth: Option<i32>,
    /// The distance from rbp up to the CFA, while rbp serves as the frame pointer.
    frame_depth: Option<i32>,
    saved_bp: Place,
}

impl Frame {
    const AT_ENTRY: Frame = Frame { depth: Some(8), frame_depth: None, saved_bp: Place::Unchanged };

    fn rule(self) -> Option<Rule> {
        let (base, offset) =
            self.depth.map(|depth| (SP, depth)).or(self.frame_depth.map(|depth| (BP, depth)))?;
        Some(Rule { cfa: Cfa::Offset { base, offset }, bp: self.saved_bp, ..Rule::entry() })
    }

    fn after(mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Frame {
        let mut writes = |register| {
            let mut used = factory.info(instruction).used_registers().iter();
            used.any(|used| used.register().full_register() == register && used.access() != OpAccess::Read)
        };
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let deeper = |bytes: i32| self.depth?.checked_add(bytes);
        let immediate = || instruction.immediate(1) as i32;
        self.depth = match instruction.code() {
            _ if instruction.is_call_near()
                || instruction.is_call_near_indirect()
                || !writes(Register::RSP) =>
            {
                self.depth
            }
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => deeper(immediate()),
            Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => deeper(immediate().wrapping_neg()),
            Code::Leaveq => self.frame_depth.map(|depth| depth - 8),
            Code::Mov_rm64_r64 if second == Register::RBP => self.frame_depth,
            Code::Lea_r64_m if instruction.memory_base() == Register::RBP => self
                .frame_depth
                .and_then(|depth| depth.checked_sub(instruction.memory_displacement32() as i32)),
            _ if instruction.is_stack_instruction() => deeper(-instruction.stack_pointer_increment()),
            _ => None,
        };
        match (instruction.code(), first, self.depth) {
            (Code::Push_r64, Register::RBP, Some(depth)) if self.saved_bp == Place::Unchanged => {
                self.saved_bp = Place::AtCfa(depth.wrapping_neg())
            }
            (Code::Mov_rm64_r64, Register::RBP, _) if second == Register::RSP => {
                self.frame_depth = self.depth
            }
            _ if writes(Register::RBP) => self.frame_depth = None,
            _ => {}
        }
        self
    }
}

/// One search of the code from some functions' entries.
#[derive(Default)]
struct Search {
    /// The entries, to which the search adds each function that is called or pointed to.
    entries: BTreeSet<u64>,
    rules: BTreeMap<u64, (Range<ElfAddress>, Rule)>,
}

impl Search {
    fn run<Decoded: Iterator<Item = Instruction>>(&mut self, decode_from: impl Fn(u64) -> Decoded) {
        let mut factory = InstructionInfoFactory::new();
        let mut unvisited = Vec::from_iter(self.entries.iter().copied());
        let (mut branches, mut returns) = (Vec::new(), Vec::new());
        self.rules.clear();
        // A call may never return, and the code after it then belongs to another path or function. So
        // function entries and branch targets are followed before return addresses.
        while let Some((start, mut frame)) = (unvisited.pop().map(|entry| (entry, Frame::AT_ENTRY)))
            .or_else(|| branches.pop())
            .or_else(|| returns.pop())
        {
            for instruction in decode_from(start) {
                let is_new = !self.rules.contains_key(&instruction.ip()) && !instruction.is_invalid();
                let Some(rule) = frame.rule().filter(|_| is_new) else { break };
                self.rules.insert(
                    instruction.ip(),
                    (ElfAddress::range(instruction.ip(), instruction.next_ip()), rule),
                );
                frame = frame.after(&instruction, &mut factory);
                let target = instruction.near_branch_target();
                let mut add_entry =
                    |address| unvisited.extend(self.entries.insert(address).then_some(address));
                match instruction.flow_control() {
                    // A function may be reached only through a pointer.
                    FlowControl::Next
                        if instruction.code() == Code::Lea_r64_m
                            && instruction.is_ip_rel_memory_operand() =>
                    {
                        add_entry(instruction.ip_rel_memory_address())
                    }
                    FlowControl::Next => {}
                    FlowControl::Call if instruction.code() == Code::Syscall => {}
                    FlowControl::Call | FlowControl::IndirectCall => {
                        add_entry(target);
                        let next =
                            decode_from(instruction.next_ip()).find(|next| next.mnemonic() != Mnemonic::Nop);
                        if !next.is_some_and(|next| may_start_function(&instruction, &next)) {
                            returns.push((instruction.next_ip(), frame));
                        }
                        break;
                    }
                    FlowControl::ConditionalBranch => branches.push((target, frame)),
                    FlowControl::UnconditionalBranch => {
                        branches.push((target, frame));
                        break;
                    }
                    _ => break,
                }
            }
        }
    }
}

/// Whether the code after a call looks like the next function, as it is when the call never returns: it is aligned, and
/// either has been padded to that or starts by saving a register.
fn may_start_function(call: &Instruction, next: &Instruction) -> bool {
    const FUNCTION_ALIGNMENT: u64 = 16;
    next.ip().is_multiple_of(FUNCTION_ALIGNMENT)
        && (next.ip() != call.next_ip() || next.code() == Code::Push_r64)
}

/// The rules of the code that can be reached from `entries`. `code` is a section that starts at `base`, and `is_described`
/// tells which of its addresses have a rule already.
pub(super) fn rules(
    code: &[u8],
    base: u64,
    entries: impl Iterator<Item = u64>,
    is_described: impl Fn(u64) -> bool,
) -> Vec<(Range<ElfAddress>, Rule)> {
    let decode_from = |address: u64| {
        let rest = code.get(address.wrapping_sub(base) as usize..).filter(|_| !is_described(address));
        Decoder::with_ip(64, rest.unwrap_or_default(), address, DecoderOptions::NONE).into_iter()
    };
    let mut search = Search { entries: entries.collect(), ..Search::default() };
    // The first search may run on into a function before it has learnt that one starts there.
    search.run(decode_from);
    search.run(decode_from);
    search.rules.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Binaries;
    use object::{Object, ObjectSection, ObjectSymbol};

    /// The C library has the compiler's own rules, against which the inferred ones are checked.
    #[test]
    #[cfg_attr(not(target_arch = "x86_64"), ignore = "rules are inferred only on x86-64")]
    fn inferred_rules_agree_with_the_compilers() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let path = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
        let binary = Binaries::default().open(path.as_ref(), "libc").unwrap();
        let (elf, rows) = (binary.elf().unwrap(), &binary.unwind_table().rows);
        let text = elf.section_by_name(".text").unwrap();
        let entries = elf.dynamic_symbols().map(|symbol| symbol.address());
        let (mut compared, mut agreeing) = (0, 0);
        for (range, rule) in rules(text.data().unwrap(), text.address(), entries, |_| false) {
            let given = rows[rows.partition_point(|row| row.address <= range.start) - 1].rule.cfa;
            if matches!(given, Cfa::Offset { base: SP, .. }) {
                compared += 1;
                agreeing += u32::from(given == rule.cfa);
            }
        }
        assert!(
            compared > 10_000 && f64::from(agreeing) > 0.99 * f64::from(compared),
            "{agreeing} of {compared}"
        );
    }
}
