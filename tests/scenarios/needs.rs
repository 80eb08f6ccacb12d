//! What a scenario needs from the machine.

use lab::{Kind, Other, on_path};
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// No other scenario may run beside it, because it checks times, shares of time, a number of samples or the state
    /// of the whole machine.
    Alone,
    Root,
    Nginx,
    Pingora,
    Browser,
    Bpftool,
    NoPmu,
    Pmu,
    Captures,
    Perf,
    Luajit,
    LuaProfiler,
    Go,
    Binutils,
    Dwz,
    Realtime,
    Fuse,
    Tmux,
    Script,
    Curl,
    Man,
    TwoCpus,
    H2load,
    ClickHouse,
    CurrentClickHouse,
    Prometheus,
    MultiAttach,
    SocketHooks,
    X86,
    OtherBuilds,
    Lto,
    NginxBuilds,
    OlderPingora,
    PublicPingora,
    OtherServers,
    StreamModule,
    Compiler,
    Lld,
    Namespaces,
    Watchpoints,
    Caches,
    Speed,
    Integrations,
}

impl Need {
    /// The reason to skip, if there is one.
    pub fn unmet(self) -> Option<&'static str> {
        let has_lab = || on_path("nginx").is_some() && on_path("wrk").is_some();
        let (met, reason) = match self {
            Need::Alone => return None,
            Need::Root => (lab::is_root(), "needs root"),
            Need::Nginx => (has_lab(), "needs nginx and wrk"),
            Need::Pingora => (
                has_lab() && Kind::Fl2.program().is_some(),
                "needs nginx, wrk and fl2, which `cargo xtask test` builds",
            ),
            Need::Browser => (on_path("chromium").is_some(), "needs chromium"),
            Need::Bpftool => (on_path("bpftool").is_some(), "needs bpftool"),
            Need::NoPmu => (!has_pmu(), "needs a host with no PMU"),
            Need::Pmu => (has_pmu(), "needs a PMU; `cargo xtask vm arm64` emulates one"),
            Need::Captures => (captures().is_dir(), "needs the public captures in ../shared/captures"),
            Need::Perf => {
                (lab::output(std::process::Command::new("perf").arg("version")).is_ok(), "needs perf")
            }
            Need::Luajit => {
                (cfg!(target_arch = "x86_64") && on_path("luajit").is_some(), "needs luajit on x86-64")
            }
            Need::LuaProfiler => (
                lab::output(std::process::Command::new("luajit").args(["-e", "require('jit.p')"])).is_ok(),
                "needs LuaJIT's jit.p",
            ),
            Need::Fuse => {
                let has_l3 = Path::new("/sys/devices/system/cpu/cpu0/cache/index3").is_dir();
                (has_l3 && std::fs::File::open("/dev/fuse").is_ok(), "needs FUSE, and a CPU with L3")
            }
            Need::Tmux => (on_path("tmux").is_some(), "needs tmux"),
            Need::Script => (on_path("script").is_some(), "needs util-linux's script"),
            Need::Curl => (on_path("curl").is_some(), "needs curl"),
            Need::Man => (on_path("man").is_some() && on_path("groff").is_some(), "needs man"),
            Need::TwoCpus => {
                (std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1), "needs two CPUs")
            }
            Need::H2load => {
                (on_path("h2load").is_some() && on_path("openssl").is_some(), "needs h2load and openssl")
            }
            Need::OtherBuilds => (
                other_build("conda/sbin/nginx").exists(),
                "needs other builds of NGINX and LuaJIT; run `cargo xtask builds`",
            ),
            Need::Lto => (
                lab::target_dir().join("lto/fl2").exists(),
                "needs Pingora built with LTO; run `cargo xtask builds`",
            ),
            Need::NginxBuilds => (
                other_build("nginx/openresty").exists(),
                "needs NGINX built in other ways; run `cargo xtask builds`",
            ),
            Need::OlderPingora => (
                other_build("older/release/pingora-with-rustls").exists(),
                "needs older releases of Pingora; run `cargo xtask builds`",
            ),
            Need::PublicPingora => (
                Other::Aralez.program().is_some(),
                "needs a public proxy on Pingora; run `cargo xtask builds`",
            ),
            Need::OtherServers => (
                [Other::Haproxy, Other::Varnish, Other::Caddy]
                    .iter()
                    .all(|server| server.program().is_some()),
                "needs HAProxy, Varnish and Caddy, which `cargo xtask test` unpacks",
            ),
            Need::StreamModule => (
                Path::new("/usr/lib/nginx/modules/ngx_stream_module.so").exists(),
                "needs NGINX's stream module",
            ),
            Need::Compiler => (on_path("clang").is_some(), "needs clang"),
            Need::Lld => (on_path("clang").is_some() && on_path("ld.lld").is_some(), "needs clang and lld"),
            Need::Namespaces => {
                let allowed =
                    lab::output(std::process::Command::new("unshare").args(["-pf", "--mount-proc", "true"]))
                        .is_ok();
                (allowed, "needs new PID and mount namespaces")
            }
            Need::MultiAttach => (kernel_version() >= vec![6, 10], "needs uprobe_multi as Linux 6.10 has it"),
            Need::SocketHooks => (
                cfg!(target_arch = "x86_64") && kernel_version() >= vec![6, 3],
                "needs the socket tracepoints of Linux 6.3, on x86-64",
            ),
            Need::X86 => (cfg!(target_arch = "x86_64"), "needs x86-64"),
            Need::ClickHouse => {
                (lab::Shard::program().is_some(), "needs ClickHouse, which `cargo xtask test` unpacks")
            }
            Need::CurrentClickHouse => {
                (lab::has_embedded_clickhouse(), "needs a current ClickHouse; run `cargo xtask builds`")
            }
            Need::Prometheus => (
                lab::unpacked("usr/bin/promtool").is_some(),
                "needs Prometheus, which `cargo xtask test` unpacks",
            ),
            Need::Watchpoints => (lab::DebugRegisters::take(0).count() >= 4, "needs four debug registers"),
            Need::Caches => (!lab::is_emulated(), "needs a real CPU's caches, which an emulator lacks"),
            Need::Speed => (!lab::is_emulated(), "needs the speed of a real CPU"),
            Need::Integrations => (
                std::env::var_os(lab::INTEGRATIONS).is_some(),
                "is slow, so only `cargo xtask integrations` runs it",
            ),
            Need::Go => (on_path("go").is_some(), "needs go, for pprof"),
            Need::Binutils => (on_path("objcopy").is_some(), "needs objcopy"),
            Need::Dwz => (on_path("dwz").is_some(), "needs dwz"),
            Need::Realtime => {
                let allowed =
                    lab::output(std::process::Command::new("chrt").args(["-f", "1", "true"])).is_ok();
                (allowed, "needs real-time priority")
            }
        };
        (!met).then_some(reason)
    }
}

pub fn other_build(path: &str) -> std::path::PathBuf {
    lab::target_dir().join("builds").join(path)
}

pub fn captures() -> std::path::PathBuf {
    lab::repository().join("../shared/captures")
}

fn kernel_version() -> Vec<u32> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}

fn has_pmu() -> bool {
    let devices = Path::new("/sys/bus/event_source/devices").read_dir().into_iter().flatten().flatten();
    let mut names = devices.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.any(|name| name.starts_with("cpu") || name.starts_with("armv"))
}
