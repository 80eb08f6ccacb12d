//! Builds cachelens and the lab, and runs the result.

use crate::packages;
use crate::shell::{self, cargo, heading, run};
use anyhow::{Context, Result};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub struct Product(pub PathBuf);

pub fn build_lab() -> Result<()> {
    heading("Building the Pingora proxy");
    run(&mut cargo(&["build", "--locked", "--profile", "lab", "-p", "fl2"]))
}

/// The programs that the scenarios need, in the profile for tests.
pub struct TestPrograms {
    pub cachelens: PathBuf,
    pub scenarios: PathBuf,
}

/// `configure` adds to the command, as a build for another architecture needs.
pub fn build_scenarios(configure: impl Fn(&mut Command)) -> Result<TestPrograms> {
    heading("Building cachelens and the scenarios");
    let mut build = cargo(&[
        "test",
        "--locked",
        "--no-run",
        "--test",
        "scenarios",
        "--message-format",
        "json-render-diagnostics",
    ]);
    configure(&mut build);
    let messages: Vec<Value> =
        lab::output(build.stderr(Stdio::inherit()))?.lines().flat_map(serde_json::from_str).collect();
    let program = |name: &str| {
        let mut named = messages.iter().filter(|message| message["target"]["name"] == name);
        named
            .find_map(|message| message["executable"].as_str().map(PathBuf::from))
            .context("cargo built no program")
    };
    Ok(TestPrograms { cachelens: program("cachelens")?, scenarios: program("scenarios")? })
}

impl Product {
    /// Builds cachelens and the lab's Pingora proxy.
    pub fn build() -> Result<Product> {
        let product = Product::build_alone("release")?;
        build_lab().map(|()| product)
    }

    /// Builds only cachelens, with this Cargo profile. `$CACHELENS` names a binary to use in place of a fresh
    /// build.
    pub fn build_alone(profile: &str) -> Result<Product> {
        packages::ensure(&[packages::BUILD, packages::LAB])?;
        if let Some(path) = std::env::var_os("CACHELENS") {
            return Ok(Product(std::path::absolute(path)?));
        }
        heading("Building cachelens");
        run(&mut cargo(&["build", "--locked", "--profile", profile]))?;
        Ok(Product(lab::target_dir().join(profile).join("cachelens")))
    }

    pub fn as_user(&self, args: &[&str]) -> Command {
        let mut command = shell::command(&self.0);
        command.args(args);
        command
    }

    /// A command that writes a recording.
    pub fn capture(&self, args: &[&str], file: &Path) -> Command {
        let mut command = shell::as_root(&self.0);
        command.args(args).arg("--force").arg("-o").arg(file);
        command
    }

    /// This host's cache, latency and bandwidth, as `host --measure` gives them.
    pub fn measure_host(&self) -> Result<Value> {
        let said = lab::output(&mut self.as_user(&["host", "--measure", "--yes", "--json"]))?;
        Ok(serde_json::from_str(&said)?)
    }

    /// The report's entry for one recording.
    pub fn read(&self, file: &Path) -> Result<Value> {
        let mut report: Value =
            serde_json::from_str(&lab::output(self.as_user(&["report", "--json"]).arg(file))?)?;
        Ok(report["recordings"][0].take())
    }
}
