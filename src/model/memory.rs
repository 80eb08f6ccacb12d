//! Holds what the PMU reports about memory: where loads were served from, stalled cycles, and L3 traffic.

use super::units::serde_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where a load was served from, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    L1,
    /// A line fill buffer: the load joined a miss that was already in flight.
    Lfb,
    L2,
    L3,
    /// The L3, or another core's cache in the same core complex (CCX). Zen 2 and Zen 3 do not tell the two
    /// apart.
    L3OrCcx,
    /// A cache in another core complex of the same NUMA node.
    OtherCcx,
    /// A cache in another NUMA node.
    FarCache,
    Dram,
    /// The memory of another NUMA node.
    FarDram,
    /// I/O, uncached, persistent or CXL memory.
    Other,
}

impl Source {
    /// The source's name as a JSON key.
    pub fn name(self) -> String {
        serde_name(self)
    }
}

/// What one sample knows of a memory access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Access {
    pub address: Option<u64>,
    /// The latency in cycles. Only loads have one.
    pub latency: Option<u32>,
    pub source: Option<Source>,
    /// The index, in the recording's `regions`, of the name of the mapping that holds the address.
    pub region: Option<u32>,
}

/// A CPU's formula for the share of cycles stalled on memory: the product of the counts of the `multiply`
/// events, divided by that of the `divide` events and by `slots`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StallFormula {
    pub multiply: Vec<String>,
    pub divide: Vec<String>,
    /// The pipeline slots per cycle, for a formula that counts slots and not cycles.
    pub slots: Option<u32>,
}

impl StallFormula {
    /// Evaluates the formula, given a function from an event's name to its count.
    pub fn share(&self, count: impl Fn(&str) -> Option<f64>) -> Option<f64> {
        let product = |names: &[String]| names.iter().map(|name| count(name)).product::<Option<f64>>();
        let share = product(&self.multiply)? / product(&self.divide)? / f64::from(self.slots.unwrap_or(1));
        share.is_finite().then(|| share.min(1.0))
    }
}

/// The traffic of one L3 cache in about a second, from every process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct L3Traffic {
    pub accesses: u64,
    pub misses: u64,
    /// The total latency of `timed_misses`, in the recording's `l3_latency_unit`.
    pub latency: u64,
    /// The number of misses whose latency the hardware measured.
    pub timed_misses: u64,
}
