//! Installs the system packages that a task needs, and starts none of their services.

use crate::shell::{as_root, command, run};
use anyhow::{Result, ensure};
use std::io::{self, IsTerminal};

pub const BUILD: &[&str] =
    &["build-essential", "clang", "cmake", "pkg-config", "libelf-dev", "libssl-dev", "zlib1g-dev"];
pub const LAB: &[&str] = &["nginx", "libnginx-mod-http-lua", "lua-resty-core", "wrk"];
pub const TEST: &[&str] = &[
    "bpftool",
    "chromium",
    "clickhouse-common",
    "curl",
    "dwz",
    "fonts-dejavu-core",
    "libjemalloc2",
    "libnginx-mod-stream",
    "linux-perf",
    "lld",
    "lua-check",
    "luajit2",
    "man-db",
    "nghttp2-client",
    "openssl",
    "shellcheck",
    "systemtap-sdt-dev",
    "tmux",
];

pub const VM: &[&str] =
    &["cpio", "qemu-system-x86", "qemu-system-arm", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"];

/// Debian starts a daemon as it installs it, unless policy-rc.d forbids that, and enables it for the next boot.
const INSTALL: &str = r#"
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    trap 'exit 1' INT TERM HUP
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi
[ -e /etc/init.d/nginx ] && had_nginx=yes
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
if [ -z "$had_nginx" ] && [ -e /etc/init.d/nginx ]; then
    update-rc.d nginx disable >/dev/null 2>&1 || true
    rm -f /etc/systemd/system/multi-user.target.wants/nginx.service
fi
"#;

fn is_installed(package: &str) -> bool {
    let status = lab::output(command("dpkg-query").args(["-W", "-f", "${db:Status-Status}", package]));
    status.is_ok_and(|status| status.starts_with("installed"))
}

/// Ubuntu has some of Debian's packages only under other names.
fn exists(package: &str) -> bool {
    let ubuntu = std::fs::read_to_string("/etc/os-release").is_ok_and(|text| text.contains("ID=ubuntu"));
    !(ubuntu && ["bpftool", "chromium", "clickhouse-common", "linux-perf"].contains(&package))
}

pub fn ensure(lists: &[&[&str]]) -> Result<()> {
    let wanted = lists.concat();
    if lab::on_path("apt-get").is_none() {
        eprintln!(
            "This system has no apt-get. If a step fails, install its equivalents of: {}",
            wanted.join(" ")
        );
        return Ok(());
    }
    let missing: Vec<&str> =
        wanted.into_iter().filter(|package| exists(package) && !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("These packages are missing, and apt-get will install them: {}", missing.join(" "));
    if io::stdin().is_terminal() {
        eprint!("Go ahead? [Y/n] ");
        let mut answer = String::new();
        let answered = io::stdin().read_line(&mut answer)? > 0;
        ensure!(
            answered && ["", "y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
            "nothing was installed"
        );
    }
    run(as_root("sh").args(["-ec", INSTALL, "sh"]).args(&missing)).map_err(|_| {
        anyhow::anyhow!("can't install the packages; as root, run: apt-get install {}", missing.join(" "))
    })
}

/// Unpacks some servers under `target/servers`. Installing them would enable services that listen on every address.
pub fn unpack_servers() -> Result<()> {
    const SERVERS: [&str; 5] = ["caddy", "clickhouse-server", "haproxy", "prometheus", "varnish"];
    const LIBRARIES: &[&str] =
        &["clickhouse-common", "libjemalloc2", "liblua5.3-0", "libopentracing-c-wrapper0", "libvarnishapi3"];
    if lab::on_path("apt-get").is_none() {
        return Ok(());
    }
    ensure(&[LIBRARIES])?;
    unpack("servers", &SERVERS)
}

/// Unpacks packages in a folder under `target`, unless it has them.
pub fn unpack(folder: &str, packages: &[&str]) -> Result<()> {
    const SCRIPT: &str = r#"mkdir -p "$0.partial"; cd "$0.partial"
apt-get download -qq "$@" || { apt-get update -qq; apt-get download -qq "$@"; }
for file in *.deb; do dpkg-deb -x "$file" . && rm "$file"; done
rm -rf "$0"; mv "$0.partial" "$0""#;
    let dir = lab::target_dir().join(folder);
    if packages.iter().all(|package| dir.join("usr/share/doc").join(package).exists()) {
        return Ok(());
    }
    lab::output(command("sh").args(["-ec", SCRIPT]).arg(dir).args(packages)).map(drop)
}
