//! `cachelens sensitivity`, on programs whose answer is planted or can be simulated.

mod cachegrind;
pub mod costs;
pub mod data;
pub mod findings;
pub mod growth;
pub mod harm;
mod lru;
pub mod misses;
mod programs;
pub mod sharing;
pub mod sizes;

use crate::checks::Bench;
use anyhow::Result;
use lab::{Cpus, Hot, Kind, Load, Part, Server, Setup};
use serde_json::Value;
use std::path::PathBuf;

const PROXIES: [Kind; 2] = [Kind::Fl1, Kind::Fl2];
const MIB: f64 = 1024.0 * 1024.0;
const WATCH: &[&str] = &["--method", "watch", "-d", "60s"];
const AUTO: &[&str] = &["--yes", "-d", "60s"];
/// Small sizes are touched more often, so they need less time for the same precision.
const BRIEF_WATCH: &[&str] = &["--method", "watch", "-d", "30s"];
/// Dividing a working set takes more touches than sizing it, so the watch does not rest.
const TIRELESS_WATCH: &[&str] = &["--method", "watch", "--max-overhead", "off", "-d", "60s"];
/// The load must outlast the longest run.
const LOAD_SECONDS: u64 = 120;

/// One run, as the report's entry for its recording. A figure that it lacks is NaN, which passes no check.
struct Run(Value);

impl Run {
    /// The recording is kept under `name`, so that a miss can be looked into.
    fn of(bench: &Bench, name: &str, pid: u32, flags: &[&str]) -> Result<Run> {
        let file = Run::file(bench, name);
        lab::output(bench.product.capture(&["sensitivity", "-p", &pid.to_string()], &file).args(flags))?;
        Ok(Run(bench.product.read(&file)?))
    }

    fn file(bench: &Bench, name: &str) -> PathBuf {
        bench.dir.join(format!("{}.clens", name.to_lowercase().replace(' ', "-")))
    }

    /// A run on a new proxy that serves these parts, with all of its workers on one CPU.
    fn of_mix(bench: &Bench, name: &str, kind: Kind, workers: usize, parts: &[Part]) -> Result<Run> {
        let server = Setup::with_mix(kind, workers, Cpus::Last, parts).start()?;
        let _load = Load::start(&server, Part::ROUTE, LOAD_SECONDS)?;
        Run::of(bench, name, server.process.pid(), TIRELESS_WATCH)
    }

    fn found(&self) -> &Value {
        &self.0["sensitivity"]
    }

    fn number(&self, pointer: &str) -> f64 {
        self.found().pointer(pointer).and_then(Value::as_f64).unwrap_or(f64::NAN)
    }

    fn seconds(&self) -> f64 {
        self.0["duration_ns"].as_f64().unwrap_or(f64::NAN) / 1e9
    }

    /// The working set in bytes. `end` is `value`, `low` or `high`.
    fn size(&self, end: &str) -> f64 {
        self.number(&format!("/working_set_bytes/{end}"))
    }

    /// A figure of the curve, between its two nearest points.
    fn curve_at(&self, bytes: f64, figure: &str, end: &str) -> f64 {
        let point = |point: &Value| point["cache_bytes"].as_f64().zip(point[figure][end].as_f64());
        let points: Vec<_> =
            self.found()["curve"].as_array().into_iter().flatten().filter_map(point).collect();
        match points.windows(2).find(|pair| pair[1].0 >= bytes) {
            Some(&[(x0, y0), (x1, y1)]) => y0 + (y1 - y0) * (bytes - x0) / (x1 - x0),
            _ => f64::NAN,
        }
    }
}

/// A new proxy with one worker, and its hot data.
struct Planted {
    server: Server,
    name: String,
    bytes: f64,
}

impl Planted {
    fn start(kind: Kind, hot: Hot) -> Result<Planted> {
        let server = Server::start(kind, 1, Cpus::Last)?;
        Ok(Planted { name: format!("{} {hot}", kind.name()), bytes: hot.plant(&server)?, server })
    }

    /// `label` tells its recording from those of the other runs.
    fn run(&self, bench: &Bench, label: &str, flags: &[&str]) -> Result<Run> {
        Run::of(bench, &format!("{} {label}", self.name), self.server.process.pid(), flags)
    }

    fn run_saturated(&self, bench: &Bench, label: &str, flags: &[&str]) -> Result<Run> {
        let _load = Load::start(&self.server, Hot::ROUTE, LOAD_SECONDS)?;
        self.run(bench, label, flags)
    }
}
