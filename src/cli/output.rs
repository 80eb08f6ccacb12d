//! Results go to standard output or a file, and everything else to standard error.

use crate::model::Recording;
use crate::render::printable_lines;
use crate::store;
use anyhow::{Context, Result, anyhow, ensure};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub fn say(message: &str) {
    let _ = writeln!(io::stderr(), "{}", printable_lines(message));
}

pub fn warn(message: &str) {
    say(&format!("warning: {message}"));
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("can't write to standard output")
        }
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// Writes something that can be made again. It replaces an older one whole or not at all, and never a recording.
pub fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    let shown = path.display();
    ensure!(!store::is_recording(path), "{shown} is a recording, and would be lost; choose another name");
    let replace = || {
        let target = path.canonicalize().unwrap_or(path.into());
        let old = target.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return std::fs::write(&target, bytes);
        }
        let permissions = old.map_or(PermissionsExt::from_mode(0o666), |old| old.permissions());
        let folder = target.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
        file.write_all(bytes)?;
        Ok(file.persist(&target).map(drop)?)
    };
    replace().map_err(|e: io::Error| {
        anyhow!("can't write {shown}: {}; give a path in a folder that you can write to", e.kind())
    })?;
    say(&format!("wrote {shown}"));
    Ok(())
}

/// Warns of each file that is not whole.
pub fn read_recordings(paths: &[PathBuf]) -> Result<Vec<(PathBuf, Recording)>> {
    let files = store::read_all(paths)?;
    for (path, recording) in &files {
        if let Some(why) = &recording.damage {
            warn(&format!("{}: {why}; using its first {} windows", path.display(), recording.windows.len()));
        }
    }
    Ok(files)
}
