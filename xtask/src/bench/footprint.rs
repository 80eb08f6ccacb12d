//! How soon cachelens is at work, and how much memory it keeps.

use crate::checks::Bench;
use anyhow::Result;
use lab::{Cpus, Kind, Load, Recorder, Server};
use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

const MINUTES: u64 = 10;

pub fn startup(bench: &mut Bench) -> Result<()> {
    let server = Server::start(Kind::Fl1, 2, Cpus::Any)?;
    let _load = Load::start(&server, super::MIXED, 60)?;
    let once = |_| {
        let start = Instant::now();
        let _recorder =
            Recorder::start(&mut bench.product.capture(&["record", "-p", &server.pid()], &bench.file))?;
        Ok(start.elapsed().as_secs_f64())
    };
    let seconds = (0..5).map(once).collect::<Result<Vec<_>>>()?;
    bench.verdicts.median("seconds until the probes are live on a saturated NGINX", &seconds, 0.0..=1.0);
    Ok(())
}

fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// Resident memory and BPF maps. A map that is also mapped counts twice.
fn megabytes(pid: u32) -> Result<f64> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo"))?
        .flatten()
        .filter_map(|entry| fs::read_to_string(entry.path()).ok());
    let maps: BTreeMap<u64, f64> = descriptors
        .filter_map(|text| Some((field(&text, "map_id:")? as u64, field(&text, "memlock:")?)))
        .collect();
    let resident =
        field(&fs::read_to_string(format!("/proc/{pid}/status"))?, "VmRSS:").unwrap_or(f64::NAN) * 1024.0;
    Ok((resident + maps.values().sum::<f64>()) / 1e6)
}

pub fn with_many_workers(bench: &mut Bench) -> Result<()> {
    for (kind, workers) in super::overhead::LARGEST {
        let server = Server::start(kind, workers, Cpus::Last)?;
        let _load = Load::start(&server, &[("/ping", 400)], 120)?;
        let once = |_| {
            let flags = ["record", "--budget", "off", "-p", &server.pid()];
            let started = Instant::now();
            let recorder = Recorder::start(&mut bench.product.capture(&flags, &bench.file))?;
            let live_s = started.elapsed().as_secs_f64();
            std::thread::sleep(Duration::from_secs(2));
            let (size, stopped) = (megabytes(recorder.process.pid())?, Instant::now());
            recorder.stop()?;
            Ok([live_s, stopped.elapsed().as_secs_f64(), size])
        };
        let runs = (0..3).map(once).collect::<Result<Vec<_>>>()?;
        for (index, (what, limit)) in
            [("seconds until live", 2.0), ("seconds to exit", 2.0), ("MB", 150.0)].into_iter().enumerate()
        {
            let values: Vec<f64> = runs.iter().map(|run| run[index]).collect();
            bench.verdicts.median(
                &format!("{} with {workers} workers, {what}", kind.name()),
                &values,
                0.0..=limit,
            );
        }
    }
    Ok(())
}

pub fn memory(bench: &mut Bench) -> Result<()> {
    let mut runs = Vec::new();
    for kind in [Kind::Fl1, Kind::Fl2] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let load = Load::start(&server, super::MIXED, 60 * MINUTES + 60)?;
        let file = bench.file.with_file_name(format!("{}.clens", kind.name()));
        let recorder = Recorder::start(
            &mut bench.product.capture(&["record", "-d", "11m", "-p", &server.pid()], &file),
        )?;
        runs.push((kind, recorder, Vec::new(), load, server));
    }
    for _ in 0..MINUTES {
        std::thread::sleep(Duration::from_secs(60));
        for (_, recorder, sizes, ..) in &mut runs {
            sizes.push(megabytes(recorder.process.pid())?);
        }
    }
    for (kind, _, sizes, ..) in &runs {
        println!("     {}, each minute: {sizes:.1?}", kind.name());
        bench.verdicts.median(
            &format!("{}, the most MB", kind.name()),
            &[sizes.iter().copied().fold(0.0, f64::max)],
            0.0..=100.0,
        );
        bench.verdicts.median(
            &format!("{}, the last minute over the second", kind.name()),
            &[sizes[sizes.len() - 1] / sizes[1]],
            0.0..=1.05,
        );
    }
    Ok(())
}
