//! The hosts, and groups of hosts, whose requests cost more than those of their generation's peers.

mod cost;
#[cfg(test)]
mod tests;

use super::statistics::{chance_above, mean_and_error, median, student};
use crate::model::{Estimate, Recording};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The chance of naming anything in a healthy fleet. Every test gets an equal part of it.
const FALSE_ALARM: f64 = 0.01;
const SMALLEST_GROUP: usize = 3;
const MOST_GROUPS: usize = 10;
/// A value sets hosts apart if this share of them have it, and as great a share of the others do not.
const APART: f64 = 0.8;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Outliers {
    pub schema: u32,
    /// The hosts and groups that were tested, which the threshold allows for.
    pub tests: usize,
    pub fleets: Vec<Peers>,
}

/// One proxy on one generation.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Peers {
    pub proxy: String,
    /// Or the CPU, where the generation is unknown.
    pub generation: String,
    pub hosts: usize,
    /// Those with too few requests, or too few peers at their load.
    pub hosts_left_out: usize,
    /// Some of its recordings have the label `simulated`.
    pub simulated: bool,
    pub groups: Vec<Outlier>,
    /// Beyond what their groups explain.
    pub single_hosts: Vec<Outlier>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Outlier {
    pub label: String,
    pub value: String,
    pub hosts: BTreeSet<String>,
    /// CPU time for a request, over that of the other hosts.
    pub ratio: Estimate,
    /// One-sided, and multiplied by the number of tests.
    pub p: f64,
    pub set_apart_by: Vec<Distinction>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Distinction {
    pub label: String,
    pub value: String,
    /// The commonest among the other hosts.
    pub others: Option<String>,
}

struct Member {
    labels: BTreeMap<String, String>,
    /// The logarithm of its cost over its peers'.
    excess: f64,
}

struct Test {
    effect: f64,
    error: f64,
    degrees: f64,
}

type Groups = BTreeMap<(String, String), BTreeSet<usize>>;

struct Fleet {
    members: Vec<Member>,
    /// By label and value.
    groups: Groups,
}

impl Fleet {
    fn new(hosts: &[&Recording]) -> Fleet {
        let known = hosts.iter().zip(cost::against_peers(hosts));
        let members: Vec<_> = known
            .filter_map(|(host, excess)| Some(Member { labels: host.meta.all_labels(), excess: excess? }))
            .collect();
        let mut groups = Groups::new();
        for (at, member) in members.iter().enumerate() {
            member.labels.iter().for_each(|(name, value)| {
                _ = groups.entry((name.clone(), value.clone())).or_default().insert(at)
            });
        }
        groups.retain(|_, inside| inside.len().min(members.len() - inside.len()) >= SMALLEST_GROUP);
        Fleet { members, groups }
    }

    /// Welch's.
    fn test(&self, inside: &BTreeSet<usize>) -> Option<Test> {
        let excess = |at: usize| self.members[at].excess;
        let (own, others) = (
            mean_and_error(inside.iter().copied().map(excess))?,
            mean_and_error((0..self.members.len()).filter(|at| !inside.contains(at)).map(excess))?,
        );
        let (m, n) = (inside.len() as f64, (self.members.len() - inside.len()) as f64);
        let degrees = (own.1.powi(2) + others.1.powi(2)).powi(2)
            / (own.1.powi(4) / (m - 1.0) + others.1.powi(4) / (n - 1.0));
        Some(Test {
            effect: own.0 - others.0,
            error: own.1.hypot(others.1),
            degrees: if degrees.is_finite() { degrees } else { m + n - 2.0 },
        })
    }

    /// None unless it is both large and sure enough.
    fn outlier(
        &self,
        (label, value): (&str, &str),
        inside: &BTreeSet<usize>,
        test: &Test,
        limits: &Limits,
    ) -> Option<Outlier> {
        let p = (test.effect >= limits.least_ratio.ln())
            .then(|| chance_above(test.effect / test.error, test.degrees) * limits.tests as f64);
        let p = p.filter(|&p| p < FALSE_ALARM)?;
        let half = student(test.degrees) * test.error;
        Some(Outlier {
            label: label.into(),
            value: value.into(),
            hosts: inside.iter().filter_map(|&at| self.members[at].labels.get("host").cloned()).collect(),
            ratio: Estimate::new(test.effect.exp(), (test.effect - half).exp(), (test.effect + half).exp()),
            p,
            set_apart_by: self
                .distinctions(inside)
                .into_iter()
                .filter(|found| found.label != label && found.label != "host")
                .collect(),
        })
    }

    fn distinctions(&self, inside: &BTreeSet<usize>) -> Vec<Distinction> {
        let mut counts = BTreeMap::<_, BTreeMap<_, [f64; 2]>>::new();
        for (at, member) in self.members.iter().enumerate() {
            member.labels.iter().for_each(|(name, value)| {
                counts.entry(name).or_default().entry(value).or_default()
                    [usize::from(inside.contains(&at))] += 1.0
            });
        }
        let (ours, theirs) = (inside.len() as f64, (self.members.len() - inside.len()) as f64);
        let distinction = |(label, values): (&&String, &BTreeMap<&String, [f64; 2]>)| {
            let (value, _) = values.iter().find(|(_, [outside, within])| {
                *within >= APART * ours && *outside <= (1.0 - APART) * theirs
            })?;
            let others =
                values.iter().filter(|other| other.1[0] > 0.0).max_by(|a, b| a.1[0].total_cmp(&b.1[0]));
            // With many values, such as sites, each is rare, and that says nothing about one host.
            (ours > 1.0 || others?.1[0] >= APART * theirs).then(|| Distinction {
                label: label.to_string(),
                value: value.to_string(),
                others: others.map(|other| other.0.to_string()),
            })
        };
        counts.iter().filter_map(distinction).collect()
    }

    /// Takes each group's excess away once it is named, or every site that is rich in one vendor would be named too.
    fn name_groups(&mut self, limits: &Limits) -> Vec<Outlier> {
        let mut found = Vec::new();
        while found.len() < MOST_GROUPS {
            let outlier = |((label, value), inside): (&(String, String), _)| {
                let test = self.test(inside)?;
                // Of labels that mark the same hosts, the vendor is the best name.
                Some((
                    (
                        test.effect
                            * (inside.len() as f64 * (self.members.len() - inside.len()) as f64).sqrt(),
                        label == "vendor",
                    ),
                    self.outlier((label, value), inside, &test, limits)?,
                ))
            };
            let best = self
                .groups
                .iter()
                .filter_map(outlier)
                .max_by(|a, b| a.0.0.total_cmp(&b.0.0).then(a.0.1.cmp(&b.0.1)));
            let Some((_, best)) = best else { break };
            for &at in &self.groups[&(best.label.clone(), best.value.clone())] {
                self.members[at].excess -= best.ratio.value.ln();
            }
            found.push(best);
        }
        found
    }

    /// By the median and its absolute deviation, which the outliers themselves do not move.
    fn name_hosts(&self, limits: &Limits) -> Option<Vec<Outlier>> {
        /// For normal data: the standard deviation over that deviation, and the share of the data that it is worth.
        const SCALE: f64 = 1.4826;
        const EFFICIENCY: f64 = 0.37;
        let (middle, count) =
            (median(self.members.iter().map(|member| member.excess))?, self.members.len() as f64);
        let error = SCALE
            * median(self.members.iter().map(|member| (member.excess - middle).abs()))?
            * (1.0 + 1.57 / count).sqrt();
        let outlier = |(at, member): (usize, &Member)| {
            self.outlier(
                ("host", member.labels.get("host")?),
                &[at].into(),
                &Test { effect: member.excess - middle, error, degrees: EFFICIENCY * count },
                limits,
            )
        };
        let mut found: Vec<_> = self.members.iter().enumerate().filter_map(outlier).collect();
        found.sort_by(|a, b| b.ratio.value.total_cmp(&a.ratio.value));
        Some(found)
    }
}

struct Limits {
    tests: usize,
    least_ratio: f64,
}

impl Outliers {
    /// Each recording is one host's. A ratio below `least_ratio` is not worth naming.
    pub fn among(hosts: &[Recording], least_ratio: f64) -> Outliers {
        let mut kinds = BTreeMap::<_, Vec<&Recording>>::new();
        for host in hosts.iter().filter(|host| host.meta.experiment.is_none()) {
            let meta = &host.meta;
            kinds
                .entry((
                    meta.proxy.as_ref().unwrap_or(&meta.program),
                    meta.host.generation.as_ref().unwrap_or(&meta.host.cpu),
                ))
                .or_default()
                .push(host);
        }
        let fleets: Vec<_> = kinds.values().map(|hosts| Fleet::new(hosts)).collect();
        let limits = Limits {
            tests: fleets.iter().map(|fleet| fleet.members.len() + fleet.groups.len()).sum(),
            least_ratio,
        };
        let peers =
            |(((proxy, generation), hosts), mut fleet): ((&(&String, &String), &Vec<&Recording>), Fleet)| {
                Peers {
                    proxy: proxy.to_string(),
                    generation: generation.to_string(),
                    hosts: hosts.len(),
                    hosts_left_out: hosts.len() - fleet.members.len(),
                    simulated: hosts.iter().any(|host| host.meta.labels.contains_key("simulated")),
                    groups: fleet.name_groups(&limits),
                    single_hosts: fleet.name_hosts(&limits).unwrap_or_default(),
                }
            };
        Outliers { schema: 1, tests: limits.tests, fleets: kinds.iter().zip(fleets).map(peers).collect() }
    }
}
