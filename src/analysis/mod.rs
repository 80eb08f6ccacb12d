//! Computes results from recordings, and from the TOML profiles that describe hosts and proxies.
//!
//! Everything here is a pure function, so it needs no privilege. The structs are the JSON that commands
//! print.

mod blame;
mod breakdown;
mod cache;
pub mod compare;
mod costs;
mod coverage;
mod difference;
mod functions;
mod group;
mod host;
mod interrupts;
mod latency;
mod live;
pub mod load;
mod memory;
pub mod outliers;
mod peers;
mod pool;
mod profile;
mod recording;
mod reliability;
mod report;
mod sentence;
mod stall;
pub mod statistics;
mod workers;

pub use blame::{Culprit, Hotspot};
pub use breakdown::{CpuPart, Work};
pub use cache::{
    Basis, ContendedLine, DataCost, Finding, GenerationCost, MissCostSource, Sensitivity, WatchProgress,
    WatchSummary, answers,
};
pub use costs::RouteCost;
pub use coverage::CpuAccount;
pub use coverage::EventStatus;
pub use difference::{Extent, NormalisedBy, Scale, TimeRange};
pub use functions::FunctionCost;
pub use group::Group;
pub use host::{Departure, HostReport, Memory};
pub use latency::{Bottleneck, Outlasted, Slow};
pub use live::Live;
pub use memory::Loads;
pub use peers::SlowPeer;
pub use pool::Pool;
pub use profile::{Filter, Profile, Trace, Weight};
pub use recording::RecordingReport;
pub use reliability::Counts;
pub use report::{Report, ReportBuilder};
pub use stall::{StallReport, WorstStalls};
pub use workers::Worker;
