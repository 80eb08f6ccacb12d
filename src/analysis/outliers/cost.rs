//! Each host's CPU time for a request over its peers', at the same load and on the same routes.

use crate::analysis::compare::slice::{CPU, Slice};
use crate::analysis::statistics::{median, ratio};
use crate::model::{Recording, Window};
use std::collections::BTreeMap;

/// A route at a level of load needs this many hosts to have a usual cost.
pub const FEWEST_PEERS: usize = 5;
const FEWEST_REQUESTS: f64 = 100.0;

/// The logarithm of each ratio. None for a host that has too few requests where it has peers.
pub fn against_peers(hosts: &[&Recording]) -> Vec<Option<f64>> {
    // For each host and each of its cells, the requests and their mean cost.
    let cells = |host: &&Recording| {
        let mut levels: Vec<_> = host.windows.iter().map(Window::load_level).collect();
        levels.sort();
        levels.dedup();
        let of_level = |level| {
            let slice =
                Slice::of(host, host.windows.iter().filter(move |window| window.load_level() == level));
            slice.routes.into_iter().filter_map(move |(name, route)| {
                Some(((level, name.to_owned()), route.requests, route.mean(CPU)?))
            })
        };
        levels.into_iter().flat_map(of_level).collect::<Vec<_>>()
    };
    let (hosts, mut costs) = (hosts.iter().map(cells).collect::<Vec<_>>(), BTreeMap::<_, Vec<f64>>::new());
    hosts.iter().flatten().for_each(|(cell, _, cost)| costs.entry(cell).or_default().push(*cost));
    let usual: BTreeMap<_, _> = costs
        .into_iter()
        .filter(|cell| cell.1.len() >= FEWEST_PEERS)
        .filter_map(|(cell, costs)| Some((cell, median(costs)?)))
        .collect();
    let excess = |cells: &Vec<(_, f64, f64)>| {
        let known = cells.iter().filter_map(|(cell, requests, cost)| {
            Some([*requests, requests * cost, requests * usual.get(cell)?])
        });
        let [requests, own, peers] =
            known.fold([0.0; 3], |sums, more| std::array::from_fn(|at| sums[at] + more[at]));
        ratio(own, peers).filter(|&ratio| ratio > 0.0 && requests >= FEWEST_REQUESTS).map(f64::ln)
    };
    hosts.iter().map(excess).collect()
}
