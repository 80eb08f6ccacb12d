//! Supplies a command with its recordings one at a time, so that a large folder is never all in memory.

use super::output::{progress, warn};
use crate::model::Recording;
use crate::store;
use anyhow::Result;
use std::collections::HashSet;
use std::path::PathBuf;

/// Where the recordings of a report or a flamegraph come from.
pub enum Inputs<'a> {
    /// Files, and folders of `*.clens` files.
    Paths(&'a [PathBuf]),
    /// Recordings that ClickHouse has added up.
    Fetched(&'a [Recording]),
}

impl Inputs<'_> {
    /// Visits each recording once, even one that is named twice. A folder's unreadable files are passed over
    /// with a warning, unless it has no others, and their names are returned.
    pub fn visit(self, mut visit: impl FnMut(&Recording)) -> Result<Vec<String>> {
        let (mut seen, mut unreadable) = (HashSet::new(), Vec::new());
        let paths = match self {
            Inputs::Paths(paths) => paths,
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
                    Ok(recording) if seen.insert(recording.meta.id.clone()) => {
                        warn_of_damage(&recording);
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
pub fn read_recordings(paths: &[PathBuf]) -> Result<Vec<Recording>> {
    progress("reading the recordings");
    let recordings = store::read_all(paths)?;
    recordings.iter().for_each(warn_of_damage);
    progress("analysing");
    Ok(recordings)
}

fn warn_of_damage(recording: &Recording) {
    if let Some(why) = &recording.damage {
        warn(&format!("{}: {why}; using its first {} windows", recording.file, recording.windows.len()));
    }
}
