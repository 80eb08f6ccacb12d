//! Other builds of the proxies and of ClickHouse, for the scenarios that skip without them.

use crate::packages;
use crate::shell::{self, cargo, command, heading};
use anyhow::{Context, Result};

/// A later NGINX with other configure flags, and a later LuaJIT, from conda-forge.
fn fetch() -> Result<()> {
    let prefix = lab::target_dir().join("builds");
    if prefix.join("sbin/nginx").exists() {
        return Ok(());
    }
    heading("Fetching other builds of NGINX and LuaJIT");
    let installer =
        lab::on_path("micromamba").context("the other builds come from conda-forge; install micromamba")?;
    shell::run(
        command(installer)
            .args([
                "create",
                "-qy",
                "--override-channels",
                "-c",
                "conda-forge",
                "nginx>=1.29",
                "luajit-openresty",
                "-p",
            ])
            .arg(prefix),
    )
}

pub fn run() -> Result<()> {
    packages::ensure(&[packages::BUILD])?;
    heading("Building the Pingora proxy with LTO");
    shell::run(&mut cargo(&["build", "--locked", "--profile", "lto", "-p", "fl2", "--bin", "fl2"]))?;
    fetch()?;
    heading("Fetching a current ClickHouse");
    packages::ensure(&[&["python3-pip"]])?;
    shell::run(
        command("python3")
            .args(["-m", "pip", "install", "-q", "chdb", "--target"])
            .arg(lab::target_dir().join("chdb")),
    )
}
