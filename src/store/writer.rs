//! Writes a recording a chunk at a time, so that any prefix of the file is whole.

use super::{MAGIC, MAX_CHUNK_BYTES, VERSION, checksum};
use crate::model::{Batch, Recording};
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use zstd::bulk::Compressor;

const COMPRESSION_LEVEL: i32 = 6;

/// Appends chunks. The file is removed again unless it is kept.
pub struct Writer {
    file: File,
    path: PathBuf,
    /// The file that this one replaces once it is kept.
    replaces: Option<PathBuf>,
    /// The compressor is kept, because making one costs more than compressing a quiet second.
    compressor: Compressor<'static>,
    chunks: u32,
    kept: bool,
}

impl Writer {
    pub fn create(path: &Path, force: bool) -> Result<Writer> {
        Writer::create_own(path, force).inspect(|writer| give_to_sudo_user(&writer.file))
    }

    /// Creates a file that stays ours, for a process that will link and read it again once it has given up its
    /// capabilities.
    pub fn create_own(path: &Path, force: bool) -> Result<Writer> {
        let shown = path.display();
        let exists = path.symlink_metadata().is_ok();
        ensure!(!exists || path.is_file(), "{shown} is not a regular file; give -o the name of a file");
        let replaces = (exists && force).then(|| path.to_owned());
        let mut path = path.as_os_str().to_owned();
        if replaces.is_some() {
            path.push(format!(".{}.partial", std::process::id()));
        }
        let opened = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        let file = opened.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => {
                anyhow!("{shown} exists; choose another name, or replace it with --force")
            }
            _ => anyhow!("can't write {shown}: {error}; give -o a path in a folder that you can write to"),
        })?;
        let compressor = Compressor::new(COMPRESSION_LEVEL)?;
        let mut writer = Writer { compressor, file, path: path.into(), replaces, chunks: 0, kept: false };
        writer.append(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        Ok(writer)
    }

    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        let chunk = chunk(&mut self.compressor, self.chunks, batch)?;
        self.chunks += 1;
        self.append(&chunk)
    }

    /// The bytes of a file with one chunk.
    pub fn whole(recording: Recording) -> Result<Vec<u8>> {
        let chunk = chunk(&mut Compressor::new(COMPRESSION_LEVEL)?, 0, &recording.into_batch())?;
        Ok([&MAGIC[..], &VERSION.to_le_bytes(), &chunk].concat())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.file.write_all(bytes);
        written.with_context(|| {
            let kept = if self.kept { ", which keeps what was written" } else { "" };
            format!("can't write {}{kept}; free some space, or use another disk", self.path.display())
        })
    }

    /// Where the file is until it is kept.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// From now on the file stays, whatever happens.
    pub fn keep(&mut self) -> Result<()> {
        self.kept = true;
        if let Some(old) = self.replaces.take() {
            fs::rename(&self.path, &old)
                .with_context(|| format!("the recording is in {}", self.path.display()))?;
            self.path = old;
        }
        Ok(())
    }
}

fn chunk(compressor: &mut Compressor, index: u32, batch: &Batch) -> Result<Vec<u8>> {
    let raw = rmp_serde::to_vec_named(batch)?;
    ensure!(
        raw.len() <= MAX_CHUNK_BYTES,
        "one second's data is over 64 MiB; sample less often with -F or -c"
    );
    let compressed = compressor.compress(&raw)?;
    let head = [compressed.len() as u32, raw.len() as u32, checksum(index, raw.len() as u32, &compressed)];
    Ok([head.map(u32::to_le_bytes).as_flattened(), &compressed].concat())
}

impl Drop for Writer {
    fn drop(&mut self) {
        if !self.kept {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A recording is private, and reports need no privilege, so it belongs to whoever typed `sudo`.
fn give_to_sudo_user(file: &File) {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    if let Some(user) = id("SUDO_UID") {
        let _ = std::os::unix::fs::fchown(file, Some(user), id("SUDO_GID"));
    }
}
