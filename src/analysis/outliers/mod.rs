//! The hosts, and groups of hosts, whose requests cost more than those of their generation's peers.

mod cost;
mod search;
#[cfg(test)]
mod tests;

use crate::model::{Estimate, Recording};
use schemars::JsonSchema;
use search::{Fleet, Limits};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Debug, Serialize, JsonSchema)]
pub struct Outliers {
    pub schema: u32,
    /// The number of hosts and groups that were tested, which the threshold allows for.
    pub tests: usize,
    pub fleets: Vec<Peers>,
}

/// The hosts that run one proxy on one generation.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Peers {
    pub proxy: String,
    /// The generation, or the CPU's name where the generation is unknown.
    pub generation: String,
    pub hosts: usize,
    /// The hosts that have too few requests, or too few peers at their load.
    pub hosts_left_out: usize,
    /// Whether some of the recordings have the label `simulated`.
    pub simulated: bool,
    pub groups: Vec<Outlier>,
    /// The hosts that cost more than their groups explain.
    pub single_hosts: Vec<Outlier>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Outlier {
    pub label: String,
    pub value: String,
    pub hosts: BTreeSet<String>,
    /// Their CPU time for a request, over that of the other hosts.
    pub ratio: Estimate,
    /// The one-sided p-value, multiplied by the number of tests (Bonferroni's correction).
    pub p: f64,
    pub set_apart_by: Vec<Distinction>,
}

/// A label's value that nearly all of an outlier's hosts have, and nearly none of the others.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Distinction {
    pub label: String,
    pub value: String,
    /// The commonest value among the other hosts.
    pub others: Option<String>,
}

impl Outliers {
    /// Each recording is one host's. A ratio below `least_ratio` is not worth naming.
    pub fn among(hosts: &[Recording], least_ratio: f64) -> Outliers {
        let mut kinds = BTreeMap::<_, Vec<&Recording>>::new();
        for host in hosts.iter().filter(|host| host.meta.experiment.is_none()) {
            let proxy = host.meta.proxy.as_ref().unwrap_or(&host.meta.program);
            let generation = host.meta.host.generation.as_ref().unwrap_or(&host.meta.host.cpu);
            kinds.entry((proxy, generation)).or_default().push(host);
        }
        let searches: Vec<_> = kinds.values().map(|hosts| Fleet::new(hosts)).collect();
        let limits = Limits { tests: searches.iter().map(Fleet::tests).sum(), least_ratio };
        let mut fleets = Vec::new();
        for (((proxy, generation), hosts), mut search) in kinds.into_iter().zip(searches) {
            fleets.push(Peers {
                proxy: proxy.clone(),
                generation: generation.clone(),
                hosts: hosts.len(),
                hosts_left_out: hosts.len() - search.hosts(),
                simulated: hosts.iter().any(|host| host.meta.labels.contains_key("simulated")),
                groups: search.name_groups(&limits),
                single_hosts: search.name_hosts(&limits).unwrap_or_default(),
            });
        }
        Outliers { schema: 1, tests: limits.tests, fleets }
    }
}
