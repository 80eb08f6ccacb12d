//! A host with two L3 domains, which is made by covering the files that describe the caches of two CPUs.

use crate::support::{Desk, counts, number};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Recorder, Server};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

crate::scenarios! {
    no_cache_line_is_written_from_two_domains: [Alone, Root, Pingora, Namespaces, TwoCpus, Caches],
    records_from_two_rings_are_all_read: [Alone, Root, Nginx, Namespaces, TwoCpus, Caches],
}

const CACHE_LINE_BYTES: usize = 64;
/// The shared maps whose every entry is written only for one thread, one async task or one connection.
const KEYED_BY_TASK: [&str; 3] = ["cl_workers", "cl_requests", "cl_last_reads"];
const TRAFFIC: &[(&str, u32)] = &[("/ping", 4), ("/api", 4), ("/slow", 4)];

fn record_with_two_domains(desk: &Desk, flags: &str) -> Result<Recorder> {
    let cover = "for cpu in 0 1; do echo $cpu > cpu$cpu; for name in id shared_cpu_list; do
        mount --bind cpu$cpu /sys/devices/system/cpu/cpu$cpu/cache/index3/$name; done; done";
    Recorder::start(&mut desk.after("unshare -m", cover, &format!("record -d 10m -o a.clens {flags}")))
}

fn maps_of(pid: u32) -> Result<Vec<MapHandle>> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fdinfo"))?.flatten();
    let id_in =
        |text: String| text.lines().find_map(|line| line.strip_prefix("map_id:")?.trim().parse().ok());
    let ids: BTreeSet<u32> =
        descriptors.filter_map(|entry| id_in(std::fs::read_to_string(entry.path()).ok()?)).collect();
    Ok(ids.into_iter().map(MapHandle::from_map_id).collect::<Result<_, _>>()?)
}

/// A cache line, by its map's name, its entry's key, and its place in that entry.
type Line = (String, Vec<u8>, usize);

/// The contents of the maps that all CPUs share. The kernel divides the other types by CPU or by thread.
fn shared_lines(maps: &[MapHandle]) -> BTreeMap<Line, Vec<u8>> {
    let mut lines = BTreeMap::new();
    for map in maps.iter().filter(|map| matches!(map.map_type(), MapType::Array | MapType::Hash)) {
        let name = map.name().to_string_lossy();
        // The unwind tables are large, and BPF only reads them.
        if KEYED_BY_TASK.contains(&&*name) || ["cl_rows", "cl_rules"].contains(&&*name) {
            continue;
        }
        for key in map.keys() {
            let value = map.lookup(&key, MapFlags::ANY).ok().flatten().unwrap_or_default();
            let used = value
                .chunks(CACHE_LINE_BYTES)
                .enumerate()
                .filter(|(_, line)| line.iter().any(|&byte| byte != 0));
            lines.extend(used.map(|(place, line)| ((name.to_string(), key.clone(), place), line.to_vec())));
        }
    }
    lines
}

/// Moves the proxy to one CPU, and returns the lines that change while it serves there.
fn lines_written_from(cpu: &str, server: &Server, maps: &[MapHandle]) -> Result<BTreeSet<Line>> {
    for pid in server.process.family() {
        lab::output(std::process::Command::new("taskset").args(["-acp", cpu, &pid.to_string()]))?;
    }
    let (before, mut written) = (shared_lines(maps), BTreeSet::new());
    for _ in 0..4 {
        std::thread::sleep(Duration::from_millis(50));
        let changed = shared_lines(maps).into_iter().filter(|(line, bytes)| before.get(line) != Some(bytes));
        written.extend(changed.map(|(line, _)| line));
    }
    Ok(written)
}

fn no_cache_line_is_written_from_two_domains(desk: &Desk) -> Result<()> {
    for (kind, flags) in [(Kind::Fl1, ""), (Kind::Fl2, ""), (Kind::Fl2, "--uprobes")] {
        let server = Server::start(kind, 1, Cpus::Last)?;
        let _load = Load::start(&server, TRAFFIC, 120)?;
        // This budget keeps one burst going, so requests are counted in flight.
        let mut recorder =
            record_with_two_domains(desk, &format!("--force --budget 100% {flags} -p {}", server.pid()))?;
        std::thread::sleep(Duration::from_millis(300));
        // Once our own process is stopped, every change is BPF's.
        recorder.process.signal(libc::SIGSTOP);
        let maps = maps_of(recorder.process.pid())?;
        let [first, second] = ["0", "1"].map(|cpu| lines_written_from(cpu, &server, &maps));
        recorder.process.signal(libc::SIGCONT);
        recorder.stop()?;
        let (first, second) = (first?, second?);
        for lines in [&first, &second] {
            let names: BTreeSet<&str> = lines.iter().map(|(name, ..)| name.as_str()).collect();
            assert!(
                names.contains("cl_histograms") && names.iter().any(|name| name.ends_with(".bss")),
                "{names:?}"
            );
        }
        assert_eq!(Vec::from_iter(first.intersection(&second)), Vec::<&Line>::new(), "{kind:?} {flags}");
        assert_eq!(maps.iter().filter(|map| map.map_type() == MapType::RingBuf).count(), 2);
    }
    Ok(())
}

fn records_from_two_rings_are_all_read(desk: &Desk) -> Result<()> {
    let mut server = Server::start(Kind::Fl1, 2, Cpus::Any)?;
    let recorder = record_with_two_domains(desk, &format!("--budget off -F 999 -p {}", server.pid()))?;
    server.reload(|http| http)?;
    let served = Load::run(&server, &[("/api", 16)], 2)?["/api"];
    std::thread::sleep(Duration::from_millis(200));
    recorder.stop()?;
    let report = desk.report("a.clens")?;
    let (_, counted) = *counts(&report).first().context("no requests")?;
    // wrk leaves out the requests that are in flight when it stops.
    assert!((served..=served + 16).contains(&counted), "{counted} against {served}");
    assert!(number(&report["stacks"]["complete"]) > 0.98, "{}", report["stacks"]);
    assert!(desk.folded("a.clens --route /api")?.weight("") > 0.5 * desk.folded("a.clens")?.weight(""));
    Ok(())
}
