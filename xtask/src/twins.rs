//! Measures what a tool costs a saturated proxy.
//!
//! A shared host's speed drifts by far more than 1%. So two copies of the proxy share one CPU, where the
//! scheduler interleaves them every few milliseconds. One is watched in the first half of a pair, and the
//! other in the second.

use anyhow::{Context, Result};
use lab::{Cpus, Key, Kind, Load, Protocol, Server, Setup};
use std::path::Path;

/// Returns the CPU time that a running tool has used itself, in nanoseconds. Dropping the closure stops the
/// tool.
pub type ToolClock = Box<dyn Fn() -> u64>;

pub struct Twins {
    servers: [Server; 2],
    pub protocol: Protocol,
}

impl Twins {
    /// bpftrace probes every process of a program, so each twin gets a copy of its own in `dir`.
    pub fn start(kind: Kind, workers: usize, dir: &Path) -> Result<Twins> {
        let twin = |name: &str| {
            std::fs::copy(kind.program().context("the proxy is not built")?, dir.join(name))?;
            let (program, tls) = (Some(dir.join(name)), Some(Key::Ecdsa));
            Setup { program, tls, ..Setup::new(kind, workers, Cpus::Last) }.start()
        };
        Ok(Twins::of([twin("first")?, twin("second")?]))
    }

    /// The two servers must have the last CPU.
    pub fn of(servers: [Server; 2]) -> Twins {
        Twins { servers, protocol: Protocol::Http1 }
    }

    pub fn both(&self) -> &[Server; 2] {
        &self.servers
    }

    /// Returns, for each pair, the CPU time of a request with the tool divided by that without it.
    pub fn ratios(
        &self,
        routes: &[(&str, u32)],
        pairs: usize,
        seconds: u64,
        start_tool: impl Fn(&Server) -> Result<ToolClock>,
    ) -> Result<Vec<f64>> {
        let [first, second] = self.both();
        let load = |twin: &Server, seconds| Load::over(self.protocol, twin, routes, seconds);
        self.both().iter().try_for_each(|twin| load(twin, 1)?.finish().map(drop))?;
        let half = |watched: &Server, other: &Server| -> Result<f64> {
            // The tool starts on a proxy that is serving, as it would on a live host.
            let earlier_load = load(watched, 60)?;
            let tool_ns = start_tool(watched)?;
            drop(earlier_load);
            let clocks = || [watched.process.cpu_ns() + tool_ns(), other.process.cpu_ns()];
            let before = clocks();
            let loads = [load(watched, seconds)?, load(other, seconds)?];
            let [ours, theirs] = loads.map(|load| load.finish().map(|totals| totals.values().sum::<u64>()));
            let (requests, after) = ([ours?, theirs?], clocks());
            let each = |side: usize| (after[side] - before[side]) as f64 / requests[side] as f64;
            Ok(each(0) / each(1))
        };
        (0..pairs).map(|_| Ok((half(first, second)? * half(second, first)?).sqrt())).collect()
    }
}
