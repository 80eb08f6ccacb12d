//! Finds where httparse, Pingora's parser of HTTP/1, first looks at a request, in x86-64 code that has no symbols. The
//! text is there whatever library decrypted it.
//!
//! The parser may be inlined, so it is known by what it does. It checks that four bytes are left, loads them, and compares
//! the first with the G of GET and the P of POST.

use crate::profiles::{Action, Key, Probe, RouteSource};
use crate::proxies::site::{Operand, OperandLocation, Site};
use crate::target::functions::{Function, instructions};
use crate::target::{Binary, ElfAddress};
use iced_x86::{Code, Instruction, Mnemonic};
use std::rc::Rc;

/// The number of instructions from the length check to the second comparison, with some to spare.
const PATTERN_LENGTH: usize = 16;

fn compares_with(instruction: &Instruction, value: u8) -> bool {
    instruction.mnemonic() == Mnemonic::Cmp
        && instruction.try_immediate(1).is_ok_and(|found| found == u64::from(value))
}

/// Returns the site (the instruction to probe) if `code` starts with the parser's pattern. The site is the
/// branch after the length check, where one register has the text's address and another its length.
fn site_in(binary: &Rc<Binary>, code: &[Instruction]) -> Option<Site> {
    let [check, branch, load, rest @ ..] = code else { return None };
    let is_parser = compares_with(check, 4)
        && branch.mnemonic() == Mnemonic::Jb
        && load.code() == Code::Mov_r32_rm32
        && load.memory_displacement64() == 0
        && [b'G', b'P'].iter().all(|&letter| rest.iter().any(|found| compares_with(found, letter)));
    is_parser.then_some(())?;
    let unused = Operand { bytes: 8, place: OperandLocation::Constant(0) };
    let operands =
        vec![unused, Operand::word(load.memory_base(), None)?, Operand::word(check.op0_register(), None)?];
    let probe = Probe { route: RouteSource::RequestLine, ..Probe::doing(&[Action::Start], Key::Current) };
    Some(Site {
        operands: Some(operands),
        ..Site::new(binary, &probe, "httparse", ElfAddress(branch.ip())).ok()?
    })
}

pub fn sites(binary: &Rc<Binary>) -> Vec<Site> {
    // Decoding every function would be slow. A comparison ends with its constant, and a conditional jump comes next.
    let may_compare = |code: &[u8], letter| {
        memchr::memchr_iter(letter, code)
            .any(|at| matches!(code[at + 1..], [0x74 | 0x75, ..] | [0x0f, 0x84 | 0x85, ..]))
    };
    let may_parse = |function: &Function| {
        let code = binary.read(function.address, function.size).unwrap_or_default();
        may_compare(code, b'G') && may_compare(code, b'P')
    };
    let sites_in = |function| {
        let code: Vec<_> = instructions(binary, function).collect();
        Vec::from_iter(code.windows(PATTERN_LENGTH).filter_map(|window| site_in(binary, window)))
    };
    Function::all(binary).filter(may_parse).flat_map(sites_in).collect()
}
