//! The lab: two proxies, their origin, load, and workloads with planted answers.
//!
//! Everything listens on loopback, is bounded in time, and ends when its value is dropped or its owner dies.

mod clickhouse;
mod data;
mod debugger;
mod embedded;
mod hot;
mod http;
mod load;
mod mix;
mod others;
mod process;
mod recorder;
mod server;
mod turns;
mod workload;
mod zookeeper;

pub use clickhouse::Shard;
pub use debugger::DebugRegisters;
pub use embedded::{embedded_clickhouse, has_embedded_clickhouse};
pub use hot::{Hot, Shape};
pub use http::{Response, exchange, get, h2load};
pub use load::{Load, Protocol, Totals};
pub use mix::{Data, Part};
pub use others::Other;
pub use process::{Cpus, Running, is_root, on_path, output};
pub use recorder::Recorder;
pub use server::{Key, Kind, Server, Setup, free_address};
pub use turns::Turns;
pub use workload::Workload;
pub use zookeeper::ZooKeeper;

use std::path::{Path, PathBuf};

/// The variable by which `cargo xtask integrations` asks for its scenarios.
pub const INTEGRATIONS: &str = "LAB_INTEGRATIONS";

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the lab is two folders down")
}

/// Whether this is one of `cargo xtask vm`'s guests, which are many times slower than a real CPU and have no caches.
pub fn is_emulated() -> bool {
    std::env::var_os(Workload::PREBUILT).is_some()
}

/// The factor by which a scenario lengthens its work, so that in a guest too the work outweighs starting it.
pub fn slowness() -> u32 {
    if is_emulated() { 20 } else { 1 }
}

pub fn target_dir() -> PathBuf {
    repository().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Copies a program without its symbols and its marks.
pub fn strip(program: &Path, copy: &Path) -> anyhow::Result<()> {
    let flags = ["--strip-all", "--remove-section", ".note.stapsdt"];
    output(std::process::Command::new("objcopy").args(flags).arg(program).arg(copy)).map(drop)
}

/// A file of a server's package, which the tests unpack so that no service is installed.
pub fn unpacked(path: &str) -> Option<PathBuf> {
    Some(target_dir().join("servers").join(path)).filter(|file| file.is_file())
}
