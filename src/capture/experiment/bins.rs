//! Keeps an eviction's records small: its first requests stay one by one, and later ones are summed in ever larger
//! groups.

use super::subject::Request;
use crate::model::Bin;
use std::collections::BTreeMap;

/// The group of the request at this place in the order. It is exact below 8, and then there are four groups to each
/// doubling.
fn position(order: usize) -> u16 {
    match order.checked_ilog2() {
        Some(log @ 3..) => (4 * (log - 1) + (order as u32 >> (log - 2) & 3)) as u16,
        _ => order as u16,
    }
}

fn gather<'r>(requests: impl Iterator<Item = (u16, &'r Request)>) -> Vec<Bin> {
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
    gather(requests.iter().map(|request| (0, request)))
}

/// Returns the requests that the eviction interrupted, and then the rest.
pub fn by_position(requests: &[Request], eviction_end_ns: u64) -> (Vec<Bin>, Vec<Bin>) {
    let (interrupted, whole): (Vec<&Request>, Vec<_>) =
        requests.iter().partition(|request| request.start_ns < eviction_end_ns);
    (
        interrupted.into_iter().flat_map(|request| by_route(std::slice::from_ref(request))).collect(),
        gather(whole.into_iter().enumerate().map(|(order, request)| (position(order), request))),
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
