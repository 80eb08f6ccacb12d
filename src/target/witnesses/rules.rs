//! Compares our reduced unwind rules with gimli's full evaluation of `.eh_frame`. Both unwind one frame of an
//! imaginary machine, in which every register and every word of memory has a value of its own.

use super::Agreement;
use crate::target::Binary;
use crate::target::unwind::rule::{BP, Bytes, Cfa, Place, Rule, SP};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EvaluationResult, FrameDescriptionEntry, LittleEndian,
    Location, Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, UnwindTableRow, Value,
};
use object::{Object, ObjectSection};

/// The imaginary machine, stopped at an instruction.
#[derive(Clone, Copy)]
struct Machine {
    pc: u64,
    /// DWARF's number for the return address, which on x86-64 stands for the program counter too.
    return_register: Register,
}

#[derive(Debug, PartialEq)]
struct Caller {
    sp: u64,
    bp: u64,
    pc: u64,
}

impl Machine {
    fn register(self, register: Register) -> u64 {
        if register == self.return_register { self.pc } else { self.word_at(register.0.into()) }
    }

    fn word_at(self, address: u64) -> u64 {
        fastrand::Rng::with_seed(address).u64(..) >> 16
    }

    /// Follows a rule as `leave_frame` in `bpf/unwind.h` does in the innermost frame.
    fn follow(self, rule: Rule) -> Option<Caller> {
        let plus = |base: u64, offset: i32| base.wrapping_add_signed(offset.into());
        let cfa = match rule.cfa {
            Cfa::Offset { base, offset } => plus(self.register(base), offset),
            Cfa::Loaded { base, offset, index, addend } => {
                let scaled = index.map_or(0, |index| u64::from(index.scale) * self.register(index.register));
                plus(self.word_at(plus(self.register(base) + scaled, offset)), addend)
            }
            Cfa::Plt => self.register(SP) + if self.pc % 16 >= 11 { 16 } else { 8 },
            _ => return None,
        };
        let value = |place, own_register| match place {
            Place::AtCfa(offset) => self.word_at(plus(cfa, offset)),
            Place::AtBp(offset) => self.word_at(plus(self.register(BP), offset)),
            Place::InRegister(other) if own_register != BP => self.register(other),
            Place::InRegister(_) | Place::Unchanged => self.register(own_register),
        };
        Some(Caller { sp: cfa, bp: value(rule.bp, BP), pc: value(rule.return_address, self.return_register) })
    }

    /// Follows a row by DWARF's own definitions. Returns `None` for a frame that has no caller.
    fn evaluate(
        self,
        row: &UnwindTableRow<usize>,
        entry: &FrameDescriptionEntry<Bytes>,
        frames: &EhFrame<Bytes>,
    ) -> Option<Caller> {
        let evaluate = |expression: &UnwindExpression<usize>, pushed: Option<u64>| {
            let mut evaluation = expression.get(frames).unwrap().evaluation(entry.cie().encoding());
            pushed.into_iter().for_each(|value| evaluation.set_initial_value(value));
            let mut state = evaluation.evaluate().unwrap();
            loop {
                state = match state {
                    EvaluationResult::RequiresRegister { register, .. } => {
                        evaluation.resume_with_register(Value::Generic(self.register(register)))
                    }
                    EvaluationResult::RequiresMemory { address, .. } => {
                        evaluation.resume_with_memory(Value::Generic(self.word_at(address)))
                    }
                    _ => break,
                }
                .unwrap();
            }
            let Location::Address { address } = evaluation.result()[0].location else {
                panic!("{expression:?}")
            };
            address
        };
        let cfa = match row.cfa() {
            &CfaRule::RegisterAndOffset { register, offset } => {
                self.register(register).wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => evaluate(expression, None),
        };
        let value = |register| match row.register(register) {
            None | Some(RegisterRule::SameValue) => Some(self.register(register)),
            Some(RegisterRule::Offset(offset)) => Some(self.word_at(cfa.wrapping_add_signed(offset))),
            Some(RegisterRule::ValOffset(offset)) => Some(cfa.wrapping_add_signed(offset)),
            Some(RegisterRule::Register(other)) => Some(self.register(other)),
            Some(RegisterRule::Expression(expression)) => {
                Some(self.word_at(evaluate(&expression, Some(cfa))))
            }
            Some(RegisterRule::ValExpression(expression)) => Some(evaluate(&expression, Some(cfa))),
            Some(_) => None,
        };
        Some(Caller { sp: cfa, bp: value(BP)?, pc: value(self.return_register)? })
    }
}

/// Compares the rules at every byte of code that `.eh_frame` describes.
pub fn compare(binary: &Binary) -> Agreement {
    let (elf, rows) = (binary.elf().unwrap(), &binary.unwind_table().rows);
    let section = elf.section_by_name(".eh_frame").unwrap();
    let frames = EhFrame::new(section.data().unwrap(), LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let (mut agreement, mut context) = (Agreement::default(), UnwindContext::new());
    let mut entries = frames.entries(&bases);
    while let Some(entry) = entries.next().unwrap() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let entry = partial.parse(EhFrame::cie_from_offset).unwrap();
        let mut their_rows = entry.rows(&frames, &bases, &mut context).unwrap();
        while let Some(row) = their_rows.next_row().unwrap() {
            for pc in row.start_address()..row.end_address() {
                let machine = Machine { pc, return_register: entry.cie().return_address_register() };
                let rule = rows[rows.partition_point(|row| row.address.0 <= pc) - 1].rule;
                let agrees = match machine.evaluate(row, &entry, &frames) {
                    // The kernel's layout of a signal's frame is built into the walker.
                    _ if entry.is_signal_trampoline() => rule.cfa == Cfa::Signal,
                    None => rule.cfa == Cfa::Outermost,
                    theirs => machine.follow(rule) == theirs,
                };
                agreement.note(agrees, || format!("{pc:#x}: {rule:?}, and gimli has {row:?}"));
            }
        }
    }
    agreement
}

#[test]
fn the_c_librarys_rules_agree_with_gimlis() {
    let space = crate::target::AddressSpace::read(crate::model::Pid::own(), &mut Default::default()).unwrap();
    let library = space.find(libc::fork as *const () as u64).unwrap().binary.as_ref().unwrap();
    let Agreement { agreed, cases } = compare(library);
    assert!(cases > 0 && 1000 * agreed >= 999 * cases, "{agreed} of {cases}");
}
