//! A process's mappings.

use super::{Binaries, Binary, process};
use std::path::Path;
use std::rc::Rc;

#[derive(Clone)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub executable: bool,
    pub path: String,
    /// Opened only for code.
    pub binary: Option<Rc<Binary>>,
}

impl Mapping {
    pub fn file_offset(&self, address: u64) -> u64 {
        (address - self.start).wrapping_add(self.offset)
    }

    pub fn module(&self) -> &str {
        if self.path.is_empty() { "[anonymous]" } else { process::base_name(&self.path) }
    }
}

/// In order of address.
#[derive(Clone, Default)]
pub struct AddressSpace {
    pub mappings: Vec<Mapping>,
}

impl AddressSpace {
    pub fn read(pid: u32, binaries: &mut Binaries) -> Option<AddressSpace> {
        let dir = process::live_dir(pid)?;
        let mut mappings: Vec<Mapping> =
            process::read(&format!("{dir}/maps"))?.lines().filter_map(parse).collect();
        for mapping in mappings.iter_mut().filter(|m| m.executable && m.path.starts_with('/')) {
            // `map_files` reaches deleted files, and needs more privilege than the path does.
            let mapped = format!("{dir}/map_files/{:x}-{:x}", mapping.start, mapping.end);
            let paths = [mapped, format!("{dir}/root{}", mapping.path)];
            mapping.binary = paths.iter().find_map(|path| binaries.open(Path::new(path), mapping.module()));
        }
        (!mappings.is_empty()).then_some(AddressSpace { mappings })
    }

    pub fn find(&self, address: u64) -> Option<&Mapping> {
        let after = self.mappings.partition_point(|mapping| mapping.end <= address);
        self.mappings.get(after).filter(|mapping| mapping.start <= address)
    }

    pub fn binaries(&self) -> impl Iterator<Item = &Rc<Binary>> {
        self.mappings.iter().filter_map(|mapping| mapping.binary.as_ref())
    }
}

fn parse(line: &str) -> Option<Mapping> {
    let fields: Vec<&str> = line.splitn(6, ' ').collect();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = fields.first()?.split_once('-')?;
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        offset: hex(fields.get(2)?)?,
        executable: fields[1].contains('x'),
        path: fields.get(5).map_or("", |path| path.trim_start()).into(),
        binary: None,
    })
}
