//! Turns the stack of a raw sample, a list of 64-bit words from BPF, into named native and Lua frames.

use super::programs::types::{outcome, tag};
use super::records::RawSample;
use super::targets::Process;
use crate::model::{LuaMode, Pid, Place, Stack, Truncation};
use crate::proxies::luajit::{self, Callee, FrameNamer, Vm, VmEntry};
use crate::target::Symbols;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// The top byte of each user word is a tag that says whether the rest is a native address or a Lua value.
const TAG_SHIFT: u32 = 56;

#[derive(Default)]
pub struct Stacks {
    pub symbols: Symbols,
    pub lua: FrameNamer,
}

/// Returns why the unwinder stopped early, or `None` for a complete stack.
fn truncation_cause(raw: &RawSample) -> Option<Truncation> {
    Some(match outcome(raw.head.outcome) {
        outcome::OUTCOME_COMPLETE => return None,
        outcome::OUTCOME_UNKNOWN_CODE => Truncation::UnknownCode,
        outcome::OUTCOME_NO_RULE => Truncation::NoRule,
        outcome::OUTCOME_UNSUPPORTED => Truncation::UnsupportedRule,
        outcome::OUTCOME_TOO_DEEP => Truncation::TooDeep,
        outcome::OUTCOME_LUA_UNREADABLE => Truncation::LuaUnreadable,
        _ => Truncation::Unreadable,
    })
}

/// Splits one of a stack's user words into its tag and its value.
fn untag(word: u64) -> (tag, u64) {
    (tag((word >> TAG_SHIFT) as u32), word & ((1 << TAG_SHIFT) - 1))
}

/// The address of the user code that was running, or that had entered the kernel.
pub fn user_address(raw: &RawSample) -> Option<u64> {
    let mut words = raw.frames.iter().skip(raw.head.kernel_frames as usize).map(|&word| untag(word));
    words.find(|(kind, _)| [tag::TAG_NATIVE, tag::TAG_LUA_VM].contains(kind)).map(|(_, address)| address)
}

/// What LuaJIT was doing at the sample, or `None` outside its VM. A trace (compiled Lua) that calls a regex
/// through the FFI leaves the VM's state as it was, so that case is told by the address.
pub fn lua_mode(raw: &RawSample, process: &Process) -> Option<LuaMode> {
    let in_regex = || user_address(raw).is_some_and(|address| process.space.is_compiled_regex(address));
    (raw.head.lua_global != 0)
        .then(|| if in_regex() { LuaMode::C } else { luajit::mode(raw.head.lua_vmstate) })
}

/// A hash of all that a sample's named stack depends on. It is `None` for a stack through Lua, whose names
/// also depend on the target's memory.
pub fn fingerprint(raw: &RawSample, process: &Process) -> Option<u64> {
    let head = &raw.head;
    let user_words = raw.frames.iter().skip(head.kernel_frames as usize);
    let is_native = user_words.map(|&word| untag(word).0).all(|kind| kind == tag::TAG_NATIVE);
    let shape = (head.kernel_frames, head.outcome, head.precise_ip, head.memory.ibs_bytes);
    is_native.then(|| {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((process.space.code_hash, shape, &raw.frames))
    })
}

impl Stacks {
    /// Drops what is known of a process that has exited, or runs another program.
    pub fn forget(&mut self, pid: Pid) {
        self.lua.forget(pid);
    }

    /// Names a sample's frames, root first.
    pub fn name(&mut self, raw: &RawSample, process: &Process) -> Stack {
        let (kernel, user) = raw.frames.split_at((raw.head.kernel_frames as usize).min(raw.frames.len()));
        // An IBS interrupt comes well after the operation that it reports, by when the kernel is running
        // other code. So only the operation's own address is kept, and only if that is the kernel's.
        let is_of_kernel =
            kernel.first().is_some_and(|address| address >> 63 == 1) && raw.head.precise_ip == 0;
        let kernel = if raw.head.memory.ibs_bytes > 0 { &kernel[..is_of_kernel.into()] } else { kernel };
        let mut frames = self.user_frames(raw, user, process);
        if raw.head.precise_ip != 0 && kernel.is_empty() {
            self.set_precise_leaf(raw.head.precise_ip, process, &mut frames);
        }
        for (depth, address) in kernel.iter().enumerate().rev() {
            self.symbols.push_kernel(address.wrapping_sub((depth > 0).into()), &mut frames);
        }
        Stack::new(frames, truncation_cause(raw))
    }

    /// Makes the precise instruction at `address` the leaf of the stack.
    ///
    /// IBS and PEBS name an instruction that ran some time before the interrupt. If its function is on the
    /// stack, the deeper frames were called later and are dropped. Otherwise the function has returned since,
    /// and is appended.
    fn set_precise_leaf(&mut self, address: u64, process: &Process, frames: &mut Vec<Place>) {
        let Some(mapping) = process.space.find(address).filter(|mapping| mapping.binary.is_some()) else {
            return;
        };
        let in_vm =
            |elf_address| process.code.lua.as_ref().is_some_and(|lua| lua.interpreter.contains(&elf_address));
        if mapping
            .binary
            .as_ref()
            .and_then(|binary| binary.address_of(mapping.file_offset(address)))
            .is_some_and(in_vm)
        {
            return;
        }
        let mut leaf = Vec::new();
        self.symbols.push_user(&process.space, address, &mut leaf);
        let is_leaf = |place: &Place| leaf.first().is_some_and(|first| first.frame == place.frame);
        frames.truncate(frames.iter().rposition(is_leaf).unwrap_or(frames.len()));
        frames.extend(leaf);
    }

    /// Names the user frames, root first.
    fn user_frames(&mut self, raw: &RawSample, words: &[u64], process: &Process) -> Vec<Place> {
        let (head, layout) = (&raw.head, process.code.lua.as_ref());
        let vm = Vm {
            pid: Pid(head.pid),
            time_ns: head.time_ns,
            layout,
            global_state: head.lua_global,
            vmstate: head.lua_vmstate,
        };
        let (mut frames, mut entry) = (Vec::new(), VmEntry::default());
        for (depth, &word) in words.iter().enumerate() {
            let (kind, value) = untag(word);
            match kind {
                tag::TAG_LUA_TRACE => entry.compiled_address = Some(value),
                tag::TAG_LUA_FUNCTION => entry.push_call(self.lua.chunks.unpack(value)),
                tag::TAG_LUA_BYTECODE => entry.innermost_bytecode = Some(value),
                tag::TAG_LUA_BUILTIN => entry.push_call(Callee::Builtin(Some(value))),
                tag::TAG_LUA_CALL => entry.set_return_address(value),
                tag::TAG_LUA_PC => entry.next_instruction = Some(value),
                tag::TAG_LUA_VM => {
                    if process.space.is_compiled_regex(value) {
                        self.symbols.push_user(&process.space, value, &mut frames);
                    }
                    frames.extend(self.lua.frames(&vm, std::mem::take(&mut entry), &mut self.symbols.frames))
                }
                // A wrong guess at a frame pointer leads to addresses that are not code.
                _ if depth > 0 && !process.space.find(value).is_some_and(|mapping| mapping.executable) => {
                    break;
                }
                _ => {
                    let first = frames.len();
                    self.symbols.push_user(&process.space, value, &mut frames);
                    frames[first..].reverse();
                    let start_of = |address| process.space.find(address).map(|mapping| mapping.start);
                    // Where a nameless frame called nameless code in another mapping, the import that it
                    // called is the only name to be had.
                    if first > 0
                        && frames[first - 1..].iter().all(|place| self.symbols.is_nameless(place))
                        && start_of(value) != start_of(untag(words[depth - 1]).1)
                    {
                        frames.splice(first..first, self.symbols.import_called_at(&process.space, value));
                    }
                }
            }
        }
        frames.reverse();
        frames
    }
}

#[cfg(test)]
mod tests {
    use super::super::programs::types;
    use super::*;
    use crate::target::{AddressSpace, Binaries};

    #[test]
    fn a_precise_leaf_replaces_the_frames_that_came_after_it() {
        let space = AddressSpace::read(Pid::own(), &mut Binaries::default()).unwrap();
        let (process, mut stacks) = (Process::with(space), Stacks::default());
        let [outer, inner, returned] =
            [libc::fork as *const (), libc::getpid as _, libc::getppid as _].map(|f| f as u64);
        let mut name = |frames: &[u64], precise_ip| {
            let head = types::sample_head { precise_ip, ..Default::default() };
            stacks.name(&RawSample { head, frames: frames.into() }, &process).frames
        };
        assert_eq!(name(&[inner, outer], outer), name(&[outer], 0));
        assert_eq!(name(&[inner, outer], returned), name(&[returned, inner, outer], 0));
    }

    #[test]
    fn an_ibs_sample_keeps_no_kernel_frame_but_its_operations() {
        let kernel_frames = |operation: u64, ibs_bytes| {
            let mut head = types::sample_head { kernel_frames: 3, ..Default::default() };
            head.memory.ibs_bytes = ibs_bytes;
            let raw = RawSample { head, frames: vec![operation, u64::MAX - 64, u64::MAX - 128] };
            Stacks::default().name(&raw, &Process::default()).frames.len()
        };
        assert_eq!(
            [kernel_frames(u64::MAX, 56), kernel_frames(0x1000, 56), kernel_frames(u64::MAX, 0)],
            [1, 0, 3]
        );
    }
}
