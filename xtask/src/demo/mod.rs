//! The lab, profiled from end to end or left up for trying things by hand.

mod table;

use crate::product::{self, Product};
use crate::shell::{self, heading};
use anyhow::{Result, ensure};
use lab::{Cpus, Kind, Load, Server};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

const TRAFFIC: &[(&str, u32)] = &[("/api", 8), ("/static", 2), ("/ping", 1), ("/slow", 8)];
const LAB_SECONDS: u64 = 3600;

pub fn run() -> Result<()> {
    let product = Product::build_alone("demo")?;
    let dir = lab::target_dir().join("demo");
    std::fs::create_dir_all(&dir)?;
    // NGINX needs no build, so its answer comes before the minutes that Pingora takes to compile.
    let mut files = profile(&product, &dir, Kind::Fl1, "FL1 stand-in (NGINX and LuaJIT)")?;
    product::build_lab()?;
    files.extend(profile(&product, &dir, Kind::Fl2, "FL2 stand-in (Pingora)")?);
    let verdict = gate(&product, &dir.join("gate"))?;
    shell::run(product.as_user(&["report", "--html"]).arg(dir.join("report.html")).args(&files))?;
    heading("The stand-ins, compared");
    // The names are short from inside the folder, so that the report's next command fits its line.
    shell::run(
        product.as_user(&["report"]).current_dir(&dir).args(files.iter().filter_map(|file| file.file_name())),
    )?;
    println!("\n{verdict}");
    heading("Gen 13's candidates, projected for the stand-ins and as published");
    table::print(&serde_json::from_str(&lab::output(product.as_user(&["report", "--json"]).args(&files))?)?)?;
    println!(
        "\nThe chart of latency against load is in report.html. That and compare.html are in {}.",
        dir.display()
    );
    Ok(())
}

/// Records one proxy's costs and its cache sensitivity, prints what each shows, and returns the two files.
fn profile(product: &Product, dir: &Path, kind: Kind, title: &str) -> Result<Vec<PathBuf>> {
    heading(&format!("Profiling the {title}"));
    // It takes two workers to measure what they share.
    let server = Server::start(kind, 2, Cpus::Last)?;
    Load::run(&server, TRAFFIC, 1)?;
    let _load = Load::start(&server, TRAFFIC, 120)?;
    let flags = ["-p", &server.pid(), "--count", "page-faults", "--label", &format!("lab={title}")];
    let [costs, cache] = ["costs", "cache"].map(|name| dir.join(format!("{}-{name}.clens", kind.name())));
    shell::run(product.capture(&["record", "-d", "10s", "--budget", "off"], &costs).args(flags))?;
    shell::run(product.capture(&["sensitivity", "-d", "60s", "--yes"], &cache).args(flags))?;
    Ok(vec![costs, cache])
}

/// Returns the verdict. Any verdict is a result: the stand-ins are not tuned to pass.
fn gate(product: &Product, dir: &Path) -> Result<String> {
    heading("Recording the stand-ins in turns");
    std::fs::create_dir_all(dir)?;
    for (turn, kind) in [Kind::Fl1, Kind::Fl2, Kind::Fl2, Kind::Fl1].repeat(3).into_iter().enumerate() {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let _load = Load::start(&server, TRAFFIC, 30)?;
        let label = format!("lab=the {} stand-in", kind.name().to_uppercase());
        let flags = ["record", "-d", "2s", "--budget", "off", "--label", &label, "-p", &server.pid()];
        lab::output(&mut product.capture(&flags, &dir.join(format!("{turn:02}.clens"))))?;
    }
    let mut compare =
        product.as_user(&["compare", "--by", "lab", "--policy", "examples/lab-policy.toml", "--html"]);
    let done = compare.arg(dir.with_file_name("compare.html")).arg(dir).stderr(Stdio::inherit()).output()?;
    ensure!(matches!(done.status.code(), Some(0 | 1 | 3)), "compare ended with {}", done.status);
    let said = String::from_utf8_lossy(&done.stdout);
    Ok(said.split_inclusive(". ").next().unwrap_or_default().lines().take(1).collect())
}

pub fn leave_lab_up() -> Result<()> {
    let product = Product::build()?;
    let servers = [Server::start(Kind::Fl1, 1, Cpus::Last)?, Server::start(Kind::Fl2, 1, Cpus::Last)?];
    heading("The lab is up until Ctrl-C, for an hour at most");
    println!("FL1 is NGINX, and FL2 is Pingora. cachelens is {}.", product.0.display());
    println!(
        "Both have /ping /api /static /slow /wait /stuck /faults /split. FL1 adds /loop /halves /stall /deploy."
    );
    println!("To follow docs/tutorial.md, paste this into another terminal:");
    for (name, server) in ["FL1", "FL2"].iter().zip(&servers) {
        println!("  export {name}=http://{} {name}_PID={}", server.address, server.pid());
    }
    wait_for_interrupt(Duration::from_secs(LAB_SECONDS));
    Ok(())
}

/// Returns rather than dies, so that the lab's files are removed.
fn wait_for_interrupt(limit: Duration) {
    // SAFETY: the set is initialised before use, and this thread is the only one.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            libc::sigaddset(&mut set, signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        libc::sigtimedwait(
            &set,
            std::ptr::null_mut(),
            &libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: 0 },
        );
    }
}
