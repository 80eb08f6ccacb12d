//! The C programs in `tests/workloads`.

use crate::{Cpus, Running, output, repository};
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use tempfile::TempDir;

pub struct Workload {
    pub path: PathBuf,
    _dir: TempDir,
}

impl Workload {
    /// The flags that make its requests known to cachelens.
    pub const MARKERS: [&str; 4] = ["--request-start", "request_start", "--request-end", "request_end"];

    pub fn build(name: &str, flags: &[&str]) -> Result<Workload> {
        let dir = tempfile::Builder::new().prefix("cachelens-workload-").tempdir()?;
        let (source, path) = (repository().join(format!("tests/workloads/{name}.c")), dir.path().join(name));
        output(
            Command::new("clang").args(["-O2", "-Wall", "-Werror", "-o"]).args([&path, &source]).args(flags),
        )?;
        Ok(Workload { path, _dir: dir })
    }

    /// Returns once it has said that it is ready.
    pub fn start(&self, args: &[&str]) -> Result<Running> {
        let mut command = Command::new(&self.path);
        let mut running =
            Running::start(command.args(args).stdout(Stdio::piped()), Cpus::Last, libc::SIGKILL)?;
        let mut line = String::new();
        BufReader::new(running.child.stdout.as_mut().context("no standard output")?).read_line(&mut line)?;
        ensure!(line == "ready\n", "{} did not start", self.path.display());
        Ok(running)
    }
}
