//! Running other programs.

use anyhow::{Context, Result, ensure};
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// A command that starts in the repository.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(lab::repository());
    command
}

pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if lab::is_root() {
        return command(program);
    }
    let mut sudo = command("sudo");
    sudo.arg(program);
    sudo
}

/// A cargo command without the variables that `cargo run` sets, which would make build scripts run again.
pub fn cargo(args: &[&str]) -> Command {
    let mut cargo = command("cargo");
    let names = std::env::vars_os().map(|(name, _)| name);
    for name in names.filter(|name| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|p| name.to_string_lossy().starts_with(p))
    }) {
        cargo.env_remove(name);
    }
    cargo.args(args);
    cargo
}

/// Makes the command and its children give way at once to any other task.
pub fn when_idle(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, which is safe after a fork.
    unsafe {
        command.pre_exec(|| {
            libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 });
            Ok(())
        })
    }
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("can't run {:?}", command.get_program()))?;
    let words: Vec<_> = std::iter::once(command.get_program())
        .chain(command.get_args())
        .map(OsStr::to_string_lossy)
        .collect();
    ensure!(status.success(), "`{}` ended with {status}", words.join(" "));
    Ok(())
}

pub fn heading(text: &str) {
    eprintln!("\n== {text}");
}
