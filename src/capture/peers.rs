//! Drains the totals that BPF keeps of how long each upstream server, or peer, kept requests waiting.

use super::programs::{Programs, types};
use super::records::Plain;
use crate::model::PeerWaits;
use libbpf_rs::{MapCore, MapFlags};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

/// Returns the waits since the last call, by the peer's address. Emptying the table makes room for new peers.
pub fn take(programs: &Programs) -> BTreeMap<String, PeerWaits> {
    let table = &programs.skeleton.maps.cl_peers;
    let mut peers = BTreeMap::<String, PeerWaits>::new();
    for key in table.keys().take(table.max_entries() as usize).collect::<Vec<_>>() {
        let by_cpu = table.lookup_percpu(&key, MapFlags::ANY).ok().flatten().unwrap_or_default();
        let _ = table.delete(&key);
        let total = peers.entry(name(Plain::from_bytes(&key))).or_default();
        for bytes in by_cpu {
            let types::peer_waits { connections, connecting_ns, answers, first_byte_ns } =
                Plain::from_bytes(&bytes);
            total.merge(PeerWaits { connections, connecting_ns, answers, first_byte_ns });
        }
    }
    peers
}

fn name(peer: types::peer_key) -> String {
    let address = match i32::from(peer.family) {
        libc::AF_INET => IpAddr::from(peer.address[0].to_ne_bytes()),
        libc::AF_INET6 => IpAddr::from(bytemuck::cast::<_, [u8; 16]>(peer.address)),
        _ => return "(Unix sockets)".into(),
    };
    SocketAddr::new(address.to_canonical(), u16::from_be(peer.port)).to_string()
}
