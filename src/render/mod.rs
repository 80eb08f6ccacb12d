//! Results as people and other tools read them. Text from a target or a user stays text in each format.

mod cache;
mod chart;
pub mod compare;
mod finding;
pub mod flamegraph;
pub mod host;
pub mod html;
pub mod junit;
mod latency;
pub mod outliers;
mod page;
pub mod pprof;
pub mod prometheus;
mod samples;
mod sentences;
mod table;
pub mod terminal;
mod text;
pub mod top;
mod view;

pub use table::Table;
pub use text::{printable, printable_lines};
