//! The linters, then every test.

use crate::shell::{self, cargo, command, heading};
use crate::{packages, product};
use anyhow::Result;

pub fn run(filter: &[&str]) -> Result<()> {
    packages::ensure(&[packages::BUILD, packages::LAB, packages::TEST])?;
    if lab::on_path("go").is_none() {
        packages::ensure(&[&["golang-go"]])?;
    }
    if let Err(error) = packages::unpack_servers() {
        eprintln!("The fleet's scenarios will be skipped: {error:#}");
    }
    if filter.is_empty() {
        lint()?;
    }
    product::build_lab()?;
    heading("Testing");
    let mut test = cargo(&["test", "--locked", "--no-fail-fast"]);
    if !lab::is_root() && shell::run(command("sudo").arg("-v")).is_ok() {
        test.args(["--config", "target.'cfg(all())'.runner = 'sudo -E'"]);
    }
    shell::run(test.args(filter))
}

fn lint() -> Result<()> {
    heading("Linting");
    for (task, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if lab::output(&mut cargo(&[task, "--version"])).is_err() {
            shell::run(command("rustup").args(["component", "add", component]))?;
        }
    }
    shell::run(&mut cargo(&["fmt", "--all", "--check"]))?;
    shell::run(command("luacheck").args(["--quiet", "tests"]))?;
    shell::run(command("shellcheck").arg(".ci/run"))?;
    // The build compiles bpf/ with the same flags.
    shell::run(command("sh").args(["-c", "clang -fsyntax-only -Wall -Werror tests/workloads/*.c"]))?;
    // Pingora is checked in the profile that it is built in, so that its C libraries are compiled once.
    for packages in [
        &["--workspace", "--exclude", "fl2", "--features", "cachelens/bench"][..],
        &["--release", "-p", "fl2"],
    ] {
        shell::run(
            cargo(&["clippy", "--locked", "--all-targets"]).args(packages).args(["--", "-D", "warnings"]),
        )?;
    }
    Ok(())
}
