//! Manages the folder in which the long-running agent keeps its recordings. The oldest are removed to stay
//! under a size cap. Each destination has a spool: a subfolder with a hard link to each recording that has
//! yet to be sent there.

use super::spool::{Spool, create_private_folder, files_with_suffix};
use crate::model::Damage;
use anyhow::{Context, Result, anyhow};
use rustix::fs::{FlockOperation, flock};
use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// The start of the name of every file that the agent writes. No other file is ever removed.
const PREFIX: &str = "agent-";
const PARTIAL_EXTENSION: &str = "partial";

struct FinishedFile {
    file: PathBuf,
    bytes: u64,
}

pub struct Archive {
    folder: PathBuf,
    cap_bytes: u64,
    /// The finished recordings, oldest first.
    finished: VecDeque<FinishedFile>,
    pub spools: Vec<Spool>,
    /// The number of recordings that the cap removed before they were sent.
    pub dropped_unsent: u64,
    /// The error for each unfinished recording that was kept but could not be read. The agent reports these.
    pub unreadable: Vec<anyhow::Error>,
    /// The open folder, whose `flock` keeps a second agent out.
    _lock: File,
}

impl Archive {
    /// Opens and locks the folder, and recovers any recording that a killed agent left unfinished.
    pub fn open(folder: &Path, cap_bytes: u64, spool_names: &[&str]) -> Result<Archive> {
        create_private_folder(folder)?;
        let lock = File::open(folder).with_context(|| format!("can't open {}", folder.display()))?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            return Err(anyhow!("another agent is using {}; give each its own --dir", folder.display()));
        }
        let agent_files = |suffix| {
            files_with_suffix(folder, suffix).into_iter().filter(|file| {
                file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
            })
        };
        let spools = spool_names.iter().map(|name| Spool::open(&folder.join(name))).collect::<Result<_>>()?;
        let finished =
            agent_files(".clens").map(|file| FinishedFile { bytes: file_size(&file), file }).collect();
        let mut archive = Archive {
            folder: folder.into(),
            cap_bytes,
            finished,
            spools,
            dropped_unsent: 0,
            unreadable: Vec::new(),
            _lock: lock,
        };
        agent_files(PARTIAL_EXTENSION).try_for_each(|file| archive.recover(&file))?;
        Ok(archive)
    }

    /// Where to write the next recording until it is finished.
    pub fn next_path(&self) -> PathBuf {
        let now = humantime::format_rfc3339_millis(std::time::SystemTime::now())
            .to_string()
            .replace([':', '-', '.'], "");
        self.folder.join(format!("{PREFIX}{now}.clens.{PARTIAL_EXTENSION}"))
    }

    /// Finishes a recording that was cut short, or removes it if it holds no whole second of data. The file
    /// need not exist. One that can't be read may be another user's or a later release's, so it is finished
    /// too, and only the cap removes it.
    pub fn recover(&mut self, partial: &Path) -> Result<()> {
        let is_empty = match super::read(partial) {
            Ok(recording) => recording.windows.is_empty() && recording.damage != Some(Damage::Undecodable),
            // A kill before the first chunk was whole leaves a file that is only cut short.
            Err(error) if file_size(partial) == 0 || error.downcast_ref() == Some(&Damage::CutShort) => true,
            Err(error) => {
                self.unreadable.push(error);
                false
            }
        };
        if !is_empty {
            return self.finish(partial);
        }
        let _ = fs::remove_file(partial);
        Ok(())
    }

    /// Syncs a completed recording, links it into the spools, and gives it its final name.
    pub fn finish(&mut self, partial: &Path) -> Result<()> {
        let final_path = partial.with_extension("");
        let finish = || {
            File::open(partial)?.sync_all()?;
            // The link comes first, so that no kill can leave a recording that will never be sent.
            for link in self.spool_links(&final_path).filter(|link| !link.exists()) {
                fs::hard_link(partial, link)?;
            }
            fs::rename(partial, &final_path)
        };
        finish().with_context(|| format!("can't finish {}", partial.display()))?;
        self.finished.push_back(FinishedFile { bytes: file_size(&final_path), file: final_path });
        Ok(())
    }

    /// The path of a recording's link in each spool.
    fn spool_links(&self, file: &Path) -> impl Iterator<Item = PathBuf> {
        self.spools.iter().filter_map(|spool| Some(spool.path_of(file.file_name()?)))
    }

    /// Whether the recording in progress should end because it has a quarter of the cap. The rest of the cap
    /// is left for finished recordings.
    pub fn is_too_large(&self, partial: &Path) -> bool {
        file_size(partial) > self.cap_bytes / 4
    }

    /// Removes the oldest recordings, sent or not, until the rest and the one in progress fit under the cap.
    /// Returns the bytes in use.
    pub fn trim(&mut self, partial: Option<&Path>) -> u64 {
        let mut used =
            partial.map_or(0, file_size) + self.finished.iter().map(|finished| finished.bytes).sum::<u64>();
        while let Some(FinishedFile { file, bytes }) =
            (used > self.cap_bytes).then(|| self.finished.pop_front()).flatten()
        {
            let links_removed = self.spool_links(&file).filter(|link| fs::remove_file(link).is_ok()).count();
            self.dropped_unsent += u64::from(links_removed > 0);
            let _ = fs::remove_file(file);
            used -= bytes;
        }
        used
    }
}

fn file_size(file: &Path) -> u64 {
    file.metadata().map_or(0, |metadata| metadata.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_file_that_cannot_be_read_is_kept_and_reported() {
        let dir = tempfile::tempdir().unwrap();
        let with_version =
            |version: u32| [&crate::store::MAGIC[..], &version.to_le_bytes(), b"\x09"].concat();
        fs::write(dir.path().join("agent-later.clens.partial"), with_version(99)).unwrap();
        fs::write(dir.path().join("agent-killed.clens.partial"), with_version(1)).unwrap();
        let archive = Archive::open(dir.path(), 250, &["unsent"]).unwrap();
        assert!(matches!(&archive.unreadable[..], [why] if format!("{why:#}").contains("version 99")));
        assert_eq!(archive.spools[0].files(), [dir.path().join("unsent/agent-later.clens")]);
        assert!(files_with_suffix(dir.path(), PARTIAL_EXTENSION).is_empty());
    }

    #[test]
    fn the_cap_takes_the_oldest_and_nothing_of_the_users() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("a-users.clens"), [0; 500]).unwrap();
        let mut archive = Archive::open(dir.path(), 250, &["unsent"]).unwrap();
        assert!(Archive::open(dir.path(), 250, &["unsent"]).is_err());
        for number in 0..4 {
            let partial = dir.path().join(format!("agent-{number}.clens.partial"));
            fs::write(&partial, [0; 100]).unwrap();
            archive.finish(&partial).unwrap();
        }
        fs::remove_file(dir.path().join("unsent/agent-0.clens")).unwrap();
        assert_eq!((archive.trim(None), archive.dropped_unsent), (200, 1));
        assert_eq!(
            files_with_suffix(dir.path(), ".clens"),
            ["a-users.clens", "agent-2.clens", "agent-3.clens"].map(|name| dir.path().join(name))
        );
    }
}
