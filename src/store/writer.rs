//! Writes a recording file one checksummed chunk at a time, so that a file cut short by a crash can still be
//! read up to its last whole chunk.

use super::{MAGIC, MAX_CHUNK_BYTES, VERSION, checksum};
use crate::model::{Batch, Recording};
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::mem::take;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use zstd::bulk::Compressor;

/// The zstd level. The value is a judgement: a higher level gives smaller files, but its CPU time counts as
/// the profiler's overhead.
const COMPRESSION_LEVEL: i32 = 6;
/// A chunk that holds one second's data and is at least this large, as on a host with many CPUs, is
/// compressed at `QUICK_LEVEL` to save CPU time. A round figure: a lower one gives larger files.
const LARGE_SECOND_BYTES: usize = 1 << 20;
const QUICK_LEVEL: i32 = 1;
/// The number of stacks or of samples in each chunk that `write_all` writes. This many of the deepest stacks
/// fill half of `MAX_CHUNK_BYTES`.
const ITEMS_PER_CHUNK: usize = 5000;

/// Appends chunks to a new file. Dropping the writer removes the file, unless `keep` was called.
pub struct Writer {
    file: File,
    path: PathBuf,
    /// The existing file that `keep` will replace with this one.
    replaces: Option<PathBuf>,
    /// The compressor, which is reused because making one costs more than compressing a quiet second's data.
    compressor: Compressor<'static>,
    /// The number of chunks written so far.
    chunks: u32,
    kept: bool,
}

impl Writer {
    /// Creates a file that belongs to the user who ran `sudo`, if any. With `force`, the file may replace an
    /// existing one.
    pub fn create(path: &Path, force: bool) -> Result<Writer> {
        Writer::create_own(path, force).inspect(|writer| give_to_sudo_user(&writer.file))
    }

    /// Creates a file that belongs to this process's user, for a process that will link and read the file
    /// again after giving up its capabilities.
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
        let chunk = encode_chunk(&mut self.compressor, self.chunks, batch)?;
        self.chunks += 1;
        self.append(&chunk)
    }

    /// Writes a whole recording, in chunks that stay well under the format's limit.
    pub fn write_all(&mut self, recording: Recording) -> Result<()> {
        let last = recording.damage.is_none();
        let mut rest = recording.into_batch();
        let (stacks, samples, windows) =
            (take(&mut rest.stacks), take(&mut rest.samples), take(&mut rest.windows));
        self.write(&Batch { last: false, ..rest })?;
        let empty = Batch::default;
        let stacks = stacks.chunks(ITEMS_PER_CHUNK).map(|part| Batch { stacks: part.into(), ..empty() });
        let samples = samples.chunks(ITEMS_PER_CHUNK).map(|part| Batch { samples: part.into(), ..empty() });
        let windows = windows.into_iter().map(|window| Batch { windows: vec![window], ..empty() });
        stacks
            .chain(samples)
            .chain(windows)
            .chain([Batch { last, ..empty() }])
            .try_for_each(|batch| self.write(&batch))
    }

    /// Encodes a whole recording as the bytes of a file with one chunk.
    pub fn whole(recording: Recording) -> Result<Vec<u8>> {
        let chunk = encode_chunk(&mut Compressor::new(COMPRESSION_LEVEL)?, 0, &recording.into_batch())?;
        Ok([&MAGIC[..], &VERSION.to_le_bytes(), &chunk].concat())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.file.write_all(bytes);
        written.with_context(|| {
            let kept = if self.kept { ", which keeps what was written" } else { "" };
            format!("can't write {}{kept}; free some space, or use another disk", self.path.display())
        })
    }

    /// The file's present path, which is a temporary one while the file is waiting to replace another.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the file permanent, even if a later write fails, and moves it over any file that it replaces.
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

fn encode_chunk(compressor: &mut Compressor, index: u32, batch: &Batch) -> Result<Vec<u8>> {
    let raw = rmp_serde::to_vec_named(batch)?;
    ensure!(
        raw.len() <= MAX_CHUNK_BYTES,
        "one second's data is over 64 MiB; sample less often with -F or -c"
    );
    let is_large = batch.windows.len() == 1 && raw.len() >= LARGE_SECOND_BYTES;
    compressor.set_compression_level(if is_large { QUICK_LEVEL } else { COMPRESSION_LEVEL })?;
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

/// Makes the user who ran `sudo` the file's owner. Only the owner can read a recording, and reports should
/// need no privilege.
fn give_to_sudo_user(file: &File) {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    if let Some(user) = id("SUDO_UID") {
        let _ = std::os::unix::fs::fchown(file, Some(user), id("SUDO_GID"));
    }
}
