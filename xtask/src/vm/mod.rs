//! Runs the scenarios under QEMU: on other kernels, and on arm64, whose emulated PMU has the kernel's real
//! driver.

mod debian;
mod image;

use crate::product::TestPrograms;
use crate::shell::{self, command, heading};
use crate::{packages, product};
use anyhow::{Context, Result, ensure};
use debian::Archive;
use image::Image;
use lab::{Cpus, Kind, Running, Workload};

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;

const ARM: &str = "aarch64-unknown-linux-gnu";
const ARM_COMPILER: &str = "aarch64-linux-gnu-gcc";
/// Each guest's name, architecture and kernel.
const GUESTS: [(&str, &str, &str); 3] = [
    ("6.1", "amd64", "linux-image-cloud-amd64"),
    ("6.12", "amd64", "linux-image-6.12-cloud-amd64"),
    ("arm64", "arm64", "linux-image-cloud-arm64"),
];
/// With a thread for each of two CPUs, QEMU can run a breakpoint that the guest's kernel has already patched
/// out, and it panics. Two CPUs on one thread wait long for each other's interrupts, so the guest has one.
/// Its clock counts 4 ns for each instruction, so that a slow or busy host does not make scenarios time out.
/// Without the features that are slowest to emulate, a run takes a fifth less time.
const X86_MACHINE: &str = "qemu-system-x86_64 -accel tcg -cpu max,-erms,-fsrm,-la57,-smap,-pku,-xsave,-avx,-avx2 -smp 1 -icount shift=2,sleep=off";
/// Counting instructions makes the PMU exact, and the guest's clock one nanosecond for each.
const ARM_MACHINE: &str =
    "qemu-system-aarch64 -M virt -accel tcg -cpu cortex-a72 -smp 1 -icount shift=0,sleep=off";

pub fn run(words: &[&str]) -> Result<()> {
    let mut parts = words.splitn(2, |word| *word == "--");
    let (chosen, filters) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default().join(" "));
    ensure!(
        chosen.iter().all(|name| GUESTS.iter().any(|guest| guest.0 == *name)),
        "the guests are 6.1, 6.12 and arm64"
    );
    ensure!(cfg!(target_arch = "x86_64"), "this task needs an x86-64 machine");
    packages::ensure(&[packages::BUILD, packages::LAB, packages::VM])?;
    let mut failed = Vec::new();
    for (name, architecture, kernel) in
        GUESTS.into_iter().filter(|guest| chosen.is_empty() || chosen.contains(&guest.0))
    {
        heading(&format!("Guest {name}"));
        let (archive, image, arm) = (Archive::new(architecture), Image::new(name)?, architecture == "arm64");
        image.copy_to(
            &archive.unpack("busybox", &["busybox-static"])?.join("bin/busybox"),
            Path::new("/bin/busybox"),
        )?;
        let scenarios = if arm { fill_for_arm(&image, &archive) } else { fill_for_x86(&image) }?;
        for workload in ["requests", "stacks", "plugin", "hazards"] {
            Workload::compile(
                if arm { ARM_COMPILER } else { "clang" },
                workload,
                &[],
                &image.0.join("workloads").join(workload),
            )?;
        }
        // The scenarios read the lab, the examples, the manual and whatever that links to.
        for entry in lab::repository().read_dir()? {
            let entry = entry?;
            if entry.path() != lab::target_dir() && entry.file_name() != ".git" {
                image.copy(entry.path())?;
            }
        }
        let script =
            format!("{}=/workloads {} --color never {filters}", Workload::PREBUILT, scenarios.display());
        let machine = if arm { ARM_MACHINE } else { X86_MACHINE };
        if !boot(machine, &archive.kernel(kernel)?, &image.pack(&script)?, "", &[])? {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "the scenarios failed on: {}", failed.join(", "));
    Ok(())
}

fn fill_for_x86(image: &Image) -> Result<PathBuf> {
    product::build_lab()?;
    let TestPrograms { cachelens, scenarios } = product::build_scenarios(|_| {})?;
    let lab = [
        Kind::Fl1.program(),
        Kind::Fl2.program(),
        Kind::Plain.program(),
        lab::on_path("wrk"),
        lab::on_path("luajit"),
        lab::on_path("bpftool"),
        lab::on_path("unshare"),
        lab::on_path("setpriv"),
    ];
    let modules =
        ["ndk_http", "ngx_http_lua"].map(|name| format!("/usr/lib/nginx/modules/{name}_module.so").into());
    lab.into_iter()
        .flatten()
        .chain(modules)
        .chain([cachelens, scenarios.clone()])
        .try_for_each(|path| image.copy_program(path))?;
    image.copy("/usr/share/lua/5.1")?;
    Ok(scenarios)
}

/// The proxies are left out, so their scenarios report a skip.
fn fill_for_arm(image: &Image, archive: &Archive) -> Result<PathBuf> {
    shell::run(command("rustup").args(["target", "add", ARM]))?;
    let libraries = archive.unpack("libraries", &["libelf-dev", "libelf1", "zlib1g-dev", "zlib1g"])?;
    let folder = libraries.join("usr/lib/aarch64-linux-gnu");
    // Debian's libz.so is an absolute link, which points outside the unpacked tree.
    let _ = std::fs::remove_file(folder.join("libz.so"));
    for name in ["libz.so", "libz.so.1"] {
        std::fs::copy(libraries.join("lib/aarch64-linux-gnu/libz.so.1"), folder.join(name))?;
    }
    let TestPrograms { cachelens, scenarios } = product::build_scenarios(|cargo| {
        cargo.args(["--target", ARM]).env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", ARM_COMPILER);
        cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS", format!("-L {}", folder.display()));
        cargo.env("CFLAGS_aarch64_unknown_linux_gnu", format!("-I{}/usr/include", libraries.display()));
    })?;
    image.copy(cachelens)?;
    image.copy(&scenarios)?;
    for name in
        ["ld-linux-aarch64.so.1", "libc.so.6", "libm.so.6", "libgcc_s.so.1", "libelf.so.1", "libz.so.1"]
    {
        let from = Some(folder.join(name))
            .filter(|path| path.exists())
            .unwrap_or(Path::new("/usr/aarch64-linux-gnu/lib").join(name));
        image.copy_to(&from, &Path::new("/lib").join(name))?;
    }
    Ok(scenarios)
}

/// Boots a guest on a QEMU machine, prints its console, and returns whether its script succeeded.
pub fn boot(
    machine: &str,
    kernel: &Path,
    initramfs: &Path,
    kernel_flags: &str,
    disks: &[PathBuf],
) -> Result<bool> {
    let console = if machine.contains("aarch64") { "ttyAMA0" } else { "ttyS0" };
    let mut qemu = command("timeout");
    qemu.args(["--foreground", "3h"])
        .args(machine.split(' '))
        .args("-m 3G -nic none -nographic -no-reboot".split(' '));
    for disk in disks {
        qemu.arg("-drive").arg(format!("file={},format=raw,if=virtio,snapshot=on", disk.display()));
    }
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
    qemu.args([
        "-append",
        &format!("console={console} quiet loglevel=1 panic=-1 mitigations=off {kernel_flags}"),
    ]);
    let mut guest = Running::start(qemu.stdout(Stdio::piped()), Cpus::Any, libc::SIGTERM)?;
    let mut passed = false;
    for line in BufReader::new(guest.child.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line: String = String::from_utf8_lossy(&line?)
            .rsplit("\x1b[2J")
            .next()
            .unwrap_or_default()
            .chars()
            .filter(|c| !c.is_control())
            .collect();
        passed |= line == "guest status 0";
        println!("{line}");
    }
    Ok(passed)
}
