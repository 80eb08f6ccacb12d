//! Reads DWARF that dwz has moved in part to a file which several binaries share, as Debian's and Fedora's
//! debug packages have it. blazesym does not follow references into that file, and so finds no name for a
//! function that is described there.

use super::Binary;
use super::address::ElfAddress;
use crate::model::{Frame, FrameId, FrameKind, Interner, Line, Place};
use addr2line::Loader;
use std::rc::Rc;

pub struct SharedDwarf {
    loader: Loader,
    /// The shared file, which is held open because the loader was given its descriptor's path.
    _supplement: Rc<Binary>,
}

/// A function that an instruction belongs to, with the place in its source where DWARF gives one.
pub struct Named {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<Line>,
}

impl Named {
    /// The place in a stack of this function of `module`.
    pub fn place(self, module: &str, frames: &mut Interner<Frame, FrameId>) -> Place {
        let frame = Frame { file: self.file, ..Frame::new(FrameKind::Native, Some(self.name), module) };
        Place { frame: frames.intern(frame), line: self.line, instruction: None }
    }
}

impl SharedDwarf {
    /// `supplement` is the shared file that the DWARF of `file` refers to.
    pub fn open(file: &Binary, supplement: Rc<Binary>) -> Option<SharedDwarf> {
        let loader = Loader::new_with_sup(file.path(), Some(supplement.path())).ok()?;
        Some(SharedDwarf { loader, _supplement: supplement })
    }

    /// The function at an address, and then those inlined into it there.
    pub fn functions_at(&self, address: ElfAddress) -> Option<Vec<Named>> {
        let (mut frames, mut functions) = (self.loader.find_frames(address.0).ok()?, Vec::new());
        while let Some(frame) = frames.next().ok()? {
            let location = frame.location.as_ref();
            functions.push(Named {
                name: frame.function?.demangle().ok()?.into(),
                file: location.and_then(|location| Some(location.file?.into())),
                line: location.and_then(|location| Line::new(location.line?)),
            });
        }
        functions.reverse();
        Some(functions)
    }
}
