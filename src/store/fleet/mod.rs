//! Many hosts' recordings in ClickHouse. `docs/fleet.md` describes the tables.
//!
//! A push adds up each recording's windows. A query has the server add up the recordings, and hands each sum
//! to the reports as the same `Totals` that they make of a file. The SQL keeps to what ClickHouse 18.16 has.

mod client;
mod parcel;
mod push;
mod query;
mod samples;
mod schema;
mod sums;

pub use client::{Client, Credentials, is_transient};
pub use parcel::{Backoff, Parcel};
pub use push::Pushed;
pub use query::{Grain, Selection};
pub use schema::{Fleet, expire, init};

/// A string as SQL. In hexadecimal, so that nothing in it can be syntax.
fn literal(text: &str) -> String {
    format!("unhex('{}')", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// The first columns of every row.
#[derive(Clone, serde::Serialize)]
struct Stamp {
    day: String,
    /// This comes from the recording's id, so that all of a recording's rows meet on one server.
    shard: u32,
    /// This is new for each try at sending. Rows count only once `recordings` has a row with their attempt, and only
    /// one such row counts.
    attempt: u64,
}

fn stable_hash(text: &str) -> u64 {
    siphasher::sip::SipHasher13::new().hash(text.as_bytes())
}

fn day(unix_s: u64) -> String {
    /// The last second of ClickHouse's `DateTime`.
    const LAST: u64 = u32::MAX as u64;
    humantime::format_rfc3339_seconds(
        std::time::UNIX_EPOCH + std::time::Duration::from_secs(unix_s.min(LAST)),
    )
    .to_string()[..10]
        .into()
}
