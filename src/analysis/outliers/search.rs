//! Tests each group of hosts, and then each host, against the rest.

use super::{Distinction, Outlier, cost};
use crate::analysis::statistics::{Spread, mean, median};
use crate::model::{Estimate, Recording};
use std::collections::{BTreeMap, BTreeSet};

/// The chance of naming anything in a healthy fleet. Every test gets an equal part of it.
const FALSE_ALARM: f64 = 0.01;
const SMALLEST_GROUP: usize = 3;
const MOST_GROUPS: usize = 10;
/// A value sets hosts apart if this share of them have it, and as great a share of the others do not.
const APART: f64 = 0.8;

struct Member {
    labels: BTreeMap<String, String>,
    /// The logarithm of the host's cost over its peers'.
    excess: f64,
}

/// By how much the logarithm of some hosts' cost exceeds that of the others.
struct Test {
    effect: f64,
    spread: Spread,
}

/// How many hosts have a label's value, among those under suspicion and among the rest.
#[derive(Default)]
struct Holders {
    inside: f64,
    outside: f64,
}

/// The hosts of each group, by the name and the value of the label that they share.
type Groups = BTreeMap<(String, String), BTreeSet<usize>>;

/// The hosts that run one proxy on one generation, and that have peers at their load.
pub struct Fleet {
    members: Vec<Member>,
    /// The indices in `members` of the hosts that have each label and value.
    groups: Groups,
}

impl Fleet {
    pub fn hosts(&self) -> usize {
        self.members.len()
    }

    pub fn tests(&self) -> usize {
        self.members.len() + self.groups.len()
    }

    pub fn new(hosts: &[&Recording]) -> Fleet {
        let known = hosts.iter().zip(cost::against_peers(hosts));
        let members: Vec<_> = known
            .filter_map(|(host, excess)| Some(Member { labels: host.meta.all_labels(), excess: excess? }))
            .collect();
        let mut groups = Groups::new();
        for (at, member) in members.iter().enumerate() {
            for label in member.labels.clone() {
                groups.entry(label).or_default().insert(at);
            }
        }
        groups.retain(|_, inside| inside.len().min(members.len() - inside.len()) >= SMALLEST_GROUP);
        Fleet { members, groups }
    }

    /// Welch's t-test of the hosts in a group against the rest.
    fn test(&self, inside: &BTreeSet<usize>) -> Option<Test> {
        let (mut own, mut others) = (Vec::new(), Vec::new());
        for (at, member) in self.members.iter().enumerate() {
            let side = if inside.contains(&at) { &mut own } else { &mut others };
            side.push(member.excess);
        }
        let spread = Spread::of_mean(&own)?.welch(Spread::of_mean(&others)?);
        Some(Test { effect: mean(&own) - mean(&others), spread })
    }

    /// Describes some hosts as an outlier, if their excess is both large and significant.
    fn outlier(
        &self,
        (label, value): (&str, &str),
        inside: &BTreeSet<usize>,
        test: &Test,
        limits: &Limits,
    ) -> Option<Outlier> {
        let p = (test.effect >= limits.least_ratio.ln())
            .then(|| test.spread.p_value(test.effect) * limits.tests as f64);
        let p = p.filter(|&p| p < FALSE_ALARM)?;
        let half = test.spread.margin();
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

    /// The labels' values that set these hosts apart from the rest.
    fn distinctions(&self, inside: &BTreeSet<usize>) -> Vec<Distinction> {
        let mut by_label = BTreeMap::<_, BTreeMap<_, Holders>>::new();
        for (at, member) in self.members.iter().enumerate() {
            for (label, value) in &member.labels {
                let holders = by_label.entry(label).or_default().entry(value).or_default();
                *if inside.contains(&at) { &mut holders.inside } else { &mut holders.outside } += 1.0;
            }
        }
        let suspects = inside.len() as f64;
        let rest = (self.members.len() - inside.len()) as f64;
        let distinction = |(label, values): (&&String, &BTreeMap<&String, Holders>)| {
            let sets_apart = |holders: &Holders| {
                holders.inside >= APART * suspects && holders.outside <= (1.0 - APART) * rest
            };
            let (value, _) = values.iter().find(|(_, holders)| sets_apart(holders))?;
            let elsewhere = values.iter().filter(|(_, holders)| holders.outside > 0.0);
            let commonest = elsewhere.max_by(|(_, a), (_, b)| a.outside.total_cmp(&b.outside));
            // With many values, such as sites, each is rare, and that says nothing about one host.
            let is_telling =
                suspects > 1.0 || commonest.is_some_and(|(_, holders)| holders.outside >= APART * rest);
            is_telling.then(|| Distinction {
                label: label.to_string(),
                value: value.to_string(),
                others: commonest.map(|(value, _)| value.to_string()),
            })
        };
        by_label.iter().filter_map(distinction).collect()
    }

    /// Takes each group's excess away once it is named, or every site that is rich in one vendor would be named too.
    pub fn name_groups(&mut self, limits: &Limits) -> Vec<Outlier> {
        let mut found = Vec::new();
        while found.len() < MOST_GROUPS {
            let outlier = |((label, value), inside): (&(String, String), _)| {
                let test = self.test(inside)?;
                // The group that explains the most variance is named first.
                let balance = inside.len() as f64 * (self.members.len() - inside.len()) as f64;
                Some((test.effect * balance.sqrt(), self.outlier((label, value), inside, &test, limits)?))
            };
            // Of labels that mark the same hosts, the vendor is the best name.
            let best = self.groups.iter().filter_map(outlier).max_by(|(a_strength, a), (b_strength, b)| {
                a_strength.total_cmp(b_strength).then((a.label == "vendor").cmp(&(b.label == "vendor")))
            });
            let Some((_, best)) = best else { break };
            for &at in &self.groups[&(best.label.clone(), best.value.clone())] {
                self.members[at].excess -= best.ratio.value.ln();
            }
            found.push(best);
        }
        found
    }

    /// Finds single hosts by their distance from the median, in median absolute deviations, which the outliers
    /// themselves do not move.
    pub fn name_hosts(&self, limits: &Limits) -> Option<Vec<Outlier>> {
        /// For normal data, the standard deviation is this many median absolute deviations.
        const DEVIATIONS_PER_MAD: f64 = 1.4826;
        /// The median absolute deviation is as precise as a standard deviation from this share of the data.
        const EFFICIENCY: f64 = 0.37;
        /// A median has this many times the variance of a mean, for normal data.
        const MEDIAN_VARIANCE: f64 = 1.57;
        let middle = median(self.members.iter().map(|member| member.excess))?;
        let count = self.members.len() as f64;
        let standard_error = DEVIATIONS_PER_MAD
            * median(self.members.iter().map(|member| (member.excess - middle).abs()))?
            * (1.0 + MEDIAN_VARIANCE / count).sqrt();
        let outlier = |(at, member): (usize, &Member)| {
            self.outlier(
                ("host", member.labels.get("host")?),
                &[at].into(),
                &Test {
                    effect: member.excess - middle,
                    spread: Spread { standard_error, degrees_of_freedom: EFFICIENCY * count },
                },
                limits,
            )
        };
        let mut found: Vec<_> = self.members.iter().enumerate().filter_map(outlier).collect();
        found.sort_by(|a, b| b.ratio.value.total_cmp(&a.ratio.value));
        Some(found)
    }
}

/// What a finding must clear: the correction for this many tests, and a ratio that is worth naming.
pub struct Limits {
    pub tests: usize,
    pub least_ratio: f64,
}
