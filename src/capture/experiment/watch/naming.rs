//! Names the data that a watchpoint saw touched, from the process's mappings and the memory around it.

use crate::model::{DataKind, Pid};
use crate::proxies;
use crate::target::heap::{BlockFinder, Heap};
use crate::target::resident::Resident;
use crate::target::{AddressSpace, Memory, statics};

/// An address is on a thread's stack if it is this near to the stack pointer, in the same mapping. The mapping
/// alone would not do, because some programs keep their stacks in the heap.
const STACK_REACH_BYTES: u64 = 256 << 10;

/// A word that a thread touched.
#[derive(Clone, Copy)]
pub struct Word {
    pub pid: Pid,
    pub address: u64,
    pub stack_pointer: u64,
}

#[derive(Default)]
pub struct Namer(BlockFinder);

impl Namer {
    /// Returns `None` if the word is no longer mapped.
    pub fn name(&mut self, word: Word, space: &AddressSpace, resident: &Resident) -> Option<DataKind> {
        let (Word { address, stack_pointer, .. }, memory) = (word, Memory::open(word.pid));
        let mapping = space.find(address)?;
        let is_on_stack = (mapping.start..mapping.end).contains(&stack_pointer)
            && address.abs_diff(stack_pointer) < STACK_REACH_BYTES;
        Some(if mapping.is_shared_memory() {
            proxies::kind_of_shared_memory(mapping, &memory)
        } else if let Some(variable) = statics::at(space, address) {
            variable
        } else if mapping.path.starts_with('/') && mapping.path != "//anon" {
            DataKind::File(mapping.module().into())
        } else if mapping.executable {
            DataKind::Code
        } else if is_on_stack {
            DataKind::Stacks
        } else {
            let block = self.0.block_at(Heap { memory: &memory, resident }, address);
            block.map_or(DataKind::Heap { most_bytes: None }, |block| proxies::kind_of_block(&block, &memory))
        })
    }
}
