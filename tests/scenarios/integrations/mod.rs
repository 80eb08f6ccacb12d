//! cachelens with other systems' own programs, which `cargo xtask integrations` fetches.

pub mod debuginfod;
pub mod kubernetes;
pub mod otlp;
pub mod replicas;

use crate::support::{Desk, until};
use anyhow::Result;
use lab::{Cpus, Running};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;

fn fetched(path: &str) -> PathBuf {
    lab::target_dir().join("integrations").join(path)
}

/// Starts a server in the desk's folder, and returns once it listens at `address`. Its output goes to the file `log`.
fn serve(desk: &Desk, program: &str, flags: &str, address: SocketAddr, log: &str) -> Result<Running> {
    let log = std::fs::File::options().create(true).append(true).open(desk.path(log))?;
    let mut command = Command::new(fetched(program));
    command.current_dir(desk.path("")).args(flags.split_whitespace()).stdout(log.try_clone()?).stderr(log);
    let running = Running::start(&mut command, Cpus::Any, libc::SIGKILL)?;
    until(program, || TcpStream::connect(address).is_ok()).map(|()| running)
}
