//! Tests whether each group of hosts, and then each single host, costs more than the rest. A group is the
//! hosts that share a label's value, such as a vendor.

use super::{Distinction, Outlier, cost};
use crate::analysis::statistics::{Spread, mean, median};
use crate::model::{Estimate, Recording};
use std::collections::{BTreeMap, BTreeSet};

/// The chance of reporting any outlier in a healthy fleet. Bonferroni's correction divides it among the
/// tests.
const FAMILY_WISE_ERROR_RATE: f64 = 0.01;
/// The fewest hosts that a group, and the rest of the fleet, must each have. Fewer give almost no estimate of
/// their variance.
const MIN_GROUP_SIZE: usize = 3;
/// The most groups that are reported for a fleet. Each one repeats every group's test, so this bounds the
/// time.
const MAX_GROUPS_REPORTED: usize = 10;
/// A label's value sets some hosts apart if this share of them have it, and as great a share of the others do
/// not. The share is below 1 so that a few exceptions do not hide a lead.
const DISTINCTIVE_SHARE: f64 = 0.8;

/// One host of a fleet.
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

/// How many hosts have a label's value, inside the group under test and outside it.
#[derive(Default)]
struct ValueCounts {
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
    pub fn host_count(&self) -> usize {
        self.members.len()
    }

    /// The number of hypotheses to be tested: one for each host, and one for each group.
    pub fn test_count(&self) -> usize {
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
        groups.retain(|_, inside| inside.len().min(members.len() - inside.len()) >= MIN_GROUP_SIZE);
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
        thresholds: &Thresholds,
    ) -> Option<Outlier> {
        let p = (test.effect >= thresholds.least_ratio.ln())
            .then(|| test.spread.p_value(test.effect) * thresholds.tests as f64);
        let p = p.filter(|&p| p < FAMILY_WISE_ERROR_RATE)?;
        let margin = test.spread.margin();
        Some(Outlier {
            label: label.into(),
            value: value.into(),
            hosts: inside.iter().filter_map(|&at| self.members[at].labels.get("host").cloned()).collect(),
            ratio: Estimate::new(
                test.effect.exp(),
                (test.effect - margin).exp(),
                (test.effect + margin).exp(),
            ),
            p,
            set_apart_by: self
                .distinctions(inside)
                .into_iter()
                .filter(|found| found.label != label && found.label != "host")
                .collect(),
        })
    }

    /// The labels' values that set the hosts in `inside` apart from the rest.
    fn distinctions(&self, inside: &BTreeSet<usize>) -> Vec<Distinction> {
        let mut by_label = BTreeMap::<_, BTreeMap<_, ValueCounts>>::new();
        for (at, member) in self.members.iter().enumerate() {
            for (label, value) in &member.labels {
                let counts = by_label.entry(label).or_default().entry(value).or_default();
                *if inside.contains(&at) { &mut counts.inside } else { &mut counts.outside } += 1.0;
            }
        }
        let suspects = inside.len() as f64;
        let rest = (self.members.len() - inside.len()) as f64;
        let distinction = |(label, values): (&&String, &BTreeMap<&String, ValueCounts>)| {
            let sets_apart = |counts: &ValueCounts| {
                counts.inside >= DISTINCTIVE_SHARE * suspects
                    && counts.outside <= (1.0 - DISTINCTIVE_SHARE) * rest
            };
            let (value, _) = values.iter().find(|(_, counts)| sets_apart(counts))?;
            let elsewhere = values.iter().filter(|(_, counts)| counts.outside > 0.0);
            let commonest = elsewhere.max_by(|(_, a), (_, b)| a.outside.total_cmp(&b.outside));
            // Where a label has many values, as a data centre's name does, every value is rare. So a single
            // host's value counts only if most other hosts agree on a different one.
            let is_informative = suspects > 1.0
                || commonest.is_some_and(|(_, counts)| counts.outside >= DISTINCTIVE_SHARE * rest);
            is_informative.then(|| Distinction {
                label: label.to_string(),
                value: value.to_string(),
                others: commonest.map(|(value, _)| value.to_string()),
            })
        };
        by_label.iter().filter_map(distinction).collect()
    }

    /// Finds groups by forward selection. Each group's excess is subtracted from its hosts once it is found,
    /// or else every data centre with many hosts from a slow vendor would be reported too.
    pub fn find_outlying_groups(&mut self, thresholds: &Thresholds) -> Vec<Outlier> {
        let mut found = Vec::new();
        while found.len() < MAX_GROUPS_REPORTED {
            let outlier = |((label, value), inside): (&(String, String), _)| {
                let test = self.test(inside)?;
                // The group that explains the most variance is reported first.
                let size_weight = inside.len() as f64 * (self.members.len() - inside.len()) as f64;
                Some((
                    test.effect * size_weight.sqrt(),
                    self.outlier((label, value), inside, &test, thresholds)?,
                ))
            };
            // When several labels select the same hosts, the tie goes to `vendor`.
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

    /// Finds single hosts by their distance from the median, in median absolute deviations (MAD), which the
    /// outliers themselves do not move.
    pub fn find_outlying_hosts(&self, thresholds: &Thresholds) -> Option<Vec<Outlier>> {
        /// For normal data, the standard deviation is this many median absolute deviations.
        const DEVIATIONS_PER_MAD: f64 = 1.4826;
        /// The median absolute deviation is as precise as a standard deviation from this share of the data.
        const MAD_EFFICIENCY: f64 = 0.37;
        /// A median has this many times the variance of a mean, for normal data.
        const MEDIAN_VARIANCE: f64 = 1.57;
        let median_excess = median(self.members.iter().map(|member| member.excess))?;
        let count = self.members.len() as f64;
        let standard_error = DEVIATIONS_PER_MAD
            * median(self.members.iter().map(|member| (member.excess - median_excess).abs()))?
            * (1.0 + MEDIAN_VARIANCE / count).sqrt();
        let outlier = |(at, member): (usize, &Member)| {
            self.outlier(
                ("host", member.labels.get("host")?),
                &[at].into(),
                &Test {
                    effect: member.excess - median_excess,
                    spread: Spread { standard_error, degrees_of_freedom: MAD_EFFICIENCY * count },
                },
                thresholds,
            )
        };
        let mut found: Vec<_> = self.members.iter().enumerate().filter_map(outlier).collect();
        found.sort_by(|a, b| b.ratio.value.total_cmp(&a.ratio.value));
        Some(found)
    }
}

/// What an outlier must clear: significance after correcting for `tests` tests, and a cost ratio of at least
/// `least_ratio`.
pub struct Thresholds {
    pub tests: usize,
    pub least_ratio: f64,
}
