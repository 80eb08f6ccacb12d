//! Results as people and other tools read them. Text from a target or a user stays text in each format.
//!
//! `report`, `compare`, `host` and `outliers` each turn a result into a `Document`, which any format can draw.

pub mod compare;
mod document;
pub mod flamegraph;
pub mod host;
pub mod junit;
pub mod outliers;
pub mod pprof;
pub mod prometheus;
pub mod report;
mod text;
pub mod top;
mod words;

pub use document::Table;
pub use text::{printable, printable_lines};
