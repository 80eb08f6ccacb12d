//! Reads a target's memory from outside, without stopping it.

use crate::target::process;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// A process's `/proc/PID/mem`, or `None` if the process had gone before that could be opened.
pub struct Memory(Option<File>);

/// The number in up to eight bytes.
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

impl Memory {
    pub fn open(pid: u32) -> Memory {
        Memory(process::live_dir(pid).and_then(|dir| File::open(format!("{dir}/mem")).ok()))
    }

    pub fn read(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.0.as_ref()?.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    /// The little-endian number of `size` bytes at `offset` from `base`.
    pub fn number(&self, base: u64, offset: u64, size: u64) -> Option<u64> {
        Some(little_endian(&self.read(base.checked_add(offset)?, size)?))
    }

    /// The text of the `GCstr` at this address, up to 512 bytes.
    pub fn string(&self, address: u64) -> Option<String> {
        let length = self.number(address, 20, 4).filter(|_| self.number(address, 9, 1) == Some(4))?;
        Some(String::from_utf8_lossy(&self.read(address + 24, length.min(512))?).into())
    }
}
