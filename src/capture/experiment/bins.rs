//! Sums traced requests into bins, to keep an experiment's records small.
//!
//! Costs change fastest just after an eviction (which empties the target's caches), so the first requests get
//! a bin each, and later ones share ever larger bins.

use super::subject::Request;
use crate::model::Bin;
use std::collections::BTreeMap;

/// The position of the bin for the request that came `order` places after the eviction. The scale is
/// log-linear: exact below 8, and then four positions to each doubling.
fn position(order: usize) -> u16 {
    match order.checked_ilog2() {
        Some(log @ 3..) => (4 * (log - 1) + (order as u32 >> (log - 2) & 3)) as u16,
        _ => order as u16,
    }
}

/// Sums the requests that have the same position and route.
fn sum_into_bins<'r>(requests: impl Iterator<Item = (u16, &'r Request)>) -> Vec<Bin> {
    let mut bins = BTreeMap::new();
    for (position, request) in requests {
        let empty =
            Bin { position, route: request.route, requests: 0, cpu_ns: 0, probe_ns: 0, fills: Some(0) };
        let bin = bins.entry((position, request.route)).or_insert(empty);
        bin.requests += 1;
        bin.cpu_ns += request.cpu_ns;
        bin.probe_ns += request.probe_ns;
        bin.fills = bin.fills.zip(request.fills).map(|(all, more)| all + more);
    }
    bins.into_values().collect()
}

pub fn by_route(requests: &[Request]) -> Vec<Bin> {
    sum_into_bins(requests.iter().map(|request| (0, request)))
}

/// Returns a bin for each request that the eviction interrupted, and then the later requests' bins by
/// position.
pub fn by_position(requests: &[Request], eviction_end_ns: u64) -> (Vec<Bin>, Vec<Bin>) {
    let (interrupted, later): (Vec<&Request>, Vec<_>) =
        requests.iter().partition(|request| request.start_ns < eviction_end_ns);
    (
        interrupted.into_iter().flat_map(|request| by_route(std::slice::from_ref(request))).collect(),
        sum_into_bins(later.into_iter().enumerate().map(|(order, request)| (position(order), request))),
    )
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
