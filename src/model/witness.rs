//! Defines the witness: counts from independent sources, against which a recording checks its accounting of
//! requests. That accounting charges each span (a thread's running time between two probe hits) to a request,
//! and so to a route (a class of requests).
//!
//! The field names are the file format: add a field with `#[serde(default)]`, and never rename one.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Witness {
    /// The reads from clients that began with an HTTP/1 request, while requests were being measured.
    pub request_lines: u64,
    /// The times that a TLS client sent enough to be a request after an answer, while requests were measured.
    pub encrypted_turns: u64,
    /// The requests that were seen to start, and were dropped unfinished when the probes were detached.
    pub cut_off: u64,
    /// The hits of the probes that every request should reach. It is `None` where there are no such probes.
    pub every_request_hits: Option<u64>,
    /// The samples that read their route without the probes, in spans that should have been charged.
    pub samples_compared: u64,
    /// Those of them whose span was charged to another route, or to none.
    pub samples_differing: u64,
}

impl Witness {
    pub fn plus(self, other: Witness) -> Witness {
        let hits = self.every_request_hits.into_iter().chain(other.every_request_hits);
        Witness {
            request_lines: self.request_lines.saturating_add(other.request_lines),
            encrypted_turns: self.encrypted_turns.saturating_add(other.encrypted_turns),
            cut_off: self.cut_off.saturating_add(other.cut_off),
            every_request_hits: hits.reduce(u64::saturating_add),
            samples_compared: self.samples_compared.saturating_add(other.samples_compared),
            samples_differing: self.samples_differing.saturating_add(other.samples_differing),
        }
    }
}
