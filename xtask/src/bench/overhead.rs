//! What each tool costs a proxy.

use super::{CHEAPEST, PROXIES, TYPICAL};
use crate::checks::Bench;
use crate::packages;
use crate::shell::command;
use crate::twins::{ToolClock, Twins};
use crate::verdicts::{number, spread};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Other, Protocol, Recorder, Running, Server, Setup};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

/// The workers of NGINX and the threads of Pingora on the largest host in `profiles/hosts`.
pub const LARGEST: [(Kind, usize); 2] = [(Kind::Fl1, 190), (Kind::Fl2, 384)];
const RIVALS: &[&str] = &["linux-perf", "bpftrace"];

#[derive(Clone, Copy, Debug)]
enum Tool {
    Default,
    EveryRequest,
    /// Every request, with `--uprobes`.
    Uprobes,
    Perf,
    Bpftrace,
}

/// Watches a recording's links until it ends. `top` has no new request to show while they have no uprobe.
fn longest_time_unprobed(recorder: &mut Recorder) -> Duration {
    let (mut last_probed, mut longest) = (Instant::now(), Duration::ZERO);
    while recorder.process.is_alive() {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", recorder.process.pid()));
        let mut texts = descriptors
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|entry| std::fs::read_to_string(entry.path()));
        longest = longest.max(last_probed.elapsed());
        if texts.any(|text| text.contains("uprobe")) {
            last_probed = Instant::now();
        }
        // The shortest burst lasts 15 ms.
        std::thread::sleep(Duration::from_millis(10));
    }
    longest
}

/// Checks the overhead that cachelens reports for itself: probe hits, interrupts and context switches, each
/// times its calibrated cost, and its own CPU time.
pub fn by_account(bench: &mut Bench) -> Result<()> {
    // With this pause after each request, the connections keep a worker about a tenth busy.
    let loads = [
        ("/ping saturated", CHEAPEST, None),
        ("/api saturated", TYPICAL, None),
        ("/api light", TYPICAL, Some(25)),
    ];
    for (kind, workers) in PROXIES.map(|kind| (kind, 1)).into_iter().chain([LARGEST[0]]) {
        let server = Server::start(kind, workers, Cpus::Last)?;
        for (name, routes, pause) in loads {
            let _load = Load::with_pause(&server, routes, 60, pause)?;
            let flags = ["record", "-d", "15s", "-p", &server.pid()];
            let mut recorder = Recorder::start(&mut bench.product.capture(&flags, &bench.file))?;
            let gap_s = longest_time_unprobed(&mut recorder).as_secs_f64();
            recorder.finish()?;
            let case = format!("{} with {workers} workers, {name}", kind.name());
            bench.verdicts.median(&format!("{case}, most seconds between bursts"), &[gap_s], 0.0..=2.0);
            let report = bench.product.read(&bench.file)?;
            println!("     {:.1}% probed; {}", 100.0 * number(&report, "/measured_share")?, report["cpu"]);
            bench.verdicts.median(
                &format!("{case}, per cent by our own account"),
                &[100.0 * number(&report, "/cpu/overhead")?],
                0.0..=1.0,
            );
        }
    }
    Ok(())
}

/// Two probes that only count, where a request starts and where it ends.
fn bare_probes(kind: Kind, server: &Server) -> Result<String> {
    let program = std::fs::read_link(format!("/proc/{}/exe", server.pid()))?;
    let symbols: &[&str] = match kind {
        // Only the first two are reached over HTTP/1, and only the last two over HTTP/2.
        Kind::Fl2 => &[
            "*httparse*Request*5parse17h*",
            "*v1*server*HttpSession*3new17h*",
            "*v2*server*invalid_request_authority17h*",
            "*v2*server*HttpSession*write_response_header17h*",
        ],
        _ => &["ngx_http_process_request", "ngx_http_free_request"],
    };
    Ok(symbols
        .iter()
        .map(|symbol| format!("uprobe:{}:{symbol} {{ @hits = count(); }} ", program.display()))
        .collect())
}

/// Returns once the tool is at work.
fn watch(bench: &Bench, tool: Tool, kind: Kind, server: &Server, seconds: u64) -> Result<ToolClock> {
    let worker = server.process.family().last().context("no worker")?.to_string();
    let mut rival = match tool {
        Tool::Default | Tool::EveryRequest | Tool::Uprobes => {
            let budget = if matches!(tool, Tool::Default) { "1%" } else { "off" };
            let flags = [
                "record",
                "--budget",
                budget,
                "-d",
                &format!("{}ms", seconds * 1000 + 300),
                "-p",
                &server.pid(),
            ];
            let mut record = bench.product.capture(&flags, &bench.file);
            let recorder =
                Recorder::start(record.args(matches!(tool, Tool::Uprobes).then_some("--uprobes")))?;
            return Ok(Box::new(move || recorder.process.cpu_ns()));
        }
        Tool::Perf => command("perf"),
        Tool::Bpftrace => command("bpftrace"),
    };
    if matches!(tool, Tool::Perf) {
        rival.args([
            "record",
            "-q",
            "-N",
            "-e",
            "cpu-clock",
            "-F",
            "99",
            "--call-graph",
            "dwarf",
            "-p",
            &worker,
            "-o",
        ]);
        rival.arg(bench.file.with_file_name("perf.data")).args(["sh", "-c", "echo live; exec sleep 60"]);
    } else {
        rival.args([
            "-q",
            "-p",
            &worker,
            "-e",
            &format!("interval:ms:500 {{ print(\"live\"); }} {}", bare_probes(kind, server)?),
        ]);
    }
    let mut running =
        Running::start(rival.stdout(Stdio::piped()).stderr(Stdio::null()), Cpus::Any, libc::SIGKILL)?;
    let first = BufReader::new(running.child.stdout.as_mut().context("no output")?).lines().next();
    first.with_context(|| format!("{rival:?} did not start"))??;
    Ok(Box::new(move || running.cpu_ns()))
}

pub fn by_twins(bench: &mut Bench) -> Result<()> {
    const SECONDS: u64 = 5;
    for kind in PROXIES {
        let twins = Twins::start(kind, 1, &bench.dir)?;
        let found =
            twins.ratios(CHEAPEST, 10, SECONDS, |twin| watch(bench, Tool::Default, kind, twin, SECONDS))?;
        bench.verdicts.interval(&format!("{}, the default mode", kind.name()), &found, Some(1.01));
    }
    Ok(())
}

/// Returns, for each pair, the CPU time of a request with the tool, the tool's own included, divided by that
/// without it.
fn ratios(bench: &Bench, twins: &Twins, kind: Kind, routes: &[(&str, u32)], tool: Tool) -> Result<Vec<f64>> {
    const SECONDS: u64 = 2;
    twins.ratios(routes, 3, SECONDS, |twin| watch(bench, tool, kind, twin, SECONDS))
}

/// Checks what it costs to measure every request.
fn every_request(bench: &mut Bench, kind: Kind) -> Result<()> {
    let mut twins = Twins::start(kind, 1, &bench.dir)?;
    for protocol in [Protocol::Http1, Protocol::Http1OverTls] {
        twins.protocol = protocol;
        for (routes, limit) in [(CHEAPEST, 1.10), (TYPICAL, 1.03)] {
            let found = ratios(bench, &twins, kind, routes, Tool::EveryRequest)?;
            bench.verdicts.median(
                &format!("{}, {} over {protocol:?}", kind.name(), routes[0].0),
                &found,
                0.0..=limit,
            );
        }
    }
    twins.protocol = Protocol::Http2;
    let [_, of_bpftrace, _] = spread(&ratios(bench, &twins, kind, CHEAPEST, Tool::Bpftrace)?);
    let found = ratios(bench, &twins, kind, CHEAPEST, Tool::EveryRequest)?;
    bench.verdicts.median(
        &format!("{}, /ping over HTTP/2, against bpftrace", kind.name()),
        &found,
        0.0..=of_bpftrace,
    );

    twins.protocol = Protocol::Http1;
    for tool in (kind == Kind::Fl1).then_some(Tool::Uprobes).into_iter().chain([Tool::Bpftrace, Tool::Perf]) {
        let [low, median, high] = spread(&ratios(bench, &twins, kind, CHEAPEST, tool)?);
        println!("     {}, /ping with {tool:?}: {median:.3} (runs {low:.3} to {high:.3})", kind.name());
    }
    Ok(())
}

pub fn nginx_beside_rivals(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[RIVALS]).and_then(|()| every_request(bench, Kind::Fl1))
}

pub fn pingora_beside_rivals(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[RIVALS]).and_then(|()| every_request(bench, Kind::Fl2))
}

/// Prints what it costs to measure every request of a server that is followed with no symbols.
pub fn with_no_symbols(bench: &mut Bench) -> Result<()> {
    let program = bench.dir.join("stripped");
    lab::strip(&Kind::Fl2.program().context("the proxy is not built")?, &program)?;
    let pingora = || Setup { program: Some(program.clone()), ..Setup::new(Kind::Fl2, 1, Cpus::Last) }.start();
    let haproxy = || Other::Haproxy.start(1, Cpus::Last);
    for (name, servers) in [("stripped fl2", [pingora()?, pingora()?]), ("HAProxy", [haproxy()?, haproxy()?])]
    {
        let [low, median, high] =
            spread(&ratios(bench, &Twins::of(servers), Kind::Fl2, TYPICAL, Tool::EveryRequest)?);
        println!("     {name}, /api: {median:.3} (runs {low:.3} to {high:.3})");
    }
    Ok(())
}

/// Checks that measuring a request costs about the same with many workers as with one.
pub fn with_many_workers(bench: &mut Bench) -> Result<()> {
    for (kind, workers) in LARGEST {
        let with = |workers| {
            ratios(bench, &Twins::start(kind, workers, &bench.dir)?, kind, CHEAPEST, Tool::EveryRequest)
        };
        let ([_, with_one, _], with_many) = (spread(&with(1)?), with(workers)?);
        let growth: Vec<f64> = with_many.iter().map(|ratio| ratio / with_one).collect();
        bench.verdicts.median(
            &format!("{}, {workers} workers over one ({with_one:.2})", kind.name()),
            &growth,
            0.0..=1.2,
        );
    }
    Ok(())
}
