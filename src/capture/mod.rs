//! The only module that loads BPF or opens perf events.

mod calibrate;
mod counters;
mod experiment;
mod l3_domains;
mod ledger;
mod perf;
mod plan;
mod probes;
mod programs;
mod records;
mod routes;
mod samplers;
mod samples;
mod session;
mod stacks;
mod tables;
mod targets;
mod trial;
mod uprobes;
mod window;

pub use experiment::{Allocations, Evictions, Experimenter, Resctrl, journal};
pub use plan::{Rate, Wanted};
pub use session::{Options, Session};
pub use trial::{Trial, check_host, trial};
