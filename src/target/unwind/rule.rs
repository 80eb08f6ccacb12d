//! Reduces one row of DWARF's call frame information to a rule that the stack walker in BPF can follow.

use gimli::{
    CfaRule, EndianSlice, FrameDescriptionEntry, LittleEndian, Operation, Register, RegisterRule,
    UnwindExpression, UnwindSection, UnwindTableRow,
};

pub type Bytes<'b> = EndianSlice<'b, LittleEndian>;

pub const IS_ARM64: bool = cfg!(target_arch = "aarch64");
pub const SP: Register = if IS_ARM64 { gimli::AArch64::SP } else { gimli::X86_64::RSP };
pub const BP: Register = if IS_ARM64 { gimli::AArch64::X29 } else { gimli::X86_64::RBP };

/// How to find the canonical frame address (CFA), which is where the stack pointer was before the call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Cfa {
    /// The code has no call frame information.
    #[default]
    Missing,
    /// The code has a rule that the stack walker does not follow.
    Unsupported,
    /// The frame has no caller.
    Outermost,
    /// The CFA is a register plus `offset`.
    Offset { base: Register, offset: i32 },
    /// The CFA is `addend` plus the word in memory at a register plus `offset` plus any index. Code that
    /// aligns its stack, or sizes its frame as it runs, saves its stack pointer like this.
    Loaded { base: Register, offset: i32, index: Option<Index>, addend: i32 },
    /// The code is a stub of the procedure linkage table, where the CFA depends on the position in the stub.
    Plt,
    /// The frame is a signal's trampoline, which holds the interrupted registers.
    Signal,
    /// The code is LuaJIT's interpreter.
    LuaVm,
}

/// A register times a constant, as part of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Index {
    pub register: Register,
    pub scale: u8,
}

/// Where a function keeps a value of its caller's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Place {
    /// The value is still in its own register.
    #[default]
    Unchanged,
    /// The value is in memory, at this offset from the CFA.
    AtCfa(i32),
    /// The value is in memory, at this offset from the frame pointer.
    AtBp(i32),
    InRegister(Register),
}

/// How to find the caller's frame from one range of code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule {
    pub cfa: Cfa,
    /// The caller's frame pointer.
    pub bp: Place,
    /// The caller's rbx, by which x86-64's dynamic linker finds its frame across its calls.
    pub bx: Place,
    pub return_address: Place,
}

impl Rule {
    /// A rule with no saved registers.
    pub(super) fn only(cfa: Cfa) -> Rule {
        Rule { cfa, ..Rule::default() }
    }

    /// The rule at a function's first instruction.
    pub(super) fn entry() -> Rule {
        let (offset, return_address) = if IS_ARM64 { (0, Place::Unchanged) } else { (8, Place::AtCfa(-8)) };
        Rule { return_address, ..Rule::only(Cfa::Offset { base: SP, offset }) }
    }

    /// Reduces a row of the function that `entry` describes, in the section `frames`.
    pub(super) fn of_row<'b>(
        row: &UnwindTableRow<usize>,
        entry: &FrameDescriptionEntry<Bytes<'b>>,
        frames: &impl UnwindSection<Bytes<'b>>,
    ) -> Rule {
        let operations = |expression: &UnwindExpression<usize>| {
            let mut operations = expression.get(frames).ok()?.operations(entry.cie().encoding());
            Some(Vec::from_iter(std::iter::from_fn(|| operations.next().ok()?)))
        };
        let place = |register| match row.register(register) {
            None | Some(RegisterRule::SameValue) => Some(Place::Unchanged),
            Some(RegisterRule::Offset(offset)) => offset.try_into().ok().map(Place::AtCfa),
            Some(RegisterRule::Register(other)) => Some(Place::InRegister(other)),
            Some(RegisterRule::Expression(expression)) => match operations(&expression)?[..] {
                [Operation::RegisterOffset { register: BP, offset, .. }] => {
                    offset.try_into().ok().map(Place::AtBp)
                }
                _ => None,
            },
            _ => None,
        };
        let return_register = entry.cie().return_address_register();
        let reduce = || {
            Some(Rule {
                cfa: match row.cfa() {
                    &CfaRule::RegisterAndOffset { register, offset } => {
                        Cfa::Offset { base: register, offset: offset.try_into().ok()? }
                    }
                    CfaRule::Expression(expression) => cfa_of_expression(&operations(expression)?)?,
                },
                bp: place(BP).unwrap_or_default(),
                bx: place(gimli::X86_64::RBX).filter(|_| !IS_ARM64).unwrap_or_default(),
                // Only arm64 has a register in which a return address can stay.
                return_address: place(return_register)
                    .filter(|&place| IS_ARM64 || place != Place::Unchanged)?,
            })
        };
        if entry.is_signal_trampoline() {
            Rule::only(Cfa::Signal)
        } else if row.register(return_register) == Some(RegisterRule::Undefined) {
            Rule::only(Cfa::Outermost)
        } else {
            reduce().unwrap_or(Rule::only(Cfa::Unsupported))
        }
    }
}

/// Recognises the DWARF expressions that compilers, linkers and OpenSSL's assembly give for the CFA.
fn cfa_of_expression(operations: &[Operation<Bytes>]) -> Option<Cfa> {
    use Operation::{Deref, Mul, Plus, PlusConstant, RegisterOffset, Shl, UnsignedConstant};
    let (&RegisterOffset { register: base, offset, .. }, rest) = operations.split_first()? else {
        return None;
    };
    let (index, rest) = match *rest {
        [RegisterOffset { register: gimli::X86_64::RA, .. }, .., Shl, Plus] => return Some(Cfa::Plt),
        [
            RegisterOffset { register, offset: 0, .. },
            UnsignedConstant { value },
            Mul,
            Plus,
            ref rest @ ..,
        ] => (Some(Index { register, scale: value.try_into().ok()? }), rest),
        _ => (None, rest),
    };
    let addend = match *rest {
        [Deref { .. }] => 0,
        [Deref { .. }, PlusConstant { value }] => value.try_into().ok()?,
        _ => return None,
    };
    Some(Cfa::Loaded { base, offset: offset.try_into().ok()?, index, addend })
}
