//! Each way of installing, used from outside the checkout.

use super::Bench;
use crate::shell::{self, cargo, command};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Server};
use std::path::Path;
use std::process::Command;

/// Whether the binary can record and report with no environment, and so with no compiler to find.
fn records_and_reports(binary: &Path, dir: &Path) -> Result<bool> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let _load = Load::start(&server, &[("/api", 2)], 60)?;
    let run = |line: &str| {
        lab::output(
            Command::new(binary)
                .current_dir(dir)
                .env_clear()
                .env("PATH", "/nonexistent")
                .args(line.split(' ')),
        )
    };
    run(&format!("record -d 2s --force -o a.clens -p {}", server.pid()))?;
    Ok(run("report a.clens")?.contains("/api"))
}

/// The git route installs the last commit.
pub fn check(bench: &mut Bench) -> Result<()> {
    let ([binary, package], dir) = (
        crate::dist::run()?,
        std::env::temp_dir().join(format!("cachelens-installs-{}", std::process::id())),
    );
    std::fs::create_dir(&dir)?;
    std::fs::create_dir_all(dir.join("deb/var/lib/dpkg"))?;
    std::fs::copy(&binary, dir.join("static"))?;
    shell::run(
        command("dpkg").arg("--root").arg(dir.join("deb")).arg("--log=/dev/null").arg("-i").arg(package),
    )?;
    let interpreter = lab::output(command("readelf").arg("-l").arg(&binary))?.contains("INTERP");
    bench.verdicts.mostly("the static binary needs no library", [!interpreter]);

    shell::run(&mut cargo(&["package", "--locked", "--allow-dirty", "--no-verify"]))?;
    let packed = lab::target_dir()
        .join("package")
        .read_dir()?
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|ending| ending == "crate"))
        .max();
    shell::run(
        command("tar")
            .arg("-C")
            .arg(&dir)
            .args(["--one-top-level=source", "--strip-components=1", "-xf"])
            .arg(packed.context("no crate was packed")?),
    )?;
    let url = format!("file://{}", lab::repository().display());
    for (root, source) in [("git", &["--git", &url, "cachelens"][..]), ("crate", &["--path", "source"])] {
        shell::run(
            cargo(&["install", "--locked", "--root", root])
                .args(source)
                .arg("--target-dir")
                .arg(lab::target_dir())
                .current_dir(&dir),
        )?;
    }
    for path in ["static", "deb/usr/bin/cachelens", "git/bin/cachelens", "crate/bin/cachelens"] {
        bench
            .verdicts
            .mostly(&format!("{path} records and reports"), [records_and_reports(&dir.join(path), &dir)?]);
    }
    Ok(std::fs::remove_dir_all(dir)?)
}
