//! Keeps a round small: its first requests one by one, and later ones in ever larger groups.

use crate::capture::programs::types::request_record;
use crate::model::Bin;
use std::collections::BTreeMap;

/// Exact below 8, and then four positions to each doubling.
fn position(order: usize) -> u16 {
    match order.checked_ilog2() {
        Some(log @ 3..) => (4 * (log - 1) + (order as u32 >> (log - 2) & 3)) as u16,
        _ => order as u16,
    }
}

/// The requests that the eviction interrupted, and the rest.
pub fn fill(mut requests: Vec<request_record>, eviction_end_ns: u64) -> (Vec<Bin>, Vec<Bin>) {
    requests.sort_by_key(|request| request.end_ns);
    let (mut interrupted, mut recovery, mut order) = (Vec::new(), BTreeMap::new(), 0);
    for request in requests {
        let bin =
            Bin { position: position(order), route: request.route, requests: 0, cpu_ns: 0, probe_ns: 0 };
        let bin = if request.start_ns < eviction_end_ns {
            interrupted.push(bin);
            interrupted.last_mut().expect("just pushed")
        } else {
            order += 1;
            recovery.entry((bin.position, bin.route)).or_insert(bin)
        };
        bin.requests += 1;
        bin.cpu_ns += request.cpu_ns;
        bin.probe_ns += u64::from(request.probe_ns);
    }
    (interrupted, recovery.into_values().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_leave_no_gaps() {
        assert!((0..100_000).all(|order| position(order + 1) - position(order) <= 1));
        assert_eq!([7, 8, 9, 10, 15, 16].map(position), [7, 8, 8, 9, 11, 12]);
    }
}
