//! Compares how many requests the default mode measures with how many the first release's does.

use crate::checks::Bench;
use crate::product::Product;
use crate::shell::{self, cargo, command, heading};
use crate::verdicts::number;
use anyhow::{Context, Result};
use lab::{Cpus, Load, Server};
use std::path::Path;

const FIRST_RELEASE: &str = "098ceeb";

/// Builds the first release from this repository's history, unless it is in the folder already.
fn first_release(folder: &Path) -> Result<Product> {
    let program = folder.join("target/release/cachelens");
    if !program.exists() {
        heading("Building the first release");
        let archive = folder.with_extension("tar");
        std::fs::create_dir_all(folder)?;
        shell::run(command("git").args(["archive", FIRST_RELEASE, "-o"]).arg(&archive))?;
        shell::run(command("tar").arg("-xf").arg(&archive).arg("-C").arg(folder))?;
        shell::run(cargo(&["build", "--locked", "--release", "--target-dir", "target"]).current_dir(folder))?;
    }
    Ok(Product(program))
}

/// Records in the default mode, and returns the requests that were timed.
fn timed_requests(product: &Product, server: &Server, file: &Path) -> Result<f64> {
    lab::output(&mut product.capture(&["record", "-d", "10s", "-p", &server.pid()], file))?;
    let report = product.read(file)?;
    let routes = report["routes"].as_array().context("the report has no routes")?;
    routes.iter().map(|route| number(route, "/requests")).sum()
}

/// Both releases watch the same saturating load for the same time, so their counts stand for their shares of it.
pub fn beside_first_release(bench: &mut Bench) -> Result<()> {
    const PAIRS: usize = 3;
    let first = first_release(&bench.dir.join("first-release"))?;
    for kind in super::PROXIES {
        let server = Server::start(kind, 1, Cpus::Last)?;
        for routes in [super::CHEAPEST, super::TYPICAL] {
            let _load = Load::start(&server, routes, 120)?;
            let timed = |product| timed_requests(product, &server, &bench.file);
            let pair = |_| Ok(timed(&bench.product)? / timed(&first)?);
            let ratios: Vec<f64> = (0..PAIRS).map(pair).collect::<Result<_>>()?;
            let case = format!("{}, {}, requests timed over the first release's", kind.name(), routes[0].0);
            bench.verdicts.median(&case, &ratios, 5.0..=f64::INFINITY);
        }
    }
    Ok(())
}
