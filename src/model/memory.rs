//! What the hardware says about memory.

use super::units::serde_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where a load was served from, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    L1,
    /// It joined a miss that was already in flight.
    Lfb,
    L2,
    L3,
    /// Zen 2 and Zen 3 do not tell the two apart.
    L3OrCcx,
    OtherCcx,
    FarCache,
    Dram,
    FarDram,
    /// I/O, uncached, persistent or CXL memory.
    Other,
}

impl Source {
    /// The JSON key.
    pub fn name(self) -> String {
        serde_name(self)
    }
}

/// What one sample knows of a memory access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Access {
    pub address: Option<u64>,
    /// The latency in cycles. Only loads have one.
    pub latency: Option<u32>,
    pub source: Option<Source>,
    /// The index of the name of the mapping that holds the address.
    pub region: Option<u32>,
}

/// The share of cycles stalled on memory: the product of some events over that of others, and over `slots`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StallFormula {
    pub multiply: Vec<String>,
    pub divide: Vec<String>,
    pub slots: Option<u32>,
}

impl StallFormula {
    pub fn share(&self, count: impl Fn(&str) -> Option<f64>) -> Option<f64> {
        let product = |names: &[String]| names.iter().map(|name| count(name)).product::<Option<f64>>();
        let share = product(&self.multiply)? / product(&self.divide)? / f64::from(self.slots.unwrap_or(1));
        share.is_finite().then(|| share.min(1.0))
    }
}

/// One L3 domain's traffic in one window, from every process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct L3Traffic {
    pub accesses: u64,
    pub misses: u64,
    /// The total latency of `timed_misses`, in the recording's `l3_latency_unit`.
    pub latency: u64,
    pub timed_misses: u64,
}
