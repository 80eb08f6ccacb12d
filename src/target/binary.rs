//! Reads ELF files. Each is held open, so that it outlives its process and any deploy that replaces it.

use super::address::{ElfAddress, FileOffset};
use super::unwind::UnwindTable;
use crate::model::{BinaryBuild, Pid};
use memmap2::Mmap;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSegment};
use rustix::fs::{MemfdFlags, memfd_create};
use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

pub struct Binary {
    /// A number that is distinct for each file opened.
    pub id: u32,
    pub name: String,
    file: File,
    version: Version,
    bytes: Mmap,
    segments: Vec<Segment>,
    unwind: OnceCell<UnwindTable>,
    /// The separate file of debug data, once it has been looked for.
    pub(super) debug_file: OnceCell<Option<Rc<Binary>>>,
}

/// Identifies a file's contents. A path won't do, because it can name different files in different
/// containers. Nor will an inode alone, because `cp` overwrites a library in place.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Version {
    device: u64,
    inode: u64,
    bytes: u64,
    modified: Option<SystemTime>,
}

impl Version {
    fn of(metadata: &Metadata) -> Version {
        Version {
            device: metadata.dev(),
            inode: metadata.ino(),
            bytes: metadata.len(),
            modified: metadata.modified().ok(),
        }
    }
}

struct Segment {
    address: u64,
    offset: u64,
    size: u64,
    executable: bool,
}

impl Binary {
    fn new(id: u32, name: &str, file: File) -> Option<Binary> {
        super::truncation::read_as_zeros();
        let version = Version::of(&file.metadata().ok()?);
        // SAFETY: the mapping is only read, as untrusted bytes, with every access checked against its length.
        let bytes = unsafe { Mmap::map(&file) }.ok()?;
        let elf: ElfFile64 = ElfFile64::parse(&*bytes).ok()?;
        let segments = elf.segments().map(|s| Segment {
            address: s.address(),
            offset: s.file_range().0,
            size: s.file_range().1,
            executable: matches!(s.flags(), object::SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0),
        });
        let segments = segments.collect();
        Some(Binary {
            id,
            name: name.into(),
            file,
            version,
            bytes,
            segments,
            unwind: OnceCell::new(),
            debug_file: OnceCell::new(),
        })
    }

    /// A path to the open file, which works even if the original has been deleted or replaced.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// The path that the file was opened by, in the mount namespace of the process that runs it.
    pub fn original_path(&self) -> Option<PathBuf> {
        std::fs::read_link(self.path()).ok()
    }

    /// Whether the path leads to this very file.
    pub fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|other| Version::of(&other) == self.version)
    }

    /// Whether the file has been overwritten or truncated since it was opened.
    pub fn has_changed(&self) -> bool {
        !self.is_at(&self.path())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn elf(&self) -> Option<ElfFile64<'_>> {
        ElfFile64::parse(self.bytes()).ok()
    }

    pub fn is_x86(&self) -> bool {
        self.elf().is_some_and(|elf| elf.architecture() == object::Architecture::X86_64)
    }

    pub fn unwind_table(&self) -> &UnwindTable {
        self.unwind.get_or_init(|| {
            let debug_file = self.debug_file.get().and_then(|found| found.as_ref()?.elf());
            self.elf().map(|elf| UnwindTable::build(&elf, debug_file.as_ref())).unwrap_or_default()
        })
    }

    /// Whether the binary or its debug file has a table of symbols, beyond those that it exports.
    pub fn has_symbols(&self) -> bool {
        self.debug_file.get().is_some_and(Option::is_some)
            || self.elf().is_some_and(|elf| elf.symbol_table().is_some())
    }

    /// Whether most of the code has no unwind rules. Compiled code has a row for every few dozen bytes.
    pub fn lacks_unwind_rules(&self) -> bool {
        /// Chosen by judgement, about a hundred times the usual spacing, so that a binary with only some
        /// bare code is not reported.
        const MOST_BYTES_FOR_A_ROW: u64 = 3000;
        let code_bytes = self.elf().and_then(|elf| Some(elf.section_by_name(".text")?.size())).unwrap_or(0);
        code_bytes / MOST_BYTES_FOR_A_ROW > self.unwind_table().rows.len() as u64
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.elf()?.build_id().ok()?
    }

    /// The binary's name and build id, if it has one.
    pub fn build(&self) -> Option<BinaryBuild> {
        Some(BinaryBuild { name: self.name.clone(), build_id: hex::encode(self.build_id()?) })
            .filter(BinaryBuild::is_sound)
    }

    pub fn address_of(&self, FileOffset(file_offset): FileOffset) -> Option<ElfAddress> {
        let segment = self.segments.iter().find(|s| file_offset.wrapping_sub(s.offset) < s.size)?;
        segment.address.checked_add(file_offset.checked_sub(segment.offset)?).map(ElfAddress)
    }

    /// The ELF address of the start of a mapping of code, which may begin in the page before its segment.
    pub fn address_of_mapping(&self, FileOffset(file_offset): FileOffset, length: u64) -> Option<ElfAddress> {
        let overlaps = |s: &&Segment| {
            s.executable
                && s.offset < file_offset.saturating_add(length)
                && file_offset < s.offset.saturating_add(s.size)
        };
        self.segments
            .iter()
            .find(overlaps)
            .map(|s| ElfAddress(s.address.wrapping_add(file_offset).wrapping_sub(s.offset)))
    }

    pub fn offset_of(&self, ElfAddress(elf_address): ElfAddress) -> Option<FileOffset> {
        let segment = self.segments.iter().find(|s| elf_address.wrapping_sub(s.address) < s.size)?;
        segment.offset.checked_add(elf_address.checked_sub(segment.address)?).map(FileOffset)
    }

    /// The address of the first executable segment, which is what the kernel calls a process's `start_code`.
    pub fn code_start(&self) -> Option<ElfAddress> {
        self.segments.iter().find(|segment| segment.executable).map(|segment| ElfAddress(segment.address))
    }

    /// Up to `length` bytes of the file, from an ELF address.
    pub fn read(&self, elf_address: ElfAddress, length: u64) -> Option<&[u8]> {
        let rest = self.bytes.get(self.offset_of(elf_address)?.0 as usize..)?;
        Some(&rest[..rest.len().min(length as usize)])
    }
}

/// Opens each version of a file once.
#[derive(Default)]
pub struct Binaries {
    opened: HashMap<Version, Option<Rc<Binary>>>,
}

impl Binaries {
    pub fn open(&mut self, path: &Path, name: &str) -> Option<Rc<Binary>> {
        // Only regular files are opened, because opening a mapped device could have side effects.
        path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let file = File::open(path).ok()?;
        let metadata = file.metadata().ok()?;
        let id = self.opened.len() as u32;
        let entry = self.opened.entry(Version::of(&metadata));
        entry.or_insert_with(|| Binary::new(id, name, file).map(Rc::new)).clone()
    }

    /// The vDSO as a binary. Every 64-bit process has the same one, so `read_image` is called only once.
    pub fn vdso(&mut self, read_image: fn() -> Option<Vec<u8>>) -> Option<Rc<Binary>> {
        let copy = || {
            let image = read_image()?;
            let mut file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
            file.write_all(&image).ok().map(|()| file)
        };
        let id = self.opened.len() as u32;
        self.opened
            .entry(Version::default())
            .or_insert_with(|| Binary::new(id, "[vdso]", copy()?).map(Rc::new))
            .clone()
    }

    pub fn executable(&mut self, pid: Pid) -> Option<Rc<Binary>> {
        let path = format!("{}/exe", super::process::live_dir(pid)?);
        self.open(Path::new(&path), &super::process::executable_name(pid)?)
    }
}
