//! Finds the separate file that holds a stripped binary's symbols and DWARF, where gdb would look for it.

use super::{Binaries, Binary};
use object::Object;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The folder in which distributions install debug files.
const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";

/// Returns the binary's debug file, which is looked for only once. `dirs` are searched first, and `root` is
/// the target's root folder.
pub fn find<'b>(binary: &'b Binary, dirs: &[PathBuf], root: &str) -> Option<&'b Rc<Binary>> {
    let search = || {
        binary
            .build_id()
            .and_then(|id| by_build_id(id, dirs, root))
            .or_else(|| by_debug_link(binary, dirs, root))
    };
    binary.debug_file.get_or_init(search).as_ref()
}

/// Finds a debug file by its build ID: in `dirs`, then under the target's `root`, and then on the host.
pub fn by_build_id(id: &[u8], dirs: &[PathBuf], root: &str) -> Option<Rc<Binary>> {
    let hex = hex::encode(id);
    let (head, tail) = hex.split_at_checked(2)?;
    let standard_dirs = [root, ""].map(|root| PathBuf::from(format!("{root}{SYSTEM_DEBUG_DIR}")));
    let open =
        |dir: &PathBuf| Binaries::default().open(&dir.join(format!(".build-id/{head}/{tail}.debug")), &hex);
    dirs.iter().chain(&standard_dirs).filter_map(open).find(|file| file.build_id() == Some(id))
}

/// Finds the debug file that `.gnu_debuglink` names, in the folders where gdb looks, and checks its CRC.
fn by_debug_link(binary: &Binary, dirs: &[PathBuf], root: &str) -> Option<Rc<Binary>> {
    let (name, crc) = binary.elf()?.gnu_debuglink().ok()??;
    let name = Path::new(std::str::from_utf8(name).ok()?).file_name()?;
    let path = binary.original_path()?;
    let folder = path.parent()?.display();
    let beside = [format!("{folder}"), format!("{folder}/.debug"), format!("{SYSTEM_DEBUG_DIR}{folder}")];
    let standard_dirs = beside.map(|dir| PathBuf::from(format!("{root}{dir}")));
    let open = |dir: &PathBuf| Binaries::default().open(&dir.join(name), &binary.name);
    dirs.iter().chain(&standard_dirs).filter_map(open).find(|file| crc32fast::hash(file.bytes()) == crc)
}

/// Finds the file of shared DWARF that `.gnu_debugaltlink` names, by its build ID or else by its path.
pub fn supplement(file: &Binary, dirs: &[PathBuf], root: &str) -> Option<Rc<Binary>> {
    let (name, id) = file.elf()?.gnu_debugaltlink().ok()??;
    let path = file.original_path()?.parent()?.join(std::str::from_utf8(name).ok()?);
    let open = |root| Binaries::default().open(format!("{root}{}", path.display()).as_ref(), &file.name);
    let by_path = || [root, ""].into_iter().filter_map(open).find(|found| found.build_id() == Some(id));
    by_build_id(id, dirs, root).or_else(by_path)
}

/// The build ID of the file of shared DWARF that this one refers to, if it refers to one.
pub fn supplement_id(file: &Binary) -> Option<&[u8]> {
    Some(file.elf()?.gnu_debugaltlink().ok()??.1)
}

/// Finds, among the files that are directly in `dirs`, the one with this build ID that has DWARF, or else symbols.
pub fn among_files(id: &[u8], dirs: &[PathBuf]) -> Option<Rc<Binary>> {
    let entries = dirs.iter().flat_map(std::fs::read_dir).flatten().flatten();
    let files = entries.filter_map(|entry| Binaries::default().open(&entry.path(), ""));
    let has_dwarf = |file: &Rc<Binary>| file.elf().is_some_and(|elf| elf.has_debug_symbols());
    let is_wanted =
        |file: &Rc<Binary>| file.build_id() == Some(id) && (file.has_symbols() || has_dwarf(file));
    files.filter(is_wanted).max_by_key(has_dwarf)
}
