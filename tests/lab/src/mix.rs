//! Starts a proxy whose route `/mix` reads several kinds of planted data.

use crate::{Cpus, Kind, Setup};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    /// An array of which each worker has its own.
    Private,
    /// One array for all: in NGINX the shared zone `planted`, and in Pingora a block of the heap.
    Shared,
    /// In NGINX, an array that the workers still share from their fork.
    Forked,
    /// In NGINX, each worker's small Lua tables.
    Tables,
    /// In NGINX, each worker's long Lua string.
    Strings,
    /// In Pingora, blocks of about 4 KiB.
    Blocks,
    /// In Pingora, the variable `TABLE`, of 1 MiB at most.
    Static,
    /// One counter, to which every worker adds in place of each look-up.
    Counter,
    /// In Pingora, a counter for each thread, all in one cache line.
    Neighbours,
}

#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub data: Data,
    pub mib: f64,
    /// The lines that a request reads, at random.
    pub look_ups: u32,
}

impl Part {
    pub const ROUTE: &[(&str, u32)] = &[("/mix", 16)];

    pub const fn new(data: Data, mib: f64, look_ups: u32) -> Part {
        Part { data, mib, look_ups }
    }

    pub fn bytes(self) -> f64 {
        (self.mib * 16_384.0).floor() * 64.0
    }
}

impl Setup {
    pub fn with_mix(kind: Kind, workers: usize, cpus: Cpus, parts: &[Part]) -> Setup {
        let spec = |part: &Part| format!("{:?}:{}:{}", part.data, part.bytes(), part.look_ups).to_lowercase();
        let wrapper = vec!["env".into(), format!("MIX={}", Vec::from_iter(parts.iter().map(spec)).join(","))];
        Setup { wrapper, ..Setup::new(kind, workers, cpus) }
    }
}
