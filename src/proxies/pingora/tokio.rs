//! Finds tokio's kinds of task in an x86-64 executable that has no symbols.
//!
//! Each kind has a static table of functions, its vtable. They are called through the table, so no compiler
//! inlines them away, and each takes the task's address. Other facts are read from their code.

use crate::proxies::site::Operand;
use crate::target::dataflow::{Registers, Step, Value, trace};
use crate::target::functions::{Function, instructions};
use crate::target::prologue::is_emulated;
use crate::target::references::referrers;
use crate::target::relocated::Relocated;
use crate::target::{Binary, ElfAddress};
use iced_x86::{Instruction, Mnemonic, OpKind};
use std::collections::{BTreeMap, BTreeSet};

/// A task starts with a header of this size, whose third word points to the table. The scheduler and the id come next.
const HEADER_BYTES: u64 = 32;
const TABLE_OFFSET: u64 = 16;
/// The most calls from a table's function to the code that is wanted. A build without optimisation has the most.
const MAX_CALL_DEPTH: usize = 4;

/// tokio's `Vtable`, for one type of future on one kind of scheduler.
pub struct TaskKind {
    table: ElfAddress,
    pub poll: ElfAddress,
    pub dealloc: ElfAddress,
    drop_join_handle: ElfAddress,
    /// The offset of the id in the task.
    pub id_offset: u32,
}

/// An instruction that runs as a task is being made, at which the task's id can be read.
pub struct Spawn {
    pub address: ElfAddress,
    pub id: Operand,
    /// Whether the kernel emulates the instruction, which spares each hit a single step.
    pub is_cheap: bool,
}

pub struct Runtime<'b> {
    binary: &'b Binary,
    data: Relocated<'b>,
    pub kinds: Vec<TaskKind>,
}

impl<'b> Runtime<'b> {
    /// A table is seven functions, and then the offsets of the task's trailer, scheduler and id.
    pub fn of(binary: &'b Binary) -> Runtime<'b> {
        let data = Relocated::of(binary);
        let is_function = |&address: &u64| {
            Function::at(binary, ElfAddress(address)).is_some_and(|function| function.address.0 == address)
        };
        let kind_at = |table: u64| {
            (data.word(table.checked_add(8 * 8)?)? == HEADER_BYTES).then_some(())?;
            let [functions @ .., trailer, scheduler, id] = data.words::<10>(table)?;
            (scheduler < id && id < trailer && functions.iter().all(is_function)).then_some(())?;
            let [poll, _, dealloc, _, drop_join_handle, ..] = functions.map(ElfAddress);
            Some(TaskKind {
                table: ElfAddress(table),
                poll,
                dealloc,
                drop_join_handle,
                id_offset: id.try_into().ok()?,
            })
        };
        let kinds =
            data.addresses_in(".data.rel.ro").filter(|_| binary.is_x86()).filter_map(kind_at).collect();
        Runtime { binary, data, kinds }
    }

    /// Follows the register values through one of a table's functions, and through each callee whose
    /// arguments `enters` accepts. There is a step for each instruction.
    fn steps_from(&self, entry: ElfAddress, enters: impl Fn(&Registers) -> bool) -> Vec<Step> {
        let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
        let mut calls = vec![(entry, Registers::given_first_argument())];
        for _ in 0..=MAX_CALL_DEPTH {
            let from = all.len();
            for (function, registers) in calls.into_iter().filter(|&(function, _)| seen.insert(function)) {
                all.extend(trace(self.binary, &self.data, function, registers));
            }
            calls = all[from..]
                .iter()
                .filter_map(|step: &Step| step.call)
                .filter(|call| enters(&call.1))
                .collect();
        }
        all
    }

    /// The offset from a thread's pointer to the id of the task that it is running.
    ///
    /// Dropping a task's output sets that id, in the nearest store to a thread-local. The offset is read from
    /// several kinds of task, and is returned only if most of them agree.
    pub fn id_offset(&self) -> Option<i32> {
        let stored_offset = |step: &Step| match (step.address, step.instruction.mnemonic()) {
            (Value::ThreadLocal(offset @ ..0), Mnemonic::Mov)
                if step.instruction.op1_register().is_gpr64() =>
            {
                i32::try_from(offset).ok()
            }
            _ => None,
        };
        // The store is in the function that is given the task, or in one that this calls with the id alone.
        let vote = |kind: &TaskKind| {
            let steps = self.steps_from(kind.drop_join_handle, Registers::pass_given_pointer);
            let callees = steps.iter().filter_map(|step| step.call);
            let mut further =
                callees.flat_map(|(callee, registers)| trace(self.binary, &self.data, callee, registers));
            steps.iter().find_map(stored_offset).or_else(|| further.find_map(|step| stored_offset(&step)))
        };
        /// Chosen by judgement: enough to outvote three misread kinds, without tracing the code of them all.
        const VOTERS: usize = 7;
        let mut votes = BTreeMap::<i32, usize>::new();
        self.kinds
            .iter()
            .filter_map(vote)
            .take(VOTERS)
            .for_each(|offset| *votes.entry(offset).or_default() += 1);
        let cast: usize = votes.values().sum();
        votes.into_iter().find(|&(_, count)| 2 * count > cast).map(|(offset, _)| offset)
    }

    /// The source files of the code that polls a task's future.
    ///
    /// An async block panics if it is resumed after its end, and the panic's `Location` names the block's file.
    pub fn source_files(&self, kind: &TaskKind) -> BTreeSet<&'b str> {
        const LONGEST_PATH: u64 = 4096;
        let file_at = |step: &Step| {
            let Value::Constant(location) = step.address else { return None };
            let [path, length] = self.data.words(location as u64).filter(|words| words[1] < LONGEST_PATH)?;
            std::str::from_utf8(self.binary.read(ElfAddress(path), length)?)
                .ok()
                .filter(|path| path.ends_with(".rs"))
        };
        self.steps_from(kind.poll, Registers::pass_given_pointer).iter().filter_map(file_at).collect()
    }

    /// The places at which tasks of these kinds are made.
    pub fn spawns(&self, kinds: &[&TaskKind]) -> Vec<Spawn> {
        let tables: Vec<_> = kinds.iter().map(|kind| kind.table).collect();
        let mut spawns = Vec::new();
        for function in referrers(self.binary, &tables) {
            let code: Vec<_> = instructions(self.binary, function).collect();
            for (index, instruction) in
                code.iter().enumerate().filter(|(_, found)| found.mnemonic() == Mnemonic::Lea)
            {
                let kind = kinds.iter().find(|kind| kind.table.0 == instruction.memory_displacement64());
                spawns.extend(kind.and_then(|kind| spawn_after(&code[index..], kind.id_offset)));
            }
        }
        spawns
    }
}

/// `code` starts by taking a table's address. This finds an instruction to probe after both that address and
/// the id have been written into the new task.
fn spawn_after(code: &[Instruction], id_offset: u32) -> Option<Spawn> {
    /// Filling in a task takes few instructions, apart from copying the future.
    const MAX_INSTRUCTIONS: usize = 200;
    let code = &code[..code.len().min(MAX_INSTRUCTIONS)];
    let is_store = |instruction: &Instruction| instruction.op0_kind() == OpKind::Memory;
    let table_at =
        code.iter().position(|found| is_store(found) && found.op1_register() == code[0].op0_register())?;
    let base = code[table_at].memory_base();
    let id_displacement =
        code[table_at].memory_displacement64().wrapping_add(id_offset.into()).wrapping_sub(TABLE_OFFSET);
    let stores_id = |found: &Instruction| {
        let distance = id_displacement.wrapping_sub(found.memory_displacement64());
        is_store(found) && found.memory_base() == base && distance < found.memory_size().size() as u64
    };
    let after = &code[table_at.max(code.iter().position(stores_id)?) + 1..];
    // The probe goes on an instruction that the kernel emulates, if one comes while the register still has the address.
    let ends_search = |found: &&Instruction| {
        is_emulated(found) || found.op0_register() == base || found.is_stack_instruction()
    };
    let cheap = after.iter().find(ends_search).filter(|found| is_emulated(found));
    let address = ElfAddress(cheap.or(after.first())?.ip());
    Some(Spawn { address, is_cheap: cheap.is_some(), id: Operand::word(base, Some(id_displacement as i64))? })
}
