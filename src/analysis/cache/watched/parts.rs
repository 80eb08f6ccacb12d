//! Divides the footprint (distinct bytes touched against CPU time) by the kind of data, and into what one
//! worker alone uses and what several do.
//!
//! A *touch* is the first access to a cache line that had watchpoints. It records the line's kind, and
//! whether another worker uses it too. A footprint is fitted to each part's touches, so that each part keeps
//! its own reuse time. The whole footprint is better known than any part, so those fits only divide its
//! growth in each time *step*, and the parts add up to the whole.

use super::fit::{Fit, Observed};
use super::footprint::{Footprint, TIMES_NS, step_at};
use super::sample::{LineSample, bootstrap_weight};
use super::touch::{MIN_TOUCHES, Touch};
use super::words::{self, ByWordsFired};
use crate::analysis::blame::{Blame, Culprits};
use crate::analysis::statistics::{effective_count, ratio};
use crate::model::{DataKind, WatchedLine};
use std::collections::{BTreeMap, HashMap};

/// Sharing counts as measured if it is known for at least this many touches, and for half of all. The value
/// is a judgement: with fewer, a single line would move the shared share a long way.
const MIN_KNOWN_LINES: usize = 10;
/// The most kinds that are told apart, beyond which those with the fewest touches are merged. The value is a
/// judgement: more would lengthen the report with kinds that rest on few touches.
const MAX_KINDS: usize = 12;
/// Each part is taken to add this share of its size in every step, so that a step in which no fit grows is
/// divided by size.
const LEAST_GROWTH_SHARE: f64 = 1e-9;
/// A function is listed with a kind if it makes this share of the kind's touches. It is a round figure, which
/// keeps the list to ten functions at most.
const NOTABLE_FUNCTION_SHARE: f64 = 0.1;

/// The footprint of some data, in two parts.
#[derive(Clone)]
pub struct Split {
    /// The data of which each worker has its own.
    pub private: Footprint,
    /// The data of which the workers use one copy.
    pub shared: Footprint,
}

impl Split {
    pub fn plus(&self, other: &Split) -> Split {
        Split { private: self.private.plus(&other.private), shared: self.shared.plus(&other.shared) }
    }

    pub fn map(&self, change: impl Fn(&Footprint) -> Footprint) -> Split {
        Split { private: change(&self.private), shared: change(&self.shared) }
    }

    /// Moves this share of the shared data to the private, or with a negative share the other way.
    pub fn with_less_shared(&self, share: f64) -> Split {
        let moved = if share > 0.0 { &self.shared } else { &self.private }.scaled(share);
        Split { private: self.private.plus(&moved), shared: self.shared.plus(&moved.scaled(-1.0)) }
    }

    pub fn bytes_at(&self, ns: f64) -> f64 {
        self.private.bytes_at(ns) + self.shared.bytes_at(ns)
    }
}

/// What tells one kind of data from another. Blocks of the heap are also told apart by the function that
/// touches them.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Identity<'r> {
    data: Option<&'r DataKind>,
    function: Option<String>,
}

/// One line that was touched.
struct Member<'r> {
    line: &'r WatchedLine,
    blame: Option<Blame<'r>>,
    identity: Identity<'r>,
    /// The memory that the line stands for.
    bytes: f64,
}

/// One kind of data, and the lines of it that were touched.
pub struct Kind<'r> {
    /// It is `None` for the lines that have no name, or whose kinds were touched too seldom to be told apart.
    pub data: Option<&'r DataKind>,
    members: Vec<Member<'r>>,
    /// The bytes of `members`, by the number of their watched words that fired.
    seen: ByWordsFired,
    /// The bytes that were touched over those in `seen`. Watchpoints cover only some of a line's words, and
    /// so miss the lines that are touched only in the others.
    unseen_factor: f64,
}

impl<'r> Kind<'r> {
    fn of((identity, members): (Identity<'r>, Vec<Member<'r>>)) -> Kind<'r> {
        let mut seen = ByWordsFired::default();
        members.iter().for_each(|member| seen[member.line.touches_ns.len()] += member.bytes);
        let unseen_factor = ratio(words::touched(&seen), seen.iter().sum()).unwrap_or(1.0);
        Kind { data: identity.data, members, seen, unseen_factor }
    }

    /// The mean share of a line that is in use.
    pub fn used_share(&self) -> f64 {
        words::used_share(&self.seen)
    }

    /// The functions that make most of the touches, those with more first.
    pub fn functions(&self) -> Vec<String> {
        let mut culprits = Culprits::default();
        self.members.iter().for_each(|member| culprits.add(member.blame.as_ref(), member.bytes, 1));
        let notable =
            culprits.by_weight().into_iter().filter(|culprit| culprit.share >= NOTABLE_FUNCTION_SHARE);
        notable.map(|culprit| culprit.name).collect()
    }
}

/// Makes the identity of each member coarser, if too few have it.
fn coarsen_rare<'r>(members: &mut [Member<'r>], coarser: impl Fn(&Identity<'r>) -> Identity<'r>) {
    let mut counts = BTreeMap::<Identity, usize>::new();
    members.iter().for_each(|member| *counts.entry(member.identity.clone()).or_default() += 1);
    let mut in_order = Vec::from_iter(counts.values().copied());
    in_order.sort_unstable_by(|a, b| b.cmp(a));
    let fewest = in_order.get(MAX_KINDS).map_or(0, |count| count + 1).max(MIN_TOUCHES);
    for member in members.iter_mut().filter(|member| counts[&member.identity] < fewest) {
        member.identity = coarser(&member.identity);
    }
}

pub struct Parts<'r> {
    pub kinds: Vec<Kind<'r>>,
    /// Of the lines whose sharing is known, the share by bytes that are shared. It is assumed for the other
    /// lines too. It is `None` if too few are known, and everything then counts as private.
    shared_share: Option<f64>,
    /// The effective number of the lines whose sharing is known.
    pub answers: f64,
    /// For each step, the touches that a byte which is first touched then is expected to give.
    touches_per_byte: Vec<f64>,
    /// For each kind, the fits to its private and its shared part. Each resample's fits start from these.
    fits: Vec<[Fit; 2]>,
}

/// For each kind, the private and the shared part's share of the bytes that each step adds.
pub struct Shares(Vec<[Vec<f64>; 2]>);

impl<'r> Parts<'r> {
    pub fn of(lines: &[&'r WatchedLine], sample: &LineSample, touches: &[Touch<'r>]) -> Parts<'r> {
        let touches: HashMap<_, _> =
            touches.iter().map(|touch| (std::ptr::from_ref(touch.line), touch)).collect();
        let member = |&line: &&'r WatchedLine| {
            let bytes = sample.bytes_of_touch(line).filter(|&bytes| bytes > 0.0)?;
            let blame = touches
                .get(&std::ptr::from_ref(line))
                .and_then(|touch| Blame::of(touch.recording, touch.sample));
            let is_heap = matches!(line.data, Some(DataKind::Heap { .. }));
            let function = blame.as_ref().filter(|_| is_heap).map(|blame| blame.function.label());
            Some(Member { line, blame, identity: Identity { data: line.data.as_ref(), function }, bytes })
        };
        let mut members: Vec<Member> = lines.iter().filter_map(member).collect();
        coarsen_rare(&mut members, |rare| Identity { data: rare.data, function: None });
        coarsen_rare(&mut members, |_| Identity::default());

        let known = || members.iter().filter(|member| member.line.is_shared.is_some());
        let shared_bytes =
            known().filter(|member| member.line.is_shared == Some(true)).map(|member| member.bytes).sum();
        let shared_share = ratio(shared_bytes, known().map(|member| member.bytes).sum())
            .filter(|_| known().count() >= MIN_KNOWN_LINES.max(members.len() / 2));
        let answers = effective_count(known().map(|member| member.bytes));
        let mut by_identity = BTreeMap::<_, Vec<Member>>::new();
        members
            .into_iter()
            .for_each(|member| by_identity.entry(member.identity.clone()).or_default().push(member));
        let kinds = by_identity.into_iter().map(Kind::of).collect();
        let mut parts = Parts {
            kinds,
            shared_share,
            answers,
            touches_per_byte: sample.touches_per_byte(),
            fits: Vec::new(),
        };
        parts.fits =
            parts.kinds.iter().map(|kind| parts.observed(kind, || 1.0).map(|part| Fit::of(&part))).collect();
        parts
    }

    /// The touches of a kind's private and of its shared part. `line_weight` gives each line's bootstrap
    /// weight.
    fn observed(&self, kind: &Kind, mut line_weight: impl FnMut() -> f64) -> [Vec<Observed>; 2] {
        let untouched =
            self.touches_per_byte.iter().map(|&touches_per_byte| Observed { bytes: 0.0, touches_per_byte });
        let [mut private, mut shared] = [(); 2].map(|()| Vec::from_iter(untouched.clone()));
        for Member { line, bytes, .. } in &kind.members {
            let (step, bytes) =
                (step_at(line.touches_ns[0] as f64), line_weight() * bytes * kind.unseen_factor);
            let shared_share = self.shared_share.map_or(0.0, |usual| line.is_shared.map_or(usual, f64::from));
            private[step].bytes += (1.0 - shared_share) * bytes;
            shared[step].bytes += shared_share * bytes;
        }
        [private, shared]
    }

    pub fn knows_sharing(&self) -> bool {
        self.shared_share.is_some()
    }

    /// Resamples the lines by the Bayesian bootstrap.
    pub fn resample(&self, random: &mut fastrand::Rng) -> Shares {
        let growth = |fit: &Fit, observed: &[Observed]| {
            let bytes: f64 = observed.iter().map(|seen| seen.bytes).sum();
            Vec::from_iter(fit.adjusted(observed).growth().map(|added| added + LEAST_GROWTH_SHARE * bytes))
        };
        let of_kind = |(kind, fits): (&Kind, &[Fit; 2])| {
            let observed = self.observed(kind, || bootstrap_weight(random));
            [0, 1].map(|part| growth(&fits[part], &observed[part]))
        };
        let mut all: Vec<_> = self.kinds.iter().zip(&self.fits).map(of_kind).collect();
        for step in 0..TIMES_NS.len() {
            let total: f64 = all.iter().flatten().map(|part| part[step]).sum();
            all.iter_mut().flatten().for_each(|part| part[step] = ratio(part[step], total).unwrap_or(0.0));
        }
        Shares(all)
    }
}

impl Shares {
    /// Divides a footprint among the kinds.
    pub fn split(&self, all: &Footprint) -> Vec<Split> {
        let of_kind = |[private, shared]: &[Vec<f64>; 2]| Split {
            private: all.part(|step| private[step]),
            shared: all.part(|step| shared[step]),
        };
        self.0.iter().map(of_kind).collect()
    }
}
