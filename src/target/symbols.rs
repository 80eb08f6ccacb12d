//! Turns addresses of kernel and native code into named frames, through blazesym.

use super::symbol_file::SymbolFile;
use super::{AddressSpace, Binary, FileOffset, plt};
use crate::model::{Frame, FrameId, FrameKind, Interner};
use blazesym::symbolize::source::{Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use std::collections::HashMap;
use std::path::PathBuf;

/// An instruction, identified in a way that is the same in every process.
#[derive(PartialEq, Eq, Hash)]
enum Location {
    Kernel(u64),
    File { binary: u32, offset: FileOffset },
}

/// A symbolizer that looks up each instruction once, and interns the frames.
pub struct Symbols {
    kernel: Symbolizer,
    /// The frames of each instruction that has been looked up.
    cache: HashMap<Location, Vec<FrameId>>,
    pub frames: Interner<Frame, FrameId>,
    /// Folders that are searched for debug files, before the target's and the host's `/usr/lib/debug`.
    pub debug_dirs: Vec<PathBuf>,
    /// Whether to leave DWARF unread, and so inlined functions unnamed.
    pub names_only: bool,
    /// The file that has each binary's symbols, by the binary's ID.
    symbol_files: HashMap<u32, SymbolFile>,
}

impl Default for Symbols {
    fn default() -> Symbols {
        Symbols {
            kernel: Symbolizer::builder().enable_auto_reload(false).build(),
            names_only: false,
            cache: HashMap::new(),
            frames: Interner::default(),
            debug_dirs: Vec::new(),
            symbol_files: HashMap::new(),
        }
    }
}

impl Symbols {
    /// Reads the kernel's symbols now. Reading them is slow, and if left until later could delay the unwind
    /// tables of a process that is just starting.
    pub fn load_kernel(&self) {
        kernel_name(&self.kernel, u64::MAX);
    }

    /// Reads each binary's symbols now, so that naming the first samples is not slow.
    pub fn load(&mut self, space: &AddressSpace) {
        for binary in space.binaries().filter(|binary| binary.name != "[vdso]") {
            let open = || SymbolFile::open(binary, &self.debug_dirs, &space.root, self.names_only);
            self.symbol_files.entry(binary.id).or_insert_with(open);
        }
    }

    pub fn push_kernel(&mut self, address: u64, stack: &mut Vec<FrameId>) {
        stack.extend(&*self.cache.entry(Location::Kernel(address)).or_insert_with(|| {
            let name = kernel_name(&self.kernel, address);
            vec![self.frames.intern(Frame {
                kind: FrameKind::Kernel,
                name,
                module: "[kernel]".into(),
                offset: None,
            })]
        }));
    }

    /// Pushes the function at `address`, and then those inlined into it there.
    pub fn push_user(&mut self, space: &AddressSpace, address: u64, stack: &mut Vec<FrameId>) {
        let native = |name, module: &str, offset| Frame {
            kind: FrameKind::Native,
            name,
            module: module.into(),
            offset,
        };
        let mapping = space.find(address).filter(|mapping| mapping.executable);
        let Some((mapping, binary)) = mapping.and_then(|mapping| Some((mapping, mapping.binary.as_ref()?)))
        else {
            let module = mapping.map_or("[unknown]", |mapping| mapping.module());
            let offset = mapping
                .filter(|m| m.path.starts_with('/') && m.path != "//anon")
                .map(|m| m.file_offset(address).0);
            return stack.push(self.frames.intern(native(None, module, offset)));
        };
        let offset = mapping.file_offset(address);
        stack.extend(&*self.cache.entry(Location::File { binary: binary.id, offset }).or_insert_with(|| {
            let open = || SymbolFile::open(binary, &self.debug_dirs, &space.root, self.names_only);
            let symbol_file = self.symbol_files.entry(binary.id).or_insert_with(open);
            let names_at = |address| {
                symbol_file
                    .names_at(address, self.names_only)
                    .or_else(|| Some(vec![plt::stub_name(binary, address)?]))
            };
            match binary.address_of(offset).and_then(names_at) {
                Some(names) => names
                    .into_iter()
                    .map(|name| self.frames.intern(native(Some(name), &binary.name, None)))
                    .collect(),
                None => vec![self.frames.intern(native(
                    None,
                    &binary.name,
                    Some(function_start(binary, offset).unwrap_or(offset).0),
                ))],
            }
        }));
    }
}

fn kernel_name(symbolizer: &Symbolizer, address: u64) -> Option<String> {
    let source = Source::Kernel(Kernel {
        vmlinux: blazesym::MaybeDefault::None,
        debug_syms: false,
        ..Kernel::default()
    });
    Some(symbolizer.symbolize_single(&source, Input::AbsAddr(address)).ok()?.into_sym()?.name.into_owned())
}

/// The offset at which the enclosing function starts, so that the samples in one nameless function stay
/// together.
fn function_start(binary: &Binary, file_offset: FileOffset) -> Option<FileOffset> {
    binary.offset_of(binary.unwind_table().function_at(binary.address_of(file_offset)?)?.start)
}
