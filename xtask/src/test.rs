//! The linters, then every test.

use crate::shell::{self, cargo, command, heading};
use crate::{packages, product};
use anyhow::Result;
use std::io::IsTerminal;

pub fn run(filter: &[&str]) -> Result<()> {
    packages::ensure(&[packages::BUILD])?;
    // Installing mostly waits, so the longest build goes on beside it unless there is someone to ask first.
    let early = (!std::io::stdin().is_terminal()).then(|| std::thread::spawn(product::build_lab));
    let installed = install();
    early.map(|build| build.join().expect("it does not panic")).transpose().and(installed)?;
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

fn install() -> Result<()> {
    let go: &[&str] = if lab::on_path("go").is_none() { &["golang-go"] } else { &[] };
    packages::ensure(&[packages::LAB, packages::TEST, go])?;
    if let Err(error) = packages::unpack_servers() {
        eprintln!("The fleet's scenarios will be skipped: {error:#}");
    }
    Ok(())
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
    let packages = ["--workspace", "--exclude", "fl2", "--features", "cachelens/bench"];
    shell::run(
        cargo(&["clippy", "--locked", "--all-targets"]).args(packages).args(["--", "-D", "warnings"]),
    )?;
    // `cargo clippy` would go through all of Pingora again. This lints against the libraries that are already built.
    for program in ["fl2", "plain"] {
        let mut rustc = cargo(&[
            "rustc",
            "--locked",
            "--release",
            "-p",
            "fl2",
            "--bin",
            program,
            "--",
            "-Dwarnings",
            "-Copt-level=0",
        ]);
        shell::run(rustc.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver"))?;
    }
    Ok(())
}
