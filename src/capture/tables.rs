//! Fills the BPF maps that the stack unwinder reads: each process's code ranges, and each binary's unwind
//! table.
//!
//! A table is made from `.eh_frame`. Each of its rows gives the rule for finding the caller's frame from one
//! address on. A process's set of code ranges is called a code space.

use super::programs::{Programs, types};
use super::records::Plain;
use super::rule_encoding::encode;
use crate::model::Pid;
use crate::proxies::{self, luajit::Layout};
use crate::target::unwind::{Cfa, Row, Rule};
use crate::target::{AddressSpace, Binaries, Binary, ElfAddress, Selection, debug_file};
use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags};
use memmap2::{MmapMut, MmapOptions};
use object::{Object, ObjectSection};
use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

/// Where one binary's unwind rows are in the BPF map of rows.
#[derive(Clone, Default)]
struct LoadedTable {
    first_row: u32,
    rows: u32,
    /// The address to which the rows' addresses are relative.
    base: ElfAddress,
    /// The layout of LuaJIT, if the binary contains it.
    lua: Option<Layout>,
}

/// What BPF has been told of a process's code.
#[derive(Clone, Default)]
pub struct Code {
    /// The id of the process's code space, or 0 if it has none.
    pub space: u32,
    /// The layout of LuaJIT, if the process has it loaded.
    pub lua: Option<Layout>,
}

pub struct Tables {
    rows: MmapMut,
    rows_used: usize,
    /// The index of each distinct rule in the BPF map of rules.
    rules: HashMap<Rule, u32>,
    /// The binaries whose rows are loaded, by build id or else by the binary's own id.
    binaries: HashMap<Vec<u8>, LoadedTable>,
    /// The id of each code space, by its bytes, so that processes with the same code share one.
    spaces: HashMap<Vec<u8>, u32>,
    /// The last id given to a code space. No id is reused, because BPF caches look-ups by id.
    last_space: u32,
    /// The user's folders of debug files, which may hold a binary's `.debug_frame`.
    pub debug_dirs: Vec<PathBuf>,
    /// Warnings for the user, which are stored with the recording.
    pub notes: BTreeSet<String>,
}

/// Estimates how many unwind rows the target needs, since the map's size is fixed when the programs load. A
/// row takes eight bytes.
pub fn rows_for(selection: &Selection) -> u32 {
    /// The room for code that is loaded later, which takes 8 MiB.
    const SPARE_ROWS: u64 = 1 << 20;
    /// A command has not started yet, so its binaries can't be measured. It gets 24 MiB, a judgement between
    /// wasting kernel memory and leaving a large binary without rows.
    const COMMAND_ROWS: u32 = 3 * SPARE_ROWS as u32;
    /// The cap, which holds the map to 64 MiB of kernel memory.
    const MAX_ROWS: u64 = 8 << 20;
    /// Half of the bytes that a row takes in `.eh_frame`, which leaves room for the target to be upgraded to
    /// a second build.
    const BYTES_PER_ROW: u64 = 3;
    let pids = match selection {
        Selection::Command(_) => return COMMAND_ROWS,
        Selection::All | Selection::Cgroup(_) => return MAX_ROWS as u32,
        Selection::Pids(_) | Selection::Name(_) | Selection::Containers(_) => {
            selection.processes().unwrap_or_default()
        }
    };
    let (mut binaries, mut sizes) = (Binaries::default(), HashMap::new());
    for space in pids.into_iter().filter_map(|pid| AddressSpace::read(pid, &mut binaries)) {
        for binary in space.binaries() {
            sizes.entry(binary.id).or_insert_with(|| {
                Some(binary.elf()?.section_by_name(".eh_frame")?.size().min(u32::MAX.into()))
            });
        }
    }
    (SPARE_ROWS + sizes.into_values().flatten().sum::<u64>() / BYTES_PER_ROW).min(MAX_ROWS) as u32
}

impl Tables {
    pub fn new(programs: &Programs) -> Result<Tables> {
        let map = &programs.skeleton.maps.cl_rows;
        // SAFETY: only this `Tables` writes to the map, and only to rows that BPF has not been told of.
        let rows = unsafe {
            MmapOptions::new()
                .len(map.max_entries() as usize * size_of::<types::row>())
                .map_mut(map.as_fd().as_raw_fd())
        }?;
        let (binaries, spaces, notes) = Default::default();
        Ok(Tables {
            rows,
            rows_used: 0,
            rules: [(Rule::default(), 0)].into(),
            binaries,
            spaces,
            last_space: 0,
            debug_dirs: Vec::new(),
            notes,
        })
    }

    /// Returns a rule's index in the BPF map, and adds the rule if it is new. The index is 0, which means no
    /// rule, if the map is full.
    fn rule_index(&mut self, programs: &Programs, rule: Rule) -> u32 {
        let next = self.rules.len() as u32;
        *self.rules.entry(rule).or_insert_with(|| {
            let stored = programs.skeleton.maps.cl_rules.update(
                &next.to_ne_bytes(),
                encode(rule).as_bytes(),
                MapFlags::ANY,
            );
            stored.map_or(0, |()| next)
        })
    }

    /// Copies a binary's rows into the BPF map, unless they are there already.
    fn load_binary(&mut self, programs: &Programs, binary: &Binary) -> LoadedTable {
        let key = binary.build_id().map_or(binary.id.to_ne_bytes().into(), Vec::from);
        if let Some(known) = self.binaries.get(&key) {
            return known.clone();
        }
        let table = binary.unwind_table();
        let lua = proxies::interpreter_in(binary)
            .and_then(|found| found.map_err(|why| self.notes.insert(why)).ok());
        let (first, base) = (self.rows_used, table.first_address());
        let mut rows = Vec::new();
        for &Row { address, rule } in
            table.rows.iter().take_while(|row| row.address.since(base) <= u32::MAX.into())
        {
            let in_vm = lua.as_ref().is_some_and(|lua| lua.interpreter.contains(&address));
            let rule = self.rule_index(programs, if in_vm { Rule { cfa: Cfa::LuaVm, ..rule } } else { rule });
            // The two words are those of `struct row` in `bpf/shared/code.h`.
            rows.push([address.since(base) as u32, rule]);
        }
        match bytemuck::cast_slice_mut::<u8, [u32; 2]>(&mut self.rows).get_mut(first..first + rows.len()) {
            Some(room) => room.copy_from_slice(&rows),
            None => {
                self.notes.insert(format!(
                    "the unwind tables are full, so stacks stop at {}; record fewer programs at once",
                    binary.name
                ));
                rows.clear();
            }
        }
        self.rows_used += rows.len();
        self.binaries
            .entry(key)
            .or_insert(LoadedTable { first_row: first as u32, rows: rows.len() as u32, base, lua })
            .clone()
    }

    /// Loads the unwind tables for a process's mappings, and tells BPF to use them for that process.
    pub fn install(&mut self, programs: &Programs, pid: Pid, space: &AddressSpace, code_pages: u64) -> Code {
        let (mut code_space, mut lua) = (types::code_space::default(), None);
        for mapping in &space.mappings {
            let Some(binary) = &mapping.binary else { continue };
            let Some(address) =
                binary.address_of_mapping(mapping.file_offset(mapping.start), mapping.end - mapping.start)
            else {
                continue;
            };
            let Some(range) = code_space.ranges.get_mut(code_space.count as usize) else {
                self.notes.insert("a process has over 256 libraries, so stacks stop at the rest".into());
                break;
            };
            debug_file::find(binary, &self.debug_dirs, &space.root);
            let loaded = self.load_binary(programs, binary);
            let bias = mapping.start.wrapping_sub(address.since(loaded.base));
            *range = types::code_range {
                start: mapping.start,
                end: mapping.end,
                bias,
                first_row: loaded.first_row,
                rows: loaded.rows,
            };
            code_space.count += 1;
            lua = lua.or(loaded.lua);
        }
        if let Some(&Layout { dispatch, vmstate, cur_l, jit_base, traces, .. }) = lua.as_ref() {
            let traces = traces.unwrap_or(0);
            code_space.lua = types::lua_layout { dispatch, vmstate, cur_l, jit_base, traces, pad: 0 };
        }
        let maps = &programs.skeleton.maps;
        let space = *self.spaces.entry(code_space.as_bytes().into()).or_insert_with(|| {
            self.last_space += 1;
            maps.cl_spaces
                .update(&self.last_space.to_ne_bytes(), code_space.as_bytes(), MapFlags::ANY)
                .map_or(0, |()| self.last_space)
        });
        // The update fails only for a process that has exited.
        let process = types::process { space, code_pages, ..Default::default() };
        let _ = maps.cl_targets.update(&pid.to_key(), process.as_bytes(), MapFlags::EXIST);
        Code { space, lua }
    }

    /// Frees the code spaces whose ids are not in `used`.
    pub fn retain(&mut self, programs: &Programs, used: &BTreeSet<u32>) {
        self.spaces.retain(|_, id| {
            used.contains(id)
                || programs.skeleton.maps.cl_spaces.delete(&id.to_ne_bytes()).is_err() && *id != 0
        });
    }
}
