//! Each way of installing, used from outside the checkout.

use crate::dist::Built;
use crate::shell::{self, cargo, command, heading};
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Kind, Load, Server};
use serde_json::Value;
use std::path::Path;
use std::process::Command;

/// Measures the lab's NGINX with no environment, and so with no compiler to find. Returns its working set.
fn measure_and_report(binary: &Path, dir: &Path) -> Result<f64> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/api", 4)], 120)?;
    let run = |line: &str| {
        lab::output(
            Command::new(binary)
                .current_dir(dir)
                .env_clear()
                .env("PATH", "/nonexistent")
                .args(line.split(' ')),
        )
    };
    run(&format!(
        "sensitivity --method watch --max-overhead off -d 15s --force -o a.clens -p {}",
        server.pid()
    ))?;
    ensure!(run("report a.clens")?.contains("Gen 13"), "{} projected nothing", binary.display());
    let report: Value = serde_json::from_str(&run("report --json a.clens")?)?;
    crate::verdicts::number(&report, "/recordings/0/sensitivity/working_set_bytes/value")
}

/// Packs the crate as a registry would get it, and unpacks it as `dir/source`.
fn unpack_crate(dir: &Path) -> Result<()> {
    shell::run(&mut cargo(&["package", "--locked", "--allow-dirty", "--no-verify"]))?;
    let files = lab::target_dir().join("package").read_dir()?.flatten().map(|entry| entry.path());
    let packed = files.filter(|path| path.extension().is_some_and(|ending| ending == "crate")).max();
    let flags = ["--one-top-level=source", "--strip-components=1", "-xf"];
    shell::run(command("tar").arg("-C").arg(dir).args(flags).arg(packed.context("no crate was packed")?))
}

/// The git route installs the last commit. It and the crate are built with the profile for tests, which is quicker.
pub fn check() -> Result<()> {
    let Built { binary, package } = crate::dist::run()?;
    let dir = std::env::temp_dir().join(format!("cachelens-installs-{}", std::process::id()));
    std::fs::create_dir(&dir)?;
    ensure!(
        !lab::output(command("readelf").arg("-l").arg(&binary))?.contains("INTERP"),
        "the binary is not static"
    );
    std::fs::copy(&binary, dir.join("static"))?;
    shell::run(command("dpkg-deb").arg("-x").arg(package).arg(dir.join("deb")))?;
    unpack_crate(&dir)?;
    let url = format!("file://{}", lab::repository().display());
    for (root, source) in [("git", &["--git", &url, "cachelens"][..]), ("crate", &["--path", "source"])] {
        let mut install = cargo(&["install", "--locked", "--debug", "--root", root]);
        shell::run(install.args(source).arg("--target-dir").arg(lab::target_dir()).current_dir(&dir))?;
    }
    heading("Measuring the lab with each");
    for path in ["static", "deb/usr/bin/cachelens", "git/bin/cachelens", "crate/bin/cachelens"] {
        println!(
            "{path}: a working set of {:.1} MiB",
            measure_and_report(&dir.join(path), &dir)? / 1_048_576.0
        );
    }
    Ok(std::fs::remove_dir_all(dir)?)
}
