//! Finds a cheap instruction on which to put a uprobe, near the start of an x86-64 function.
//!
//! The kernel emulates a few instructions and single-steps the rest, which costs over ten times as much.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register,
};

/// The registers of the first four arguments, in the System V ABI.
const ARGUMENT_REGISTERS: [Register; 4] = [Register::RDI, Register::RSI, Register::RDX, Register::RCX];
/// How far into a function the search goes. A prologue is usually shorter, and a later probe would miss more
/// of the function's work.
const MAX_INSTRUCTIONS: usize = 24;

/// The offset of an emulated instruction that each call reaches once, with its first `arguments` arguments
/// still in their registers. A `repeatable` probe, which may safely fire twice, may also sit in a
/// compare-and-swap loop, since that goes round again only under contention.
pub fn emulated_site(code: &[u8], arguments: usize, repeatable: bool) -> Option<u64> {
    let decode = || Decoder::with_ip(64, code, 0, DecoderOptions::NONE).into_iter();
    let mut factory = InstructionInfoFactory::new();
    for instruction in decode().take(MAX_INSTRUCTIONS) {
        if is_emulated(&instruction) {
            let site = instruction.ip();
            let loops_back = decode().any(|other| (1..=site).contains(&other.near_branch_target()));
            let has_compare_and_swap =
                decode().any(|other| other.has_lock_prefix() && other.mnemonic() == Mnemonic::Cmpxchg);
            return (!loops_back || repeatable && has_compare_and_swap).then_some(site);
        }
        let clobbers = factory.info(&instruction).used_registers().iter().any(|used| {
            !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
                && ARGUMENT_REGISTERS[..arguments].contains(&used.register().full_register())
        });
        if clobbers || instruction.flow_control() != FlowControl::Next {
            break;
        }
    }
    None
}

/// Whether uprobes emulate the instruction. See `branch_setup_xol_ops` and `push_setup_xol_ops` in the
/// kernel's `arch/x86/kernel/uprobes.c`.
pub fn is_emulated(instruction: &Instruction) -> bool {
    instruction.code() == Code::Push_r64
        || instruction.code() == Code::Nopd
        || instruction.is_jmp_short_or_near()
        || instruction.is_jcc_short_or_near()
        || instruction.is_call_near()
}

#[cfg(test)]
mod tests {
    fn emulated_site(code: &[u8], arguments: usize) -> Option<u64> {
        super::emulated_site(code, arguments, false)
    }

    #[test]
    fn only_a_repeatable_probe_enters_a_compare_and_swap_loop() {
        // mov (%rdi), %rax; 1: lock cmpxchg %rdx, (%rdi); jne 1b
        let code = [0x48, 0x8b, 0x07, 0xf0, 0x48, 0x0f, 0xb1, 0x17, 0x75, 0xf9, 0xc3];
        assert_eq!((super::emulated_site(&code, 1, true), emulated_site(&code, 1)), (Some(8), None));
    }

    const ENDBR: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

    #[test]
    fn the_probe_moves_to_the_first_emulated_instruction() {
        assert_eq!(emulated_site(&[0x55, 0xc3], 3), Some(0));
        assert_eq!(emulated_site(&[&ENDBR[..], &[0x41, 0x57]].concat(), 3), Some(4));
        // testb $4, 0x10(%rdi); jne
        assert_eq!(emulated_site(&[0xf6, 0x47, 0x10, 0x04, 0x75, 0x01, 0x53, 0xc3], 1), Some(4));
    }

    #[test]
    fn the_probe_never_moves_past_a_write_to_a_needed_argument() {
        let clears_esi = [0x31, 0xf6, 0x53];
        assert_eq!((emulated_site(&clears_esi, 1), emulated_site(&clears_esi, 2)), (Some(2), None));
    }

    #[test]
    fn the_probe_never_enters_a_loop_or_leaves_the_function() {
        // xor %eax, %eax; 1: inc %eax; jne 1b
        assert_eq!(emulated_site(&[0x31, 0xc0, 0xff, 0xc0, 0x75, 0xfc, 0xc3], 0), None);
        assert_eq!(emulated_site(&[&ENDBR[..], &[0xc3, 0x90]].concat(), 0), None);
    }
}
