//! Formats results for people and for other tools. Each format escapes text that comes from the profiled
//! program or the user, so that it is never read as markup or as a terminal command.
//!
//! `report`, `compare`, `host` and `outliers` each turn a result into a `Document`, which can be drawn as
//! plain text, Markdown or HTML.

pub mod compare;
mod document;
pub mod export;
pub mod flamegraph;
pub mod host;
pub mod junit;
pub mod outliers;
pub mod prometheus;
pub mod report;
mod text;
pub mod top;
mod words;

pub use document::{Document, Table};
pub use text::{printable, printable_json, printable_lines};
