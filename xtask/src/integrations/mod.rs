//! Tries the product with the systems that its users run. These checks are too slow for the test command.

mod guest;
mod installs;

use crate::shell::{self, command, heading};
use crate::{builds, checks, packages, product};
use anyhow::{Result, ensure};

type Check = (&'static str, fn() -> Result<()>);

const CHECKS: [Check; 3] = [("servers", servers), ("guest", guest::check), ("installs", installs::check)];
/// ZooKeeper, and the libraries of debuginfod. The packages with their services are not installed.
const SERVER_PACKAGES: &[&str] = &[
    "default-jre-headless",
    "libarchive13",
    "libdebuginfod1",
    "libmicrohttpd12",
    "libpcre3-dev",
    "libzookeeper-java",
    "python3-pip",
];

pub fn run(chosen: &[&str]) -> Result<()> {
    let checks = checks::choose(&CHECKS, chosen)?;
    ensure!(lab::is_root(), "this task records processes and builds a guest's disk, so run it as root");
    packages::ensure(&[packages::BUILD, packages::LAB])?;
    checks.iter().try_for_each(|(_, check)| check())
}

fn fetch_kubernetes() -> Result<()> {
    builds::from_conda(
        "integrations/conda",
        &["kubernetes-server", "kubernetes-client", "etcd"],
        "bin/kubectl",
    )
}

/// Runs the scenarios that need debuginfod, OpenTelemetry's receiver, ZooKeeper, a current ClickHouse or Kubernetes' API.
fn servers() -> Result<()> {
    let folder = lab::target_dir().join("integrations");
    packages::ensure(&[packages::TEST, SERVER_PACKAGES])?;
    packages::unpack_servers()?;
    packages::unpack("integrations/debuginfod", &["debuginfod"])?;
    fetch_kubernetes()?;
    builds::fetch_current_clickhouse()?;
    shell::run(command("tests/lab/build-nginx.sh").arg(folder.join("nginx")).arg("gcc-O3"))?;
    heading("Building OpenTelemetry's receiver");
    shell::run(
        command("go").args(["-C", "tests/lab/collector", "build", "-o"]).arg(folder.join("collector")),
    )?;
    shell::run(command("go").args(["-C", "tests/lab/collector", "vet"]))?;
    let scenarios = product::build_scenarios(|_| {})?.scenarios;
    let run = |filter| shell::run(command(&scenarios).env(lab::INTEGRATIONS, "1").arg(filter));
    run("integrations::").and(run("a_current_clickhouse"))
}
