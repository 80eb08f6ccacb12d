//! Finds the hosts, and groups of hosts, whose requests cost more than those of their peers: the other hosts
//! that run the same proxy on the same server generation. A group is the hosts that share a label's value.

mod cost;
mod search;
#[cfg(test)]
mod tests;

use crate::model::{Estimate, Meta, Recording};
use schemars::JsonSchema;
use search::{Fleet, Thresholds};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The JSON of `cachelens fleet outliers`.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Outliers {
    /// The version of this JSON format.
    pub schema: u32,
    /// The number of hosts and groups that were tested, by which each p-value is corrected.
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
    /// The number of hosts that have too few requests, or too few peers at their load, to be tested.
    pub hosts_left_out: usize,
    /// Whether some of the recordings have the label `simulated`.
    pub simulated: bool,
    /// The groups of hosts that share a label's value, and cost more than the rest.
    pub groups: Vec<Outlier>,
    /// The hosts that cost more than their groups explain.
    pub single_hosts: Vec<Outlier>,
}

/// A host, or the hosts whose `label` has this `value`, with a cost above that of the other hosts.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Outlier {
    pub label: String,
    pub value: String,
    pub hosts: BTreeSet<String>,
    /// These hosts' CPU time for a request, over that of the other hosts.
    pub ratio: Estimate,
    /// The one-sided p-value, multiplied by the number of tests (Bonferroni's correction).
    pub p: f64,
    /// The other labels in which these hosts differ from the rest. Each is a lead, and no proof of cause.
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
    /// Finds the outliers among `hosts`, which has one recording for each host. A cost ratio below
    /// `least_ratio` is not reported.
    pub fn among(hosts: &[Recording], least_ratio: f64) -> Outliers {
        let mut peer_sets = BTreeMap::<_, Vec<&Recording>>::new();
        for host in hosts.iter().filter(|host| host.meta.experiment.is_none()) {
            let proxy = host.meta.proxy.as_ref().filter(|name| *name != Meta::ANY_SERVER);
            let proxy = proxy.unwrap_or(&host.meta.program);
            let generation = host.meta.host.generation.as_ref().unwrap_or(&host.meta.host.cpu);
            peer_sets.entry((proxy, generation)).or_default().push(host);
        }
        let searches: Vec<_> = peer_sets.values().map(|hosts| Fleet::new(hosts)).collect();
        let thresholds = Thresholds { tests: searches.iter().map(Fleet::test_count).sum(), least_ratio };
        let mut fleets = Vec::new();
        for (((proxy, generation), hosts), mut search) in peer_sets.into_iter().zip(searches) {
            fleets.push(Peers {
                proxy: proxy.clone(),
                generation: generation.clone(),
                hosts: hosts.len(),
                hosts_left_out: hosts.len() - search.host_count(),
                simulated: hosts.iter().any(|host| host.meta.labels.contains_key("simulated")),
                groups: search.find_outlying_groups(&thresholds),
                single_hosts: search.find_outlying_hosts(&thresholds).unwrap_or_default(),
            });
        }
        Outliers { schema: 1, tests: thresholds.tests, fleets }
    }
}
