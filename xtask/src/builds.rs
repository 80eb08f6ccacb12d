//! Other builds of the proxies and of ClickHouse, for the scenarios that skip without them.

use crate::packages;
use crate::shell::{self, cargo, command, heading};
use anyhow::{Context, Result};

/// A later NGINX with other configure flags, and a later LuaJIT, from conda-forge.
fn fetch() -> Result<()> {
    let prefix = lab::target_dir().join("builds/conda");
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

/// A public proxy on Pingora, whose own release profile has LTO, aborts on a panic, and strips.
const PUBLIC_PROXY: &str = "aralez@0.92.9";

fn build_pingoras() -> Result<()> {
    let builds = lab::target_dir().join("builds");
    heading("Building the Pingora proxy with LTO");
    shell::run(&mut cargo(&["build", "--locked", "--profile", "lto", "-p", "fl2", "--bin", "fl2"]))?;
    heading("Building two older releases of Pingora");
    let mut older =
        cargo(&["build", "--locked", "--release", "--manifest-path", "tests/lab/older/Cargo.toml"]);
    shell::run(older.arg("--target-dir").arg(builds.join("older")))?;
    heading(&format!("Installing {PUBLIC_PROXY}"));
    shell::run(cargo(&["install", "--locked", PUBLIC_PROXY, "--root"]).arg(builds))
}

pub fn run() -> Result<()> {
    packages::ensure(&[packages::BUILD, &["libclang1", "libpcre3-dev", "musl-tools", "python3-pip"]])?;
    build_pingoras()?;
    heading("Building NGINX in six ways");
    shell::run(command("tests/lab/build-nginx.sh").arg(lab::target_dir().join("builds/nginx")))?;
    fetch()?;
    heading("Fetching a current ClickHouse");
    shell::run(
        command("python3")
            .args(["-m", "pip", "install", "-q", "chdb", "--target"])
            .arg(lab::target_dir().join("chdb")),
    )
}
