//! Symbolises a finished recording's stripped code, from debug files that were not on the recorded host.

use super::debuginfod::Debuginfod;
use crate::model::{
    BinaryBuild, BinaryId, FrameId, Instruction, InstructionId, Interner, Place, Recording, Stack,
};
use crate::target::{Binary, ElfAddress, SymbolFile, debug_file};
use anyhow::{Result, ensure};
use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::rc::Rc;

pub struct Namer {
    dirs: Vec<PathBuf>,
    debuginfod: Option<Debuginfod>,
    /// The debug file of each build id that has been looked for.
    files: HashMap<String, Option<SymbolFile>>,
    /// The errors that did not stop the work, for the caller to show.
    pub warnings: Vec<String>,
}

/// The binaries of a recording that had code to name.
#[derive(Default)]
pub struct Outcome {
    pub named: Vec<BinaryBuild>,
    /// Those for which no debug file was found.
    pub missing: Vec<BinaryBuild>,
}

impl Namer {
    /// Debug files are looked for in `dirs`, in the system's folder, and on the servers in `DEBUGINFOD_URLS`.
    pub fn new(dirs: &[PathBuf]) -> Result<Namer> {
        for dir in dirs {
            ensure!(
                dir.is_dir(),
                "{} is not a folder; give --debug-dir the folder that holds the debug files",
                dir.display()
            );
        }
        let debuginfod = Debuginfod::from_environment()?;
        Ok(Namer { dirs: dirs.into(), debuginfod, files: HashMap::new(), warnings: Vec::new() })
    }

    /// Whether the user has said where debug files are.
    pub fn is_asked_for(&self) -> bool {
        !self.dirs.is_empty() || self.debuginfod.is_some()
    }

    fn find(&mut self, build_id: &[u8]) -> Option<Rc<Binary>> {
        debug_file::by_build_id(build_id, &self.dirs, "")
            .or_else(|| debug_file::among_files(build_id, &self.dirs))
            .or_else(|| self.debuginfod.as_mut()?.fetch(build_id, &mut self.warnings))
    }

    fn symbol_file(&mut self, binary: &BinaryBuild) -> Option<&SymbolFile> {
        if !self.files.contains_key(&binary.build_id) {
            let file = hex::decode(&binary.build_id).ok().and_then(|id| self.find(&id));
            let file = file.map(|file| {
                let supplement = debug_file::supplement_id(&file).and_then(|id| self.find(id));
                SymbolFile::of(file, supplement)
            });
            self.files.insert(binary.build_id.clone(), file);
        }
        self.files[&binary.build_id].as_ref()
    }

    /// Gives each instruction that has a debug file its function, its line and the functions inlined there. Every stack
    /// keeps its id, so nothing else in the recording changes.
    pub fn name(&mut self, recording: &mut Recording) -> Outcome {
        let in_stacks = recording.stacks.iter().flat_map(|stack| stack.instructions.iter().flatten());
        let wanted: BTreeSet<InstructionId> = in_stacks.copied().collect();
        let mut frames = Interner::<_, FrameId>::default();
        let new_ids: Vec<FrameId> = recording.frames.drain(..).map(|frame| frames.intern(frame)).collect();
        let mut named = HashMap::new();
        for &id in &wanted {
            let Instruction { binary, address } = recording.instructions[id];
            let binary = &recording.binaries[binary];
            let Some(functions) =
                self.symbol_file(binary).and_then(|file| file.names_at(ElfAddress(address), false))
            else {
                continue;
            };
            let mut places: Vec<Place> =
                functions.into_iter().map(|function| function.place(&binary.name, &mut frames)).collect();
            // A file with symbols but no DWARF gives no source line. The instruction is then kept, so that a
            // fuller debug file can supply the line later.
            if let [Place { line: None, instruction, .. }] = &mut places[..] {
                *instruction = Some(id);
            }
            named.insert(id, places);
        }
        recording.frames = frames.take_new();
        for stack in &mut recording.stacks {
            let renamed = |place: Place| match place.instruction.and_then(|id| named.get(&id)) {
                Some(places) => places.clone(),
                None => vec![Place { frame: new_ids[place.frame.0 as usize], ..place }],
            };
            *stack = Stack::new(stack.places().flat_map(renamed), stack.cut);
        }
        let binaries: BTreeSet<BinaryId> =
            wanted.iter().map(|&id| recording.instructions[id].binary).collect();
        let binaries = binaries.into_iter().map(|id| recording.binaries[id].clone());
        let (named, missing) = binaries.partition(|binary| self.files[&binary.build_id].is_some());
        Outcome { named, missing }
    }
}
