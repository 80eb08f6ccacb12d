//! Reads a process's memory mappings from `/proc/PID/maps`, and finds the one that holds an address.

use super::{Binaries, Binary, FileOffset, process};
use crate::model::Pid;
use crate::model::units::bytes;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

#[derive(Clone)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub executable: bool,
    pub writable: bool,
    pub shared: bool,
    pub path: String,
    /// The file's inode, which is kept only if the file system is on a block device. An overlay may show a
    /// different number from that of the file which the kernel maps.
    pub inode: Option<u64>,
    /// The mapped ELF file, which is opened only for executable mappings.
    pub binary: Option<Rc<Binary>>,
}

impl Mapping {
    pub fn file_offset(&self, address: u64) -> FileOffset {
        FileOffset((address - self.start).wrapping_add(self.offset))
    }

    /// Whether this is memory that processes share, with no file on a disk behind it.
    pub fn is_shared_memory(&self) -> bool {
        let starts = ["/dev/zero", "/dev/shm/", "/SYSV", "/memfd:", "[anon_shmem"];
        self.shared && starts.iter().any(|start| self.path.starts_with(start))
    }

    /// The name under which frames in this mapping are shown.
    pub fn module(&self) -> &str {
        if self.path.is_empty() { "[anonymous]" } else { process::base_name(&self.path) }
    }
}

/// A process's mappings, in order of address.
#[derive(Clone, Default)]
pub struct AddressSpace {
    pub mappings: Vec<Mapping>,
    /// The path through `/proc` to the process's root directory.
    pub root: String,
    /// A hash of where each piece of code is. A server's workers usually all have the same one.
    pub code_hash: u64,
}

impl AddressSpace {
    pub fn read(pid: Pid, binaries: &mut Binaries) -> Option<AddressSpace> {
        let dir = process::live_dir(pid)?;
        let mut mappings: Vec<Mapping> =
            process::read(&format!("{dir}/maps"))?.lines().filter_map(parse).collect();
        for mapping in mappings.iter_mut().filter(|m| m.executable && m.path.starts_with('/')) {
            // `map_files` reaches deleted files, and needs more privilege than the path does.
            let mapped = format!("{dir}/map_files/{:x}-{:x}", mapping.start, mapping.end);
            let paths = [mapped, format!("{dir}/root{}", mapping.path)];
            mapping.binary = paths.iter().find_map(|path| binaries.open(Path::new(path), mapping.module()));
        }
        mappings.iter_mut().filter(|m| m.path == "[vdso]").for_each(|m| m.binary = binaries.vdso(own_vdso));
        let mut hasher = DefaultHasher::new();
        for m in mappings.iter().filter(|m| m.executable) {
            let binary = m.binary.as_ref().map(|binary| binary.id);
            (m.start, m.end, m.file_offset(m.start).0, m.writable, &m.path, binary).hash(&mut hasher);
        }
        (!mappings.is_empty()).then_some(AddressSpace {
            mappings,
            root: format!("{dir}/root"),
            code_hash: hasher.finish(),
        })
    }

    pub fn find(&self, address: u64) -> Option<&Mapping> {
        let after = self.mappings.partition_point(|mapping| mapping.end <= address);
        self.mappings.get(after).filter(|mapping| mapping.start <= address)
    }

    /// Whether an address is in a regular expression that PCRE has compiled. PCRE keeps such code in memory
    /// that stays writable, which LuaJIT never does.
    pub fn is_compiled_regex(&self, address: u64) -> bool {
        let is_generated = |found: &Mapping| found.executable && found.writable && found.path.is_empty();
        self.find(address).is_some_and(is_generated)
            && self.binaries().any(|binary| binary.name.starts_with("libpcre"))
    }

    /// A name for the memory that holds an address of data.
    pub fn region(&self, address: u64) -> String {
        let Some(mapping) = self.find(address) else {
            return if address >> 63 == 1 { "kernel" } else { "unmapped since" }.into();
        };
        let path = mapping.path.trim_end_matches(" (deleted)");
        let size = bytes((mapping.end - mapping.start) as f64);
        match path {
            _ if mapping.is_shared_memory() => format!("shared memory {path} ({size})"),
            "" | "//anon" => format!("anonymous {:#x} ({size})", mapping.start),
            _ if path.starts_with('[') => path.trim_matches(['[', ']']).into(),
            _ => format!("file {path}"),
        }
    }

    /// Adds a mapping, which replaces whatever it covers.
    pub fn insert(&mut self, new: Mapping) {
        let first = self.mappings.partition_point(|old| old.end <= new.start);
        let after = self.mappings.partition_point(|old| old.start < new.end).max(first);
        let covered = &self.mappings[first..after];
        let left_remnant = covered
            .first()
            .filter(|old| old.start < new.start)
            .map(|old| Mapping { end: new.start, ..old.clone() });
        let part_after_new =
            |old: &Mapping| Mapping { start: new.end, offset: old.file_offset(new.end).0, ..old.clone() };
        let right_remnant = covered.last().filter(|old| old.end > new.end).map(part_after_new);
        self.mappings.splice(first..after, left_remnant.into_iter().chain([new]).chain(right_remnant));
    }

    pub fn binaries(&self) -> impl Iterator<Item = &Rc<Binary>> {
        self.mappings.iter().filter_map(|mapping| mapping.binary.as_ref())
    }
}

/// Copies the vDSO's image out of our own memory.
fn own_vdso() -> Option<Vec<u8>> {
    let maps = process::read("/proc/self/maps")?;
    let mapping = maps.lines().filter(|line| line.ends_with("[vdso]")).find_map(parse)?;
    let mut image = vec![0; (mapping.end - mapping.start) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, mapping.start).ok().map(|()| image)
}

/// Parses one line of `/proc/PID/maps`.
pub(super) fn parse(line: &str) -> Option<Mapping> {
    let fields: Vec<&str> = line.splitn(6, ' ').collect();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = fields.first()?.split_once('-')?;
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        offset: hex(fields.get(2)?)?,
        executable: fields[1].contains('x'),
        writable: fields[1].contains('w'),
        shared: fields[1].contains('s'),
        path: fields.get(5).map_or("", |path| path.trim_start()).into(),
        inode: fields.get(4).and_then(|inode| inode.parse().ok()).filter(|_| !fields[3].starts_with("00:")),
        binary: None,
    })
}
