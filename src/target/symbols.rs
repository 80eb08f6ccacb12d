//! Turns addresses of kernel and native code into named frames, through blazesym.

use super::address::ElfAddress;
use super::{AddressSpace, Binaries, Binary, FileOffset};
use crate::model::{Frame, FrameId, FrameKind, Interner};
use blazesym::symbolize::source::{Elf, Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

/// An instruction, identified in a way that is the same in every process.
#[derive(PartialEq, Eq, Hash)]
enum Location {
    Kernel(u64),
    File { binary: u32, offset: FileOffset },
}

/// A symbolizer that looks up each instruction once, and interns the frames.
pub struct Symbols {
    symbolizer: Symbolizer,
    /// The frames of each instruction that has been looked up.
    cache: HashMap<Location, Vec<FrameId>>,
    pub frames: Interner<Frame, FrameId>,
    /// Folders that are searched for `.build-id/`, before the target's and the host's `/usr/lib/debug`.
    pub debug_dirs: Vec<PathBuf>,
    /// Whether to leave DWARF unread, and so inlined functions unnamed.
    pub names_only: bool,
    /// The file that has each binary's symbols, by the binary's ID: its debug file if one is found, or else
    /// itself.
    symbol_files: HashMap<u32, Rc<Binary>>,
}

impl Default for Symbols {
    fn default() -> Symbols {
        let symbolizer = Symbolizer::builder().enable_auto_reload(false).build();
        Symbols {
            symbolizer,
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
        kernel_name(&self.symbolizer, u64::MAX);
    }

    /// Reads each binary's symbols now, so that naming the first samples is not slow.
    pub fn load(&mut self, space: &AddressSpace) {
        for binary in space.binaries().filter(|binary| binary.name != "[vdso]") {
            self.symbol_files.entry(binary.id).or_insert_with(|| {
                let symbol_file = debug_file(binary, &self.debug_dirs, &space.root).unwrap_or(binary.clone());
                names_at(
                    &self.symbolizer,
                    &symbol_file,
                    self.names_only,
                    binary.unwind_table().first_address(),
                );
                symbol_file
            });
        }
    }

    pub fn push_kernel(&mut self, address: u64, stack: &mut Vec<FrameId>) {
        stack.extend(&*self.cache.entry(Location::Kernel(address)).or_insert_with(|| {
            let name = kernel_name(&self.symbolizer, address);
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
            let symbol_file = self.symbol_files.entry(binary.id).or_insert_with(|| {
                debug_file(binary, &self.debug_dirs, &space.root).unwrap_or(binary.clone())
            });
            match binary
                .address_of(offset)
                .and_then(|address| names_at(&self.symbolizer, symbol_file, self.names_only, address))
            {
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

/// Finds a binary's separate debug file by its build ID: in `dirs`, then under the target's `root`, and then
/// on the host.
fn debug_file(binary: &Binary, dirs: &[PathBuf], root: &str) -> Option<Rc<Binary>> {
    let id = binary.build_id()?;
    let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
    let (head, tail) = hex.split_at_checked(2)?;
    let standard_dirs = [root, ""].map(|root| PathBuf::from(format!("{root}/usr/lib/debug")));
    let open = |dir: &PathBuf| {
        Binaries::default().open(&dir.join(format!(".build-id/{head}/{tail}.debug")), &binary.name)
    };
    dirs.iter().chain(&standard_dirs).filter_map(open).find(|file| file.build_id() == Some(id))
}

/// Strips trailing closures from a name. The body of an async function is a closure inside it, and reads best
/// as the function itself.
fn strip_closures(name: &str) -> String {
    let mut name = name;
    let is_body = |last: &str| {
        last == "{{closure}}"
            || ["{closure#", "{async_fn#", "{async_block#"]
                .iter()
                .any(|start| last.starts_with(start) && last.ends_with('}'))
    };
    while let Some((outer, _)) = name.rsplit_once("::").filter(|(_, last)| is_body(last)) {
        name = outer;
    }
    name.into()
}

/// The function at an address, and then those inlined into it there.
fn names_at(
    symbolizer: &Symbolizer,
    binary: &Binary,
    names_only: bool,
    address: ElfAddress,
) -> Option<Vec<String>> {
    let source = Source::Elf(Elf { debug_syms: !names_only, ..Elf::new(binary.path()) });
    let input = Input::VirtOffset(address.0);
    let symbol = symbolizer.symbolize_single(&source, input).ok()?.into_sym()?;
    // A symbol with no size would lend its name to all the stripped code after it.
    symbol.size.filter(|&size| symbol.offset < size.max(1))?;
    let inlined = symbol.inlined.iter().map(|function| strip_closures(&function.name));
    Some([strip_closures(&symbol.name)].into_iter().chain(inlined).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_async_body_is_named_for_its_function_in_both_manglings() {
        for name in
            ["<P as T>::serve::{{closure}}::{{closure}}", "<P as T>::serve::{closure#0}", "<P as T>::serve"]
        {
            assert_eq!(super::strip_closures(name), "<P as T>::serve");
        }
        assert_eq!(super::strip_closures("poll::<f::{closure#0}>"), "poll::<f::{closure#0}>");
    }
}
