//! Says what requests waited for while they were blocked, and which upstream servers kept them waiting.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a request that is not ready to run is waiting for. The order is that of `enum blocker` in
/// `bpf/shared/totals.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Blocker {
    /// An upstream server has yet to accept a connection.
    Connecting,
    /// An upstream server has yet to answer, or to take more of the request.
    Upstream,
    /// The client has yet to send more, or to take more of the response.
    Client,
    Timer,
    /// The worker itself is asleep in a call, so it serves no other request either.
    BlockingCall,
    /// Another async task has yet to wake the request's, as through a lock or a channel.
    Task,
}

impl Blocker {
    pub const ALL: [Blocker; 6] = [
        Blocker::Connecting,
        Blocker::Upstream,
        Blocker::Client,
        Blocker::Timer,
        Blocker::BlockingCall,
        Blocker::Task,
    ];
}

/// How long one upstream server, or peer, kept the measured requests waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerWaits {
    /// The new connections that a request had to wait for.
    pub connections: u64,
    pub connecting_ns: u64,
    /// The waits for an answer, among them those that ended in a timeout.
    pub answers: u64,
    /// The time from the last write of each upstream request to the first byte of its answer, summed.
    pub first_byte_ns: u64,
}

impl PeerWaits {
    pub fn merge(&mut self, other: PeerWaits) {
        self.connections = self.connections.saturating_add(other.connections);
        self.connecting_ns = self.connecting_ns.saturating_add(other.connecting_ns);
        self.answers = self.answers.saturating_add(other.answers);
        self.first_byte_ns = self.first_byte_ns.saturating_add(other.first_byte_ns);
    }
}
