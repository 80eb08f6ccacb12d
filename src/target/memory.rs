//! Reads a target's memory, through `/proc` and without stopping the target.

use super::process;
use crate::model::Pid;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// A process's `/proc/PID/mem`, or `None` if the process had gone before that could be opened.
pub struct Memory(Option<File>);

impl Memory {
    pub fn open(pid: Pid) -> Memory {
        Memory(process::live_dir(pid).and_then(|dir| File::open(format!("{dir}/mem")).ok()))
    }

    pub fn read(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.0.as_ref()?.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    pub fn words<const COUNT: usize>(&self, address: u64) -> Option<[u64; COUNT]> {
        let mut words = [0; COUNT];
        self.0.as_ref()?.read_exact_at(bytemuck::cast_slice_mut(&mut words), address).ok().map(|()| words)
    }
}
