//! What each tool costs a saturated proxy on its cheapest route.

use crate::checks::Bench;
use crate::packages;
use crate::shell::command;
use crate::twins::{ToolClock, Twins};
use crate::verdicts::number;
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Recorder, Running, Server};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

const CHEAPEST: &[(&str, u32)] = &[("/ping", 16)];
const PROXIES: [Kind; 2] = [Kind::Fl1, Kind::Fl2];

#[derive(Clone, Copy, Debug)]
enum Tool {
    Default,
    EveryRequest,
    Perf,
    Bpftrace,
}

/// Checks the overhead that cachelens reports for itself: probe hits, interrupts and context switches, each
/// times its calibrated cost, and its own CPU time.
pub fn by_account(bench: &mut Bench) -> Result<()> {
    for kind in PROXIES {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let _load = Load::start(&server, CHEAPEST, 60)?;
        lab::output(&mut bench.product.capture(&["record", "-d", "30s", "-p", &server.pid()], &bench.file))?;
        let report = bench.product.read(&bench.file)?;
        println!("     {:.1}% probed; {}", 100.0 * number(&report, "/measured_share")?, report["cpu"]);
        bench.verdicts.median(
            &format!("{}, per cent by our own account", kind.name()),
            &[100.0 * number(&report, "/cpu/overhead")?],
            0.0..=1.0,
        );
    }
    Ok(())
}

/// Two probes that only count, where a request starts and where it ends.
fn bare_probes(kind: Kind, server: &Server) -> Result<String> {
    let program = std::fs::read_link(format!("/proc/{}/exe", server.pid()))?;
    let symbols = match kind {
        Kind::Fl2 => ["*httparse*Request*5parse17h*", "*v1*server*HttpSession*3new17h*"],
        _ => ["ngx_http_process_request", "ngx_http_free_request"],
    };
    Ok(symbols
        .map(|symbol| format!("uprobe:{}:{symbol} {{ @hits = count(); }}", program.display()))
        .join(" "))
}

/// Returns once the tool is at work.
fn watch(bench: &Bench, tool: Tool, kind: Kind, server: &Server, seconds: u64) -> Result<ToolClock> {
    let worker = server.process.family().last().context("no worker")?.to_string();
    let mut rival = match tool {
        Tool::Default | Tool::EveryRequest => {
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
            let recorder = Recorder::start(&mut bench.product.capture(&flags, &bench.file))?;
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

/// Returns, for each pair, the CPU time of a request with the tool, the tool's own included, divided by that
/// without it.
fn ratios(bench: &Bench, tool: Tool, kind: Kind, pairs: usize, seconds: u64) -> Result<Vec<f64>> {
    Twins::start(kind, &bench.dir)?
        .ratios(CHEAPEST, pairs, seconds, |twin| watch(bench, tool, kind, twin, seconds))
}

pub fn by_twins(bench: &mut Bench) -> Result<()> {
    for kind in PROXIES {
        let found = ratios(bench, Tool::Default, kind, 10, 5)?;
        bench.verdicts.interval(&format!("{}, the default mode", kind.name()), &found, Some(1.02));
    }
    Ok(())
}

pub fn beside_rivals(bench: &mut Bench) -> Result<()> {
    packages::ensure(&[&["linux-perf", "bpftrace"]])?;
    for kind in PROXIES {
        for (tool, limit) in [(Tool::EveryRequest, Some(1.25)), (Tool::Bpftrace, None), (Tool::Perf, None)] {
            let found = ratios(bench, tool, kind, 4, 2)?;
            bench.verdicts.interval(&format!("{}, {tool:?}", kind.name()), &found, limit);
        }
    }
    Ok(())
}
