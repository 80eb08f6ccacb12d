//! Manages a spool: a folder of recordings that are waiting to be sent to a server.

use anyhow::{Context, Result};
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub struct Spool(PathBuf);

/// Creates a folder that only its owner can enter, unless the folder exists.
pub fn create_private_folder(path: &Path) -> Result<()> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("can't make the folder {}; give one that you can write to", path.display()))
}

/// A folder's files whose names end with `suffix`, in order of name.
pub fn files_with_suffix(folder: &Path, suffix: &str) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.to_string_lossy().ends_with(suffix));
    files.sort();
    files
}

impl Spool {
    pub fn open(folder: &Path) -> Result<Spool> {
        create_private_folder(folder).map(|()| Spool(folder.into()))
    }

    pub fn files(&self) -> Vec<PathBuf> {
        files_with_suffix(&self.0, ".clens")
    }

    /// The path that a file of this name has in the spool.
    pub fn path_of(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    /// Adds a copy of the file, which appears whole or not at all.
    pub fn add(&self, file: &Path) -> Result<()> {
        let add = || {
            let mut copy = tempfile::Builder::new().suffix(".partial").tempfile_in(&self.0)?;
            std::io::copy(&mut fs::File::open(file)?, &mut copy)?;
            copy.as_file().sync_all()?;
            anyhow::Ok(
                copy.persist(self.path_of(format!("{}.clens", crate::model::Meta::fresh().id))).map(drop)?,
            )
        };
        add().with_context(|| format!("can't copy {} into {}", file.display(), self.0.display()))
    }
}
