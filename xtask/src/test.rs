//! The linters and every test.

use crate::shell::{self, cargo, command, heading};
use crate::{packages, product};
use anyhow::{Result, ensure};
use std::io::IsTerminal;
use std::process::Output;

pub fn run(filter: &[&str]) -> Result<()> {
    packages::ensure(&[packages::BUILD])?;
    // Installing mostly waits, and each build leaves a CPU idle at times, so the lab is built beside both. If there is
    // someone to ask about packages, they are asked before any build prints.
    let is_attended = std::io::stdin().is_terminal();
    if is_attended {
        install()?;
    }
    let program = std::thread::scope(|scope| {
        let lab = scope.spawn(product::build_lab);
        if !is_attended {
            install()?;
        }
        if filter.is_empty() {
            lint_sources()?;
        }
        let programs = product::build_scenarios(|_| {})?;
        lab.join().expect("it does not panic").map(|()| programs.scenarios)
    })?;
    if filter.is_empty() {
        lint_lab()?;
        // Linting leaves unoptimised programs in the place of the lab's.
        product::build_lab()?;
    }
    let mut scenarios = command(&program);
    if !lab::is_root() && shell::run(command("sudo").arg("-v")).is_ok() {
        scenarios = command("sudo");
        scenarios.arg("-E").arg(program);
    }
    heading("Running the scenarios, with clippy and the unit tests in the time that they leave idle");
    std::thread::scope(|scope| {
        let background = scope.spawn(|| run_when_idle(filter));
        let passed = shell::run(scenarios.args(filter));
        let outputs = background.join().expect("it does not panic")?;
        heading("Clippy and the unit tests");
        for output in &outputs {
            eprint!("{}", String::from_utf8_lossy(&output.stderr));
            print!("{}", String::from_utf8_lossy(&output.stdout));
        }
        ensure!(outputs.iter().all(|output| output.status.success()), "clippy or a unit test failed");
        passed
    })
}

/// The scenarios that run alone often wait. These jobs take only a CPU that nothing else wants.
fn run_when_idle(filter: &[&str]) -> Result<Vec<Output>> {
    let mut jobs = Vec::new();
    if filter.is_empty() {
        // Go compiles pprof at its first use, which a scenario would otherwise wait for.
        let _ = shell::when_idle(command("go").args(["tool", "pprof", "-h"])).output();
        let mut clippy = cargo(&["clippy", "--quiet", "--locked", "--all-targets"]);
        clippy.args([
            "--workspace",
            "--exclude",
            "fl2",
            "--features",
            "cachelens/bench",
            "--",
            "-D",
            "warnings",
        ]);
        jobs.push(clippy);
    }
    jobs.push(cargo(&[&["test", "--quiet", "--locked", "--lib"], filter].concat()));
    jobs.iter_mut().map(|job| Ok(shell::when_idle(job).output()?)).collect()
}

fn install() -> Result<()> {
    let go: &[&str] = if lab::on_path("go").is_none() { &["golang-go"] } else { &[] };
    packages::ensure(&[packages::LAB, packages::TEST, go])?;
    if let Err(error) = packages::unpack_servers() {
        eprintln!("The scenarios on ClickHouse and other servers will be skipped: {error:#}");
    }
    Ok(())
}

fn lint_sources() -> Result<()> {
    heading("Linting");
    for (task, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if lab::output(&mut cargo(&[task, "--version"])).is_err() {
            shell::run(command("rustup").args(["component", "add", component]))?;
        }
    }
    shell::run(&mut cargo(&["fmt", "--all", "--check"]))?;
    shell::run(&mut cargo(&["fmt", "--all", "--check", "--manifest-path", "tests/lab/older/Cargo.toml"]))?;
    shell::run(command("luacheck").args(["--quiet", "tests"]))?;
    shell::run(command("sh").args(["-c", "shellcheck .ci/run tests/lab/*.sh dist/deb/p*"]))?;
    let unformatted = lab::output(command("gofmt").args(["-l", "tests/lab/collector"]))?;
    ensure!(unformatted.is_empty(), "gofmt would change {unformatted}");
    // The build compiles bpf/ with the same flags.
    shell::run(command("sh").args(["-c", "clang -fsyntax-only -Wall -Werror tests/workloads/*.c*"]))
}

/// `cargo clippy` would go through all of Pingora again. This lints against the libraries that are already built.
fn lint_lab() -> Result<()> {
    for program in ["fl2", "plain"] {
        let mut rustc = cargo(&[
            "rustc",
            "--locked",
            "--profile",
            "lab",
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
