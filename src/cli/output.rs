//! Handles the commands' output. Results go to standard output or a file, and progress, warnings
//! and questions go to standard error.

use crate::render::{Document, printable, printable_json, printable_lines};
use crate::store;
use anstream::stream::RawStream;
use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, Result, anyhow, ensure};
use std::collections::BTreeSet;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_PROGRESS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Shows a status line if standard error is a terminal. The next output erases the line.
pub fn progress(message: &str) {
    if io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb") {
        IS_PROGRESS_SHOWN.store(true, Relaxed);
        let _ = write!(io::stderr(), "\r{}\x1b[K", printable(message));
    }
}

fn clear_progress() {
    if IS_PROGRESS_SHOWN.swap(false, Relaxed) {
        let _ = write!(io::stderr(), "\r\x1b[K");
    }
}

/// Prints a message to standard error.
pub fn say(message: &str) {
    clear_progress();
    let _ = writeln!(io::stderr(), "{}", printable_lines(message));
}

pub fn warn(message: &str) {
    say(&format!("warning: {message}"));
}

/// The warnings that have been printed. A recording's notes are offered again every second, and each should
/// be printed only once.
#[derive(Default)]
pub struct Warnings(BTreeSet<String>);

impl Warnings {
    /// Prints a warning unless it has been printed before. After a thousand different warnings it prints no
    /// more, so that a long-running agent's memory stays bounded.
    pub fn warn_once(&mut self, message: &str) {
        if self.0.len() < 1000 && self.0.insert(message.into()) {
            warn(message);
        }
    }
}

/// Prints to standard output. Returns false, and no error, if the reader has closed the pipe as `head` does.
pub fn try_print(text: &str) -> Result<bool> {
    clear_progress();
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true).context("can't write to standard output"),
    }
}

pub fn print(text: &str) -> Result<()> {
    try_print(text).map(drop)
}

/// Whether the stream is a terminal that shows colour, and `NO_COLOR` is not set.
pub fn wants_colour(stream: &impl RawStream) -> bool {
    AutoStream::choice(stream) != ColorChoice::Never
}

pub fn print_document(document: &Document) -> Result<()> {
    print(&document.terminal(wants_colour(&io::stdout())))
}

/// Prints a result to standard error, for when standard output is another program's.
pub fn say_document(document: &Document) {
    let _ = write!(io::stderr(), "{}", document.terminal(wants_colour(&io::stderr())));
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(printable_json(&serde_json::to_string_pretty(value)?) + "\n"))
}

/// Writes an output file, such as a report. It replaces an existing regular file atomically, and refuses to
/// overwrite a recording, which could not be made again.
pub fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    let shown = path.display();
    ensure!(!store::is_recording(path), "{shown} is a recording, and would be lost; choose another name");
    let replace = || {
        let target = path.canonicalize().unwrap_or(path.into());
        let existing = target.metadata().ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return std::fs::write(&target, bytes);
        }
        let permissions =
            existing.map_or(PermissionsExt::from_mode(0o666), |existing| existing.permissions());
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

/// Asks on the terminal whether to go ahead, unless `--yes` was given. Any answer but yes is an error.
pub fn confirm(yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    }
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask on; pass --yes to go ahead");
    say("Go ahead? [y/N]");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "not confirmed, so nothing was done"
    );
    Ok(())
}
