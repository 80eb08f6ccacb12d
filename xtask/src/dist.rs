//! A static binary in `target/dist`, with a Debian package of it and what a container image is built from.

use crate::packages;
use crate::shell::{self, cargo, command, heading};
use anyhow::{Context, Result};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const NOTICE: &str = "cachelens is under the MIT licence or GPL-2.0, as you choose.
This binary also holds the GNU C Library (LGPL-2.1 or later), libelf (LGPL-3.0 or later, or GPL-2.0 or later), libbpf
(BSD-2-Clause or LGPL-2.1), zlib, and the Rust crates in the source's Cargo.lock. `cargo xtask dist` links it again from source.

";

pub struct Built {
    pub binary: PathBuf,
    pub package: PathBuf,
}

pub fn run() -> Result<Built> {
    packages::ensure(&[packages::BUILD])?;
    heading("Building a static binary");
    let (processor, out) = (std::env::consts::ARCH, lab::target_dir().join("dist"));
    let target = format!("{processor}-unknown-linux-gnu");
    let mut build = cargo(&["build", "--locked", "--release", "--features", "static", "--target", &target]);
    // Source paths in panic messages would name the machine that built it.
    let home = std::env::var("CARGO_HOME").or(std::env::var("HOME").map(|home| home + "/.cargo"))?;
    let flags = [
        "-Ctarget-feature=+crt-static".into(),
        "-Cstrip=debuginfo".into(),
        format!("--remap-path-prefix={home}=cargo"),
    ];
    shell::run(
        build
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("LIBBPF_SYS_LIBRARY_PATH", format!("/usr/lib/{processor}-linux-gnu")),
    )?;
    let _ = fs::remove_dir_all(&out);
    fs::create_dir_all(&out)?;
    let binary = out.join("cachelens");
    fs::copy(lab::target_dir().join(target).join("release/cachelens"), &binary)?;
    fs::write(
        out.join("copyright"),
        NOTICE.to_owned() + &fs::read_to_string(lab::repository().join("LICENSE-MIT"))?,
    )?;
    fs::copy(lab::repository().join("dist/Containerfile"), out.join("Containerfile"))?;
    let package = package(&binary, &out)?;
    println!("{}\n{}", binary.display(), package.display());
    Ok(Built { binary, package })
}

fn package(binary: &Path, out: &Path) -> Result<PathBuf> {
    heading("Packaging it");
    let (root, printed) =
        (out.join("root"), |args: &[&str]| lab::output(command(binary).args(args)).map(String::into_bytes));
    let version = String::from_utf8(printed(&["--version"])?)?
        .split_whitespace()
        .last()
        .context("no version")?
        .to_owned();
    let architecture = lab::output(command("dpkg").arg("--print-architecture"))?.trim().to_owned();
    let maintainer = std::env::var("DEB_MAINTAINER").unwrap_or("cachelens <root@localhost>".into());
    let control = format!(
        "Package: cachelens\nVersion: {version}\nArchitecture: {architecture}\nMaintainer: {maintainer}\nSection: devel\nPriority: optional\n\
         Installed-Size: {}\nDescription: eBPF profiler for production proxies\n Measures what each request costs, and how much of that depends on cache.\n",
        binary.metadata()?.len() / 1024
    );
    let source = |path: &str| fs::read(lab::repository().join(path));
    let files = [
        ("DEBIAN/control", control.into_bytes(), 0o644),
        ("DEBIAN/conffiles", b"/etc/default/cachelens\n".into(), 0o644),
        ("DEBIAN/postinst", source("dist/deb/postinst")?, 0o755),
        ("DEBIAN/prerm", source("dist/deb/prerm")?, 0o755),
        ("DEBIAN/postrm", source("dist/deb/postrm")?, 0o755),
        ("usr/bin/cachelens", fs::read(binary)?, 0o755),
        // The operator may put a password in this file.
        ("etc/default/cachelens", source("dist/deb/default")?, 0o600),
        ("lib/systemd/system/cachelens.service", source("dist/deb/cachelens.service")?, 0o644),
        ("usr/share/cachelens/alerts.yml", source("dist/alerts.yml")?, 0o644),
        ("usr/share/cachelens/dashboard.json", source("dist/dashboard.json")?, 0o644),
        ("usr/share/doc/cachelens/copyright", fs::read(out.join("copyright"))?, 0o644),
        ("usr/share/man/man1/cachelens.1", printed(&["man"])?, 0o644),
        ("usr/share/bash-completion/completions/cachelens", printed(&["completions", "bash"])?, 0o644),
        ("usr/share/zsh/vendor-completions/_cachelens", printed(&["completions", "zsh"])?, 0o644),
        ("usr/share/fish/vendor_completions.d/cachelens.fish", printed(&["completions", "fish"])?, 0o644),
    ];
    for (path, bytes, mode) in files {
        let path = root.join(path);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        fs::write(&path, bytes)?;
        fs::set_permissions(&path, PermissionsExt::from_mode(mode))?;
    }
    shell::run(command("gzip").arg("-9n").arg(root.join("usr/share/man/man1/cachelens.1")))?;
    shell::run(command("find").arg(&root).args(["-type", "d", "-exec", "chmod", "755", "{}", "+"]))?;
    let package = out.join(format!("cachelens_{version}_{architecture}.deb"));
    lab::output(command("dpkg-deb").args(["--root-owner-group", "--build"]).arg(&root).arg(&package))?;
    fs::remove_dir_all(root)?;
    Ok(package)
}
