//! Supplies a command with its recordings one at a time, so that a large folder is never all in memory.

use super::output::{progress, warn};
use crate::model::Recording;
use crate::store::{self, Namer};
use anyhow::Result;
use std::collections::HashSet;
use std::path::PathBuf;

/// The flag that says where to find names for code that was recorded without them.
#[derive(clap::Args)]
pub struct SymbolArgs {
    /// Name stripped code from the debug files or unstripped binaries in this folder. The servers in $DEBUGINFOD_URLS are asked too
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
}

impl SymbolArgs {
    pub fn namer(&self) -> Result<Namer> {
        Namer::new(&self.debug_dir)
    }
}

/// Warns if a recording is damaged, and names its stripped code if the user has said where debug files are.
fn prepare(recording: &mut Recording, namer: &mut Namer) {
    if let Some(why) = &recording.damage {
        warn(&format!("{}: {why}; using its first {} windows", recording.file, recording.windows.len()));
    }
    if namer.is_asked_for() {
        progress("looking for debug files");
        namer.name(recording);
        namer.warnings.drain(..).for_each(|warning| warn(&warning));
    }
}

/// Where the recordings of a report or a flamegraph come from.
pub enum Inputs<'a> {
    /// Files, and folders of `*.clens` files.
    Paths(&'a [PathBuf], &'a SymbolArgs),
    /// Recordings that ClickHouse has added up.
    Fetched(&'a [Recording]),
}

impl Inputs<'_> {
    /// Visits each recording once, even one that is named twice. A folder's unreadable files are passed over
    /// with a warning, unless it has no others, and their names are returned.
    pub fn visit(self, mut visit: impl FnMut(&Recording)) -> Result<Vec<String>> {
        let (mut seen, mut unreadable) = (HashSet::new(), Vec::new());
        let (paths, mut namer) = match self {
            Inputs::Paths(paths, symbols) => (paths, symbols.namer()?),
            Inputs::Fetched(recordings) => {
                recordings.iter().for_each(visit);
                return Ok(unreadable);
            }
        };
        for path in paths {
            let (files, mut errors) = (store::list(std::slice::from_ref(path))?, Vec::new());
            for file in &files {
                progress(&format!("reading {}", file.display()));
                match store::read(file) {
                    Ok(mut recording) if seen.insert(recording.meta.id.clone()) => {
                        prepare(&mut recording, &mut namer);
                        visit(&recording);
                    }
                    Ok(_) => {}
                    Err(error) => {
                        errors.push(error);
                        unreadable.push(file.display().to_string());
                    }
                }
            }
            if errors.len() == files.len() {
                return Err(errors.remove(0));
            }
            errors.iter().for_each(|error| warn(&format!("{error:#}")));
        }
        progress("analysing");
        Ok(unreadable)
    }
}

/// Reads all of the recordings at once, and fails if any is unreadable. A comparison must miss no run.
pub fn read_recordings(paths: &[PathBuf], symbols: &SymbolArgs) -> Result<Vec<Recording>> {
    progress("reading the recordings");
    let (mut namer, mut recordings) = (symbols.namer()?, store::read_all(paths)?);
    recordings.iter_mut().for_each(|recording| prepare(recording, &mut namer));
    progress("analysing");
    Ok(recordings)
}
