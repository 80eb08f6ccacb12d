//! Names for addresses, through blazesym.

use super::{AddressSpace, Binary};
use crate::model::{Frame, FrameKind, Interner};
use blazesym::symbolize::source::{Elf, Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use std::collections::HashMap;

#[derive(PartialEq, Eq, Hash)]
enum Place {
    Kernel(u64),
    File { binary: u32, offset: u64 },
}

pub struct Symbols {
    symbolizer: Symbolizer,
    known: HashMap<Place, Vec<u32>>,
    pub frames: Interner<Frame>,
}

impl Default for Symbols {
    fn default() -> Symbols {
        let symbolizer = Symbolizer::builder().enable_auto_reload(false).build();
        Symbols { symbolizer, known: HashMap::new(), frames: Interner::default() }
    }
}

impl Symbols {
    pub fn push_kernel(&mut self, address: u64, stack: &mut Vec<u32>) {
        stack.extend(&*self.known.entry(Place::Kernel(address)).or_insert_with(|| {
            let source = Source::Kernel(Kernel {
                vmlinux: blazesym::MaybeDefault::None,
                debug_syms: false,
                ..Kernel::default()
            });
            let found = self.symbolizer.symbolize_single(&source, Input::AbsAddr(address)).ok();
            let name = found.and_then(|found| found.into_sym()).map(|symbol| symbol.name.into_owned());
            vec![self.frames.intern(Frame {
                kind: FrameKind::Kernel,
                name,
                module: "[kernel]".into(),
                offset: None,
            })]
        }));
    }

    /// Pushes the function at `address`, and then those inlined into it there.
    pub fn push_user(&mut self, space: &AddressSpace, address: u64, stack: &mut Vec<u32>) {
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
                .map(|m| m.file_offset(address));
            return stack.push(self.frames.intern(native(None, module, offset)));
        };
        let offset = mapping.file_offset(address);
        stack.extend(&*self.known.entry(Place::File { binary: binary.id, offset }).or_insert_with(|| {
            match names_at(&self.symbolizer, binary, offset) {
                Some(names) => names
                    .into_iter()
                    .map(|name| self.frames.intern(native(Some(name), &binary.name, None)))
                    .collect(),
                None => vec![self.frames.intern(native(None, &binary.name, Some(offset)))],
            }
        }));
    }
}

fn names_at(symbolizer: &Symbolizer, binary: &Binary, file_offset: u64) -> Option<Vec<String>> {
    let source = Source::Elf(Elf::new(binary.path()));
    let input = Input::VirtOffset(binary.address_of(file_offset)?);
    let symbol = symbolizer.symbolize_single(&source, input).ok()?.into_sym()?;
    // A symbol with no size would lend its name to all the stripped code after it.
    symbol.size.filter(|&size| symbol.offset < size.max(1))?;
    let inlined = symbol.inlined.iter().map(|function| function.name.to_string());
    Some([symbol.name.to_string()].into_iter().chain(inlined).collect())
}
