//! Two shards with a simulated fleet: what a host's day takes to store, and how queries grow with the hosts.

use crate::checks::Bench;
use crate::packages;
use crate::shell::{self, cargo};
use crate::verdicts::number;
use anyhow::Result;
use lab::{Cpus, Kind, Load, Server, Shard};
use serde_json::Value;
use std::time::Instant;

const SIZES: [u32; 2] = [200, 2000];
/// A simulated recording stands for five minutes.
const RECORDINGS_A_DAY: f64 = 288.0;

pub fn measure(bench: &mut Bench) -> Result<()> {
    packages::unpack_servers()?;
    {
        // A tenth of the samples is as many as five minutes of one core give at 12 Hz.
        let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
        let _load = Load::start(&server, super::MIXED, 60)?;
        lab::output(&mut bench.product.capture(
            &["record", "--budget", "off", "-F", "2400", "-d", "15s", "-p", &server.pid()],
            &bench.file,
        ))?;
    }
    let shards = Shard::cluster(2)?;
    let run = |hosts: u32, line: &str| {
        let mut command = bench.product.as_user(&["fleet"]);
        let start = Instant::now();
        let said = lab::output(command.args(line.split(' ')).args([
            "--url",
            &shards[0].url(),
            "--database",
            &format!("of{hosts}"),
        ]))?;
        anyhow::Ok((start.elapsed().as_secs_f64(), said))
    };
    for hosts in SIZES {
        let dir = bench.file.with_file_name("fleet");
        let _ = std::fs::remove_dir_all(&dir);
        std::fs::create_dir_all(&dir)?;
        shell::run(
            cargo(&[
                "bench",
                "-q",
                "--locked",
                "--profile",
                "dev",
                "--features",
                "bench",
                "--bench",
                "simulate",
                "--",
                &hosts.to_string(),
            ])
            .arg(&bench.file)
            .arg(&dir),
        )?;
        run(hosts, &format!("init --cluster lab --url {}", shards[1].url()))?;
        let seconds = run(hosts, &format!("push {}", dir.display()))?.0;
        let mut bytes = [0.0; 2];
        for shard in &shards {
            ["recordings", "sums", "samples", "stacks"].iter().try_for_each(|table| {
                shard.ask(&format!("OPTIMIZE TABLE of{hosts}.{table}_local FINAL")).map(drop)
            })?;
            for (sum, tables) in bytes.iter_mut().zip(["!=", "="]) {
                *sum += shard.ask(&format!("SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND database = 'of{hosts}' AND table {tables} 'stacks_local'"))?.parse::<f64>()?;
            }
        }
        let each = bytes[0] / f64::from(hosts) * RECORDINGS_A_DAY;
        println!(
            "     {hosts} simulated hosts: pushed in {seconds:.1} s; {:.2} MB for a host's day, and {:.2} MB of stacks for all",
            each / 1e6,
            bytes[1] / 1e6
        );
    }
    let mut growths = Vec::new();
    for query in ["report --json", "outliers --json"] {
        let pairs = (0..5)
            .map(|_| Ok([run(SIZES[0], query)?.0, run(SIZES[1], query)?.0]))
            .collect::<Result<Vec<_>>>()?;
        println!("     {query}, in seconds at {SIZES:?} hosts: {pairs:.2?}");
        growths.push((query, pairs.iter().map(|[small, large]| large / small).collect::<Vec<_>>()));
    }
    let found: Value = serde_json::from_str(&run(SIZES[1], "outliers --json")?.1)?;
    println!("{}", run(SIZES[1], "outliers")?.1);
    growths.iter().for_each(|(query, ratios)| {
        bench.verdicts.median(&format!("{query}, on ten times the hosts"), ratios, 0.0..=10.0)
    });
    let vendor = &found["fleets"][0]["groups"][0];
    bench.verdicts.mostly(
        "the planted vendor and setting are named",
        [vendor["value"] == "simulated-c" && vendor["set_apart_by"][0]["label"] == "fabric_mhz"],
    );
    bench.verdicts.median("its planted excess of 7%", &[number(vendor, "/ratio/value")?], 1.06..=1.08);
    Ok(())
}
