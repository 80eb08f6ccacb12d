//! The agent's folder: its recordings under a cap, and a spool of links to those not yet sent.

use super::spool::{Spool, files_ending, private_folder};
use anyhow::{Context, Result, anyhow};
use rustix::fs::{FlockOperation, flock};
use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// Only files whose names start this way are ever removed.
const PREFIX: &str = "agent-";
const UNFINISHED: &str = "partial";

struct Kept {
    file: PathBuf,
    bytes: u64,
}

pub struct Archive {
    folder: PathBuf,
    cap_bytes: u64,
    /// The finished recordings, oldest first.
    kept: VecDeque<Kept>,
    pub spool: Option<Spool>,
    pub dropped_unsent: u64,
    _lock: File,
}

impl Archive {
    /// Finishes whatever an agent that was killed left unfinished.
    pub fn open(folder: &Path, cap_bytes: u64, spools: bool) -> Result<Archive> {
        private_folder(folder)?;
        let lock = File::open(folder).with_context(|| format!("can't open {}", folder.display()))?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            return Err(anyhow!("another agent is using {}; give each its own --dir", folder.display()));
        }
        let ours = |ending| {
            files_ending(folder, ending).into_iter().filter(|file| {
                file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
            })
        };
        let spool = spools.then(|| Spool::open(&folder.join("unsent"))).transpose()?;
        let kept = ours(".clens").map(|file| Kept { bytes: size(&file), file }).collect();
        let mut archive =
            Archive { folder: folder.into(), cap_bytes, kept, spool, dropped_unsent: 0, _lock: lock };
        ours(UNFINISHED).try_for_each(|file| archive.recover(&file))?;
        Ok(archive)
    }

    /// Where to write the next recording until it is finished.
    pub fn next_path(&self) -> PathBuf {
        let now = humantime::format_rfc3339_millis(std::time::SystemTime::now())
            .to_string()
            .replace([':', '-', '.'], "");
        self.folder.join(format!("{PREFIX}{now}.clens.{UNFINISHED}"))
    }

    /// Finishes a recording that was cut short, or removes it if it is too short to be of use. It may be absent.
    pub fn recover(&mut self, partial: &Path) -> Result<()> {
        if super::read(partial).is_ok_and(|recording| !recording.windows.is_empty()) {
            return self.finish(partial);
        }
        let _ = fs::remove_file(partial);
        Ok(())
    }

    pub fn finish(&mut self, partial: &Path) -> Result<()> {
        let whole = partial.with_extension("");
        let finish = || {
            File::open(partial)?.sync_all()?;
            // The link comes first, so that no kill can leave a recording that will never be sent.
            if let Some(link) = self.link_to(&whole).filter(|link| !link.exists()) {
                fs::hard_link(partial, link)?;
            }
            fs::rename(partial, &whole)
        };
        finish().with_context(|| format!("can't finish {}", partial.display()))?;
        self.kept.push_back(Kept { bytes: size(&whole), file: whole });
        Ok(())
    }

    fn link_to(&self, file: &Path) -> Option<PathBuf> {
        Some(self.spool.as_ref()?.place(file.file_name()?))
    }

    /// Whether a recording has grown so large that it should end.
    pub fn is_too_large(&self, partial: &Path) -> bool {
        size(partial) > self.cap_bytes / 4
    }

    /// Removes the oldest recordings until the rest fit, and returns the bytes in use. They are sent oldest first too.
    pub fn trim(&mut self, partial: Option<&Path>) -> u64 {
        let mut used = partial.map_or(0, size) + self.kept.iter().map(|kept| kept.bytes).sum::<u64>();
        while let Some(Kept { file, bytes }) =
            (used > self.cap_bytes).then(|| self.kept.pop_front()).flatten()
        {
            self.dropped_unsent +=
                u64::from(self.link_to(&file).is_some_and(|link| fs::remove_file(link).is_ok()));
            let _ = fs::remove_file(file);
            used -= bytes;
        }
        used
    }
}

fn size(file: &Path) -> u64 {
    file.metadata().map_or(0, |found| found.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_takes_the_oldest_and_nothing_of_the_users() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("a-users.clens"), [0; 500]).unwrap();
        let mut archive = Archive::open(dir.path(), 250, true).unwrap();
        assert!(Archive::open(dir.path(), 250, true).is_err());
        for number in 0..4 {
            let partial = dir.path().join(format!("agent-{number}.clens.partial"));
            fs::write(&partial, [0; 100]).unwrap();
            archive.finish(&partial).unwrap();
        }
        fs::remove_file(dir.path().join("unsent/agent-0.clens")).unwrap();
        assert_eq!((archive.trim(None), archive.dropped_unsent), (200, 1));
        assert_eq!(
            files_ending(dir.path(), ".clens"),
            ["a-users.clens", "agent-2.clens", "agent-3.clens"].map(|name| dir.path().join(name))
        );
    }
}
