//! Turns addresses of kernel and native code into named frames, through blazesym.

use super::shared_dwarf::Named;
use super::symbol_file::SymbolFile;
use super::{AddressSpace, Binary, ElfAddress, FileOffset, plt};
use crate::model::{
    Batch, BinaryBuild, BinaryId, Frame, FrameId, FrameKind, Instruction, InstructionId, Interner, Place,
};
use blazesym::symbolize::source::{Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use std::collections::{HashMap, HashSet};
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
    cache: HashMap<Location, Vec<Place>>,
    /// The import that each call instruction goes to, of those that have been looked up.
    imports_called: HashMap<Location, Option<Place>>,
    nameless: HashSet<FrameId>,
    pub frames: Interner<Frame, FrameId>,
    binaries: Interner<BinaryBuild, BinaryId>,
    /// The recording's number for each binary that has a build id, by the binary's ID.
    builds: HashMap<u32, Option<BinaryId>>,
    instructions: Interner<Instruction, InstructionId>,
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
            imports_called: HashMap::new(),
            nameless: HashSet::new(),
            frames: Interner::default(),
            binaries: Interner::default(),
            builds: HashMap::new(),
            instructions: Interner::default(),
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

    /// A batch of the frames, binaries and instructions that are new since the last call.
    pub fn take_new(&mut self) -> Batch {
        Batch {
            frames: self.frames.take_new(),
            binaries: self.binaries.take_new(),
            instructions: self.instructions.take_new(),
            ..Batch::default()
        }
    }

    pub fn push_kernel(&mut self, address: u64, stack: &mut Vec<Place>) {
        stack.extend(&*self.cache.entry(Location::Kernel(address)).or_insert_with(|| {
            let name = kernel_name(&self.kernel, address);
            vec![self.frames.intern(Frame::new(FrameKind::Kernel, name, "[kernel]")).into()]
        }));
    }

    /// Whether a frame is native code that has no name.
    pub fn is_nameless(&self, place: &Place) -> bool {
        self.nameless.contains(&place.frame)
    }

    /// The frame of the import that the call at `address` went to. A library's function often ends by jumping to one
    /// that it does not export, and then only its caller shows that it was called.
    pub fn import_called_at(&mut self, space: &AddressSpace, address: u64) -> Option<Place> {
        let mapping = space.find(address)?;
        let (binary, offset) = (mapping.binary.as_ref()?, mapping.file_offset(address));
        let find = || {
            let name = plt::import_called_at(binary, binary.address_of(offset)?)?;
            Some(self.frames.intern(Frame::new(FrameKind::Native, Some(name), &binary.name)).into())
        };
        *self.imports_called.entry(Location::File { binary: binary.id, offset }).or_insert_with(find)
    }

    /// Pushes the function at `address`, and then those inlined into it there.
    pub fn push_user(&mut self, space: &AddressSpace, address: u64, stack: &mut Vec<Place>) {
        let nameless = |module: &str, offset| Frame { offset, ..Frame::new(FrameKind::Native, None, module) };
        let mapping = space.find(address).filter(|mapping| mapping.executable);
        let Some((mapping, binary)) = mapping.and_then(|mapping| Some((mapping, mapping.binary.as_ref()?)))
        else {
            let module = match mapping {
                Some(_) if space.is_compiled_regex(address) => Frame::REGEX,
                Some(mapping) => mapping.module(),
                None => "[unknown]",
            };
            let offset = mapping
                .filter(|m| m.path.starts_with('/') && m.path != "//anon")
                .map(|m| m.file_offset(address).0);
            return stack.push(self.frames.intern(nameless(module, offset)).into());
        };
        let offset = mapping.file_offset(address);
        stack.extend(&*self.cache.entry(Location::File { binary: binary.id, offset }).or_insert_with(|| {
            let open = || SymbolFile::open(binary, &self.debug_dirs, &space.root, self.names_only);
            let symbol_file = self.symbol_files.entry(binary.id).or_insert_with(open);
            let names_at = |address| {
                symbol_file.names_at(address, self.names_only).or_else(|| {
                    Some(vec![Named { name: plt::stub_name(binary, address)?, file: None, line: None }])
                })
            };
            let address = binary.address_of(offset);
            let number_build = || Some(self.binaries.intern(binary.build()?));
            let build = *self.builds.entry(binary.id).or_insert_with(number_build);
            let mut places: Vec<Place> = match address.and_then(names_at) {
                Some(functions) => {
                    functions.into_iter().map(|named| named.place(&binary.name, &mut self.frames)).collect()
                }
                None => {
                    let start = function_start(binary, offset).unwrap_or(offset);
                    let frame = self.frames.intern(nameless(&binary.name, Some(start.0)));
                    self.nameless.insert(frame);
                    vec![frame.into()]
                }
            };
            if let ([Place { line: None, instruction, .. }], Some(binary), Some(ElfAddress(address))) =
                (&mut places[..], build, address)
            {
                *instruction = Some(self.instructions.intern(Instruction { binary, address }));
            }
            places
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
