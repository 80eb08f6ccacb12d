//! Scores each host by its CPU time for a request, over the median of its peers on the same routes at the
//! same load. Peers run the same proxy on the same server generation, and a level of load is a 5% step of CPU
//! utilisation.

use crate::analysis::statistics::{median, ratio};
use crate::model::{Recording, Totals};
use std::collections::BTreeMap;

/// The fewest hosts from which a median cost is taken, for one route at one level of load. With five, two
/// slow hosts can't set the median.
pub const MIN_PEERS: usize = 5;
/// The fewest requests from which a host is scored. The value is a judgement: a lower one would admit noisier
/// scores, and a higher one would leave quiet hosts out.
const MIN_REQUESTS: f64 = 100.0;

/// One host's requests for one route at one level of load.
struct RouteAtLoad {
    level_and_route: (Option<u8>, String),
    requests: f64,
    cpu_ns: f64,
}

fn routes_by_load(host: &Recording) -> Vec<RouteAtLoad> {
    let mut entries = Vec::new();
    for (level, totals) in Totals::by_load(host) {
        entries.extend(totals.routes.into_iter().filter_map(|(name, route)| {
            Some(RouteAtLoad {
                level_and_route: (level, name),
                requests: route.requests_begun(),
                cpu_ns: route.net_cpu_ns()?,
            })
        }));
    }
    entries
}

/// The logarithm of each host's cost over its peers'. It is `None` for a host with too few requests on the
/// routes and loads at which it has peers.
pub fn against_peers(hosts: &[&Recording]) -> Vec<Option<f64>> {
    let hosts: Vec<Vec<RouteAtLoad>> = hosts.iter().map(|host| routes_by_load(host)).collect();
    let mut costs = BTreeMap::<_, Vec<f64>>::new();
    hosts
        .iter()
        .flatten()
        .for_each(|entry| costs.entry(&entry.level_and_route).or_default().push(entry.cpu_ns));
    costs.retain(|_, costs| costs.len() >= MIN_PEERS);
    let median_ns: BTreeMap<_, f64> =
        costs.into_iter().filter_map(|(key, costs)| Some((key, median(costs)?))).collect();
    let log_ratio = |entries: &Vec<RouteAtLoad>| {
        let (mut requests, mut own_ns, mut peers_ns) = (0.0, 0.0, 0.0);
        for entry in entries {
            let Some(median_ns) = median_ns.get(&entry.level_and_route) else { continue };
            requests += entry.requests;
            own_ns += entry.requests * entry.cpu_ns;
            peers_ns += entry.requests * median_ns;
        }
        ratio(own_ns, peers_ns).filter(|&ratio| ratio > 0.0 && requests >= MIN_REQUESTS).map(f64::ln)
    };
    hosts.iter().map(log_ratio).collect()
}
