//! Compares the upstream servers, or peers, by how long they keep requests waiting.

use super::statistics::{median, ratio};
use crate::model::{PeerWaits, Recording};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

/// A mean of fewer waits than this could be one stray request's.
const MIN_WAITS: u64 = 10;
/// A peer is the slow one if it takes this many times as long as the others, and `MIN_GAP_NS` longer. Both values
/// are a judgement of what a client would notice.
const MIN_RATIO: f64 = 2.0;
const MIN_GAP_NS: f64 = 1e6;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Peer {
    /// The peer's address and port.
    pub peer: String,
    /// The new connections that measured requests waited for.
    pub connections: u64,
    /// The mean wait for one of `connections`.
    pub connecting_ns: Option<f64>,
    /// The measured waits for an answer, among them those that ended in a timeout.
    pub answers: u64,
    /// The mean time from the last write of a request to the first byte of its answer.
    pub first_byte_ns: Option<f64>,
}

/// Every peer of a recording, slowest to answer first.
pub fn of(recording: &Recording) -> Vec<Peer> {
    let mut totals = BTreeMap::<&String, PeerWaits>::new();
    for (peer, &waits) in recording.windows.iter().flat_map(|window| &window.peers) {
        totals.entry(peer).or_default().merge(waits);
    }
    let peer = |(peer, waits): (&String, PeerWaits)| Peer {
        peer: peer.clone(),
        connections: waits.connections,
        connecting_ns: ratio(waits.connecting_ns as f64, waits.connections as f64),
        answers: waits.answers,
        first_byte_ns: ratio(waits.first_byte_ns as f64, waits.answers as f64),
    };
    let mut peers: Vec<Peer> = totals.into_iter().map(peer).collect();
    peers.sort_by(|a, b| b.first_byte_ns.unwrap_or(0.0).total_cmp(&a.first_byte_ns.unwrap_or(0.0)));
    peers
}

/// A peer that is much slower than the rest, at connecting or at answering.
#[derive(Debug, PartialEq)]
pub struct SlowPeer<'p> {
    pub peer: &'p str,
    pub is_connecting: bool,
    pub mean_ns: f64,
    /// The median of the other peers' means.
    pub others_ns: f64,
}

impl<'p> SlowPeer<'p> {
    /// The peer that lags the others by the most time, if any clearly does.
    pub fn among(peers: &'p [Peer]) -> Option<SlowPeer<'p>> {
        let slowest = |is_connecting: bool| {
            let mean = |peer: &'p Peer| {
                let (waits, ns) = if is_connecting {
                    (peer.connections, peer.connecting_ns)
                } else {
                    (peer.answers, peer.first_byte_ns)
                };
                Some((peer.peer.as_str(), ns.filter(|_| waits >= MIN_WAITS)?))
            };
            let (peer, mean_ns) = peers.iter().filter_map(mean).max_by(|a, b| a.1.total_cmp(&b.1))?;
            let others_ns =
                median(peers.iter().filter_map(mean).filter(|other| other.0 != peer).map(|(_, ns)| ns))?;
            let is_slow = mean_ns >= MIN_RATIO * others_ns && mean_ns >= others_ns + MIN_GAP_NS;
            is_slow.then_some(SlowPeer { peer, is_connecting, mean_ns, others_ns })
        };
        let lag = |found: &SlowPeer| found.mean_ns - found.others_ns;
        [true, false].into_iter().filter_map(slowest).max_by(|a, b| lag(a).total_cmp(&lag(b)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(name: &str, waits: u64, connecting_ms: f64, first_byte_ms: f64) -> Peer {
        let (connecting_ns, first_byte_ns) = (Some(connecting_ms * 1e6), Some(first_byte_ms * 1e6));
        Peer { peer: name.into(), connections: waits, connecting_ns, answers: waits, first_byte_ns }
    }

    #[test]
    fn a_peer_is_slow_only_beside_others_and_on_enough_waits() {
        let slow =
            |peers: &[Peer]| SlowPeer::among(peers).map(|found| (found.peer.to_owned(), found.is_connecting));
        let quick = peer("quick", 50, 0.1, 0.2);
        assert_eq!(slow(&[quick.clone(), peer("late", 50, 0.1, 20.0)]), Some(("late".into(), false)));
        assert_eq!(slow(&[quick.clone(), peer("far", 50, 30.0, 2.0)]), Some(("far".into(), true)));
        assert_eq!(slow(&[quick.clone(), peer("stray", 2, 0.1, 20.0)]), None);
        assert_eq!(slow(&[quick, peer("alike", 50, 0.3, 0.6)]), None);
        assert_eq!(slow(&[peer("alone", 50, 0.1, 20.0)]), None);
    }
}
