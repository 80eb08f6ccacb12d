//! Stores the recordings of a fleet (many hosts) in ClickHouse. `docs/fleet.md` describes the tables.
//!
//! A push sends each recording's totals. A query has the server add up the recordings, and hands each sum to
//! the reports as the same `Totals` that they compute from a file. The SQL uses only what ClickHouse 18.16
//! has.

mod client;
mod parcel;
mod push;
mod query;
mod replication;
mod samples;
mod schema;
mod setup;
mod sums;

pub use client::{Client, Credentials};
pub use parcel::{Backoff, Parcel};
pub use push::Pushed;
pub use query::{Grain, Selection};
pub use schema::{Fleet, expire};
pub use setup::init;

/// Quotes a string for SQL. The string is written in hexadecimal, so that it can't inject any syntax.
fn literal(text: &str) -> String {
    format!("unhex('{}')", hex::encode(text))
}

/// The columns that begin every row of every table.
#[derive(Clone, serde::Serialize)]
struct Stamp {
    /// The date on which the recording began, which is the partition key.
    day: String,
    /// The sharding key. It is a hash of the recording's id, so that all of a recording's rows go to one
    /// server.
    shard: u32,
    /// An id that is new for each try at sending a recording. A query picks one attempt for each recording
    /// from the table `recordings`, and ignores all other rows. A repeated or broken push therefore counts
    /// once at most.
    attempt: u64,
}

/// A hash that is the same on every host and in every release, as one that is stored must be.
fn stable_hash(text: &str) -> u64 {
    siphasher::sip::SipHasher13::new().hash(text.as_bytes())
}

/// Formats a Unix time as a UTC date, `YYYY-MM-DD`.
fn day(unix_s: u64) -> String {
    /// The last second of ClickHouse's `DateTime`.
    const MAX_UNIX_S: u64 = u32::MAX as u64;
    humantime::format_rfc3339_seconds(
        std::time::UNIX_EPOCH + std::time::Duration::from_secs(unix_s.min(MAX_UNIX_S)),
    )
    .to_string()[..10]
        .into()
}
