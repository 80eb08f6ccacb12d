//! Other builds of the proxies and of ClickHouse, for the scenarios that skip without them.

use crate::packages;
use crate::shell::{self, cargo, command, heading};
use anyhow::{Context, Result};

/// Installs packages from conda-forge in a folder under `target`, unless that has the file `proof` already.
pub fn from_conda(folder: &str, packages: &[&str], proof: &str) -> Result<()> {
    let prefix = lab::target_dir().join(folder);
    if prefix.join(proof).exists() {
        return Ok(());
    }
    heading(&format!("Fetching {}", packages.join(", ")));
    let installer = lab::on_path("micromamba").context("these come from conda-forge; install micromamba")?;
    let create = ["create", "-qy", "--override-channels", "-c", "conda-forge", "-p"];
    shell::run(command(installer).args(create).arg(prefix).args(packages))
}

pub fn fetch_current_clickhouse() -> Result<()> {
    if lab::has_embedded_clickhouse() {
        return Ok(());
    }
    heading("Fetching a current ClickHouse");
    shell::run(
        command("python3")
            .args(["-m", "pip", "install", "-q", "chdb", "--target"])
            .arg(lab::target_dir().join("chdb")),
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
    // This NGINX has other configure flags too.
    from_conda("builds/conda", &["nginx>=1.29", "luajit-openresty"], "sbin/nginx")?;
    fetch_current_clickhouse()
}
