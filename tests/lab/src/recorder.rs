//! Drives a running `cachelens record`, as a script would.

use crate::{Cpus, Running};
use anyhow::{Context, Result, bail, ensure};
use std::io::{BufRead, BufReader};
use std::process::{ChildStderr, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

pub struct Recorder {
    pub process: Running,
    errors: BufReader<ChildStderr>,
    said: String,
}

impl Recorder {
    /// Returns once the probes are live. The report that the command ends with is thrown away.
    pub fn start(command: &mut Command) -> Result<Recorder> {
        command.stdout(Stdio::null()).stderr(Stdio::piped());
        let mut process = Running::start(command, Cpus::Any, libc::SIGINT)?;
        let errors = BufReader::new(process.child.stderr.take().context("no standard error")?);
        let mut recorder = Recorder { process, errors, said: String::new() };
        recorder.expect("recording")?;
        Ok(recorder)
    }

    /// Waits for a line that starts this way.
    pub fn expect(&mut self, start: &str) -> Result<()> {
        loop {
            let from = self.said.len();
            if self.errors.read_line(&mut self.said)? == 0 {
                bail!("cachelens never said `{start}`:\n{}", self.said);
            }
            if self.said[from..].starts_with(start) {
                return Ok(());
            }
        }
    }

    /// Waits for the command to succeed, and returns all that it wrote to standard error.
    pub fn finish(mut self) -> Result<String> {
        while self.errors.read_line(&mut self.said)? > 0 {}
        let status = self.process.wait(Duration::from_secs(60))?;
        ensure!(status.success(), "cachelens ended with {status}:\n{}", self.said);
        Ok(self.said)
    }

    /// Detaches the request probes, or attaches them again.
    pub fn toggle_probes(&mut self) -> Result<()> {
        self.process.signal(libc::SIGUSR1);
        self.expect("probes")
    }

    /// Leaves the command stopped by SIGSTOP at a moment when `holds` is true. `holds` is called only while
    /// it is stopped.
    pub fn freeze_when(&mut self, holds: impl Fn() -> bool) -> Result<()> {
        for _ in 0..500 {
            sleep(Duration::from_millis(100));
            self.process.signal(libc::SIGSTOP);
            sleep(Duration::from_millis(20));
            if holds() {
                return Ok(());
            }
            self.process.signal(libc::SIGCONT);
        }
        bail!("cachelens never reached the state that was waited for")
    }

    /// Presses Ctrl-C.
    pub fn stop(mut self) -> Result<String> {
        self.process.signal(libc::SIGINT);
        self.finish()
    }
}
