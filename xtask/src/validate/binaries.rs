//! Names against addr2line's and unwind rules against gimli's, over the whole of some of the system's binaries.

use super::Bench;
use crate::packages;
use crate::shell::{cargo, command};
use anyhow::{Context, Result};
use std::path::PathBuf;

/// Debian has debug data for these two libraries in its main archive.
const DEBUG_PACKAGES: &[&str] = &["libc6-dbg", "libstdc++6-12-dbg"];

fn library(name: &str) -> Result<PathBuf> {
    Ok(lab::output(command("gcc").arg(format!("-print-file-name={name}")))?.trim().into())
}

pub fn check(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[DEBUG_PACKAGES])?;
    let mut files = vec![lab::on_path("nginx").context("nginx is not installed")?];
    for name in ["libc.so.6", "libcrypto.so.3", "libstdc++.so.6", "debug/libstdc++.so.6"] {
        files.push(library(name)?.canonicalize()?);
    }
    // The comparison needs the crate's insides, so it is a unit test that prints its counts.
    let mut test =
        cargo(&["test", "--locked", "--lib", "compare_whole_binaries", "--", "--ignored", "--nocapture"]);
    for line in lab::output(test.env("BINARIES", std::env::join_paths(files)?))?.lines() {
        match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["agreement", agreed, cases, what] => {
                let cases: usize = cases.parse()?;
                bench.verdicts.count(what, agreed.parse()?, cases, cases - cases / 1000..=cases);
            }
            ["differs:", ..] => println!("     {line}"),
            _ => {}
        }
    }
    Ok(())
}
