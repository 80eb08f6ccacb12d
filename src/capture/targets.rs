//! Tracks the target processes, those being profiled, as they come and go: their mappings, unwind tables and
//! CPU time.

use super::programs::Programs;
use super::tables::{Code, Tables};
use crate::host::clock::{now_ns, process_cpu_ns};
use crate::model::{Container, ContainerId, Meta, Pid};
use crate::target::{AddressSpace, Binaries, Binary, Containers, container};
use libbpf_rs::{MapCore, MapFlags};
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Default)]
pub struct Process {
    pub space: AddressSpace,
    pub code: Code,
    pub container: Option<ContainerId>,
    /// The process's number of executable pages, as of the sample for which `space` was read.
    code_pages: u64,
    /// The process's CPU clock when its time was last taken.
    counted_cpu_ns: u64,
    /// The process's CPU time between the last two calls of `take_cpu_ns`, which are about a second apart.
    pub recent_cpu_ns: u64,
    /// When the mappings were last read in search of a sampled data address.
    searched_at_ns: u64,
    /// The inode of the last library that a sample named and the mappings lacked, or 0.
    missed_inode: u64,
}

#[cfg(test)]
impl Process {
    pub fn with(space: AddressSpace) -> Process {
        Process { space, ..Process::default() }
    }
}

pub struct Targets {
    pub tables: Tables,
    processes: BTreeMap<Pid, Process>,
    pub binaries: Binaries,
    /// The CPU time of exited processes that `take_cpu_ns` has not yet returned.
    exited_cpu_ns: u64,
    /// The containers that any of the processes has run in.
    containers: Vec<Container>,
    /// Whether any of the processes has run outside a container.
    has_host_process: bool,
}

impl Targets {
    pub fn new(programs: &Programs) -> anyhow::Result<Targets> {
        let (processes, binaries, containers) = Default::default();
        let tables = Tables::new(programs)?;
        Ok(Targets { tables, processes, binaries, exited_cpu_ns: 0, containers, has_host_process: false })
    }

    /// Notes which container a process is in. A runtime moves a process into its container before it calls `exec`.
    fn find_container(&mut self, pid: Pid) {
        let id = container::id_of(pid);
        self.has_host_process |= id.is_none();
        let Some((id, process)) = id.zip(self.processes.get_mut(&pid)) else { return };
        let index = self.containers.iter().position(|known| known.id == id).unwrap_or_else(|| {
            self.containers.push(Containers::default().named(id));
            self.containers.len() - 1
        });
        process.container = Some(ContainerId(index as u32));
    }

    pub fn describe(&self, meta: &mut Meta) {
        meta.containers = self.containers.clone();
        meta.is_contained = !self.has_host_process && !self.containers.is_empty();
    }

    /// Reads the mappings, and gives the unwinder the tables for them. Returns false for a process that has
    /// gone.
    fn reload(&mut self, programs: &Programs, pid: Pid) -> bool {
        let Some((process, space)) =
            self.processes.get_mut(&pid).zip(AddressSpace::read(pid, &mut self.binaries))
        else {
            return false;
        };
        process.code = self.tables.install(programs, pid, &space, process.code_pages);
        process.space = space;
        true
    }

    pub fn free_unused_tables(&mut self, programs: &Programs) {
        self.tables.retain(programs, &self.processes.values().map(|process| process.code.space).collect());
    }

    /// Whether any process runs Lua. Lua frames are named from the process's memory, so its samples must be
    /// handled promptly.
    pub fn any_runs_lua(&self) -> bool {
        self.processes.values().any(|process| process.code.lua.is_some())
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.processes.keys().copied().collect()
    }

    /// The processes that BPF has seen exit, and that are still held here.
    pub fn exited_unnoticed(&self, programs: &Programs) -> Vec<Pid> {
        let table = &programs.skeleton.maps.cl_targets;
        let has_exited = |pid: &Pid| matches!(table.lookup(&pid.to_key(), MapFlags::ANY), Ok(None));
        self.processes.keys().copied().filter(has_exited).collect()
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.processes.contains_key(&pid)
    }

    /// Starts following a process that is already running. Returns false if the BPF map of targets is full.
    pub fn adopt(&mut self, programs: &Programs, pid: Pid) -> bool {
        let table = &programs.skeleton.maps.cl_targets;
        if table.update(&pid.to_key(), &vec![0; table.value_size() as usize], MapFlags::ANY).is_err() {
            return false;
        }
        // BPF reports only an exit that comes after the update above. An earlier exit makes `reload` fail.
        self.processes
            .insert(pid, Process { counted_cpu_ns: process_cpu_ns(pid).unwrap_or(0), ..Process::default() });
        if self.reload(programs, pid) {
            self.find_container(pid);
        } else {
            self.processes.remove(&pid);
            let _ = table.delete(&pid.to_key());
        }
        true
    }

    /// Adds a child. The child may exit before its mappings can be read, so it starts with its parent's.
    pub fn forked(&mut self, pid: Pid, parent: Pid) {
        let (space, code, container) = self
            .processes
            .get(&parent)
            .map(|parent| (parent.space.clone(), parent.code.clone(), parent.container))
            .unwrap_or_default();
        self.processes.entry(pid).or_insert(Process { space, code, container, ..Process::default() });
    }

    /// Reads a process's mappings afresh after it has called `exec`.
    pub fn executed(&mut self, programs: &Programs, pid: Pid) {
        let process = self.processes.entry(pid).or_default();
        let Process { counted_cpu_ns, container, .. } = *process;
        *process = Process { counted_cpu_ns, container, ..Process::default() };
        if self.reload(programs, pid) && container.is_none() {
            self.find_container(pid);
        }
    }

    pub fn exited(&mut self, pid: Pid, cpu_ns: u64) {
        if let Some(process) = self.processes.remove(&pid) {
            self.exited_cpu_ns += cpu_ns.saturating_sub(process.counted_cpu_ns);
        }
    }

    /// Reads the mappings again if the number of executable pages has changed. Returns whether they were
    /// read.
    pub fn refresh(&mut self, programs: &Programs, pid: Pid, code_pages: u64) -> bool {
        let stale = self.processes.get_mut(&pid).filter(|process| process.code_pages != code_pages);
        let Some(process) = stale else { return false };
        process.code_pages = code_pages;
        self.reload(programs, pid)
    }

    /// Whether our copy of the mappings has at `address` the file whose `inode` BPF saw there. On a mismatch
    /// the mappings are read again, unless that has just been tried for the same inode.
    pub fn maps_inode(&mut self, programs: &Programs, pid: Pid, address: u64, inode: u64) -> bool {
        let maps_inode = |process: &Process| {
            process.space.find(address).and_then(|mapping| mapping.inode).is_none_or(|known| known == inode)
        };
        let Some(process) = self.processes.get_mut(&pid).filter(|process| inode != 0 && !maps_inode(process))
        else {
            return true;
        };
        if std::mem::replace(&mut process.missed_inode, inode) != inode {
            self.reload(programs, pid);
        }
        let process = self.processes.get_mut(&pid).filter(|process| maps_inode(process));
        process.map(|process| process.missed_inode = 0).is_some()
    }

    /// Reads the mappings again if none holds this user-space address. Reading them is expensive, so it
    /// is done at most twice a second for each process.
    pub fn find_mapping(&mut self, pid: Pid, address: Option<u64>) {
        const MIN_INTERVAL_NS: u64 = 500_000_000;
        let Some((process, address)) = self.processes.get_mut(&pid).zip(address) else { return };
        if address >> 63 == 0
            && process.space.find(address).is_none()
            && now_ns() > process.searched_at_ns + MIN_INTERVAL_NS
        {
            process.searched_at_ns = now_ns();
            AddressSpace::read(pid, &mut self.binaries).into_iter().for_each(|space| process.space = space);
        }
    }

    pub fn process(&self, pid: Pid) -> Option<&Process> {
        self.processes.get(&pid)
    }

    /// The executable and then the libraries, or nothing for a process that has gone.
    pub fn code(&mut self, pid: Pid) -> Vec<Rc<Binary>> {
        let Some(executable) = self.binaries.executable(pid) else { return Vec::new() };
        let libraries = self.process(pid).into_iter().flat_map(|process| process.space.binaries());
        let libraries: Vec<_> = libraries.filter(|library| library.id != executable.id).cloned().collect();
        [vec![executable], libraries].concat()
    }

    /// The live processes' CPU time since the last call of `take_cpu_ns`.
    pub fn untaken_cpu_ns(&self) -> u64 {
        self.processes
            .iter()
            .filter_map(|(&pid, process)| process_cpu_ns(pid)?.checked_sub(process.counted_cpu_ns))
            .sum()
    }

    /// The targets' CPU time since the last call, by the scheduler's count.
    pub fn take_cpu_ns(&mut self) -> u64 {
        let mut total = std::mem::take(&mut self.exited_cpu_ns);
        for (&pid, process) in &mut self.processes {
            let now = process_cpu_ns(pid).unwrap_or(0).max(process.counted_cpu_ns);
            process.recent_cpu_ns = now - std::mem::replace(&mut process.counted_cpu_ns, now);
            total += process.recent_cpu_ns;
        }
        total
    }
}
