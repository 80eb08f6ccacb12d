//! Starts a command in two steps: it is forked at once, so that its PID is known, and executes only when the
//! profiler is ready for it.

use crate::model::Pid;
use anyhow::{Context, Result, bail};
use std::ffi::{CString, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

/// After SIGTERM, a command gets one second to exit and be reaped, and is then left running. A round figure:
/// a command that ignores the signal delays the profiler by this long.
const EXIT_POLLS: i32 = 100;
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A child process that waits for `release` before it executes its program.
pub struct HeldCommand {
    pub pid: Pid,
    pub program: PathBuf,
    /// A byte on this pipe lets the child go on. If the pipe closes without one, the child exits.
    start_pipe: Option<PipeWriter>,
    /// The child writes `errno` to this pipe if `execv` fails. Success closes the pipe.
    exec_error: PipeReader,
    status: Option<ExitStatus>,
}

impl HeldCommand {
    pub fn fork(words: &[OsString]) -> Result<HeldCommand> {
        let program = find_program(Path::new(&words[0]))?;
        let path = CString::new(program.as_os_str().as_bytes())?;
        let words: Vec<CString> =
            words.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?;
        let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        let ((start_reader, start_pipe), (exec_error, error_writer)) = (io::pipe()?, io::pipe()?);
        // SAFETY: the child calls only async-signal-safe functions, on memory prepared above, and never
        // returns.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::close(start_pipe.as_raw_fd());
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                if libc::read(start_reader.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1) == 1 {
                    libc::execv(path.as_ptr(), argv.as_ptr());
                    libc::write(error_writer.as_raw_fd(), libc::__errno_location().cast(), size_of::<i32>());
                }
                libc::_exit(127);
            }
            pid
        };
        let pid =
            u32::try_from(pid).map(Pid).map_err(|_| io::Error::last_os_error()).context("can't fork")?;
        Ok(HeldCommand { pid, program, start_pipe: Some(start_pipe), exec_error, status: None })
    }

    /// Lets the child execute its program, and returns once `execv` has succeeded or failed.
    pub fn release(&mut self) -> Result<()> {
        if let Some(mut start_pipe) = self.start_pipe.take() {
            start_pipe.write_all(&[1]).context("the command ended before it could start")?;
        }
        let mut errno = [0; 4];
        if self.exec_error.read_exact(&mut errno).is_ok() {
            let cause = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
            bail!("can't run {}: {cause}; check that it runs by itself", self.program.display());
        }
        Ok(())
    }

    /// The command's exit status, if it has ended. This never blocks.
    pub fn status(&mut self) -> Option<ExitStatus> {
        let mut raw = 0;
        // SAFETY: `raw` is a valid place for the result.
        if self.status.is_none() && unsafe { libc::waitpid(self.pid.0 as i32, &mut raw, libc::WNOHANG) } > 0 {
            self.status = Some(ExitStatus::from_raw(raw));
        }
        self.status
    }
}

/// A command that outlasts its recording is asked to stop, as under perf.
impl Drop for HeldCommand {
    fn drop(&mut self) {
        if self.status().is_none() {
            // SAFETY: the child is not reaped, so the PID is still its own.
            unsafe { libc::kill(self.pid.0 as i32, libc::SIGTERM) };
        }
        for _ in 0..EXIT_POLLS {
            if self.status().is_some() {
                break;
            }
            std::thread::sleep(EXIT_POLL_INTERVAL);
        }
    }
}

fn find_program(name: &Path) -> Result<PathBuf> {
    let candidates = if name.as_os_str().as_bytes().contains(&b'/') {
        vec![name.to_owned()]
    } else {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .map(|dir| dir.join(name))
            .collect()
    };
    let runnable = |path: &PathBuf| {
        path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
    };
    let found = candidates.into_iter().find(runnable);
    found.with_context(|| format!("can't run `{}`: there is no such program; give its path", name.display()))
}
