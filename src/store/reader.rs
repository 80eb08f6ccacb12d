//! Reads recording files. A file is a series of checksummed chunks, so a damaged one still yields the chunks
//! that come before the damage.

use super::bulk::{MemoryBudget, TRUST_ENV_VAR};
use super::{MAGIC, MAX_CHUNK_BYTES, VERSION, checksum};
use crate::model::{Batch, Damage, Recording};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

pub fn is_recording(path: &Path) -> bool {
    let mut head = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok()
        && head == *MAGIC
}

pub fn read(path: &Path) -> Result<Recording> {
    let file = File::open(path).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => {
                "a recording is private to whoever made it, so ask them for access"
            }
            _ => "check the name, or make one with `cachelens record`",
        };
        anyhow!("can't open {}: {error}; {fix}", path.display())
    })?;
    let recording = parse(BufReader::new(file)).with_context(|| format!("can't read {}", path.display()))?;
    Ok(Recording { file: path.to_string_lossy().into(), ..recording })
}

/// Expands paths into recording files. A folder stands for the `*.clens` files in it.
pub fn list(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).with_context(|| format!("can't list {}", path.display()))?;
        let mut inside: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
        inside
            .retain(|file| file.extension().is_some_and(|extension| extension == "clens") && !file.is_dir());
        ensure!(
            !inside.is_empty(),
            "{} holds no .clens files; make one with `cachelens record`",
            path.display()
        );
        inside.sort();
        files.extend(inside);
    }
    Ok(files)
}

/// Reads each recording once, even one that is named twice.
pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Recording>> {
    let mut recordings: Vec<_> = list(paths)?.iter().map(|file| read(file)).collect::<Result<_>>()?;
    let mut seen = HashSet::new();
    recordings.retain(|recording| seen.insert(recording.meta.id.clone()));
    Ok(recordings)
}

pub(super) fn parse(mut input: impl Read) -> Result<Recording> {
    let mut magic = [0; MAGIC.len()];
    let version = input
        .read_exact(&mut magic)
        .ok()
        .filter(|()| magic == *MAGIC)
        .and_then(|()| read_u32(&mut input).ok());
    match version {
        Some(VERSION) => {}
        Some(other) => {
            bail!("it has format version {other}, and this cachelens reads {VERSION}; upgrade cachelens")
        }
        None => {
            bail!("it is not a cachelens recording; make one with `cachelens record` or `cachelens import`")
        }
    }
    let (mut recording, mut budget) = (Recording::default(), MemoryBudget::new());
    for index in 0.. {
        let appended = read_chunk(&mut input, index, &mut budget).and_then(|batch| {
            let last = batch.last;
            if index == 0 && batch.meta.is_none() {
                return Err(Damage::NoDescription);
            }
            recording.append(batch).map(|()| last)
        });
        match appended {
            Ok(false) => continue,
            Ok(true) => {}
            Err(why @ Damage::TooBulky) => bail!("{why}; if you trust it, set {TRUST_ENV_VAR}=1"),
            Err(why) if index == 0 => {
                return Err(why).context("nothing in it is whole, so copy it again or record again");
            }
            Err(why) => recording.damage = Some(why),
        }
        break;
    }
    Ok(recording)
}

fn read_u32(input: &mut impl Read) -> Result<u32, Damage> {
    let mut bytes = [0; 4];
    input.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes)).map_err(|_| Damage::CutShort)
}

fn read_chunk(input: &mut impl Read, index: u32, budget: &mut MemoryBudget) -> Result<Batch, Damage> {
    let length = read_u32(input)?;
    let raw_length = read_u32(input)?;
    let stored_checksum = read_u32(input)?;
    if length.max(raw_length) as usize > MAX_CHUNK_BYTES {
        return Err(Damage::Oversized);
    }
    let mut compressed = Vec::new();
    if input.take(length.into()).read_to_end(&mut compressed).ok() != Some(length as usize) {
        return Err(Damage::CutShort);
    }
    if checksum(index, raw_length, &compressed) != stored_checksum {
        return Err(Damage::Corrupt);
    }
    let raw = zstd::bulk::decompress(&compressed, raw_length as usize).map_err(|_| Damage::Corrupt)?;
    if !budget.try_spend(length.into(), &raw) {
        return Err(Damage::TooBulky);
    }
    rmp_serde::from_slice(&raw).map_err(|_| Damage::Undecodable)
}
