//! Each host's CPU time for a request over its peers', at the same load and on the same routes.

use crate::analysis::statistics::{median, ratio};
use crate::model::{Recording, Totals};
use std::collections::BTreeMap;

/// A route at a level of load needs this many hosts to have a usual cost.
pub const FEWEST_PEERS: usize = 5;
const FEWEST_REQUESTS: f64 = 100.0;

/// One host's requests for one route at one level of load.
struct Cell {
    level_and_route: (Option<u8>, String),
    requests: f64,
    cpu_ns: f64,
}

fn cells(host: &Recording) -> Vec<Cell> {
    let mut cells = Vec::new();
    for (level, totals) in Totals::by_load(host) {
        cells.extend(totals.routes.into_iter().filter_map(|(name, route)| {
            Some(Cell {
                level_and_route: (level, name),
                requests: route.begun(),
                cpu_ns: route.net_cpu_ns()?,
            })
        }));
    }
    cells
}

/// The logarithm of each host's ratio. None for a host that has too few requests where it has peers.
pub fn against_peers(hosts: &[&Recording]) -> Vec<Option<f64>> {
    let hosts: Vec<Vec<Cell>> = hosts.iter().map(|host| cells(host)).collect();
    let mut costs = BTreeMap::<_, Vec<f64>>::new();
    hosts.iter().flatten().for_each(|cell| costs.entry(&cell.level_and_route).or_default().push(cell.cpu_ns));
    costs.retain(|_, costs| costs.len() >= FEWEST_PEERS);
    let usual_ns: BTreeMap<_, f64> =
        costs.into_iter().filter_map(|(key, costs)| Some((key, median(costs)?))).collect();
    let log_ratio = |cells: &Vec<Cell>| {
        let (mut requests, mut own_ns, mut peers_ns) = (0.0, 0.0, 0.0);
        for cell in cells {
            let Some(usual_ns) = usual_ns.get(&cell.level_and_route) else { continue };
            requests += cell.requests;
            own_ns += cell.requests * cell.cpu_ns;
            peers_ns += cell.requests * usual_ns;
        }
        ratio(own_ns, peers_ns).filter(|&ratio| ratio > 0.0 && requests >= FEWEST_REQUESTS).map(f64::ln)
    };
    hosts.iter().map(log_ratio).collect()
}
