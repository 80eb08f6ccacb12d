//! Restores the host's resctrl groups, however an experiment ends.
//!
//! The experiment changes no existing group. It makes one of its own and moves threads into it, after writing
//! where each came from in a journal file. Undoing that is idempotent, so three parties may all try: the
//! process that runs the experiment (the owner), a watchdog process that it starts, and a later run.

use super::tree::Resctrl;
use crate::model::Tid;
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// The watchdog undoes the experiment after this long with no heartbeat, taking the owner to be stopped or
/// stuck. The owner sends one for each allocation that it tries, which takes under half of this time.
const HEARTBEAT_TIMEOUT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// All that is needed to undo an experiment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Journal {
    pub(super) tree: Resctrl,
    /// The control group that the experiment makes.
    pub(super) group: PathBuf,
    /// The control group that the threads came from.
    pub(super) home: PathBuf,
    /// The monitoring group of each thread that was in one.
    pub(super) monitor_groups: BTreeMap<Tid, PathBuf>,
}

/// The folder of journals, which is emptied at boot, as resctrl is. Under systemd it is the unit's runtime
/// directory.
fn folder() -> PathBuf {
    std::env::var_os("RUNTIME_DIRECTORY").map_or("/run/cachelens".into(), PathBuf::from)
}

/// Takes a file's lock, unless another process holds it.
pub(super) fn try_lock(file: &File) -> bool {
    flock(file, FlockOperation::NonBlockingLockExclusive).is_ok()
}

impl Journal {
    /// Moves the threads back and removes our group. Only threads that are still in our group move, so one
    /// that has gone or was moved by hand is left alone.
    fn undo(&self) -> Result<()> {
        // Errors are ignored, since the thread or its old group may have gone. Removing our group then frees
        // the thread all the same.
        let move_thread = |tid: Tid, group: &Path| drop(self.tree.write(group, "tasks", &format!("{tid}\n")));
        // Threads that start meanwhile inherit our group, so it is listed and emptied several times.
        for _ in 0..3 {
            self.tree.tasks(&self.group).into_iter().for_each(|tid| move_thread(tid, &self.home));
        }
        // Every thread is tried, since an earlier attempt may have stopped here. The kernel refuses a thread
        // that is not in the monitoring group's own control group.
        self.monitor_groups.iter().for_each(|(&tid, group)| move_thread(tid, group));
        let path = self.tree.root.join(&self.group);
        match fs::remove_dir(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error)
                .with_context(|| format!("can't remove {}; run `cachelens restore` as root", path.display())),
            _ => Ok(()),
        }
    }
}

/// Undoes the journal in a file, and removes the file. Returns false if another process already has.
fn replay(path: &Path) -> Result<bool> {
    let text = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        other => other.with_context(|| format!("can't read {}; run with sudo", path.display()))?,
    };
    let journal: Journal = serde_json::from_slice(&text).with_context(|| {
        format!("{} is damaged; remove it, and any cachelens-* group in resctrl", path.display())
    })?;
    journal.undo()?;
    let _ = fs::remove_file(path);
    Ok(true)
}

/// Undoes each experiment whose owner has died, and counts them.
pub fn replay_abandoned() -> Result<usize> {
    let entries = match fs::read_dir(folder()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
        other => other.with_context(|| format!("can't list {}; run with sudo", folder().display()))?,
    };
    let mut count = 0;
    for path in entries.flatten().map(|entry| entry.path()) {
        let is_unlocked = || File::open(&path).is_ok_and(|file| try_lock(&file));
        if path.extension().is_some_and(|extension| extension == "journal") && is_unlocked() {
            count += usize::from(replay(&path)?);
        }
    }
    Ok(count)
}

/// Runs the watchdog: waits until the owner closes our standard input or stops sending heartbeats on it, and
/// then undoes the journal at `path`.
pub fn run_watchdog(path: &Path) -> Result<()> {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    while poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], Some(&HEARTBEAT_TIMEOUT)) == Ok(1)
        && io::stdin().read(&mut [0; 8192]).is_ok_and(|bytes| bytes > 0)
    {}
    replay(path).map(drop)
}

/// A journal on disk with its watchdog. Dropping it undoes the journal.
pub struct Guard {
    pub(super) journal: Journal,
    path: PathBuf,
    watchdog: Child,
    /// The journal's file, which is locked for as long as its owner lives.
    _file: File,
}

impl Guard {
    pub(super) fn new(journal: Journal) -> Result<Guard> {
        let path = folder().join(&journal.group).with_extension("journal");
        let save = || -> Result<File> {
            DirBuilder::new().recursive(true).mode(0o700).create(folder())?;
            let mut file = tempfile::NamedTempFile::new_in(folder())?;
            flock(&file, FlockOperation::LockExclusive)?;
            file.write_all(&serde_json::to_vec(&journal)?)?;
            Ok(file.persist(&path)?)
        };
        let _file = save().with_context(|| format!("can't write the journal {}", path.display()))?;
        let mut command = Command::new("/proc/self/exe");
        // The watchdog gets a process group of its own, so that a signal to the terminal's job misses it.
        command.arg0("cachelens").args(["restore", "--watch"]).arg(&path).process_group(0);
        let watchdog = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .context("can't start the watchdog")?;
        Ok(Guard { journal, path, watchdog, _file })
    }

    /// Tells the watchdog that the owner is still running. Fails if the watchdog has ended.
    pub(super) fn heartbeat(&mut self) -> Result<()> {
        let was_sent = self.watchdog.stdin.as_mut().is_some_and(|pipe| pipe.write_all(b".").is_ok());
        anyhow::ensure!(
            was_sent,
            "the watchdog has ended, so the experiment can't go on safely; run it again"
        );
        Ok(())
    }

    pub(super) fn undo(&mut self) -> Result<()> {
        self.journal.undo()?;
        let _ = fs::remove_file(&self.path);
        Ok(())
    }
}

impl Drop for Guard {
    /// If the undoing fails, the watchdog tries again and says why.
    fn drop(&mut self) {
        let _ = self.undo();
        let _ = self.watchdog.wait();
    }
}
