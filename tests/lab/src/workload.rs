//! The C programs in `tests/workloads`.

use crate::{Cpus, Running, output, repository};
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::TempDir;

pub struct Workload {
    pub path: PathBuf,
    _dir: TempDir,
}

impl Workload {
    /// The flags that make its requests known to cachelens.
    pub const MARKERS: [&str; 4] = ["--request-start", "request_start", "--request-end", "request_end"];

    /// A guest has no compiler, and names the folder of those that were built for it in this variable.
    pub const PREBUILT: &str = "LAB_WORKLOADS";

    pub fn build(name: &str) -> Result<Workload> {
        Workload::build_with(name, &[])
    }

    pub fn build_with(name: &str, flags: &[&str]) -> Result<Workload> {
        let dir = tempfile::Builder::new().prefix("cachelens-workload-").tempdir()?;
        let path = dir.path().join(name);
        match std::env::var_os(Workload::PREBUILT).filter(|_| flags.is_empty()) {
            Some(folder) => drop(std::fs::copy(Path::new(&folder).join(name), &path)?),
            None => Workload::compile("clang", name, flags, &path)?,
        }
        Ok(Workload { path, _dir: dir })
    }

    pub fn compile(compiler: &str, name: &str, flags: &[&str], to: &Path) -> Result<()> {
        let mut command = Command::new(compiler);
        command
            .args([
                "-O2",
                "-g",
                "-fomit-frame-pointer",
                "-pthread",
                "-Wall",
                "-Werror",
                "-Wl,--build-id",
                "-o",
            ])
            .arg(to);
        command.arg(repository().join(format!("tests/workloads/{name}.c")));
        output(command.args(flags).args(if ["plugin", "preload"].contains(&name) {
            &["-shared", "-fPIC"][..]
        } else {
            &[]
        }))
        .map(drop)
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
