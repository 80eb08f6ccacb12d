//! Reads DWARF that dwz has moved in part to a file which several binaries share, as Debian's and Fedora's
//! debug packages have it. blazesym does not follow references into that file, and so finds no name for a
//! function that is described there.

use super::address::ElfAddress;
use super::{Binary, debug_file};
use crate::model::Line;
use addr2line::Loader;
use std::path::PathBuf;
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

impl SharedDwarf {
    /// Returns `None` unless the file's DWARF refers to a shared file that can be found.
    pub fn open(file: &Binary, dirs: &[PathBuf], root: &str) -> Option<SharedDwarf> {
        let supplement = debug_file::supplement(file, dirs, root)?;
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
