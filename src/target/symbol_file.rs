//! Looks names up in the file that holds a binary's symbols and DWARF, through blazesym.

use super::address::ElfAddress;
use super::shared_dwarf::{Named, SharedDwarf};
use super::{Binary, debug_file};
use crate::model::Line;
use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// A binary's separate debug file if it has one, and otherwise the binary itself.
pub struct SymbolFile {
    /// The open file, which `path` may refer to by its descriptor.
    file: Rc<Binary>,
    path: PathBuf,
    /// Each file has a symbolizer of its own, because blazesym caches by path, and a deploy reuses paths.
    symbolizer: Symbolizer,
    shared_dwarf: Option<SharedDwarf>,
}

fn named(name: &str, source: Option<&CodeInfo>) -> Named {
    Named {
        name: name.into(),
        file: source.map(|source| source.to_path().to_string_lossy().into()),
        line: source.and_then(|source| Line::new(source.line?)),
    }
}

/// The file's path under the target's `root`, if a package of split DWARF lies beside it there. blazesym
/// looks for the package only by adding `.dwp` to the path that it is given.
fn path_beside_package(file: &Binary, root: &str) -> Option<PathBuf> {
    let path = format!("{root}{}", file.original_path()?.display());
    (Path::new(&format!("{path}.dwp")).is_file() && file.is_at(path.as_ref())).then(|| path.into())
}

impl SymbolFile {
    /// Opens the file, and reads its tables now so that naming the first samples is not slow. `dirs` are
    /// searched first, and `root` is the target's root folder.
    pub fn open(binary: &Rc<Binary>, dirs: &[PathBuf], root: &str, names_only: bool) -> SymbolFile {
        let file = debug_file::find(binary, dirs, root).unwrap_or(binary).clone();
        let supplement = if names_only { None } else { debug_file::supplement(&file, dirs, root) };
        let path = path_beside_package(&file, root).unwrap_or(file.path());
        let opened = SymbolFile { path, ..SymbolFile::of(file, supplement) };
        opened.names_at(binary.unwind_table().first_address(), names_only);
        opened
    }

    /// `supplement` is the file of shared DWARF that `file` refers to, if it refers to one.
    pub fn of(file: Rc<Binary>, supplement: Option<Rc<Binary>>) -> SymbolFile {
        SymbolFile {
            path: file.path(),
            shared_dwarf: supplement.and_then(|supplement| SharedDwarf::open(&file, supplement)),
            file,
            symbolizer: Symbolizer::builder().enable_auto_reload(false).build(),
        }
    }

    fn look_up(&self, address: ElfAddress, debug_syms: bool) -> Option<Sym<'_>> {
        let source = Source::Elf(Elf { debug_syms, ..Elf::new(&self.path) });
        let symbol =
            self.symbolizer.symbolize_single(&source, Input::VirtOffset(address.0)).ok()?.into_sym()?;
        // A symbol with no size would lend its name to all the stripped code after it. But DWARF gives
        // neither address nor size for a function in several pieces, such as one with a cold part.
        let covers = symbol.size.map_or(symbol.addr == 0, |size| symbol.offset < size.max(1));
        covers.then_some(symbol)
    }

    /// What DWARF has at an address: the function, and then those inlined into it there.
    fn dwarf_functions_at(&self, address: ElfAddress) -> Option<Vec<Named>> {
        if let Some(shared) = &self.shared_dwarf {
            return shared.functions_at(address);
        }
        let symbol = self.look_up(address, true)?;
        let inlined =
            symbol.inlined.iter().map(|function| named(&function.name, function.code_info.as_ref()));
        Some([named(&symbol.name, symbol.code_info.as_deref())].into_iter().chain(inlined).collect())
    }

    /// The function at an address, and then those inlined into it there. With `names_only`, DWARF is left
    /// unread. A file that has been overwritten gives no names, since they would be another build's.
    pub fn names_at(&self, address: ElfAddress, names_only: bool) -> Option<Vec<Named>> {
        if self.file.has_changed() {
            return None;
        }
        let from_dwarf = if names_only { None } else { self.dwarf_functions_at(address) };
        let mut functions =
            from_dwarf.filter(|found| !found.is_empty()).unwrap_or_else(|| vec![named("", None)]);
        // DWARF that is unreadable or split off gives no name. It also gives a C++ function with internal
        // linkage only its last word, so that every lambda is `operator()`.
        let outermost = &mut functions[0].name;
        if !outermost.contains("::")
            && let Some(symbol) = self.look_up(address, false)
            && (outermost.is_empty() || symbol.name.contains("::"))
        {
            *outermost = symbol.name.into();
        }
        (!outermost.is_empty()).then_some(())?;
        functions.retain(|function| !function.name.is_empty());
        functions.iter_mut().for_each(|function| function.name = strip_closures(&function.name));
        Some(functions)
    }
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
