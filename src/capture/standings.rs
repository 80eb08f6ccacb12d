//! Decides which routes (classes of requests) are evicted when there are too many to measure separately.
//!
//! BPF has a fixed stock of route numbers, each of which selects a set of histograms. A name with no number
//! is a candidate. `bpf/route_numbers.h` adds up each candidate's CPU time, and gives out the freed numbers.

use super::programs::Programs;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

/// A candidate must cost this many times as much as the route that it displaces, so that equals don't take turns.
const LEAD: u64 = 2;
/// Each cost decays by one part in this many in each window (about a second) that had requests, and so halves
/// in about 11. The value is a judgement: faster decay would evict a route during a lull, and slower decay
/// would lag a change of traffic.
const DECAY_DIVISOR: u64 = 16;
/// The most routes evicted in one window. A recording keeps each evicted name, so this bounds its growth.
const MAX_EVICTED: usize = 8;

/// What each route has lately cost, by BPF's number for it.
#[derive(Default)]
pub struct Standings {
    cpu_ns: BTreeMap<u32, u64>,
    has_new_costs: bool,
}

/// Pairs the cheapest routes with the dearest candidates, for as long as the candidate costs over `LEAD`
/// times as much. Returns each route that loses, with the cost of the candidate that beat it.
fn losers(mut routes: Vec<(u32, u64)>, mut candidates_ns: Vec<u64>) -> Vec<(u32, u64)> {
    routes.sort_by_key(|&(_, ns)| ns);
    candidates_ns.sort_by(|a, b| b.cmp(a));
    let pairs = routes.into_iter().zip(candidates_ns).take(MAX_EVICTED);
    pairs
        .take_while(|&((_, ns), rival_ns)| rival_ns / LEAD > ns)
        .map(|((id, _), rival_ns)| (id, rival_ns))
        .collect()
}

impl Standings {
    pub fn add(&mut self, id: u32, cpu_ns: u64) {
        *self.cpu_ns.entry(id).or_default() += cpu_ns;
        self.has_new_costs = true;
    }

    /// Returns the routes to evict, of those that `may_evict` allows, and decays every cost.
    pub fn end_window(&mut self, programs: &Programs, may_evict: impl Fn(u32) -> bool) -> Vec<u32> {
        if !std::mem::take(&mut self.has_new_costs) {
            return Vec::new();
        }
        let decayed = |value: u64| value - value / DECAY_DIVISOR;
        let routes = (0..programs.load_options.routes).filter(|&id| may_evict(id));
        let routes = routes.map(|id| (id, self.cpu_ns.get(&id).copied().unwrap_or(0))).collect();
        self.cpu_ns.values_mut().for_each(|ns| *ns = decayed(*ns));
        let all_ns = programs.unnumbered_cpu_ns().load(Relaxed);
        if all_ns == 0 {
            return Vec::new();
        }
        // BPF gives a number only to a name that has recurred, and has cost at least the total of all
        // unnumbered requests over the number of routes.
        let deserving = programs.candidates().iter().filter(|candidate| candidate.requests.load(Relaxed) > 1);
        let costs = deserving.map(|candidate| candidate.cpu_ns.load(Relaxed));
        let losing = losers(
            routes,
            costs.filter(|&ns| ns >= all_ns / u64::from(programs.load_options.routes)).collect(),
        );
        // A candidate must have cost `bar_ns` to get a freed number.
        if let Some(&(_, least_ns)) = losing.last() {
            programs.bar_ns().store(least_ns, Relaxed);
        }
        let totals = [programs.unnumbered_cpu_ns(), programs.unnumbered_requests(), programs.bar_ns()];
        for value in programs.candidates().iter().map(|candidate| &candidate.cpu_ns).chain(totals) {
            value.store(decayed(value.load(Relaxed)), Relaxed);
        }
        // Whichever name gets an evicted route's number starts with what it has cost so far.
        self.cpu_ns.extend(losing.iter().copied());
        losing.into_iter().map(|(id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_lead_displaces_a_route() {
        let routes = vec![(1, 500), (2, 10), (3, 100)];
        assert_eq!(losers(routes.clone(), vec![150, 9000, 30]), [(2, 9000)]);
        assert_eq!(losers(routes.clone(), vec![250, 9000]), [(2, 9000), (3, 250)]);
        assert_eq!(losers(routes, vec![20; 100]), []);
    }
}
