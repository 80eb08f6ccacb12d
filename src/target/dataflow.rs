//! Follows two kinds of pointer through an x86-64 function: one that it was given as an argument, and the
//! thread pointer (the FS base), from which thread-local variables are addressed.
//!
//! The code is read once, in order of address, and a branch target takes the register values of the first
//! branch to it. That is enough for compiled code, which keeps such a pointer in one register or stack slot.
//! A slot keeps its last known value even when an unknown one is stored there, since that store may be on
//! another path. So a pointer may be seen where there is none, and callers must allow for that.

use super::functions::{Function, instructions};
use super::relocated::Relocated;
use super::{Binary, ElfAddress};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use std::collections::HashMap;

const ARGUMENT_REGISTERS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];
const OTHER_SCRATCH_REGISTERS: [Register; 3] = [Register::RAX, Register::R10, Register::R11];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Unknown,
    Constant(i64),
    /// The pointer that is followed, plus this offset.
    Given(i64),
    /// The thread pointer, plus this offset.
    ThreadLocal(i64),
}

impl Value {
    fn plus(self, other: Value) -> Value {
        match (self, other) {
            (Value::Constant(a), Value::Constant(b)) => Value::Constant(a.wrapping_add(b)),
            (Value::Given(a), Value::Constant(b)) => Value::Given(a.wrapping_add(b)),
            (Value::ThreadLocal(a), Value::Constant(b)) | (Value::Constant(b), Value::ThreadLocal(a)) => {
                Value::ThreadLocal(a.wrapping_add(b))
            }
            _ => Value::Unknown,
        }
    }
}

/// What is known of the sixteen general registers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers([Value; 16]);

impl Registers {
    /// The registers of a function whose first argument is the pointer to follow.
    pub fn given_first_argument() -> Registers {
        let mut registers = Registers::default();
        registers.set(ARGUMENT_REGISTERS[0], Value::Given(0));
        registers
    }

    /// Whether an argument register holds the pointer that is followed, at any offset.
    pub fn pass_given_pointer(&self) -> bool {
        ARGUMENT_REGISTERS.iter().any(|&register| matches!(self.get(register), Value::Given(_)))
    }

    fn get(&self, register: Register) -> Value {
        match register {
            Register::None => Value::Constant(0),
            _ if register.is_gpr64() => self.0[register.number()],
            _ => Value::Unknown,
        }
    }

    fn set(&mut self, register: Register, value: Value) {
        if register.is_gpr() {
            self.0[register.full_register().number()] = value;
        }
    }

    /// The address of the instruction's operand in memory.
    fn address(&self, instruction: &Instruction) -> Value {
        let displacement = Value::Constant(instruction.memory_displacement64() as i64);
        if instruction.is_ip_rel_memory_operand() {
            return displacement;
        }
        let is_thread_local = instruction.memory_segment() == Register::FS;
        let index = match (self.get(instruction.memory_index()), instruction.memory_index_scale()) {
            (index, 1) => index,
            (Value::Constant(index), scale) => Value::Constant(index.wrapping_mul(scale.into())),
            _ => Value::Unknown,
        };
        let offset = self.get(instruction.memory_base()).plus(index);
        offset.plus(displacement).plus(if is_thread_local {
            Value::ThreadLocal(0)
        } else {
            Value::Constant(0)
        })
    }
}

/// One instruction, with what is known as it runs.
pub struct Step {
    pub instruction: Instruction,
    /// The address of the operand in memory, if there is one.
    pub address: Value,
    /// The function that the instruction calls or jumps to, with the registers that it passes.
    pub call: Option<(ElfAddress, Registers)>,
}

/// Goes through the function that starts at `entry`. It must have an unwind entry, which gives its length.
pub fn trace(binary: &Binary, data: &Relocated, entry: ElfAddress, mut registers: Registers) -> Vec<Step> {
    let Some(function) = Function::at(binary, entry) else { return Vec::new() };
    let (mut at_targets, mut stack_slots) = (HashMap::new(), HashMap::new());
    let mut factory = InstructionInfoFactory::new();
    let step = |instruction: Instruction| {
        registers = at_targets.remove(&instruction.ip()).unwrap_or(registers);
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        let address = if has_memory { registers.address(&instruction) } else { Value::Unknown };
        let slot = (instruction.memory_base() == Register::RSP).then(|| instruction.memory_displacement64());
        let operand = |index| match (instruction.op_kind(index), address) {
            (OpKind::Register, _) => registers.get(instruction.op_register(index)),
            (OpKind::NearBranch64, _) => Value::Constant(instruction.near_branch_target() as i64),
            // The x86-64 ABI stores the thread pointer itself at `fs:0`.
            (OpKind::Memory, Value::ThreadLocal(0)) => address,
            (OpKind::Memory, Value::Constant(at)) => {
                data.word(at as u64).map_or(Value::Unknown, |word| Value::Constant(word as i64))
            }
            (OpKind::Memory, _) => slot.and_then(|slot| stack_slots.get(&slot).copied()).unwrap_or_default(),
            _ => {
                instruction.try_immediate(index).map_or(Value::Unknown, |value| Value::Constant(value as i64))
            }
        };
        let result = match instruction.mnemonic() {
            Mnemonic::Mov => operand(1),
            Mnemonic::Lea => address,
            Mnemonic::Add => operand(0).plus(operand(1)),
            _ => Value::Unknown,
        };
        let is_call = instruction.mnemonic() == Mnemonic::Call;
        let branches =
            is_call || instruction.mnemonic() == Mnemonic::Jmp || instruction.is_jcc_short_or_near();
        let mut call = None;
        if let Some(Value::Constant(target)) = branches.then(|| operand(0)) {
            let target = ElfAddress(target as u64);
            if is_call || target.since(function.address) >= function.size {
                call = Some((target, registers));
            } else {
                at_targets.entry(target.0).or_insert(registers);
            }
        }
        for used in factory.info(&instruction).used_registers() {
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                registers.set(used.register(), Value::Unknown);
            }
        }
        for &register in ARGUMENT_REGISTERS.iter().chain(&OTHER_SCRATCH_REGISTERS).filter(|_| is_call) {
            registers.set(register, Value::Unknown);
        }
        match (result, instruction.op0_kind(), slot) {
            (Value::Unknown, ..) => {}
            (_, OpKind::Register, _) => registers.set(instruction.op0_register(), result),
            (_, OpKind::Memory, Some(slot)) => drop(stack_slots.insert(slot, result)),
            _ => {}
        }
        Step { instruction, address, call }
    };
    instructions(binary, function).map(step).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use iced_x86::{Decoder, DecoderOptions};

    #[test]
    fn an_index_is_scaled() {
        // mov 0x10(%rdi,%rcx,8), %rax
        let instruction = Decoder::new(64, &[0x48, 0x8b, 0x44, 0xcf, 0x10], DecoderOptions::NONE).decode();
        let mut registers = Registers::given_first_argument();
        registers.set(Register::RCX, Value::Constant(3));
        assert_eq!(registers.address(&instruction), Value::Given(0x28));
    }
}
