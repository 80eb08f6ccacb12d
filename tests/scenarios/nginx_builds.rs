//! NGINX from other compilers and flags, and its work that is not HTTP.

use crate::needs::other_build;
use crate::support::{Desk, assert_faults, counts, number, route};
use crate::traffic::{counted_under_wrk, exact_over_tls_and_http2, exact_under_wrk, secure};
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Kind, Load, Server, Setup, Workload};
use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

crate::scenarios! {
    gcc_o3_is_exact: [Alone, Root, Nginx, H2load, NginxBuilds],
    clang_is_exact: [Alone, Root, Nginx, H2load, NginxBuilds],
    lto_is_exact: [Alone, Root, Nginx, H2load, NginxBuilds],
    musl_is_exact_and_its_stacks_are_whole: [Alone, Root, Nginx, NginxBuilds],
    openresty_with_a_static_luajit_is_exact_and_named: [Alone, Root, Nginx, H2load, NginxBuilds],
    streams_have_a_row_of_their_own: [Alone, Root, Nginx, Compiler, StreamModule, X86, Speed],
    quic_has_a_row_of_its_own: [Alone, Root, Nginx, H2load, NginxBuilds, SocketHooks],
}

/// The flags for each way of following requests.
const BOTH_WAYS: [&str; 2] = ["", "--uprobes"];

/// The command that runs a program with `compiler`'s build of the planted faults loaded into it.
fn planting_faults(desk: &Desk, compiler: &str) -> Result<Vec<String>> {
    Workload::compile(compiler, "preload", &[], &desk.path("preload.so"))?;
    Ok(vec!["env".into(), format!("LD_PRELOAD={}", desk.path("preload.so").display())])
}

/// One of the builds with no Lua, with the planted faults.
fn with_planted_faults(desk: &Desk, program: &str, compiler: &str) -> Result<Setup> {
    Ok(Setup {
        program: Some(other_build(program)),
        has_static_modules: true,
        wrapper: planting_faults(desk, compiler)?,
        ..secure(Kind::BareNginx)
    })
}

/// A handshake costs ten times what its request does, and a client that leaves must still end its request.
fn connections_are_handled(desk: &Desk, server: &Server, flags: &str) -> Result<()> {
    let report = desk.watch(&server.pid(), &format!("-F 1999 {flags}"), || {
        (0..4).try_for_each(|_| {
            lab::h2load(server.secure.context("no TLS")?, "--h1 -c 100", &["/ping"], 100)
        })?;
        let mut stream = TcpStream::connect(server.address)?;
        stream.write_all(b"GET /stuck HTTP/1.1\r\nHost: zone1.example\r\n\r\n")?;
        std::thread::sleep(Duration::from_millis(50));
        Ok(())
    })?;
    assert_eq!(counts(&report), [("/ping", 400), ("/stuck", 1)], "{flags}");
    let cpu = &report["cpu"];
    let is_apart = number(&cpu["handshake_share"]) > 0.3
        && number(&cpu["requests_ns"]) < 0.3 * number(&cpu["target_ns"]);
    ensure!(is_apart, "{flags}: {cpu}");
    Ok(())
}

fn exact_both_ways(desk: &Desk, setup: Setup) -> Result<()> {
    for flags in BOTH_WAYS {
        let server = setup.start()?;
        Load::warm_up(&server, (setup.kind == Kind::Fl1).into())?;
        exact_under_wrk(desk, &server, flags).context(flags)?;
        connections_are_handled(desk, &server, flags)?;
        // The recording needs enough samples to hold their stacks against its accounting.
        exact_over_tls_and_http2(desk, setup.clone(), &format!("-F 999 {flags}"), "nginx").context(flags)?;
    }
    Ok(())
}

fn gcc_o3_is_exact(desk: &Desk) -> Result<()> {
    exact_both_ways(desk, with_planted_faults(desk, "nginx/gcc-O3", "clang")?)
}

fn clang_is_exact(desk: &Desk) -> Result<()> {
    exact_both_ways(desk, with_planted_faults(desk, "nginx/clang-O2", "clang")?)
}

fn lto_is_exact(desk: &Desk) -> Result<()> {
    exact_both_ways(desk, with_planted_faults(desk, "nginx/gcc-lto", "clang")?)
}

/// musl's allocator gives pages back and takes faults for them again, so the planted ones are told by difference.
fn musl_is_exact_and_its_stacks_are_whole(desk: &Desk) -> Result<()> {
    let server = Setup { tls: None, ..with_planted_faults(desk, "nginx/musl", "musl-gcc")? }.start()?;
    for flags in BOTH_WAYS {
        let (report, _) = counted_under_wrk(desk, &server, &format!("-F 999 {flags}"))?;
        assert!(number(&report["stacks"]["complete"]) > 0.98, "{}", report["stacks"]);
        let twins = [("/faults", 8), ("/vaults", 8)];
        let report = desk.watch(&server.pid(), flags, || Load::run(&server, &twins, 2).map(drop))?;
        let mean = |name| route(&report, name).map(|found| number(&found["counters"]["page-faults"]["mean"]));
        let (with, without) = (mean("/faults")?, mean("/vaults")?);
        assert_eq!((with - without).round(), 37.0, "{flags}: {with} and {without}");
    }
    Ok(())
}

fn openresty_with_a_static_luajit_is_exact_and_named(desk: &Desk) -> Result<()> {
    let setup = Setup {
        program: Some(other_build("nginx/openresty")),
        has_static_modules: true,
        ..secure(Kind::Fl1)
    };
    exact_both_ways(desk, setup.clone())?;
    let server = setup.start()?;
    desk.watch(&server.pid(), "-F 1999", || Load::run(&server, &[("/split", 4)], 2).map(drop))?;
    let split = desk.folded("a.clens")?.split();
    assert!((split - 0.75).abs() < 0.04, "{split}");
    Ok(())
}

/// Checks that other work takes the first row, with this name, and that `/ping` is charged none of its planted faults.
fn is_set_apart(desk: &Desk, server: &Server, flags: &str, row: &str, work: impl Fn() + Sync) -> Result<()> {
    // A new worker takes faults of its own, as it first writes the pages that it has from the fork.
    Load::run(server, &[("/ping", 4)], 1)?;
    let faults_before = server.process.minor_faults();
    let report = desk.watch(&server.pid(), &format!("-F 499 {flags}"), || {
        std::thread::scope(|scope| {
            scope.spawn(&work);
            Load::with_pause(server, &[("/ping", 4)], 2, Some(1))?.finish().map(drop)
        })
    })?;
    let (text, cpu) = (desk.run("report a.clens")?, &report["cpu"]);
    let first_row = text.lines().skip_while(|line| !line.contains("spent on")).nth(1);
    ensure!(first_row.is_some_and(|line| line.contains(row)), "{flags}: {text}");
    ensure!(report["reliable"] == true, "{flags}: {text}");
    ensure!(number(&cpu["requests_ns"]) < 0.4 * number(&cpu["target_ns"]), "{flags}: {cpu}");

    let planted = server.process.minor_faults() - faults_before;
    ensure!(
        planted as f64 > number(&route(&report, "/ping")?["requests"]),
        "only {planted} faults were planted"
    );
    assert_faults(&report, "/ping", 0.0)
}

fn streams_have_a_row_of_their_own(desk: &Desk) -> Result<()> {
    let (stream, wrapper) = (lab::free_address()?, planting_faults(desk, "clang")?);
    let server =
        Setup { stream: Some(stream), wrapper, ..Setup::new(Kind::BareNginx, 1, Cpus::Last) }.start()?;
    let download = || {
        drop(lab::output(Command::new("wrk").args([
            "-t1",
            "-c32",
            "-d2s",
            &format!("http://{stream}/large"),
        ])))
    };
    BOTH_WAYS.iter().try_for_each(|flags| is_set_apart(desk, &server, flags, "TCP and UDP streams", download))
}

/// Each packet opens a connection, for which NGINX derives keys before it finds that the packet does not decrypt.
fn quic_has_a_row_of_its_own(desk: &Desk) -> Result<()> {
    let setup = Setup { workers: 1, ..with_planted_faults(desk, "nginx/quic", "clang")? };
    let (mut server, address) = (setup.start()?, lab::free_address()?);
    server.reload(|http| http.replace("root ", &format!("listen {address} quic; root ")))?;
    let flood = || {
        let (socket, start) =
            (UdpSocket::bind("127.0.0.1:0").expect("loopback is there"), std::time::Instant::now());
        let mut packet = [0u8; 1200];
        packet[..6].copy_from_slice(&[0xc0, 0, 0, 0, 1, 8]);
        packet[16..18].copy_from_slice(&(0x4000u16 | 1182).to_be_bytes());
        while start.elapsed() < Duration::from_secs(2) {
            fastrand::fill(&mut packet[6..14]);
            drop(socket.send_to(&packet, address));
        }
    };
    is_set_apart(desk, &server, "", "QUIC packets", flood)
}
