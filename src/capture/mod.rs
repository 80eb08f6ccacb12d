//! Measures running processes and turns the measurements into the batches of a recording. This is the only
//! module that loads BPF or opens perf events.
//!
//! `Recorder` is the entry point. It drives a `Session`, which owns all that is attached to the host and to
//! the target (the processes being profiled).

mod calibrate;
mod contention;
mod counters;
mod experiment;
mod governor;
mod hooks;
mod in_flight;
mod l3_domains;
mod ledger;
mod links;
mod multi_attach;
mod peers;
mod perf;
mod placement;
mod plan;
mod preview;
mod probe_cost;
mod probes;
mod programs;
mod recorder;
mod records;
#[cfg(feature = "bench")]
pub mod replay;
mod rings;
mod routes;
mod rule_encoding;
mod samplers;
mod samples;
mod session;
mod site_encoding;
mod slowest;
mod stacks;
mod stall_watch;
mod stalls;
mod standings;
mod tables;
mod targets;
mod trial;
mod uprobes;
mod workers;

pub use experiment::{
    Allocations, Allowance, Disturbance, Evictions, Experimenter, Resctrl, Watcher, check_watchpoints,
    journal,
};
pub use plan::{CacheWork, EventOptions, Rate};
pub use preview::{Following, preview};
pub use recorder::{Recorder, Step};
pub use routes::RouteOptions;
pub use session::Options;
pub use trial::{Trial, trial};
