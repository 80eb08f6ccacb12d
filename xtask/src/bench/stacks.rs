//! Stack sampling beside `perf record --call-graph dwarf`, at the same rate, in interleaved runs.

use crate::checks::Bench;
use crate::packages;
use crate::shell::{command, heading};
use crate::verdicts::number;
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server, output};
use std::time::Instant;

const RUNS: usize = 3;
const SECONDS: &str = "10";
const HZ: &str = "999";

fn seconds(work: impl FnOnce() -> Result<String>) -> Result<f64> {
    let start = Instant::now();
    work().map(|_| start.elapsed().as_secs_f64())
}

pub fn compare(Bench { product, file: ours, verdicts, .. }: &mut Bench) -> Result<()> {
    packages::ensure(&[&["linux-perf"]])?;
    let (ours, theirs) = (&*ours, ours.with_file_name("perf.data"));
    for kind in [Kind::Fl1, Kind::Fl2] {
        heading(kind.name());
        let server = Server::start(kind, 1, Cpus::Last)?;
        let pids = server.process.family().iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let (mut smaller, mut sooner, mut micros) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..RUNS {
            let load = Load::start(&server, super::MIXED, 60)?;
            output(
                &mut product
                    .capture(&["record", "--budget", "off", "-F", HZ, "-d", SECONDS, "-p", &pids], ours),
            )?;
            let perf = [
                "record",
                "-q",
                "-N",
                "-e",
                "cpu-clock",
                "--call-graph",
                "dwarf",
                "-F",
                HZ,
                "-p",
                &pids,
                "-o",
            ];
            output(command("perf").args(perf).arg(&theirs).args(["sleep", SECONDS]))?;
            drop(load);

            let our_time = seconds(|| {
                output(product.as_user(&["flamegraph", "-o"]).arg(ours.with_extension("svg")).arg(ours))
            })?;
            // This times only the first of perf's three steps to a picture, so it flatters perf.
            let their_time = seconds(|| {
                output(command("sh").args(["-c", "perf script -i \"$0\" >/dev/null"]).arg(&theirs))
            })?;
            let (our_bytes, their_bytes) = (ours.metadata()?.len() as f64, theirs.metadata()?.len() as f64);
            eprintln!(
                "ours {:.0} kB and {our_time:.2} s; perf's {:.0} kB and {their_time:.2} s",
                our_bytes / 1e3,
                their_bytes / 1e3
            );
            let report = product.read(ours)?;
            smaller.push(their_bytes / our_bytes);
            sooner.push(their_time / our_time);
            micros.push(number(&report, "/cpu/sampling_ns")? / number(&report, "/events/0/samples")? / 1e3);
        }
        verdicts.median(&format!("{} file, times smaller", kind.name()), &smaller, 100.0..=f64::INFINITY);
        verdicts.median(&format!("{} picture, times sooner", kind.name()), &sooner, 5.0..=f64::INFINITY);
        verdicts.median(&format!("{} µs in BPF for a sample", kind.name()), &micros, 0.0..=15.0);
    }
    Ok(())
}
