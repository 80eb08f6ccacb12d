//! Reads BPF's table of the requests that are in flight.

use super::programs::{Programs, types};
use super::records::Plain;
use crate::model::Pid;
use libbpf_rs::{MapCore, MapFlags};
use std::collections::BTreeSet;

fn keys(programs: &Programs) -> impl Iterator<Item = Vec<u8>> {
    let table = &programs.skeleton.maps.cl_requests;
    // The listing starts again whenever BPF deletes the key that it has reached.
    table.keys().take(table.max_entries() as usize)
}

/// BPF's numbers for the routes of the requests in flight.
pub fn routes_in_flight(programs: &Programs) -> BTreeSet<u32> {
    let table = &programs.skeleton.maps.cl_requests;
    let accounts = keys(programs).filter_map(|key| table.lookup(&key, MapFlags::ANY).ok().flatten());
    accounts.map(|bytes| types::request::from_bytes(&bytes).route).collect()
}

/// Removes and returns the in-flight requests of the processes for which `should_abandon` is true.
pub fn abandon_requests(programs: &Programs, should_abandon: impl Fn(Pid) -> bool) -> Vec<types::request> {
    let table = &programs.skeleton.maps.cl_requests;
    let keys: Vec<_> =
        keys(programs).filter(|key| should_abandon(Pid(types::request_key::from_bytes(key).pid))).collect();
    let entries = keys.iter().filter_map(|key| Some(Plain::from_bytes(&table.lookup_and_delete(key).ok()??)));
    // An entry that was never admitted for measuring is no request. It marks a connection, or holds work done
    // for another request, such as a subrequest.
    entries
        .filter(|entry: &types::request| u32::from(entry.admission) != types::admission::ADMIT_NONE.0)
        .collect()
}
