//! Lists the reasons for which a cache experiment can be inconclusive, each with its message to the user.
//!
//! A *round* is one eviction, or one cycle through resctrl's allocations. The *canary* is a buffer of the
//! profiler's own, which is timed after each eviction to show that the eviction worked. A cache line is
//! *watched* while hardware watchpoints wait for the target to touch it.

use crate::analysis::sentence::serialize_as_display;
use crate::model::Estimate;
use crate::model::units::bytes;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    TooFewRounds { used: usize, needed: usize },
    NotEvicted { evictions: usize },
    TargetRan { evictions: usize },
    Moved { evictions: usize },
    Unsettled { steps: usize },
    TooFewRequests,
    ReachedLatencyLimit,
    NoCurveFits,
    TooFewLines { watched: usize, needed: usize },
    TooFewTouches { touched: usize, watched: usize },
    SizeUnknown { working_set_bytes: Estimate },
    UnlistedMemory { size_bytes: f64 },
}

serialize_as_display!(Doubt);

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&match *self {
            Doubt::TooFewRounds { used, needed } => format!("only {used} rounds were usable, and {needed} are needed; run for longer with -d"),
            Doubt::NotEvicted { evictions } => format!("{evictions} evictions left the canary in cache, so they prove nothing; try a larger --sweep"),
            Doubt::TargetRan { evictions } => format!("the target ran in the middle of {evictions} evictions; it must not have real-time priority"),
            Doubt::Moved { evictions } => format!("the target left its L3 domain at {evictions} evictions; pin it, or use --all-domains"),
            Doubt::Unsettled { steps } => format!("the target's occupancy of L3 did not settle at {steps} steps; use --method evict"),
            Doubt::TooFewRequests => "too few requests came in each round; send the target more traffic".into(),
            Doubt::ReachedLatencyLimit => "it stopped early at --max-latency; raise that, or take load off the host".into(),
            Doubt::NoCurveFits => "no curve fits the rounds".into(),
            Doubt::TooFewLines { watched, needed } => format!("only {watched} lines were watched, and {needed} are needed; run for longer with -d"),
            Doubt::TooFewTouches { touched, watched } => format!("only {touched} of {watched} watched lines were touched; run for longer with -d, or add traffic"),
            Doubt::SizeUnknown { working_set_bytes: size } => format!(
                "its working set could be anything from {} to {}; run for longer with -d, or raise --max-overhead",
                bytes(size.low),
                bytes(size.high)
            ),
            Doubt::UnlistedMemory { size_bytes } => format!("{} of its memory is in mappings too large and sparse to sample", bytes(size_bytes)),
        })
    }
}
